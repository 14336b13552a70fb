//! Termination detection: how the coordinator decides that the job is over.
//!
//! Handlers may send after their rank's main has returned, so the coordinator asks in *waves*. In each, every rank
//! waits until its messages are handled, and reports whether it was *quiet*, having sent no new ones. The job ends
//! after a wave in which all were quiet, or once `linger` has passed. Timers and other threads may still send after
//! that, so one last wave follows, in which sending fails.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::NodeId;

/// The number of the last wave. If a rank gets it after a report that was not quiet, its actors have run out of time.
pub const LAST_WAVE: u64 = u64::MAX;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum TerminationStep {
    Drain { wave: u64 },
    Done,
}

#[derive(Debug, Default)]
pub(super) struct Termination {
    pub linger: Duration,
    /// Each rank's latest wave, and whether it was quiet.
    reports: BTreeMap<NodeId, (u64, bool)>,
    /// Counts the ranks by their latest report, so that `decide` need not read all reports each time that one arrives.
    tally: BTreeMap<(u64, bool), usize>,
    requested: u64,
    all_returned: Option<Instant>,
}

impl Termination {
    pub fn forget(&mut self, id: NodeId) {
        let Some(report) = self.reports.remove(&id) else { return };
        self.tally.entry(report).and_modify(|ranks| *ranks -= 1);
        self.tally.retain(|_, ranks| *ranks > 0);
    }

    pub fn report(&mut self, id: NodeId, wave: u64, quiet: bool) {
        self.forget(id);
        self.reports.insert(id, (wave, quiet));
        *self.tally.entry((wave, quiet)).or_default() += 1;
    }

    /// What the coordinator must announce now, if anything.
    pub fn decide(&mut self, living: usize, now: Instant) -> Option<TerminationStep> {
        if self.reports.len() < living {
            return None;
        }
        // A loss may leave only quiet reports, but they are stale if a later wave is on its way.
        let latest = self.tally.keys().map(|(wave, _)| *wave).max().filter(|latest| *latest >= self.requested)?;
        let level = self.tally.keys().all(|(wave, _)| *wave == latest);
        if level && latest == LAST_WAVE {
            return Some(TerminationStep::Done);
        }
        let is_quiet = self.tally.keys().all(|(_, quiet)| *quiet);
        let is_over = level && (is_quiet || (latest > 0 && now - *self.all_returned.get_or_insert(now) > self.linger));
        // Ranks can be a wave apart if the last coordinator died while it was announcing one.
        let wave = if is_over { LAST_WAVE } else { latest + u64::from(level) };
        (wave > std::mem::replace(&mut self.requested, wave)).then_some(TerminationStep::Drain { wave })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_ends_after_a_quiet_wave_of_the_living() {
        let (mut termination, now) = (Termination::default(), Instant::now());
        termination.report(NodeId(1), 0, false);
        termination.report(NodeId(2), 1, true);
        assert_eq!(termination.decide(3, now), None);
        assert_eq!(termination.decide(2, now), Some(TerminationStep::Drain { wave: 1 }));
        assert_eq!(termination.decide(2, now), None);
        termination.report(NodeId(1), 1, true);
        assert_eq!(termination.decide(2, now), Some(TerminationStep::Drain { wave: LAST_WAVE }));
        [1, 2].into_iter().for_each(|id| termination.report(NodeId(id), LAST_WAVE, false));
        assert_eq!(termination.decide(2, now), Some(TerminationStep::Done));
    }

    #[test]
    fn a_wave_that_has_begun_is_waited_for_after_a_loss() {
        let (mut termination, now) = (Termination::default(), Instant::now());
        termination.report(NodeId(0), 0, true);
        termination.report(NodeId(1), 0, false);
        assert_eq!(termination.decide(2, now), Some(TerminationStep::Drain { wave: 1 }));
        termination.forget(NodeId(1));
        assert_eq!(termination.decide(1, now), None);
        termination.report(NodeId(0), 1, false);
        assert_eq!(termination.decide(1, now), Some(TerminationStep::Drain { wave: 2 }));
    }

    #[test]
    fn endless_chatter_does_not_keep_the_job_alive() {
        let (mut termination, start) =
            (Termination { linger: Duration::from_secs(60), ..Termination::default() }, Instant::now());
        for (wave, next) in [(1, 2), (2, 3), (3, LAST_WAVE)] {
            termination.report(NodeId(0), wave, false);
            assert_eq!(
                termination.decide(1, start + Duration::from_secs(40 * wave)),
                Some(TerminationStep::Drain { wave: next })
            );
        }
    }
}
