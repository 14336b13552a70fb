//! Stops a rank while it writes into a neighbour's loan, which is the one place where no check can follow.
//!
//! A task cannot be suspended in the middle of a copy. So the copy is made, and made again when the process resumes;
//! meanwhile its rings take nothing, so that the lender hears nothing of what the rest of the turn did.

use std::rc::Rc;
use std::time::Duration;

use conga_core::NodeId;

use super::{JOB, Rank};
use crate::loan::Borrowing;
use crate::memory::Memories;

#[derive(Clone, Copy, Default)]
pub(super) enum WriteStop {
    #[default]
    None,
    /// For this long, in the next write.
    Due(Duration),
    Stopped,
}

fn owner(memory: &Memories) -> Option<Rc<Rank>> {
    let job = JOB.try_with(|job| job.borrow().upgrade()).ok()??;
    job.ranks.borrow().get(&NodeId(memory.queues.id().rank as u32)).cloned()
}

pub(crate) fn is_stopped_in_write(memory: &Memories) -> bool {
    owner(memory).is_some_and(|rank| matches!(rank.write_stop.get(), WriteStop::Stopped))
}

/// The owner of `memory` has written `bytes` into the loan that `borrow` gives again.
pub(crate) fn wrote_back(memory: &Memories, at: u64, bytes: &[u8], borrow: impl FnOnce() -> Option<Borrowing>) {
    let Some(rank) = owner(memory) else { return };
    let WriteStop::Due(time) = rank.write_stop.get() else { return };
    let (mut loan, bytes) = (borrow().expect("its lender has not run since it was checked"), bytes.to_vec());
    rank.write_stop.set(WriteStop::Stopped);
    rank.process.stop(time);
    let resumed = Rc::downgrade(&rank);
    rank.process.main.before_next_turn(move || {
        loan.write_back(at, &bytes).expect("it was written once");
        if let Some(rank) = resumed.upgrade() {
            rank.write_stop.set(WriteStop::None);
            rank.node.signal.wake();
        }
    });
}
