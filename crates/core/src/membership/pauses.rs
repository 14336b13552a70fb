//! Notices that this process was stopped for so long that others may have given up on it.

use std::time::{Duration, Instant};

#[derive(Default)]
pub(super) struct Pauses {
    awake: Option<Instant>,
    resumed: Option<Instant>,
}

impl Pauses {
    /// Must be called several times in each `silence`.
    pub fn just_resumed(&mut self, now: Instant, silence: Duration) -> bool {
        if self.awake.replace(now).is_some_and(|before| now - before > silence / 2) {
            self.resumed = Some(now);
        }
        self.resumed.is_some_and(|resumed| now - resumed < silence)
    }
}
