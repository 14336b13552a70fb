//! What collectives carry, and how they combine it.

mod boolean;
mod code;
mod float8;
mod located;

pub use boolean::Bool;
pub use code::{ElementCode, StructDigest};
pub use float8::{e4m3, e5m2};
use half::{bf16, f16};
pub use located::Located;
use num_complex::{Complex32, Complex64};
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
    /// `i64` and `isize`.
    I64,
    /// `u8`.
    U8,
    /// `u32`.
    U32,
    /// `u64` and `usize`.
    U64,
    /// `i16`.
    I16,
    /// `u16`.
    U16,
    /// [`Bool`].
    Bool,
    /// The 8-bit float [`e4m3`].
    E4m3,
    /// The 8-bit float [`e5m2`].
    E5m2,
    /// num-complex's pair of `f32`.
    Complex32,
    /// num-complex's pair of `f64`.
    Complex64,
    /// A byte of a struct that derives [`Element`].
    #[strum(serialize = "struct byte")]
    Struct,
}

catalogue!(DataType, "a data type": F32, F64, F16, Bf16, I8, I32, I64, U8, U32, U64, I16, U16, Bool, E4m3, E5m2,
    Complex32, Complex64, Struct);

impl DataType {
    /// The size of one number in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::E4m3 | Self::E5m2 | Self::Struct => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 | Self::Complex32 => 8,
            Self::Complex64 => 16,
        }
    }

    /// The type in which a reduction keeps its partial results.
    #[doc(hidden)]
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 | Self::E4m3 | Self::E5m2 => Self::F32,
            other => other,
        }
    }

    /// The unit in which a window reads and changes this type atomically.
    #[doc(hidden)]
    pub const fn component(self) -> Self {
        match self {
            Self::Complex32 => Self::F32,
            Self::Complex64 => Self::F64,
            Self::Struct => Self::U8,
            other => other,
        }
    }

    /// Whether this is a floating-point type, real or complex.
    pub const fn is_float(self) -> bool {
        matches!(self.component().accumulator(), Self::F32 | Self::F64)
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
    /// For integers and [`Bool`].
    BitAnd,
    /// For integers and [`Bool`].
    BitOr,
    /// For integers and [`Bool`].
    BitXor,
}

catalogue!(ReduceOp, "a reduction": Sum, Product, Min, Max, Average, BitAnd, BitOr, BitXor);

impl ReduceOp {
    /// Whether the operation is defined on `data_type`.
    pub const fn supports(self, data_type: DataType) -> bool {
        let (picks, is_bitwise) =
            (matches!(self, Self::Min | Self::Max), matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor));
        match data_type {
            DataType::Struct => false,
            DataType::Bool => picks || is_bitwise,
            DataType::Complex32 | DataType::Complex64 => !picks && !is_bitwise,
            _ => !(data_type.is_float() && is_bitwise),
        }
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

/// Only Conga and its derive implement it.
pub trait Sealed {}

/// What buffers hold: a number of a [`DataType`], an array of elements, a [`Located`] number, or a struct that
/// derives it.
///
/// Built-in operations treat an array number by number, and a user's operation gets it whole.
pub trait Element: bytemuck::Pod + Send + Sync + Unpin + PartialEq + std::fmt::Debug + Sealed {
    /// The type of its numbers, as a run-time value.
    const DATA_TYPE: DataType;

    #[doc(hidden)]
    const CODE: ElementCode = ElementCode::of(Self::DATA_TYPE);

    /// The functions for `Min` and `Max`, if the element is not reduced number by number.
    #[doc(hidden)]
    const LOCATED: Option<[ByteFold; 2]> = None;
}

macro_rules! elements {
    ($($rust:ty => $variant:ident),*) => {$(
        impl Sealed for $rust {}
        impl Element for $rust {
            const DATA_TYPE: DataType = DataType::$variant;
        }
        const _: () = assert!(size_of::<$rust>() == DataType::$variant.size());
    )*};
}

elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => Bf16, i8 => I8, i32 => I32, i64 => I64, u8 => U8, u32 => U32, u64 => U64);
elements!(i16 => I16, u16 => U16, isize => I64, usize => U64, Bool => Bool, e4m3 => E4m3, e5m2 => E5m2);
elements!(Complex32 => Complex32, Complex64 => Complex64);

impl<T: Element, const N: usize> Sealed for [T; N] {}

impl<T: Element, const N: usize> Element for [T; N] {
    const DATA_TYPE: DataType = {
        assert!(N > 0, "an element cannot be empty");
        T::DATA_TYPE
    };
    const CODE: ElementCode = T::CODE;
    const LOCATED: Option<[ByteFold; 2]> = T::LOCATED;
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
