//! Frees a window once all its ranks have closed it or are lost, so that closing never waits.
//!
//! Each tells the first living rank, the *coordinator*, which tells them all. A rank may also never open the window:
//! its opening fails, it drops the group, or its main returns. Such a rank answers whoever tells it of a closing as if
//! it had closed too. So the coordinator tells everyone when it has closed, and a rank that hears this answer from its
//! coordinator turns to the next.

use std::sync::atomic::Ordering::SeqCst;

use conga_core::NodeId;
use conga_core::wire::window::{Verb, WindowId};

use super::part::request;
use super::{Part, Windows};

/// In an answer. No group has this number, so the request never waits for an opening.
const NO_GROUP: u32 = u32::MAX;

impl Windows {
    /// Each with its number for the window's group.
    fn living(&self, part: &Part) -> Vec<(NodeId, u64)> {
        let table = self.table.lock();
        part.members.iter().filter(|id| !table.lost.contains_key(id)).map(|id| (*id, part.group_at(*id))).collect()
    }

    pub(super) fn announce_closing(&self, part: &Part) {
        let living = self.living(part);
        let first = living.iter().position(|(rank, _)| *rank == self.me || !part.closers.lock().contains(rank));
        let Some(first) = first else { return };
        let (coordinator, group) = living[first];
        if coordinator != self.me {
            return self.queue(coordinator).tell(part.request(Verb::Closed, 0, group));
        }
        for (rank, group) in &living[first + 1..] {
            if !part.closers.lock().contains(rank) {
                self.queue(*rank).tell(part.request(Verb::Closing, 0, *group));
            }
        }
        self.closed_by(part, self.me);
    }

    pub(super) async fn hear_closed(&self, id: WindowId, group: u32, closer: NodeId) {
        match self.opened(id, group).await {
            Ok(part) => {
                let is_earlier = part.members.iter().take_while(|id| **id != self.me).any(|id| *id == closer);
                self.closed_by(&part, closer);
                if is_earlier && part.drained.load(SeqCst) {
                    self.announce_closing(&part);
                }
            }
            Err(_) if group == NO_GROUP => {}
            // Or it has freed the window, and the last coordinator died while it was telling everyone.
            Err(_) => self.answer_closing(id, closer),
        }
    }

    pub(super) async fn hear_closing(&self, id: WindowId, group: u32, coordinator: NodeId) {
        if self.opened(id, group).await.is_err() {
            self.answer_closing(id, coordinator);
        }
    }

    fn answer_closing(&self, id: WindowId, to: NodeId) {
        self.queue(to).tell(request(Verb::Closed, id, 0, NO_GROUP.into()));
    }

    fn closed_by(&self, part: &Part, closer: NodeId) {
        let mut closers = part.closers.lock();
        closers.insert(closer);
        let table = self.table.lock();
        let gone = |rank: &NodeId| closers.contains(rank) || table.lost.contains_key(rank);
        let is_over = closers.len() + table.lost.len() >= part.members.len() && part.members.iter().all(gone);
        drop((table, closers));
        if is_over {
            self.living(part).into_iter().for_each(|(rank, _)| self.tell_free(part.id, rank));
        }
    }

    fn tell_free(&self, id: WindowId, rank: NodeId) {
        if rank == self.me { self.free(id) } else { self.queue(rank).tell(request(Verb::Free, id, 0, 0)) }
    }

    pub(super) fn free(&self, id: WindowId) {
        let part = self.table.lock().parts.remove(&id);
        if let Some(part) = part {
            part.retire();
        }
    }

    /// The lost rank may have been the coordinator, or the last to close.
    pub(super) fn close_without(&self, lost: NodeId) {
        let waits = |part: &Part| part.drained.load(SeqCst) && part.members.contains(&lost);
        self.parts().iter().filter(|part| waits(part)).for_each(|part| self.announce_closing(part));
    }
}
