//! A frame's body, in whichever form spares a copy.

use bytes::Bytes;
use conga_core::wire::aligned_copy;
use conga_shm::Block;

#[derive(Debug)]
pub enum Body<'a> {
    Borrowed(&'a [u8]),
    /// Aligned, so that it can be read in place.
    Owned(Bytes),
    /// Parts that a lane gathers.
    Rope(Vec<Bytes>),
    /// Already where a neighbour can read it.
    Block(Block),
}

impl Body<'_> {
    pub const EMPTY: Body<'static> = Body::Borrowed(&[]);

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Owned(bytes) => bytes.len(),
            Self::Rope(parts) => parts.iter().map(Bytes::len).sum(),
            Self::Block(block) => block.len(),
        }
    }

    #[inline]
    pub(crate) fn copy_into(&self, mut into: &mut [u8]) {
        match self {
            Self::Borrowed(bytes) => into.copy_from_slice(bytes),
            Self::Owned(bytes) => into.copy_from_slice(bytes),
            Self::Block(block) => into.copy_from_slice(block),
            Self::Rope(parts) => {
                for part in parts {
                    into.split_off_mut(..part.len()).expect("the lengths agree").copy_from_slice(part);
                }
            }
        }
    }

    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Borrowed(&[]))
    }

    pub(crate) fn into_owned(self) -> Body<'static> {
        match self {
            Self::Borrowed(bytes) => Body::Owned(aligned_copy(bytes)),
            Self::Owned(bytes) => Body::Owned(bytes),
            Self::Rope(parts) => Body::Rope(parts),
            Self::Block(block) => Body::Block(block),
        }
    }

    /// Contiguous and aligned.
    #[inline]
    pub(crate) fn into_bytes(self) -> Bytes {
        match self {
            Self::Borrowed(bytes) => aligned_copy(bytes),
            Self::Owned(bytes) => bytes,
            Self::Rope(parts) => conga_core::wire::aligned_concat(&parts),
            Self::Block(block) => Bytes::from_owner(block),
        }
    }
}
