//! The wait for one operation on a link.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use conga_core::limits::WINDOW_BACKLOG;
use conga_core::pending::Closed;
use conga_core::wire::window::Verb;
use conga_core::{Error, Result};

use super::Link;
use crate::waits::Timer;
use crate::window::Part;

/// Resolves to what an operation fetched. If it is dropped earlier, the operation goes on, and its window's next
/// flush reports a failure.
pub struct Ticket {
    link: Arc<Link>,
    part: Arc<Part>,
    pub(crate) number: u64,
    verb: Verb,
    since: Option<Instant>,
    timer: Timer,
    ended: bool,
}

impl Ticket {
    #[inline]
    pub(super) fn new(link: Arc<Link>, part: Arc<Part>, number: u64, verb: Verb) -> Self {
        let timer = if is_users(verb) { part.timer() } else { Timer::default() };
        Self { link, part, number, verb, since: None, timer, ended: false }
    }

    /// Lets the operation go on alone, and waits only while too much is queued.
    pub fn release(mut self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (link, part, mut timer) = (self.link.clone(), self.part.clone(), std::mem::take(&mut self.timer));
        poll_fn(move |context| {
            let mut queue = link.queue.lock();
            if queue.backlog < WINDOW_BACKLOG.0 {
                return Poll::Ready(Ok(()));
            }
            link.hand_back();
            queue.watch(context.waker());
            drop(queue);
            let describe = || format!("issuing an operation on window {:?} of rank {}", part.name, link.to.0);
            timer.poll(&part.waits, context.waker(), describe).map(Err)
        })
    }

    fn poll_timer(&mut self, waker: &Waker) -> Poll<Error> {
        let Self { link, part, verb, timer, .. } = self;
        timer.poll(&part.waits, waker, || {
            let what = match verb {
                Verb::Put | Verb::Notify => "a put to",
                Verb::Get => "a get from",
                Verb::Lock => "taking the lock of",
                Verb::Fence => "a fence with",
                _ => "an atomic operation on",
            };
            format!("{what} window {:?} of rank {}", part.name, link.to.0)
        })
    }
}

/// The actor's own tasks wait for the others.
fn is_users(verb: Verb) -> bool {
    !matches!(verb, Verb::Feed | Verb::Describe)
}

impl Future for Ticket {
    type Output = Result<Vec<u8>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { link, number, verb, since, ended, .. } = &mut *self;
        let mut queue = link.queue.lock();
        if let Poll::Ready(outcome) = queue.calls.poll(*number, context.waker()) {
            *ended = true;
            return Poll::Ready(outcome);
        }
        queue.hurry();
        drop(queue);
        if !is_users(*verb) || link.attend(since, context.waker()) {
            return Poll::Pending;
        }
        self.poll_timer(context.waker()).map(Err)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.ended {
            return;
        }
        let mut queue = self.link.queue.lock();
        let failure = match queue.calls.close(self.number) {
            Some(Closed::Waiting(progress)) => progress.failure,
            // The link reports its own end, once for all windows.
            Some(Closed::Resolved(Err(error))) if queue.cut.as_ref() != Some(&error) => Some(error),
            _ => None,
        };
        if self.verb.is_flushed() {
            queue.unattended = queue.unattended.max(self.number);
            self.link.note_loss(&queue);
            failure.into_iter().for_each(|error| self.part.record_loss(error));
        }
    }
}
