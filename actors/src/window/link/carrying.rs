//! The actor's side of a link: it takes requests away, and brings replies or the link's end.

use std::future::poll_fn;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Poll, Waker};

use conga_core::limits::WINDOW_BACKLOG;
use conga_core::memory::MemoryKind;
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
        queue.waits.range_mut(first..=last).filter_map(|(_, wait)| wait.waker.take()).for_each(Waker::wake);
        queue.watchers.drain(..).for_each(Waker::wake);
        let ended = queue.kept.iter().take_while(|(number, _)| *number <= last).count();
        let kept: Vec<_> = queue.kept.drain(..ended).collect();
        // Dropping a lock may use this link.
        drop((queue, kept));
        Ok(())
    }

    pub fn fetched(&self, number: u64, data: Vec<u8>, answers: bool) {
        if let Some(wait) = self.queue.lock().waits.get_mut(&number) {
            if wait.data.is_empty() {
                wait.data = data
            } else {
                wait.data.extend(data)
            }
            wait.answered = answers;
            wait.waker.take_if(|_| answers).into_iter().for_each(Waker::wake);
        }
    }

    /// Gives the error back if nobody waits for the operation.
    pub fn fail(&self, number: u64, error: Error) -> Option<Error> {
        let mut queue = self.queue.lock();
        let Some(wait) = queue.waits.get_mut(&number) else { return Some(error) };
        wait.failure.get_or_insert(error);
        wait.waker.take().into_iter().for_each(Waker::wake);
        None
    }

    /// Fails everything that waits, and all that comes later.
    pub fn cut(&self, error: &Error) {
        let mut guard = self.queue.lock();
        let queue = &mut *guard;
        queue.cut.get_or_insert_with(|| error.clone());
        self.is_cut.store(true, Relaxed);
        self.staging.subtract(MemoryKind::Host, std::mem::take(&mut queue.backlog));
        let waits = queue.waits.values_mut().filter_map(|wait| wait.waker.take());
        waits.chain(queue.watchers.drain(..)).chain(queue.reader.take()).for_each(Waker::wake);
        // A target that is only silent may yet act on them.
        std::mem::forget(std::mem::take(&mut queue.kept));
        let unsent = std::mem::take(&mut queue.out);
        drop((guard, unsent));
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
