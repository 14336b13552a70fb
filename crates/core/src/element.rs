//! What collectives carry, and how they combine it.

use std::marker::PhantomData;

use half::{bf16, f16};
use strum::Display;

use crate::Error;
use crate::catalogue::catalogue;

/// An element type as a run-time value. It prints and parses as the Rust type's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum DataType {
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// IEEE half precision, `f16`.
    F16,
    /// The top half of an `f32`, `bf16`.
    Bf16,
    /// `i8`.
    I8,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u8`.
    U8,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
}

catalogue!(DataType, "a data type": F32, F64, F16, Bf16, I8, I32, I64, U8, U32, U64);

impl DataType {
    /// The size of one number in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// The type in which a reduction keeps its partial results.
    #[doc(hidden)]
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 => Self::F32,
            other => other,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::Bf16)
    }
}

/// How a reduction combines elements. It prints and parses in lower case.
///
/// Integers wrap, and a NaN result is always the canonical quiet NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Adds.
    Sum,
    /// Multiplies.
    Product,
    /// NaN if any input is NaN; −0 is below +0.
    Min,
    /// NaN if any input is NaN; −0 is below +0.
    Max,
    /// The sum divided by the number of ranks. Integers round towards zero.
    Average,
    /// For integers only.
    BitAnd,
    /// For integers only.
    BitOr,
    /// For integers only.
    BitXor,
}

catalogue!(ReduceOp, "a reduction": Sum, Product, Min, Max, Average, BitAnd, BitOr, BitXor);

impl ReduceOp {
    /// Whether the operation is defined on `data_type`.
    pub const fn supports(self, data_type: DataType) -> bool {
        !(data_type.is_float() && matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor))
    }
}

/// A name without its case, spaces, hyphens and underscores.
pub(crate) fn plain(name: &str) -> String {
    name.to_lowercase().replace(|c: char| c.is_whitespace() || matches!(c, '-' | '_'), "")
}

pub(crate) fn parse<T: Copy + ToString>(all: &[T], text: &str, what: &str) -> Result<T, Error> {
    let found = all.iter().find(|variant| plain(&variant.to_string()) == plain(text));
    found.copied().ok_or_else(|| {
        let known: Vec<_> = all.iter().map(T::to_string).collect();
        Error::invalid(format!("{text:?} is not {what}; choose from {}", known.join(", ")))
    })
}

type ByteFold = fn(&mut [u8], &[u8]);

mod private {
    pub trait Sealed {}
}

/// What buffers hold: a number of a [`DataType`], an array of elements, or a [`Located`] number.
///
/// Built-in operations treat an array number by number, and a user's operation gets it whole. It is sealed.
pub trait Element: bytemuck::Pod + Send + Sync + Unpin + PartialEq + std::fmt::Debug + private::Sealed {
    /// The type of its numbers, as a run-time value.
    const DATA_TYPE: DataType;

    /// Folds bytes into bytes by min or by max, if that is not done number by number.
    #[doc(hidden)]
    const LOCATED: Option<[ByteFold; 2]> = None;
}

macro_rules! elements {
    ($($rust:ty => $variant:ident),*) => {$(
        impl private::Sealed for $rust {}
        impl Element for $rust {
            const DATA_TYPE: DataType = DataType::$variant;
        }
        const _: () = assert!(size_of::<$rust>() == DataType::$variant.size());
    )*};
}

elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => Bf16, i8 => I8, i32 => I32, i64 => I64, u8 => U8, u32 => U32, u64 => U64);

impl<T: Element, const N: usize> private::Sealed for [T; N] {}

impl<T: Element, const N: usize> Element for [T; N] {
    const DATA_TYPE: DataType = {
        assert!(N > 0, "an element cannot be empty");
        T::DATA_TYPE
    };
    const LOCATED: Option<[ByteFold; 2]> = T::LOCATED;
}

/// A number and where it is from. [`Min`](ReduceOp::Min) and [`Max`](ReduceOp::Max) keep the winner's location, or
/// the lowest of equal numbers'. A NaN always wins, and −0 is below +0.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Located<T>([u64; 2], PhantomData<T>);

impl<T: Element + PartialOrd> Located<T> {
    /// `location` is any number, such as a rank or an index.
    pub fn new(value: T, location: u64) -> Self {
        const { assert!(size_of::<T>() == T::DATA_TYPE.size(), "only a single number has a location") };
        let mut words = [0, location];
        bytemuck::bytes_of_mut(&mut words)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self(words, PhantomData)
    }

    /// The number.
    pub fn value(self) -> T {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&self.0)[..size_of::<T>()])
    }

    /// Where it is from.
    pub fn location(self) -> u64 {
        self.0[1]
    }

    fn fold<const MAX: bool>(totals: &mut [u8], next: &[u8]) {
        for (total, next) in
            bytemuck::cast_slice_mut::<_, Self>(totals).iter_mut().zip(bytemuck::cast_slice::<_, Self>(next))
        {
            let is_nan = |each: &Self| each.value().partial_cmp(&each.value()).is_none();
            // Equal numbers differ in their bits only as zeros, of which −0 has a bit set.
            let by_value = next.value().partial_cmp(&total.value()).map(|order| order.then(total.0[0].cmp(&next.0[0])));
            let order = by_value
                .map_or_else(|| is_nan(total).cmp(&is_nan(next)), |order| if MAX { order.reverse() } else { order });
            if order.then((next.0[1], next.0[0]).cmp(&(total.0[1], total.0[0]))).is_lt() {
                *total = *next;
            }
        }
    }
}

impl<T: Element + PartialOrd> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value(), self.location()) == (other.value(), other.location())
    }
}

impl<T: Element + PartialOrd> std::fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.location())
    }
}

impl<T> private::Sealed for Located<T> {}

impl<T: Element + PartialOrd> Element for Located<T> {
    const DATA_TYPE: DataType = T::DATA_TYPE;
    const LOCATED: Option<[ByteFold; 2]> = Some([Self::fold::<false>, Self::fold::<true>]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_and_ops_print_and_parse() {
        for data_type in DataType::ALL {
            assert_eq!(data_type.to_string().parse(), Ok(*data_type));
        }
        for op in ReduceOp::ALL {
            assert_eq!(op.to_string().parse(), Ok(*op));
        }
        assert_eq!(" BF16\n".parse(), Ok(DataType::Bf16));
        assert_eq!(ReduceOp::Product.to_string(), "product");
        assert!("f128".parse::<DataType>().unwrap_err().to_string().contains("choose from f32, f64"));
    }
}
