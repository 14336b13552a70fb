//! When the job is over, as its coordinator sees it.
//!
//! Handlers may send after their rank's main has returned, so the job ends only after a wave in which every rank
//! found its messages handled and had sent no new ones.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::NodeId;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Drain {
        wave: u64,
    },
    /// A rank whose last report was not quiet knows by that that its actors were cut off.
    Done,
}

#[derive(Debug, Default)]
pub(super) struct Ending {
    pub linger: Duration,
    /// Each rank's latest wave, and whether it was quiet.
    reports: BTreeMap<NodeId, (u64, bool)>,
    requested: u64,
    all_returned: Option<Instant>,
}

impl Ending {
    pub fn forget(&mut self, id: NodeId) {
        self.reports.remove(&id);
    }

    pub fn report(&mut self, id: NodeId, wave: u64, quiet: bool) {
        self.reports.insert(id, (wave, quiet));
    }

    /// What the coordinator must announce now, if anything.
    pub fn decide(&mut self, living: usize, now: Instant) -> Option<Verdict> {
        if self.reports.len() < living {
            return None;
        }
        let latest = self.reports.values().map(|(wave, _)| *wave).max()?;
        let level = self.reports.values().all(|(wave, _)| *wave == latest);
        if level && self.reports.values().all(|(_, quiet)| *quiet) {
            return Some(Verdict::Done);
        }
        if level && latest > 0 && now - *self.all_returned.get_or_insert(now) > self.linger {
            return Some(Verdict::Done);
        }
        // Ranks can be a wave apart if the last coordinator died while it was announcing one.
        let wave = latest.saturating_add(level.into());
        (wave > std::mem::replace(&mut self.requested, wave)).then_some(Verdict::Drain { wave })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_ends_after_a_quiet_wave_of_the_living() {
        let (mut ending, now) = (Ending::default(), Instant::now());
        ending.report(NodeId(1), 0, false);
        ending.report(NodeId(2), 1, true);
        assert_eq!(ending.decide(3, now), None);
        assert_eq!(ending.decide(2, now), Some(Verdict::Drain { wave: 1 }));
        assert_eq!(ending.decide(2, now), None);
        ending.report(NodeId(1), 1, true);
        assert_eq!(ending.decide(2, now), Some(Verdict::Done));
    }

    #[test]
    fn endless_chatter_does_not_keep_the_job_alive() {
        let (mut ending, start) = (Ending { linger: Duration::from_secs(60), ..Ending::default() }, Instant::now());
        for (wave, verdict) in [(1, Verdict::Drain { wave: 2 }), (2, Verdict::Drain { wave: 3 }), (3, Verdict::Done)] {
            ending.report(NodeId(0), wave, false);
            assert_eq!(ending.decide(1, start + Duration::from_secs(40 * wave)), Some(verdict));
        }
    }
}
