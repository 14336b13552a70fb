//! A call's sends and folds when its buffers are on a GPU: tasks for the device actor, which finish later.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use conga_core::choreography::{self, Buffer, Plan};
use conga_core::limits::{self, CHANNELS, INTERNAL_FRAME_BYTES};
use conga_core::memory::MemoryKind;
use conga_core::selection::Protocol;
use conga_core::wire::TransferMode;
use conga_core::{Error, Result};
use conga_kernels::device::{Kernel, MOST_SOURCES, Span};
use conga_transport::loan::{self, Lending, Unread};
use conga_transport::{Body, Link};
use rustc_hash::FxHashMap;

use super::channel::{Channel, OutgoingPiece};
use super::exchange::describe;
use super::layout::{Layout, Region, stage};
use super::run::{FoldSource, Task};
use super::{Group, Members, Operands, OwnOp};
use crate::device::{Device, DeviceLoan, Input, Sequence, Work, WorkOutput};

/// What a finished task was for.
pub(super) enum Finished {
    Scratch(Option<Span>),
    Staging(Option<Span>),
    Folded,
    /// A fold, one of whose loans was revoked.
    Revoked,
    Exported(OutgoingPiece<'static>),
}

/// GPU memory into which chunks are copied, a slice at a time, if they cannot be lent where they lie. All of it is
/// reserved when the call starts, so that a call which has succeeded once finds the same memory when it is repeated.
struct Staging {
    /// For each send that needs a copy, its slot. Sends of one chunk share it.
    slots: Vec<Option<usize>>,
    per_channel: usize,
    slot_bytes: usize,
    /// The slice that each channel's slots hold.
    filled: Vec<Option<usize>>,
    /// Set once the user's streams have reached the call. The inner value is `None` if the call needs no copies.
    memory: Option<Option<Span>>,
}

pub(super) struct OnDevice {
    device: Arc<Device>,
    /// One for each channel.
    sequences: Vec<Arc<Sequence>>,
    group: Weak<Group>,
    kernel: Option<Kernel>,
    pub scratch: Option<Span>,
    staging: Staging,
    /// Tasks that have not finished.
    pub tasks: usize,
}

impl OnDevice {
    pub fn new(
        device: Arc<Device>,
        (group, members): (Weak<Group>, &Members),
        (plan, layout, operands): (&Plan, &Layout, &Operands),
        own: Option<Arc<OwnOp>>,
    ) -> Result<Box<Self>> {
        let lacking = || Error::invalid("this operation has no kernel, so it takes host memory only");
        let kernel = own.map(|own| own.kernel.clone().ok_or_else(lacking)).transpose()?;
        if let Some(kernel) = &kernel {
            kernel.want();
        }
        let memories = [&operands.input.device, &operands.output.device].into_iter().flatten();
        let mut fences = Some(memories.map(|memory| memory.ready.clone()));
        let sequences = (0..CHANNELS).map(|channel| device.sequence(channel, fences.take().into_iter().flatten()));
        let sequences = sequences.collect();

        let host = members.shape.hosts().into_iter().find(|host| host.contains(&members.me)).unwrap_or_default();
        let is_foreign = |buffer| {
            operands.get(buffer).and_then(|each| each.device.as_ref()).is_some_and(|each| !device.can_lend(&each.span))
        };
        let mut known = FxHashMap::default();
        let slots = Vec::from_iter(plan.sends.iter().map(|send| {
            let (next, is_copied) =
                (known.len(), host.contains(&send.to) && (send.snapshot || is_foreign(send.from.buffer)));
            is_copied.then(|| *known.entry((send.from.buffer as u8, send.from.index, send.after_folds)).or_insert(next))
        }));
        let (per_channel, slot_bytes) = (known.len(), layout.chunk_bytes());
        let filled = vec![None; per_channel * layout.channels()];
        let staging = Staging { slots, per_channel, slot_bytes, filled, memory: None };
        Ok(Box::new(Self { device, sequences, group, kernel, scratch: None, staging, tasks: 0 }))
    }

    pub fn is_ready(&self) -> bool {
        self.staging.memory.is_some()
    }

    pub fn abandon(&self) {
        self.sequences.iter().for_each(|sequence| sequence.abandon());
    }

    pub fn release(&mut self) {
        (self.scratch, self.staging.memory) = (None, Some(None));
    }

    pub fn prepared(&mut self, staging: Option<Span>) {
        self.staging.memory = Some(staging);
    }

    fn submit(&mut self, channel: usize, work: Work, finished: impl FnOnce(WorkOutput) -> Finished + Send + 'static) {
        self.submit_with(channel, work, |product| product.map(finished));
    }

