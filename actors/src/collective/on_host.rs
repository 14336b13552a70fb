//! A call's sends and folds when its buffers are in host memory.

use std::cell::RefCell;
use std::sync::Arc;

use conga_core::choreography::{self, Buffer};
use conga_core::wire::{Form, Loan};
use conga_core::{Error, Result};
use conga_kernels::cpu::{self, Source};
use conga_shm::{Arena, Block};
use smallvec::SmallVec;

use super::Operands;
use super::exchange::{Piece, describe};
use super::layout::{Region, stage};
use super::run::{Ingredient, Task};
use crate::Peer;
use crate::lanes::Body;

/// From here on, a loan of shared memory saves more than waiting for its end costs.
const SHARED_LOAN_BYTES: usize = 8 << 10;
/// Below this, the system call costs more than the copy that it saves.
const HEAP_LOAN_BYTES: usize = 32 << 10;

thread_local! {
    /// Where pieces of a neighbour's heap land before they are reduced. Reuse keeps it in the cache.
    static LANDING: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct OnHost {
    pub arena: Arc<Arena>,
    /// In the arena, so that partial results are lent and not copied.
    pub scratch: Option<Block>,
}

/// The call's buffers, with a hole where the destination is.
struct Around<'a> {
    /// Per buffer: the part before the hole and the part after it, or all of it and nothing.
    parts: [(&'a [u8], &'a [u8]); 3],
    hole: Region,
}

impl<'a> Around<'a> {
    #[inline]
    fn carve(buffers: [&'a mut [u8]; 3], hole: &Region) -> (Self, &'a mut [u8]) {
        let (mut parts, mut into) = ([(&[][..], &[][..]); 3], &mut [][..]);
        for (index, buffer) in buffers.into_iter().enumerate() {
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

    #[inline]
    fn source(&self, region: &Region) -> Source<'a> {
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
            self.scratch = Some(self.arena.allocate(bytes).map_err(|_| Error::OutOfMemory { bytes, device: None })?);
        }
        Ok(())
    }

    /// The cheapest way to give `region` to `peer`. A loan's description is written to `room`.
    #[inline]
    pub fn offer<'a>(
        &'a mut self,
        operands: &'a mut Operands,
        region: &Region,
        peer: &Peer,
        send: &choreography::Send,
        room: &'a mut [u8],
    ) -> (Form, Body<'a>) {
        let buffer = match region.buffer {
            Buffer::Input => operands.input.host(),
            Buffer::Output => operands.output.host(),
            Buffer::Scratch => self.scratch.as_deref_mut().unwrap_or_default(),
        };
        let bytes = &buffer[region.bytes.clone()];
        let loan =
            peer.neighbour().filter(|_| !send.snapshot && bytes.len() >= SHARED_LOAN_BYTES).and_then(|neighbour| {
                let in_heap = || (Form::HeapLoan, bytes.as_ptr().expose_provenance() as u64);
                let shared = self.arena.locate(bytes).map(|offset| (Form::SharedLoan, offset));
                shared.or_else(|| (neighbour.reads_our_heap && bytes.len() >= HEAP_LOAN_BYTES).then(in_heap))
            });
        let Some((form, at)) = loan else { return (Form::Data, Body::Borrowed(bytes)) };
        let writable = (send.writable && form == Form::SharedLoan).into();
        (form, describe(Loan { at, len: bytes.len() as u64, writable }, room))
    }

    /// Returns the sends that the fold itself delivers, by writing its result into the loans that it read
    /// while those are still in the cache.
    #[inline]
    pub fn fold(&mut self, operands: &mut Operands, task: &Task<'_>) -> Result<Vec<usize>> {
        let buffers = [operands.input.host(), operands.output.host(), self.scratch.as_deref_mut().unwrap_or_default()];
        let (around, into) = Around::carve(buffers, &task.into);
        Self::compute(&around, into, task)?;
        let mut delivered = Vec::new();
        for &(source, send) in &task.fold.returns {
            if let Some(Ingredient::Arrived { from, piece, stage: of }) = task.ingredients().nth(source)
                && piece.form == Form::SharedLoan
                && of == stage(task.into.buffer)
                && let (Loan { at, writable: 1, .. }, Some(neighbour)) = (piece.loan()?, from.neighbour())
            {
                neighbour.arena.write_back(at, into).map_err(Error::malformed)?;
                delivered.push(send);
            }
        }
        Ok(delivered)
    }

    #[inline]
    fn compute(around: &Around<'_>, into: &mut [u8], task: &Task<'_>) -> Result<()> {
        let (mut sources, mut in_heaps) = (SmallVec::<[Source<'_>; 4]>::new(), Vec::new());
        for ingredient in task.ingredients() {
            let source = match ingredient {
                Ingredient::Local(region) => around.source(&region),
                Ingredient::Arrived { from, piece, stage } => match piece.form {
                    Form::Data => Source::Bytes(&piece.body, stage),
                    Form::SharedLoan => Source::Bytes(read_shared(from, piece)?, stage),
                    Form::Delivered => return Err(Error::malformed("a piece to be reduced has no data")),
                    _ if task.reduction.is_none() => return read_heap(from, piece, into),
                    _ => {
                        in_heaps.push((sources.len(), from, piece, stage));
                        Source::Destination
                    }
                },
            };
            sources.push(source);
        }
        // No source is wider than twice the destination.
        let stride = (2 * into.len()).next_multiple_of(64);
        let mut finish = |sources: &[Source<'_>]| match (task.reduction, sources) {
            (Some(reduction), _) => cpu::fold(reduction, sources, into, stage(task.into.buffer)),
            (None, [Source::Bytes(bytes, _)]) => into.copy_from_slice(bytes),
            (None, _) => {}
        };
        if in_heaps.is_empty() {
            finish(&sources);
            return Ok(());
        }
        LANDING.with_borrow_mut(|landing| {
            landing.resize(landing.len().max(in_heaps.len() * stride / 8), 0);
            let mut sources = sources.to_vec();
            for ((index, from, piece, stage), room) in
                in_heaps.into_iter().zip(bytemuck::cast_slice_mut(landing).chunks_mut(stride))
            {
                let room = &mut room[..piece.len().unwrap_or(0)];
                read_heap(from, piece, room)?;
                sources[index] = Source::Bytes(room, stage);
            }
            finish(&sources);
            Ok(())
        })
    }
}

fn read_shared<'a>(from: &'a Peer, piece: &Piece) -> Result<&'a [u8]> {
    let (Loan { at, len, .. }, neighbour) =
        (piece.loan()?, from.neighbour().expect("only neighbours' loans are accepted"));
    neighbour.arena.lent(at, len as usize).map_err(Error::malformed)
}

fn read_heap(from: &Peer, piece: &Piece, into: &mut [u8]) -> Result<()> {
    let heap = from.neighbour().and_then(|neighbour| neighbour.heap);
    let heap = heap.ok_or_else(|| Error::malformed("a neighbour lent a heap that cannot be read"))?;
    // The probe succeeded, and a lender keeps its memory for as long as it lives.
    heap.read(piece.loan::<Loan>()?.at, into).map_err(|error| match error.kind() {
        std::io::ErrorKind::PermissionDenied => {
            Error::system("read a neighbour's memory (see CONGA_SINGLE_COPY)", error)
        }
        _ => Error::RankLost { rank: from.id.index(), how: conga_core::Departure::Died },
    })
}
