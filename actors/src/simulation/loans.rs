//! Stops a rank between checking that a loan stands and touching its memory, until the lender has given up on it.
//!
//! A task cannot be suspended at that point. So the lender is told at once that the rank is silent, and its tasks are
//! run from inside the rank's own. The other ranks find the rank stopped after that.

use std::cell::Cell;

use conga_core::{Departure, NodeId};
use conga_transport::simulation::Touch;

use super::JOB;
use super::process::running_rank;
use crate::connection::Event;

/// How often the lender's tasks are run. It is enough for its call to fail, and for its program to go on.
const TURNS: usize = 4;

/// The kind of access before which a rank stops, and how many of that kind it makes first.
pub(super) type LoanStop = Cell<Option<(Touch, usize)>>;

pub(super) fn before_touching(lender: NodeId, touch: Touch) {
    let (Some(job), Some(id)) = (JOB.with_borrow(|job| job.upgrade()), running_rank()) else { return };
    let rank = job.rank(id);
    let Some((_, others)) = rank.loan_stop.get().filter(|(awaited, _)| *awaited == touch) else { return };
    rank.loan_stop.set(others.checked_sub(1).map(|others| (touch, others)));
    if let Some(lender) = job.living(lender).filter(|_| others == 0) {
        let silence = job.settings.silence.unwrap_or_default();
        rank.process.stop(2 * silence);
        lender.connections.send(id, Event::Lost(Departure::Silent(silence)));
        for _ in 0..TURNS {
            lender.process.background.take_turn();
            lender.process.main.take_turn();
        }
    }
}
