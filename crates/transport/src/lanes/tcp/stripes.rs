//! Spreads a lane's bulk over more connections, and those over threads.
//!
//! A cloud caps one flow at a fraction of the card, and one thread encrypts a few GB/s. So a sender dials further
//! connections, its *stripes*, if bulk waits for the network most of the time, or if it sends much and has CPUs to
//! spare. Each large frame goes to the connection that has least ahead of it, and the link puts them back in order.
//!
//! Only its dialler sends on a stripe, and keeps the frames until they are acknowledged. To the dialler, the end of a
//! stripe is therefore a failure of the lane. The side that accepted it ignores its end. So the dialler may close a
//! stripe whenever all is acknowledged, and does once it has been idle for a while.
//!
//! The lock here is taken after the link's, and before a connection's.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use conga_core::NodeId;
use conga_core::limits::SLICE_BYTES;
use conga_core::selection::Lane;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connection::{Socket, TcpConnection};
use crate::lane::{LaneEnd, Report};
use crate::lanes::{Calls, Router};
use crate::net::descriptors;
use crate::worker::BulkThreads;
use crate::{Inlet, Transport};

/// The most connections for bulk, counting the lane's own.
const MOST_FLOWS: usize = 8;
/// For all of a rank's stripes, dialled or accepted, and their threads, unless a sixteenth of its limit is less.
const MOST_DESCRIPTORS: u64 = 192;
/// A shorter frame is not worth another connection or thread, and a shorter queue counts as none.
const STRIPED_BYTES: usize = 64 << 10;
/// The flows are doubled if they were congested for half of a period as long as this.
const PERIOD: Duration = Duration::from_millis(10);
/// Sending this much bulk within one tick makes extra threads worthwhile.
const THREADED_BYTES: usize = 16 << 20;
/// Ticks after which idle stripes are closed.
const IDLE_TICKS: u8 = 10;
/// No stripe is dialled to a peer for this long after one has failed to open or has stalled, since it may have taken a
/// bad path.
const PAUSE: Duration = Duration::from_secs(60);

/// Dials one stripe to that address, with segments of at most that length. `None` if it is declined.
type DialFn = fn(Arc<Transport>, Lane, (SocketAddr, NodeId), u32) -> BoxFuture<'static, io::Result<Option<Socket>>>;

/// What all of a rank's stripes share.
pub(super) struct StripePool {
    pub transport: Arc<Transport>,
    pub route: Router,
    dial: DialFn,
    /// The helper thread's runtime, on which stripes are dialled.
    runtime: Handle,
    room: Arc<Semaphore>,
    threads: BulkThreads,
    open: Mutex<HashMap<(NodeId, Lane), Weak<Stripes>>>,
    /// When each peer's last pause began.
    pauses: Mutex<HashMap<NodeId, Instant>>,
}

impl StripePool {
    pub fn new(calls: &Calls, dial: DialFn) -> Arc<Self> {
        let (transport, route) = (calls.transport.clone(), calls.route.clone());
        let room = Arc::new(Semaphore::new(MOST_DESCRIPTORS.min(descriptors::limit() / 16) as usize));
        let threads = BulkThreads::new(&transport.settings, transport.member(transport.id()), room.clone());
        Arc::new(Self {
            transport,
            route,
            dial,
            runtime: Handle::current(),
            room,
            threads,
            open: Mutex::default(),
            pauses: Mutex::default(),
        })
    }

    fn pause(&self, peer: NodeId) {
        self.pauses.lock().insert(peer, Instant::now());
    }

    fn is_paused(&self, peer: NodeId) -> bool {
        self.pauses.lock().get(&peer).is_some_and(|began| began.elapsed() < PAUSE)
    }

