//! Arithmetic on one element, written so that loops over it vectorise.

use bytemuck::Pod;
use conga_core::{Bool, e4m3, e5m2};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_complex::Complex;

/// Default methods that panic. Each type overrides those that [`ReduceOp::supports`](conga_core::ReduceOp::supports)
/// allows for it.
macro_rules! operations {
    ($($name:ident),*) => {$(
        fn $name(self, _: Self) -> Self {
            unreachable!("calls are checked first")
        }
    )*};
}

/// A type in which partial results are kept.
pub(super) trait Accumulator: Pod {
    operations!(sum, product, least, greatest, and, or, xor);

    fn divided(self, _: u32) -> Self {
        unreachable!("it has no average")
    }

    /// Replaces any NaN with one fixed NaN, so that every CPU and GPU gives the same bits.
    fn canonical(self) -> Self;
}

macro_rules! integers {
    ($($int:ty => $divides_as:ty),*) => {$(
        impl Accumulator for $int {
            #[inline(always)] fn sum(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)] fn product(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)] fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)] fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)] fn and(self, other: Self) -> Self { self & other }
            #[inline(always)] fn or(self, other: Self) -> Self { self | other }
            #[inline(always)] fn xor(self, other: Self) -> Self { self ^ other }
            #[inline(always)] fn divided(self, by: u32) -> Self { (self as $divides_as / by as $divides_as) as Self }
            #[inline(always)] fn canonical(self) -> Self { self }
        }
    )*};
}

integers!(i8 => i32, i16 => i32, i32 => i32, i64 => i64, u8 => u32, u16 => u32, u32 => u32, u64 => u64);

macro_rules! floats {
    ($($float:ty => $nan:expr),*) => {$(
        impl Accumulator for $float {
            #[inline(always)] fn sum(self, other: Self) -> Self { self + other }
            #[inline(always)] fn product(self, other: Self) -> Self { self * other }
            // The two picks differ only for zeros of both signs or a NaN; or-ing their bits gives −0 or a NaN.
            #[inline(always)] fn least(self, other: Self) -> Self {
                let pick = |a: Self, b: Self| if a < b { a } else { b };
                pick(self, other).or(pick(other, self))
            }
            #[inline(always)] fn greatest(self, other: Self) -> Self { -(-self).least(-other) }
            #[inline(always)] fn or(self, other: Self) -> Self { Self::from_bits(self.to_bits() | other.to_bits()) }
            #[inline(always)] fn divided(self, by: u32) -> Self { self / by as Self }
            // On the bits, since the compiler may treat all NaNs as one and drop a float select.
            #[inline(always)] fn canonical(self) -> Self {
                let is_nan = self.abs().to_bits().cast_signed() > Self::INFINITY.to_bits().cast_signed();
                Self::from_bits(if is_nan { $nan } else { self.to_bits() })
            }
        }

        impl Accumulator for Complex<$float> {
            #[inline(always)] fn sum(self, other: Self) -> Self { self + other }
            #[inline(always)] fn product(self, other: Self) -> Self { self * other }
            #[inline(always)] fn divided(self, by: u32) -> Self { self / by as $float }
            #[inline(always)] fn canonical(self) -> Self { Self::new(self.re.canonical(), self.im.canonical()) }
        }
    )*};
}

floats!(f32 => 0x7fc0_0000, f64 => 0x7ff8_0000_0000_0000);

#[rustfmt::skip]
impl Accumulator for Bool {
    #[inline(always)] fn least(self, other: Self) -> Self { self.and(other) }
    #[inline(always)] fn greatest(self, other: Self) -> Self { self.or(other) }
    #[inline(always)] fn and(self, other: Self) -> Self { (self.get() & other.get()).into() }
    #[inline(always)] fn or(self, other: Self) -> Self { (self.get() | other.get()).into() }
    #[inline(always)] fn xor(self, other: Self) -> Self { (self.get() ^ other.get()).into() }
    #[inline(always)] fn canonical(self) -> Self { self.get().into() }
}

/// A float of 8 or 16 bits, which computes as `f32`.
pub(super) trait NarrowFloat: Pod {
    fn widen(from: &[Self], into: &mut [f32]);
    /// Rounds to nearest even. A canonical NaN stays one.
    fn narrow(from: &[f32], into: &mut [Self]);
}

impl NarrowFloat for f16 {
    #[inline(always)]
    fn widen(from: &[Self], into: &mut [f32]) {
        from.convert_to_f32_slice(into);
    }

    #[inline(always)]
    fn narrow(from: &[f32], into: &mut [Self]) {
        into.convert_from_f32_slice(from);
    }
}

// The half crate's conversions of bf16 branch on NaN and do not vectorise.
impl NarrowFloat for bf16 {
    #[inline(always)]
    fn widen(from: &[Self], into: &mut [f32]) {
        for (wide, narrow) in into.iter_mut().zip(from) {
            *wide = f32::from_bits(u32::from(narrow.to_bits()) << 16);
        }
    }

    #[inline(always)]
    fn narrow(from: &[f32], into: &mut [Self]) {
        for (narrow, wide) in into.iter_mut().zip(from) {
            let bits = wide.to_bits();
            *narrow = bf16::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16);
        }
    }
}

macro_rules! bytes {
    ($($float:ty),*) => {$(
        impl NarrowFloat for $float {
            #[inline(always)]
            fn widen(from: &[Self], into: &mut [f32]) {
                for (wide, narrow) in into.iter_mut().zip(from) {
                    *wide = narrow.to_f32();
                }
            }

            #[inline(always)]
            fn narrow(from: &[f32], into: &mut [Self]) {
                for (narrow, wide) in into.iter_mut().zip(from) {
                    *narrow = Self::from_f32(*wide);
                }
            }
        }
    )*};
}

bytes!(e4m3, e5m2);
