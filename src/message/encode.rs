//! Serialises a message to where its lane wants it, so that a large one is copied once.

use std::cell::Cell;
use std::sync::Arc;

use bytes::Bytes;
use conga_actors::lanes::Body;
use conga_actors::memory::Pooled;
use conga_actors::{Node, Peer};
use conga_core::limits::SLICE_BYTES;
use rkyv::rancor::{BoxedError, Fallible, Source, Strategy};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::ser::{Allocator, Positional, Serializer, Writer};

use super::Data;
use crate::{Error, Result};

/// A thread keeps this much for serialising into, and attachments up to it are cheaper to copy than to gather.
const SCRATCH_BYTES: usize = 16 << 10;

thread_local! {
    /// The extra half page keeps it from lying just past a buffer of a power of two, where some processors copy slowly.
    static SCRATCH: Cell<Vec<u8>> = Cell::new(Vec::with_capacity(SCRATCH_BYTES + 2048));
}

pub type Encoder<'a, 'b> = Strategy<Serializer<Sink<'a>, ArenaHandle<'b>, ()>, BoxedError>;

pub trait Encode: Fallible<Error = BoxedError> + Writer + Allocator {
    /// As `write`, but without a copy if the lane can gather.
    fn attach(&mut self, bytes: &Bytes) -> Result<(), BoxedError>;
}

impl Encode for Encoder<'_, '_> {
    fn attach(&mut self, bytes: &Bytes) -> Result<(), BoxedError> {
        let sink = &mut self.writer;
        // For a neighbour it has to be copied anyway, but a long copy is left to the scheduler, which does it in slices.
        if bytes.len() <= if sink.to.shares_memory() { SLICE_BYTES } else { SCRATCH_BYTES } {
            return sink.write(bytes);
        }
        sink.admit(bytes.len())?;
        sink.seal();
        sink.rope.push(bytes.clone());
        (sink.len, sink.most_inline) = (sink.len + bytes.len(), usize::MAX);
        Ok(())
    }
}

/// The archive so far: `rope` and then `tail`, or `block` alone.
pub struct Sink<'a> {
    rope: Vec<Bytes>,
    tail: Vec<u8>,
    block: Option<Pooled>,
    len: usize,
    /// Beyond this, the archive goes to a block.
    most_inline: usize,
    to: &'a Peer,
    failure: Option<Error>,
}

impl Sink<'_> {
    #[inline]
    fn admit(&mut self, more: usize) -> Result<(), BoxedError> {
        self.to.limits.check_message(self.len + more).map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&mut self, error: Error) -> BoxedError {
        BoxedError::new(self.failure.insert(error).clone())
    }

    /// Moves what was written last to the rope.
    fn seal(&mut self) {
        if let Some(block) = self.block.take() {
            self.tail.clear();
            self.rope.push(Bytes::from_owner(block));
        } else if !self.tail.is_empty() {
            let tail = if self.tail.len() <= SCRATCH_BYTES {
                self.tail.drain(..).collect()
            } else {
                std::mem::take(&mut self.tail)
            };
            self.rope.push(self.to.memory.staged(tail));
        }
    }

    fn write_to_block(&mut self, bytes: &[u8]) -> Result<(), BoxedError> {
        let (len, memory) = (self.len + bytes.len(), &self.to.memory);
        let block = match &mut self.block {
            Some(block) if len <= block.memory.capacity() => block,
            _ => {
                let larger = memory.block(&memory.staging, len.max(2 * self.len).min(self.to.limits.message_bytes));
                let mut larger = larger.map_err(|failure| self.fail(failure.into()))?;
                larger[..self.len].copy_from_slice(self.block.as_deref().unwrap_or(&self.tail));
                self.block.insert(larger)
            }
        };
        block.memory.set_len(len);
        block[self.len..].copy_from_slice(bytes);
        Ok(())
    }
}

impl Positional for Sink<'_> {
    #[inline]
    fn pos(&self) -> usize {
        self.len
    }
}

impl Writer<BoxedError> for Sink<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), BoxedError> {
        self.admit(bytes.len())?;
        if self.len + bytes.len() > self.most_inline {
            self.write_to_block(bytes)?;
        } else {
            self.tail.extend_from_slice(bytes);
        }
        self.len += bytes.len();
        Ok(())
    }
}

/// For a value that travels inside something else.
pub(crate) fn archive<T: Data>(value: &T, node: &Arc<Node>) -> Result<Vec<u8>> {
    encode(value, node.peer(node.id().index())?, |body| body.parts().concat())
}

#[inline]
pub(crate) fn encode<T: Data, R>(value: &T, to: &Peer, send: impl FnOnce(Body<'_>) -> R) -> Result<R> {
    let (tail, most_inline) = (SCRATCH.take(), to.most_inline());
    let sink = Sink { rope: Vec::new(), tail, block: None, len: 0, most_inline, to, failure: None };
    let (written, mut sink) = rkyv::util::with_arena(|scratch| {
        let mut serializer = Serializer::new(sink, scratch.acquire(), ());
        (rkyv::api::serialize_using::<_, BoxedError>(value, &mut serializer), serializer.into_writer())
    });
    written.map_err(|error| sink.failure.take().unwrap_or_else(|| Error::invalid(error)))?;
    let sent = match sink.block.take() {
        Some(block) => send(Body::Block(block)),
        None if sink.len <= SCRATCH_BYTES => send(Body::Borrowed(&sink.tail)),
        None => {
            sink.seal();
            send(Body::Rope(sink.rope))
        }
    };
    sink.tail.clear();
    SCRATCH.set(sink.tail);
    Ok(sent)
}
