//! The simulated network. Each stream between two ranks keeps its order and has random delays of its own. Nothing is
//! lost unless a rank is gone or a connection is broken.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use conga_core::wire::{Loss, Membership, Priority};
use conga_core::{Departure, NodeId};
use conga_transport::turns::Turn;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHasher};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::links::Ringing;
use conga_core::selection::Lane;

pub(super) enum Packet {
    Membership(Membership),
    /// The end of a membership connection, which may overtake its messages. A rank that failed adds a proof, which
    /// lists the ranks that it outvoted.
    Closed(Departure, Option<Vec<NodeId>>),
    /// The end of an exit watch, with the first rank that the sender had lost.
    Ended(Departure, Option<Loss>),
    Call(Ringing),
    Answer(Lane, oneshot::Sender<Answer>, Answer),
    Segment(Arc<Wire>, Segment),
}

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Taken,
    Declined,
    Refused,
}

pub(super) enum Segment {
    Bytes(Priority, Vec<u8>),
    /// It follows the bytes of this priority, and may overtake the others'.
    End(Priority, Option<Departure>),
}

/// One connection of a network lane.
pub(super) struct Wire {
    pub lane: Lane,
    ends: [(NodeId, UnboundedSender<Segment>); 2],
    /// It carries no more bytes.
    is_broken: AtomicBool,
}

impl Wire {
    pub fn deliver(&self, to: NodeId, segment: Segment) {
        if !(self.is_broken.load(Relaxed) && matches!(segment, Segment::Bytes(..))) {
            let _ = self.ends[usize::from(self.ends[1].0 == to)].1.send(segment);
        }
    }

    fn other(&self, end: NodeId) -> NodeId {
        self.ends[usize::from(self.ends[0].0 == end)].0
    }
}

impl Packet {
    fn stream(&self) -> u8 {
        match self {
            Self::Membership(_) => 0,
            Self::Closed(..) => 1,
            Self::Ended(..) => 2,
            Self::Call(Ringing { lane, .. }) | Self::Answer(lane, ..) => 4 + *lane as u8,
            Self::Segment(wire, Segment::Bytes(priority, _) | Segment::End(priority, _)) => {
                8 + 4 * wire.lane as u8 + *priority as u8
            }
        }
    }

    /// Whether a partition stops it.
    fn crosses_network(&self) -> bool {
        !matches!(self, Self::Ended(..) | Self::Call(Ringing { lane: Lane::Shm, .. }) | Self::Answer(Lane::Shm, ..))
    }
}

/// A packet, after its sender and its receiver.
type Addressed = (NodeId, NodeId, Packet);

/// What the network knows of one rank.
#[derive(Default)]
struct RankState {
    is_gone: bool,
    /// It is gone, and so is its exit watch.
    has_ended: bool,
    /// Whom each neighbour has said that it outvoted.
    notes: BTreeMap<NodeId, Vec<NodeId>>,
    /// The ranks that are told when its process ends.
    watchers: BTreeSet<NodeId>,
}

struct State {
    random: fastrand::Rng,
    began: Instant,
    /// By when each is due, and then in the order of posting.
    travelling: BTreeMap<(Instant, u64), Addressed>,
    posted: u64,
    /// When each stream's latest packet is due.
    tails: FxHashMap<(NodeId, NodeId, u8), Instant>,
    /// Packets that met a partition.
    held: Vec<Addressed>,
    /// The ranks on one side of a partition.
    apart: BTreeSet<NodeId>,
    ranks: Vec<RankState>,
    wires: Vec<Weak<Wire>>,
    history: FxHasher,
}

impl State {
    /// A packet's delay. It is mostly zero, since the clock steps by whole milliseconds, and now and then long enough
    /// for many packets to overtake it.
    fn delay(&mut self) -> Duration {
        let most = [0, 0, 0, 0, 1, 2, 4, 20][self.random.usize(..8)];
        Duration::from_millis(self.random.u64(..=most))
    }

    fn rank(&mut self, id: NodeId) -> &mut RankState {
        self.ranks.resize_with(self.ranks.len().max(id.index() + 1), RankState::default);
        &mut self.ranks[id.index()]
    }

