//! Decides when a rank's helper thread drives its worker, so that work is never left with nobody to see it.
//!
//! A thread that waits for a call *attends* to the worker, which means that it drives it. It may stop at any time
//! without saying so. So the helper is in one of four states:
//!
//! - *Attended* and *watching*: it sleeps for a tick at a time. A tick turns the first into the second, and the second
//!   into driving. Whoever attends turns any state into the first.
//! - *Driving*: it looks for work itself.
//! - *Asleep*: it sleeps with no time limit, with its doorbells armed. Whoever ends this state wakes it.

use crate::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicBool, AtomicU8, fence};

const DRIVING: u8 = 0;
const ASLEEP: u8 = 1;
const WATCHING: u8 = 2;
const ATTENDED: u8 = 3;

/// Its `#[must_use]` methods return whether the caller must wake the helper.
#[derive(Debug, Default)]
pub struct Handover {
    state: AtomicU8,
    has_work: AtomicBool,
}

impl Handover {
    /// A thread that disarms the doorbells must call this while it still holds the worker.
    #[inline]
    #[must_use]
    pub fn attend(&self) -> bool {
        self.state.load(Relaxed) != ATTENDED && self.state.swap(ATTENDED, AcqRel) == ASLEEP
    }

    /// Makes the helper drive at once. A waiter calls it before it sleeps, or nobody would drive for up to two ticks.
    #[must_use]
    pub fn hand_back(&self) -> bool {
        self.state.fetch_update(AcqRel, Relaxed, |state| (state >= WATCHING).then_some(DRIVING)).is_ok()
    }

    /// Announces work that no doorbell or socket will.
    #[must_use]
    pub fn post(&self) -> bool {
        self.has_work.store(true, Release);
        fence(SeqCst);
        self.state.load(Relaxed) == ASLEEP && self.change(ASLEEP, DRIVING)
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work.load(Relaxed)
    }

    /// Returns and clears what `post` has set. The caller holds the worker, and then does that work.
    #[inline]
    pub fn take_work(&self) -> bool {
        self.has_work() && self.has_work.swap(false, AcqRel)
    }

    #[inline]
    pub fn is_attended(&self) -> bool {
        self.state.load(Relaxed) >= WATCHING
    }

    pub fn tick(&self) {
        if !self.change(ATTENDED, WATCHING) {
            self.change(WATCHING, DRIVING);
        }
    }

    /// For the helper, which holds the worker and has armed the doorbells and looked once more. Returns whether it may
    /// sleep. Either way it then calls `wake_up`.
    pub fn fall_asleep(&self) -> bool {
        let is_asleep = self.change(DRIVING, ASLEEP);
        fence(SeqCst);
        is_asleep && !self.has_work()
    }

    pub fn wake_up(&self) {
        self.change(ASLEEP, DRIVING);
    }

    fn change(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, AcqRel, Relaxed).is_ok()
    }
}
