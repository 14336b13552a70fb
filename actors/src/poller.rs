//! Watches the rings from the rank's thread: polls while anything happens and briefly after, then sleeps.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::task::Poll;
use std::time::{Duration, Instant};

use conga_core::{Error, NodeId, Result};
use futures::task::AtomicWaker;
use tokio::sync::mpsc::UnboundedSender;

use crate::lanes::local::LocalQueue;
use crate::lanes::shm::ShmReader;
use crate::{Lane, Node, Peer};

/// Sleeping and waking costs about 20 µs, and a peer's pause between two pieces is shorter than this.
const POLL_TIME: Duration = Duration::from_micros(500);
/// After this, other threads get the CPU between looks, in case the peer is waiting for it.
const SELFISH_TIME: Duration = Duration::from_micros(50);
/// Looks at the rings between two turns of the other tasks.
const LOOKS: usize = 24;
/// Frames that the rank sends itself before other tasks get a turn.
const LOCAL_BURST: usize = 64;

/// How often waiting futures may read the rings before other tasks get a turn.
const SHORTCUTS: u8 = 16;

/// After this many reads with nothing sent back, a peer is streaming.
const STREAK: u8 = 3;
/// Looks, over all links, for which its rings are then left alone after each read. Polling the line that it is
/// about to write would stall it on every frame.
const REST: usize = 80;
/// Lines that it has written by then.
const GATHERED: u64 = 8;

/// A link's rings, and how they are polled.
struct Watched {
    peer: Arc<Peer>,
    reader: ShmReader,
    streak: u8,
    rest: usize,
}

thread_local! {
    /// The poller of this thread's rank, unless it shares its core.
    static POLLER: RefCell<Weak<Poller>> = const { RefCell::new(Weak::new()) };
}

/// How any thread gets the poller's attention.
#[derive(Default)]
pub(crate) struct Signal {
    stirred: AtomicBool,
    waker: AtomicWaker,
}

impl Signal {
    /// A hint to go on polling, which may be missed.
    #[inline]
    pub fn stir(&self) {
        if !self.stirred.load(Relaxed) {
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.stirred.store(true, SeqCst);
        self.waker.wake();
    }
}

pub(crate) struct Poller {
    node: Arc<Node>,
    own: Arc<Peer>,
    local: Arc<LocalQueue>,
    links: RefCell<Vec<Watched>>,
    has_sockets: Cell<bool>,
    /// Looks follow each other with no system call between.
    spins: Cell<bool>,
    shortcuts: Cell<u8>,
    faults: UnboundedSender<(NodeId, Error)>,
}

impl Poller {
    pub fn new(
        node: Arc<Node>,
        own: Arc<Peer>,
        local: Arc<LocalQueue>,
        faults: UnboundedSender<(NodeId, Error)>,
    ) -> Self {
        Self {
            node,
            own,
            local,
            links: RefCell::default(),
            has_sockets: Cell::new(false),
            spins: Cell::new(false),
            shortcuts: Cell::new(0),
            faults,
        }
    }

    pub fn watch(&self, peer: Arc<Peer>, reader: ShmReader) {
        self.links.borrow_mut().push(Watched { peer, reader, streak: 0, rest: 0 });
        self.node.signal.wake();
    }

    /// From now on, polling includes tokio's sockets.
    pub fn watch_sockets(&self) {
        self.has_sockets.set(true);
    }

    /// Reads what a departing peer left in its rings.
    pub fn unwatch(&self, id: NodeId) {
        let mut links = self.links.borrow_mut();
        if let Some(index) = links.iter().position(|link| link.peer.id == id) {
            let Watched { peer, mut reader, .. } = links.swap_remove(index);
            while reader.is_ready() && self.read(&peer, &mut reader).is_ok() {}
        }
    }

