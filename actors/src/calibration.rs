//! The last step of start-up: rank 0 times every protocol with one neighbour and one rank beyond the network,
//! while no user code runs, and tells everyone. So all ranks hold the same costs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use conga_core::limits::SLICE_BYTES;
use conga_core::matching::Pattern;
use conga_core::selection::{Capabilities, Cost, Costs, Lane, Protocol, Route};
use conga_core::{Element, Error, NodeId, Result};
use conga_sys::cpus;
use conga_transport::memory::Pooled;
use conga_transport::{Link, Transport};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::buffer::{Buffer, Memory};
use crate::membership::Command;
use crate::node::Node;
use crate::tagged::{CALIBRATION, Parts, Receive, Send};

/// What is not measured by then keeps its estimate.
const BUDGET: Duration = Duration::from_millis(70);
/// How long a link's second lane may take to open.
const LANE_TIME: Duration = Duration::from_millis(15);
/// A provider may take this much longer, and both limits allow for it.
const FABRIC_TIME: Duration = Duration::from_millis(300);
/// Round trips at one size go on for this long, and their fastest counts.
const POINT_TIME: Duration = Duration::from_micros(700);
const TRIPS: (usize, usize) = (3, 40);
const LARGEST: usize = 1 << 20;
/// Shared memory is far quicker than this, unless other work keeps the host too busy to measure.
const BUSY_NANOSECONDS: f64 = 8000.0;

/// The CPUs that this thread may use, which it gets back when this is dropped.
struct Affinity(Vec<u32>);

impl Affinity {
    /// The kernel wakes a thread on its waker's CPU, where the two ends would only take turns.
    fn avoid(&self, cpu: u32) -> Result<()> {
        let others = self.0.iter().copied().filter(|other| *other != cpu);
        cpus::bind(others).map_err(|error| Error::system("find a second CPU", error))
    }
}

impl Drop for Affinity {
    fn drop(&mut self) {
        let _ = cpus::bind(self.0.iter().copied());
    }
}

/// The front of a buffer.
struct Front(Room, usize);

enum Room {
    Heap(Vec<u8>),
    Shared(Pooled),
}

impl Buffer for Front {
    type Element = u8;

    fn memory(&mut self) -> Memory<'_, u8> {
        match &mut self.0 {
            Room::Heap(bytes) => (&mut bytes[..self.1]).into(),
            Room::Shared(bytes) => (&mut bytes[..self.1]).into(),
        }
    }
}

/// One end of the measurements.
struct Bench {
    node: Arc<Node>,
    other: Arc<Link>,
    /// On the heap, and in shared memory.
    rooms: [Option<Room>; 2],
    /// Where the other end last ran.
    their_cpu: u32,
}

impl Bench {
    fn new(node: &Arc<Node>, other: usize) -> Result<Self> {
        Ok(Self { node: node.clone(), other: node.link(other)?.clone(), rooms: [None, None], their_cpu: 0 })
    }

    fn take(&mut self, route: Route, len: usize) -> Result<Parts> {
        let (memory, shared) = (&self.node.memory, route.protocol == Protocol::InPlace);
        let room = match self.rooms[usize::from(shared)].take() {
            Some(room) => room,
            None if shared => Room::Shared(memory.block(&memory.staging, LARGEST)?),
            None => Room::Heap(vec![0; LARGEST]),
        };
        Parts::new([Front(room, len)])
    }

    fn put_back(&mut self, parts: Parts) {
        for Front(room, _) in parts.into_buffers() {
            let shared = matches!(room, Room::Shared(_));
            self.rooms[usize::from(shared)] = Some(room);
        }
    }

    async fn send(&mut self, route: Route, len: usize) -> Result<()> {
        let (tag, parts) = (
            u64::from(cpus::current().unwrap_or(0)) << 16 | (route.lane as u64) << 8 | route.protocol as u64,
            self.take(route, len)?,
        );
        let (group, to, element) = (CALIBRATION, &self.other, u8::CODE);
        let send = Send {
            group,
            to,
            tag,
            element,
            priority: None,
            deadline: None,
            step: 0,
            is_synchronous: false,
            route: Some(route),
        };
        let (parts, _) = self.node.transfers.send(send, parts)?.await?;
        self.put_back(parts);
        Ok(())
    }

