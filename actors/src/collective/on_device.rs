//! A call's sends and folds when its buffers are on a GPU: tasks for the device actor, which finish later.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use conga_core::choreography::{self, Buffer};
use conga_core::limits::{self, INTERNAL_FRAME_BYTES};
use conga_core::memory::MemoryKind;
use conga_core::selection::Protocol;
use conga_core::wire::TransferMode;
use conga_core::{Error, Result};
use conga_kernels::device::{Kernel, Span};
use conga_transport::loan::{self, Lending, Unread};
use conga_transport::{Body, Link};

use super::channel::Offer;
use super::exchange::describe;
use super::layout::{Region, stage};
use super::run::{FoldSource, Task};
use super::{Group, Operands, OwnOp};
use crate::device::{Device, DeviceLoan, Input, Product, Work};

/// What a finished task was for.
pub(super) enum Finished {
    Prepared(Option<Span>),
    Folded,
    /// A fold, one of whose loans was revoked.
    Revoked,
    Exported(Offer<'static>),
}

pub(super) struct OnDevice {
    device: Arc<Device>,
    group: Weak<Group>,
    kernel: Option<Kernel>,
    /// Set once the user's streams have reached the call.
    scratch: Option<Option<Span>>,
    /// Tasks that have not finished.
    pub tasks: usize,
}

impl OnDevice {
    pub fn new(device: Arc<Device>, group: Weak<Group>, own: Option<Arc<OwnOp>>) -> Result<Box<Self>> {
        let lacking = || Error::invalid("this operation has no kernel, so it takes host memory only");
        let kernel = own.map(|own| own.kernel.clone().ok_or_else(lacking)).transpose()?;
        Ok(Box::new(Self { device, group, kernel, scratch: None, tasks: 0 }))
    }

    pub fn is_ready(&self) -> bool {
        self.scratch.is_some()
    }

    pub fn prepared(&mut self, scratch: Option<Span>) {
        self.scratch = Some(scratch);
    }

    fn submit(&mut self, channel: usize, work: Work, finished: impl FnOnce(Product) -> Finished + Send + 'static) {
        self.submit_with(channel, work, |product| product.map(finished));
    }

    fn submit_with(
        &mut self,
        channel: usize,
        work: Work,
        finished: impl FnOnce(Result<Product>) -> Result<Finished> + Send + 'static,
    ) {
        let (group, is_fold) = (self.group.clone(), matches!(work, Work::Fold(_)));
        self.tasks += 1;
        self.device.submit(channel, work, move |product| {
            if let Some(group) = group.upgrade() {
                group.task_finished(channel, is_fold, finished(product));
            }
        });
    }

    fn span(&self, operands: &Operands, region: &Region) -> Span {
        let whole = match region.buffer {
            Buffer::Input => operands.input.device.as_ref().map(|memory| &memory.span),
            Buffer::Output => operands.output.device.as_ref().map(|memory| &memory.span),
            Buffer::Scratch => self.scratch.as_ref().and_then(Option::as_ref),
        };
        whole.expect("a plan uses only buffers that the call has").slice(region.bytes.clone())
    }

    pub fn prepare(&mut self, operands: &Operands, scratch_bytes: usize) {
        let memories = [&operands.input.device, &operands.output.device].into_iter().flatten();
        let fences = memories.map(|memory| memory.ready.clone()).collect();
        self.submit(0, Work::Prepare { fences, scratch_bytes }, |product| Finished::Prepared(product.span));
    }

    /// A piece that can go at once, or `None` if the device first has to make it.
    pub fn offer<'a>(
        &mut self,
        (operands, lending): (&Operands, &mut Lending),
        region: &Region,
        peer: &Link,
        send: &choreography::Send,
        channel: usize,
        room: &'a mut [u8],
    ) -> Result<Option<Offer<'a>>> {
        if region.bytes.is_empty() {
            return Ok(Some(Offer::new(TransferMode::Buffered, Body::EMPTY)));
        }
        let (span, to, device) = (self.span(operands, region), peer.id, self.device.clone());
        let route = peer.route(send.operation, MemoryKind::Device, span.len());
        if route.is_none_or(|route| route.protocol == Protocol::Streamed) {
            limits::check(
                "bytes staged at once; try CONGA_LANES=quic on every rank",
                INTERNAL_FRAME_BYTES,
                span.len(),
            )?;
            self.submit(channel, Work::Download(vec![span]), move |product| {
                Finished::Exported(Offer { route, ..Offer::new(TransferMode::Buffered, Body::Owned(product.bytes)) })
            });
            return Ok(None);
        }
        let ticket = lending.ticket(&peer.memory.arena)?;
        if let Some(loan) = (!send.snapshot).then(|| device.lend(&span, to)).flatten() {
            let body = describe(DeviceLoan { writable: send.writable.into(), ticket, ..loan }, room);
            return Ok(Some(Offer { writable: send.writable, ..Offer::new(TransferMode::DeviceLoan, body) }));
        } else {
            self.submit(channel, Work::Snapshot(vec![span]), move |product| {
                let loan = product.span.as_ref().and_then(|span| device.lend(span, to)).expect("snapshots can be lent");
                let body = Body::Owned(Bytes::copy_from_slice(bytemuck::bytes_of(&DeviceLoan { ticket, ..loan })));
                Finished::Exported(Offer { snapshot: product.span, ..Offer::new(TransferMode::DeviceLoan, body) })
            });
        }
        Ok(None)
    }

    /// Returns the sends that the fold itself delivers, by writing its result into the loans that it reads.
    /// That spares each lender a copy, and a turn on a GPU that they share.
    pub fn fold(&mut self, operands: &Operands, task: &Task<'_>, channel: usize) -> Result<Vec<usize>, Unread> {
        if task.is_void() {
            self.submit(channel, Work::Fold(None), |_| Finished::Folded);
            return Ok(Vec::new());
        }
        let loans = task.borrow()?;
        let inputs = task.sources().map(|source| match source {
            FoldSource::Local(region) => (Input::Local(self.span(operands, &region)), stage(region.buffer)),
            FoldSource::Arrived { piece, stage } if piece.mode == TransferMode::Buffered => {
                (Input::Host(piece.body.as_ref().map(|body| body.share(body)).unwrap_or_default()), stage)
            }
            FoldSource::Arrived { piece, stage } => {
                (Input::Lent(piece.loan().expect("its length was read from it")), stage)
            }
        });
        let (inputs, stage): (Vec<_>, _) = (inputs.collect(), stage(task.into.buffer));
        let writable =
            |source: usize| matches!(&inputs[source], (Input::Lent(loan), of) if loan.writable == 1 && *of == stage);
        let returns = task.fold.returns.iter().filter(|(source, _)| {
            task.reduction.is_some() && self.kernel.is_none() && *source < 32 && writable(*source)
        });
        let (write_back, delivered) =
            (returns.clone().map(|(source, _)| 1 << source).sum(), returns.map(|(_, send)| *send).collect());
        let fold = crate::device::Fold {
            inputs,
            into: self.span(operands, &task.into),
            stage,
            reduction: task.reduction,
            kernel: self.kernel.clone(),
            write_back,
        };
        self.submit_with(channel, Work::Fold(Some(fold)), move |product| {
            match loan::check(loans.iter().map(|(_, loan)| loan), product) {
                Ok(_) => Ok(Finished::Folded),
                Err(Unread::Revoked) => Ok(Finished::Revoked),
                Err(Unread::Failed(error)) => Err(error),
            }
        });
        Ok(delivered)
    }
}
