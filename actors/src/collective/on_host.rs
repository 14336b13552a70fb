//! A call's sends and folds when its buffers are in host memory.

use std::cell::RefCell;
use std::sync::Arc;

use conga_core::choreography::Buffer;
use conga_core::wire::{Form, Loan};
use conga_core::{Error, Result};
use conga_kernels::cpu::{self, Source};
use conga_shm::{Arena, Block};
use smallvec::SmallVec;

use super::Operands;
use super::exchange::{Exchange, Piece};
use super::run::{Ingredient, Region, Task, stage};
use crate::Peer;
use crate::lanes::Body;
use crate::lanes::shm::Neighbour;

/// From here on, a loan of shared memory saves more than waiting for its end costs.
const SHARED_LOAN_BYTES: usize = 8 << 10;
/// From here on, one copy by the kernel beats two through shared memory.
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
        snapshot: bool,
        room: &'a mut [u8],
    ) -> (Form, Body<'a>) {
        let buffer = match region.buffer {
            Buffer::Input => operands.input.host(),
            Buffer::Output => operands.output.host(),
            Buffer::Scratch => self.scratch.as_deref_mut().unwrap_or_default(),
        };
        let bytes = &buffer[region.bytes.clone()];
        let loan = peer.neighbour().filter(|_| !snapshot && bytes.len() >= SHARED_LOAN_BYTES).and_then(|neighbour| {
            let in_heap = || (Form::HeapLoan, bytes.as_ptr().expose_provenance() as u64);
            let shared = self.arena.locate(bytes).map(|offset| (Form::SharedLoan, offset));
            shared.or_else(|| (neighbour.reads_our_heap && bytes.len() >= HEAP_LOAN_BYTES).then(in_heap))
        });
        let Some((form, at)) = loan else { return (Form::Data, Body::Borrowed(bytes)) };
        let room = &mut room[..size_of::<Loan>()];
        room.copy_from_slice(bytemuck::bytes_of(&Loan { at, len: bytes.len() as u64 }));
        (form, Body::Borrowed(room))
    }

    #[inline]
    pub fn fold(&mut self, operands: &mut Operands, task: Task, exchange: &Exchange) -> Result<()> {
        if task.into.bytes.is_empty() {
            return Ok(());
        }
        let buffers = [operands.input.host(), operands.output.host(), self.scratch.as_deref_mut().unwrap_or_default()];
        let (around, into) = Around::carve(buffers, &task.into);
        let neighbour =
            |from: &usize| exchange.pairs[from].peer.neighbour().expect("only neighbours' loans are accepted");
        if let (None, [Ingredient::Arrived { from, piece, .. }]) = (task.reduction, &task.ingredients[..])
            && piece.form == Form::HeapLoan
        {
            return read_heap(neighbour(from), *from, piece, into);
        }
        LANDING.with_borrow_mut(|landing| {
            // No source is wider than twice the destination.
            let stride = (2 * into.len()).next_multiple_of(64);
            let is_heap_loan =
                |each: &&Ingredient| matches!(each, Ingredient::Arrived { piece, .. } if piece.form == Form::HeapLoan);
            let words = task.ingredients.iter().filter(is_heap_loan).count() * stride / 8;
            landing.resize(landing.len().max(words), 0);
            let mut landing = bytemuck::cast_slice_mut::<_, u8>(landing).chunks_mut(stride);
            let mut sources = SmallVec::<[Source<'_>; 4]>::new();
            for ingredient in &task.ingredients {
                sources.push(match ingredient {
                    Ingredient::Local(region) => around.source(region),
                    Ingredient::Arrived { piece, stage, .. } if piece.form == Form::Data => {
                        Source::Bytes(&piece.body, *stage)
                    }
                    Ingredient::Arrived { from, piece, stage } => {
                        let Loan { at, len } = piece.loan()?;
                        let bytes = if piece.form == Form::SharedLoan {
                            neighbour(from).arena.lent(at, len as usize).map_err(Error::malformed)?
                        } else {
                            let room = &mut landing.next().expect("sized above")[..len as usize];
                            read_heap(neighbour(from), *from, piece, room).map(|()| &*room)?
                        };
                        Source::Bytes(bytes, *stage)
                    }
                });
            }
            match (task.reduction, &sources[..]) {
                (Some(reduction), _) => cpu::fold(reduction, &sources, into, stage(task.into.buffer)),
                (None, [Source::Bytes(bytes, _)]) => into.copy_from_slice(bytes),
                (None, _) => {}
            }
            Ok(())
        })
    }
}

fn read_heap(neighbour: &Neighbour, rank: usize, piece: &Piece, into: &mut [u8]) -> Result<()> {
    let heap = neighbour.heap.ok_or_else(|| Error::malformed("a neighbour lent a heap that cannot be read"))?;
    // The probe succeeded, and a lender keeps its memory for as long as it lives.
    heap.read(piece.loan::<Loan>()?.at, into).map_err(|error| match error.kind() {
        std::io::ErrorKind::PermissionDenied => {
            Error::system("read a neighbour's memory (see CONGA_SINGLE_COPY)", error)
        }
        _ => Error::RankLost { rank, how: conga_core::Departure::Died },
    })
}
