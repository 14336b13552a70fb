//! The steps of a transfer that wait for a GPU.
//!
//! Between two GPU buffers on one host, the receive pulls loans, one at a time. Otherwise pieces are staged.

use std::sync::Arc;

use bytes::Bytes;
use conga_core::wire::{Header, Kind, LENT_PIECE};
use conga_core::{Error, Result};
use conga_transport::loan::{self, Unread};
use conga_transport::{Body, Link};

use super::matcher::TagMatcher;
use super::parts::{Gpu, Parts};
use super::receiving::Envelope;
use crate::device::{DeviceLoan, Input, STAGING_BYTES, Work, WorkOutput};

/// The most pinned memory that one step of a download uses.
const DOWNLOAD_BYTES: usize = 8 << 20;
/// Each loan may cost a context switch on the GPU, so buffers shorter than this are gathered into one loan.
const LEAST_LOAN: usize = 1 << 20;

type Downloaded = Box<dyn FnOnce(&mut TagMatcher, Result<Bytes>) + Send>;

impl TagMatcher {
    fn after(&self, gpu: &Arc<Gpu>, work: Work, then: impl FnOnce(&mut Self, Result<WorkOutput>) + Send + 'static) {
        let (owner, checked) = (self.owner.clone(), gpu.clone());
        gpu.sequence.submit(work, move |product| {
            if let Some(transfers) = owner.upgrade() {
                transfers.drive(|matcher| then(matcher, checked.check().and(product)));
            }
        });
    }

    #[inline]
    pub fn gpu_of(&self, receive: u64) -> Option<&Arc<Gpu>> {
        self.receiving(receive)?.parts.as_ref()?.gpu()
    }

    /// Calls `then` once the writes so far have reached the receive's buffers, which on a GPU is later. The receive may
    /// be gone by then.
    #[inline]
    pub fn once_written(&mut self, number: u64, arrival: u64, then: impl FnOnce(&mut Self) + Send + 'static) {
        let Some(gpu) = self.gpu_of(number) else {
            return then(self);
        };
        self.after(gpu, Work::Fold(None), move |matcher, written| {
            if let Some(error) = written.err().filter(|_| matcher.is_taking(number, arrival)) {
                matcher.abort(arrival, error);
            }
            then(matcher);
        });
    }

    /// Fills `room` from the front of buffers on a GPU.
    pub fn download(&self, parts: Parts, room: Vec<u8>, then: impl FnOnce(&mut Self, Result<Bytes>) + Send + 'static) {
        self.download_from(0, parts, room, Box::new(then));
    }

    fn download_from(&self, start: usize, mut parts: Parts, mut room: Vec<u8>, then: Downloaded) {
        let (gpu, end) = (parts.gpu().expect("they are on a GPU").clone(), room.len().min(start + DOWNLOAD_BYTES));
        self.after(&gpu, Work::Download(parts.spans(start..end)), move |matcher, product| {
            match product.map(|product| room[start..end].copy_from_slice(&product.bytes)) {
                Ok(()) if end < room.len() => matcher.download_from(end, parts, room, then),
                done => then(matcher, done.map(|()| room.into())),
            }
        });
    }

    /// Answers a pull with `answer` once the piece is downloaded or can be lent.
    pub fn export(&mut self, number: u64, answer: Header) {
        let send = self.sends.get_mut(&number).expect("the pull was checked");
        let (gpu, to) = (send.parts.gpu().expect("it is on a GPU").clone(), send.to.clone());
        let (start, bytes, lends) =
            ((answer.tag & !LENT_PIECE) as usize, send.contents.bytes, answer.tag & LENT_PIECE != 0);
        let spans = send.parts.spans(start..bytes.min(start + if lends { STAGING_BYTES } else { send.piece_bytes }));
        let rest = lends.then(|| send.parts.first_span(start)).flatten();
        let own = rest.filter(|span| spans.len() == 1 || span.len() >= LEAST_LOAN);
        let loan = own.and_then(|span| gpu.sequence.device.lend(&span, to.id));
        let work = match (lends, loan) {
            (true, Some(_)) => Work::Fold(None),
            (true, None) => Work::Snapshot(spans),
            (false, _) => Work::Download(spans),
        };
        let ticket = if lends { send.parts.loan.ticket(&to.memory.arena) } else { Ok(0) };
        // The receiver has finished with the last loan.
        send.snapshot = None;
        self.after(&gpu.clone(), work, move |matcher, product| {
            let product = product.and_then(|product| Ok((product, ticket?)));
            match (product, matcher.sends.get_mut(&number).filter(|send| !send.withdrawn)) {
                (Ok((WorkOutput { span, bytes }, ticket)), Some(send)) => {
                    let loan = loan.or_else(|| gpu.sequence.device.lend(span.as_ref()?, to.id));
                    let loan = loan.map(|loan| DeviceLoan { ticket, ..loan });
                    send.snapshot = span;
                    to.send(
                        answer,
                        loan.as_ref().map_or(Body::Owned(bytes), |loan| Body::Borrowed(bytemuck::bytes_of(loan))),
                    );
                }
                (product, _) => {
                    to.send(answer, Body::EMPTY);
                    if let Err(error) = product {
                        matcher.resolve(number, Err(error));
                    }
                    matcher.withdraw(number);
                }
            }
        });
    }

    pub fn pull_loan(&mut self, number: u64) {
        let (Some(receiving), Some(arrival)) = (self.receiving(number), self.arrival_of(number)) else { return };
        let (start, Envelope { priority, offer, .. }) = (receiving.done as u64 | LENT_PIECE, arrival.envelope);
        arrival.link.send(Header::new(Kind::ClearToSend, priority, offer.send, start, number), Body::EMPTY);
    }

    pub fn lent(&mut self, peer: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()> {
        let number = header.target;
        // An empty answer is to a send that is withdrawn, and the notice of that is on its way.
        let Some(arrival) = self.arrival_of(number).filter(|_| header.len > 0) else { return Ok(()) };
        let (bytes, expected) = (arrival.envelope.bytes, arrival.link.id == peer.id && peer.is_near());
        let loan = bytemuck::try_pod_read_unaligned::<DeviceLoan>(&body.arrive()?.0).ok().filter(|_| expected);
        let receiving = self.calls.waiting(number).and_then(Option::as_mut).expect("it has an arrival");
        let parts = receiving.parts.as_mut().filter(|parts| parts.gpu().is_some());
        let loan = loan.filter(|loan| (1..=(bytes - receiving.done) as u64).contains(&loan.len));
        let (Some(parts), Some(loan), Some(arrival)) = (parts, loan, receiving.arrival) else {
            return Err(Error::malformed("a loan is not the one that was pulled"));
        };
        let from = match peer.borrow(loan.ticket) {
            Ok(from) => from,
            Err(Unread::Revoked) => return Ok(()),
            Err(Unread::Failed(error)) => return Err(error),
        };
        loan.parts(STAGING_BYTES)
            .for_each(|(place, part)| parts.copy_on_gpu(receiving.done + place.start, Input::Lent(part)));
        receiving.done += loan.len as usize;
        let (is_last, gpu) = (receiving.done == bytes, parts.gpu().expect("it was checked").clone());
        self.after(&gpu, Work::Fold(None), move |matcher, written| match loan::check([&from], written) {
            Ok(_) if is_last => matcher.complete(number, arrival),
            Ok(_) => matcher.pull_loan(number),
            Err(Unread::Failed(error)) if matcher.is_taking(number, arrival) => matcher.abort(arrival, error),
            Err(_) => {}
        });
        Ok(())
    }
}
