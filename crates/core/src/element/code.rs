//! How ranks tell that they mean the same element.

use super::{DataType, Element};

/// A data type's number, or above those a digest of a struct's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElementCode(u32);

impl ElementCode {
    pub const BITS: u32 = 20;
    const FIRST_DIGEST: u32 = 32;

    #[inline]
    pub const fn of(data_type: DataType) -> Self {
        Self(data_type as u32)
    }

    #[inline]
    pub const fn bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        (bits >= Self::FIRST_DIGEST || DataType::from_repr(bits as u8).is_some()).then_some(Self(bits))
    }

    #[inline]
    pub fn data_type(self) -> DataType {
        u8::try_from(self.0).ok().and_then(DataType::from_repr).unwrap_or(DataType::Struct)
    }
}

/// FNV-1a of the names, places and types of a struct's fields. It is written out because it runs at compile time.
pub struct StructDigest(u64);

impl StructDigest {
    pub const fn of<S>() -> Self {
        assert!(size_of::<S>() > 0, "an element cannot be empty");
        assert!(align_of::<S>() <= 8, "an element cannot be aligned to more than 8 bytes");
        Self(0xcbf2_9ce4_8422_2325).number(size_of::<S>())
    }

    pub const fn field<T: Element>(self, name: &str, offset: usize) -> Self {
        let placed = self.number(name.len()).bytes(name.as_bytes()).number(offset).number(size_of::<T>());
        placed.number(T::CODE.0 as usize).number(T::LOCATED.is_some() as usize)
    }

    pub const fn code(self) -> ElementCode {
        let first = ElementCode::FIRST_DIGEST;
        ElementCode(first + (self.0 % ((1 << ElementCode::BITS) - first as u64)) as u32)
    }

    const fn number(self, number: usize) -> Self {
        self.bytes(&(number as u64).to_le_bytes())
    }

    const fn bytes(mut self, mut bytes: &[u8]) -> Self {
        while let [byte, rest @ ..] = bytes {
            (self.0, bytes) = ((self.0 ^ *byte as u64).wrapping_mul(0x0100_0000_01b3), rest);
        }
        self
    }
}
