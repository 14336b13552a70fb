//! Who is alive, and when the job is over. A state machine.
//!
//! The lowest living rank coordinates. Handlers may send after their rank's main has returned, so the job
//! ends only after a wave in which every rank found its messages handled and had sent no new ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use conga_core::NodeId;

/// How long after the last main has returned actors may keep the job alive by messaging each other.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Drain {
        wave: u64,
    },
    Done,
    /// Done, although actors are still sending.
    Restless,
}

#[derive(Debug)]
pub(super) struct Roster {
    size: u32,
    lost: BTreeSet<NodeId>,
    /// Each rank's latest wave, and whether it was quiet.
    reports: BTreeMap<NodeId, (u64, bool)>,
    requested: u64,
    all_returned: Option<Instant>,
}

impl Roster {
    pub fn new(size: usize) -> Self {
        Self { size: size as u32, lost: BTreeSet::new(), reports: BTreeMap::new(), requested: 0, all_returned: None }
    }

    pub fn living(&self) -> impl Iterator<Item = NodeId> {
        (0..self.size).map(NodeId).filter(|id| !self.lost.contains(id))
    }

    pub fn is_living(&self, id: NodeId) -> bool {
        id.0 < self.size && !self.lost.contains(&id)
    }

    pub fn coordinator(&self) -> NodeId {
        self.living().next().expect("a rank never counts itself as lost")
    }

    pub fn lose(&mut self, id: NodeId) {
        self.lost.insert(id);
        self.reports.remove(&id);
    }

    pub fn report(&mut self, id: NodeId, wave: u64, quiet: bool) {
        self.reports.insert(id, (wave, quiet));
    }

    /// What the coordinator must announce now, if anything.
    pub fn decide(&mut self, now: Instant) -> Option<Verdict> {
        if self.reports.len() + self.lost.len() < self.size as usize {
            return None;
        }
        let latest = self.reports.values().map(|(wave, _)| *wave).max()?;
        let level = self.reports.values().all(|(wave, _)| *wave == latest);
        if level && self.reports.values().all(|(_, quiet)| *quiet) {
            return Some(Verdict::Done);
        }
        if level && latest > 0 && now - *self.all_returned.get_or_insert(now) > LINGER {
            return Some(Verdict::Restless);
        }
        // Ranks can be a wave apart if the last coordinator died while it was announcing one.
        let wave = latest + u64::from(level);
        (wave > std::mem::replace(&mut self.requested, wave)).then_some(Verdict::Drain { wave })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_ends_after_a_quiet_wave_of_the_living() {
        let (mut roster, now) = (Roster::new(3), Instant::now());
        roster.report(NodeId(1), 0, false);
        roster.report(NodeId(2), 1, true);
        assert_eq!(roster.decide(now), None);
        roster.lose(NodeId(0));
        assert_eq!(roster.coordinator(), NodeId(1));
        assert_eq!(roster.decide(now), Some(Verdict::Drain { wave: 1 }));
        assert_eq!(roster.decide(now), None);
        roster.report(NodeId(1), 1, true);
        assert_eq!(roster.decide(now), Some(Verdict::Done));
    }

    #[test]
    fn endless_chatter_does_not_keep_the_job_alive() {
        let (mut roster, start) = (Roster::new(1), Instant::now());
        for (wave, verdict) in [(1, Verdict::Drain { wave: 2 }), (2, Verdict::Restless)] {
            roster.report(NodeId(0), wave, false);
            assert_eq!(roster.decide(start + LINGER * 2 * wave as u32), Some(verdict));
        }
    }
}
