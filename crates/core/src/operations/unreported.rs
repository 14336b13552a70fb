//! Failures of operations that nobody waited for, and that no flush has reported. Shutdown reports one of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Error, NodeId, Result};

#[derive(Default)]
pub struct Unreported {
    /// Of those whose window is gone, the first for each lost rank, and the first with another cause.
    by_window: BTreeMap<Option<usize>, Error>,
    /// Each queue's [`unreported_loss`](super::Operations::unreported_loss).
    pub by_target: BTreeMap<NodeId, Error>,
    /// Ranks that the program has gone on without, so that what never reached them is no loss.
    pub left_out: BTreeSet<usize>,
}

impl Unreported {
    /// For a failure whose window is gone.
    pub fn keep(&mut self, error: Error) {
        self.by_window.entry(lost_rank(&error)).or_insert(error);
    }

    pub fn report(&mut self) -> Result<()> {
        let Self { by_window, by_target, left_out } = std::mem::take(self);
        let mut losses = by_window.into_values().chain(by_target.into_values());
        losses.find(|loss| lost_rank(loss).is_none_or(|rank| !left_out.contains(&rank))).map_or(Ok(()), Err)
    }
}

fn lost_rank(error: &Error) -> Option<usize> {
    if let Error::RankLost { rank, .. } = error { Some(*rank) } else { None }
}
