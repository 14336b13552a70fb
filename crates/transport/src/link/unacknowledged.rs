//! Frames that have gone to a network lane are kept until the peer says that it has them.
//!
//! Each frame [acknowledges](Header::acknowledges) the peer's frames of one priority. A frame that only acknowledges is
//! sent at a tick, or when much has arrived with nothing going back.
//!
//! A large body that lies in a call's buffer is not copied for that. The call has a [`Hold`] on it, and it is copied
//! only if the call needs the memory back before the acknowledgement has come.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use bytes::Bytes;
use conga_core::limits::{BUFFERED_SEND_BYTES, LONGEST_PIECE};
use conga_core::path::Direction;
use conga_core::selection::Protocol;
use conga_core::wire::{HEADER_BYTES, Header, Priority};

use super::Link;
use super::order::is_before;
use crate::Body;
use crate::lane::{CardAccess, Writer};

/// After this many bytes have arrived at one priority, they are acknowledged at once, so that the peer can free them.
/// It is more than the longest piece, since the answer to one usually acknowledges it.
const MOST_OWED: usize = LONGEST_PIECE * 3 / 2;
/// A longer body gets memory of its own, which the lane shares.
const MOST_COPIED: usize = 4 << 10;

enum Kept {
    /// The body is in `Unacknowledged::copies`.
    Copied,
    Owned(Vec<Bytes>),
    /// At these addresses, for as long as its `Hold` lives.
    Held(Range<usize>),
}

impl Kept {
    /// Replaces a held body with a copy. Call it under the lock of the queues that it is in.
    fn own(&mut self, link: &Link) {
        if let Self::Held(at) = self {
            // SAFETY: the memory is unchanged while its `Hold` lives, whose drop takes that lock and ends this state.
            let bytes = unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(at.start), at.len()) };
            *self = Self::Owned(vec![link.memory.copy_of(&[bytes])]);
        }
    }
}

/// The link may read a frame's body where it lay when it was sent, until this is dropped.
pub(super) struct Hold {
    link: Arc<Link>,
    priority: Priority,
    sequence: u32,
    pub at: Range<usize>,
    access: Option<Box<dyn CardAccess>>,
}

impl Hold {
    pub fn is_acknowledged(&self) -> bool {
        is_before(self.sequence, self.link.receipts.heard(self.priority))
    }

    /// Counts the frame as acknowledged, when the peer has shown in some other way that it has it.
    pub fn acknowledge(&self) {
        self.link.receipts.hear(self.priority, self.sequence.wrapping_add(1));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // This may wait for a card, so the link is not locked yet.
        self.access = None;
        let mut queues = self.link.queues.lock();
        let sent = queues.sent(self.priority);
        sent.forget_acknowledged(&self.link, self.priority);
        let index = sent.frames.partition_point(|(header, _)| is_before(header.sequence, self.sequence));
        if let Some((_, body)) = sent.frames.get_mut(index).filter(|(header, _)| header.sequence == self.sequence) {
            body.own(&self.link);
        }
    }
}

/// One priority's frames, oldest first.
#[derive(Default)]
pub(super) struct Unacknowledged {
    frames: VecDeque<(Header, Kept)>,
    copies: VecDeque<u8>,
}

impl Unacknowledged {
    #[inline(never)]
    pub fn write(
        &mut self,
        link: &Link,
        lane: &mut dyn Writer,
        header: &Header,
        mut body: Body<'_>,
        protocol: Protocol,
    ) {
        let (header, len) = (acknowledging(link, header), header.len as usize);
        let kept = match body {
            _ if len <= MOST_COPIED => {
                body.parts().iter().for_each(|part| self.copies.extend(*part));
                lane.write(&header, &mut body, protocol);
                Kept::Copied
            }
            // An idle lane takes it whole, so the copy is made while it is on its way.
            Body::Borrowed(bytes) if len <= BUFFERED_SEND_BYTES && lane.writes_at_once() && self.is_settled(link) => {
                lane.write(&header, &mut body, protocol);
                Kept::Owned(vec![link.memory.copy_of(&[bytes])])
            }
            _ => {
                let parts = match body {
                    Body::Owned(bytes) => vec![bytes],
                    Body::Rope(parts) => parts,
                    Body::Block(block) => vec![Bytes::from_owner(block)],
                    other => vec![link.memory.copy_of(&other.parts())],
                };
                lane.write(&header, &mut Body::Rope(parts.clone()), protocol);
                Kept::Owned(parts)
            }
        };
        self.keep(link, header, kept);
        link.note_urgency(&header);
    }

