//! Windows whose elements are on a GPU, and operations whose buffers are.
//!
//! The owner's GPU applies every operation on its part, one after another, so they are atomic without atomics.
//! An origin on the same host lends it GPU memory; anything else is staged.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use conga_core::limits::{CHANNELS, SLICE_BYTES};
use conga_core::wire::Priority;
use conga_core::wire::window::{Request, Verb};
use conga_core::{Error, Result};
use conga_kernels::Stage;
use conga_kernels::device::{DeviceMemory, Span};
use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::queue::{InTurn, OperationQueue};
use super::{Action, Opened, Part, PartSpec, Windows};
use crate::buffer::Operand;
use crate::device::{Device, DeviceLoan, Fold, Input, SERVING, STAGING_BYTES, Sequence, TRANSFERS, Work};

/// The most pinned memory that one step of an upload uses.
const UPLOAD_BYTES: usize = 8 << 20;

async fn upload(sequence: &Arc<Sequence>, bytes: Bytes, into: &Span) -> Result<()> {
    for part in (0..bytes.len()).step_by(UPLOAD_BYTES).map(|start| start..bytes.len().min(start + UPLOAD_BYTES)) {
        sequence.run(Work::Scatter(Input::Host(bytes.slice(part.clone())), vec![into.slice(part)])).await?;
    }
    Ok(())
}

pub(super) struct DevicePart {
    sequence: Arc<Sequence>,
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
        self.sequence.run(work).await.map(drop)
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
            fetched.copy_from_slice(&self.sequence.run(Work::Download(vec![span.clone()])).await?.bytes);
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
        if action.verb == Verb::Get {
            return self.sequence.device.deliver(span, loan).await;
        }
        for (place, part) in loan.parts(STAGING_BYTES) {
            self.change(action, Input::Lent(part), span.slice(place)).await?;
        }
        Ok(())
    }
}

/// An origin's buffer while an operation uses it.
struct Borrowed {
    operand: Option<Operand>,
    sequence: Arc<Sequence>,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let Some(operand) = self.operand.take() {
            self.sequence.keep(operand);
        }
    }
}

/// A put, get or accumulate whose buffer is on a GPU.
pub(super) struct Export {
    pub request: Request,
    part: Arc<Part>,
    buffer: Weak<Mutex<Borrowed>>,
    /// Keeps the buffer of a write, which goes on if its future is dropped. A get keeps none, since nobody wants its
    /// result then.
    _written: Option<Arc<Mutex<Borrowed>>>,
    sequence: Arc<Sequence>,
    span: Span,
    to_device: bool,
    /// Set if the buffer itself cannot be lent, and filled with what is lent in its place.
    copy: Option<Arc<OnceLock<Span>>>,
    /// Hears whether what a get has fetched is in the buffer.
    landed: oneshot::Sender<Result<()>>,
}

impl Export {
    pub async fn send(self, queue: &OperationQueue, number: u64) {
        let mut is_sent = false;
        let sent = async {
            self.sequence.run(Work::Fold(None)).await?;
            match &self.copy {
                _ if !(queue.link.is_near() && self.to_device) => self.stage(queue).await,
                Some(copy) => self.lend_copies(queue, copy, &mut is_sent).await,
                None => self.lend(queue, &self.span, self.request).await,
            }
        };
        let sent = sent.await;
        if let (Err(error), false) = (&sent, is_sent) {
            if let Some(error) = queue.fail(number, error.clone()) {
                self.part.record_loss(error);
            }
            queue.send_request(self.part.request(Verb::Skip, 0, 0), &[]).await;
        }
        let _ = self.landed.send(sent);
    }

    /// Lends a part at a time, through one copy. `is_sent` is set once the last request has gone.
    async fn lend_copies(&self, queue: &OperationQueue, copy: &OnceLock<Span>, is_sent: &mut bool) -> Result<()> {
        let (Self { sequence, span, .. }, is_get) = (self, self.request.verb == Verb::Get);
        let room = sequence.run(Work::Staging(span.len().min(STAGING_BYTES))).await?.span.expect("it is not empty");
        let room = copy.get_or_init(|| room);
        for start in (0..span.len()).step_by(STAGING_BYTES) {
            let own = span.slice(start..span.len().min(start + STAGING_BYTES));
            let (lent, more) = (room.slice(0..own.len()), start + own.len() < span.len());
            if !is_get {
                sequence.run(Work::Scatter(Input::Local(own.clone()), vec![lent.clone()])).await?;
            }
            let offset = self.request.offset.saturating_add(start as u64);
            self.lend(queue, &lent, Request { offset, bytes: own.len() as u64, more, ..self.request }).await?;
            *is_sent = !more;
            if is_get || more {
                queue.until_served().await?;
            }
            if let Some(_buffer) = self.buffer.upgrade().filter(|_| is_get) {
                sequence.run(Work::Scatter(Input::Local(lent), vec![own])).await?;
            }
        }
        Ok(())
    }

