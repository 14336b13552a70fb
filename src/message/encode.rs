//! Serialises a message straight into the memory that it is sent from, so that a large one is copied only once.
//!
//! A small message goes into a buffer that the thread reuses. One that outgrows that moves to a pooled block. One with
//! a large attachment becomes a rope: a list of byte slices, of which the attachment is one, without being copied.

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

/// The size of each thread's reusable buffer. An attachment up to this size is cheaper to copy than to send apart.
const SCRATCH_BYTES: usize = 16 << 10;

/// What a thread keeps between messages.
struct Scratch {
    archive: Archive,
    arena: Arena,
}

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

impl Scratch {
    #[cold]
    fn new() -> Box<Self> {
        // Some processors copy slowly between addresses that differ by nearly a multiple of the page size. The extra
        // half page makes that unlikely beside a buffer whose size is a power of two.
        let tail = Vec::with_capacity(SCRATCH_BYTES + 2048);
        Box::new(Self { archive: Archive { rope: Vec::new(), tail, block: None, failure: None }, arena: Arena::new() })
    }
}

type Encoder<'a, 'b> = Strategy<Serializer<Sink<'a>, ArenaHandle<'b>, ()>, BoxedError>;

pub trait Encode: Fallible<Error = BoxedError> + Writer + Allocator {
    /// As `write`, but without a copy if the lane can gather.
    fn attach(&mut self, bytes: &Bytes, is_received: bool) -> Result<(), BoxedError>;

    fn limits(&self) -> &Limits;

    /// Remembers `error`, so that the send fails with it. rkyv's own error would keep only its text.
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
        // For a rank on this host it must be copied into shared memory anyway. A long copy is still left to the
        // scheduler, which does it in slices so that other traffic is not held up.
        if bytes.len() <= if sink.to.shares_memory() { SLICE_BYTES } else { SCRATCH_BYTES } {
            return sink.write(bytes);
        }
        sink.check_room(bytes.len())?;
        sink.move_to_rope();
        // Dropping a user's bytes may run their code, so `guard` defers that. A received block needs no guard, and is
        // better freed at once, so that the next message finds it still in the cache.
        sink.archive.rope.push(if is_received { bytes.clone() } else { sink.to.memory.disposal.guard(bytes.clone()) });
        (sink.len, sink.most_inline) = (sink.len + bytes.len(), sink.to.limits.message_bytes);
        Ok(())
    }
}

/// The archive so far: `rope` and then `tail`, or `block` alone.
struct Archive {
    rope: Vec<Bytes>,
    tail: Vec<u8>,
    block: Option<Pooled>,
    failure: Option<Box<Error>>,
}

struct Sink<'a> {
    archive: &'a mut Archive,
    len: usize,
    /// Beyond this, the archive goes to a block or is too long.
    most_inline: usize,
    to: &'a Peer,
}

impl Sink<'_> {
    #[inline]
    fn check_room(&mut self, more: usize) -> Result<(), BoxedError> {
        self.to.limits.check_message(self.len + more).map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&mut self, error: Error) -> BoxedError {
        BoxedError::new(Error::clone(self.archive.failure.insert(error.into())))
    }

    #[inline(never)]
    fn large_body(&mut self) -> Body<'static> {
        self.archive.block.take().map(Body::Block).unwrap_or_else(|| {
            self.move_to_rope();
            Body::Rope(std::mem::take(&mut self.archive.rope))
        })
    }

    /// Moves what was written last to the rope.
    fn move_to_rope(&mut self) {
        if let Some(block) = self.archive.block.take() {
            self.archive.tail.clear();
            self.archive.rope.push(Bytes::from_owner(block));
        } else if !self.archive.tail.is_empty() {
            let tail = if self.archive.tail.len() <= SCRATCH_BYTES {
                self.archive.tail.drain(..).collect()
            } else {
                std::mem::take(&mut self.archive.tail)
            };
            self.archive.rope.push(self.to.memory.staged(tail));
        }
    }

    #[inline(never)]
    fn write_to_block(&mut self, bytes: &[u8]) -> Result<(), BoxedError> {
        self.check_room(bytes.len())?;
        let (len, memory) = (self.len + bytes.len(), &self.to.memory);
        let block = match &mut self.archive.block {
            Some(block) if len <= block.memory.capacity() => block,
            _ => {
                let room = len.max(2 * self.len).min(self.to.limits.message_bytes);
                let larger =
                    if self.to.shares_memory() { memory.block(&memory.staging, room) } else { memory.departing(room) };
                let mut larger = larger.map_err(|failure| self.fail(failure.into()))?;
                larger[..self.len].copy_from_slice(self.archive.block.as_deref().unwrap_or(&self.archive.tail));
                self.archive.block.insert(larger)
            }
        };
        block.memory.set_len(len);
        if self.to.shares_memory() {
            self.to.copier.copy(&mut block[self.len..], bytes);
        } else {
            block[self.len..].copy_from_slice(bytes);
        }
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
            self.archive.tail.extend_from_slice(bytes);
        }
        self.len += bytes.len();
        Ok(())
    }
}

/// Serialises a value into a `Vec`, for another message or a collective to carry.
pub(crate) fn archive<T: Data>(value: &T, node: &Arc<Node>) -> Result<Vec<u8>> {
    encode(value, node.peer(node.id().index())?, |body| body.parts().concat()).map_err(|error| *error)
}

/// Serialises `value` for the rank `to`, and passes the bytes to `send`.
///
/// The error is boxed all along the send path, so that results fit in registers. A larger result is copied through
/// memory, and that copy stalls until the write to the shared ring has fetched its cache line from the peer.
#[inline]
pub(crate) fn encode<T: Data, R>(value: &T, to: &Peer, send: impl FnOnce(&mut Body<'_>) -> R) -> Result<R, Box<Error>> {
    let mut scratch = SCRATCH.take().unwrap_or_else(Scratch::new);
    let (Scratch { archive, arena }, most_inline) = (&mut *scratch, to.most_inline().min(to.limits.message_bytes));
    let sent = {
        let sink = Sink { archive, len: 0, most_inline, to };
        let mut serializer = Serializer::new(sink, arena.acquire(), ());
        let written =
            with_room_for::<T, _>(|| rkyv::api::serialize_using::<_, BoxedError>(&Borrowed(value), &mut serializer));
        let sink = &mut serializer.writer;
        written.map_err(|error| sink.archive.failure.take().unwrap_or_else(|| Box::new(Error::invalid(error))))?;
        let is_small = sink.archive.block.is_none() && sink.len <= SCRATCH_BYTES;
        let mut body = if is_small { Body::Borrowed(&sink.archive.tail[..sink.len]) } else { sink.large_body() };
        send(&mut body)
    };
    scratch.archive.tail.clear();
    SCRATCH.with(|kept| kept.set(Some(scratch)));
    Ok(sent)
}
