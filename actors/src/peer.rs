//! Everything that a rank keeps about one other rank, or about itself as a destination.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};

use conga_core::limits::Limits;
use conga_core::wire::{Control, Header, Kind, Priority, encode};
use conga_core::{Departure, Error, NodeId, Result};
use parking_lot::Mutex;

use crate::Node;
use crate::lanes::shm::Neighbour;
use crate::lanes::{Body, LaneWriter};
use crate::messages::Inbound;
use crate::poller::Signal;
use crate::scheduler::{Open, Outbox};

pub struct Peer {
    pub id: NodeId,
    pub limits: Limits,
    pub(crate) node: Weak<Node>,
    pub(crate) outbox: Mutex<Outbox>,
    pub(crate) inbound: Inbound,
    /// Frames wait for room in the lane.
    pub(crate) backlog: AtomicBool,
    /// The reason given in its goodbye.
    pub(crate) farewell: OnceLock<Departure>,
    /// Set once it is gone.
    pub(crate) lost: OnceLock<Departure>,
    /// Set once the link is open; holds the peer's memory if that is shared.
    link: OnceLock<Option<Neighbour>>,
    link_wanted: AtomicBool,
    expected_sequences: [AtomicU32; 3],
    signal: Arc<Signal>,
}

impl Peer {
    pub(crate) fn new(id: NodeId, node: &Arc<Node>) -> Self {
        Self {
            id,
            limits: node.settings.limits,
            node: Arc::downgrade(node),
            outbox: Mutex::default(),
            inbound: Inbound::default(),
            backlog: AtomicBool::new(false),
            farewell: OnceLock::new(),
            lost: OnceLock::new(),
            link: OnceLock::new(),
            link_wanted: AtomicBool::new(false),
            expected_sequences: Default::default(),
            signal: node.signal.clone(),
        }
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.node.upgrade()
    }

    /// Whether a large body is best built in the rank's arena.
    #[inline]
    pub fn shares_memory(&self) -> bool {
        self.neighbour().is_some()
    }

    #[inline]
    pub(crate) fn neighbour(&self) -> Option<&Neighbour> {
        self.link.get()?.as_ref()
    }

    pub(crate) fn attach(&self, lane: Box<dyn LaneWriter>, neighbour: Option<Neighbour>) {
        self.link.get_or_init(|| neighbour);
        self.drive(|outbox| outbox.attach(lane));
    }

    /// Whether the link is open. If not, it starts to open.
    #[inline]
    pub(crate) fn want_link(&self) -> bool {
        let open = self.link.get().is_some();
        if !open
            && !self.link_wanted.swap(true, Relaxed)
            && let Some(node) = self.node.upgrade()
        {
            node.scheduler.do_send(Open(self.id));
        }
        open
    }

    /// Changes the outbox, and hands whatever is left waiting to the scheduler.
    #[inline]
    pub(crate) fn drive<R>(&self, change: impl FnOnce(&mut Outbox) -> R) -> R {
        let mut outbox = self.outbox.lock();
        let result = change(&mut outbox);
        let backlog = outbox.has_backlog();
        let newly = backlog && !self.backlog.load(Acquire);
        self.backlog.store(backlog, Release);
        drop(outbox);
        if newly {
            self.want_link();
            self.signal.wake();
        }
        // An answer is likely, and polling finds it sooner than a wake-up.
        self.signal.stir();
        result
    }

    #[inline]
    pub(crate) fn send(&self, header: Header, body: Body<'_>) {
        self.drive(|outbox| outbox.send(header, body));
    }

    pub(crate) fn control(&self, priority: Priority, message: &Control) {
        self.send(Header::new(Kind::Control, priority, 0, 0, 0), Body::Borrowed(&encode(message)));
    }

    #[inline]
    pub(crate) fn check_sequence(&self, header: &Header) -> Result<()> {
        let slot = &self.expected_sequences[header.priority as usize];
        let expected = slot.load(Relaxed);
        if header.sequence != expected {
            return Err(Error::malformed(format!("frame {} arrived in place of frame {expected}", header.sequence)));
        }
        slot.store(expected.wrapping_add(1), Relaxed);
        Ok(())
    }

    pub(crate) fn close(&self, error: &Error) {
        self.drive(|outbox| outbox.close(error));
        self.inbound.close();
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.id.0).finish()
    }
}
