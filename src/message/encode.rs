//! Serialises a message to where its lane wants it, so that a large one is copied once.

use std::cell::Cell;
use std::sync::Arc;

use bytes::Bytes;
use conga_actors::lanes::{Body, INLINE_BYTES};
use conga_actors::{Node, Peer};
use conga_core::limits::Limits;
use conga_shm::{Arena, Block};
use rkyv::rancor::{BoxedError, Fallible, Source, Strategy};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::ser::{Allocator, Positional, Serializer, Writer};

use super::Data;
use crate::{Error, Result};

thread_local! {
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub type Encoder<'a, 'b> = Strategy<Serializer<Sink<'a>, ArenaHandle<'b>, ()>, BoxedError>;

pub trait Encode: Fallible<Error = BoxedError> + Writer + Allocator {
    /// As `write`, but without a copy if the lane can gather.
    fn attach(&mut self, bytes: &Bytes) -> Result<(), BoxedError>;
}

impl Encode for Encoder<'_, '_> {
    fn attach(&mut self, bytes: &Bytes) -> Result<(), BoxedError> {
        let sink = &mut self.writer;
        if sink.arena.is_some() || bytes.len() <= INLINE_BYTES {
            return sink.write(bytes);
        }
        sink.admit(bytes.len())?;
        sink.rope.extend([Bytes::from(std::mem::take(&mut sink.tail)), bytes.clone()]);
        sink.len += bytes.len();
        Ok(())
    }
}

/// The archive so far: `rope` and then `tail`, or `block` alone.
pub struct Sink<'a> {
    rope: Vec<Bytes>,
    tail: Vec<u8>,
    block: Option<Block>,
    len: usize,
    /// Set if the receiver shares memory with this rank.
    arena: Option<&'a Arc<Arena>>,
    limits: &'a Limits,
    failure: Option<Error>,
}

impl Sink<'_> {
    #[inline]
    fn admit(&mut self, more: usize) -> Result<(), BoxedError> {
        self.limits.check_message(self.len + more).map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&mut self, error: Error) -> BoxedError {
        BoxedError::new(self.failure.insert(error).clone())
    }

    fn write_to_block(&mut self, arena: &Arc<Arena>, bytes: &[u8]) -> Result<(), BoxedError> {
        let len = self.len + bytes.len();
        let block = match &mut self.block {
            Some(block) if len <= block.capacity() => block,
            _ => {
                let larger = arena.allocate(len.max(2 * self.len).min(self.limits.message_bytes));
                let mut larger = larger.map_err(|_| self.fail(Error::OutOfMemory { bytes: len, device: None }))?;
                larger[..self.len].copy_from_slice(self.block.as_deref().unwrap_or(&self.tail));
                self.block.insert(larger)
            }
        };
        block.set_len(len);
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
        match self.arena.filter(|_| self.len + bytes.len() > INLINE_BYTES) {
            Some(arena) => self.write_to_block(arena, bytes)?,
            None => self.tail.extend_from_slice(bytes),
        }
        self.len += bytes.len();
        Ok(())
    }
}

#[inline]
pub(crate) fn encode<T: Data, R>(value: &T, node: &Node, to: &Peer, send: impl FnOnce(Body<'_>) -> R) -> Result<R> {
    let (arena, limits) = (to.shares_memory().then(|| node.arena()), node.limits());
    let sink = Sink { rope: Vec::new(), tail: SCRATCH.take(), block: None, len: 0, arena, limits, failure: None };
    let (written, Sink { mut rope, mut tail, block, len, failure, .. }) = rkyv::util::with_arena(|scratch| {
        let mut serializer = Serializer::new(sink, scratch.acquire(), ());
        (rkyv::api::serialize_using::<_, BoxedError>(value, &mut serializer), serializer.into_writer())
    });
    written.map_err(|error| failure.unwrap_or_else(|| Error::invalid(error)))?;
    let sent = match block {
        Some(block) => send(Body::Block(block)),
        None if len <= INLINE_BYTES => send(Body::Borrowed(&tail)),
        None => {
            rope.push(std::mem::take(&mut tail).into());
            send(Body::Rope(rope))
        }
    };
    tail.clear();
    SCRATCH.set(tail);
    Ok(sent)
}