    /// A function that adds a stripe which the peer has dialled. `None` if the lane is closed or there is no room.
    pub fn acceptor(&self, from: NodeId, lane: Lane) -> Option<impl FnOnce(Socket) -> io::Result<()> + use<>> {
        let stripes = self.open.lock().get(&(from, lane))?.upgrade()?;
        let place = self.room.clone().try_acquire_owned().ok()?;
        Some(move |socket| stripes.add(socket, place, Role::Accepted))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Dialled,
    Accepted,
}

pub(super) struct Stripes {
    state: Mutex<State>,
    pool: Arc<StripePool>,
    inlet: Inlet,
    report: Report,
}

#[derive(Default)]
struct State {
    /// What this rank sends bulk on, the lane's own connection first. Empty once the lane is closed.
    flows: Vec<Arc<TcpConnection>>,
    accepted: Vec<Weak<TcpConnection>>,
    congestion: Congestion,
    /// The bulk that was sent in this tick.
    bytes: usize,
    idle_ticks: u8,
    is_dialling: bool,
}

/// How much of the time the sockets have had long queues.
#[derive(Default)]
struct Congestion {
    period_began: Option<Instant>,
    /// The time of the last check, if the queues were long then.
    since: Option<Instant>,
    total: Duration,
}

impl Congestion {
    /// Returns whether a period has ended that was mostly congested.
    fn note(&mut self, is_congested: bool, now: Instant) -> bool {
        let before = std::mem::replace(&mut self.since, is_congested.then_some(now));
        self.total += before.filter(|_| is_congested).map_or(Duration::ZERO, |before| now - before);
        let period = now - *self.period_began.get_or_insert(now);
        if period < PERIOD {
            return false;
        }
        self.period_began = Some(now);
        2 * std::mem::take(&mut self.total) >= period
    }
}

impl Stripes {
    pub fn new(pool: &Arc<StripePool>, own: Arc<TcpConnection>, inlet: Inlet, report: Report) -> Arc<Self> {
        let (key, state) = ((inlet.link.id, inlet.lane), Mutex::new(State { flows: vec![own], ..State::default() }));
        let stripes = Arc::new(Self { state, pool: pool.clone(), inlet, report });
        let mut open = pool.open.lock();
        if open.len() == open.capacity() {
            open.retain(|_, stripes| stripes.strong_count() > 0);
        }
        open.insert(key, Arc::downgrade(&stripes));
        stripes
    }

    /// The connection to send a body of this length on.
    pub fn flow_for(self: &Arc<Self>, bytes: usize) -> Arc<TcpConnection> {
        let state = &mut *self.state.lock();
        let index = if bytes >= STRIPED_BYTES { self.choose(state, bytes) } else { 0 };
        state.flows[index].clone()
    }

    /// The flow for a large frame. It dials more if they are needed.
    fn choose(self: &Arc<Self>, state: &mut State, bytes: usize) -> usize {
        let (count, mut under_way) = (state.flows.len(), 0);
        let has_threads = state.flows.iter().any(|flow| flow.has_own_thread());
        let ahead = |index: &usize| {
            let flow = &state.flows[*index];
            // The rank's worker has the folds to do, so it writes only what its threads are too busy for.
            let handicap = if has_threads && !flow.has_own_thread() { 2 * SLICE_BYTES } else { 0 };
            let in_socket = flow.bytes_under_way();
            under_way += in_socket;
            (in_socket + flow.unsent_bytes() + handicap) / STRIPED_BYTES
        };
        let index = (0..count).min_by_key(ahead).expect("the lane is open");
        state.bytes += bytes;
        if state.congestion.note(under_way > 2 * STRIPED_BYTES * count, Instant::now()) {
            self.grow(state, 2 * count);
        } else if state.bytes >= THREADED_BYTES {
            self.grow(state, 1 + self.pool.threads.most());
        }
        index
    }

    pub fn tick(&self, is_settled: bool) {
        let state = &mut *self.state.lock();
        state.idle_ticks = if std::mem::take(&mut state.bytes) == 0 { state.idle_ticks.saturating_add(1) } else { 0 };
        state.accepted.retain(|stripe| stripe.strong_count() > 0);
        if state.idle_ticks >= IDLE_TICKS && is_settled {
            state.flows.drain(1..).for_each(|flow| flow.close());
        }
        self.count_flows(state);
    }

