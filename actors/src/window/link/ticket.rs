//! The wait for one operation on a link.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::task::{Context, Poll};
use std::time::Instant;

use conga_core::Result;
use conga_core::limits::WINDOW_BACKLOG;
use conga_core::wire::window::Verb;

use super::Link;
use crate::window::Part;

/// Resolves to what an operation fetched. If it is dropped earlier, the operation goes on, and its window's next
/// flush reports a failure.
pub struct Ticket {
    link: Arc<Link>,
    part: Arc<Part>,
    pub(crate) number: u64,
    verb: Verb,
    since: Option<Instant>,
    ended: bool,
}

impl Ticket {
    #[inline]
    pub(super) fn new(link: Arc<Link>, part: Arc<Part>, number: u64, verb: Verb) -> Self {
        Self { link, part, number, verb, since: None, ended: false }
    }

    /// Lets the operation go on alone, and waits only while too much is queued.
    pub fn release(self) -> impl Future<Output = ()> + Send + use<> {
        let link = self.link.clone();
        poll_fn(move |context| {
            let mut queue = link.queue.lock();
            if queue.backlog < WINDOW_BACKLOG.0 {
                return Poll::Ready(());
            }
            link.hand_back();
            queue.watch(context.waker())
        })
    }
}

impl Future for Ticket {
    type Output = Result<Vec<u8>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { link, number, verb, since, ended, .. } = &mut *self;
        let mut guard = link.queue.lock();
        let queue = &mut *guard;
        let wait = queue.waits.get_mut(number).expect("a ticket is not polled after its result");
        let waits = matches!(verb, Verb::Describe | Verb::Lock | Verb::Fence);
        let done = if waits { wait.answered } else { link.applied.load(Acquire) >= *number };
        // An operation that failed may have further requests on their way.
        let failure = wait.failure.take_if(|_| waits || done).or_else(|| queue.cut.clone().filter(|_| !done));
        if done || failure.is_some() {
            *ended = true;
            let data = queue.waits.remove(number).map(|wait| wait.data).unwrap_or_default();
            return Poll::Ready(failure.map_or(Ok(data), Err));
        }
        wait.waker = Some(context.waker().clone());
        queue.hurry();
        drop(guard);
        // The actor's own tasks wait for these.
        if !matches!(verb, Verb::Feed | Verb::Describe) {
            link.attend(since, context.waker());
        }
        Poll::Pending
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.ended {
            return;
        }
        let mut queue = self.link.queue.lock();
        let failure = queue.waits.remove(&self.number).and_then(|wait| wait.failure);
        if self.verb.is_flushed() {
            queue.unattended = queue.unattended.max(self.number);
            failure.into_iter().for_each(|error| self.part.record_loss(error));
        }
    }
}
