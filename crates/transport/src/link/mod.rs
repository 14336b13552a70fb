//! The way to one peer. It delivers frames once and in order within a priority, whatever becomes of its lanes.
//!
//! A link is *unopened* until its first lane is attached, then *open*, and at last *closed*. Frames wait in its queues
//! while no lane takes them. Each is numbered, and one that crosses a network is kept until the peer acknowledges it.
//! When such a lane is detached, all that is kept is sent again, and the receiver drops what it has had.
//!
//! The queues' lock is taken after the protocols' locks and before a lane's own. Only the thread that holds the worker
//! receives.

mod call_buffer;
mod inlet;
mod meter;
mod order;
mod queues;
mod unacknowledged;

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

pub use call_buffer::{CallBuffer, Place};
use conga_core::memory::MemoryKind;
use conga_core::path::{Direction, LEAST_WINDOW, Path};
use conga_core::selection::{Capabilities, Costs, Lane, Operation, Protocol, Route, Table};
use conga_core::wire::{Control, Header, Kind, Priority, encode};
use conga_core::{Departure, Error, NodeId};
use conga_shm::Copier;
pub use inlet::{Inlet, Landing, Receiver};
use meter::Meter;
pub use meter::{FrameTracer, Traffic, clock};
use order::Order;
pub(crate) use order::is_before;
use parking_lot::RwLock;
use queues::Queues;
pub use queues::Via;
use tokio::sync::mpsc::UnboundedSender;
use unacknowledged::{Hold, Receipts};

use crate::lane::{RemoteMemory, Writer};
use crate::loan::{Access, Borrowing, Neighbour, Unread};
use crate::memory::RankMemory;
use crate::signal::{Signal, request_polling};
use crate::{Body, BriefLock};

/// What all of a rank's links have in common.
#[derive(Clone)]
pub(crate) struct Common {
    pub me: NodeId,
    pub memory: Arc<RankMemory>,
    pub signal: Arc<Signal>,
    pub tracer: Option<Arc<dyn FrameTracer>>,
    /// Gets the number of each peer whose link is needed for the first time.
    pub wanted: UnboundedSender<NodeId>,
    pub most_window: usize,
}

pub struct Link {
    pub id: NodeId,
    pub memory: Arc<RankMemory>,
    /// Fills the blocks that a neighbour reads.
    pub copier: Arc<Copier>,
    /// The reason given in the peer's goodbye.
    pub farewell: OnceLock<Departure>,
    /// Set once the peer is gone. Nothing more arrives then.
    pub lost: OnceLock<Departure>,
    common: Common,
    queues: BriefLock<Queues>,
    has_backlog: AtomicBool,
    /// Tells the worker that this rank has sent something, so the peer is not just streaming. The worker clears it.
    was_sent_to: AtomicBool,
    is_wanted: AtomicBool,
    /// Set once it is open, to whether the two ranks share memory.
    is_near: OnceLock<bool>,
    /// The choice of protocols for the open lanes. If none is open, the last table stays.
    table: RwLock<Option<Arc<Table>>>,
    remote_memory: RwLock<Option<Arc<dyn RemoteMemory>>>,
    most_inline: AtomicUsize,
    /// It is locked last.
    path: BriefLock<Path>,
    window: AtomicUsize,
    order: Order,
    receipts: Receipts,
    meter: Meter,
    access: Access,
}

impl Link {
    pub(crate) fn new(id: NodeId, common: Common) -> Self {
        let (farewell, lost, queues, has_backlog, was_sent_to, is_wanted) = Default::default();
        let (is_near, table, remote_memory, order, receipts, access) = Default::default();
        Self {
            id,
            memory: common.memory.clone(),
            copier: Arc::default(),
            farewell,
            lost,
            queues,
            has_backlog,
            was_sent_to,
            is_wanted,
            is_near,
            table,
            remote_memory,
            most_inline: usize::MAX.into(),
            path: BriefLock::new(Path::new(common.most_window)),
            window: LEAST_WINDOW.into(),
            order,
            receipts,
            meter: Meter::new(id, common.tracer.clone()),
            access,
            common,
        }
    }

    /// The length beyond which a body is best built in the rank's arena.
    #[inline]
    pub fn most_inline(&self) -> usize {
        self.most_inline.load(Relaxed)
    }

    /// The bytes of bulk to keep in flight. See [`conga_core::path`].
    #[inline]
    pub fn window(&self) -> usize {
        self.window.load(Relaxed)
    }

    /// The connections that bulk is striped over.
    pub fn flows(&self) -> usize {
        self.path.lock().flows
    }

    /// See [`Path::is_hurried`].
    pub(crate) fn is_hurried(&self) -> bool {
        self.path.lock().is_hurried()
    }

