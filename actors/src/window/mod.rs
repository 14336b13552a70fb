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
use std::sync::{Arc, OnceLock, Weak};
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
use opening::Owner;
use parking_lot::Mutex;
pub use part::{Blueprint, Notice, Part, Region};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
#[cfg(feature = "simulation")]
pub(crate) use {actor::Accepted, transport::Pipe};

use crate::lanes::Listeners;
use crate::waits::Waits;
use crate::{Node, Settings, memory::Memories};

#[derive(Default)]
struct Table {
    /// The latest opening of each name.
    generations: FxHashMap<u64, (Owner, u32)>,
    /// In their place for every pair whose other rank is lost, and at least as high as those were.
    lost_pairs_generation: u32,
    opening: BTreeSet<WindowId>,
    /// Why the latest openings that failed did so.
    failures: VecDeque<(WindowId, Error)>,
    parts: BTreeMap<WindowId, Arc<Part>>,
    /// To the ranks that are not lost.
    links: BTreeMap<NodeId, Arc<Link>>,
    lost: BTreeMap<NodeId, Departure>,
    /// Main has returned.
    left: bool,
    stopped: Option<Error>,
}

/// Failures of operations that nobody waited for, and that no flush has reported.
#[derive(Default)]
struct Untold {
    /// Of those whose window is gone, the first for each lost rank, and the first with another cause.
    by_window: BTreeMap<Option<usize>, Error>,
    by_link: BTreeMap<NodeId, Error>,
    /// Ranks that `commit` has gone on without.
    left_out: BTreeSet<usize>,
}

impl Untold {
    fn keep(&mut self, error: Error) {
        self.by_window.entry(lost_rank(&error)).or_insert(error);
    }
}

fn lost_rank(error: &Error) -> Option<usize> {
    if let Error::RankLost { rank, .. } = error { Some(*rank) } else { None }
}

pub struct Windows {
    node: Weak<Node>,
    waits: Arc<Waits>,
    me: NodeId,
    polls: bool,
    memory: Arc<Memories>,
    file: Arc<WindowFile>,
    table: Mutex<Table>,
    untold: Arc<Mutex<Untold>>,
    /// A window has opened, closed or entered a fence, or main has returned.
    changed: Notify,
    /// Waiters for locks, by the lock's window and owner and by their slots.
    sleepers: Mutex<FxHashMap<(WindowId, NodeId, usize), Waker>>,
    actor: OnceLock<Addr<WindowActor>>,
    thread: Mutex<Option<Arbiter>>,
}

impl Windows {
    pub(crate) fn file() -> Result<WindowFile> {
        WindowFile::new().map_err(|error| Error::system("create shared memory", error))
    }

    pub(crate) fn new(
        node: Weak<Node>,
        file: WindowFile,
        memory: Arc<Memories>,
        waits: Arc<Waits>,
        settings: &Settings,
    ) -> Self {
        let (me, polls, file) = (NodeId(settings.rank as u32), settings.polls, file.into());
        let (table, untold, changed, sleepers, actor, thread) = Default::default();
        Self { node, waits, me, polls, memory, file, table, untold, changed, sleepers, actor, thread }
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

    /// It is dialled when it is first used.
    fn link(&self, to: NodeId) -> Arc<Link> {
        let table = &mut *self.table.lock();
        let lost = table.lost.get(&to).map(|how| Error::RankLost { rank: to.index(), how: how.clone() });
        match table.stopped.clone().or(lost) {
            None => table.links.entry(to).or_insert_with(|| Link::new(self, to, None)).clone(),
            cut => Link::new(self, to, cut),
        }
    }

    /// For an operation that nobody waited for.
    fn record_loss(&self, window: WindowId, error: Error) {
        match self.part(window) {
            Some(part) => part.record_loss(error),
            None => self.untold.lock().keep(error),
        }
    }

    pub(crate) fn census(&self) -> [(&'static str, usize); 3] {
        let (sleepers, table) = (self.sleepers.lock().len(), self.table.lock());
        let of_lost = table.links.keys().filter(|to| table.lost.contains_key(to)).count();
        let parts = table.parts.len() + table.opening.len() + sleepers;
        [("windows", parts), ("names of windows", table.generations.len()), ("window links to lost ranks", of_lost)]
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
        let drain = |link: &Arc<Link>| {
            let rank = link.to.0;
            self.waits.watch(None, link.drain(), move || format!("flushing the windows of rank {rank}"))
        };
        futures::future::join_all(links.iter().map(drain)).await;
    }

    /// The program goes on without that rank's parts, so what never reached them is no loss.
    pub fn leave_out(&self, rank: usize) {
        self.untold.lock().left_out.insert(rank);
    }

    /// After `stop`: fails if an operation did, and no call has said so.
    pub(crate) fn report(&self) -> Result<()> {
        let Untold { by_window, by_link, left_out } = std::mem::take(&mut *self.untold.lock());
        let mut losses = by_window.into_values().chain(by_link.into_values());
        losses.find(|loss| lost_rank(loss).is_none_or(|rank| !left_out.contains(&rank))).map_or(Ok(()), Err)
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
        for loss in parts.values().filter_map(|part| part.take_loss()) {
            self.untold.lock().keep(loss);
        }
    }
}
