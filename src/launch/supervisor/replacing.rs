//! What follows a rank's failure: a newcomer in its place, a smaller job, or the end.

use std::time::Duration;

use libc::SIGQUIT;

use super::{Application, Effect, Order, Process, Stage, Supervisor};

/// After a failure, how long the other ranks get to report it themselves.
const REPORTING: Duration = Duration::from_secs(1);

impl Supervisor {
    /// Replaces the process if it may, and otherwise ends the job unless that is to keep going.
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
            self.vacancies.push_back(dead);
            return self.say(format!("{what}; starting a newcomer, restart {} of {most}", self.restarts));
        };
        let what = if most > 0 { format!("{what}; {obstacle}") } else { what };
        if self.plan.keep_going {
            return self.say(format!("{what}; the others are left running"));
        } else if most > 0 {
            self.say(what);
        }
        self.enter(Stage::Failing, REPORTING);
    }

    /// Starts a newcomer for each vacancy, and takes back those whose sponsor is gone.
    pub(super) fn replace(&mut self) {
        if self.restarts == 0 {
            return;
        }
        let is_stranded = |process: &Process| {
            let has_sponsor = |asked: Application| self.processes[asked.sponsor as usize].address.is_some();
            !process.is_withdrawn && process.application.is_some_and(|asked| !has_sponsor(asked))
        };
        let stranded: Vec<_> = self.running().filter(|(_, each)| is_stranded(each)).map(|(number, _)| number).collect();
        for process in stranded {
            self.processes[process as usize].is_withdrawn = true;
            self.effects.push(Effect::Order(self.processes[process as usize].host, Order::Kill(process)));
        }

        let sponsors = self.members().filter_map(|(number, member)| Some((number, member.address.clone()?)));
        let sponsors: Vec<_> = sponsors.collect();
        while self.stage == Stage::Running
            && !sponsors.is_empty()
            && let Some(dead) = self.vacancies.pop_front()
        {
            let Process { host, place, seat, .. } = self.processes[dead as usize];
            // In turn, so that one that never answers is not asked every time.
            let (sponsor, address) = sponsors[self.processes.len() % sponsors.len()].clone();
            let application = Some(Application { dead, sponsor });
            if !self.hosts[host].is_done {
                self.spawn(Process { host, place, seat, application, ..Process::default() }, Some(address));
            }
        }
    }
}
