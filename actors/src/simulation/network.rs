//! Streams that delay what they carry, each in its own way, and lose nothing unless an end is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use conga_core::selection::Protocol;
use conga_core::wire::{Header, Membership as Wire, Priority};
use conga_core::{Departure, NodeId};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHasher};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Lane;
use crate::lanes::{Body, LaneWriter, Wrote};

const PIPE_BYTES: usize = 4096;

pub(super) enum Packet {
    Word(Wire),
    /// The end of a membership connection or a lifeline, which may overtake words.
    Closed(Departure),
    Open(Lane),
    Bytes(Lane, Priority, Vec<u8>),
}

impl Packet {
    fn stream(&self) -> u8 {
        match self {
            Self::Word(_) => 0,
            Self::Closed(_) => 1,
            Self::Open(lane) => 2 + *lane as u8,
            Self::Bytes(lane, priority, _) => 8 + 4 * *lane as u8 + *priority as u8,
        }
    }
}

type Parcel = (NodeId, NodeId, Packet);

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
    sides: Vec<bool>,
    gone: Vec<bool>,
    /// Who follows each rank's lifeline.
    attendants: Vec<BTreeSet<NodeId>>,
    is_killed: Vec<bool>,
    outvoted: BTreeMap<NodeId, Vec<NodeId>>,
    history: FxHasher,
}

impl State {
    /// Mostly none, since the clock steps by milliseconds, and now and then long enough to be overtaken by much.
    fn delay(&mut self) -> Duration {
        let most = [0, 0, 0, 0, 1, 2, 4, 20][self.random.usize(..8)];
        Duration::from_millis(self.random.u64(..=most))
    }

    fn is_cut(&self, from: NodeId, to: NodeId) -> bool {
        self.sides[from.index()] != self.sides[to.index()]
    }
}

#[derive(Clone)]
pub struct Network(Arc<(Mutex<State>, Notify, Notify)>);

impl Network {
    pub(super) fn new(seed: u64, size: usize) -> Self {
        let (travelling, tails, held, outvoted, history) = Default::default();
        let (random, began, flags) = (fastrand::Rng::with_seed(!seed), Instant::now(), || vec![false; size]);
        let (sides, gone, is_killed, attendants) = (flags(), flags(), flags(), vec![BTreeSet::new(); size]);
        let state = State {
            random,
            began,
            travelling,
            posted: 0,
            tails,
            held,
            sides,
            gone,
            attendants,
            is_killed,
            outvoted,
            history,
        };
        Self(Arc::new((state.into(), Notify::new(), Notify::new())))
    }

