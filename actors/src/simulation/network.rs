//! Streams that delay what they carry, each in its own way, and lose nothing unless an end is gone or they are reset.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use actix::ArbiterHandle;
use conga_core::wire::{Loss, Membership as Wire, Priority};
use conga_core::{Departure, NodeId};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHasher};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Lane;

const PIPE_BYTES: usize = 4096;

pub(super) enum Packet {
    Word(Wire),
    /// The end of a membership connection, which may overtake words. The goodbye of a rank that failed has a proof.
    Closed(Departure, Option<Vec<NodeId>>),
    /// The end of a lifeline, with the first rank that the sender had lost.
    Ended(Departure, Option<Loss>),
    /// A neighbour's end of a shared-memory link.
    Connect(UnixStream),
    Open(Lane),
    Bytes(Lane, Priority, Vec<u8>),
    /// The sender has closed this priority's TCP connection.
    HungUp(Priority),
    /// A router has ended the TCP connections.
    Reset,
}

impl Packet {
    fn stream(&self) -> u8 {
        let of_lane = |lane: Lane, priority: Priority| 8 + 4 * lane as u8 + priority as u8;
        match self {
            Self::Word(_) => 0,
            Self::Closed(..) => 1,
            Self::Ended(..) => 2,
            Self::Reset => 3,
            Self::Connect(_) => 4,
            Self::Open(lane) => 4 + *lane as u8,
            Self::Bytes(lane, priority, _) => of_lane(*lane, *priority),
            Self::HungUp(priority) => of_lane(Lane::Tls, *priority),
        }
    }

    pub fn is_for_membership(&self) -> bool {
        matches!(self, Self::Word(_) | Self::Closed(..) | Self::Ended(..))
    }

    fn is_on_tcp(&self) -> bool {
        matches!(self, Self::Bytes(Lane::Tls, ..) | Self::HungUp(_))
    }
}

type Parcel = (NodeId, NodeId, Packet);

/// What the network knows of one rank.
#[derive(Default)]
struct Station {
    is_gone: bool,
    /// It is gone, and so is its lifeline.
    has_ended: bool,
    /// Whom each neighbour has said that it outvoted.
    notes: BTreeMap<NodeId, Vec<NodeId>>,
    /// Who follows its lifeline.
    attendants: BTreeSet<NodeId>,
}

struct State {
    random: fastrand::Rng,
    began: Instant,
    /// By when each is due, and then in the order of posting.
    travelling: BTreeMap<(Instant, u64), Parcel>,
    posted: u64,
    /// When each stream's latest packet is due.
    tails: FxHashMap<(NodeId, NodeId, u8), Instant>,
    /// Packets that met a partition.
    held: Vec<Parcel>,
    /// The ranks on one side of a partition.
    apart: BTreeSet<NodeId>,
    stations: Vec<Station>,
    /// The open ends of TCP lanes, each as its rank and the peer; and the ends that were reset.
    connected: BTreeSet<(NodeId, NodeId)>,
    reset: BTreeSet<(NodeId, NodeId)>,
    history: FxHasher,
}

impl State {
    /// Mostly none, since the clock steps by milliseconds, and now and then long enough to be overtaken by much.
    fn delay(&mut self) -> Duration {
        let most = [0, 0, 0, 0, 1, 2, 4, 20][self.random.usize(..8)];
        Duration::from_millis(self.random.u64(..=most))
    }

    fn station(&mut self, id: NodeId) -> &mut Station {
        self.stations.resize_with(self.stations.len().max(id.index() + 1), Station::default);
        &mut self.stations[id.index()]
    }

    fn is_cut(&self, from: NodeId, to: NodeId) -> bool {
        self.apart.contains(&from) != self.apart.contains(&to)
    }

    fn holds(&self, (from, to, packet): &Parcel) -> bool {
        self.is_cut(*from, *to) && !matches!(packet, Packet::Connect(_) | Packet::Ended(..) | Packet::Reset)
    }

    fn discard(&mut self, is_lost: impl Fn(&Parcel) -> bool) {
        self.travelling.retain(|_, parcel| !is_lost(parcel));
        self.held.retain(|parcel| !is_lost(parcel));
    }
}

struct Shared {
    state: Mutex<State>,
    posted: Notify,
    healed: Notify,
    /// Runs tasks outside every process.
    arbiter: ArbiterHandle,
}

#[derive(Clone)]
pub(super) struct Network(Arc<Shared>);

