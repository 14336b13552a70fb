//! An origin's operations on one target's windows: what is still to be sent, and who waits for what. A state machine:
//! its owner locks it, takes its [`Outgoing`] parts to the link, and tells it what the target replies.
//!
//! An operation is *queued*, then *sent*, and *applied* when the target says so. If a caller attends to it, it then
//! *ends*, unless its verb is deferred: such an operation ends with its answer, whenever that comes. The whole is *cut*
//! when the target is lost, and fails everything from then on.
//!
//! - Operations are numbered from 1, and are sent and applied in that order, whatever their priorities.
//! - Requests are held back for a fuller part only while none is urgent, nobody waits for any, and an answer is due.
//! - A failed access or notice is never dropped: its caller gets the error, or else the owner does, to report later.
//! - What must outlive the accesses so far is given back only once they are applied or the target is dead.
//!
//! Dropping what a method gives back may use the queue, so the owner unlocks it first.

mod batch;
#[cfg(test)]
mod tests;
mod unreported;

use std::collections::VecDeque;
use std::task::{Poll, Waker};

pub use batch::{Batch, FULL_BYTES, Outgoing};
pub use unreported::Unreported;

use crate::limits::{self, WINDOW_BACKLOG, WINDOW_BACKLOG_CEILING};
use crate::pending::{Closed, Pending};
use crate::wire::Priority;
use crate::wire::window::Verb;
use crate::{Error, Result};

/// Bulk requests are held back until there are this many bytes of them, or nothing else is in flight.
const BATCH_BYTES: usize = 32 << 10;

/// What has come back of an operation that has not ended.
struct PartialResult {
    data: Vec<u8>,
    /// An operation that failed may have further requests on their way.
    failure: Option<Error>,
    is_deferred: bool,
}

impl PartialResult {
    fn end(&mut self) -> Result<Vec<u8>> {
        self.failure.take().map_or(Ok(std::mem::take(&mut self.data)), Err)
    }
}

/// An `X` is an operation whose requests the owner makes when its turn comes.
pub struct Operations<X> {
    /// The latest operation that was issued, and the latest that was applied.
    issued: u64,
    applied: u64,
    /// The latest access, and the latest operation that a flush waits for.
    last_access: u64,
    last_flushed: u64,
    /// The latest operation whose failure only a flush or shutdown would report.
    unattended: u64,
    out: VecDeque<Outgoing<X>>,
    /// The bytes of requests that are not yet written.
    backlog: usize,
    /// Somebody waits for what is in `out`.
    is_hurried: bool,
    writer: Option<Waker>,
    calls: Pending<Result<Vec<u8>>, PartialResult>,
    /// Those that wait for room, or for all operations up to some number.
    watchers: Vec<Waker>,
    /// What must outlive an operation.
    kept: VecDeque<(u64, Box<dyn Send>)>,
    cut: Option<Error>,
    /// The target will never act on anything again.
    is_dead: bool,
}

impl<X> Operations<X> {
    /// With an error, it is cut from the start.
    pub fn new(cut: Option<Error>) -> Self {
        Self {
            issued: 0,
            applied: 0,
            last_access: 0,
            last_flushed: 0,
            unattended: 0,
            out: VecDeque::new(),
            backlog: 0,
            is_hurried: false,
            writer: None,
            calls: Pending::default(),
            watchers: Vec::new(),
            kept: VecDeque::new(),
            cut,
            is_dead: false,
        }
    }

    /// The error that cut it, if it is cut.
    pub fn failure(&self) -> Option<&Error> {
        self.cut.as_ref()
    }

