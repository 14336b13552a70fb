//! The poller is a task on the rank's own thread. It drives the worker while that thread's other tasks are busy, and
//! briefly afterwards.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use super::{PassKind, Worker};
use crate::signal::{request_polling, take_poll_request};
use crate::spinning::{Spin, Spinner};
use crate::turns::Turn;

/// The most passes between two turns of the other tasks.
const LOOKS: usize = 32;
/// How many times waiting futures may drive the worker themselves before other tasks get a turn.
const SHORTCUTS: u8 = 16;

thread_local! {
    /// The worker of this thread's rank.
    static RANK_WORKER: Cell<*const Worker> = const { Cell::new(std::ptr::null()) };
    static SHORTCUTS_LEFT: Cell<u8> = const { Cell::new(0) };
    /// A replay has read the rings itself since the poller's last turn, and will soon again.
    pub(super) static HAS_REPLAYED: Cell<bool> = const { Cell::new(false) };
}

impl Worker {
    /// Run it on the rank's thread.
    pub async fn poll(self: Arc<Self>) {
        if !self.polls {
            return;
        }
        /// Clears `RANK_WORKER`, since the thread may outlive its rank and another worker may get this one's address.
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                RANK_WORKER.set(std::ptr::null());
            }
        }
        let _leave = Leave;
        RANK_WORKER.set(Arc::as_ptr(&self));
        loop {
            self.poll_while_busy().await;
            poll_fn(|context| if take_poll_request(Some(context.waker())) { Poll::Ready(()) } else { Poll::Pending })
                .await;
            Turn::was_given();
        }
    }

    async fn poll_while_busy(&self) {
        let mut spin = Spin::new(Spinner::Thread, self.is_crowded);
        request_polling();
        loop {
            let (is_cheap, has_replayed) = (self.spins_cheaply(), HAS_REPLAYED.take());
            SHORTCUTS_LEFT.set(if self.is_crowded { 0 } else { SHORTCUTS });
            let (is_overdue, is_requested) = (Turn::is_overdue(), take_poll_request(None));
            let has_worked = match has_replayed {
                true => self.look(1, if is_overdue { PassKind::Plain } else { PassKind::BetweenReplays }),
                false if is_cheap => self.look(LOOKS, PassKind::Spinning),
                false => self.look(1, PassKind::Plain),
            };
            // Frames that the pass itself sent are no reason to keep polling, which would compete with a waiting
            // thread.
            take_poll_request(None);
            let has_other_driver = self.has_other_driver.load(Relaxed) && self.has_other_driver.swap(false, Relaxed);
            if is_requested || (has_worked && !has_other_driver) {
                spin.restart();
            } else if has_other_driver {
                return;
            } else if !spin.again() {
                return self.signal.hand_back();
            }
            if is_overdue { Turn::Runtime } else { Turn::Tasks }.give().await;
        }
    }

    /// Makes up to `passes` passes, and stops at the first that does any work.
    #[inline]
    fn look(&self, passes: usize, kind: PassKind) -> bool {
        let Some(mut state) = self.attend() else { return false };
        (0..passes).any(|_| {
            let has_worked = self.pass(&mut state, kind);
            if !has_worked {
                std::hint::spin_loop();
            }
            has_worked
        })
    }

    /// Whether this is the rank's own thread.
    #[inline]
    pub(super) fn is_rank_thread(&self) -> bool {
        std::ptr::eq(RANK_WORKER.get(), self)
    }

    /// Drives the worker briefly for a task that is about to wait, since leaving that to the poller costs a wake-up and
    /// two task switches. It does nothing unless this is the rank's thread.
    #[inline]
    pub fn look_ahead(&self) {
        if !self.is_rank_thread() {
            return;
        }
        request_polling();
        if let Some(left) = SHORTCUTS_LEFT.take().checked_sub(1)
            && !Turn::is_overdue()
            && if self.spins_cheaply() {
                self.look(2 * LOOKS, PassKind::Spinning)
            } else {
                self.look(2, PassKind::Plain)
            }
        {
            SHORTCUTS_LEFT.set(left);
        }
    }

    /// If this is a rank's thread, keeps its poller running for a while.
    #[inline]
    pub fn expect_more() {
        request_polling();
    }
}
