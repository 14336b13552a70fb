//! Predicts each algorithm's time from facts that every rank shares, so that all pick the same.

use super::{Builtin, builtin, builtins};
use crate::Collective;
use crate::choreography::Order;
use crate::limits::{CHANNELS, FAR_PIECE, SLICE_BYTES};
use crate::selection::{Costs, Lane, Protocol, Route};

/// Beyond this many ranks, one that talks to all others at once holds too many links and pieces.
const FULL_MESH: f64 = 64.0;
/// The bytes that a call on a GPU may stage at once, if it sends a piece to every rank.
const DEVICE_STAGING: usize = 256 << 20;
/// What a rank adds to a round by taking its turn on a shared CPU, in nanoseconds.
const CONTEXT_SWITCH: f64 = 2000.0;

/// On a shared CPU, pieces wait until their readers run. Several to a round then overflow the cache, and take this many
/// times as long.
const SPILLING: f64 = 1.4;

/// Where a group's ranks are.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    pub ranks: usize,
    /// How many sets of ranks share memory.
    pub hosts: usize,
    /// The sizes of the smallest and of the largest of those sets.
    pub per_host: (usize, usize),
    /// The most ranks that take turns on one CPU.
    pub crowding: u32,
    /// A bit for each lane that all allow.
    pub lanes: u8,
    /// No rank has a second GPU to choose, so on one host they take turns on one.
    pub one_gpu: bool,
}

/// What it costs to use a link, in nanoseconds.
#[derive(Clone, Copy, Debug)]
struct LinkCost {
    latency: f64,
    per_byte: f64,
    /// For each further peer in a round, and for each further piece.
    per_peer: f64,
    per_piece: f64,
}

/// What an algorithm asks of its busiest rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct Workload {
    /// The rounds that must run one after another.
    pub rounds: f64,
    /// How often it exchanges data with a peer. Each peer of each round counts once.
    pub exchanges: f64,
    /// The chunks in those exchanges.
    pub pieces: f64,
    /// The bytes that it sends or receives.
    pub moved: f64,
    /// The bytes that it reduces.
    pub reduced: f64,
    /// The share of the ranks that are as busy at the same time.
    pub busy: f64,
}

/// What a call's operation does to the bits when its operands are taken in another order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Nothing: integers, `min` and `max`.
    Exact,
    /// It rounds, so the brackets matter, but it commutes: sums and products of floats.
    Rounded,
    /// A user's operation.
    Unknown,
}

impl Placed {
    /// Whether all algorithms that keep `order` give the same bits, so that measured costs may choose among them.
    pub fn has_one_result(&self, collective: Collective, arithmetic: Arithmetic, order: Order) -> bool {
        let is_pair = self.ranks == 2 && matches!(collective, Collective::AllReduce | Collective::ReduceScatter);
        !collective.reduces()
            || collective == Collective::Barrier
            || order == Order::Serial
            || arithmetic == Arithmetic::Exact
            || (arithmetic == Arithmetic::Rounded && is_pair)
    }
}

impl Workload {
    /// Every rank moves one chunk in each round.
    pub fn rounds(rounds: f64, moved: f64, reduced: f64) -> Self {
        Self { rounds, exchanges: rounds, pieces: rounds, moved, reduced, busy: 1.0 }
    }

