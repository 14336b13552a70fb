//! Every rank that the job has had, by number. The list only grows, and reading it takes no lock.

use std::sync::{Arc, OnceLock};

use conga_core::NodeId;
use conga_core::wire::Member;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Link;

pub struct PeerTable {
    entries: boxcar::Vec<(Arc<Member>, OnceLock<Arc<Link>>)>,
    /// Both the helper thread and the one that grows a group may add the same member.
    adding: Mutex<()>,
    grown: Notify,
}

impl PeerTable {
    pub(crate) fn new(members: Vec<Arc<Member>>) -> Self {
        let entries = members.into_iter().map(|member| (member, OnceLock::new())).collect();
        Self { entries, adding: Mutex::default(), grown: Notify::new() }
    }

    pub fn count(&self) -> usize {
        self.entries.count()
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.entries.iter().map(|(_, (member, _))| &**member)
    }

    #[inline]
    pub(crate) fn link(&self, rank: usize) -> Option<&OnceLock<Arc<Link>>> {
        // The vector panics at an index that it could never hold.
        (rank < conga_core::limits::RANKS).then(|| self.entries.get(rank))?.map(|(_, link)| link)
    }

    pub fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.entries.iter().filter_map(|(_, (_, link))| link.get())
    }

    pub fn add(&self, id: NodeId, member: Arc<Member>) {
        let _adding = self.adding.lock();
        if id.index() == self.count() {
            self.entries.push((member, OnceLock::new()));
            self.grown.notify_waiters();
        }
    }

    /// A newcomer may call before this rank has heard of it.
    pub async fn until_known(&self, id: NodeId) {
        loop {
            let grown = self.grown.notified();
            if id.index() < self.count() {
                return;
            }
            grown.await;
        }
    }
}

impl std::ops::Index<usize> for PeerTable {
    type Output = Member;

    fn index(&self, rank: usize) -> &Member {
        &self.entries[rank].0
    }
}