    /// Call it for each frame that crosses a network.
    #[inline]
    fn note_urgency(&self, header: &Header) {
        if header.kind.is_message() {
            self.path.lock().carried_message(header.priority);
        }
    }

    pub(crate) fn measure(&self, change: impl FnOnce(&mut Path)) {
        let mut path = self.path.lock();
        change(&mut path);
        self.window.store(path.window(), Relaxed);
    }

    #[inline(never)]
    fn carried(&self, direction: Direction, bytes: usize) {
        let now = tokio::time::Instant::now().into_std();
        self.measure(|path| path.carried(direction, bytes, now));
    }

    fn measure_round_trip(&self, queues: &Queues) {
        if let Some(round_trip) = queues.round_trip() {
            self.measure(|path| path.round_trip = round_trip);
        }
    }

    /// `None` until it is open.
    pub fn table(&self) -> Option<Arc<Table>> {
        self.table.read().clone()
    }

    #[inline]
    pub fn route(&self, operation: Operation, memory: MemoryKind, bytes: usize) -> Option<Route> {
        Some(self.table.read().as_ref()?.route(operation, memory, bytes))
    }

    /// The RDMA operations of an open lane, if any has them.
    #[inline]
    pub fn remote_memory(&self) -> Option<Arc<dyn RemoteMemory>> {
        self.remote_memory.read().clone()
    }

    #[inline]
    pub fn shares_memory(&self) -> bool {
        self.is_near.get() == Some(&true)
    }

    /// Whether the peer is a neighbour or this rank itself, and so can map its GPU memory.
    pub fn is_near(&self) -> bool {
        self.shares_memory() || self.id == self.common.me
    }

    #[inline]
    pub fn loss(&self) -> Option<Error> {
        Some(Error::RankLost { rank: self.id.index(), how: self.lost.get()?.clone() })
    }

    /// Whether it is open. If not, it starts to open.
    #[inline]
    pub fn want_open(&self) -> bool {
        let is_open = self.is_near.get().is_some();
        if !is_open && !self.is_wanted.swap(true, Relaxed) {
            let _ = self.common.wanted.send(self.id);
        }
        is_open
    }

    /// Sends a frame by the cheapest route for a message of its length. The sender's credit bounds what can be queued
    /// here.
    #[inline]
    pub fn send(&self, header: Header, body: Body<'_>) {
        self.send_via(header, body, Via::MESSAGE);
    }

    #[inline(always)]
    pub fn send_via(&self, header: Header, mut body: Body<'_>, via: Via) {
        self.send_from(header, &mut body, via);
    }

    /// As `send_via`, for a body that would be slow to move. It is spent afterwards.
    #[inline(always)]
    pub fn send_from(&self, mut header: Header, body: &mut Body<'_>, via: Via) {
        let mut queues = self.queues.lock();
        if !queues.try_write(self, &mut header, body, via) {
            queues.enqueue(self, &header, body, via);
        }
        self.unlock(queues);
    }

    /// Sends `bytes` with no copy if it can, and otherwise as `send_via` does.
    ///
    /// # Safety
    /// They must stay as they are until the result is dropped, and that must not be forgotten.
    unsafe fn send_held(self: &Arc<Self>, header: Header, bytes: &[u8], route: Route) -> Option<Hold> {
        // SAFETY: the caller's promise.
        let hold = self.change(|queues| unsafe { queues.try_write_held(self, header, bytes, route) });
        if hold.is_none() {
            self.send_via(header, Body::Borrowed(bytes), Via::Route(route));
        }
        hold
    }

    /// Sends nothing unless a lane takes it at once.
    #[inline(always)]
    pub fn try_send(&self, header: Header, bytes: &[u8], via: Via) -> bool {
        // A borrowed body needs no drop, but the compiler cannot see that it stays borrowed.
        self.try_send_body(header, &mut ManuallyDrop::new(Body::Borrowed(bytes)), via)
    }

    /// `body` must be borrowed.
    #[inline(always)]
    pub fn try_send_body(&self, mut header: Header, body: &mut Body<'_>, via: Via) -> bool {
        let mut queues = self.queues.lock();
        let is_sent = queues.try_write(self, &mut header, body, via);
        self.unlock(queues);
        is_sent
    }

    pub fn control(&self, priority: Priority, message: &Control) {
        self.send(Header::new(Kind::Control, priority, 0, 0, 0), Body::Borrowed(&encode(message)));
    }

    fn change<R>(&self, change: impl FnOnce(&mut Queues) -> R) -> R {
        let mut queues = self.queues.lock();
        let result = change(&mut queues);
        self.unlock(queues);
        result
    }

    /// Hands whatever a change has left waiting to the worker.
    #[inline(always)]
    fn unlock(&self, queues: impl Deref<Target = Queues>) {
        let has_backlog = queues.has_backlog();
        let is_new = has_backlog && !self.has_backlog.load(Relaxed);
        self.has_backlog.store(has_backlog, Release);
        drop(queues);
        if is_new {
            self.want_open();
            self.common.signal.post();
        }
        self.was_sent_to.store(true, Relaxed);
        request_polling();
    }

