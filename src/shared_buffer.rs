//! Buffers in shared memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use conga_transport::memory::{Pooled, RankMemory};

use crate::memory::Domain;
use crate::{Buffer, Element, Memory, Result};

/// A slice that ranks on this host read in place during collectives and sends.
/// Make one with [`Rank::alloc`](crate::Rank::alloc).
pub struct SharedBuffer<T> {
    block: Pooled,
    element: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    pub(crate) fn zeroed(memory: &RankMemory, domain: &Domain, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let mut block = memory.block(domain, bytes)?;
        block.fill(0);
        Ok(Self::of(block))
    }

    pub(crate) fn of(block: Pooled) -> Self {
        Self { block, element: PhantomData }
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.block)
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.block)
    }
}

impl<T: Element> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element> Buffer for SharedBuffer<T> {
    type Element = T;

    fn memory(&mut self) -> Memory<'_, T> {
        (&mut **self).into()
    }
}

impl<T: Element> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
