//! The shared-memory lane. A small body is copied into the ring. A large one is put in a block of the sender's arena,
//! and the ring carries the block's offset.

mod handshake;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use conga_core::limits::SLICE_BYTES;
use conga_core::memory::{DomainKind, MemoryFailure, MemoryKind};
use conga_core::selection::{Capabilities, Lane, Protocol};
use conga_core::wire::{HEADER_BYTES, Header, Priority};
use conga_core::{Error, NodeId, Result};
use conga_shm::{Consumer, Copier, Doorbell, PeerArena, Producer, RINGS};
pub(super) use handshake::ShmEndpoint;
pub use handshake::establish;
use rustix::net::{SendFlags, Shutdown};
use tokio::net::UnixStream;

use crate::lane::{Reader, Writer, Wrote};
use crate::memory::{Pooled, RankMemory};
use crate::{Body, Inlet, Link};

const LANE: Capabilities = Lane::Shm.capabilities();
const _: () = assert!(HEADER_BYTES + LANE.most_inline <= conga_shm::MAX_RECORD);

/// A record holds one of these in place of a body that is in a block, or for which no block could be allocated. Such a
/// body is longer than either, so the reader can tell them apart by length.
type Offset = [u8; 8];
type Failure = [u8; 32];

const POLLED_BODY: usize = conga_shm::POLLED_BYTES - HEADER_BYTES;

/// Frames taken from one ring before the others get a turn.
const BURST: usize = 32;

/// The bytes that the link's socket carries.
const WAKE_UP: u8 = 0;
const LANE_END: u8 = 1;

/// Dropping it shuts the socket down for writing, which tells the peer that this rank no longer touches its memory.
/// This process's death does the same.
struct ReleaseNotice(Arc<UnixStream>);

impl Drop for ReleaseNotice {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.0, Shutdown::Write);
    }
}

/// Wakes the peer if it sleeps.
#[derive(Clone)]
struct PeerWaker {
    bell: Doorbell,
    socket: Arc<UnixStream>,
}

impl PeerWaker {
    #[inline]
    fn wake(&self) {
        if self.bell.claim() {
            self.say(WAKE_UP);
        }
    }

    /// A byte goes only when the peer has gone to sleep, so the socket never fills.
    fn say(&self, byte: u8) {
        let _ = rustix::net::send(&*self.socket, &[byte], SendFlags::DONTWAIT | conga_sys::net::NO_SIGNAL);
    }
}

struct ShmWriter {
    rings: [Producer; RINGS],
    /// The block that a streamed body is being copied to, and how much of it is there.
    streaming: [Option<(Pooled, usize)>; RINGS],
    memory: Arc<RankMemory>,
    copier: Arc<Copier>,
    holder: NodeId,
    peer: PeerWaker,
}

impl ShmWriter {
    fn new(rings: [Producer; RINGS], link: &Link, peer: PeerWaker) -> Self {
        let (memory, copier) = (link.memory.clone(), link.copier.clone());
        Self { rings, streaming: Default::default(), memory, copier, holder: link.id, peer }
    }

    /// Moves the body to a block. Returns `false` if there is more of it to copy.
    fn stage(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> bool {
        let (streaming, len) = (&mut self.streaming[header.priority as usize], header.len as usize);
        let begun = streaming.take().map_or_else(|| Ok((self.memory.block(&self.memory.staging, len)?, 0)), Ok);
        let (mut block, copied) = match begun {
            Ok(begun) => begun,
            Err(failure) => {
                *body = Body::Lost(Box::new(failure));
                return true;
            }
        };
        let sliced = protocol == Protocol::Streamed && !body.is_borrowed();
        let end = if sliced { len.min(copied + SLICE_BYTES) } else { len };
        body.copy_with(copied, &mut block[copied..end], |into, from| self.copier.copy(into, from));
        if end == len {
            *body = Body::Block(block);
        } else {
            *streaming = Some((block, end));
        }
        end == len
    }

    #[inline(always)]
    fn push(&mut self, header: &Header, len: usize, fill: impl FnOnce(&mut [u8])) -> Wrote {
        let written = self.rings[header.priority as usize].push(HEADER_BYTES + len, |record| {
            let (head, rest) = record.split_at_mut(HEADER_BYTES);
            fill(rest);
            head.copy_from_slice(&header.to_bytes());
        });
        if !written {
            return Wrote::Nothing;
        }
        self.peer.wake();
        // Prefetch after the record is published, when this rank would otherwise just wait for the answer.
        self.rings[header.priority as usize].prepare(HEADER_BYTES + len);
        Wrote::All
    }

    #[inline(never)]
    fn write_any(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol, inline: bool) -> Wrote {
        if !inline && !matches!(body, Body::Block(_) | Body::Lost(_)) && !self.stage(header, body, protocol) {
            return Wrote::Part;
        }
        let (len, holder) = (header.len as usize, self.holder.0);
        let in_record = match body {
            Body::Block(_) if len >= LANE.least_eager => size_of::<Offset>(),
            Body::Lost(_) => size_of::<Failure>(),
            _ => len,
        };
        self.push(header, in_record, |rest| match body.take() {
            Body::Block(block) if in_record != len => rest.copy_from_slice(&block.memory.give(holder).to_ne_bytes()),
            Body::Lost(failure) => rest.copy_from_slice(bytemuck::bytes_of(&failure.to_words())),
            inline => inline.copy_into(0, rest),
        })
    }
}

impl Drop for ShmWriter {
    fn drop(&mut self) {
        self.peer.say(LANE_END);
    }
}

impl Writer for ShmWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote {
        let len = header.len as usize;
        let inline = len < LANE.least_eager || (protocol == Protocol::Inline && len <= LANE.most_inline);
        let (&mut Body::Borrowed(bytes), true) = (&mut *body, inline) else {
            return self.write_any(header, body, protocol, inline);
        };
        self.push(header, len, |rest| match bytes.split_first_chunk::<POLLED_BODY>() {
            Some((polled, others)) => {
                rest[POLLED_BODY..].copy_from_slice(others);
                rest[..POLLED_BODY].copy_from_slice(polled);
            }
            None => rest.copy_from_slice(bytes),
        })
    }
}

