//! A thread that waits for a call drives the worker itself, so that no other thread has to be woken.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::{PassKind, Worker};
use crate::spinning::{Spin, Spinner};
use crate::turns::Turn;

/// The longest that a task drives on an app's thread, however much there is to do.
const LONGEST_TURN: Duration = Duration::from_millis(1);
/// A call can end without a frame arriving, so it is checked at least once in this many passes.
const PASSES_PER_QUESTION: usize = 16;

thread_local! {
    static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
    /// The worker's progress count when this thread last gave up driving before its call had ended.
    static GAVE_UP_AT: Cell<u64> = const { Cell::new(u64::MAX) };
    /// This thread has driven since it last sent something that it does not wait for.
    static HAS_DRIVEN: Cell<bool> = const { Cell::new(false) };
    /// A frame that this thread read has woken an actor.
    static HAS_WOKEN_ACTOR: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as having no other tasks while `run` runs, so that its waits may spin for longer.
#[inline]
pub fn while_blocking<R>(run: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_BLOCKING.set(self.0);
        }
    }
    let _restore = Restore(IS_BLOCKING.replace(true));
    run()
}

/// One call's wait. Its future polls this before it polls for its result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
// A whole word, so that moving a future does not copy padding in parts, which stalls.
#[repr(usize)]
pub enum Wait {
    #[default]
    Fresh,
    /// The call has had its chance to yield to the runtime.
    Yielded,
    /// The call has driven the worker, and now waits to be woken.
    Spent,
}

impl Wait {
    /// Drives the worker until the call `has_ended`, or for as long as this thread can spare. It returns `Pending` only
    /// to yield to other tasks, and `Ready` does not mean that the call has ended.
    #[inline(always)]
    pub fn poll(
        &mut self,
        worker: &Worker,
        context: &mut Context<'_>,
        mut has_ended: impl FnMut() -> bool,
    ) -> Poll<()> {
        if has_ended() {
            worker.flush();
        } else if worker.is_rank_thread() {
            worker.look_ahead();
        } else if *self != Self::Spent && worker.polls {
            if *self == Self::Fresh {
                *self = Self::Yielded;
                ready!(worker.turn_due(false).poll(context));
            }
            *self = Self::Spent;
            worker.drive_until(&mut has_ended);
        }
        Poll::Ready(())
    }

    /// Lets the runtime's other tasks go first, so that their frames leave in one write with this call's.
    pub fn give_way(&mut self, worker: &Worker, context: &mut Context<'_>) -> Poll<()> {
        if worker.is_rank_thread() || IS_BLOCKING.get() {
            return Poll::Ready(());
        }
        *self = Self::Yielded;
        Turn::Runtime.poll(context)
    }
}

impl Worker {
    #[inline(never)]
    fn drive_until(&self, has_ended: &mut dyn FnMut() -> bool) {
        let mut seen = self.progress.load(Relaxed);
        // A task that joins many calls would otherwise spin for each of them.
        if GAVE_UP_AT.get() == seen && !IS_BLOCKING.get() {
            return self.signal.hand_back();
        }
        self.note_other_driver();
        HAS_WOKEN_ACTOR.set(false);
        let spinner = if IS_BLOCKING.get() { Spinner::Thread } else { Spinner::Task };
        let (mut spin, mut began, mut held) = (Spin::new(spinner, self.is_crowded), None, None);
        let kind = if self.spins_cheaply() { PassKind::Spinning } else { PassKind::Plain };
        for passes in 1.. {
            if held.is_none() {
                held = self.attend();
            }
            let has_worked = held.as_mut().is_some_and(|state| self.pass(state, kind));
            let (progress, is_time) = (self.progress.load(Relaxed), passes % PASSES_PER_QUESTION == 0);
            if (std::mem::replace(&mut seen, progress) != progress || is_time) && has_ended() {
                return;
            }
            if held.is_none() {
                // The thread that holds the worker may be waiting for this CPU.
                std::thread::yield_now();
            } else if has_worked || is_time || kind == PassKind::Plain {
                held = None;
            }
            if !has_worked && !spin.again() {
                break;
            } else if has_worked {
                // The woken actor's thread needs this CPU. It will drive the worker from here on.
                if !self.has_spare_cpu && HAS_WOKEN_ACTOR.get() {
                    break;
                }
                spin.restart();
                if spinner == Spinner::Task && began.get_or_insert_with(Instant::now).elapsed() > LONGEST_TURN {
                    break;
                }
            }
        }
        drop(held);
        GAVE_UP_AT.set(seen);
        self.signal.hand_back();
    }

    /// Call it after putting a message in an idle actor's mailbox.
    #[inline]
    pub fn woke_actor() {
        HAS_WOKEN_ACTOR.set(true);
    }

    /// Records that a thread other than the rank's is driving, so that the rank's poller stops competing with it.
    #[inline]
    pub(super) fn note_other_driver(&self) {
        HAS_DRIVEN.set(true);
        if !self.has_other_driver.load(Relaxed) {
            self.has_other_driver.store(true, Relaxed);
        }
    }

    /// Whom a task should yield to if its calls keep completing at once. `is_long` says that the rank's other tasks
    /// have not run for a long time.
    #[inline]
    pub fn turn_due(&self, is_long: bool) -> Turn {
        if self.polls && !IS_BLOCKING.get() && Turn::is_overdue() {
            Turn::Runtime
        } else if is_long && (self.is_rank_thread() || !self.polls) {
            Turn::Tasks
        } else {
            Turn::Nobody
        }
    }

    /// Whether `flush` has anything to do.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.signal.handover.has_work() && self.polls
    }

    /// Sends the frames that are queued for the lanes' tasks. A call that ends without waiting must do this, since a
    /// peer may be waiting for them while this thread computes.
    #[inline]
    pub fn flush(&self) {
        #[inline(never)]
        fn flush(worker: &Worker) {
            if let Some(mut state) = worker.attend() {
                worker.run_tasks(&mut state);
                worker.resume_deferred();
            }
        }
        if self.has_unsent() {
            flush(self);
        }
    }

    /// Call it after a send that waits for no answer. More may follow at once, so the rank's poller or the helper
    /// writes them in batches. The first send after a wait is written at once.
    #[inline]
    pub fn leave_sending(&self) {
        if self.signal.handover.has_work() && !self.is_rank_thread() {
            if HAS_DRIVEN.take() { self.flush() } else { self.signal.hand_back() }
        }
    }
}