    fn state(&self) -> parking_lot::MutexGuard<'_, State> {
        self.0.0.lock()
    }

    /// A killed process is missed at once on its host. One whose host fails only falls silent.
    pub fn crash(&self, rank: usize, is_killed: bool) {
        self.state().is_killed[rank] = is_killed;
        self.depart(NodeId(rank as u32), is_killed.then_some(Departure::Died), []);
    }

    /// Nothing crosses between the two sides until a later call puts them together.
    pub fn partition(&self, sides: Vec<bool>) {
        let mut state = self.state();
        state.sides = sides;
        // They go ahead of whatever their streams have been given since.
        for (place, parcel) in (0..).zip(std::mem::take(&mut state.held)) {
            let began = state.began;
            state.travelling.insert((began, place), parcel);
        }
        self.0.1.notify_one();
        self.0.2.notify_waiters();
    }

    /// A digest of when every packet arrived, and what it held.
    pub fn history(&self) -> u64 {
        self.state().history.finish()
    }

    pub(super) fn record(&self, id: NodeId, outvoted: Vec<NodeId>) {
        self.state().outvoted.insert(id, outvoted);
    }

    pub(super) fn outvoted_by(&self, id: NodeId) -> Vec<NodeId> {
        self.state().outvoted.get(&id).cloned().unwrap_or_default()
    }

    pub(super) fn attend(&self, attendant: NodeId, id: NodeId) {
        let mut state = self.state();
        state.attendants[id.index()].insert(attendant);
        if state.is_killed[id.index()] {
            self.enqueue(&mut state, (id, attendant, Packet::Closed(Departure::Died)));
        }
    }

    pub(super) fn depart(&self, id: NodeId, goodbye: Option<Departure>, contacts: impl IntoIterator<Item = NodeId>) {
        let mut told = self.state().attendants[id.index()].clone();
        told.extend(contacts);
        for (to, how) in told.into_iter().zip(std::iter::repeat(goodbye).map_while(|how| how)) {
            self.post(id, to, Packet::Closed(how));
        }
        self.state().gone[id.index()] = true;
    }

    pub(super) fn post(&self, from: NodeId, to: NodeId, packet: Packet) {
        let mut state = self.state();
        if !state.gone[from.index()] {
            self.enqueue(&mut state, (from, to, packet));
        }
    }

    fn enqueue(&self, state: &mut State, parcel: Parcel) {
        let due = Instant::now() + state.delay();
        let tail = state.tails.entry((parcel.0, parcel.1, parcel.2.stream())).or_insert(due);
        *tail = due.max(*tail);
        state.posted += 1;
        state.travelling.insert((*tail, u64::from(u32::MAX) + state.posted), parcel);
        self.0.1.notify_one();
    }

    pub(super) async fn next(&self) -> Parcel {
        // What a packet wakes sometimes runs before the next one arrives.
        if self.state().random.bool() {
            crate::poller::take_turns().await;
        }
        loop {
            let due = match self.take_due() {
                Ok(parcel) => return parcel,
                Err(due) => due.unwrap_or(Instant::now() + Duration::from_secs(3600)),
            };
            let _ = tokio::time::timeout_at(due, self.0.1.notified()).await;
        }
    }

    fn take_due(&self) -> Result<Parcel, Option<Instant>> {
        let (state, now) = (&mut *self.state(), Instant::now());
        loop {
            let first = state.travelling.first_entry().ok_or(None)?;
            if first.key().0 > now {
                return Err(Some(first.key().0));
            }
            let (from, to, packet) = first.remove();
            if state.is_cut(from, to) {
                state.held.push((from, to, packet));
            } else if !state.gone[to.index()] {
                let bytes = if let Packet::Bytes(.., bytes) = &packet { &bytes[..] } else { &[] };
                (now - state.began, from, to, packet.stream(), bytes).hash(&mut state.history);
                return Ok((from, to, packet));
            }
        }
    }

    /// Returns when something would have arrived.
    pub(super) async fn cross(&self, from: NodeId, to: NodeId) {
        let delay = self.state().delay();
        tokio::time::sleep(delay).await;
        let is_blocked = |state: &State| state.is_cut(from, to) || state.gone[from.index()] || state.gone[to.index()];
        while is_blocked(&self.state()) {
            self.0.2.notified().await;
        }
        let state = &mut *self.state();
        (Instant::now() - state.began, from, to).hash(&mut state.history);
    }

    /// The two ends of a byte stream, for windows.
    pub(super) fn pipe(&self, from: NodeId, to: NodeId) -> (DuplexStream, DuplexStream) {
        let [(ours, near), (theirs, far)] = [(); 2].map(|()| tokio::io::duplex(PIPE_BYTES));
        let [(near_read, near_write), (far_read, far_write)] = [near, far].map(tokio::io::split);
        for (from, to, mut read, mut write) in [(from, to, near_read, far_write), (to, from, far_read, near_write)] {
            let network = self.clone();
            actix::spawn(async move {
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

pub(super) struct Writer {
    pub network: Network,
    pub from: NodeId,
    pub to: NodeId,
    pub lane: Lane,
}

impl LaneWriter for Writer {
    /// Some frames arrive in two parts.
    fn write(&mut self, header: &Header, body: &mut Body<'_>, _: Protocol) -> Wrote {
        let mut front = header.to_bytes().to_vec();
        body.take().parts().iter().for_each(|part| front.extend_from_slice(part));
        let cut = self.network.state().random.usize(1..4 * front.len());
        let back = front.split_off(cut.min(front.len()));
        for bytes in [front, back].into_iter().filter(|bytes| !bytes.is_empty()) {
            self.network.post(self.from, self.to, Packet::Bytes(self.lane, header.priority, bytes));
        }
        Wrote::All
    }
}