    /// Writes what waited for room. Returns whether there was any room.
    #[inline]
    pub(crate) fn pump(&self) -> bool {
        #[inline(never)]
        fn pump(link: &Link) -> bool {
            let mut queues = link.queues.lock();
            let has_worked = queues.pump(link);
            link.has_backlog.store(queues.has_backlog(), Relaxed);
            has_worked
        }
        self.has_backlog.load(Acquire) && pump(self)
    }

    /// Whether anything was sent since it was last asked.
    #[inline]
    pub(crate) fn take_sent_hint(&self) -> bool {
        let was_sent_to = self.was_sent_to.load(Relaxed);
        if was_sent_to {
            self.was_sent_to.store(false, Relaxed);
        }
        was_sent_to
    }

    /// Adds a lane. The first one opens the link.
    pub(crate) fn attach(
        &self,
        writer: Box<dyn Writer>,
        lane: Capabilities,
        neighbour: Option<Neighbour>,
        costs: &Costs,
    ) {
        self.change(|queues| {
            if queues.attach(lane, writer) {
                let is_near = neighbour.map(|neighbour| self.access.open(neighbour)).is_some();
                self.select(queues, costs);
                self.is_near.get_or_init(|| is_near);
            }
        });
    }

    /// Closes a lane that has failed. What it may have lost goes over the others, or waits for one.
    pub(crate) fn detach(&self, lane: Lane, costs: &Costs) {
        self.change(|queues| {
            queues.detach(self, lane);
            self.select(queues, costs);
        });
    }

    pub(crate) fn reselect(&self, costs: &Costs) {
        self.change(|queues| self.select(queues, costs));
    }

    fn select(&self, queues: &mut Queues, costs: &Costs) {
        let remote_memory = queues.remote_memory();
        self.measure(|path| path.has_rdma = remote_memory.is_some());
        *self.remote_memory.write() = remote_memory;
        let Some(table) = queues.select(costs) else { return };
        let mut messages = table.ranges(Operation::Message, MemoryKind::Host).iter();
        let inline = messages.rfind(|range| range.route.protocol == Protocol::Inline);
        if let Some(inline) = inline.filter(|_| table.lanes[0].maps_memory) {
            self.most_inline.store(inline.last, Relaxed);
        } else if table.lanes[0].crosses_hosts {
            // Bodies are kept until they are acknowledged. The heap would give their pages back, and fault them in
            // again.
            self.most_inline.store(Via::MOST_INLINE, Relaxed);
        }
        *self.table.write() = Some(table);
        self.measure_round_trip(queues);
        queues.pump(self);
    }

    /// Call it every second or so. It acknowledges frames that no later traffic has acknowledged.
    pub fn tick(&self) {
        let mut queues = self.queues.lock();
        queues.tidy(self);
        self.measure_round_trip(&queues);
    }

    pub fn say_goodbye(&self, how: &Departure) {
        self.queues.lock().say_goodbye(how);
    }

    /// Drops the lanes, and all that waits or is sent later.
    pub fn close(&self) {
        let closed = std::mem::replace(&mut *self.queues.lock(), Queues::closed());
        self.has_backlog.store(false, Relaxed);
        drop((closed, self.remote_memory.write().take()));
        self.order.clear();
        self.access.close();
    }

    pub fn traffic(&self) -> impl Iterator<Item = Traffic> {
        self.meter.read()
    }

    pub fn borrow(&self, ticket: u64) -> Result<Borrowing, Unread> {
        if self.id != self.common.me {
            return self.access.borrow(self.id, ticket);
        }
        let own = Borrowing::FromItself { arena: self.memory.arena.clone(), ticket };
        if own.stands() { Ok(own) } else { Err(Unread::Revoked) }
    }

    /// `None` unless the link is open, and to a rank that shares memory with this one.
    pub fn neighbour(&self) -> Option<Neighbour> {
        self.access.neighbour()
    }

    /// Whether the peer could still read or write this rank's memory, even if it is lost.
    pub fn maps_our_memory(&self) -> bool {
        self.access.is_mapped()
    }

    /// Keeps `memory` alive for as long as the peer could still write to it.
    pub fn keep_until_released(&self, memory: impl Send + 'static) {
        self.access.keep_until_released(memory);
    }

    /// Frees what was kept for the peer or given to it. Call it after the link has closed, so that none is given later.
    ///
    /// # Safety
    /// The peer must never touch this rank's memory again: it has released it, or has never mapped it.
    pub unsafe fn released(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            self.access.released();
            self.memory.arena.reclaim(self.id.0);
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Link").field(&self.id.0).finish()
    }
}
