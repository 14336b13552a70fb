//! Moves a loan through host memory, for a GPU that cannot map its lender's. The borrower asks the lender's device to
//! read or write a part at a time, so the protocols above lend in one way whatever the two GPUs can do.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use conga_core::limits::CHANNELS;
use conga_core::wire::{Header, Kind, Priority, decode, encode};
use conga_core::{Error, NodeId, Result, Revocation};
use conga_kernels::device::Span;
use conga_transport::{Body, Link};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Device, DeviceLoan, Devices, Input, SERVING, Work};

const PART_BYTES: usize = 2 << 20;

/// What a frame asks or answers is in the low two bits of its token. The rest is the borrower's number for the request.
const READ: u64 = 0;
const WRITE: u64 = 1;
const DONE: u64 = 2;
const FAILED: u64 = 3;

/// The requests that this rank has made to lenders.
#[derive(Default)]
pub(super) struct Relay(Mutex<Requests>);

#[derive(Default)]
struct Requests {
    latest: u64,
    /// The unanswered ones by number, each with its lender.
    waiting: HashMap<u64, (NodeId, oneshot::Sender<Result<Bytes>>)>,
}

impl Relay {
    pub fn fail_lost(&self, loss: impl Fn(NodeId) -> Option<Error>) {
        for (_, (rank, answer)) in self.0.lock().waiting.extract_if(|_, (rank, _)| loss(*rank).is_some()) {
            let _ = answer.send(Err(loss(rank).expect("a rank stays lost")));
        }
    }
}

impl Device {
    async fn request(&self, verb: u64, loan: DeviceLoan, body: Bytes) -> Result<Bytes> {
        let (lender, (answer, answered)) = (self.transport.link(loan.lender as usize)?, oneshot::channel());
        let number = {
            let Requests { latest, waiting } = &mut *self.relay.0.lock();
            *latest += 1;
            waiting.insert(*latest, (lender.id, answer));
            *latest
        };
        let header = Header::new(Kind::Relay, Priority::Bulk, loan.handle.allocation, loan.offset, number << 2 | verb);
        lender.send(header, Body::Owned(body));
        answered.await.map_err(|_| Error::ShutDown { rank: self.transport.id().index() })?
    }

    /// A copy of the loan on this GPU.
    pub(super) async fn fetch(self: Arc<Self>, loan: DeviceLoan) -> Result<Span> {
        let sequence = self.sequence(SERVING, None);
        let copy = sequence.run(Work::Staging(loan.len as usize)).await?.span.expect("no loan is empty");
        let parts = loan.parts(PART_BYTES).map(async |(place, part)| {
            let bytes = self.request(READ, part, Bytes::copy_from_slice(&part.len.to_le_bytes())).await?;
            sequence.run(Work::Scatter(Input::Host(bytes), vec![copy.slice(place)])).await.map(drop)
        });
        all(parts).await.map(|()| copy)
    }

    /// Overwrites the loan with `from`.
    pub(crate) async fn deliver(self: &Arc<Self>, from: Span, loan: DeviceLoan) -> Result<()> {
        let sequence = self.sequence(SERVING, None);
        if let Some(into) = sequence.run(Work::Map(loan)).await?.span {
            return sequence.run(Work::Scatter(Input::Local(from), vec![into])).await.map(drop);
        }
        let parts =
            Vec::from_iter(loan.parts(PART_BYTES).map(|(place, part)| {
                let (sequence, from) = (&sequence, from.slice(place));
                async move {
                    self.request(WRITE, part, sequence.run(Work::Download(vec![from])).await?.bytes).await.map(drop)
                }
            }));
        all(parts).await
    }
}

/// Runs the parts a few at a time, and returns the first error. All of them run to their end, since the lender may be
/// told afterwards that nothing touches its memory any more.
async fn all(parts: impl IntoIterator<Item = impl Future<Output = Result<()>>>) -> Result<()> {
    let (mut outcomes, mut first) = (stream::iter(parts).buffer_unordered(CHANNELS), Ok(()));
    while let Some(outcome) = outcomes.next().await {
        first = first.and(outcome);
    }
    first
}

impl Devices {
    pub(crate) fn relayed(&self, peer: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()> {
        let (number, verb, body) = (header.token >> 2, header.token & 3, body.arrive().map(|(bytes, _)| bytes));
        if let DONE | FAILED = verb {
            let outcome = match body {
                Ok(bytes) if verb == FAILED => Err(match decode(&bytes)? {
                    Revocation::OutOfMemory { failure } => failure.into(),
                    cause => Error::System { problem: Revocation::to_string(&cause) },
                }),
                body => body.map_err(Error::from),
            };
            if let Some((_, answer)) = self.relay.0.lock().waiting.remove(&number).filter(|(rank, _)| *rank == peer.id)
            {
                let _ = answer.send(outcome);
            }
            return Ok(());
        }
        let (me, borrower) = (self.transport.id().index(), peer.clone());
        let answer = move |outcome: Result<Bytes>| {
            let failed = |error| (FAILED, Bytes::copy_from_slice(&encode(&Revocation::caused_by(me, &error))));
            let (verb, body) = outcome.map_or_else(failed, |bytes| (DONE, bytes));
            borrower.send(Header::new(Kind::Relay, Priority::Bulk, 0, 0, number << 2 | verb), Body::Owned(body));
        };
        match body.map_err(Error::from).and_then(|body| self.work_for(peer.id, header, body)) {
            Ok((device, work)) => {
                device.sequence(SERVING, None).submit(work, move |done| answer(done.map(|done| done.bytes)))
            }
            Err(error) => answer(Err(error)),
        }
        Ok(())
    }

    fn work_for(&self, borrower: NodeId, header: &Header, body: Bytes) -> Result<(Arc<Device>, Work)> {
        let lent = |device: Arc<Device>| device.loans.lent_to(header.target, borrower).zip(Some(device));
        let (whole, device) =
            self.all().into_iter().find_map(lent).ok_or_else(|| Error::invalid("its loan has ended"))?;
        let is_read = header.token & 3 == READ;
        let len = if is_read { body[..].try_into().map_or(u64::MAX, u64::from_le_bytes) } else { body.len() as u64 };
        let end = header.tag.checked_add(len).filter(|end| *end <= whole.len() as u64 && len <= PART_BYTES as u64);
        let part = whole
            .slice(header.tag as usize..end.ok_or_else(|| Error::malformed("a part lies outside its loan"))? as usize);
        Ok((device, if is_read { Work::Download(vec![part]) } else { Work::Scatter(Input::Host(body), vec![part]) }))
    }
}
