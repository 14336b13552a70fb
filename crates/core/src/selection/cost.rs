//! What each protocol costs on each lane: estimated, measured, or set by the user.

use rkyv::{Archive, Deserialize, Serialize};

use super::{Lane, Operation, Protocol, Route};

/// Uses over which a mapping's cost is spread, since mappings are cached.
const MAPPING_USES: f64 = 1000.0;
/// A guess at the nanoseconds that registering a buffer with a card takes. A measurement has the true ones in it.
const REGISTRATION: f64 = 10_000.0;
/// Makes a protocol lose, or win, at every size that another can carry.
const PROHIBITIVE: f64 = 1e12;

/// The time of one transfer, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct Cost {
    /// The protocol's own work and handshakes.
    pub overhead: f64,
    /// The lane's time for an empty frame.
    pub latency: f64,
    /// The inverse of the bandwidth.
    pub per_byte: f64,
    /// Mapping the sender's memory, once.
    pub mapping: f64,
    pub measured: bool,
}

impl Cost {
    #[inline]
    pub(crate) fn fixed(&self) -> f64 {
        self.overhead + self.latency + self.mapping / MAPPING_USES
    }

    #[inline]
    pub fn time(&self, bytes: usize) -> f64 {
        self.fixed() + self.per_byte * bytes as f64
    }

    /// The line through two timings. Noise must not make either term negative.
    pub fn through(self, (small, quick): (usize, f64), (large, slow): (usize, f64), latency: f64) -> Self {
        let per_byte = ((slow - quick) / (large - small) as f64).clamp(1e-3, (slow / large as f64).max(1e-3));
        let fixed = (quick - per_byte * small as f64).max(0.0);
        Self { latency: latency.min(fixed), overhead: (fixed - latency).max(0.0), per_byte, measured: true, ..self }
    }

    /// From two virtual EPYC cores, with loopback as the network.
    fn estimate(Route { protocol, lane }: Route) -> Self {
        let (latency, per_byte) = match lane {
            Lane::Shm => (600.0, 0.2),
            Lane::Quic => (20_000.0, 1.3),
            Lane::Tls => (13_000.0, 0.8),
            Lane::Tcp => (11_000.0, 0.35),
            // A guess at a card of 100 Gbit/s, with a copy at each end.
            Lane::Fabric => (3000.0, 0.2),
        };
        let (overhead, per_byte, mapping) = match (protocol, lane) {
            (Protocol::Inline, Lane::Shm) => (0.0, 0.3, 0.0),
            (Protocol::Eager | Protocol::Streamed, Lane::Shm) => (700.0, per_byte, 20_000.0),
            (Protocol::Rendezvous, Lane::Shm) => (3000.0, 0.14, 20_000.0),
            (Protocol::Rendezvous, _) => (2.0 * latency, per_byte, 0.0),
            (Protocol::ZeroCopy, _) => (4.0 * latency + REGISTRATION, 0.09, 0.0),
            (Protocol::SingleCopy, _) => (2500.0, 0.2, 0.0),
            (Protocol::InPlace, _) => (1200.0, 0.1, 20_000.0),
            _ => (0.0, per_byte, 0.0),
        };
        Self { overhead, latency, per_byte, mapping, measured: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CostSetting {
    /// Only where nothing else can carry the size.
    Off,
    /// Wherever it can carry the size.
    First,
    Set {
        nanoseconds: f64,
        bytes_per_second: f64,
    },
}

/// A user's setting for every route that has this lane, this protocol, or both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Override {
    pub lane: Option<Lane>,
    pub protocol: Option<Protocol>,
    pub setting: CostSetting,
}

impl Override {
    pub fn covers(&self, route: Route) -> bool {
        self.lane.is_none_or(|lane| lane == route.lane) && self.protocol.is_none_or(|named| named == route.protocol)
    }
}

#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct Costs {
    routes: [[Cost; Protocol::ALL.len()]; Lane::ALL.len()],
    /// What a cost is multiplied by when routes are compared, as for the user's `off` and `first`.
    handicaps: [[f64; Protocol::ALL.len()]; Lane::ALL.len()],
    /// A copy within one core's cache.
    pub copy_per_byte: f64,
}

impl Default for Costs {
    fn default() -> Self {
        let of_lane =
            |lane| std::array::from_fn(|index| Cost::estimate(Route { protocol: Protocol::ALL[index], lane }));
        Self {
            routes: std::array::from_fn(|index| of_lane(Lane::ALL[index])),
            handicaps: [[1.0; Protocol::ALL.len()]; Lane::ALL.len()],
            copy_per_byte: 0.04,
        }
    }
}

impl Costs {
    pub fn get(&self, route: Route) -> Cost {
        self.routes[route.lane as usize][route.protocol as usize]
    }

