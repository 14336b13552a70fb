//! A frame's body, in whichever form spares a copy.

use bytes::Bytes;
use conga_core::memory::{Domain, MemoryFailure, MemoryKind, Reservation};
use conga_core::wire::{aligned_concat, aligned_copy};
use conga_shm::PeerBlock;
use smallvec::{SmallVec, smallvec};

use crate::memory::Pooled;

#[derive(Debug)]
pub enum Body<'a> {
    Borrowed(&'a [u8]),
    /// Borrowed parts, which a lane gathers.
    Gathered(&'a [&'a [u8]]),
    /// Aligned, so that it can be read in place.
    Owned(Bytes),
    /// Owned parts, which a lane gathers.
    Rope(Vec<Bytes>),
    /// In this rank's arena, where a neighbour can read it.
    Block(Pooled),
    /// In a neighbour's arena.
    Adopted(PeerBlock),
    /// One end of the lane had no memory for it.
    Lost(Box<MemoryFailure>),
    /// The body was written [straight to a call's buffer](crate::Receiver::place). It is not whole if the call ended
    /// meanwhile.
    Placed {
        is_whole: bool,
    },
}

impl Body<'_> {
    pub const EMPTY: Body<'static> = Body::Borrowed(&[]);

    #[inline]
    pub fn parts(&self) -> SmallVec<[&[u8]; 4]> {
        match self {
            Self::Borrowed(bytes) => smallvec![*bytes],
            Self::Gathered(parts) => SmallVec::from_slice(parts),
            Self::Owned(bytes) => smallvec![&bytes[..]],
            Self::Rope(parts) => parts.iter().map(|part| &part[..]).collect(),
            Self::Block(block) => smallvec![&block[..]],
            Self::Adopted(block) => smallvec![block.as_ref()],
            Self::Lost(_) | Self::Placed { .. } => SmallVec::new(),
        }
    }

    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "nobody asks that")]
    pub fn len(&self) -> usize {
        #[inline(never)]
        fn of_parts(body: &Body<'_>) -> usize {
            body.parts().iter().map(|part| part.len()).sum()
        }
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Lost(failure) => failure.bytes,
            other => of_parts(other),
        }
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self, Self::Borrowed(_) | Self::Gathered(_))
    }

    /// Fills `into` with the bytes from `skip` on.
    pub fn copy_into(&self, skip: usize, into: &mut [u8]) {
        self.copy_with(skip, into, <[u8]>::copy_from_slice);
    }

    /// As `copy_into`, with `copy` for each part.
    #[inline]
    pub(crate) fn copy_with(&self, mut skip: usize, mut into: &mut [u8], copy: impl Fn(&mut [u8], &[u8])) {
        for part in self.parts() {
            let rest = &part[skip.min(part.len())..];
            skip -= part.len() - rest.len();
            let room = into.split_off_mut(..rest.len().min(into.len())).expect("it is within the length");
            copy(room, &rest[..room.len()]);
        }
    }

    #[inline]
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Borrowed(&[]))
    }

    pub fn into_owned(self) -> Body<'static> {
        match self {
            Self::Borrowed(bytes) => Body::Owned(aligned_copy(bytes)),
            Self::Gathered(parts) => Body::Owned(aligned_concat(parts)),
            Self::Owned(bytes) => Body::Owned(bytes),
            Self::Rope(parts) => Body::Rope(parts),
            Self::Block(block) => Body::Block(block),
            Self::Adopted(block) => Body::Adopted(block),
            Self::Lost(failure) => Body::Lost(failure),
            Self::Placed { is_whole } => Body::Placed { is_whole },
        }
    }

    /// Makes the body owned, so that it can be queued. If that takes a copy, `domain` is charged for it.
    pub fn keep(self, domain: &Domain) -> (Body<'static>, Option<Reservation>) {
        let charge = self.is_borrowed().then(|| domain.charge(MemoryKind::Host, self.len()));
        (self.into_owned(), charge)
    }

    /// The body as contiguous, aligned bytes. They are no longer charged to a domain, so whoever keeps them must charge
    /// them.
    #[inline]
    pub fn arrive(self) -> Result<(Bytes, MemoryKind), MemoryFailure> {
        Ok(match self {
            Self::Borrowed(bytes) => (aligned_copy(bytes), MemoryKind::Host),
            Self::Owned(bytes) => (bytes, MemoryKind::Host),
            Self::Block(block) => (Bytes::from_owner(block.memory), MemoryKind::Shared),
            Self::Adopted(block) => (Bytes::from_owner(block), MemoryKind::Shared),
            Self::Lost(failure) => return Err(*failure),
            parts => (aligned_concat(&parts.parts()), MemoryKind::Host),
        })
    }
}
