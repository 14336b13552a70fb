//! What ends a queue's operations: the target's replies, or its loss.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::Waker;

use conga_core::memory::MemoryKind;
use conga_core::wire::window::{Failure, Outcome, Reply, unpack};
use conga_core::wire::{Header, decode};
use conga_core::{Error, Result, Revocation};
use conga_transport::Body;

use super::OperationQueue;
use crate::window::Windows;

impl OperationQueue {
    /// An error means that the target broke the protocol.
    pub fn receive(&self, windows: &Windows, header: &Header, body: Body<'_>) -> Result<()> {
        let (replies, awaited) = &mut *self.replies.lock();
        replies.push(&self.link, header, body)?;
        while let Some(part) = replies.pop() {
            if let Some((reply, len)) = awaited.take() {
                match part.body(len)? {
                    Ok(body) => self.hear(windows, reply, body)?,
                    Err(lack) => drop(self.fail(reply.operation, lack)),
                }
            } else {
                let mut rest = part.packed()?;
                while !rest.is_empty() {
                    let (reply, len) = Reply::read(&mut rest)?;
                    match unpack(&mut rest, len)? {
                        Some(body) => self.hear(windows, reply, body)?,
                        None => *awaited = Some((reply, len)),
                    }
                }
            }
            if part.cost > 0 {
                let mut state = self.state.lock();
                state.credit.refund(part.cost as u64);
                // The task may hold a part for which it has no credit.
                state.writer.take().into_iter().for_each(Waker::wake);
            }
        }
        Ok(())
    }

    fn hear(&self, windows: &Windows, Reply { operation, outcome }: Reply, body: &[u8]) -> Result<()> {
        match outcome {
            Outcome::Applied => self.applied(operation)?,
            Outcome::Fetched | Outcome::Answered => self.fetched(operation, body, outcome == Outcome::Answered),
            Outcome::Failed => {
                let Failure { window, cause, is_loss } = decode(body)?;
                let error = match cause {
                    Revocation::RankLost { rank, how } => Error::RankLost { rank, how },
                    Revocation::OutOfMemory { failure } => failure.into(),
                    cause => {
                        let name = windows.part(window).map(|part| part.name.clone());
                        let window = name.unwrap_or_else(|| format!("{:x}", window.name));
                        Error::Window { window, problem: cause.to_string() }
                    }
                };
                if let Some(error) = self.fail(operation, error).filter(|_| is_loss) {
                    windows.record_loss(window, error);
                }
            }
        }
        Ok(())
    }

    fn applied(&self, last: u64) -> Result<()> {
        let mut state = self.state.lock();
        let first = self.applied.load(Relaxed) + 1;
        if !(first..=state.issued).contains(&last) {
            return Err(Error::malformed("a window's target applied an operation that is not the next"));
        }
        self.applied.store(last, Release);
        // Most operations of a stream have no call.
        if state.calls.count() > 0 {
            for number in first..=last {
                state.calls.resolve_with(number, |progress| (!progress.is_deferred).then(|| progress.end()));
            }
        }
        state.watchers.drain(..).for_each(Waker::wake);
        let ended = state.kept.iter().take_while(|(number, _)| *number <= last).count();
        let kept: Vec<_> = state.kept.drain(..ended).collect();
        // Dropping a lock may use this queue.
        drop((state, kept));
        Ok(())
    }

    fn fetched(&self, number: u64, data: &[u8], answers: bool) {
        self.state.lock().calls.resolve_with(number, |progress| {
            progress.data.extend_from_slice(data);
            answers.then(|| progress.end())
        });
    }

    /// Gives the error back if nobody waits for the operation.
    pub fn fail(&self, number: u64, error: Error) -> Option<Error> {
        let mut unheard = Some(error);
        self.state.lock().calls.resolve_with(number, |progress| {
            progress.failure = progress.failure.take().or(unheard.take());
            progress.is_deferred.then(|| progress.end())
        });
        unheard
    }

    /// Fails everything that waits, and all that comes later.
    pub fn cut(&self, error: &Error) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let error = state.cut.get_or_insert_with(|| error.clone());
        self.is_cut.store(true, Relaxed);
        self.link.memory.staging.subtract(MemoryKind::Host, std::mem::take(&mut state.backlog));
        state.calls.resolve_all(|_| Err(error.clone()));
        state.watchers.drain(..).chain(state.writer.take()).for_each(Waker::wake);
        self.note_loss(state);
        let unsent = std::mem::take(&mut state.out);
        drop((guard, unsent));
    }

    /// The target is known to have stopped for good, so nothing need outlive its operations.
    pub fn release_kept(&self) {
        let mut state = self.state.lock();
        state.is_dead = true;
        let kept = std::mem::take(&mut state.kept);
        drop((state, kept));
    }
}