    pub fn set(&mut self, route: Route, cost: Cost) {
        self.routes[route.lane as usize][route.protocol as usize] = cost;
    }

    /// Makes the measurements of shared memory consistent with each other. They are taken a moment apart, and the
    /// system may move a rank to another core in between.
    ///
    /// Two facts are certain. `Inline` and `Eager` make the same copies, and `Eager` touches one more cache line.
    /// `InPlace` makes one of the two copies that `Rendezvous` makes.
    pub fn reconcile(&mut self) {
        let routes = [Protocol::Inline, Protocol::Eager, Protocol::InPlace, Protocol::Rendezvous];
        let routes = routes.map(|protocol| Route { protocol, lane: Lane::Shm });
        let [mut inline, mut eager, mut in_place, rendezvous] = routes.map(|route| self.get(route));
        inline.per_byte = inline.per_byte.clamp(eager.per_byte, 1.15 * eager.per_byte);
        (eager.latency, eager.overhead) = (inline.latency, inline.overhead + inline.latency / 2.0);
        in_place.per_byte = in_place.per_byte.min(0.85 * rendezvous.per_byte);
        routes.into_iter().zip([inline, eager, in_place]).for_each(|(route, cost)| self.set(route, cost));
    }

    pub fn of(&self, operation: Operation, route: Route) -> Cost {
        let mut cost = self.get(route);
        let is_piece = matches!(operation, Operation::Copy | Operation::Reduce);
        if is_piece && route.protocol == Protocol::InPlace {
            // A piece is read as it arrives. Unlike a tagged send, it is not matched, and needs no later turn to be
            // read.
            let [inline, eager] =
                [Protocol::Inline, Protocol::Eager].map(|protocol| self.get(Route { protocol, ..route }));
            cost.overhead = cost.overhead.min(eager.overhead);
            if cost.measured && inline.measured {
                // Reading in place saves the sender's copy but adds a confirmation. In a reduction both ranks wait for
                // that.
                let (copied, waits) =
                    (self.of(operation, Route { protocol: Protocol::Inline, ..route }), operation == Operation::Reduce);
                let overhead = copied.overhead + copied.latency * if waits { 1.1 } else { 0.25 };
                cost = Cost { overhead, latency: copied.latency, per_byte: copied.per_byte / 2.0, ..cost };
            }
        }
        if operation != Operation::Send && route.protocol == Protocol::ZeroCopy {
            // Unlike the tagged send that was measured, this transfer is not offered and pulled before it is lent.
            cost.overhead = (cost.overhead - 2.0 * cost.latency).max(0.0);
        }
        // What was measured is a tagged send, which copies once into the receive's buffer.
        let copies = match (operation, route.protocol, route.lane) {
            // A reduction cannot read another process's heap, so the piece lands in this one's first.
            (Operation::Reduce, Protocol::SingleCopy, _) => 1.0,
            // A message is serialised straight into its block, and read there.
            (Operation::Message, Protocol::Eager | Protocol::Streamed, Lane::Shm) => -1.0,
            // A piece is used where it lies in the ring.
            (_, Protocol::Inline, Lane::Shm) if is_piece => -1.0,
            _ => 0.0,
        };
        Cost { per_byte: (cost.per_byte + copies * self.copy_per_byte).max(cost.per_byte / 2.0), ..cost }
    }

    /// Multiplies by 1.5 the costs whose measurements tend to be too good, so that noise alone does not choose them.
    ///
    /// QUIC is measured one way at a time, which hides that it does work on the rank's thread that TCP leaves to the
    /// kernel. A single copy may be timed while the two ranks' cores are close, and the other protocols while they were
    /// not.
    pub fn doubt(&mut self, lane: Lane) {
        let handicaps = &mut self.handicaps[lane as usize];
        match lane {
            Lane::Quic => handicaps.fill(1.5),
            _ => handicaps[Protocol::SingleCopy as usize] = 1.5,
        }
    }

    pub(crate) fn handicap(&self, route: Route) -> f64 {
        self.handicaps[route.lane as usize][route.protocol as usize]
    }

    pub fn overridden(mut self, overrides: &[Override]) -> Self {
        let routes =
            Lane::ALL.iter().flat_map(|&lane| Protocol::ALL.iter().map(move |&protocol| Route { protocol, lane }));
        for route in routes {
            for rule in overrides.iter().filter(|rule| rule.covers(route)) {
                self.handicaps[route.lane as usize][route.protocol as usize] = match rule.setting {
                    CostSetting::Off => PROHIBITIVE,
                    CostSetting::First => 1.0 / PROHIBITIVE,
                    CostSetting::Set { nanoseconds: latency, bytes_per_second } => {
                        let per_byte = 1e9 / bytes_per_second;
                        self.set(route, Cost { overhead: 0.0, latency, per_byte, mapping: 0.0, measured: false });
                        1.0
                    }
                };
            }
        }
        self
    }
}
