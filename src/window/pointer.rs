//! Pointers to elements on any rank.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use conga_actors::window::Opened;
use conga_core::wire::window::WindowId;
use rkyv::rancor::BoxedError;
use rkyv::{Archive, Deserialize, Place, Serialize};

use crate::message::data::data_by_rkyv;
use crate::message::decode::Decode;
use crate::message::encode::Encode;
use crate::message::layout::{Layout, Shape};
use crate::{Element, Error, Result};

/// A run of elements in one rank's part of one opening of a window. It can be sent in a message, and keeps nothing
/// open. It has 32 bytes, and compares and hashes by where it points.
pub struct GlobalPtr<T> {
    name: u64,
    offset: u64,
    len: u64,
    generation: u32,
    rank: u16,
    is_local: bool,
    pub(super) on_device: bool,
    element: PhantomData<fn() -> T>,
}

impl<T> GlobalPtr<T> {
    pub(super) fn within(window: &Opened, rank: usize, on_device: bool, bytes: [u64; 2]) -> Self {
        let (WindowId { name, generation }, is_local) = (window.part.id, rank == window.me().index());
        Self { name, offset: 0, len: 0, generation, rank: rank as u16, is_local, on_device, element: PhantomData }
            .at_bytes(bytes)
    }

    /// A pointer into the same part, from an offset and a length in bytes.
    pub(super) fn at_bytes(self, bytes: [u64; 2]) -> Self {
        let [offset, len] = bytes.map(|bytes| bytes / size_of::<T>() as u64);
        Self { offset, len, ..self }
    }

    #[inline]
    pub(super) fn bytes(self) -> [u64; 2] {
        [self.offset, self.len].map(|elements| elements.saturating_mul(size_of::<T>() as u64))
    }

    #[inline]
    pub(super) fn window_id(self) -> WindowId {
        WindowId { name: self.name, generation: self.generation }
    }

    /// The number in the job of the rank that has the elements.
    #[inline]
    pub fn rank(self) -> usize {
        self.rank.into()
    }

    /// Whether that is the rank that made or received this pointer.
    pub fn is_local(self) -> bool {
        self.is_local
    }

    /// Which opening of its window it is for, from 1.
    pub fn generation(self) -> u32 {
        self.generation
    }

    /// Where it begins in its part, in elements.
    pub fn offset(self) -> usize {
        self.offset as usize
    }

    /// The number of elements.
    #[inline]
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Whether there are no elements.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Some of its elements, or [`Error::OutOfBounds`].
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            return Err(Error::OutOfBounds { start, end, len: self.len() });
        }
        Ok(Self { offset: self.offset.saturating_add(start as u64), len: (end - start) as u64, ..self })
    }

    /// One of its elements.
    #[inline]
    pub fn at(self, index: usize) -> Result<Self> {
        self.slice(index..=index)
    }

    fn key(&self) -> impl Ord + Hash + use<T> {
        (self.name, self.generation, self.rank, self.offset, self.len)
    }

    fn words(&self) -> Words {
        let labels = u64::from(self.generation) | u64::from(self.rank) << 32 | u64::from(self.on_device) << 48;
        Words([self.name, self.offset, self.len, labels])
    }
}

impl<T> Clone for GlobalPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for GlobalPtr<T> {}

impl<T> PartialEq for GlobalPtr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl<T> Eq for GlobalPtr<T> {}

impl<T> PartialOrd for GlobalPtr<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for GlobalPtr<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl<T> Hash for GlobalPtr<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl<T> fmt::Display for GlobalPtr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, generation, offset, len, rank, .. } = self;
        write!(f, "{offset}..{} of window {name:016x}.{generation} on rank {rank}", offset.saturating_add(*len))
    }
}

impl<T> fmt::Debug for GlobalPtr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GlobalPtr({self})")
    }
}

/// A [`GlobalPtr`] in a message.
#[derive(Archive, Serialize)]
#[rkyv(derive(Debug))]
pub struct Words([u64; 4]);

impl<T> Archive for GlobalPtr<T> {
    type Archived = ArchivedWords;
    type Resolver = WordsResolver;

    fn resolve(&self, resolver: Self::Resolver, out: Place<Self::Archived>) {
        self.words().resolve(resolver, out);
    }
}

impl<T, S: Encode + ?Sized> Serialize<S> for GlobalPtr<T> {
    fn serialize(&self, serializer: &mut S) -> Result<Self::Resolver, BoxedError> {
        self.words().serialize(serializer)
    }
}

impl<T, D: Decode + ?Sized> Deserialize<GlobalPtr<T>, D> for ArchivedWords {
    fn deserialize(&self, deserializer: &mut D) -> Result<GlobalPtr<T>, BoxedError> {
        let [name, offset, len, labels] = self.0.map(u64::from);
        let (generation, rank, on_device) = (labels as u32, (labels >> 32) as u16, labels >> 48 != 0);
        let is_local = deserializer.node()?.id().0 == u32::from(rank);
        Ok(GlobalPtr { name, offset, len, generation, rank, is_local, on_device, element: PhantomData })
    }
}

impl<T: Element> Layout for GlobalPtr<T> {
    fn describe(shape: &mut Shape) {
        shape.word("GlobalPtr");
        shape.word(&super::element_name::<T>());
    }
}

data_by_rkyv!([T: Element] GlobalPtr<T>);
