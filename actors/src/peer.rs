//! Everything that a rank keeps about one other rank, or about itself as a destination.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use conga_core::limits::Limits;
use conga_core::memory::MemoryKind;
use conga_core::selection::{Abilities, Costs, Operation, Protocol, Route, Table};
use conga_core::wire::{Control, Header, Kind, Priority, encode};
use conga_core::{Departure, Error, NodeId};
use parking_lot::RwLock;

use crate::Node;
use crate::journal::Journal;
use crate::lanes::{Body, LaneWriter, Order};
use crate::loan::{Access, Neighbour};
use crate::memory::Memories;
use crate::messages::{BriefLock, Inbound};
use crate::meter::Meter;
use crate::poller::Signal;
use crate::scheduler::{Open, Outbox};
use crate::waits::Waits;

pub struct Peer {
    pub id: NodeId,
    pub limits: Limits,
    pub memory: Arc<Memories>,
    pub meter: Arc<Meter>,
    pub(crate) node: Weak<Node>,
    pub(crate) journal: Arc<Journal>,
    pub waits: Arc<Waits>,
    pub(crate) outbox: BriefLock<Outbox>,
    pub(crate) inbound: Inbound,
    /// Frames wait for room in the lane.
    pub(crate) backlog: AtomicBool,
    /// A hint to the poller, which clears it.
    pub(crate) was_sent_to: AtomicBool,
    /// The reason given in its goodbye.
    pub(crate) farewell: OnceLock<Departure>,
    /// Set once it is gone.
    pub(crate) lost: OnceLock<Departure>,
    /// Set once the link is open, to whether it is by shared memory.
    link: OnceLock<bool>,
    pub(crate) access: Access,
    link_wanted: AtomicBool,
    /// For the lanes that are open so far.
    table: RwLock<Option<Arc<Table>>>,
    /// A longer message is best serialised into a block.
    most_inline: AtomicUsize,
    pub(crate) order: Order,
    signal: Arc<Signal>,
}

impl Peer {
    pub(crate) fn new(id: NodeId, node: &Arc<Node>) -> Self {
        let meter = Arc::new(Meter::new(id, node.tracer.clone()));
        Self {
            id,
            limits: node.settings.limits,
            node: Arc::downgrade(node),
            memory: node.memory.clone(),
            journal: node.journal.clone(),
            waits: node.waits.clone(),
            outbox: BriefLock::new(Outbox::new(id, node.memory.clone(), meter.clone(), node.limits())),
            meter,
            inbound: Inbound::default(),
            backlog: AtomicBool::new(false),
            was_sent_to: AtomicBool::new(false),
            farewell: OnceLock::new(),
            lost: OnceLock::new(),
            link: OnceLock::new(),
            access: Access::default(),
            link_wanted: AtomicBool::new(false),
            table: RwLock::default(),
            most_inline: AtomicUsize::new(usize::MAX),
            order: Order::default(),
            signal: node.signal.clone(),
        }
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.node.upgrade()
    }

    /// The length beyond which a message is best built in the rank's arena.
    #[inline]
    pub fn most_inline(&self) -> usize {
        self.most_inline.load(Relaxed)
    }

    /// `None` until a link is open.
    pub fn table(&self) -> Option<Arc<Table>> {
        self.table.read().clone()
    }

    #[inline]
    pub(crate) fn route(&self, operation: Operation, memory: MemoryKind, bytes: usize) -> Option<Route> {
        Some(self.table.read().as_ref()?.route(operation, memory, bytes))
    }

    #[inline]
    pub fn shares_memory(&self) -> bool {
        self.link.get() == Some(&true)
    }

    /// Adds a lane to the link. The first one opens it.
    pub(crate) fn attach(&self, writer: Box<dyn LaneWriter>, lane: Abilities, neighbour: Option<Neighbour>) {
        let Some(costs) = self.node().map(|node| node.costs()) else { return };
        self.drive(|outbox| {
            let lanes = self.table().iter().flat_map(|table| table.lanes.clone()).chain([lane]).collect();
            outbox.attach(lane.lane, writer);
            self.select(outbox, Table::new(lanes, &costs));
            self.link.get_or_init(|| neighbour.is_some());
            if let Some(neighbour) = neighbour.filter(|_| outbox.check_open().is_ok()) {
                self.access.open(neighbour);
            }
        });
    }

    pub(crate) fn reselect(&self, costs: &Costs) {
        self.drive(|outbox| self.table().map(|table| self.select(outbox, Table::new(table.lanes.clone(), costs))));
    }

    fn select(&self, outbox: &mut Outbox, table: Table) {
        let mut messages = table.ranges(Operation::Message, MemoryKind::Host).iter();
        let inline = messages.rfind(|range| range.route.protocol == Protocol::Inline);
        if let Some(inline) = inline.filter(|_| table.lanes[0].maps_memory) {
            self.most_inline.store(inline.last, Relaxed);
        }
        outbox.select(self.table.write().insert(Arc::new(table)).clone());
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
    #[inline(always)]
    pub(crate) fn drive<R>(&self, change: impl FnOnce(&mut Outbox) -> R) -> R {
        let result = self.drive_quietly(change);
        // An answer is likely, and polling finds it sooner than a wake-up.
        self.was_sent_to.store(true, Relaxed);
        self.signal.stir();
        result
    }

    /// As `drive`, for a change that expects no answer.
    #[inline(always)]
    pub(crate) fn drive_quietly<R>(&self, change: impl FnOnce(&mut Outbox) -> R) -> R {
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
        result
    }

    /// Writes what waited for room. Returns whether there was any room.
    #[inline(never)]
    pub(crate) fn pump(&self) -> bool {
        let mut outbox = self.outbox.lock();
        let worked = outbox.pump();
        self.backlog.store(outbox.has_backlog(), Relaxed);
        worked
    }

    #[inline]
    pub(crate) fn send(&self, header: Header, body: Body<'_>) {
        self.drive(|outbox| outbox.send(header, body, None));
    }

    pub(crate) fn control(&self, priority: Priority, message: &Control) {
        self.send(Header::new(Kind::Control, priority, 0, 0, 0), Body::Borrowed(&encode(message)));
    }

    pub(crate) fn say_goodbye(&self, how: &Departure) {
        self.outbox.lock().say_goodbye(&encode(how));
    }

    pub(crate) fn close(&self, error: &Error) {
        self.drive(|outbox| outbox.close(error));
        self.inbound.close();
        self.order.clear();
        self.access.close();
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.id.0).finish()
    }
}
