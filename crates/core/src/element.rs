//! What collectives carry, and how they combine it.

use std::str::FromStr;

use half::{bf16, f16};
use strum::{Display, FromRepr, VariantArray};

use crate::Error;

/// An element type as a run-time value. It prints and parses as the Rust type's name.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Display,
    FromRepr,
    VariantArray,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum DataType {
    F32,
    F64,
    F16,
    Bf16,
    I8,
    I32,
    I64,
    U8,
    U32,
    U64,
}

impl DataType {
    /// Every type.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// The type in which a reduction keeps its partial results.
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
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Display,
    FromRepr,
    VariantArray,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum ReduceOp {
    Sum,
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

impl ReduceOp {
    /// Every operation.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Whether the operation is defined on `data_type`.
    pub const fn supports(self, data_type: DataType) -> bool {
        !(data_type.is_float() && matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor))
    }
}

fn parse<T: VariantArray + Copy + ToString>(text: &str, what: &str) -> Result<T, Error> {
    let found = T::VARIANTS.iter().find(|variant| variant.to_string().eq_ignore_ascii_case(text.trim()));
    found.copied().ok_or_else(|| {
        let known: Vec<_> = T::VARIANTS.iter().map(T::to_string).collect();
        Error::invalid(format!("{text:?} is not {what}; choose from {}", known.join(", ")))
    })
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text, "a data type")
    }
}

impl FromStr for ReduceOp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text, "a reduction")
    }
}

mod private {
    pub trait Sealed {}
}

/// A number that collectives can carry: one of the types of [`DataType`].
pub trait Element: bytemuck::Pod + Send + Sync + Unpin + PartialEq + std::fmt::Debug + private::Sealed {
    /// This type as a run-time value.
    const DATA_TYPE: DataType;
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
