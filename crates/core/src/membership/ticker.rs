//! The clock by which silence is measured. It runs slow on a host that is overloaded.
//!
//! A rank that was stopped, or that seldom gets a CPU, must not blame others for its own delays. Those show in how late
//! its timer fires. An answer takes several turns on each side, so a delay counts several times over.

use std::time::{Duration, Instant};

use super::TICKS;

/// The factor by which a delay is multiplied, and also the most that the clock slows down.
const SLOWEST: u32 = 8;
/// The `progress` that makes one tick. Every slowdown from 1 to `SLOWEST` divides it.
const WHOLE_TICK: u32 = 840;

pub struct Ticker {
    interval: Duration,
    last: Instant,
    progress: u32,
}

impl Ticker {
    /// `silence` takes [`TICKS`] ticks, on a host that keeps up.
    pub fn new(silence: Duration, now: Instant) -> Self {
        Self { interval: silence / TICKS, last: now, progress: 0 }
    }

    /// How long to sleep before each call of [`advance`](Self::advance).
    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Returns whether a tick has passed.
    pub fn advance(&mut self, now: Instant) -> bool {
        /// Timers are this coarse even on an idle host.
        const GRAIN: Duration = Duration::from_millis(4);
        let delay = (now - std::mem::replace(&mut self.last, now)).saturating_sub(self.interval + GRAIN);
        let slowdown =
            1 + (f64::from(SLOWEST) * delay.div_duration_f64(self.interval)).min(f64::from(SLOWEST - 1)) as u32;
        self.progress += WHOLE_TICK / slowdown;
        let has_passed = self.progress >= WHOLE_TICK;
        self.progress %= WHOLE_TICK;
        has_passed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_timers_slow_the_clock_but_never_stop_it() {
        for (delay, ticks) in [(0, 80), (20, 80), (110, 20), (60_000, 10)] {
            let mut now = Instant::now();
            let mut ticker = Ticker::new(Duration::from_secs(5), now);
            let advance = |_: &u32| {
                now += ticker.interval() + Duration::from_millis(delay);
                ticker.advance(now)
            };
            assert_eq!((0..80).filter(advance).count(), ticks, "{delay} ms late");
        }
    }
}
