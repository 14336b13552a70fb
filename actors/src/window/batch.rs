//! Requests as they wait on a link: packed into runs of about a slice.

use std::collections::VecDeque;

use conga_core::limits::SLICE_BYTES;
use conga_core::wire::window::{REQUEST_BYTES, Request};

use super::on_device::Export;

pub(super) enum Outgoing {
    Requests(Vec<u8>),
    /// An operation on GPU memory, whose requests are made in their turn.
    Export(u64, Box<Export>),
}

impl Outgoing {
    /// Without their bodies. An export counts as one.
    pub fn requests(&self) -> impl Iterator<Item = Request> {
        let (mut bytes, export) = match self {
            Self::Requests(bytes) => (&bytes[..], None),
            Self::Export(_, export) => (&[][..], Some(export.request)),
        };
        let packed = std::iter::from_fn(move || {
            let (request, len) = Request::parse(bytes.first_chunk()?).expect("this rank wrote it");
            bytes = &bytes[REQUEST_BYTES + len..];
            Some(request)
        });
        packed.chain(export)
    }
}

/// Requests that are being added to a link.
pub(super) struct Batch<'a> {
    out: &'a mut VecDeque<Outgoing>,
    bytes: usize,
}

impl Batch<'_> {
    /// Returns how many bytes `build` added to `out`.
    #[inline]
    pub fn add_to(out: &mut VecDeque<Outgoing>, build: impl FnOnce(&mut Batch<'_>)) -> usize {
        let mut batch = Batch { out, bytes: 0 };
        build(&mut batch);
        batch.bytes
    }

    #[inline]
    pub fn push(&mut self, request: &Request, body: &[u8]) {
        if !matches!(self.out.back(), Some(Outgoing::Requests(last)) if last.len() + body.len() < SLICE_BYTES) {
            self.out.push_back(Outgoing::Requests(Vec::new()));
        }
        let Some(Outgoing::Requests(last)) = self.out.back_mut() else { unreachable!("one was just added") };
        let before = last.len();
        request.write(body, last);
        self.bytes += last.len() - before;
    }

    pub fn apart(build: impl FnOnce(&mut Batch<'_>)) -> (VecDeque<Outgoing>, usize) {
        let mut requests = VecDeque::new();
        let bytes = Self::add_to(&mut requests, build);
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