    /// Queues an operation, which `verb` begins. `build` is given its number. Returns that, and the bytes by which the
    /// backlog grew.
    #[inline]
    pub fn issue(
        &mut self,
        verb: Verb,
        priority: Priority,
        build: impl FnOnce(u64, &mut Batch<'_, X>),
    ) -> Result<(u64, usize)> {
        self.cut.clone().map_or(Ok(()), Err)?;
        let number = self.issued + 1;
        if verb.is_flushed() {
            limits::check("bytes of window operations that wait for one rank", WINDOW_BACKLOG_CEILING, self.backlog)?;
            self.last_flushed = number;
        }
        if verb.is_access() {
            self.last_access = number;
        }
        self.issued = number;
        if self.out.is_empty() {
            self.wake_writer();
        }
        let bytes = Batch::add_to(&mut self.out, priority, |batch| build(number, batch));
        self.backlog += bytes;
        if priority != Priority::Bulk || self.backlog >= BATCH_BYTES {
            self.hurry();
        }
        Ok((number, bytes))
    }

    /// A caller will [`poll`](Self::poll) the operation that was just issued, or else [`abandon`](Self::abandon) it.
    #[inline]
    pub fn attend(&mut self, number: u64, verb: Verb) {
        self.calls.open(number, PartialResult { data: Vec::new(), failure: None, is_deferred: verb.is_deferred() });
    }

    pub fn has_ended(&self, number: u64) -> bool {
        self.calls.outcome(number).is_some()
    }

    /// Resolves to what the operation fetched.
    pub fn poll(&mut self, number: u64, waker: &Waker) -> Poll<Result<Vec<u8>>> {
        self.calls.poll(number, waker)
    }

    /// The operation goes on alone. Returns a failure that is now the owner's to report.
    pub fn abandon(&mut self, number: u64, verb: Verb) -> Option<Error> {
        let failure = match self.calls.close(number) {
            Some(Closed::Waiting(partial)) => partial.failure,
            // A cut is reported once for all windows, as the `unreported_loss`.
            Some(Closed::Resolved(Err(error))) if self.cut.as_ref() != Some(&error) => Some(error),
            _ => None,
        };
        if !verb.is_flushed() {
            return None;
        }
        self.unattended = self.unattended.max(number);
        failure
    }

    /// The cut, if it stopped an operation that nobody waited for.
    pub fn unreported_loss(&self) -> Option<&Error> {
        self.cut.as_ref().filter(|_| self.unattended > self.applied)
    }

    /// A flush has told its caller of the cut.
    pub fn note_reported(&mut self) {
        self.unattended = 0;
    }

    /// What is queued is no longer held back for a fuller part.
    pub fn hurry(&mut self) {
        if !self.out.is_empty() && !std::mem::replace(&mut self.is_hurried, true) {
            self.wake_writer();
        }
    }

    /// The last operation that a flush must now wait for.
    pub fn last_flushed(&self) -> u64 {
        self.last_flushed
    }

    /// Whether a flush would have to wait.
    pub fn is_busy(&self) -> bool {
        self.last_flushed > self.applied
    }

    /// Resolves once every operation up to `last` has been applied, or never will be.
    pub fn poll_applied(&mut self, last: u64, waker: &Waker) -> Poll<Result<()>> {
        match &self.cut {
            _ if self.applied >= last => Poll::Ready(Ok(())),
            Some(error) => Poll::Ready(Err(error.clone())),
            None => self.watch(waker),
        }
    }

    /// Whether a caller that does not wait for its operations may go on issuing them.
    pub fn has_room(&self) -> bool {
        self.backlog < WINDOW_BACKLOG
    }

    pub fn poll_room(&mut self, waker: &Waker) -> Poll<()> {
        if self.has_room() { Poll::Ready(()) } else { self.watch(waker) }
    }

    fn watch<T>(&mut self, waker: &Waker) -> Poll<T> {
        self.hurry();
        if !self.watchers.last().is_some_and(|last| last.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
        Poll::Pending
    }

    /// Keeps `value` until the accesses so far have been applied, or gives it back if there is no need to.
    pub fn outlive_accesses<T: Send + 'static>(&mut self, value: T) -> Option<T> {
        if self.applied >= self.last_access || self.is_dead {
            return Some(value);
        }
        self.hurry();
        self.kept.push_back((self.last_access, Box::new(value)));
        None
    }

    /// The next part to send, or `None` once it is cut. The link `is_quiet` if all that was sent has been served.
    pub fn poll_next(&mut self, is_quiet: bool, waker: &Waker) -> Poll<Option<Outgoing<X>>> {
        // A body must follow its request, whose credit would otherwise never come back.
        let is_due = self.is_hurried || is_quiet || matches!(self.out.front(), Some(Outgoing::Body(..)));
        let Some(next) = self.out.pop_front_if(|_| is_due) else { return self.park_writer(waker).map(|()| None) };
        self.is_hurried &= !self.out.is_empty();
        Poll::Ready(Some(next))
    }

    /// For a writer that cannot go on. It resolves only if the queue is cut.
    pub fn park_writer(&mut self, waker: &Waker) -> Poll<()> {
        if self.cut.is_some() {
            return Poll::Ready(());
        }
        self.writer = Some(waker.clone());
        Poll::Pending
    }

    /// Call it when credit has come back.
    pub fn wake_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
    }