    async fn lend(&self, queue: &OperationQueue, span: &Span, request: Request) -> Result<()> {
        let loan = self.sequence.device.lend(span, queue.to).ok_or_else(|| Error::invalid("its GPU is closed"))?;
        queue.send_request(Request { lent: true, ..request }, bytemuck::bytes_of(&loan)).await;
        Ok(())
    }

    /// Later slices are downloaded while earlier ones are sent.
    async fn stage(&self, queue: &OperationQueue) -> Result<()> {
        let (span, len) = (&self.span, self.span.len());
        let slice = |start: usize| start..len.min(start + SLICE_BYTES);
        let (mut ahead, mut asked) = (VecDeque::new(), if self.request.verb == Verb::Get { len } else { 0 });
        for start in (0..len).step_by(SLICE_BYTES) {
            while ahead.len() < CHANNELS && asked < len {
                ahead.push_back(self.sequence.run(Work::Download(vec![span.slice(slice(asked))])));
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
    pub async fn open_on(windows: &Arc<Windows>, mut spec: PartSpec, device: Arc<Device>) -> Result<Arc<Self>> {
        let opening = windows.begin(&spec)?;
        let filled = async {
            let span = device.allocate(&windows.services.memory.windows, spec.bytes as usize).await?;
            let sequence = device.sequence(SERVING, None);
            sequence.run(Work::Clear(span.clone())).await?;
            for (region, contents) in &mut spec.regions {
                let into = span.slice(region.offset as usize..(region.offset + region.bytes) as usize);
                upload(&sequence, std::mem::take(contents).into(), &into).await?;
            }
            Ok(Some(DevicePart { sequence, span, turn: Default::default() }))
        };
        let on_device = filled.await;
        Self::new(windows, opening.publish(spec, on_device))
    }

    /// As `access`, with a buffer on a GPU that is not empty. `to_device` if the part is on one too.
    pub fn access_from_device(
        &self,
        rank: usize,
        action: Action,
        (offset, to_device): (u64, bool),
        operand: Operand,
    ) -> Result<impl Future<Output = Result<Operand>> + Send + use<>> {
        let DeviceMemory { ordinal, span, ready } = operand.device.as_deref().expect("it is on a GPU").clone();
        let (device, queue) = (self.windows.services.devices.get(ordinal)?, self.queue_to(self.target(rank)?));
        // A borrowed buffer is lent only as a copy, since a stopped target would hold up its owner.
        let copy = (operand.borrowed || !device.can_lend(&span)).then(Arc::default);
        let (sequence, (landed, has_landed)) = (device.sequence(TRANSFERS, [ready]), oneshot::channel());
        let buffer = Arc::new(Mutex::new(Borrowed { operand: Some(operand), sequence: sequence.clone() }));
        let export = Export {
            request: self.request(action, offset, span.len() as u64),
            part: self.part.clone(),
            buffer: Arc::downgrade(&buffer),
            _written: (action.verb != Verb::Get).then(|| buffer.clone()),
            sequence: sequence.clone(),
            span: span.clone(),
            to_device,
            copy: copy.clone(),
            landed,
        };
        let ticket = queue.submit(&self.part, action.verb, Priority::Realtime, |number, batch| {
            batch.in_turn(number, InTurn::Export(export), 0)
        })?;
        queue.outlive_accesses(copy.ok_or_else(|| buffer.clone()));
        Ok(async move {
            let fetched = ticket.await?;
            has_landed.await.unwrap_or_else(|_| Err(Error::invalid("its rank has shut down")))?;
            upload(&sequence, fetched.into(), &span).await?;
            Ok(buffer.lock().operand.take().expect("it is taken once"))
        })
    }
}
