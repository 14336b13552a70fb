//! Windows whose elements are on a GPU, and operations whose buffers are.
//!
//! The owner's GPU applies every operation on its part, one after another, so they are atomic without atomics.
//! An origin on the same host lends it GPU memory; anything else is staged.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use conga_core::limits::{CHANNELS, SLICE_BYTES};
use conga_core::wire::Priority;
use conga_core::wire::window::{Request, Verb};
use conga_core::{Error, Result};
use conga_kernels::Stage;
use conga_kernels::device::{DeviceMemory, Span};
use futures::future::OptionFuture;
use parking_lot::Mutex;

use super::queue::{InTurn, OperationQueue};
use super::{Action, Blueprint, Opened, Part, Windows};
use crate::buffer::Operand;
use crate::device::{Device, DeviceLoan, Fold, Input, SERVING, TRANSFERS, Work};

/// What is pinned at once for a long upload.
const UPLOAD_BYTES: usize = 8 << 20;

async fn upload(device: &Device, channel: usize, bytes: Bytes, into: &Span) -> Result<()> {
    for part in (0..bytes.len()).step_by(UPLOAD_BYTES).map(|start| start..bytes.len().min(start + UPLOAD_BYTES)) {
        device.run(channel, Work::Scatter(Input::Host(bytes.slice(part.clone())), vec![into.slice(part)])).await?;
    }
    Ok(())
}

pub(super) struct DevicePart {
    device: Arc<Device>,
    span: Span,
    /// Held by an operation of several steps.
    turn: tokio::sync::Mutex<()>,
}

impl DevicePart {
    async fn change(&self, action: Action, operands: Input, into: Span) -> Result<()> {
        let work = match action.verb {
            Verb::Accumulate | Verb::GetAccumulate => {
                let (inputs, stage) =
                    (vec![(Input::Local(into.clone()), Stage::Final), (operands, Stage::Final)], Stage::Final);
                Work::Fold(Some(Fold {
                    inputs,
                    into,
                    stage,
                    reduction: Some(action.reduction()),
                    kernel: None,
                    write_back: 0,
                }))
            }
            _ => Work::Scatter(operands, vec![into]),
        };
        self.device.run(SERVING, work).await.map(drop)
    }

    pub async fn apply(
        &self,
        action: Action,
        bytes: Range<usize>,
        mut operands: &[u8],
        fetched: &mut [u8],
    ) -> Result<()> {
        let (_turn, span) = (self.turn.lock().await, self.span.slice(bytes));
        if !fetched.is_empty() {
            fetched.copy_from_slice(&self.device.run(SERVING, Work::Download(vec![span.clone()])).await?.bytes);
        }
        if action.verb == Verb::CompareSwap {
            operands = operands.strip_prefix(&*fetched).unwrap_or_default();
        }
        if operands.is_empty() {
            Ok(())
        } else {
            self.change(action, Input::Host(Bytes::copy_from_slice(operands)), span).await
        }
    }

    pub async fn apply_lent(&self, action: Action, bytes: Range<usize>, loan: &[u8]) -> Result<()> {
        let loan =
            bytemuck::try_pod_read_unaligned::<DeviceLoan>(loan).ok().filter(|loan| loan.len == bytes.len() as u64);
        let loan = loan.ok_or_else(|| Error::malformed("a loan does not suit its request"))?;
        let (_turn, span) = (self.turn.lock().await, self.span.slice(bytes));
        if action.verb != Verb::Get {
            return self.change(action, Input::Lent(loan), span).await;
        }
        let theirs = self.device.run(SERVING, Work::Map(loan)).await?.span.expect("mapping gives a span");
        self.change(action, Input::Local(span), theirs).await
    }
}

/// An origin's buffer while an operation uses it.
struct Borrowed {
    operand: Option<Operand>,
    device: Arc<Device>,
    /// What was lent in its place.
    copy: Option<Span>,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.operand.take().into_iter().for_each(|operand| self.device.keep(TRANSFERS, operand));
    }
}

/// A put, get or accumulate whose buffer is on a GPU.
pub(super) struct Export {
    pub request: Request,
    part: Arc<Part>,
    buffer: Arc<Mutex<Borrowed>>,
    device: Arc<Device>,
    memory: DeviceMemory,
    to_device: bool,
}