    pub async fn run(self: Rc<Self>) {
        if !self.node.settings.polls {
            loop {
                self.node.signal.stirred.store(false, SeqCst);
                self.sleep().await;
            }
        }
        let crowded = self.node.member(self.node.id()).crowding > 1;
        let signal = &*self.node.signal;
        let mut idle_since = None;
        if !crowded {
            POLLER.set(Rc::downgrade(&self));
        }
        loop {
            let sockets = self.has_sockets.get();
            self.shortcuts.set(if sockets { 0 } else { SHORTCUTS });
            self.spins.set(!crowded && !sockets);
            let looks = if self.spins.get() { LOOKS } else { 1 };
            if (0..looks).any(|_| self.look()) {
                idle_since = None;
            } else {
                let now = Instant::now();
                let idle = now - *idle_since.get_or_insert(now);
                if signal.stirred.load(Relaxed) && signal.stirred.swap(false, SeqCst) {
                    idle_since = None;
                } else if idle > POLL_TIME {
                    self.sleep().await;
                    idle_since = None;
                    continue;
                }
                if crowded || idle > SELFISH_TIME {
                    std::thread::yield_now();
                }
            }
            // tokio's yield also asks the kernel about sockets, which rings alone need not pay for.
            if sockets { tokio::task::yield_now().await } else { take_turns().await }
        }
    }

    /// Returns whether anything happened.
    #[inline]
    fn look(&self) -> bool {
        let mut worked = false;
        for (header, body) in std::iter::from_fn(|| self.local.pop()).take(LOCAL_BURST) {
            self.node.receive(&self.own, Lane::Shm, &header, body).expect("a rank's own frames are well formed");
            worked = true;
        }
        let mut links = self.links.borrow_mut();
        let count = links.len();
        links.retain_mut(|Watched { peer, reader, streak, rest }| {
            let mut serve = || {
                if peer.was_sent_to.load(Relaxed) {
                    peer.was_sent_to.store(false, Relaxed);
                    (*streak, *rest) = (0, 0);
                }
                if *rest > 0 {
                    *rest = rest.saturating_sub(count);
                } else if reader.is_ready() {
                    worked = true;
                    if *streak > STREAK {
                        reader.look_ahead(GATHERED);
                    }
                    let emptied = self.read(peer, reader)?;
                    *streak = streak.saturating_add(1);
                    *rest = if *streak > STREAK && self.spins.get() && emptied { REST } else { 0 };
                }
                if peer.backlog.load(Acquire) {
                    let mut outbox = peer.outbox.lock();
                    worked |= outbox.pump();
                    peer.backlog.store(outbox.has_backlog(), Relaxed);
                }
                Ok(())
            };
            serve().map_err(|error| self.faults.send((peer.id, error))).is_ok()
        });
        if !worked {
            std::hint::spin_loop();
        }
        worked
    }

    fn read(&self, peer: &Arc<Peer>, reader: &mut ShmReader) -> Result<bool> {
        reader.read(self.node.limits(), |header, body| self.node.receive(peer, Lane::Shm, header, body))
    }

    async fn sleep(&self) {
        let signal = &self.node.signal;
        for link in self.links.borrow_mut().iter_mut() {
            link.rest = 0;
            link.reader.bell.arm();
        }
        if !self.look() {
            poll_fn(|context| {
                signal.waker.register(context.waker());
                if signal.stirred.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
        }
        self.links.borrow().iter().for_each(|link| link.reader.bell.disarm());
    }
}

/// For a future that is about to wait: reads the rings briefly in its own task, since going by way of the poller's
/// costs a wake-up and two switches.
#[inline]
pub(crate) fn look_ahead() {
    let Ok(Some(poller)) = POLLER.try_with(|poller| poller.borrow().upgrade()) else { return };
    if let Some(left) = poller.shortcuts.take().checked_sub(1)
        && (0..2 * LOOKS).any(|_| poller.look())
    {
        poller.shortcuts.set(left);
    }
}

/// Gives out a result once the thread's other tasks have had as many turns as come with it.
#[inline]
pub(crate) fn after_turns<T>(result: &mut Option<(T, u8)>, context: &std::task::Context<'_>) -> Poll<T> {
    match result.take().expect("a future is not polled after its result") {
        (value, 0) => Poll::Ready(value),
        (value, turns) => {
            *result = Some((value, turns - 1));
            context.waker().wake_by_ref();
            Poll::Pending
        }
    }
}

/// Goes to the back of the run queue.
pub(crate) async fn take_turns() {
    let mut waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
