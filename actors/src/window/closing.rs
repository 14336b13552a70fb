//! Frees a window once all its ranks have closed it or are lost, so that closing never waits.
//!
//! Each tells the first living rank, which tells them all.

use std::sync::atomic::Ordering::SeqCst;

use conga_core::NodeId;
use conga_core::wire::window::{Verb, WindowId};

use super::part::request;
use super::{Part, Windows};

impl Windows {
    fn living(&self, members: &[NodeId]) -> Vec<NodeId> {
        let table = self.table.lock();
        members.iter().copied().filter(|id| !table.lost.contains_key(id)).collect()
    }

    pub(super) fn announce_closing(&self, id: WindowId, members: &[NodeId]) {
        match self.living(members)[0] {
            first if first == self.me => self.closed_by(id, self.me),
            first => self.link(first).tell(request(Verb::Closed, id, 0, 0)),
        }
    }

    pub(super) fn closed_by(&self, id: WindowId, closer: NodeId) {
        let mut guard = self.table.lock();
        let table = &mut *guard;
        let part = table.parts.get(&id).cloned();
        // This rank failed to open it, or the last coordinator died while it was telling everyone.
        if part.is_none() && table.has_opened(id) {
            drop(guard);
            return self.tell_free(id, closer);
        }
        let closers = table.closers.entry(id).or_default();
        closers.insert(closer);
        let gone = |rank: &NodeId| closers.contains(rank) || table.lost.contains_key(rank);
        let enough = |part: &Part| closers.len() + table.lost.len() >= part.members.len();
        if let Some(part) = part.filter(|part| enough(part) && part.members.iter().all(gone)) {
            drop(guard);
            self.living(&part.members).into_iter().for_each(|rank| self.tell_free(id, rank));
        }
    }

    fn tell_free(&self, id: WindowId, rank: NodeId) {
        if rank == self.me { self.free(id) } else { self.link(rank).tell(request(Verb::Free, id, 0, 0)) }
    }

    pub(super) fn free(&self, id: WindowId) {
        let mut table = self.table.lock();
        table.closers.remove(&id);
        let Some(part) = table.parts.remove(&id) else { return };
        drop(table);
        part.retire();
    }

    /// The lost rank may have been the coordinator, or the last to close.
    pub(super) fn close_without(&self, lost: NodeId) {
        let waits = |part: &Part| part.drained.load(SeqCst) && part.members.contains(&lost);
        self.parts().iter().filter(|part| waits(part)).for_each(|part| self.announce_closing(part.id, &part.members));
    }
}
