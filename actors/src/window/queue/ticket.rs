//! The wait for one operation on a queue.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use conga_core::wire::window::Verb;
use conga_core::{Error, Result};
use conga_transport::Wait;
use conga_transport::waits::Timer;

use super::OperationQueue;
use crate::window::Part;

/// Resolves to what an operation fetched. If it is dropped earlier, the operation goes on, and its window's next
/// flush reports a failure.
pub struct Ticket {
    queue: Arc<OperationQueue>,
    part: Arc<Part>,
    pub(crate) number: u64,
    verb: Verb,
    wait: Wait,
    timer: Timer,
    ended: bool,
}

impl Ticket {
    #[inline]
    pub(super) fn new(queue: Arc<OperationQueue>, part: Arc<Part>, number: u64, verb: Verb) -> Self {
        let timer = if is_users(verb) { part.timer() } else { Timer::default() };
        Self { queue, part, number, verb, wait: Wait::Fresh, timer, ended: false }
    }

    /// Lets the operation go on alone, and waits only while too much is queued.
    pub fn release(mut self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (queue, part, mut timer) = (self.queue.clone(), self.part.clone(), std::mem::take(&mut self.timer));
        let mut wait = Wait::Fresh;
        poll_fn(move |context| {
            let has_room = || queue.state.lock().operations.has_room();
            if has_room() {
                queue.worker.leave_sending();
                return Poll::Ready(Ok(()));
            }
            ready!(wait.poll(&queue.worker, context, has_room));
            if queue.state.lock().operations.poll_room(context.waker()).is_ready() {
                return Poll::Ready(Ok(()));
            }
            let describe = || format!("issuing an operation on window {:?} of rank {}", part.name, queue.to.0);
            timer.poll(&part.waits, context.waker(), describe).map(Err)
        })
    }

    fn poll_timer(&mut self, waker: &Waker) -> Poll<Error> {
        let Self { queue, part, verb, timer, .. } = self;
        timer.poll(&part.waits, waker, || {
            let what = match verb {
                Verb::Put | Verb::Notify => "a put to",
                Verb::Get => "a get from",
                Verb::Lock => "taking the lock of",
                Verb::Fence => "a fence with",
                _ => "an atomic operation on",
            };
            format!("{what} window {:?} of rank {}", part.name, queue.to.0)
        })
    }
}

/// Whether a user's call waits for this verb. Tasks of the worker wait for the others, so those have no deadline and
/// must not drive the worker.
fn is_users(verb: Verb) -> bool {
    !matches!(verb, Verb::Feed | Verb::Describe | Verb::Expose)
}

impl Future for Ticket {
    type Output = Result<Vec<u8>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { queue, number, verb, wait, ended, .. } = &mut *self;
        queue.state.lock().operations.hurry();
        if is_users(*verb) {
            ready!(wait.poll(&queue.worker, context, || queue.state.lock().operations.has_ended(*number)));
        }
        let mut state = queue.state.lock();
        let polled = state.operations.poll(*number, context.waker());
        *ended = polled.is_ready();
        if *ended && state.halt.as_ref().is_some_and(|(halted, _)| halted == number) {
            queue.resume(&mut state);
        }
        drop(state);
        if *ended || !is_users(*verb) {
            return polled;
        }
        self.poll_timer(context.waker()).map(Err)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.ended {
            return;
        }
        let mut state = self.queue.state.lock();
        if let Some(failure) = state.operations.abandon(self.number, self.verb) {
            self.part.record_loss(failure);
        }
        self.queue.note_loss(&state);
    }
}
