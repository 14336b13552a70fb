//! A call's sends and folds when its buffers are in host memory.

use std::cell::RefCell;
use std::sync::Arc;

use conga_core::choreography::{self, Buffer};
use conga_core::memory::MemoryKind;
use conga_core::selection::{Lane, Protocol};
use conga_core::wire::{Loan, TransferMode};
use conga_core::{Error, Result};
use conga_kernels::cpu::{self, Source};
use conga_kernels::{Reduction, Stage};
use conga_shm::copy_past_caches;
use conga_transport::loan::{self, Borrowing, Lending, Unread};
use conga_transport::memory::{Pooled, RankMemory};
use conga_transport::{Body, Link, Payload};
use smallvec::SmallVec;

use super::channel::OutgoingPiece;
use super::exchange::{Piece, describe};
use super::layout::{Region, stage};
use super::request::guarded;
use super::run::{Borrowings, FoldSource, Task};
use super::{Operands, OwnOp};
use crate::buffer::Operand;

/// An output of this size does not stay in a core's share of the caches.
const UNCACHED_BYTES: usize = 8 << 20;

thread_local! {
    /// Pieces in a neighbour's heap are copied here before they are reduced. Reusing the memory keeps it in the cache.
    static HEAP_COPIES: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct OnHost {
    pub memory: Arc<RankMemory>,
    /// It lies in shared memory, so that partial results can be lent to neighbours instead of copied.
    pub scratch: Option<Pooled>,
    pub fold: Option<Arc<OwnOp>>,
}

/// The call's buffers as a fold may read them. The fold's destination is left out as a `hole`, since it is borrowed
/// mutably.
pub(super) struct FoldBuffers<'a> {
    /// Per buffer: the part before the hole and the part after it, or all of it and nothing.
    parts: [(&'a [u8], &'a [u8]); 3],
    hole: Region,
}

impl<'a> FoldBuffers<'a> {
    #[inline(always)]
    pub fn split(input: &'a [u8], writable: [&'a mut [u8]; 2], hole: &Region) -> (Self, &'a mut [u8]) {
        let (mut parts, mut into) = ([(input, &[][..]); 3], &mut [][..]);
        for (index, buffer) in (1..).zip(writable) {
            if index == hole.buffer as usize {
                let (before, rest) = buffer.split_at_mut(hole.bytes.start);
                let (middle, after) = rest.split_at_mut(hole.bytes.len());
                (parts[index], into) = ((&*before, &*after), middle);
            } else {
                parts[index].0 = buffer;
            }
        }
        (Self { parts, hole: hole.clone() }, into)
    }

    #[inline(always)]
    pub fn source(&self, region: &Region) -> Source<'a> {
        let ((before, after), hole) = (self.parts[region.buffer as usize], &self.hole.bytes);
        let bytes = if region.buffer != self.hole.buffer || region.bytes.end <= hole.start {
            &before[region.bytes.clone()]
        } else if region.bytes == *hole {
            return Source::Destination;
        } else {
            &after[region.bytes.start - hole.end..region.bytes.end - hole.end]
        };
        Source::Bytes(bytes, stage(region.buffer))
    }
}

impl OnHost {
    #[inline]
    pub fn prepare(&mut self, bytes: usize) -> Result<()> {
        if bytes > 0 {
            self.scratch = Some(self.memory.block(&self.memory.scratch, bytes)?);
        }
        Ok(())
    }

