//! Frames that wait for a network lane, as a byte stream. Credits bound it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use conga_core::selection::Protocol;
use conga_core::wire::{HEADER_BYTES, Header};

use crate::Body;
use crate::memory::RankMemory;

/// Small frames are gathered up to this, so that no chunk has to be moved as it grows.
const TAIL_BYTES: usize = 32 << 10;

pub(super) struct Batch {
    memory: Arc<RankMemory>,
    chunks: VecDeque<Bytes>,
    /// Follows `chunks`.
    tail: Vec<u8>,
}

impl Batch {
    pub fn new(memory: Arc<RankMemory>) -> Self {
        Self { memory, chunks: VecDeque::new(), tail: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty() && self.tail.is_empty()
    }

    pub fn len(&self) -> usize {
        self.tail.len() + self.chunks.iter().map(Bytes::len).sum::<usize>()
    }

    /// Adds a frame, except for its first `sent` bytes.
    pub fn push(&mut self, header: &Header, body: Body<'_>, protocol: Protocol, sent: usize) {
        let unsent_bytes = (header.len as usize + HEADER_BYTES).saturating_sub(sent);
        if let (Body::Borrowed(bytes), 0, ..TAIL_BYTES) = (&body, sent, self.tail.len() + unsent_bytes) {
            self.tail.reserve(unsent_bytes);
            self.tail.extend_from_slice(&header.to_bytes());
            return self.tail.extend_from_slice(bytes);
        } else if unsent_bytes == 0 {
            return;
        }
        self.tail.extend_from_slice(&header.to_bytes()[sent.min(HEADER_BYTES)..]);
        let mut skip = sent.saturating_sub(HEADER_BYTES);
        let mut unsent = |len: usize| {
            let start = skip.min(len);
            skip -= start;
            start..len
        };
        match body {
            Body::Rope(parts) if protocol != Protocol::Inline => {
                parts.iter().for_each(|part| self.push_owned(part.slice(unsent(part.len()))));
            }
            Body::Owned(bytes) if protocol != Protocol::Inline => self.push_owned(bytes.slice(unsent(bytes.len()))),
            // A large copy goes to the arena, since the heap would give its pages back and fault them in again.
            Body::Borrowed(bytes) if unsent_bytes >= TAIL_BYTES => {
                self.push_owned(self.memory.copy_of(&[&bytes[unsent(bytes.len())]]));
            }
            copied => {
                self.tail.reserve(unsent_bytes);
                copied.parts().iter().for_each(|part| self.tail.extend_from_slice(&part[unsent(part.len())]));
            }
        }
        if self.tail.len() >= TAIL_BYTES {
            self.seal();
        }
    }

    fn push_owned(&mut self, part: Bytes) {
        if part.len() <= 4 * HEADER_BYTES {
            self.tail.extend_from_slice(&part);
        } else {
            self.seal();
            self.chunks.push_back(part);
        }
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push_back(self.memory.staged(std::mem::take(&mut self.tail)));
        }
    }

    /// Whether any of the memory at these addresses waits here.
    pub fn holds(&self, at: &Range<usize>) -> bool {
        self.chunks.iter().any(|chunk| at.contains(&chunk.as_ptr().addr()))
    }

    /// Replaces what waits here of the memory at these addresses with a copy.
    pub fn release(&mut self, at: &Range<usize>) {
        for chunk in self.chunks.iter_mut().filter(|chunk| at.contains(&chunk.as_ptr().addr())) {
            *chunk = self.memory.copy_of(&[chunk]);
        }
    }

    /// Everything, for the lane to take from the front.
    pub fn chunks(&mut self) -> &mut VecDeque<Bytes> {
        self.seal();
        &mut self.chunks
    }

    /// Drops `sent` bytes from the front of the `chunks`.
    pub fn advance(&mut self, mut sent: usize) {
        while let Some(chunk) = self.chunks.front_mut().filter(|_| sent > 0) {
            let part = sent.min(chunk.len());
            chunk.advance(part);
            sent -= part;
            if chunk.is_empty() {
                self.chunks.pop_front();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use conga_core::wire::{Kind, Priority};

    use super::*;
    use crate::Settings;

    #[test]
    fn released_memory_is_no_longer_read_and_the_stream_is_unchanged() {
        let mut batch = Batch::new(Arc::new(RankMemory::new(&Settings::default()).unwrap()));
        let bodies = [1, 2].map(|seed| (0..50_001).map(|index| (seed * index % 251) as u8).collect::<Bytes>());
        let header = Header { len: 50_001, ..Header::new(Kind::Piece, Priority::Bulk, 1, 2, 3) };
        let [first, second] = bodies.each_ref().map(|body| body.as_ptr().addr()..body.as_ptr().addr() + body.len());
        bodies.iter().for_each(|body| batch.push(&header, Body::Owned(body.clone()), Protocol::Eager, 0));
        batch.advance(1234);
        assert!(batch.holds(&first) && batch.holds(&second));
        batch.release(&first);
        assert!(!batch.holds(&first) && batch.holds(&second));
        let whole = [&header.to_bytes()[..], &bodies[0], &header.to_bytes(), &bodies[1]].concat();
        assert_eq!(batch.chunks().make_contiguous().concat(), whole[1234..]);
    }
}
