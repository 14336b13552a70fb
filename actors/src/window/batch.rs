//! Requests as they wait to be sent: packed into the parts of their stream.

use std::collections::VecDeque;

use bytes::Bytes;
use conga_core::limits::SLICE_BYTES;
use conga_core::wire::window::Request;
use conga_core::wire::{Priority, aligned_copy};

use super::on_device::Export;
use super::stream::FULL_BYTES;

pub(super) enum Outgoing {
    /// Its cost includes what the requests fetch, so that credit bounds their replies too.
    Packed {
        bytes: Vec<u8>,
        priority: Priority,
        cost: usize,
    },
    Body(Bytes, Priority),
    /// An operation on GPU memory, whose requests are made in their turn.
    Export(u64, Box<Export>),
}

/// Requests that are being added to a queue.
pub(super) struct Batch<'a> {
    out: &'a mut VecDeque<Outgoing>,
    priority: Priority,
    bytes: usize,
}

impl Batch<'_> {
    /// Returns how many bytes `build` added to `out`.
    #[inline]
    pub fn add_to(out: &mut VecDeque<Outgoing>, priority: Priority, build: impl FnOnce(&mut Batch<'_>)) -> usize {
        let mut batch = Batch { out, priority, bytes: 0 };
        build(&mut batch);
        batch.bytes
    }

    #[inline]
    pub fn push(&mut self, request: &Request, body: &[u8]) {
        if !matches!(self.out.back(), Some(Outgoing::Packed { bytes, cost, .. }) if bytes.len() <= FULL_BYTES && *cost < SLICE_BYTES)
        {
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

    pub fn apart(priority: Priority, build: impl FnOnce(&mut Batch<'_>)) -> (VecDeque<Outgoing>, usize) {
        let mut requests = VecDeque::new();
        let bytes = Self::add_to(&mut requests, priority, build);
        (requests, bytes)
    }

    pub fn append(&mut self, (requests, bytes): (VecDeque<Outgoing>, usize)) {
        self.out.extend(requests);
        self.bytes += bytes;
    }

    pub fn export(&mut self, operation: u64, export: Export) {
        self.out.push_back(Outgoing::Export(operation, Box::new(export)));
    }
}