    fn submit_with(
        &mut self,
        channel: usize,
        work: Work,
        finished: impl FnOnce(Result<WorkOutput>) -> Result<Finished> + Send + 'static,
    ) {
        let (group, is_fold) = (self.group.clone(), matches!(work, Work::Fold(_)));
        self.tasks += 1;
        self.sequences[channel].submit(work, move |product| {
            if let Some(group) = group.upgrade() {
                group.task_finished(channel, is_fold, finished(product));
            }
        });
    }

    fn span(&self, operands: &Operands, region: &Region) -> Span {
        let whole = match region.buffer {
            Buffer::Input => operands.input.device.as_ref().map(|memory| &memory.span),
            Buffer::Output => operands.output.device.as_ref().map(|memory| &memory.span),
            Buffer::Scratch => self.scratch.as_ref(),
        };
        whole.expect("a plan uses only buffers that the call has").slice(region.bytes.clone())
    }

    pub fn prepare(&mut self, scratch_bytes: usize) {
        let staging_bytes = self.staging.filled.len() * self.staging.slot_bytes;
        self.submit(0, Work::Scratch(scratch_bytes), |product| Finished::Scratch(product.span));
        self.submit(0, Work::Staging(staging_bytes), |product| Finished::Staging(product.span));
    }

    /// A piece for the channel's next send that can go at once, or `None` if the device first has to make it.
    pub fn offer<'a>(
        &mut self,
        (operands, lending): (&Operands, &mut Lending),
        region: &Region,
        peer: &Link,
        send: &choreography::Send,
        channel: &Channel,
        room: &'a mut [u8],
    ) -> Result<Option<OutgoingPiece<'a>>> {
        if region.bytes.is_empty() {
            return Ok(Some(OutgoingPiece::new(TransferMode::Buffered, Body::EMPTY)));
        }
        let span = self.span(operands, region);
        let route = peer.route(send.operation, MemoryKind::Device, span.len());
        if route.is_none_or(|route| route.protocol == Protocol::Streamed) {
            limits::check(
                "bytes staged at once; try CONGA_LANES=quic on every rank",
                INTERNAL_FRAME_BYTES,
                span.len(),
            )?;
            self.submit(channel.index, Work::Download(vec![span]), move |product| {
                Finished::Exported(OutgoingPiece {
                    route,
                    ..OutgoingPiece::new(TransferMode::Buffered, Body::Owned(product.bytes))
                })
            });
            return Ok(None);
        }
        let Staging { slots, per_channel, slot_bytes, filled, memory } = &mut self.staging;
        let slot = slots[channel.sends].map(|slot| channel.index * *per_channel + slot);
        let copy = slot
            .zip(memory.clone().flatten())
            .map(|(slot, all)| all.slice(slot * *slot_bytes..slot * *slot_bytes + span.len()));
        let loan = self.device.lend(copy.as_ref().unwrap_or(&span), peer.id);
        let loan = loan.ok_or_else(|| Error::invalid("a buffer's GPU memory cannot be lent any more"))?;
        // Borrowed buffers are not lent for writing, because a stopped peer would then hold up their owner.
        let writable = send.writable && copy.is_none() && !operands.input.borrowed && !operands.output.borrowed;
        let loan = DeviceLoan { writable: writable.into(), ticket: lending.ticket(&peer.memory.arena)?, ..loan };
        if let (Some(slot), Some(copy)) = (slot, &copy)
            && filled[slot].replace(channel.slice) != Some(channel.slice)
        {
            let body = Body::Owned(Bytes::copy_from_slice(bytemuck::bytes_of(&loan)));
            let offer = OutgoingPiece { is_copy: true, ..OutgoingPiece::new(TransferMode::DeviceLoan, body) };
            self.submit(channel.index, Work::Scatter(Input::Local(span), vec![copy.clone()]), |_| {
                Finished::Exported(offer)
            });
            return Ok(None);
        }
        Ok(Some(OutgoingPiece {
            writable,
            is_copy: copy.is_some(),
            ..OutgoingPiece::new(TransferMode::DeviceLoan, describe(loan, room))
        }))
    }

    /// Submits a fold to the GPU. Returns the sends that it makes unnecessary, by writing its result into the loans
    /// that it reads. That saves each lender a copy, and a context switch if they share a GPU.
    pub fn fold(&mut self, operands: &Operands, task: &Task<'_>, channel: usize) -> Result<Vec<usize>, Unread> {
        if task.is_no_op() {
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
        let is_one_kernel = task.reduction.is_some() && self.kernel.is_none() && inputs.len() <= MOST_SOURCES;
        let returns = task.fold.returns.iter().filter(|(source, _)| match &inputs[*source] {
            (Input::Lent(loan), of) => {
                is_one_kernel && loan.writable == 1 && *of == stage && self.device.has_mapped(loan)
            }
            _ => false,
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
