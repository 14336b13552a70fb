//! Ends a check that a bad link has stalled. It is a thread, so it works whatever the rank is stuck in.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use conga::{Error, Result};

/// For a step that moves a few megabytes.
pub const STEP_TIME: Duration = Duration::from_secs(30);

const ADVICE: &str =
    "fix: look for a firewall that drops packets in silence, or a hop with a lower MTU than the hosts'";

#[derive(Clone)]
pub struct Watchdog(Sender<(String, Duration)>);

impl Watchdog {
    /// It watches from the first step until it is dropped.
    pub fn start() -> Result<Self> {
        let (sender, steps) = channel::<(String, Duration)>();
        let watch = move || {
            let Ok((mut what, mut time)) = steps.recv() else { return };
            loop {
                (what, time) = match steps.recv_timeout(time) {
                    Ok(next) => next,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        complain!("{what} did not finish within {time:?}\n{ADVICE}");
                        std::process::exit(1);
                    }
                };
            }
        };
        std::thread::Builder::new().spawn(watch).map_err(|error| Error::system("start a thread", error))?;
        Ok(Self(sender))
    }

    /// The process exits with 1 unless the next step begins within `time`.
    pub fn step(&self, what: impl Into<String>, time: Duration) {
        let _ = self.0.send((what.into(), time));
    }
}