    /// The cheapest way to give `region` to `peer`. A loan's description is written to `room`.
    #[inline]
    pub fn offer<'a>(
        &'a mut self,
        (operands, lending): (&'a Operands, &mut Lending),
        region: &Region,
        peer: &Link,
        send: &choreography::Send,
        room: &'a mut [u8],
    ) -> OutgoingPiece<'a> {
        let buffer = operands.get(region.buffer).map_or(self.scratch.as_deref().unwrap_or_default(), Operand::read);
        let bytes = &buffer[region.bytes.clone()];
        // A snapshot is a chunk that is overwritten in the same round, so a neighbour must get a copy. Over a network
        // it needs no special route, since sending copies it.
        if (send.snapshot && peer.shares_memory()) || bytes.len() < Lane::Shm.capabilities().least_eager {
            return OutgoingPiece::new(TransferMode::Buffered, Body::Borrowed(bytes));
        }
        let offset = self.memory.arena.locate(bytes);
        let route = peer.route(send.operation, offset.map_or(MemoryKind::Host, |_| MemoryKind::Shared), bytes.len());
        let (mode, at) = match (route.filter(|_| !send.snapshot).map(|route| route.protocol), offset) {
            (Some(Protocol::InPlace), Some(offset)) => (TransferMode::SharedLoan, offset),
            (Some(Protocol::SingleCopy), _) => (TransferMode::HeapLoan, bytes.as_ptr().expose_provenance() as u64),
            _ => return OutgoingPiece { route, ..OutgoingPiece::new(TransferMode::Buffered, Body::Borrowed(bytes)) },
        };
        let Ok(ticket) = lending.ticket(&self.memory.arena) else {
            return OutgoingPiece::new(TransferMode::Buffered, Body::Borrowed(bytes));
        };
        // Memory that is lent for writing may have to be kept long after its call has failed. That would hold up the
        // owner of a borrowed buffer.
        let writable =
            send.writable && mode == TransferMode::SharedLoan && !operands.input.borrowed && !operands.output.borrowed;
        if let Some(output) = operands.output.buffer.as_ref().filter(|_| writable) {
            output.recall(bytes);
        }
        let loan = Loan { at, len: bytes.len() as u64, writable: writable.into(), ticket };
        OutgoingPiece { writable, ..OutgoingPiece::new(mode, describe(loan, room)) }
    }

    /// Runs a fold. Returns the sends that it has made unnecessary, by writing its result into the loans that it read
    /// while those were still in the cache.
    #[inline]
    pub fn fold(&mut self, operands: &mut Operands, task: &Task<'_>) -> Result<Vec<usize>, Unread> {
        let (input, scratch) = (operands.input.read(), self.scratch.as_deref_mut().unwrap_or_default());
        // A large output is written past the caches, unless the chunk was just sent and so is cached anyway.
        let uncached = task.into.buffer == Buffer::Output
            && operands.output.bytes() >= UNCACHED_BYTES
            && task.fold.after_sends.is_empty();
        let (buffers, into) = if task.into.buffer == Buffer::Output {
            let (before, into, after) = operands.output.split_mut(task.into.bytes.clone());
            (FoldBuffers { parts: [(input, &[]), (before, after), (scratch, &[])], hole: task.into.clone() }, into)
        } else {
            let (mut buffers, into) = FoldBuffers::split(input, [&mut [], scratch], &task.into);
            buffers.parts[Buffer::Output as usize].0 = operands.output.read();
            (buffers, into)
        };
        let mut loans = task.borrow()?;
        let computed = Self::compute(self.fold.as_deref(), &buffers, into, (task, &loans), uncached);
        loan::check(loans.iter().map(|(_, loan)| loan), computed)?;
        let mut delivered = Vec::new();
        for &(source, send) in &task.fold.returns {
            if let Some(FoldSource::Arrived { piece, stage: of }) = task.sources().nth(source)
                && piece.mode == TransferMode::SharedLoan
                && of == stage(task.into.buffer)
                && let Loan { at, writable: 1, .. } = piece.loan()?
                && let Ok(index) = loans.binary_search_by_key(&source, |(place, _)| *place)
            {
                #[expect(unsafe_code)]
                // SAFETY: the piece lends as many bytes there for writing, and is confirmed only after this fold.
                unsafe { loans[index].1.write_back(at, into) }?;
                delivered.push(send);
            }
        }
        Ok(delivered)
    }

    #[inline]
    fn compute(
        own: Option<&OwnOp>,
        buffers: &FoldBuffers<'_>,
        into: &mut [u8],
        (task, loans): (&Task<'_>, &Borrowings),
        uncached: bool,
    ) -> Result<()> {
        let is_shared = task.fold.reads_sent || !loans.is_empty();
        let (mut sources, mut in_heaps) = (SmallVec::<[Source<'_>; 4]>::new(), Vec::new());
        let mut loans = loans.iter();
        let mut next_loan = || &loans.next().expect("each lent piece has one").1;
        for source in task.sources() {
            let source = match source {
                FoldSource::Local(region) => buffers.source(&region),
                FoldSource::Arrived { piece, stage } => match piece.mode {
                    TransferMode::Buffered => Source::Bytes(piece.body.as_deref().unwrap_or(task.in_lane), stage),
                    TransferMode::SharedLoan => Source::Bytes(read_shared(next_loan(), piece)?, stage),
                    TransferMode::Delivered => return Err(Error::malformed("a piece to be reduced has no data")),
                    _ if task.reduction.is_none() => return read_heap(next_loan(), piece, into),
                    _ => {
                        in_heaps.push((sources.len(), next_loan(), piece, stage));
                        Source::Destination
                    }
                },
            };
            sources.push(source);
        }
        let widening =
            task.reduction.map_or(1, |each| each.element_bytes(Stage::Partial) / each.element_bytes(Stage::Final));
        let stride = (widening * into.len()).next_multiple_of(64);
        let mut finish = |sources: &[Source<'_>]| match (task.reduction, sources) {
            (None, [Source::Bytes(bytes, _)]) if uncached => {
                copy_past_caches(into, bytes, is_shared);
                Ok(())
            }
            _ => combine(task.reduction, own, sources, into, stage(task.into.buffer)).map_err(|error| *error),
        };
        if in_heaps.is_empty() {
            return finish(&sources);
        }
        HEAP_COPIES.with_borrow_mut(|copies| {
            copies.resize(copies.len().max(in_heaps.len() * stride / 8), 0);
            let mut sources = sources.to_vec();
            for ((index, from, piece, stage), room) in
                in_heaps.into_iter().zip(bytemuck::cast_slice_mut(copies).chunks_mut(stride))
            {
                let room = &mut room[..piece.len().unwrap_or(0)];
                read_heap(from, piece, room)?;
                sources[index] = Source::Bytes(room, stage);
            }
            finish(&sources)
        })
    }
}

/// Reduces `sources` into `into`, or copies the only source if there is no reduction. It fails if `own` panics.
#[inline(always)]
pub(super) fn combine(
    reduction: Option<Reduction>,
    own: Option<&OwnOp>,
    sources: &[Source<'_>],
    into: &mut [u8],
    stage: Stage,
) -> Result<(), Box<Error>> {
    match (reduction, own, sources) {
        (Some(_), Some(own), _) => guarded("the operation", || fold_with(own, sources, into))?,
        (Some(reduction), None, _) => cpu::fold(reduction, sources, into, stage),
        (None, _, [Source::Bytes(bytes, _)]) => into.copy_from_slice(bytes),
        (None, ..) => {}
    }
    Ok(())
}

/// Folds from left to right with an operation that may not commute.
fn fold_with(OwnOp { on_host: fold, .. }: &OwnOp, sources: &[Source<'_>], into: &mut [u8]) {
    let overwritten = sources[1..].iter().any(|source| matches!(source, Source::Destination));
    let before = overwritten.then(|| Payload::copy_of(into));
    for (index, source) in sources.iter().enumerate() {
        match (index, source) {
            (0, Source::Destination) => {}
            (0, Source::Bytes(bytes, _)) => into.copy_from_slice(bytes),
            (_, Source::Bytes(bytes, _)) => fold(into, bytes),
            (_, Source::Destination) => fold(into, before.as_deref().unwrap_or_default()),
        }
    }
}

#[expect(unsafe_code)]
fn read_shared<'a>(from: &'a Borrowing, piece: &Piece) -> Result<&'a [u8]> {
    let Loan { at, len, .. } = piece.loan()?;
    // SAFETY: the piece lends that range. It is only folded or copied, and `fold` checks the loan afterwards.
    unsafe { from.shared(at, len as usize) }
}

fn read_heap(from: &Borrowing, piece: &Piece, into: &mut [u8]) -> Result<()> {
    from.read_heap(piece.loan::<Loan>()?.at, into)
}