    fn is_cut(&self, from: NodeId, to: NodeId) -> bool {
        self.apart.contains(&from) != self.apart.contains(&to)
    }

    fn holds(&self, (from, to, packet): &Addressed) -> bool {
        self.is_cut(*from, *to) && packet.crosses_network()
    }

    /// Removes the packets that a rank has sent. Drop them only after unlocking the network, since dropping one may
    /// post another.
    fn discard(&mut self, from: NodeId) -> Vec<Addressed> {
        let travelling =
            self.travelling.extract_if(.., |_, (sender, ..)| *sender == from).map(|(_, addressed)| addressed);
        travelling.chain(self.held.extract_if(.., |(sender, ..)| *sender == from)).collect()
    }

    fn wires(&mut self) -> Vec<Arc<Wire>> {
        self.wires.retain(|wire| wire.strong_count() > 0);
        self.wires.iter().filter_map(Weak::upgrade).collect()
    }
}

struct Shared {
    state: Mutex<State>,
    posted: Notify,
}

#[derive(Clone)]
pub(super) struct Network(Arc<Shared>);

impl Network {
    pub fn new(seed: u64) -> Self {
        let (travelling, posted, tails, held, apart, ranks, wires, history) = Default::default();
        let (random, began) = (fastrand::Rng::with_seed(!seed), Instant::now());
        let state = State { random, began, travelling, posted, tails, held, apart, ranks, wires, history };
        Self(Arc::new(Shared { state: state.into(), posted: Notify::new() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    pub fn random(&self) -> fastrand::Rng {
        self.state().random.fork()
    }

    /// Ends a rank, and at random loses the packets that it has under way. If it `is_killed`, its host closes its
    /// sockets.
    pub fn crash(&self, id: NodeId, is_killed: bool) {
        let mut state = self.state();
        let (unsent, wires) = (state.random.bool().then(|| state.discard(id)), state.wires());
        drop(state);
        if is_killed {
            let is_own = |wire: &&Arc<Wire>| wire.lane != Lane::Quic && wire.ends.iter().any(|(end, _)| *end == id);
            wires.iter().filter(is_own).for_each(|wire| self.hang_up(wire, id, None));
            self.end_exit_watch(id, &Departure::Died, &None);
        }
        self.state().rank(id).is_gone = true;
        drop(unsent);
    }

    /// Drops the packets that are under way, since they may hold references to the network.
    pub fn clear(&self) {
        let mut state = self.state();
        state.ranks.iter_mut().for_each(|rank| rank.is_gone = true);
        let undelivered = (std::mem::take(&mut state.travelling), std::mem::take(&mut state.held));
        drop((state, undelivered));
    }

    pub fn partition(&self, apart: BTreeSet<NodeId>) {
        let mut state = self.state();
        state.apart = apart;
        // They go ahead of whatever their streams have been given since.
        for (place, addressed) in (0..).zip(std::mem::take(&mut state.held)) {
            let began = state.began;
            state.travelling.insert((began, place), addressed);
        }
        self.0.posted.notify_one();
    }

    /// Makes a connection, and returns it with a receiver for each of its ends.
    pub fn connect(&self, lane: Lane, [one, other]: [NodeId; 2]) -> (Arc<Wire>, [UnboundedReceiver<Segment>; 2]) {
        let [(to_one, at_one), (to_other, at_other)] = [(); 2].map(|()| unbounded_channel());
        let wire = Arc::new(Wire { lane, ends: [(one, to_one), (other, to_other)], is_broken: false.into() });
        self.state().wires.push(Arc::downgrade(&wire));
        (wire, [at_one, at_other])
    }

    pub fn hang_up(&self, wire: &Arc<Wire>, from: NodeId, farewell: Option<Departure>) {
        // The peer acts on whichever connection ends first.
        let end = Segment::End(Priority::ALL[self.random().usize(..3)], farewell);
        self.post(from, wire.other(from), Packet::Segment(wire.clone(), end));
    }

    /// Breaks some or all connections between two ranks. Each end finds that out within `most_delay`.
    pub fn break_wires(&self, one: NodeId, other: NodeId, most_delay: Duration) {
        let state = &mut *self.state();
        let spared = [None, Some(Lane::Quic), Some(Lane::Tls)][state.random.usize(..3)];
        let is_hit =
            |wire: &Arc<Wire>| Some(wire.lane) != spared && wire.other(one) == other && wire.other(other) == one;
        for wire in state.wires().into_iter().filter(is_hit) {
            wire.is_broken.store(true, Relaxed);
            for (from, to) in [(one, other), (other, one)] {
                let due = Instant::now() + most_delay.mul_f32(state.random.f32());
                self.schedule(
                    state,
                    due,
                    (from, to, Packet::Segment(wire.clone(), Segment::End(Priority::Bulk, None))),
                );
            }
        }
    }

    pub fn history(&self) -> u64 {
        self.state().history.finish()
    }

    pub fn watch_exit(&self, watcher: NodeId, id: NodeId) {
        let mut state = self.state();
        state.rank(id).watchers.insert(watcher);
        if state.rank(id).has_ended {
            self.enqueue(&mut state, (id, watcher, Packet::Ended(Departure::Died, None)));
        }
    }

    /// Nothing that the rank posts later is carried.
    pub fn end_exit_watch(&self, id: NodeId, how: &Departure, culprit: &Option<Loss>) {
        let watchers = self.state().rank(id).watchers.clone();
        watchers.into_iter().for_each(|to| self.post(id, to, Packet::Ended(how.clone(), culprit.clone())));
        let mut state = self.state();
        let rank = state.rank(id);
        (rank.is_gone, rank.has_ended) = (true, true);
    }

    pub fn leave_note(&self, from: NodeId, to: NodeId, outvoted: Vec<NodeId>) {
        self.state().rank(to).notes.insert(from, outvoted);
    }

    pub fn read_note(&self, from: NodeId, to: NodeId) -> Vec<NodeId> {
        self.state().rank(to).notes.remove(&from).unwrap_or_default()
    }

    pub fn post(&self, from: NodeId, to: NodeId, packet: Packet) {
        let is_gone = self.state().rank(from).is_gone;
        if !is_gone {
            self.post_for_host(from, to, packet);
        }
    }

    pub fn post_for_host(&self, from: NodeId, to: NodeId, packet: Packet) {
        self.enqueue(&mut self.state(), (from, to, packet));
    }

    fn enqueue(&self, state: &mut State, addressed: Addressed) {
        let due = Instant::now() + state.delay();
        let (from, to, packet) = &addressed;
        let tail = state.tails.entry((*from, *to, packet.stream())).or_insert(due);
        *tail = due.max(*tail);
        let due = *tail;
        self.schedule(state, due, addressed);
    }

    fn schedule(&self, state: &mut State, due: Instant, addressed: Addressed) {
        state.posted += 1;
        state.travelling.insert((due, u64::from(u32::MAX) + state.posted), addressed);
        self.0.posted.notify_one();
    }

    pub async fn next(&self) -> Addressed {
        // What a packet wakes sometimes runs before the next one arrives.
        if self.state().random.bool() {
            Turn::Tasks.give().await;
        }
        loop {
            match self.take_due() {
                Ok(addressed) => return addressed,
                Err(Some(due)) => drop(tokio::time::timeout_at(due, self.0.posted.notified()).await),
                Err(None) => self.0.posted.notified().await,
            }
        }
    }

    fn take_due(&self) -> Result<Addressed, Option<Instant>> {
        let (state, now) = (&mut *self.state(), Instant::now());
        loop {
            let first = state.travelling.first_entry().ok_or(None)?;
            if first.key().0 > now {
                return Err(Some(first.key().0));
            }
            let addressed = first.remove();
            if state.holds(&addressed) {
                state.held.push(addressed);
                continue;
            }
            let (from, to, packet) = &addressed;
            let bytes = if let Packet::Segment(_, Segment::Bytes(_, bytes)) = packet { &bytes[..] } else { &[] };
            (now - state.began, from, to, packet.stream(), bytes).hash(&mut state.history);
            return Ok(addressed);
        }
    }
}
