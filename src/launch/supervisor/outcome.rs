//! The job's exit code, and the rank that is named for it.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::SIGINT;

use super::{ProcessState, Supervisor};
use crate::Result;

/// ssh's exit code when it loses its connection.
const HOST_LOST: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobOutcome {
    pub code: u8,
    /// Ctrl-C ended the job, and nothing handled it.
    pub is_interrupted: bool,
}

#[derive(Clone, Copy)]
pub(super) enum ProcessExit {
    Status(ExitStatus),
    HostLost,
}

impl Supervisor {
    /// The first rank that a failing rank named as the cause. Ranks that were replaced or left out are not believed.
    fn culprit(&self) -> Option<u32> {
        let holds = |&(accuser, accused): &(u32, u32)| {
            let Some(accuser) = self.id(accuser) else { return false };
            // A rank that the others went on without sees them as silent, and so blames a healthy one.
            let went_on = |each: &ProcessState| each.has_succeeded && each.left_out.contains(&accuser);
            let is_replaced = self.replaced.contains(&accuser) || self.replaced.contains(&accused);
            !is_replaced && !self.processes.iter().any(went_on)
        };
        self.blamed.iter().copied().find(holds).map(|(_, accused)| accused)
    }

    pub(super) fn conclude(&mut self) -> Result<JobOutcome> {
        let (blamed, succeeded) = (self.culprit(), self.processes.iter().filter(|each| each.has_succeeded).count());
        let first = self.failures.iter().find(|(process, _)| self.id(*process) == blamed).or(self.failures.first());
        let Some(&(process, ending)) = first else {
            let code = self.unstarted.unwrap_or(0);
            return self.error.take().map_or(Ok(JobOutcome { code, is_interrupted: false }), Err);
        };
        if let Some(error) = self.error.take() {
            self.say(error.to_string());
        }
        let is_other =
            |lost: &u32| Some(*lost) != self.id(process) && self.plan.expected_to_die != Some(*lost as usize);
        let what = match blamed.filter(is_other) {
            // It fell silent, or exited with 0 in the middle of the job.
            Some(lost) => format!("rank {lost} was lost first, and then {} failed", self.who(process)),
            None => format!("{} failed first", self.who(process)),
        };
        // A job that the user's own signal ended needs no comment.
        let is_as_asked = self.stop.is_some() && ending.signal() == self.stop && succeeded == 0;
        if !is_as_asked {
            self.say(format!("{what}, with {ending}; {succeeded} of {} ranks exited with 0", self.size()));
        }
        let is_interrupted = self.stop == Some(SIGINT) && ending.signal() == self.stop;
        Ok(JobOutcome { code: ending.code(), is_interrupted })
    }
}

impl ProcessExit {
    pub(super) fn signal(self) -> Option<i32> {
        match self {
            Self::Status(status) => status.signal(),
            Self::HostLost => None,
        }
    }

    fn code(self) -> u8 {
        match self {
            Self::Status(status) => status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8,
            Self::HostLost => HOST_LOST,
        }
    }
}

impl fmt::Display for ProcessExit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => status.fmt(f),
            Self::HostLost => f.write_str("the loss of its host"),
        }
    }
}