    /// Receives into the memory that `expected` sends from. Returns the route and length of what came.
    async fn receive(&mut self, expected: Route) -> Result<(Route, usize)> {
        let pattern = Pattern::new(CALIBRATION, Some(self.other.id), None);
        let receive = Receive { pattern, members: None, element: u8::CODE, deadline: None };
        let parts = self.take(expected, LARGEST)?;
        let (parts, contents) = self.node.transfers.post(receive, Some(parts)).map_err(|error| *error)?.await?;
        self.put_back(parts);
        self.their_cpu = (contents.tag >> 16) as u32;
        let route = Lane::from_repr((contents.tag >> 8) as u8).zip(Protocol::from_repr(contents.tag as u8));
        let (lane, protocol) = route.ok_or_else(|| Error::malformed("a measurement names no route"))?;
        Ok((Route { protocol, lane }, contents.bytes))
    }

    /// Sends everything back the way that it came, as far as this side of the link allows.
    async fn echo(mut self) -> Result<()> {
        let mut last = Route { protocol: Protocol::Inline, lane: Lane::Shm };
        loop {
            let (route, len) = self.receive(last).await?;
            last = route;
            let lane =
                self.other.table().and_then(|table| table.lanes.iter().find(|lane| lane.lane == route.lane).copied());
            if lane.is_some_and(|lane| lane.reads_heap || route.protocol != Protocol::SingleCopy) {
                self.send(route, len).await?;
            } else {
                self.send(Route { protocol: Protocol::Rendezvous, ..route }, len).await?;
            }
        }
    }

    /// Half the fastest round trip, in nanoseconds.
    async fn time(&mut self, route: Route, len: usize, affinity: &Affinity) -> Result<f64> {
        let (start, mut fastest, mut trips) = (Instant::now(), Duration::MAX, 0);
        let same_host = self.node.member(self.other.id).host == self.node.member(self.node.id()).host;
        // A ring is slow on its first lap, which touches its pages.
        let least = if route.protocol == Protocol::Inline && route.lane == Lane::Shm { TRIPS.1 / 2 } else { TRIPS.0 };
        while trips < least || (trips < TRIPS.1 && start.elapsed() < POINT_TIME) {
            let sent = Instant::now();
            self.send(route, len).await?;
            self.receive(route).await?;
            if same_host && cpus::current() == Some(self.their_cpu) {
                affinity.avoid(self.their_cpu)?;
            } else {
                (fastest, trips) = (fastest.min(sent.elapsed()), trips + 1);
            }
        }
        Ok(fastest.as_nanos() as f64 / 2.0)
    }

    async fn open(&self) -> Vec<Capabilities> {
        let (ours, theirs) = (self.node.member(self.node.id()), self.node.member(self.other.id));
        let (expected, mut opened) = (ours.network_to(theirs).count(), None);
        self.other.want_open();
        loop {
            if let Some(table) = self.other.table() {
                let waited = opened.get_or_insert_with(Instant::now).elapsed();
                if self.other.shares_memory()
                    || table.lanes.len() == expected
                    || waited > LANE_TIME + fabric_time(&self.node)
                {
                    return table.lanes.clone();
                }
            }
            tokio::time::sleep(Duration::from_micros(200)).await;
        }
    }

