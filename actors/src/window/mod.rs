//! Windows: a rank's parts of them, and its operations on other ranks' parts.
//!
//! A neighbour's part is mapped and accessed directly, whenever nothing is on its way over the link that such an access
//! could overtake. Other operations go through the origin's queue for their target, and the target's worker serves
//! them, so they work whatever either rank's own thread is doing.

mod access;
mod actor;
mod closing;
mod ducts;
mod exposing;
mod locking;
mod on_device;
mod opened;
mod opening;
mod part;
mod queue;
mod serve;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

pub use access::{Action, Piece};
use actix::{Actor, Recipient};
use actor::WindowActor;
use conga_core::openings::Openings;
use conga_core::operations::Unreported;
use conga_core::wire::window::WindowId;
use conga_core::wire::{Header, Kind};
use conga_core::{Departure, Error, NodeId, Result};
pub use conga_shm::window::duct::Keeps;
use conga_transport::{Body, Link};
pub use ducts::{DuctShape, Inlet, Outlet};
pub use locking::Held;
pub use opened::{Attached, Opened};
use parking_lot::Mutex;
pub use part::{Notice, Part, PartSpec, Region};
use queue::OperationQueue;
pub use queue::Ticket;
use rustc_hash::FxHashMap;
use serve::Inbox;
use tokio::sync::Notify;

use crate::collective::Groups;
use crate::services::{News, Services};

#[derive(Default)]
struct Table {
    openings: Openings,
    parts: BTreeMap<WindowId, Arc<Part>>,
    /// The operations that this rank makes on each rank that is not lost.
    queues: BTreeMap<NodeId, Arc<OperationQueue>>,
    /// The requests from each rank that is not lost.
    inboxes: BTreeMap<NodeId, Arc<Inbox>>,
    lost: BTreeMap<NodeId, Departure>,
    /// Main has returned.
    left: bool,
    stopped: Option<Error>,
}

pub struct Windows {
    services: Arc<Services>,
    groups: Arc<Groups>,
    me: NodeId,
    table: Mutex<Table>,
    unreported: Arc<Mutex<Unreported>>,
    /// A window has opened, closed or entered a fence, or main has returned.
    changed: Notify,
    /// Waiters for locks, by the lock's window and owner and by their slots.
    sleepers: Mutex<FxHashMap<(WindowId, NodeId, usize), Waker>>,
}

impl Windows {
    pub(crate) fn start(services: Arc<Services>, groups: Arc<Groups>) -> (Arc<Self>, Recipient<News>) {
        let (table, unreported, changed, sleepers) = Default::default();
        let windows = Arc::new(Self { me: services.id(), services, groups, table, unreported, changed, sleepers });
        (windows.clone(), WindowActor::new(windows).start().recipient())
    }

    /// An error means that the peer broke the protocol.
    pub(crate) fn receive(self: &Arc<Self>, from: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()> {
        if self.services.check_running().is_err() {
            return Ok(());
        } else if header.kind == Kind::WindowReplies {
            return self.queue(from.id).receive(self, header, body);
        }
        let inbox = self.table.lock().inboxes.entry(from.id).or_insert_with(|| Inbox::serve(self, from)).clone();
        inbox.push(from, header, body)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.services.worker.spawn(task);
    }

    fn queue(&self, to: NodeId) -> Arc<OperationQueue> {
        let table = &mut *self.table.lock();
        let lost = table.lost.get(&to).map(|how| Error::RankLost { rank: to.index(), how: how.clone() });
        match table.stopped.clone().or(lost) {
            None => table.queues.entry(to).or_insert_with(|| OperationQueue::new(self, to, None)).clone(),
            cut => OperationQueue::new(self, to, cut),
        }
    }

    /// Keeps the failure of an operation that nobody waited for, so that a flush or shutdown reports it.
    fn record_loss(&self, window: WindowId, error: Error) {
        match self.part(window) {
            Some(part) => part.record_loss(error),
            None => self.unreported.lock().keep(error),
        }
    }

    pub(crate) fn census(&self) -> [(&'static str, usize); 3] {
        let (sleepers, table) = (self.sleepers.lock().len(), self.table.lock());
        let of_lost = table.queues.keys().chain(table.inboxes.keys()).filter(|to| table.lost.contains_key(to)).count();
        let parts = table.parts.len() + table.openings.count_under_way() + sleepers;
        [
            ("windows", parts),
            ("names of windows", table.openings.count_names()),
            ("window links to lost ranks", of_lost),
        ]
    }

    fn part(&self, id: WindowId) -> Option<Arc<Part>> {
        self.table.lock().parts.get(&id).cloned()
    }

    fn parts(&self) -> Vec<Arc<Part>> {
        self.table.lock().parts.values().cloned().collect()
    }

    /// Waits until `look` finds something, looking again after each change.
    async fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            match look() {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    fn cut(&self, queue: &OperationQueue, error: &Error) {
        queue.cut(error);
        self.wake_all();
    }

    pub(crate) fn leave(&self) {
        self.table.lock().left = true;
        self.changed.notify_waiters();
    }

    /// Waits for this rank's operations so far.
    pub(crate) async fn settle(&self) {
        let queues: Vec<_> = self.table.lock().queues.values().cloned().collect();
        let drain = |queue: &Arc<OperationQueue>| {
            let rank = queue.to.0;
            self.services.waits.watch(None, queue.drain(), move || format!("flushing the windows of rank {rank}"))
        };
        futures::future::join_all(queues.iter().map(drain)).await;
    }

    /// Notes that the program goes on without that rank's parts, so operations that never reached them are not reported
    /// as lost.
    pub fn leave_out(&self, rank: usize) {
        self.unreported.lock().left_out.insert(rank);
    }

    /// After `stop`: fails if an operation did, and no call has said so.
    pub(crate) fn report(&self) -> Result<()> {
        self.unreported.lock().report()
    }

    pub(crate) fn stop(&self, error: &Error) {
        let mut table = self.table.lock();
        table.stopped = Some(error.clone());
        std::mem::take(&mut table.inboxes).values().for_each(|inbox| inbox.close());
        let (queues, parts) = (std::mem::take(&mut table.queues), std::mem::take(&mut table.parts));
        drop(table);
        queues.values().for_each(|queue| self.cut(queue, error));
        parts.values().for_each(|part| part.retire());
        for loss in parts.values().filter_map(|part| part.take_loss()) {
            self.unreported.lock().keep(loss);
        }
    }
}
