//! Atomic changes to a window's numbers. None takes a lock, so a rank may die or stop in the middle of one.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::WindowMemory;

/// Bytes whose new values are computed together.
const BLOCK: usize = 512;

/// An operation that has an atomic instruction.
#[derive(Clone, Copy, Debug)]
pub enum Native {
    Add,
    And,
    Or,
    Xor,
    Swap,
}

pub(super) struct Number<'a> {
    address: *mut u8,
    width: usize,
    memory: PhantomData<&'a WindowMemory>,
}

/// Evaluates `$body` with `$atomic` of the number's width, and `$int` as its integer type.
macro_rules! with_atomic {
    ($number:expr, $atomic:ident, $int:ident => $body:expr) => {
        with_atomic!($number, $atomic, $int, $body, 1 AtomicU8 u8, 2 AtomicU16 u16, 4 AtomicU32 u32, 8 AtomicU64 u64)
    };
    ($number:expr, $atomic:ident, $int:ident, $body:expr, $($width:literal $type:ident $plain:ident),*) => {
        match $number.width {
            $($width => {
                #[allow(dead_code, reason = "not every body names it")]
                type $int = $plain;
                // SAFETY: `Number::at` checked that the number is mapped, and aligned to its width.
                let $atomic = unsafe { $type::from_ptr($number.address.cast()) };
                $body
            })*
            width => unreachable!("no number has {width} bytes"),
        }
    };
}

#[inline]
fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.try_into().expect("one number's bytes")
}

impl<'a> Number<'a> {
    #[inline]
    pub fn at(memory: &'a WindowMemory, offset: usize, width: usize) -> Self {
        assert!(width.is_power_of_two() && offset & (width - 1) == 0, "accesses are checked first");
        Self { address: memory.at(offset, width), width, memory: PhantomData }
    }

    #[inline]
    pub fn store(&self, bytes: &[u8]) {
        with_atomic!(self, atomic, Int => atomic.store(Int::from_ne_bytes(array(bytes)), Release));
    }

    #[inline]
    pub fn load_into(&self, into: &mut [u8]) {
        with_atomic!(self, atomic, Int => into.copy_from_slice(&atomic.load(Relaxed).to_ne_bytes()));
    }

    /// `expected` gets what was found.
    #[inline]
    fn replace(&self, expected: &mut [u8], new: &[u8]) -> bool {
        with_atomic!(self, atomic, Int => {
            let [old, new] = [&*expected, new].map(|bytes| Int::from_ne_bytes(array(bytes)));
            let found = atomic.compare_exchange(old, new, SeqCst, SeqCst);
            found.map_err(|found| expected.copy_from_slice(&found.to_ne_bytes())).is_ok()
        })
    }
}

/// In these methods, `before` receives the old values, unless it is empty.
impl WindowMemory {
    #[inline]
    pub fn apply(&self, offset: usize, width: usize, native: Native, operands: &[u8], before: &mut [u8]) {
        let mut before = before.chunks_exact_mut(width);
        for (operand, at) in operands.chunks_exact(width).zip((offset..).step_by(width)) {
            let number = Number::at(self, at, width);
            with_atomic!(number, atomic, Int => {
                let operand = Int::from_ne_bytes(array(operand));
                let old = match native {
                    Native::Add => atomic.fetch_add(operand, SeqCst),
                    Native::And => atomic.fetch_and(operand, SeqCst),
                    Native::Or => atomic.fetch_or(operand, SeqCst),
                    Native::Xor => atomic.fetch_xor(operand, SeqCst),
                    Native::Swap => atomic.swap(operand, SeqCst),
                };
                if let Some(before) = before.next() {
                    before.copy_from_slice(&old.to_ne_bytes());
                }
            });
        }
    }

    /// `combine` writes the new numbers, given the old ones and the operands.
    pub fn update(
        &self,
        offset: usize,
        width: usize,
        operands: &[u8],
        before: &mut [u8],
        combine: impl Fn(&mut [u8], &[u8], &[u8]),
    ) {
        #[repr(align(8))]
        struct Block([u8; BLOCK]);

        let (mut old, mut new, mut before) = (Block([0; BLOCK]), Block([0; BLOCK]), before.chunks_mut(BLOCK));
        for (operands, start) in operands.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            let (old, new) = (&mut old.0[..operands.len()], &mut new.0[..operands.len()]);
            // This read is not atomic, but each compare-and-swap below checks it.
            self.read(start, width, old);
            combine(new, old, operands);
            for one in (0..operands.len()).step_by(width).map(|at| at..at + width) {
                let (number, old, new) =
                    (Number::at(self, start + one.start, width), &mut old[one.clone()], &mut new[one.clone()]);
                while !number.replace(old, new) {
                    combine(new, old, &operands[one.clone()]);
                }
            }
            if let Some(before) = before.next() {
                before.copy_from_slice(old);
            }
        }
    }

    /// `expected` gets what was found.
    pub fn compare_swap(&self, offset: usize, expected: &mut [u8], new: &[u8]) {
        Number::at(self, offset, new.len()).replace(expected, new);
    }
}
