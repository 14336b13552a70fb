//! What an operation does to a window's elements, in host memory.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use conga_core::wire::window::{Request, Verb};
use conga_core::{DataType, Error, ReduceOp, Result};
use conga_kernels::cpu::{self, Source};
use conga_kernels::{Reduction, Stage};
use conga_shm::window::{Native, WindowMemory};

#[derive(Clone, Copy, Debug)]
pub struct Action {
    pub verb: Verb,
    pub op: ReduceOp,
    pub data_type: DataType,
}

/// One stretch of a part, in bytes.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub offset: u64,
    pub bytes: u64,
    pub operands: &'a [u8],
}

impl Action {
    pub(super) fn of(&Request { verb, op, data_type, .. }: &Request) -> Self {
        Self { verb, op, data_type }
    }

    /// An average is of the old number and the operand.
    pub(super) fn reduction(self) -> Reduction {
        Reduction { data_type: self.data_type, op: self.op, ranks: 2 }
    }

    /// Checks an access's bounds, alignment and operation. They may come from another rank, in a request or a global
    /// pointer.
    #[inline]
    pub(super) fn check(self, offset: u64, bytes: u64, part_bytes: u64) -> Result<()> {
        let width = self.data_type.size() as u64;
        let inside = offset.checked_add(bytes).is_some_and(|end| end <= part_bytes);
        if !inside || (offset | bytes) & (width - 1) != 0 {
            let [start, end, len] = [offset, offset.saturating_add(bytes), part_bytes].map(|at| (at / width) as usize);
            return Err(Error::OutOfBounds { start, end, len });
        }
        let suits = match self.verb {
            Verb::Accumulate | Verb::GetAccumulate => self.op.supports(self.data_type),
            Verb::CompareSwap => bytes == width,
            _ => true,
        };
        if !suits || self.data_type != self.data_type.component() {
            return Err(Error::malformed("an operation does not suit its numbers"));
        }
        Ok(())
    }

    /// Both slices are aligned, and `fetched` is empty unless the verb fetches.
    #[inline(always)]
    pub(super) fn apply(self, memory: &WindowMemory, offset: usize, operands: &[u8], fetched: &mut [u8]) {
        let width = self.data_type.size();
        match self.verb {
            Verb::Put => {
                memory.write(offset, width, operands);
                // Otherwise a later get could be reordered before this put.
                fence(SeqCst);
            }
            Verb::Get => memory.read(offset, width, fetched),
            _ => self.change(memory, offset, operands, fetched),
        }
    }

    fn change(self, memory: &WindowMemory, offset: usize, operands: &[u8], fetched: &mut [u8]) {
        let (width, is_bitwise) = (self.data_type.size(), self.data_type != DataType::Bool);
        let native = match (self.verb, self.op) {
            (Verb::CompareSwap, _) => {
                fetched.copy_from_slice(&operands[..width]);
                return memory.compare_swap(offset, fetched, &operands[width..]);
            }
            (Verb::Swap, _) => Native::Swap,
            (_, ReduceOp::Sum) if !self.data_type.is_float() => Native::Add,
            (_, ReduceOp::BitAnd) if is_bitwise => Native::And,
            (_, ReduceOp::BitOr) if is_bitwise => Native::Or,
            (_, ReduceOp::BitXor) if is_bitwise => Native::Xor,
            _ => {
                return memory.update(offset, width, operands, fetched, |new, old, operands| {
                    let sources = [old, operands].map(|bytes| Source::Bytes(bytes, Stage::Final));
                    cpu::fold(self.reduction(), &sources, new, Stage::Final);
                });
            }
        };
        memory.apply(offset, width, native, operands, fetched);
    }
}
