//! The coarse clock, and timerfds.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[inline]
pub fn coarse_clock() -> i64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec << 30 | now.tv_nsec
}

/// tokio's own timers round up to milliseconds.
pub struct Timer(AsyncFd<OwnedFd>);

impl Timer {
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        // SAFETY: it owns the descriptor.
        Ok(Self(unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?))
    }

    /// It may end early if the last sleep was cancelled.
    pub async fn sleep(&self, time: Duration) {
        let it_value = Timespec { tv_sec: time.as_secs() as i64, tv_nsec: time.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once).expect("it is a timer, and the time is valid");
        if let Ok(mut ready) = self.0.readable().await {
            ready.clear_ready();
        }
    }
}
