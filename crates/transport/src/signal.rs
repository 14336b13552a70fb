//! How a sender gets the attention of whoever drives the worker.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};

use conga_shm::Handover;
use tokio::sync::Notify;

/// Changes the [`Handover`], and wakes the helper thread when that requires it. It is also the waker of the worker's
/// tasks.
#[derive(Default)]
pub(crate) struct Signal {
    pub handover: Handover,
    pub helper: Notify,
}

impl Signal {
    #[inline]
    pub fn attend(&self) {
        if self.handover.attend() {
            self.helper.notify_one();
        }
    }

    pub fn hand_back(&self) {
        if self.handover.hand_back() {
            self.helper.notify_one();
        }
    }

    pub fn post(&self) {
        if self.handover.post() {
            self.helper.notify_one();
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.post();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.post();
    }
}

thread_local! {
    /// Whether this thread's poller should keep polling. On a thread with no poller, it stays set.
    static IS_POLL_REQUESTED: Cell<bool> = const { Cell::new(true) };
    static SLEEPING_POLLER: Cell<Option<Waker>> = const { Cell::new(None) };
}

/// If this is a rank's thread, makes it poll for a while, which finds an answer sooner than a wake-up does.
#[inline]
pub(crate) fn request_polling() {
    if !IS_POLL_REQUESTED.replace(true)
        && let Ok(Some(poller)) = SLEEPING_POLLER.try_with(Cell::take)
    {
        poller.wake();
    }
}

/// Returns and clears the request. If there was none, the next one wakes `sleeper`.
#[inline]
pub(crate) fn take_poll_request(sleeper: Option<&Waker>) -> bool {
    let is_requested = IS_POLL_REQUESTED.replace(false);
    if !is_requested && sleeper.is_some() {
        SLEEPING_POLLER.set(sleeper.cloned());
    }
    is_requested
}