struct ShmReader {
    rings: [Consumer; RINGS],
    arena: Arc<PeerArena>,
    me: NodeId,
    bell: Doorbell,
    peer: PeerWaker,
    inlet: Inlet,
}

#[cold]
fn malformed(problem: impl std::fmt::Display) -> Box<Error> {
    Error::malformed(problem).into()
}

/// The body of `len` bytes for which a record holds this description.
#[inline(never)]
fn described(arena: &Arc<PeerArena>, me: NodeId, description: &[u8], len: usize) -> Result<Body<'static>, Box<Error>> {
    if let Ok(failure) = Failure::try_from(description) {
        return Ok(Body::Lost(Box::new(MemoryFailure::from_words(bytemuck::cast(failure)))));
    }
    let offset = Offset::try_from(description).map_err(|_| malformed("a frame's length is not its record's"))?;
    let offset = u64::from_ne_bytes(offset);
    // SAFETY: the neighbour has proved the key, and names a block in its ring only to give it away.
    match unsafe { arena.adopt(offset, len) } {
        Ok(block) => Ok(Body::Adopted(block)),
        Err(error) if error.raw_os_error().is_none() => Err(malformed(error)),
        // A block that this rank has no room to map fails only its own frame.
        Err(_) => {
            // SAFETY: as above, and it was not adopted.
            unsafe { arena.discard(offset) };
            let mut failure = MemoryFailure::physical(MemoryKind::Shared, len, None);
            (failure.domain.kind, failure.domain.rank) = (DomainKind::Staging, me.index());
            Ok(Body::Lost(Box::new(failure)))
        }
    }
}

#[inline(never)]
fn deliver_described(inlet: &Inlet, header: &Header, mut body: Body<'_>) -> Result<(), Box<Error>> {
    inlet.deliver(header, &mut body)
}

impl Reader for ShmReader {
    fn is_ready(&self) -> bool {
        self.rings.iter().any(Consumer::is_ready)
    }

    fn arm(&self) {
        self.bell.arm();
    }

    fn disarm(&self) {
        self.bell.disarm();
    }

    fn look_ahead(&self) {
        /// About what a streaming peer writes while the worker skips its rings.
        const LINES: u64 = 8;
        self.rings.iter().filter(|ring| ring.is_ready()).for_each(|ring| ring.look_ahead(LINES));
    }

    fn peek(&self, priority: Priority) -> Option<&[u8]> {
        self.rings[priority as usize].front()
    }

    fn skip(&mut self, priority: Priority) {
        let ring = &mut self.rings[priority as usize];
        if ring.pop(|_| ()).is_ok() && ring.hand_back() {
            self.peer.wake();
        }
    }

    fn read(&mut self, spared: Option<Priority>, expects_more: bool) -> Result<usize> {
        let Self { arena, me, inlet, .. } = self;
        let open = |record: &[u8]| {
            let (head, rest) = record.split_first_chunk().ok_or_else(|| malformed("a frame has no header"))?;
            let header = Header::parse(head, &inlet.limits)?;
            if header.len as usize != rest.len() {
                return deliver_described(inlet, &header, described(arena, *me, rest, header.len as usize)?);
            }
            // A borrowed body needs no drop, but the compiler cannot see that it stays borrowed.
            inlet.deliver(&header, &mut ManuallyDrop::new(Body::Borrowed(rest)))
        };
        // Looking for a second frame fetches a line from the peer's cache, which would hold up the answer to the first.
        let (mut frames, most) = (0, if expects_more { BURST } else { 1 });
        let rings = Priority::ALL.into_iter().zip(&mut self.rings);
        for (_, ring) in rings.filter(|(class, ring)| ring.is_ready() && Some(*class) != spared) {
            let mut left = most;
            while left > 0
                && let Some(result) = ring.pop(open).map_err(|_| Error::malformed("a record runs past its ring"))?
            {
                result.map_err(|error| *error)?;
                left -= 1;
                if left > 0 {
                    ring.prefetch_successor();
                }
            }
            frames += most - left;
            if ring.hand_back() {
                self.peer.wake();
            }
        }
        Ok(frames)
    }
}
