//! Watches the rings from the rank's thread: polls while anything happens and briefly after, then sleeps.

mod lookout;
mod prompt;
mod turns;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::task::Poll;
use std::time::{Duration, Instant};

use conga_core::wire::Priority;
use conga_core::{Error, NodeId, Result};
use futures::task::AtomicWaker;
pub(crate) use lookout::{Lookout, with_lookout};
pub(crate) use prompt::Prompt;
use tokio::sync::mpsc::UnboundedSender;
pub use turns::give_turns;
pub(crate) use turns::{after_turns, take_turns};
use turns::{tokio_has_looked, tokio_is_overdue, yield_to_tokio};

use crate::lanes::local::LocalQueue;
use crate::lanes::shm::ShmReader;
use crate::{Lane, Node, Peer};

/// Sleeping and waking costs about 20 µs, and a peer's pause between two pieces is shorter than this.
const POLL_TIME: Duration = Duration::from_micros(500);
/// After this, other threads get the CPU between looks, in case the peer is waiting for it.
const SELFISH_TIME: Duration = Duration::from_micros(50);
/// Looks at the rings between two turns of the other tasks.
const LOOKS: usize = 32;
/// Frames that the rank sends itself before other tasks get a turn.
const LOCAL_BURST: usize = 64;

/// How often waiting futures may read the rings before other tasks get a turn.
const SHORTCUTS: u8 = 16;

/// After this many reads with nothing sent back, a peer is streaming.
const STREAK: u8 = 3;
/// Looks, over all links, for which its rings are then left alone after each read. Polling the line that it is
/// about to write would stall it on every frame.
const REST: usize = 80;
/// Handling this many frames is rest enough.
const BATCH: usize = 5;
/// Lines that it has written by then.
const GATHERED: u64 = 8;

/// A link's rings, and how they are polled.
struct Watched {
    peer: Arc<Peer>,
    reader: ShmReader,
    streak: u8,
    rest: usize,
    /// The ring that a replay has taken a piece from since the last read.
    replayed: Option<Priority>,
}

thread_local! {
    /// The poller of this thread's rank.
    static POLLER: RefCell<Weak<Poller>> = const { RefCell::new(Weak::new()) };
}

