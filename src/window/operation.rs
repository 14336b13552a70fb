//! An operation that has been issued.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use conga_actors::window::{Part, Ticket};
use futures::future::FutureExt;

use crate::{Error, Result};

/// An operation on a window, which began when it was called. Await it for its result, which comes once it has been
/// applied at its target; or [`issue`](Self::issue) many and flush.
///
/// # Cancel safety
/// Dropping it does not take the operation back. The window's next flush, or else shutdown, reports a failure.
#[must_use = "await it, or await its `issue()` and flush later"]
pub struct Operation<R>(State<R>);

enum State<R> {
    Done(R),
    Failed(Box<Failure>),
    Waiting(Box<Waiting<R>>),
    Taken,
}

struct Failure {
    error: Error,
    /// Where the error is recorded for the next flush, if the operation is dropped.
    part: Arc<Part>,
}

struct Waiting<R> {
    /// They are awaited from the last. A put and its notice have one each.
    tickets: Vec<Ticket>,
    value: R,
    view: View<R>,
}

/// Gives the bytes of a result that the fetched data is copied to.
pub(super) type View<R> = fn(&mut R) -> &mut [u8];

impl<R> Operation<R> {
    #[inline]
    pub(super) fn done(value: R) -> Self {
        Self(State::Done(value))
    }

    #[inline]
    pub(super) fn new(part: &Arc<Part>, started: Result<(Option<Ticket>, R)>, view: View<R>) -> Self {
        Self(match started {
            Ok((None, value)) => State::Done(value),
            Ok((Some(ticket), value)) => State::Waiting(Box::new(Waiting { tickets: vec![ticket], value, view })),
            Err(error) => State::Failed(Box::new(Failure { error, part: part.clone() })),
        })
    }

    /// Leaves its outcome to the next flush. This waits only while 2 MiB are queued for its target, and fails if the
    /// operation was refused at once.
    ///
    /// # Cancel safety
    /// As for the operation itself.
    #[inline(always)]
    pub fn issue(mut self) -> impl Future<Output = Result<()>> + Send + use<R> {
        let state = std::mem::replace(&mut self.0, State::Taken);
        std::mem::forget(self);
        let mut rest = match state {
            State::Done(_) | State::Taken => None,
            State::Failed(failed) => Some(Operation(State::Failed(failed)).boxed()),
            State::Waiting(mut waiting) => waiting.tickets.pop().map(|ticket| ticket.release().boxed()),
        };
        poll_fn(move |context| rest.as_mut().map_or(Poll::Ready(Ok(())), |rest| rest.poll_unpin(context)))
    }
}

impl Operation<()> {
    /// Follows it with another, unless it has failed.
    pub(super) fn then(mut self, part: &Arc<Part>, next: impl FnOnce(Option<&Ticket>) -> Result<Ticket>) -> Self {
        let first = match &self.0 {
            State::Failed(_) => return self,
            State::Waiting(waiting) => waiting.tickets.first(),
            _ => None,
        };
        let mut both = Self::new(part, next(first).map(|ticket| (Some(ticket), ())), |()| &mut []);
        if let (State::Waiting(first), State::Waiting(second)) = (&mut self.0, &mut both.0) {
            second.tickets.append(&mut first.tickets);
        }
        both
    }
}

impl<R: Unpin> Operation<R> {
    /// Blocks the thread until the result is there. Any thread may, even the rank's own.
    pub fn wait(self) -> Result<R> {
        futures::executor::block_on(self)
    }
}

impl<R: Unpin> Future for Operation<R> {
    type Output = Result<R>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        while let State::Waiting(waiting) = &mut self.0
            && let Waiting { tickets, value, view } = &mut **waiting
            && let Some(ticket) = tickets.last_mut()
        {
            let fetched = ready!(Pin::new(ticket).poll(context))?;
            if fetched.len() != view(value).len() {
                return Poll::Ready(Err(Error::malformed("a window's target fetched the wrong length")));
            }
            view(value).copy_from_slice(&fetched);
            tickets.pop();
        }
        Poll::Ready(match std::mem::replace(&mut self.0, State::Taken) {
            State::Done(value) => Ok(value),
            State::Waiting(waiting) => Ok(waiting.value),
            State::Failed(failed) => Err(failed.error),
            State::Taken => panic!("an operation was polled after its result"),
        })
    }
}

impl<R> Drop for Operation<R> {
    #[inline]
    fn drop(&mut self) {
        if let State::Failed(failed) = &self.0 {
            failed.part.record_loss(failed.error.clone());
        }
    }
}

impl<R> fmt::Debug for Operation<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