    /// # Safety
    /// `bytes` must stay as they are until the result is dropped, and that must not be forgotten.
    pub unsafe fn write_held(
        &mut self,
        link: &Arc<Link>,
        lane: &mut dyn Writer,
        header: &Header,
        bytes: &[u8],
        protocol: Protocol,
    ) -> Hold {
        let (header, start) = (acknowledging(link, header), bytes.as_ptr().expose_provenance());
        let at = start..start + bytes.len();
        // SAFETY: the caller's promise, and the hold owns the result.
        let access = unsafe { lane.write_held(&header, bytes, protocol) };
        self.keep(link, header, Kept::Held(at.clone()));
        Hold { link: link.clone(), priority: header.priority, sequence: header.sequence, at, access }
    }

    #[inline(always)]
    fn keep(&mut self, link: &Link, header: Header, kept: Kept) {
        self.frames.push_back((header, kept));
        self.forget_acknowledged(link, header.priority);
    }

    /// Whether the peer has acknowledged everything.
    fn is_settled(&self, link: &Link) -> bool {
        self.frames.back().is_none_or(|(last, _)| is_before(last.sequence, link.receipts.heard(last.priority)))
    }

    #[inline]
    pub fn forget_acknowledged(&mut self, link: &Link, priority: Priority) {
        let (heard, mut copied_bytes, mut large_bytes) = (link.receipts.heard(priority), 0, 0);
        while let Some((header, body)) = self.frames.pop_front_if(|(header, _)| is_before(header.sequence, heard)) {
            match body {
                Kept::Copied => copied_bytes += header.len as usize,
                _ => large_bytes += header.len as usize,
            }
        }
        if copied_bytes > 0 {
            self.copies.drain(..copied_bytes);
        }
        if large_bytes > 0 {
            link.carried(Direction::Sent, large_bytes);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn take_all(&mut self, link: &Link) -> Vec<(Header, Body<'static>)> {
        let Self { frames, copies } = std::mem::take(self);
        let mut copies = Bytes::from(Vec::from(copies));
        let whole = frames.into_iter().map(|(header, mut body)| {
            body.own(link);
            let Kept::Owned(parts) = body else {
                return (header, Body::Rope(vec![copies.split_to(header.len as usize)]));
            };
            (header, Body::Rope(parts))
        });
        whole.collect()
    }

    pub fn shrink(&mut self) {
        self.frames.shrink_to(2 * self.frames.len());
        self.copies.shrink_to(2 * self.copies.len());
    }
}

#[inline(always)]
fn acknowledging(link: &Link, header: &Header) -> Header {
    Header { acknowledged: link.acknowledgement(header.acknowledges()), ..*header }
}

/// The state of acknowledgements in both directions, for each priority.
#[derive(Default)]
pub(super) struct Receipts {
    /// The first frame that the peer has not acknowledged.
    heard: [AtomicU32; 3],
    /// The bytes that have arrived since this rank last acknowledged.
    owed: [AtomicUsize; 3],
}

impl Receipts {
    #[inline]
    pub fn heard(&self, priority: Priority) -> u32 {
        self.heard[priority as usize].load(Relaxed)
    }

    /// A later acknowledgement may have come first, by another lane.
    #[inline]
    pub fn hear(&self, priority: Priority, sequence: u32) {
        let later = |heard| is_before(heard, sequence).then_some(sequence);
        let _ = self.heard[priority as usize].fetch_update(Relaxed, Relaxed, later);
    }

    pub fn is_owed(&self) -> bool {
        self.owed.iter().any(|owed| owed.load(Relaxed) > 0)
    }

    /// Counts a frame that has been put in order. Returns whether it is time to acknowledge.
    #[inline]
    pub fn owe(&self, header: &Header) -> bool {
        let cost = 2 * HEADER_BYTES + header.len as usize;
        self.owed[header.priority as usize].fetch_add(cost, AcqRel) + cost >= MOST_OWED
    }
}

impl Link {
    /// The peer's first frame that has not arrived.
    #[inline]
    pub(crate) fn expected(&self, priority: Priority) -> u32 {
        self.order.expected(priority)
    }

    /// Records the peer's acknowledgement, for a lane that carries it outside the frames' headers.
    #[inline]
    pub(crate) fn hear(&self, priority: Priority, expected: u32) {
        self.receipts.hear(priority, expected);
    }

    /// The number to send as an acknowledgement.
    #[inline]
    pub(super) fn acknowledgement(&self, priority: Priority) -> u32 {
        // Cleared first, so that a frame which this does not cover is still owed.
        let owed = &self.receipts.owed[priority as usize];
        if owed.load(Relaxed) > 0 {
            owed.swap(0, AcqRel);
        }
        self.order.expected(priority)
    }
}
