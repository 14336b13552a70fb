//! Folds in host memory, compiled for several instruction sets and chosen at run time.

mod number;
#[cfg(test)]
mod tests;

use bytemuck::{cast_slice, cast_slice_mut};
use conga_core::{Bool, DataType, ReduceOp, e4m3, e5m2};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};
use number::{Accumulator, NarrowFloat};

use crate::{Reduction, Stage};

/// Elements that are folded at a time, with the running total in the first-level cache.
const BLOCK: usize = 512;

#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// What the destination holds beforehand.
    Destination,
    Bytes(&'a [u8], Stage),
}

/// Reduces `sources`, from left to right, into `into`. All must be aligned and have as many elements.
pub fn fold(reduction: Reduction, sources: &[Source<'_>], into: &mut [u8], stage: Stage) {
    if into.is_empty() {
        return;
    }
    #[cfg(target_arch = "x86_64")]
    {
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq") {
            // SAFETY: the processor has these instructions.
            return unsafe { fold_avx512(reduction, sources, into, stage) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has these instructions.
            return unsafe { fold_avx2(reduction, sources, into, stage) };
        }
    }
    fold_any(reduction, sources, into, stage);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512dq")]
fn fold_avx512(reduction: Reduction, sources: &[Source<'_>], into: &mut [u8], stage: Stage) {
    fold_any(reduction, sources, into, stage);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn fold_avx2(reduction: Reduction, sources: &[Source<'_>], into: &mut [u8], stage: Stage) {
    fold_any(reduction, sources, into, stage);
}

#[inline(always)]
fn fold_any(reduction: Reduction, sources: &[Source<'_>], into: &mut [u8], stage: Stage) {
    let (op, divisor) = (reduction.op, reduction.divisor(stage));
    match reduction.data_type {
        DataType::F32 => fold_plain::<f32>(op, divisor, sources, cast_slice_mut(into)),
        DataType::F64 => fold_plain::<f64>(op, divisor, sources, cast_slice_mut(into)),
        DataType::I8 => fold_plain::<i8>(op, divisor, sources, cast_slice_mut(into)),
        DataType::I32 => fold_plain::<i32>(op, divisor, sources, cast_slice_mut(into)),
        DataType::I64 => fold_plain::<i64>(op, divisor, sources, cast_slice_mut(into)),
        DataType::U8 => fold_plain::<u8>(op, divisor, sources, into),
        DataType::U32 => fold_plain::<u32>(op, divisor, sources, cast_slice_mut(into)),
        DataType::U64 => fold_plain::<u64>(op, divisor, sources, cast_slice_mut(into)),
        DataType::I16 => fold_plain::<i16>(op, divisor, sources, cast_slice_mut(into)),
        DataType::U16 => fold_plain::<u16>(op, divisor, sources, cast_slice_mut(into)),
        DataType::Bool => fold_plain::<Bool>(op, divisor, sources, cast_slice_mut(into)),
        DataType::Complex32 => fold_plain::<Complex32>(op, divisor, sources, cast_slice_mut(into)),
        DataType::Complex64 => fold_plain::<Complex64>(op, divisor, sources, cast_slice_mut(into)),
        DataType::E4m3 => fold_narrow::<e4m3>(op, divisor, sources, into, stage),
        DataType::E5m2 => fold_narrow::<e5m2>(op, divisor, sources, into, stage),
        DataType::F16 => fold_narrow::<f16>(op, divisor, sources, into, stage),
        DataType::Bf16 => fold_narrow::<bf16>(op, divisor, sources, into, stage),
        other => unreachable!("no kernel for {other}"),
    }
}

/// Evaluates `$body` with `$apply` bound to the operation, so that each gets a loop of its own.
macro_rules! with_op {
    ($op:expr, $apply:ident => $body:expr) => {
        with_op!($op, $apply, $body, Sum sum, Average sum, Product product, Min least, Max greatest, BitAnd and, BitOr or, BitXor xor)
    };
    ($op:expr, $apply:ident, $body:expr, $($variant:ident $method:ident),*) => {
        match $op {
            $(ReduceOp::$variant => {
                let $apply = Accumulator::$method;
                $body
            })*
            other => unreachable!("no kernel for {other}"),
        }
    };
}

#[inline(always)]
fn combine<T: Accumulator>(op: ReduceOp, total: &mut [T], next: &[T]) {
    assert_eq!(total.len(), next.len());
    with_op!(op, apply => for (total, next) in total.iter_mut().zip(next) {
        *total = T::canonical(apply(*total, *next));
    })
}

#[inline(always)]
fn finish<T: Accumulator>(total: &mut [T], divisor: u32) {
    for total in total {
        *total = if divisor == 1 { total.canonical() } else { total.divided(divisor).canonical() };
    }
}

#[inline(always)]
fn fold_plain<T: Accumulator>(op: ReduceOp, divisor: u32, sources: &[Source<'_>], into: &mut [T]) {
    use Source::{Bytes, Destination};
    match (sources, divisor) {
        // With NaN made canonical, every operation commutes bit for bit.
        ([Destination, Bytes(other, _)] | [Bytes(other, _), Destination], 1) => combine(op, into, cast_slice(other)),
        ([Bytes(a, _), Bytes(b, _)], 1) => {
            let (a, b) = (cast_slice::<_, T>(a), cast_slice::<_, T>(b));
            assert!(a.len() == into.len() && b.len() == into.len());
            with_op!(op, apply => for ((into, a), b) in into.iter_mut().zip(a).zip(b) {
                *into = T::canonical(apply(*a, *b));
            })
        }
        _ => {
            let mut total = [T::zeroed(); BLOCK];
            for (block, into) in into.chunks_mut(BLOCK).enumerate() {
                let total = &mut total[..into.len()];
                for (index, source) in sources.iter().enumerate() {
                    let next = match source {
                        Destination => &*into,
                        Bytes(bytes, _) => &cast_slice(bytes)[block * BLOCK..][..into.len()],
                    };
                    if index == 0 { total.copy_from_slice(next) } else { combine(op, total, next) }
                }
                finish(total, divisor);
                into.copy_from_slice(total);
            }
        }
    }
}

#[inline(always)]
fn fold_narrow<H: NarrowFloat>(op: ReduceOp, divisor: u32, sources: &[Source<'_>], into: &mut [u8], stage: Stage) {
    let len = into.len() / if stage == Stage::Final { size_of::<H>() } else { 4 };
    let (mut total, mut widened) = ([0.0; BLOCK], [0.0; BLOCK]);
    for start in (0..len).step_by(BLOCK) {
        let block = start..len.min(start + BLOCK);
        let (total, widened) = (&mut total[..block.len()], &mut widened[..block.len()]);
        for (index, source) in sources.iter().enumerate() {
            let (bytes, stage) = match *source {
                Source::Destination => (&*into, stage),
                Source::Bytes(bytes, stage) => (bytes, stage),
            };
            let next = match stage {
                Stage::Partial => &cast_slice(bytes)[block.clone()],
                Stage::Final => {
                    H::widen(&cast_slice(bytes)[block.clone()], widened);
                    &*widened
                }
            };
            if index == 0 { total.copy_from_slice(next) } else { combine(op, total, next) }
        }
        finish(total, divisor);
        match stage {
            Stage::Partial => cast_slice_mut(into)[block].copy_from_slice(total),
            Stage::Final => H::narrow(total, &mut cast_slice_mut(into)[block]),
        }
    }
}
