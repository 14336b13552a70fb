//! The worker reads a rank's lanes and runs its tasks. It belongs to no thread, because waking one takes far longer
//! than a small call does. Any thread may *drive* it, which means to hold its lock and make *passes*. A pass polls each
//! lane once, and runs the tasks that are ready.
//!
//! Three kinds of thread drive:
//!
//! - A thread that [waits](Wait) for a call drives for a short while, before it sleeps.
//! - The rank's own thread runs the *poller*, a task that drives for as long as the thread's other tasks send or handle
//!   anything.
//! - The helper thread drives when neither has for a tick, and sleeps on the doorbells and sockets when there is
//!   nothing to do. [`conga_shm::Handover`] has its states.
//!
//! The worker's lock is taken before any other, and frames are handled under it. A thread that holds another lock only
//! ever tries it. A task must not rely on the runtime of the thread that polls it.

mod bulk_threads;
mod helper;
mod poller;
mod ring_reader;
mod rings;
mod sockets;
mod waiting;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, Waker};

pub(crate) use bulk_threads::BulkThreads;
use conga_core::selection::Lane;
use conga_core::wire::Member;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
pub use ring_reader::RingReader;
use rings::Rings;
use sockets::Selector;
pub(crate) use sockets::{Sockets, Watched};
pub use waiting::{Wait, while_blocking};

use crate::lane::{Reader, Report};
use crate::signal::Signal;
use crate::{BriefLock, Link, Settings};

/// How often the ready tasks are run in a row. It is enough for a frame to get from a socket to its handler, and for
/// the answer to get through QUIC to the socket.
const ROUNDS: usize = 4;

type Task = BoxFuture<'static, ()>;
type StateGuard<'a> = spin::mutex::SpinMutexGuard<'a, State, spin::relax::Yield>;

struct State {
    rings: Rings,
    tasks: FuturesUnordered<Task>,
    /// `None` if the rank has no network lane.
    selector: Option<Selector>,
}

pub struct Worker {
    state: BriefLock<State>,
    /// A thread is waiting for the lock. Spinning threads then stop taking it, or that one would never get it.
    is_wanted: AtomicBool,
    /// Tasks that have not been polled yet. `None` once the worker has stopped.
    spawned: Mutex<Option<Vec<Task>>>,
    has_spawned: AtomicBool,
    /// Tasks to wake at the end of the current pass.
    deferred: BriefLock<Vec<Waker>>,
    pub(crate) signal: Arc<Signal>,
    waker: Waker,
    /// The selector's sockets, which can be reached here without the lock.
    sockets: Option<Arc<Sockets>>,
    /// Counts the passes that did any work, and the replays. A waiter checks its call when this changes.
    progress: AtomicU64,
    /// A thread other than the rank's has driven since the rank's poller last looked.
    has_other_driver: AtomicBool,
    /// One of the polled lanes crosses a network, so polling may take a system call.
    polls_network: AtomicBool,
    /// Whether waiting threads spin. If not, only the helper drives.
    polls: bool,
    /// The host has more ranks than CPUs.
    is_crowded: bool,
    has_spare_cpu: bool,
}

impl Worker {
    pub(crate) fn new(settings: &Settings, me: &Member) -> io::Result<Arc<Self>> {
        let listens = me.data.quic_port.or(me.data.tcp_port).is_some();
        let (selector, signal) = (listens.then(Selector::new).transpose()?, Arc::<Signal>::default());
        Ok(Arc::new(Self {
            sockets: selector.as_ref().map(|selector| selector.sockets.clone()),
            state: BriefLock::new(State { rings: Rings::default(), tasks: FuturesUnordered::new(), selector }),
            is_wanted: false.into(),
            spawned: Mutex::new(Some(Vec::new())),
            has_spawned: false.into(),
            deferred: BriefLock::default(),
            waker: signal.clone().into(),
            signal,
            progress: 0.into(),
            has_other_driver: false.into(),
            polls_network: false.into(),
            polls: settings.polls,
            is_crowded: me.crowding > 1,
            has_spare_cpu: me.spare_cpus > 0,
        }))
    }