impl Network {
    pub fn new(seed: u64) -> Self {
        let (travelling, posted, tails, held, apart, stations, connected, reset, history) = Default::default();
        let (random, began) = (fastrand::Rng::with_seed(!seed), Instant::now());
        let state =
            State { random, began, travelling, posted, tails, held, apart, stations, connected, reset, history };
        let (state, arbiter) = (state.into(), actix::Arbiter::current());
        Self(Arc::new(Shared { state, posted: Notify::new(), healed: Notify::new(), arbiter }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    pub fn random(&self) -> fastrand::Rng {
        self.state().random.fork()
    }

    /// What it has sent may not have left it yet. If it `is_killed`, its host closes its sockets.
    pub fn crash(&self, id: NodeId, is_killed: bool) {
        let mut state = self.state();

        if state.random.bool() {
            state.discard(|(from, ..)| *from == id);
        }
        let peers: Vec<_> = state.connected.iter().filter(|(from, _)| *from == id).map(|(_, to)| *to).collect();
        drop(state);
        if is_killed {
            peers.into_iter().for_each(|to| self.hang_up(id, to));
            self.end_lifeline(id, &Departure::Died, &None);
        }
        self.state().station(id).is_gone = true;
    }

    pub fn partition(&self, apart: BTreeSet<NodeId>) {
        let mut state = self.state();
        state.apart = apart;
        // They go ahead of whatever their streams have been given since.
        for (place, parcel) in (0..).zip(std::mem::take(&mut state.held)) {
            let began = state.began;
            state.travelling.insert((began, place), parcel);
        }
        self.0.posted.notify_one();
        self.0.healed.notify_waiters();
    }

    pub fn connect(&self, from: NodeId, to: NodeId) {
        self.state().connected.insert((from, to));
    }

    pub fn hang_up(&self, from: NodeId, to: NodeId) {
        if self.state().connected.remove(&(from, to)) {
            // The peer acts on whichever connection ends first.
            self.post(from, to, Packet::HungUp(Priority::ALL[self.random().usize(..3)]));
        }
    }

    /// Ends the TCP connections between two ranks, if they have any.
    pub fn reset(&self, one: NodeId, other: NodeId) {
        let (state, ends) = (&mut *self.state(), [(one, other), (other, one)]);
        if ends.iter().all(|end| state.connected.contains(end)) {
            state.discard(|(from, to, packet)| ends.contains(&(*from, *to)) && packet.is_on_tcp());
            state.reset.extend(ends);
            ends.into_iter().for_each(|(from, to)| self.enqueue(state, (from, to, Packet::Reset)));
        }
    }

    pub fn history(&self) -> u64 {
        self.state().history.finish()
    }

    pub fn attend(&self, attendant: NodeId, id: NodeId) {
        let mut state = self.state();
        state.station(id).attendants.insert(attendant);
        if state.station(id).has_ended {
            self.enqueue(&mut state, (id, attendant, Packet::Ended(Departure::Died, None)));
        }
    }

    /// Nothing that the rank posts later is carried.
    pub fn end_lifeline(&self, id: NodeId, how: &Departure, culprit: &Option<Loss>) {
        let attendants = self.state().station(id).attendants.clone();
        attendants.into_iter().for_each(|to| self.post(id, to, Packet::Ended(how.clone(), culprit.clone())));
        let mut state = self.state();
        let station = state.station(id);
        (station.is_gone, station.has_ended) = (true, true);
    }

    pub fn leave_note(&self, from: NodeId, to: NodeId, outvoted: Vec<NodeId>) {
        self.state().station(to).notes.insert(from, outvoted);
    }

    pub fn read_note(&self, from: NodeId, to: NodeId) -> Vec<NodeId> {
        self.state().station(to).notes.remove(&from).unwrap_or_default()
    }

    pub fn post(&self, from: NodeId, to: NodeId, packet: Packet) {
        let mut state = self.state();
        let is_lost = state.station(from).is_gone || (packet.is_on_tcp() && state.reset.contains(&(from, to)));
        if !is_lost {
            self.enqueue(&mut state, (from, to, packet));
        }
    }

    fn enqueue(&self, state: &mut State, parcel: Parcel) {
        let due = Instant::now() + state.delay();
        let tail = state.tails.entry((parcel.0, parcel.1, parcel.2.stream())).or_insert(due);
        *tail = due.max(*tail);
        state.posted += 1;
        state.travelling.insert((*tail, u64::from(u32::MAX) + state.posted), parcel);
        self.0.posted.notify_one();
    }

    pub async fn next(&self) -> Parcel {
        // What a packet wakes sometimes runs before the next one arrives.
        if self.state().random.bool() {
            crate::poller::take_turns().await;
        }
        loop {
            match self.take_due() {
                Ok(parcel) => return parcel,
                Err(Some(due)) => drop(tokio::time::timeout_at(due, self.0.posted.notified()).await),
                Err(None) => self.0.posted.notified().await,
            }
        }
    }

    fn take_due(&self) -> Result<Parcel, Option<Instant>> {
        let (state, now) = (&mut *self.state(), Instant::now());
        loop {
            let first = state.travelling.first_entry().ok_or(None)?;
            if first.key().0 > now {
                return Err(Some(first.key().0));
            }
            let parcel = first.remove();
            if state.holds(&parcel) {
                state.held.push(parcel);
                continue;
            }
            let (from, to, packet) = &parcel;
            let bytes = if let Packet::Bytes(.., bytes) = packet { &bytes[..] } else { &[] };
            (now - state.began, from, to, packet.stream(), bytes).hash(&mut state.history);
            return Ok(parcel);
        }
    }

    /// Returns when something would have arrived.
    pub async fn cross(&self, from: NodeId, to: NodeId) {
        let delay = self.state().delay();
        tokio::time::sleep(delay).await;
        let is_blocked =
            |state: &mut State| state.is_cut(from, to) || state.station(from).is_gone || state.station(to).is_gone;
        while is_blocked(&mut self.state()) {
            self.0.healed.notified().await;
        }
        let state = &mut *self.state();
        (Instant::now() - state.began, from, to).hash(&mut state.history);
    }

    /// The two ends of a byte stream, for windows.
    pub fn pipe(&self, from: NodeId, to: NodeId) -> (DuplexStream, DuplexStream) {
        let [(ours, near), (theirs, far)] = [(); 2].map(|()| tokio::io::duplex(PIPE_BYTES));
        let [(near_read, near_write), (far_read, far_write)] = [near, far].map(tokio::io::split);
        for (from, to, mut read, mut write) in [(from, to, near_read, far_write), (to, from, far_read, near_write)] {
            let network = self.clone();
            self.0.arbiter.spawn(async move {
                let mut bytes = [0; PIPE_BYTES];
                while let Ok(len @ 1..) = read.read(&mut bytes).await {
                    network.cross(from, to).await;
                    let _ = write.write_all(&bytes[..len]).await;
                }
            });
        }
        (ours, theirs)
    }
}
