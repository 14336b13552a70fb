//! Lends borrowed slices to code that needs to own its buffers.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// A loan outlasts its call only if that failed while a device was using it, so the wait for it may be a coarse one.
const PAUSE: Duration = Duration::from_micros(100);

/// A slice whose owner waits until this is dropped.
#[derive(Debug)]
pub struct Lent<T> {
    slice: NonNull<[T]>,
    writable: bool,
    /// Its scope's count of the slices that are still lent.
    out: NonNull<AtomicUsize>,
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
        // SAFETY: the scope stays where it is until the count is 0.
        unsafe { self.out.as_ref() }.fetch_sub(1, Release);
    }
}

/// Lends slices that are borrowed for `'a`.
pub struct Scope<'a> {
    out: AtomicUsize,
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
        self.out.fetch_add(1, Relaxed);
        Lent { slice, writable, out: NonNull::from(&self.out), element: PhantomData }
    }
}

/// Waits for a scope's loans. It holds only a shared reference, since they still point into the scope.
struct Guard<'s>(&'s AtomicUsize);

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        while self.0.load(Acquire) > 0 {
            std::thread::sleep(PAUSE);
        }
    }
}

/// Calls `borrower`, and neither returns nor unwinds until every [`Lent`] of the scope has been dropped.
#[inline]
pub fn lend<'a, R>(borrower: impl FnOnce(&Scope<'a>) -> R) -> R {
    let scope = Scope { out: AtomicUsize::new(0), borrows: PhantomData };
    let _guard = Guard(&scope.out);
    borrower(&scope)
}