    /// A part of this length has gone to the link. Returns the bytes by which the backlog shrank: none after a cut.
    pub fn written(&mut self, bytes: usize) -> usize {
        let (bytes, had_room) = (bytes.min(self.backlog), self.has_room());
        self.backlog -= bytes;
        if self.has_room() && !had_room {
            self.watchers.drain(..).for_each(Waker::wake);
        }
        bytes
    }

    /// The target has applied every operation up to `last`. Gives back what had to outlive them.
    pub fn applied(&mut self, last: u64) -> Result<impl Sized + use<X>> {
        let first = self.applied + 1;
        if !(first..=self.issued).contains(&last) {
            return Err(Error::malformed("a window's target applied an operation that is not the next"));
        }
        self.applied = last;
        // Most operations of a stream have no call.
        if self.calls.count() > 0 {
            for number in first..=last {
                self.calls.resolve_with(number, |partial| (!partial.is_deferred).then(|| partial.end()));
            }
        }
        self.watchers.drain(..).for_each(Waker::wake);
        let ended = self.kept.iter().take_while(|(number, _)| *number <= last).count();
        Ok(self.kept.drain(..ended).collect::<Vec<_>>())
    }

    /// The next bytes that an operation fetched, or the answer that ends a deferred one.
    pub fn fetched(&mut self, number: u64, data: &[u8], is_answer: bool) {
        self.calls.resolve_with(number, |partial| {
            partial.data.extend_from_slice(data);
            is_answer.then(|| partial.end())
        });
    }

    /// An operation's first failure counts. Gives the error back if nobody waits for the operation.
    pub fn fail(&mut self, number: u64, error: Error) -> Option<Error> {
        let mut unheard = Some(error);
        self.calls.resolve_with(number, |partial| {
            partial.failure = partial.failure.take().or(unheard.take());
            partial.is_deferred.then(|| partial.end())
        });
        unheard
    }

    /// Fails everything that waits, and all that comes later. Gives back the backlog: its bytes, and its parts.
    pub fn cut(&mut self, error: &Error) -> (usize, VecDeque<Outgoing<X>>) {
        let error = self.cut.get_or_insert_with(|| error.clone());
        self.calls.resolve_all(|_| Err(error.clone()));
        self.watchers.drain(..).chain(self.writer.take()).for_each(Waker::wake);
        (std::mem::take(&mut self.backlog), std::mem::take(&mut self.out))
    }

    /// The target is known to have stopped for good. Gives back all that had to outlive its operations.
    pub fn target_died(&mut self) -> impl Sized + use<X> {
        self.is_dead = true;
        std::mem::take(&mut self.kept)
    }
}

impl<X> Drop for Operations<X> {
    fn drop(&mut self) {
        // A target that is only silent may yet act on them.
        self.kept.drain(..).for_each(std::mem::forget);
    }
}
