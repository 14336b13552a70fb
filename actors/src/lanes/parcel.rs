//! A frame's body once it has arrived.

use std::ops::Deref;

use bytes::Bytes;
use conga_core::memory::{MemoryFailure, MemoryKind};
use conga_core::wire::aligned_copy;

use super::Body;

/// A body up to this length has no memory of its own, so none is charged for it.
pub(crate) const TINY_BYTES: usize = 32;

/// Contiguous, and aligned for any archive.
#[derive(Debug)]
pub enum Parcel {
    /// A few bytes, and their length. Allocating for these would cost more than using them.
    Tiny(Aligned, u8),
    Held(Bytes),
}

#[derive(Debug)]
#[repr(align(16))]
pub struct Aligned([u8; TINY_BYTES]);

impl Parcel {
    pub const EMPTY: Self = Self::Tiny(Aligned([0; TINY_BYTES]), 0);

    #[inline(always)]
    pub(crate) fn of(body: Body<'_>) -> Result<(Self, MemoryKind), MemoryFailure> {
        match body {
            Body::Borrowed(bytes) if bytes.len() <= TINY_BYTES => {
                let mut tiny = [0; TINY_BYTES];
                tiny[..bytes.len()].copy_from_slice(bytes);
                Ok((Self::Tiny(Aligned(tiny), bytes.len() as u8), MemoryKind::Host))
            }
            body => body.arrive().map(|(bytes, memory)| (Self::Held(bytes), memory)),
        }
    }

    #[inline]
    pub fn is_tiny(&self) -> bool {
        matches!(self, Self::Tiny(..))
    }

    /// A handle to `part`, which shares this memory if it can.
    pub fn share(&self, part: &[u8]) -> Bytes {
        let (whole, wanted) = (self.as_ptr_range(), part.as_ptr_range());
        match self {
            Self::Held(bytes) if whole.start <= wanted.start && wanted.end <= whole.end => bytes.slice_ref(part),
            _ => aligned_copy(part),
        }
    }
}

impl Deref for Parcel {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Tiny(bytes, len) => &bytes.0[..usize::from(*len)],
            Self::Held(bytes) => bytes,
        }
    }
}
