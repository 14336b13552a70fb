//! The actor's side of a link: it takes requests away, and brings replies or the link's end.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Poll, Waker};

use conga_core::limits::WINDOW_BACKLOG;
use conga_core::memory::MemoryKind;
use conga_core::wire::window::WindowId;
use conga_core::{Error, Result};

use super::Link;
use crate::window::batch::Outgoing;

impl Link {
    /// Waits for something to send. If `patient`, only what is hurried counts.
    pub async fn work(&self, patient: bool) -> bool {
        poll_fn(|context| {
            let mut queue = self.queue.lock();
            if queue.hurried || !(patient || queue.out.is_empty()) {
                return Poll::Ready(queue.hurried);
            }
            queue.writer = Some(context.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// The number of the first operation in the queue, while nothing has been written.
    pub fn first_unsent(&self) -> u64 {
        self.applied.load(Relaxed) + 1
    }

    /// Fails the operations so far, after dialling has failed. `lose` is called with the window of each that nobody
    /// waits for. What the actors tell each other stays queued, since another rank may be waiting for it.
    pub fn refuse(self: &Arc<Self>, error: &Error, lose: impl Fn(WindowId)) {
        let mut guard = self.queue.lock();
        let (queue, mut lost) = (&mut *guard, Vec::new());
        let (unsent, last, mut number) = (std::mem::take(&mut queue.out), queue.issued, self.first_unsent());
        self.staging.subtract(MemoryKind::Host, std::mem::take(&mut queue.backlog));
        queue.hurried = false;
        for request in unsent.iter().flat_map(Outgoing::requests).filter(|request| !request.more) {
            if request.verb.is_one_way() {
                let _ = self.enqueue(queue, request.verb, true, |_, batch| batch.push(&request, &[]));
            } else if queue.calls.waiting(number).is_some() {
                queue.calls.resolve(number, Err(error.clone()));
            } else if request.verb.is_flushed() {
                lost.push(request.window);
            }
            number += 1;
        }
        drop((guard, unsent));
        // Before a flush can end.
        lost.into_iter().for_each(lose);
        let _ = self.applied(last);
    }

    pub fn next(&self) -> Option<Outgoing> {
        let mut queue = self.queue.lock();
        let next = queue.out.pop_front();
        queue.hurried &= !queue.out.is_empty();
        next
    }

    pub fn written(&self, bytes: usize) {
        let mut queue = self.queue.lock();
        // A cut has given it all back.
        let bytes = bytes.min(queue.backlog);
        self.staging.subtract(MemoryKind::Host, bytes);
        queue.backlog -= bytes;
        if (WINDOW_BACKLOG.0.saturating_sub(bytes)..WINDOW_BACKLOG.0).contains(&queue.backlog) {
            queue.watchers.drain(..).for_each(Waker::wake);
        }
    }

    pub fn applied(&self, last: u64) -> Result<()> {
        let mut queue = self.queue.lock();
        let first = self.applied.load(Relaxed) + 1;
        if !(first..=queue.issued).contains(&last) {
            return Err(Error::malformed("a window's target applied an operation that is not the next"));
        }
        self.applied.store(last, Release);
        // Most operations of a stream have no call.
        if queue.calls.count() > 0 {
            for number in first..=last {
                queue.calls.resolve_with(number, |progress| (!progress.is_deferred).then(|| progress.end()));
            }
        }
        queue.watchers.drain(..).for_each(Waker::wake);
        let ended = queue.kept.iter().take_while(|(number, _)| *number <= last).count();
        let kept: Vec<_> = queue.kept.drain(..ended).collect();
        // Dropping a lock may use this link.
        drop((queue, kept));
        Ok(())
    }

    pub fn fetched(&self, number: u64, data: Vec<u8>, answers: bool) {
        self.queue.lock().calls.resolve_with(number, |progress| {
            if progress.data.is_empty() {
                progress.data = data
            } else {
                progress.data.extend(data)
            }
            answers.then(|| progress.end())
        });
    }

    /// Gives the error back if nobody waits for the operation.
    pub fn fail(&self, number: u64, error: Error) -> Option<Error> {
        let mut unheard = Some(error);
        self.queue.lock().calls.resolve_with(number, |progress| {
            progress.failure = progress.failure.take().or(unheard.take());
            progress.is_deferred.then(|| progress.end())
        });
        unheard
    }

    /// Fails everything that waits, and all that comes later.
    pub fn cut(&self, error: &Error) {
        let mut guard = self.queue.lock();
        let queue = &mut *guard;
        let error = queue.cut.get_or_insert_with(|| error.clone());
        self.is_cut.store(true, Relaxed);
        self.staging.subtract(MemoryKind::Host, std::mem::take(&mut queue.backlog));
        queue.calls.resolve_all(|_| Err(error.clone()));
        queue.watchers.drain(..).chain(queue.reader.take()).for_each(Waker::wake);
        self.note_loss(queue);
        let unsent = std::mem::take(&mut queue.out);
        drop((guard, unsent));
    }

    /// The target is known to have stopped for good, so nothing need outlive its operations.
    pub fn release_kept(&self) {
        let mut queue = self.queue.lock();
        queue.is_dead = true;
        let kept = std::mem::take(&mut queue.kept);
        drop((queue, kept));
    }

    pub async fn until_cut(&self) {
        poll_fn(|context| {
            let mut queue = self.queue.lock();
            queue.reader = Some(context.waker().clone());
            if queue.cut.is_some() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}