#[inline]
fn current() -> Option<Rc<Poller>> {
    POLLER.try_with(|poller| poller.borrow().upgrade()).ok()?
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
    /// Ranks take turns on this one's CPU.
    crowded: bool,
    has_sockets: Cell<bool>,
    /// The socket that was last used, and whether anything has come from one since the last turn.
    expected: RefCell<Option<Arc<Prompt>>>,
    arrived: Cell<bool>,
    /// A call has read the rings itself since the last turn, and will soon again.
    attended: Cell<bool>,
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
            crowded: node.member(node.id()).crowding > 1,
            node,
            own,
            local,
            links: RefCell::default(),
            has_sockets: Cell::new(false),
            expected: RefCell::default(),
            arrived: Cell::new(false),
            attended: Cell::new(false),
            spins: Cell::new(false),
            shortcuts: Cell::new(0),
            faults,
        }
    }

    pub fn watch(&self, peer: Arc<Peer>, reader: ShmReader) {
        self.links.borrow_mut().push(Watched { peer, reader, streak: 0, rest: 0, replayed: None });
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
            while reader.is_ready() && self.read(&peer, &mut reader, None).is_ok() {}
        }
    }

    pub async fn run(self: Rc<Self>) {
        if !self.node.settings.polls {
            loop {
                self.node.signal.stirred.store(false, SeqCst);
                self.sleep().await;
            }
        }
        let (signal, crowded, mut idle_since) = (&*self.node.signal, self.crowded, None);
        POLLER.set(Rc::downgrade(&self));
        tokio_has_looked();
        loop {
            let (sockets, attended) = (self.has_sockets.get(), self.attended.take());
            self.spins.set(!crowded && !sockets);
            self.shortcuts.set(if self.spins.get() { SHORTCUTS } else { 0 });
            let looks = if self.spins.get() { LOOKS } else { 1 };
            let worked = if attended { self.glance() } else { (0..looks).any(|_| self.look()) };
            if worked || (attended && self.spins.get()) {
                idle_since = None;
            } else {
                let now = Instant::now();
                let idle = now - *idle_since.get_or_insert(now);
                if signal.stirred.load(Relaxed) && signal.stirred.swap(false, SeqCst) {
                    idle_since = None;
                } else if idle > POLL_TIME {
                    self.sleep().await;
                    tokio_has_looked();
                    idle_since = None;
                    continue;
                }
                if crowded || idle > SELFISH_TIME {
                    std::thread::yield_now();
                } else if sockets && self.prompt().await {
                    idle_since = None;
                }
            }
            // tokio's yield also asks the kernel about sockets, which rings alone seldom need pay for.
            if sockets || tokio_is_overdue() {
                self.arrived.set(false);
                yield_to_tokio().await;
            } else {
                take_turns().await;
            }
        }
    }

    /// A look between replays. It leaves them their rings, or it would copy out the pieces that they use in place.
    fn glance(&self) -> bool {
        // A rest is counted in looks, which are now far apart.
        self.links.borrow_mut().iter_mut().for_each(|link| link.rest = 0);
        self.look_at(tokio_is_overdue())
    }

    #[inline]
    fn look(&self) -> bool {
        self.look_at(true)
    }

    /// Returns whether anything happened.
    #[inline]
    fn look_at(&self, every_ring: bool) -> bool {
        let mut worked = self.local.is_filled() && self.serve_self();
        let mut links = self.links.borrow_mut();
        let (count, mut faulty) = (links.len(), None);
        for (index, link) in links.iter_mut().enumerate() {
            if link.peer.was_sent_to.load(Relaxed) {
                link.peer.was_sent_to.store(false, Relaxed);
                (link.streak, link.rest) = (0, 0);
            }
            if link.rest > 0 {
                link.rest = link.rest.saturating_sub(count);
            } else if link.reader.is_ready() {
                worked = true;
                if !self.serve(link, every_ring) {
                    faulty = Some(index);
                    break;
                }
            }
            if link.peer.backlog.load(Acquire) {
                worked |= link.peer.pump();
            }
        }
        if let Some(index) = faulty {
            links.remove(index);
        } else if !worked {
            std::hint::spin_loop();
        }
        worked
    }

    #[inline(never)]
    fn serve_self(&self) -> bool {
        for (header, body) in std::iter::from_fn(|| self.local.pop()).take(LOCAL_BURST) {
            self.node.receive(&self.own, Lane::Shm, &header, body).expect("a rank's own frames are well formed");
        }
        true
    }

    /// Returns `false` if the peer broke the protocol.
    #[inline(never)]
    fn serve(&self, Watched { peer, reader, streak, rest, replayed }: &mut Watched, every_ring: bool) -> bool {
        if *streak > STREAK {
            reader.look_ahead(GATHERED);
        }
        let spared = replayed.take().filter(|_| !every_ring);
        let Ok(frames) = self.read(peer, reader, spared).map_err(|error| drop(self.faults.send((peer.id, error))))
        else {
            return false;
        };
        *streak = streak.saturating_add(1);
        *rest = if *streak > STREAK && self.spins.get() && frames < BATCH { REST } else { 0 };
        true
    }

    fn read(&self, peer: &Arc<Peer>, reader: &mut ShmReader, spared: Option<Priority>) -> Result<usize> {
        reader.read(self.node.limits(), spared, |header, body| self.node.receive(peer, Lane::Shm, header, body))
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
    let Some(poller) = current() else { return };
    if let Some(left) = poller.shortcuts.take().checked_sub(1)
        && !tokio_is_overdue()
        && (0..2 * LOOKS).any(|_| poller.look())
    {
        poller.shortcuts.set(left);
    }
}