    /// The task is polled under the worker's lock, so it should do some tens of microseconds of work at a time.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // tokio's budget is that of whichever task happens to drive, and running out of it would defer a wake-up.
        let task = tokio::task::coop::unconstrained(task).boxed();
        if let Some(spawned) = &mut *self.spawned.lock() {
            spawned.push(task);
        }
        self.has_spawned.store(true, Relaxed);
        self.signal.post();
    }

    /// Wakes a task after the lanes have next been polled. A task with much to do yields this way, so that urgent
    /// frames are not held up.
    pub fn defer(&self, task: &Waker) {
        self.deferred.lock().push(task.clone());
    }

    /// Yields until the lanes have next been polled. See [`defer`](Self::defer).
    pub async fn next_pass(&self) {
        let mut is_deferred = false;
        let wait = |context: &mut Context<'_>| {
            if std::mem::replace(&mut is_deferred, true) {
                return Poll::Ready(());
            }
            self.defer(context.waker());
            Poll::Pending
        };
        std::future::poll_fn(wait).await;
    }

    /// Drops the lanes' readers and all tasks. Call it before the helper thread ends, since they use its timers.
    pub fn stop(&self) {
        let spawned = self.spawned.lock().take();
        let mut state = self.lock();
        let stopped = (std::mem::take(&mut state.rings), std::mem::take(&mut state.tasks));
        drop((state, stopped, spawned));
    }

    /// Runs `change` while no frame is being handled.
    pub fn exclusively<R>(&self, change: impl FnOnce() -> R) -> R {
        let _state = self.lock();
        change()
    }

    pub(crate) fn sockets(&self) -> &Arc<Sockets> {
        self.sockets.as_ref().expect("a rank with a network lane listens on it")
    }

    /// Adds a lane to those that each pass polls.
    pub(crate) fn watch(&self, link: Arc<Link>, lane: Lane, reader: Box<dyn Reader>, report: Report) {
        let mut state = self.lock();
        if self.spawned.lock().is_some() {
            self.polls_network.fetch_or(lane.capabilities().crosses_hosts, Relaxed);
            state.rings.add(link, lane, reader, report);
        }
        self.signal.post();
    }

    /// Reads what is left in the link's rings, and runs `then` before any other frame is handled.
    pub(crate) fn unwatch<R>(&self, link: &Link, then: impl FnOnce() -> R) -> R {
        let mut state = self.lock();
        state.rings.remove(link, None);
        then()
    }

    /// Stops polling a network lane, after reading what is left in it. A lane of sockets is not polled, so it needs
    /// nothing.
    pub(crate) fn unwatch_lane(&self, link: &Link, lane: Lane) {
        if self.polls_network.load(Relaxed) {
            self.lock().rings.remove(link, Some(lane));
        }
    }

    fn lock(&self) -> StateGuard<'_> {
        loop {
            if let Some(state) = self.state.try_lock() {
                self.is_wanted.store(false, Relaxed);
                return state;
            }
            self.is_wanted.store(true, Relaxed);
            // The holder may be running a user's reduction, which can take long, so this does not spin.
            std::thread::sleep(std::time::Duration::from_micros(20));
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<StateGuard<'_>> {
        if self.is_wanted.load(Relaxed) { None } else { self.state.try_lock() }
    }

    /// Tries the lock, and tells the helper that it need not drive, whether or not the lock was free. The helper itself
    /// does not call this.
    #[inline(always)]
    fn attend(&self) -> Option<StateGuard<'_>> {
        let mut state = self.try_lock();
        self.signal.attend();
        if let Some(state) = &mut state {
            state.rings.disarm();
        }
        state
    }

    /// Polls every lane once, and runs the tasks that are ready. Returns whether any work was done.
    #[inline]
    fn pass(&self, state: &mut State, kind: PassKind) -> bool {
        // Send what is ready first, since a system call that looks for news would delay it.
        let mut is_busy = self.signal.handover.has_work();
        if is_busy {
            self.run_tasks(state);
        }
        let mut has_worked = state.rings.look(kind);
        is_busy |= self.signal.handover.has_work();
        if let Some(selector) = &mut state.selector {
            if has_worked && self.polls_network.load(Relaxed) {
                selector.sockets.expect_none();
            }
            selector.look(kind == PassKind::Thorough);
        }
        if is_busy || self.signal.handover.has_work() {
            self.run_tasks(state);
            self.resume_deferred();
            // A wake-up may be for a frame that arrived after the rings were polled. It counts as work, so that the
            // helper makes another pass before it sleeps.
            has_worked |= is_busy
                | (kind == PassKind::Thorough)
                | self.sockets.as_ref().is_some_and(|sockets| sockets.take_traffic());
        }
        if has_worked {
            self.count_progress();
        }
        has_worked
    }

    /// Call it with the worker's lock held, since the increment is not atomic.
    #[inline]
    fn count_progress(&self) {
        self.progress.store(self.progress.load(Relaxed) + 1, Relaxed);
    }

    #[inline(never)]
    fn run_tasks(&self, State { tasks, .. }: &mut State) {
        for _ in (0..ROUNDS).take_while(|_| self.signal.handover.take_work()) {
            if self.has_spawned.load(Relaxed) {
                let mut spawned = self.spawned.lock();
                self.has_spawned.store(false, Relaxed);
                tasks.extend(spawned.iter_mut().flat_map(|spawned| spawned.drain(..)));
            }
            while let Poll::Ready(Some(())) = tasks.poll_next_unpin(&mut Context::from_waker(&self.waker)) {}
        }
    }

    #[inline(never)]
    fn resume_deferred(&self) {
        self.deferred.lock().drain(..).for_each(Waker::wake);
    }

    /// Whether a pass needs no system call, and no other rank needs this CPU between two passes.
    #[inline]
    fn spins_cheaply(&self) -> bool {
        !self.is_crowded
            && !self.polls_network.load(Relaxed)
            && !self.sockets.as_ref().is_some_and(|sockets| sockets.are_used())
    }
}

/// How much a pass may skip.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PassKind {
    /// Another pass follows within nanoseconds, so the rings of a peer that is streaming may be skipped.
    Spinning,
    /// Another pass follows soon, so the sockets may be skipped.
    Plain,
    /// Skips the rings that replays are reading. Otherwise it would copy out pieces that they can use in place.
    BetweenReplays,
    /// Skips nothing, since the thread may sleep afterwards.
    Thorough,
}