    pub fn exchanges(self, exchanges: f64) -> Self {
        Self { exchanges, pieces: exchanges, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub placed: Placed,
    near: LinkCost,
    far: LinkCost,
    reduce_per_byte: f64,
}

impl Model {
    /// Uses the built-in estimates, which are the same in every run. Where the choice of algorithm changes the result's
    /// bits, this model makes it, so that a job that is run again gets the same result.
    pub fn estimated(placed: Placed) -> Self {
        Self::new(placed, &Costs::default())
    }

    pub fn new(placed: Placed, costs: &Costs) -> Self {
        let link = |lane: Lane| {
            let (small, large) = (
                costs.get(Route { protocol: Protocol::Inline, lane }),
                costs.get(Route { protocol: Protocol::Eager, lane }),
            );
            let latency = small.fixed();
            // A network batches the pieces for one peer, but each peer costs a system call.
            let per_peer = if lane == Lane::Shm { 0.0 } else { latency / 2.0 };
            LinkCost {
                latency,
                per_byte: large.per_byte,
                per_peer,
                per_piece: costs.get(Route { protocol: Protocol::Inline, lane: Lane::Shm }).fixed() / 3.0,
            }
        };
        let networks =
            Lane::ALL.iter().filter(|lane| lane.capabilities().crosses_hosts && placed.lanes & 1 << **lane as u8 != 0);
        let far = networks.map(|lane| link(*lane)).reduce(|a, b| LinkCost {
            per_byte: a.per_byte.min(b.per_byte),
            ..if a.latency < b.latency { a } else { b }
        });
        let near = link(Lane::Shm);
        // A piece from a network is in this core's cache by the time that it is reduced. A neighbour's is not.
        let reduce_per_byte = if placed.per_host.1 > 1 { near.per_byte } else { 2.0 * costs.copy_per_byte };
        Self { placed, near, far: far.unwrap_or_else(|| link(Lane::Quic)), reduce_per_byte }
    }

    /// Each algorithm that keeps `order`, with its time in nanoseconds. `bytes` is the size of the larger buffer.
    pub fn predictions(
        &self,
        collective: Collective,
        bytes: usize,
        order: Order,
    ) -> impl Iterator<Item = (&'static Builtin, f64)> {
        let fitting = builtins().filter(move |each| each.collective == collective && each.keeps(order));
        fitting.map(move |each| (each, (each.time)(self, bytes as f64)))
    }

    pub fn choose(
        &self,
        collective: Collective,
        bytes: usize,
        order: Order,
        on_device: bool,
    ) -> Result<&'static Builtin, crate::Error> {
        let mesh = self.placed.hosts == 1 && self.n() <= 16.0;
        let is_clustered = on_device && self.levels().is_some() && (order == Order::Any || !collective.reduces());
        match collective {
            // `star` reduces even on a single rank, which makes a NaN canonical there too.
            Collective::AllReduce if self.placed.ranks == 1 => builtin(collective, "star"),
            // The costs describe host memory. On a GPU, a launch or a context switch outweighs them all.
            Collective::AllReduce if on_device && mesh && (self.placed.one_gpu || bytes <= 8 << 10) => {
                builtin(collective, "star")
            }
            Collective::AllReduce | Collective::AllGather if on_device && mesh => builtin(collective, "all-pairs"),
            // The links between a host's GPUs are far faster than its network, and each GPU may have its own card.
            Collective::AllReduce if is_clustered && bytes > 64 << 10 => builtin(collective, "hierarchical-ring"),
            Collective::AllReduce | Collective::ReduceScatter | Collective::AllGather | Collective::Broadcast
                if is_clustered =>
            {
                builtin(collective, "hierarchy")
            }
            _ => {
                let quickest = self.predictions(collective, bytes, order).min_by(|(_, a), (_, b)| a.total_cmp(b));
                quickest
                    .map(|(each, _)| each)
                    .ok_or_else(|| crate::Error::invalid("a custom collective needs its algorithm"))
            }
        }
    }

    /// The most bytes of a chunk that one slice covers.
    pub fn piece_bytes(&self, on_device: bool) -> usize {
        // Large pieces suit a GPU, since each costs a launch, and a context switch if the GPU is shared. The limit is
        // the staging memory, as a rank may stage a piece for every other rank.
        let share = (DEVICE_STAGING / CHANNELS / self.placed.ranks.next_power_of_two()).max(SLICE_BYTES);
        match (on_device, self.placed.hosts) {
            (true, 1) => share,
            (true, _) => share.min(2 << 20),
            // A piece and its destination stay in the second-level cache.
            (false, 1) => SLICE_BYTES,
            // Each piece costs system calls at both ends, for its credit too.
            (false, _) => FAR_PIECE,
        }
    }

    pub(super) fn n(&self) -> f64 {
        self.placed.ranks as f64
    }

    pub(super) fn log(&self) -> f64 {
        self.placed.ranks.next_power_of_two().ilog2().into()
    }

    /// The share of a buffer that is other ranks' blocks.
    pub(super) fn others(&self, bytes: f64) -> f64 {
        bytes * (self.n() - 1.0) / self.n()
    }

    /// The bytes that pass a rank of a pipeline `depth` deep, until its end has them all.
    pub(super) fn pipelined(&self, bytes: f64, depth: f64) -> f64 {
        let piece = bytes.min(self.piece_bytes(false) as f64);
        bytes + piece * (depth - 1.0).max(0.0)
    }

    pub(super) fn time(&self, work: Workload) -> f64 {
        let Placed { hosts, per_host: (_, most_per_host), crowding, .. } = self.placed;
        // The ranks of a host share its network.
        let (link, sharers) =
            if hosts == 1 { (self.near, 1.0) } else { (self.far, (most_per_host as f64 * work.busy).max(1.0)) };
        let latency = link.latency + if crowding > 1 { f64::from(crowding) * CONTEXT_SWITCH } else { 0.0 };
        let handling = (work.exchanges - work.rounds).max(0.0) * link.per_peer + work.pieces * link.per_piece;
        let turns = (f64::from(crowding) * work.busy).max(1.0);
        let spills = hosts == 1 && crowding > 1 && work.pieces > work.rounds;
        work.rounds * latency
            + work.moved * link.per_byte * if spills { SPILLING } else { 1.0 } * sharers.max(turns)
            + (handling + work.reduced * self.reduce_per_byte) * turns
    }

    /// For an algorithm in which a rank deals with all others at once.
    pub(super) fn meshed_time(&self, work: Workload) -> f64 {
        self.time(work) * if self.n() > FULL_MESH { self.n() } else { 1.0 }
    }

    /// The models for the ranks within one host and for one rank of each host, if the group has both levels.
    pub(super) fn levels(&self) -> Option<(Self, Self)> {
        let Placed { hosts, per_host: (_, most_per_host), .. } = self.placed;
        let within = Placed { ranks: most_per_host, hosts: 1, ..self.placed };
        let between = Placed { ranks: hosts, per_host: (1, 1), ..self.placed };
        (hosts > 1 && most_per_host > 1)
            .then_some((Self { placed: within, ..*self }, Self { placed: between, ..*self }))
    }
}
