//! Yielding. A task whose calls never have to wait must still let its thread's other tasks run, and let its runtime
//! check timers and sockets.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};

use conga_sys::time::coarse_clock;

thread_local! {
    /// When this thread's runtime was last given a turn.
    static YIELDED: Cell<i64> = const { Cell::new(0) };
}

/// Whom a task yields to before it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Turn {
    Nobody,
    Tasks,
    Runtime,
}

impl Turn {
    /// Whether the runtime has had no turn in this step of the coarse clock. By itself, tokio checks timers and sockets
    /// only once in 61 polls of tasks that wake themselves, however long each poll takes.
    #[inline]
    pub(crate) fn is_overdue() -> bool {
        YIELDED.get() != coarse_clock()
    }

    /// Records that the runtime has had a turn, as it has if the task has slept.
    pub(crate) fn was_given() {
        YIELDED.set(coarse_clock());
    }

    #[inline]
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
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
