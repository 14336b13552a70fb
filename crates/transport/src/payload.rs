//! A frame's body once it has arrived.

use std::ops::Deref;

use bytes::Bytes;
use conga_core::memory::{MemoryFailure, MemoryKind};
use conga_core::wire::aligned_copy;
use conga_shm::Recycled;

use crate::Body;

/// A body up to this length has no memory of its own, so none is charged for it.
pub const TINY_BYTES: usize = 32;

/// The bytes are contiguous, and aligned so that any rkyv archive can be read in place.
#[derive(Debug)]
pub struct Payload(Recycled<Storage>);

#[derive(Debug)]
enum Storage {
    /// A few bytes, and their length.
    Tiny(Aligned, usize),
    Held(Bytes),
}

#[derive(Debug)]
#[repr(align(16))]
struct Aligned([u128; TINY_BYTES / 16]);

impl Payload {
    pub fn empty() -> Self {
        Self::tiny(&[])
    }

    #[inline(always)]
    pub fn of(body: &mut Body<'_>) -> Result<(Self, MemoryKind), Box<MemoryFailure>> {
        #[inline(never)]
        fn held(body: &mut Body<'_>) -> Result<(Payload, MemoryKind), Box<MemoryFailure>> {
            body.take().arrive().map(|(bytes, memory)| (Payload::holding(bytes), memory)).map_err(Box::new)
        }
        match body {
            Body::Borrowed(bytes) if bytes.len() <= TINY_BYTES => Ok((Self::tiny(bytes), MemoryKind::Host)),
            body => held(body),
        }
    }

    #[inline(always)]
    fn tiny(bytes: &[u8]) -> Self {
        let mut storage = Recycled::uninit().fill(Storage::Tiny(Aligned([0, 0]), bytes.len()));
        if let Storage::Tiny(room, _) = &mut *storage {
            bytemuck::bytes_of_mut(&mut room.0)[..bytes.len()].copy_from_slice(bytes);
        }
        Self(storage)
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        if bytes.len() <= TINY_BYTES { Self::tiny(bytes) } else { Self::holding(aligned_copy(bytes)) }
    }

    /// `bytes` must be aligned.
    #[inline]
    pub fn holding(bytes: Bytes) -> Self {
        Self(Recycled::uninit().fill(Storage::Held(bytes)))
    }

    /// Its memory, unless it is tiny.
    #[inline]
    pub fn held(&self) -> Option<&Bytes> {
        match &*self.0 {
            Storage::Held(bytes) => Some(bytes),
            Storage::Tiny(..) => None,
        }
    }

    /// A handle to `part`, which shares this memory if it can.
    pub fn share(&self, part: &[u8]) -> Bytes {
        let (whole, wanted) = (self.as_ptr_range(), part.as_ptr_range());
        match self.held() {
            Some(bytes) if whole.start <= wanted.start && wanted.end <= whole.end => bytes.slice_ref(part),
            _ => aligned_copy(part),
        }
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &*self.0 {
            Storage::Tiny(bytes, len) => &bytemuck::bytes_of(&bytes.0)[..*len],
            Storage::Held(bytes) => bytes,
        }
    }
}