    pub fn accepted(&self) -> Vec<Arc<TcpConnection>> {
        self.state.lock().accepted.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn close(&self) {
        let State { flows, accepted, .. } = std::mem::take(&mut *self.state.lock());
        flows.into_iter().chain(accepted.iter().filter_map(Weak::upgrade)).for_each(|connection| connection.close());
        self.inlet.link.measure(|path| path.flows = 1);
    }

    /// Accepted stripes count too, since it is the receiver that asks for a tagged send's pieces and grants credit.
    fn count_flows(&self, state: &State) {
        self.inlet.link.measure(|path| path.flows = state.flows.len().max(1 + state.accepted.len()));
    }

    fn grow(self: &Arc<Self>, state: &mut State, flows: usize) {
        let missing = flows.min(MOST_FLOWS).saturating_sub(state.flows.len());
        let peer = self.inlet.link.id;
        // Nobody dials a client.
        if missing == 0 || state.is_dialling || peer.is_client() || self.pool.is_paused(peer) {
            return;
        }
        state.is_dialling = true;
        let (stripes, segment) = (self.clone(), SockRef::from(state.flows[0].socket()).tcp_mss().unwrap_or(0));
        self.pool.runtime.spawn(async move {
            let dialled = futures::future::join_all((0..missing).map(|_| stripes.dial(segment))).await;
            let failure = dialled.into_iter().find_map(Result::err);
            if failure.is_some() {
                stripes.pool.pause(stripes.inlet.link.id);
            }
            let mut state = stripes.state.lock();
            (state.is_dialling, state.congestion) = (false, Congestion::default());
            tracing::debug!(peer = stripes.inlet.link.id.0, ?failure, "bulk goes over {} flows", state.flows.len());
        });
    }

    async fn dial(&self, segment: u32) -> io::Result<()> {
        let (StripePool { transport, route, dial, room, .. }, peer) = (&*self.pool, self.inlet.link.id);
        let place = room.clone().try_acquire_owned().map_err(io::Error::other)?;
        let (address, from) = route(peer).await;
        let address = SocketAddr::new(address, transport.member(peer).data.tcp_port.unwrap_or(0));
        let socket = dial(transport.clone(), self.inlet.lane, (address, from), segment).await?;
        self.add(socket.ok_or_else(|| io::Error::other("it was declined"))?, place, Role::Dialled)
    }

    fn add(&self, socket: Socket, place: OwnedSemaphorePermit, role: Role) -> io::Result<()> {
        let (thread, worker, report) =
            (self.pool.threads.least_busy(), &self.pool.transport.worker, self.report.clone());
        let mut report: Report = Arc::new(move |ending| {
            if role == Role::Dialled || !matches!(ending, LaneEnd::Failed(_)) {
                report(ending);
            }
        });
        let mut inlet = self.inlet.clone();
        if thread.is_some() {
            let hand_in;
            (inlet, report, hand_in) = inlet.relayed(report);
            worker.spawn(hand_in);
        }
        let runner = thread.as_ref().map_or(worker, |thread| &thread.worker).clone();
        let connection = TcpConnection::new(socket, &runner, &inlet)?;
        let state = &mut *self.state.lock();
        match role {
            _ if state.flows.is_empty() => return Ok(()),
            Role::Accepted => state.accepted.push(Arc::downgrade(&connection)),
            Role::Dialled => state.flows.push(connection.clone()),
        }
        self.count_flows(state);
        let (pool, peer) = (self.pool.clone(), self.inlet.link.id);
        runner.spawn(async move {
            if connection.run(inlet, report).await == Some(io::ErrorKind::TimedOut) && role == Role::Dialled {
                pool.pause(peer);
            }
            drop((place, thread));
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether more flows are asked for within a second, if each millisecond is congested for this many microseconds.
    fn grows(congested: u64) -> bool {
        let (mut congestion, start) = (Congestion::default(), Instant::now());
        (0..1000).map(|turn| start + Duration::from_millis(turn)).any(|now| {
            let end = now + Duration::from_micros(congested);
            congestion.note(false, now) | congestion.note(true, now) | congestion.note(true, end)
        })
    }

    #[test]
    fn only_sockets_that_are_mostly_congested_ask_for_more() {
        assert_eq!([0, 100, 400, 600, 999].map(grows), [false, false, false, true, true]);
    }
}
