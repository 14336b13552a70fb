//! What ends a queue's operations: the target's replies, or its loss.

use std::sync::atomic::Ordering::{Relaxed, Release};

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
                state.operations.wake_writer();
            }
        }
        Ok(())
    }

    fn hear(&self, windows: &Windows, Reply { operation, outcome }: Reply, body: &[u8]) -> Result<()> {
        match outcome {
            Outcome::Applied => self.note_applied(operation)?,
            Outcome::Fetched | Outcome::Answered => {
                self.state.lock().operations.fetched(operation, body, outcome == Outcome::Answered);
            }
            Outcome::Failed => {
                let Failure { window, cause, is_loss, halts } = decode(body)?;
                let error = match cause {
                    Revocation::RankLost { rank, how } => Error::RankLost { rank, how },
                    Revocation::OutOfMemory { failure } => failure.into(),
                    cause => {
                        let name = windows.part(window).map(|part| part.name.clone());
                        let window = name.unwrap_or_else(|| format!("{:x}", window.name));
                        Error::Window { window, problem: cause.to_string() }
                    }
                };
                if halts {
                    // Both under the lock, or a flush could end the halt in between and leave the copy set.
                    let mut state = self.state.lock();
                    state.halt = Some((operation, error.clone()));
                    self.is_halted.store(true, Relaxed);
                }
                if let Some(error) = self.fail(operation, error).filter(|_| is_loss) {
                    windows.record_loss(window, error);
                }
            }
        }
        Ok(())
    }

    pub(super) fn note_applied(&self, last: u64) -> Result<()> {
        let mut state = self.state.lock();
        let outlived = state.operations.applied(last)?;
        self.applied.store(last, Release);
        drop((state, outlived));
        Ok(())
    }

    /// Gives the error back if nobody waits for the operation.
    pub fn fail(&self, number: u64, error: Error) -> Option<Error> {
        self.state.lock().operations.fail(number, error)
    }

    /// Fails everything that waits, and all that comes later.
    pub fn cut(&self, error: &Error) {
        let mut state = self.state.lock();
        self.is_cut.store(true, Relaxed);
        let (bytes, unsent) = state.operations.cut(error);
        self.link.memory.staging.subtract(MemoryKind::Host, bytes);
        self.note_loss(&state);
        drop((state, unsent));
    }

    /// The target is known to have stopped for good, so nothing need outlive its operations.
    pub fn release_kept(&self) {
        let kept = self.state.lock().operations.target_died();
        drop(kept);
    }
}
