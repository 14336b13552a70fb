//! How a task lets the thread's others run, and tokio look at its timers and sockets.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll};

use rustix::time::{ClockId, clock_gettime};

thread_local! {
    /// When tokio last looked, if this thread has a poller.
    static LOOKED: Cell<Option<i64>> = const { Cell::new(None) };
}

/// It moves every few milliseconds, and costs a few nanoseconds to read.
#[inline]
fn coarse_clock() -> i64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec << 30 | now.tv_nsec
}

pub(super) fn tokio_has_looked() {
    LOOKED.set(Some(coarse_clock()));
}

/// Tasks that wake themselves keep tokio away for 61 turns, however long they compute in each.
#[inline]
pub(super) fn tokio_is_overdue() -> bool {
    LOOKED.get().is_some_and(|looked| looked != coarse_clock())
}

/// Goes on only after tokio has looked.
pub(super) async fn yield_to_tokio() {
    tokio::task::yield_now().await;
    LOOKED.set(LOOKED.get().map(|_| coarse_clock()));
}

/// Gives out a result once the thread's other tasks have had as many turns as come with it.
#[inline]
pub(crate) fn after_turns<T>(result: &mut Option<(T, u8)>, context: &Context<'_>) -> Poll<T> {
    match result.take().expect("a future is not polled after its result") {
        (value, 0) => Poll::Ready(value),
        (value, turns) => {
            *result = Some((value, turns - 1));
            context.waker().wake_by_ref();
            Poll::Pending
        }
    }
}

/// For a call that did not wait: goes to the back of the run queue so many times, or more if that is overdue.
#[inline]
pub async fn give_turns(turns: u8) {
    for _ in 0..turns {
        take_turns().await;
    }
    if tokio_is_overdue() {
        yield_to_tokio().await;
    }
}

/// Goes to the back of the run queue.
pub(crate) async fn take_turns() {
    let mut waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
