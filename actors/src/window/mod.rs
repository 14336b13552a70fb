//! The window actor: a rank's parts of windows, and its links to other ranks' actors.
//!
//! It has a thread and listeners of its own, so windows work whatever either rank's thread is doing. A neighbour's
//! part is mapped and accessed directly, whenever nothing is on its way over the link that such an access could
//! overtake.

mod access;
mod actor;
mod batch;
mod closing;
mod courier;
mod ducts;
mod link;
mod locking;
mod on_device;
mod opened;
mod opening;
mod part;
mod pump;
mod serve;
mod transport;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

pub use access::{Action, Piece};
use actix::{Addr, Arbiter};
use actor::Command;
pub(crate) use actor::WindowActor;
use conga_core::wire::window::WindowId;
use conga_core::{Departure, Error, NodeId, Result};
use conga_shm::window::WindowFile;
pub use conga_shm::window::duct::Keeps;
pub use ducts::{DuctShape, Inlet, Outlet};
use link::Link;
pub use link::Ticket;
pub use locking::Held;
pub use opened::{Attached, Opened};
use parking_lot::Mutex;
pub use part::{Blueprint, Notice, Part, Region};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};
#[cfg(feature = "simulation")]
pub(crate) use {actor::Accepted, transport::Pipe};

use crate::lanes::Listeners;
use crate::{Node, memory::Memories};

#[derive(Default)]
struct Table {
    /// The latest opening of each name.
    generations: FxHashMap<u64, u32>,
    opening: BTreeSet<WindowId>,
    /// Why the latest openings that failed did so.
    failures: VecDeque<(WindowId, Error)>,
    parts: BTreeMap<WindowId, Arc<Part>>,
    /// Who has closed the windows whose closing this rank coordinates.
    closers: BTreeMap<WindowId, BTreeSet<NodeId>>,
    links: BTreeMap<NodeId, Arc<Link>>,
    lost: BTreeMap<NodeId, Departure>,
    /// Main has returned.
    left: bool,
    stopped: Option<Error>,
}

pub struct Windows {
    me: NodeId,
    polls: bool,
    memory: Arc<Memories>,
    file: Arc<WindowFile>,
    table: Mutex<Table>,
    /// A failure that its window never reported.
    untold: Arc<Mutex<Option<Error>>>,
    /// A window has opened, closed or entered a fence, or main has returned.
    changed: Notify,
    /// Waiters for locks, by the lock's window and owner and by their slots.
    sleepers: Mutex<FxHashMap<(WindowId, NodeId, usize), Waker>>,
    actor: OnceLock<Addr<WindowActor>>,
    thread: Mutex<Option<Arbiter>>,
}

impl Windows {
    pub(crate) fn new(me: NodeId, memory: Arc<Memories>, polls: bool) -> Result<Self> {
        let file = WindowFile::new().map_err(|error| Error::system("create shared memory", error))?.into();
        let (table, untold, changed, sleepers, actor, thread) = Default::default();
        Ok(Self { me, polls, memory, file, table, untold, changed, sleepers, actor, thread })
    }

    pub(crate) fn start(node: &Arc<Node>, listeners: Listeners) -> Result<()> {
        let thread = Arbiter::try_new().map_err(|error| Error::system("start a thread", error))?;
        let (address, mailbox) = actix::dev::channel::channel(0);
        node.windows.actor.get_or_init(|| Addr::new(address));
        let served = node.clone();
        thread.spawn_fn(move || WindowActor::run(served, listeners, mailbox));
        *node.windows.thread.lock() = Some(thread);
        Ok(())
    }

    fn command(&self, command: Command) {
        self.actor.get().expect("it starts with its rank").do_send(command);
    }

    /// For the membership thread, since the rank's own may be busy.
    pub(crate) fn lose(&self, id: NodeId, how: Departure) {
        self.command(Command::Lost(id, how));
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.command(Command::Spawn(Box::pin(task)));
    }

    /// Logs that this rank waits for `what`, unless the result is dropped soon enough.
    fn watch(&self, what: impl FnOnce() -> String + Send + 'static) -> oneshot::Sender<()> {
        let ((waiting, ended), rank) = (oneshot::channel(), self.me.0);
        self.spawn(async move {
            let seconds = crate::scheduler::LONG_WAIT;
            if tokio::time::timeout(std::time::Duration::from_secs(seconds.into()), ended).await.is_err() {
                alert!("rank {rank} has waited {seconds} s for {}, and goes on waiting", what());
            }
        });
        waiting
    }

    /// It is dialled when it is first used.
    fn link(&self, to: NodeId) -> Arc<Link> {
        let table = &mut *self.table.lock();
        let open = || {
            let lost = table.lost.get(&to).map(|how| Error::RankLost { rank: to.index(), how: how.clone() });
            let actor = self.actor.get().expect("it starts with its rank").clone();
            Link::new(to, actor, self.memory.staging.clone(), self.polls, table.stopped.clone().or(lost))
        };
        table.links.entry(to).or_insert_with(open).clone()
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

    fn cut(&self, link: &Link, error: &Error) {
        link.cut(error);
        self.wake_all();
    }

    pub(crate) fn leave(&self) {
        self.table.lock().left = true;
        self.changed.notify_waiters();
    }

    /// Waits for this rank's operations so far.
    pub(crate) async fn settle(&self) {
        let links: Vec<_> = self.table.lock().links.values().cloned().collect();
        futures::future::join_all(links.iter().map(Link::drain)).await;
    }

    /// After `stop`: fails if an operation did, and no call has said so.
    pub(crate) fn report(&self) -> Result<()> {
        self.untold.lock().take().map_or(Ok(()), Err)
    }

    pub(crate) fn stop(&self, error: &Error) {
        if let Some(thread) = self.thread.lock().take() {
            thread.stop();
            let _ = thread.join();
        }
        let mut table = self.table.lock();
        table.stopped = Some(error.clone());
        let (links, parts) = (std::mem::take(&mut table.links), std::mem::take(&mut table.parts));
        drop(table);
        links.values().for_each(|link| self.cut(link, error));
        parts.values().for_each(|part| part.retire());
        let loss =
            parts.values().find_map(|part| part.take_loss()).or_else(|| links.values().find_map(|link| link.loss()));
        loss.into_iter().for_each(|loss| _ = self.untold.lock().get_or_insert(loss));
    }
}