impl Export {
    pub async fn send(self, queue: &OperationQueue, number: u64) {
        let sent = async {
            let ready = Work::Prepare { fences: vec![self.memory.ready.clone()], scratch_bytes: 0 };
            self.device.run(TRANSFERS, ready).await?;
            if !(queue.link.is_near() && self.to_device) {
                return self.stage(queue).await;
            }
            let loan = self.lend(queue).await?;
            queue.send_request(Request { lent: true, ..self.request }, bytemuck::bytes_of(&loan)).await;
            Ok(())
        };
        if let Err(error) = sent.await {
            queue.fail(number, error).into_iter().for_each(|error| self.part.record_loss(error));
            queue.send_request(self.part.request(Verb::Skip, 0, 0), &[]).await;
        }
    }

    async fn lend(&self, queue: &OperationQueue) -> Result<DeviceLoan> {
        let span = &self.memory.span;
        if let Some(loan) = self.device.lend(span, queue.to) {
            return Ok(loan);
        }
        let work =
            if self.request.verb == Verb::Get { Work::Room(span.len()) } else { Work::Snapshot(vec![span.clone()]) };
        let copy = self.device.run(TRANSFERS, work).await?.span.expect("both give a span");
        Ok(self.device.lend(self.buffer.lock().copy.insert(copy), queue.to).expect("pooled memory can be lent"))
    }

    /// Later slices are downloaded while earlier ones are sent.
    async fn stage(&self, queue: &OperationQueue) -> Result<()> {
        let (span, len) = (&self.memory.span, self.memory.span.len());
        let slice = |start: usize| start..len.min(start + SLICE_BYTES);
        let (mut ahead, mut asked) = (VecDeque::new(), if self.request.verb == Verb::Get { len } else { 0 });
        for start in (0..len).step_by(SLICE_BYTES) {
            while ahead.len() < CHANNELS && asked < len {
                ahead.push_back(self.device.run(TRANSFERS, Work::Download(vec![span.slice(slice(asked))])));
                asked += SLICE_BYTES;
            }
            let body = OptionFuture::from(ahead.pop_front()).await.transpose()?.unwrap_or_default().bytes;
            let (offset, bytes) = (self.request.offset.saturating_add(start as u64), slice(start).len() as u64);
            queue.send_request(Request { offset, bytes, more: slice(start).end < len, ..self.request }, &body).await;
        }
        Ok(())
    }
}

impl Opened {
    pub async fn open_on(windows: &Arc<Windows>, mut blueprint: Blueprint, device: Arc<Device>) -> Result<Arc<Self>> {
        let opening = windows.begin(&blueprint)?;
        let filled = async {
            let span = device.allocate(&windows.services.memory.windows, blueprint.bytes as usize).await?;
            device.run(SERVING, Work::Clear(span.clone())).await?;
            for (region, contents) in &mut blueprint.regions {
                let into = span.slice(region.offset as usize..(region.offset + region.bytes) as usize);
                upload(&device, SERVING, std::mem::take(contents).into(), &into).await?;
            }
            Ok(Some(DevicePart { device, span, turn: Default::default() }))
        };
        let on_device = filled.await;
        Self::new(windows, opening.publish(blueprint, on_device))
    }

    /// As `access`, with a buffer on a GPU that is not empty. `to_device` if the part is on one too.
    pub fn access_from_device(
        &self,
        rank: usize,
        action: Action,
        (offset, to_device): (u64, bool),
        operand: Operand,
    ) -> Result<impl Future<Output = Result<Operand>> + Send + use<>> {
        let memory = operand.device.as_deref().expect("it is on a GPU").clone();
        let (device, queue, span) = (
            self.windows.services.devices.get(memory.ordinal)?,
            self.queue_to(self.target(rank)?),
            memory.span.clone(),
        );
        let buffer = Arc::new(Mutex::new(Borrowed { operand: Some(operand), device: device.clone(), copy: None }));
        let (request, part) = (self.request(action, offset, span.len() as u64), self.part.clone());
        let export = Export { request, part, buffer: buffer.clone(), device: device.clone(), memory, to_device };
        let ticket = queue.submit(&self.part, action.verb, Priority::Realtime, |number, batch| {
            batch.in_turn(number, InTurn::Export(export), 0)
        })?;
        queue.outlive_accesses(buffer.clone());
        Ok(async move {
            upload(&device, TRANSFERS, ticket.await?.into(), &span).await?;
            let copy = buffer.lock().copy.take();
            if let Some(copy) = copy.filter(|_| action.verb == Verb::Get) {
                device.run(TRANSFERS, Work::Scatter(Input::Local(copy), vec![span])).await?;
            }
            Ok(buffer.lock().operand.take().expect("it is taken once"))
        })
    }
}
