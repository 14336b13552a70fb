//! Shared memory. A small body rides in the ring; a large one lies in a block whose offset does.

pub(crate) mod handshake;

use std::sync::Arc;

use bytes::Bytes;
use conga_core::limits::Limits;
use conga_core::wire::{HEADER_BYTES, Header};
use conga_core::{Error, Result};
use conga_shm::{Arena, Consumer, Doorbell, PeerArena, PeerHeap, Producer, RINGS};
use rustix::net::SendFlags;
use tokio::net::UnixStream;

use super::{Body, LaneWriter};

/// Up to here, two copies through the ring beat a block, whose state crosses between the cores as well.
pub const INLINE_BYTES: usize = 16 << 10;
const _: () = assert!(HEADER_BYTES + INLINE_BYTES <= conga_shm::MAX_RECORD);

const POLLED_BODY: usize = conga_shm::POLLED_BYTES - HEADER_BYTES;

/// Frames taken from one ring before the others get a turn.
const BURST: usize = 32;

/// The memory of a peer on this host.
#[derive(Debug)]
pub(crate) struct Neighbour {
    pub arena: Arc<PeerArena>,
    pub heap: Option<PeerHeap>,
    pub reads_our_heap: bool,
}

/// Wakes the peer if it sleeps.
#[derive(Clone)]
struct Knocker {
    bell: Doorbell,
    socket: Arc<UnixStream>,
}

impl Knocker {
    #[inline]
    fn knock(&self) {
        if self.bell.claim() {
            // A full socket already holds a wake-up, and the connection actor notices a closed one.
            let _ = rustix::net::send(&*self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

pub(crate) struct ShmWriter {
    rings: [Producer; RINGS],
    arena: Arc<Arena>,
    peer: Knocker,
}

impl LaneWriter for ShmWriter {
    #[inline]
    fn write(&mut self, header: &Header, body: &mut Body<'_>) -> Result<bool> {
        let (ring, len) = (&mut self.rings[header.priority as usize], header.len as usize);
        if len > INLINE_BYTES && !matches!(body, Body::Block(_)) {
            let mut block = self.arena.allocate(len).map_err(|_| Error::OutOfMemory { bytes: len, device: None })?;
            body.copy_into(&mut block);
            *body = Body::Block(block);
        }
        let written = ring.push(HEADER_BYTES + if len > INLINE_BYTES { 8 } else { len }, |record| {
            let (head, rest) = record.split_at_mut(HEADER_BYTES);
            match body.take() {
                Body::Block(block) if len > INLINE_BYTES => rest.copy_from_slice(&block.into_offset().to_ne_bytes()),
                Body::Borrowed(bytes) if len > POLLED_BODY => {
                    rest[POLLED_BODY..].copy_from_slice(&bytes[POLLED_BODY..]);
                    rest[..POLLED_BODY].copy_from_slice(&bytes[..POLLED_BODY]);
                }
                inline => inline.copy_into(rest),
            }
            head.copy_from_slice(&header.to_bytes());
        });
        if written {
            self.peer.knock();
        }
        Ok(written)
    }
}

pub(crate) struct ShmReader {
    rings: [Consumer; RINGS],
    arena: Arc<PeerArena>,
    pub bell: Doorbell,
    peer: Knocker,
}

impl ShmReader {
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.rings.iter().any(Consumer::is_ready)
    }

    /// Hands a burst of frames from each ring, most urgent first, to `receive`.
    pub fn read(&mut self, limits: &Limits, mut receive: impl FnMut(&Header, Body<'_>) -> Result<()>) -> Result<()> {
        let mut open = |record: &[u8]| {
            let (head, rest) = record.split_first_chunk().ok_or_else(|| Error::malformed("a frame has no header"))?;
            let header = Header::parse(head, limits)?;
            let body = match (header.len as usize, rest.try_into()) {
                (len @ ..=INLINE_BYTES, _) if len == rest.len() => Body::Borrowed(rest),
                (len, Ok(offset)) if len > INLINE_BYTES => {
                    let block = self.arena.adopt(u64::from_ne_bytes(offset), len).map_err(Error::malformed)?;
                    Body::Owned(Bytes::from_owner(block))
                }
                _ => return Err(Error::malformed("a frame's length is not its record's")),
            };
            receive(&header, body)
        };
        for ring in self.rings.iter_mut().filter(|ring| ring.is_ready()) {
            for _ in 0..BURST {
                match ring.pop(&mut open).map_err(|_| Error::malformed("a record runs past its ring"))? {
                    Some(result) => result?,
                    None => break,
                }
            }
            if ring.hand_back() {
                self.peer.knock();
            }
        }
        Ok(())
    }
}
