//! Serialises a message to where its lane wants it, so that a large one is copied once.

use std::cell::Cell;
use std::sync::Arc;

use bytes::Bytes;
use conga_actors::Node;
use conga_actors::messages::Peer;
use conga_core::limits::{Limits, SLICE_BYTES};
use conga_transport::Body;
use conga_transport::memory::Pooled;
use rkyv::rancor::{BoxedError, Fallible, Source, Strategy};
use rkyv::ser::allocator::{Arena, ArenaHandle};
use rkyv::ser::{Allocator, Positional, Serializer, Writer};

use super::Data;
use super::data::Borrowed;
use super::stack::with_room_for;
use crate::{Error, Result};

/// A thread keeps this much for serialising into, and attachments up to it are cheaper to copy than to gather.
const SCRATCH_BYTES: usize = 16 << 10;

/// What a thread keeps between messages.
struct Scratch {
    tail: Vec<u8>,
    arena: Arena,
}

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

impl Scratch {
    #[cold]
    fn new() -> Box<Self> {
        // The extra half page keeps it from lying just past a buffer of a power of two, where some processors copy
        // slowly.
        Box::new(Self { tail: Vec::with_capacity(SCRATCH_BYTES + 2048), arena: Arena::new() })
    }
}

type Encoder<'a, 'b> = Strategy<Serializer<Sink<'a>, ArenaHandle<'b>, ()>, BoxedError>;

pub trait Encode: Fallible<Error = BoxedError> + Writer + Allocator {
    /// As `write`, but without a copy if the lane can gather.
    fn attach(&mut self, bytes: &Bytes, is_received: bool) -> Result<(), BoxedError>;

    fn limits(&self) -> &Limits;

    /// The send will fail with `error` itself, and not with its text.
    fn fail(&mut self, error: Error) -> BoxedError;
}

impl Encode for Encoder<'_, '_> {
    fn limits(&self) -> &Limits {
        &self.writer.to.limits
    }

    fn fail(&mut self, error: Error) -> BoxedError {
        self.writer.fail(error)
    }

    fn attach(&mut self, bytes: &Bytes, is_received: bool) -> Result<(), BoxedError> {
        let sink = &mut self.writer;
        // For a neighbour it has to be copied anyway, but a long copy is left to the scheduler, which does it in
        // slices.
        if bytes.len() <= if sink.to.shares_memory() { SLICE_BYTES } else { SCRATCH_BYTES } {
            return sink.write(bytes);
        }
        sink.admit(bytes.len())?;
        sink.seal();
        // A received block must be freed at once, so that the next message finds it still in the cache.
        sink.rope.push(if is_received { bytes.clone() } else { sink.to.memory.disposal.guard(bytes.clone()) });
        (sink.len, sink.most_inline) = (sink.len + bytes.len(), sink.to.limits.message_bytes);
        Ok(())
    }
}

/// The archive so far: `rope` and then `tail`, or `block` alone.
struct Sink<'a> {
    rope: Vec<Bytes>,
    tail: &'a mut Vec<u8>,
    block: Option<Pooled>,
    len: usize,
    /// Beyond this, the archive goes to a block or is too long.
    most_inline: usize,
    to: &'a Peer,
    failure: Option<Box<Error>>,
}

impl Sink<'_> {
    #[inline]
    fn admit(&mut self, more: usize) -> Result<(), BoxedError> {
        self.to.limits.check_message(self.len + more).map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&mut self, error: Error) -> BoxedError {
        BoxedError::new(Error::clone(self.failure.insert(error.into())))
    }

    #[inline(never)]
    fn large_body(&mut self) -> Body<'static> {
        self.block.take().map(Body::Block).unwrap_or_else(|| {
            self.seal();
            Body::Rope(std::mem::take(&mut self.rope))
        })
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
                std::mem::take(self.tail)
            };
            self.rope.push(self.to.memory.staged(tail));
        }
    }

    #[inline(never)]
    fn write_to_block(&mut self, bytes: &[u8]) -> Result<(), BoxedError> {
        self.admit(bytes.len())?;
        let (len, memory) = (self.len + bytes.len(), &self.to.memory);
        let block = match &mut self.block {
            Some(block) if len <= block.memory.capacity() => block,
            _ => {
                let room = len.max(2 * self.len).min(self.to.limits.message_bytes);
                let larger =
                    if self.to.shares_memory() { memory.block(&memory.staging, room) } else { memory.departing(room) };
                let mut larger = larger.map_err(|failure| self.fail(failure.into()))?;
                larger[..self.len].copy_from_slice(self.block.as_deref().unwrap_or(self.tail));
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
    encode(value, node.peer(node.id().index())?, |body| body.parts().concat()).map_err(|error| *error)
}

/// The error is boxed, here and on the rest of a message's way, so that results fit in registers. Moving a larger one
/// waits for the stores before it, and so for the ring's line to come from the peer's cache.
#[inline]
pub(crate) fn encode<T: Data, R>(value: &T, to: &Peer, send: impl FnOnce(Body<'_>) -> R) -> Result<R, Box<Error>> {
    let mut scratch = SCRATCH.take().unwrap_or_else(Scratch::new);
    let (Scratch { tail, arena }, most_inline) = (&mut *scratch, to.most_inline().min(to.limits.message_bytes));
    let sent = {
        let sink = Sink { rope: Vec::new(), tail, block: None, len: 0, most_inline, to, failure: None };
        let mut serializer = Serializer::new(sink, arena.acquire(), ());
        let written =
            with_room_for::<T, _>(|| rkyv::api::serialize_using::<_, BoxedError>(&Borrowed(value), &mut serializer));
        let sink = &mut serializer.writer;
        written.map_err(|error| sink.failure.take().unwrap_or_else(|| Box::new(Error::invalid(error))))?;
        let is_small = sink.block.is_none() && sink.len <= SCRATCH_BYTES;
        send(if is_small { Body::Borrowed(sink.tail) } else { sink.large_body() })
    };
    scratch.tail.clear();
    SCRATCH.with(|kept| kept.set(Some(scratch)));
    Ok(sent)
}
