//! Frames that have gone to a network lane are kept until the peer says that it has them.
//!
//! Each frame says so for the peer's frames of its own priority. A frame that does nothing else goes only when much has
//! arrived with nothing going back, or at a tick.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use bytes::Bytes;
use conga_core::selection::Protocol;
use conga_core::wire::{HEADER_BYTES, Header, Priority};

use super::Link;
use super::order::is_before;
use crate::Body;
use crate::lane::Writer;

/// What a peer keeps at one priority beyond that which is still on its way.
const MOST_OWED: usize = 1 << 20;
/// A longer body gets memory of its own, which the lane shares.
const MOST_COPIED: usize = 4 << 10;

/// One priority's frames, oldest first.
#[derive(Default)]
pub(super) struct Unacknowledged {
    /// Each with its body, unless that is in `copies`.
    frames: VecDeque<(Header, Option<Vec<Bytes>>)>,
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
        let header = Header { acknowledged: link.acknowledgement(header.priority), ..*header };
        if header.len as usize <= MOST_COPIED {
            body.parts().iter().for_each(|part| self.copies.extend(*part));
            self.frames.push_back((header, None));
        } else {
            let parts = match body {
                Body::Owned(bytes) => vec![bytes],
                Body::Rope(parts) => parts,
                Body::Block(block) => vec![Bytes::from_owner(block)],
                other => vec![link.memory.copy_of(&other.parts())],
            };
            body = Body::Rope(parts.clone());
            self.frames.push_back((header, Some(parts)));
        }
        lane.write(&header, &mut body, protocol);
        self.forget_before(link.receipts.heard(header.priority));
    }

    #[inline]
    pub fn forget_before(&mut self, sequence: u32) {
        while let Some((header, body)) = self.frames.pop_front_if(|(header, _)| is_before(header.sequence, sequence)) {
            if body.is_none() {
                self.copies.drain(..header.len as usize);
            }
        }
    }

    pub fn take_all(&mut self) -> Vec<(Header, Body<'static>)> {
        let Self { frames, copies } = std::mem::take(self);
        let mut copies = Bytes::from(Vec::from(copies));
        let whole = frames.into_iter().map(|(header, body)| {
            (header, Body::Rope(body.unwrap_or_else(|| vec![copies.split_to(header.len as usize)])))
        });
        whole.collect()
    }

    pub fn shrink(&mut self) {
        self.frames.shrink_to(2 * self.frames.len());
        self.copies.shrink_to(2 * self.copies.len());
    }
}

/// For each priority.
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
        if is_before(self.heard(priority), sequence) {
            self.heard[priority as usize].store(sequence, Relaxed);
        }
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
    /// The number to send as an acknowledgement.
    #[inline]
    pub(super) fn acknowledgement(&self, priority: Priority) -> u32 {
        // Cleared first, so that a frame which this does not cover is still owed.
        self.receipts.owed[priority as usize].swap(0, AcqRel);
        self.order.expected(priority)
    }
}
