//! What follows a rank's failure: a newcomer in its place, a smaller job, or the end.

use std::time::Duration;

use libc::SIGQUIT;

use super::{Effect, JobStage, JoinRequest, ProcessState, Supervisor, ToAgent};

/// After a failure, how long the other ranks get to report it themselves.
const REPORT_TIME: Duration = Duration::from_secs(1);

impl Supervisor {
    /// Replaces the process if it can. Otherwise it ends the job, unless `--keep-going` was given.
    pub(super) fn recover(&mut self, dead: u32, what: String, had_joined: bool) {
        let (host, most) = (self.processes[dead as usize].host, self.plan.restarts);
        let obstacle = if self.members().next().is_none() {
            return;
        } else if self.restarts == most {
            "no restart is left"
        } else if self.relayed.contains(&SIGQUIT) && self.failures.iter().any(|(_, how)| how.signal() == Some(SIGQUIT))
        {
            "the job was asked to quit"
        } else if self.hosts[host].is_done {
            "it cannot be replaced there"
        } else if !had_joined {
            "it had not joined the job, so it is not replaced"
        } else {
            self.restarts += 1;
            self.awaiting_replacement.push_back(dead);
            return self.say(format!("{what}; starting a newcomer, restart {} of {most}", self.restarts));
        };
        let what = if most > 0 { format!("{what}; {obstacle}") } else { what };
        if self.plan.keep_going {
            return self.say(format!("{what}; the others are left running"));
        } else if most > 0 {
            self.say(what);
        }
        self.enter(JobStage::Failing, REPORT_TIME);
    }

    /// Starts a newcomer for each process that awaits one. A newcomer whose sponsor is gone can never join, so it is
    /// killed, and another is started when it has ended.
    pub(super) fn replace(&mut self) {
        if self.restarts == 0 {
            return;
        }
        let has_lost_sponsor = |process: &ProcessState| {
            let has_sponsor = |asked: JoinRequest| self.processes[asked.sponsor as usize].address.is_some();
            !process.is_withdrawn && process.join_request.is_some_and(|asked| !has_sponsor(asked))
        };
        let stranded: Vec<_> =
            self.running().filter(|(_, each)| has_lost_sponsor(each)).map(|(number, _)| number).collect();
        for process in stranded {
            self.processes[process as usize].is_withdrawn = true;
            self.effects.push(Effect::Send(self.processes[process as usize].host, ToAgent::Kill(process)));
        }

        let sponsors = self.members().filter_map(|(number, member)| Some((number, member.address.clone()?)));
        let sponsors: Vec<_> = sponsors.collect();
        while self.stage == JobStage::Running
            && !sponsors.is_empty()
            && let Some(dead) = self.awaiting_replacement.pop_front()
        {
            let ProcessState { host, local_rank, original_rank, .. } = self.processes[dead as usize];
            // Sponsors take turns, so that one that never answers is not asked every time.
            let (sponsor, address) = sponsors[self.processes.len() % sponsors.len()].clone();
            let join_request = Some(JoinRequest { dead, sponsor });
            if !self.hosts[host].is_done {
                self.spawn(
                    ProcessState { host, local_rank, original_rank, join_request, ..ProcessState::default() },
                    Some(address),
                );
            }
        }
    }
}
