//! Drives each part's [`Closing`], and answers for the windows that have no part here.

use conga_core::NodeId;
use conga_core::closing::{Closing, Lost, Requests};
use conga_core::wire::window::{Verb, WindowId};

use super::part::request;
use super::{Part, Windows};

/// The group that an answer names. No group has this number, so the receiver does not wait for a window to be opened on
/// it.
const NO_GROUP: u32 = u32::MAX;

impl Windows {
    pub(super) fn drive_closing(&self, part: &Part, step: impl FnOnce(&mut Closing, &Lost) -> Requests) {
        let requests = step(&mut part.closing.lock(), &self.table.lock().lost);
        for (rank, verb) in requests {
            match verb {
                Verb::Free if rank == self.me => self.free(part.id),
                Verb::Free => self.queue(rank).tell(request(verb, part.id, 0, 0)),
                _ => self.queue(rank).tell(part.request(verb, 0, part.group_at(rank))),
            }
        }
    }

    pub(super) async fn hear_closed(&self, id: WindowId, group: u32, closer: NodeId) {
        match self.opened(id, group).await {
            Ok(part) => self.drive_closing(&part, |closing, lost| closing.closed_by(closer, lost)),
            Err(_) if group == NO_GROUP => {}
            // This rank never opened the window. Or it has freed it, and the last coordinator died while it was telling
            // everyone.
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

    pub(super) fn free(&self, id: WindowId) {
        let part = self.table.lock().parts.remove(&id);
        if let Some(part) = part {
            part.retire();
        }
    }

    pub(super) fn close_without(&self, rank: NodeId) {
        for part in self.parts() {
            part.hide_from(rank);
            self.drive_closing(&part, |closing, lost| closing.lose(rank, lost));
        }
    }
}
