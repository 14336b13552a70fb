//! Inputs that differ by rank and place, and whose reduction is exact in any order.

use conga::cudarc::driver::DeviceRepr;
use conga::{Element, ReduceOp, bf16, f16};

pub trait Sample: Element + DeviceRepr {
    fn given(op: ReduceOp, rank: usize, index: usize) -> Self;

    /// The serial answer.
    fn reduced(op: ReduceOp, values: impl ExactSizeIterator<Item = Self>) -> Self;
}

fn noise(rank: usize, index: usize) -> u64 {
    let mixed = (((rank as u64) << 40) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(24)
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl Sample for $int {
            fn given(op: ReduceOp, rank: usize, index: usize) -> Self {
                // Odd factors keep a product from running out to zero.
                (noise(rank, index) | u64::from(op == ReduceOp::Product)) as Self
            }

            fn reduced(op: ReduceOp, values: impl ExactSizeIterator<Item = Self>) -> Self {
                let divisor = if op == ReduceOp::Average { values.len() as i128 } else { 1 };
                let total = values.reduce(|a, b| match op {
                    ReduceOp::Product => a.wrapping_mul(b),
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                    ReduceOp::BitAnd => a & b,
                    ReduceOp::BitOr => a | b,
                    ReduceOp::BitXor => a ^ b,
                    _ => a.wrapping_add(b),
                });
                (i128::from(total.unwrap_or(0)) / divisor) as Self
            }
        }
    )*};
}

integers!(i8, i32, i64, u8, u32, u64);

macro_rules! floats {
    ($($float:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl Sample for $float {
            fn given(op: ReduceOp, rank: usize, index: usize) -> Self {
                let noise = noise(rank, index);
                $narrow(match op {
                    ReduceOp::Product => [0.5, 2.0, -1.0, 1.0][noise as usize % 4],
                    _ => (noise % 509) as $wide - 254.0,
                })
            }

            fn reduced(op: ReduceOp, values: impl ExactSizeIterator<Item = Self>) -> Self {
                let divisor = if op == ReduceOp::Average { values.len() as $wide } else { 1.0 };
                let total = values.map(<$wide>::from).reduce(|a, b| match op {
                    ReduceOp::Product => a * b,
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                    _ => a + b,
                });
                $narrow(total.unwrap_or(0.0) / divisor)
            }
        }
    )*};
}

floats! {
    f32: f32, f32::from;
    f64: f64, f64::from;
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
}
