//! Finds out who holds up a collective. Membership actors ask and answer, since those ranks' threads may be blocked.

use std::collections::BTreeMap;
use std::time::Duration;

use conga_core::NodeId;
use conga_core::wire::RankActivity;

/// How long answers are waited for.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(1);
/// The most ranks that a report describes one by one.
const DESCRIBED: usize = 8;

pub(crate) struct Inquiry {
    /// Such as `rank 0 has been in barrier #3 on group "world" for 10 s`.
    pub stall: String,
    pub call: u64,
    /// The other members, and their numbers for the group.
    pub members: Vec<(NodeId, u32)>,
}

pub(super) struct Findings {
    pub stall: String,
    pub answers: BTreeMap<NodeId, Option<RankActivity>>,
}

impl Findings {
    pub fn report(&self) -> String {
        let absent = self.answers.iter().filter(|(_, answer)| !answer.as_ref().is_some_and(|answer| answer.entered));
        let lines = absent.map(|(NodeId(rank), answer)| match answer {
            None => format!("\n  rank {rank} does not answer"),
            Some(answer) if answer.entries.is_empty() => {
                format!("\n  rank {rank} has not entered it, and has made no call")
            }
            Some(answer) => {
                format!("\n  rank {rank} has not entered it; it last {}", answer.entries.join("; before that it "))
            }
        });
        let mut lines: Vec<_> = lines.collect();
        if lines.len() > DESCRIBED {
            let more = lines.drain(DESCRIBED..).count();
            lines.push(format!("\n  and so on for {more} more"));
        }
        let verdict = if lines.is_empty() { "; every rank has entered it".into() } else { lines.concat() };
        format!("{}, and goes on waiting{verdict}", self.stall)
    }
}
