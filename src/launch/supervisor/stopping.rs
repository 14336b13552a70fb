//! Signals, the grace period, and kills.

use libc::{SIGCONT, SIGINT, SIGKILL, SIGTERM};

use super::{CONFIRM_TIME, Effect, JobOutcome, JobStage, ProcessState, Supervisor, ToAgent};
use crate::signals::{HARMLESS, STOPS};

impl Supervisor {
    /// Kills stopped ranks once they are all that the launcher waits for. A rank that the job went on without, or whose
    /// job failed to form, normally exits by itself, but it cannot after SIGSTOP.
    pub(super) fn kill_stopped(&mut self) {
        let is_left_out = |process: &ProcessState| process.id.is_some_and(|id| self.left_out.contains(&id));
        let cannot_form =
            self.plan.keep_going && !self.failures.is_empty() && self.processes.iter().all(|each| !each.has_joined);
        if cannot_form || self.members().all(|(_, member)| is_left_out(member)) {
            let orders =
                self.members().map(|(number, member)| Effect::Send(member.host, ToAgent::KillIfStopped(number)));
            self.effects.extend(orders.collect::<Vec<_>>());
        }
    }

    pub fn signal(&mut self, number: i32) {
        if self.stage == JobStage::Connecting {
            if !HARMLESS.contains(&number) {
                self.outcome = Some(Ok(JobOutcome { code: 128 + number as u8, is_interrupted: number == SIGINT }));
                self.enter(JobStage::Overdue, CONFIRM_TIME);
            }
            return;
        }
        if number == SIGINT && self.stop.is_some() {
            return self.escalate("a second interrupt");
        }
        self.relayed.insert(number);
        self.order_all(&ToAgent::Signal(number));
        if STOPS.contains(&number) && self.stop.is_none() {
            self.stop = Some(number);
            self.begin_grace();
        }
    }

    fn begin_grace(&mut self) {
        // A stopped rank could not act on the signal.
        self.order_all(&ToAgent::Signal(SIGCONT));
        if self.stage <= JobStage::Stopping {
            self.enter(JobStage::Stopping, self.plan.grace);
        } else {
            self.effects.push(Effect::Wake(CONFIRM_TIME));
        }
    }

    pub fn wake(&mut self) {
        let is_waiting_for_ranks = self.finishing != Some(false);
        // Only output is left. Unless the user asked to stop, the launcher waits for its reader however long it takes.
        if !is_waiting_for_ranks && self.stop.is_none() {
            return;
        }
        match self.stage {
            JobStage::Failing => {
                self.order_all(&ToAgent::Signal(SIGTERM));
                self.begin_grace();
            }
            _ => {
                let grace = humantime::format_duration(self.plan.grace);
                self.escalate(&format!("the grace period of {grace} (--grace)"));
            }
        }
    }

    fn escalate(&mut self, cause: &str) {
        match self.stage {
            JobStage::Killed => {
                for host in self.active().collect::<Vec<_>>() {
                    self.lose(host, "the ranks' end or their last output is overdue");
                }
                self.enter(JobStage::Overdue, CONFIRM_TIME);
            }
            JobStage::Overdue | JobStage::Abandoned => self.stage = JobStage::Abandoned,
            _ => {
                let names: Vec<_> = self.running().map(|(process, _)| self.who(process)).collect();
                let whom = match names.len() {
                    0 => (self.finishing == Some(true) && self.outcome.is_none()).then(|| "the ranks' children".into()),
                    1..=4 => Some(names.join(", ")),
                    count => Some(format!("{count} ranks")),
                };
                if let Some(whom) = whom {
                    self.say(format!("killing {whom} after {cause}"));
                }
                self.kill();
            }
        }
    }

    pub(super) fn kill(&mut self) {
        self.order_all(&ToAgent::Signal(SIGKILL));
        self.enter(JobStage::Killed, CONFIRM_TIME);
    }
}
