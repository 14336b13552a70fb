//! Requests as they wait to be sent: packed into the parts of their stream.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::limits::SLICE_BYTES;
use crate::selection::Lane;
use crate::wire::window::{PACKED_BYTES, REQUEST_BYTES, Request};
use crate::wire::{Priority, aligned_copy};

/// Nothing is added to a part that is longer than this, so that it always fits an inline frame.
pub const FULL_BYTES: usize = Lane::Shm.capabilities().most_inline - PACKED_BYTES - REQUEST_BYTES;

pub enum Outgoing<X> {
    /// Its cost includes what the requests fetch, so that credit bounds their replies too.
    Packed {
        bytes: Vec<u8>,
        priority: Priority,
        cost: usize,
    },
    Body(Bytes, Priority),
    /// A piece of the operation with this number. The queue's owner makes its requests when it reaches the front.
    InTurn(u64, Box<X>),
}

/// Requests that are being added to a queue.
pub struct Batch<'a, X> {
    out: &'a mut VecDeque<Outgoing<X>>,
    priority: Priority,
    bytes: usize,
}

impl<X> Batch<'_, X> {
    /// Returns how many bytes `build` added to `out`.
    #[inline]
    pub(super) fn add_to(
        out: &mut VecDeque<Outgoing<X>>,
        priority: Priority,
        build: impl FnOnce(&mut Batch<'_, X>),
    ) -> usize {
        let mut batch = Batch { out, priority, bytes: 0 };
        build(&mut batch);
        batch.bytes
    }

    #[inline]
    pub fn push(&mut self, request: &Request, body: &[u8]) {
        let has_room = match self.out.back() {
            Some(Outgoing::Packed { bytes, cost, .. }) => bytes.len() <= FULL_BYTES && *cost < SLICE_BYTES,
            _ => false,
        };
        if !has_room {
            self.out.push_back(Outgoing::Packed { bytes: Vec::new(), priority: self.priority, cost: 0 });
        }
        let Some(Outgoing::Packed { bytes, priority, cost }) = self.out.back_mut() else {
            unreachable!("one was just added")
        };
        let before = bytes.len();
        let is_packed = request.write(body, bytes);
        let fetched = if request.verb.fetches() && !request.lent { request.bytes as usize } else { 0 };
        *cost += bytes.len() - before + fetched;
        *priority = std::cmp::min_by_key(*priority, self.priority, |priority| *priority as u8);
        self.bytes += bytes.len() - before;
        if !is_packed {
            self.out.push_back(Outgoing::Body(aligned_copy(body), self.priority));
            self.bytes += body.len();
        }
    }

    /// Builds requests outside any queue, for `append`. Also returns their bytes.
    pub fn apart(priority: Priority, build: impl FnOnce(&mut Batch<'_, X>)) -> (VecDeque<Outgoing<X>>, usize) {
        let mut requests = VecDeque::new();
        let bytes = Self::add_to(&mut requests, priority, build);
        (requests, bytes)
    }

    pub fn append(&mut self, (requests, bytes): (VecDeque<Outgoing<X>>, usize)) {
        self.out.extend(requests);
        self.bytes += bytes;
    }

    /// Adds an [`Outgoing::InTurn`], which counts as `bytes` of the backlog.
    pub fn in_turn(&mut self, operation: u64, part: X, bytes: usize) {
        self.out.push_back(Outgoing::InTurn(operation, Box::new(part)));
        self.bytes += bytes;
    }
}
