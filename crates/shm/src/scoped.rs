//! Lends borrowed slices to code that needs to own its buffers.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

#[derive(Debug, Default)]
struct Latch {
    out: Mutex<usize>,
    changed: Condvar,
}

/// A slice whose owner waits until this is dropped.
#[derive(Debug)]
pub struct Lent<T> {
    slice: NonNull<[T]>,
    writable: bool,
    latch: Arc<Latch>,
    /// Invariant, like the `&mut [T]` that it may stand for.
    element: PhantomData<*mut T>,
}

// SAFETY: it stands for a `&mut [T]` or a `&[T]`.
unsafe impl<T: Send + Sync> Send for Lent<T> {}

impl<T> Lent<T> {
    pub fn get(&self) -> &[T] {
        // SAFETY: the scope holds the borrow until `self` is dropped.
        unsafe { self.slice.as_ref() }
    }

    /// `None` if it was lent for reading.
    pub fn get_mut(&mut self) -> Option<&mut [T]> {
        // SAFETY: as above, and the borrow is exclusive.
        if self.writable { Some(unsafe { self.slice.as_mut() }) } else { None }
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }
}

impl<T> Drop for Lent<T> {
    fn drop(&mut self) {
        *self.latch.out.lock() -= 1;
        self.latch.changed.notify_one();
    }
}

/// Lends slices that are borrowed for `'a`.
pub struct Scope<'a> {
    latch: Arc<Latch>,
    /// Invariant, so that nothing shorter can be lent.
    borrows: PhantomData<&'a mut &'a ()>,
}

impl<'a> Scope<'a> {
    pub fn write<T>(&self, slice: &'a mut [T]) -> Lent<T> {
        self.lend(slice.into(), true)
    }

    pub fn read<T>(&self, slice: &'a [T]) -> Lent<T> {
        self.lend(slice.into(), false)
    }

    fn lend<T>(&self, slice: NonNull<[T]>, writable: bool) -> Lent<T> {
        *self.latch.out.lock() += 1;
        Lent { slice, writable, latch: self.latch.clone(), element: PhantomData }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        self.latch.changed.wait_while(&mut self.latch.out.lock(), |out| *out > 0);
    }
}

/// Calls `borrower`, and neither returns nor unwinds until every [`Lent`] of the scope has been dropped.
pub fn lend<'a, R>(borrower: impl FnOnce(&Scope<'a>) -> R) -> R {
    borrower(&Scope { latch: Arc::default(), borrows: PhantomData })
}
