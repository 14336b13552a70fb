//! How a task whose calls never wait lets its thread's other tasks run, and its runtime look at timers and sockets.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};

use conga_sys::time::coarse_clock;

thread_local! {
    /// When this thread's runtime was last given a turn.
    static YIELDED: Cell<i64> = const { Cell::new(0) };
}

/// Who runs before a task goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Nobody,
    Tasks,
    Runtime,
}

impl Turn {
    /// Tasks that wake themselves keep tokio away for 61 turns, however long they compute in each.
    #[inline]
    pub(crate) fn is_overdue() -> bool {
        YIELDED.get() != coarse_clock()
    }

    /// For a task that has slept, so that its runtime has had a turn.
    pub(crate) fn was_given() {
        YIELDED.set(coarse_clock());
    }

    #[inline]
    pub(crate) fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        match std::mem::replace(self, Self::Nobody) {
            Self::Nobody => return Poll::Ready(()),
            Self::Tasks => context.waker().wake_by_ref(),
            Self::Runtime => {
                Self::was_given();
                return pin!(tokio::task::yield_now()).poll(context);
            }
        }
        Poll::Pending
    }

    #[inline]
    pub fn give(mut self) -> impl Future<Output = ()> {
        poll_fn(move |context| self.poll(context))
    }
}