    /// Each route gets the line through two sizes that span its range. A lane's costs change only together.
    async fn measure(mut self, costs: &mut Costs) -> Result<()> {
        let (lanes, mut measured) = (self.open().await, costs.clone());
        let affinity = Affinity(cpus::allowed());
        for lane in &lanes {
            let route = |protocol| Route { protocol, lane: lane.lane };
            let latency = self.time(route(Protocol::Inline), 8, &affinity).await?;
            if lane.maps_memory && latency > BUSY_NANOSECONDS {
                return Ok(());
            }
            let spans = [
                (Protocol::Inline, true, lane.least_eager / 2, lane.most_inline),
                (Protocol::Eager, true, 8 << 10, SLICE_BYTES),
                (Protocol::Rendezvous, true, SLICE_BYTES / 2, LARGEST),
                (Protocol::SingleCopy, lane.reads_heap, 16 << 10, LARGEST),
                (Protocol::ZeroCopy, lane.has_rdma, SLICE_BYTES, LARGEST),
                (Protocol::InPlace, lane.maps_memory, 4 << 10, SLICE_BYTES),
            ];
            for (protocol, _, small, large) in spans.into_iter().filter(|(_, possible, ..)| *possible) {
                let route = route(protocol);
                let (quick, slow) =
                    (self.time(route, small, &affinity).await?, self.time(route, large, &affinity).await?);
                measured.set(route, costs.get(route).through((small, quick), (large, slow), latency));
            }
            if lane.maps_memory {
                measured.reconcile();
            }
            measured.doubt(lane.lane);
            // A streamed message is copied as an eager one is in shared memory, and flows as pulled pieces do on a
            // network.
            let like = measured.get(route(if lane.maps_memory { Protocol::Eager } else { Protocol::Rendezvous }));
            measured.set(
                route(Protocol::Streamed),
                Cost { per_byte: like.per_byte, ..measured.get(route(Protocol::Eager)) },
            );
        }
        *costs = measured;
        Ok(())
    }
}

fn fabric_time(node: &Node) -> Duration {
    if node.settings.lanes.contains(&Lane::Fabric) { FABRIC_TIME } else { Duration::ZERO }
}

fn copy_per_byte() -> f64 {
    let (from, mut into) = (vec![1u8; SLICE_BYTES], vec![2u8; SLICE_BYTES]);
    let times = (0..4).map(|_| {
        let start = Instant::now();
        std::hint::black_box(&mut into).copy_from_slice(&from);
        start.elapsed()
    });
    times.min().unwrap_or_default().as_nanos() as f64 / SLICE_BYTES as f64
}

/// Rank 0's first neighbour, and the first rank that it reaches over a network.
pub fn counterparts(node: &Transport) -> impl Iterator<Item = usize> {
    let (root, member) = (node.member(NodeId(0)), |rank: &usize| node.member(NodeId(*rank as u32)));
    let neighbour = (1..node.size()).find(|rank| root.shares_memory_with(member(rank)));
    let far = (1..node.size())
        .find(|rank| !root.shares_memory_with(member(rank)) && root.network_to(member(rank)).count() > 0);
    neighbour.into_iter().chain(far)
}

/// `published` fails if rank 0 is lost first.
pub(crate) async fn agree(node: &Arc<Node>, published: oneshot::Receiver<Costs>) {
    let rank = node.id().index();
    let costs = if rank == 0 {
        let mut costs = Costs::default();
        let measure = async {
            for other in counterparts(node).filter(|_| node.settings.measure) {
                costs.copy_per_byte = copy_per_byte();
                Bench::new(node, other)?.measure(&mut costs).await?;
            }
            Result::<()>::Ok(())
        };
        let start = Instant::now();
        let outcome = timeout(BUDGET + fabric_time(node), measure).await;
        tracing::debug!(?outcome, time = ?start.elapsed(), "measured the protocols");
        costs = costs.overridden(&node.settings.costs);
        node.membership.command(Command::Publish(Box::new(costs.clone())));
        Some(costs)
    } else {
        let echo = async {
            if !node.settings.is_newcomer && counterparts(node).any(|other| other == rank) {
                let _ = async { Bench::new(node, 0)?.echo().await }.await;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            published = published => published.ok(),
            never = echo => never,
        }
    };
    node.transfers.end_calibration();
    node.agreed_costs.lock().clone_from(&costs);
    node.set_costs(costs.unwrap_or_default().overridden(&node.settings.costs));
}
