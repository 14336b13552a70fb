//! Holds a buffer still, so that neighbours can use its bytes whatever its own code would do.

use std::any::Any;
use std::ptr::NonNull;

/// The bytes of a buffer.
pub enum View<'a> {
    Writable(&'a mut [u8]),
    ReadOnly(&'a [u8]),
}

impl View<'_> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Writable(bytes) => bytes,
            Self::ReadOnly(bytes) => bytes,
        }
    }
}

/// An owner, and a borrow from it that lasts until the owner is taken out or dropped.
pub struct Anchored {
    owner: NonNull<dyn Any + Send>,
    bytes: NonNull<[u8]>,
    writable: bool,
}

// SAFETY: it stands for a `Box<dyn Send>` and a borrow of bytes.
unsafe impl Send for Anchored {}

impl Anchored {
    #[inline]
    pub fn new<B: Any + Send, R>(owner: B, look: impl FnOnce(&mut B) -> (View<'_>, R)) -> (Self, R) {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // Made first, so that a panic in `look` drops the owner.
        let mut anchored = Self { owner, bytes: NonNull::from(&[]), writable: false };
        // SAFETY: the box is ours, and nothing else touches it until `take` or `drop`.
        let (view, seen) = look(unsafe { owner.as_mut() });
        (anchored.bytes, anchored.writable) = match view {
            View::Writable(bytes) => (bytes.into(), true),
            View::ReadOnly(bytes) => (bytes.into(), false),
        };
        (anchored, seen)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner is still borrowed.
        unsafe { self.bytes.as_ref() }
    }

    /// Empty if they are only for reading.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and that borrow was exclusive.
        if self.writable { unsafe { self.bytes.as_mut() } } else { &mut [] }
    }

    #[inline]
    pub fn take(self) -> Box<dyn Any> {
        // SAFETY: it came from a box, and the borrow ends with `self`, whose `drop` does not run.
        unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).owner.as_ptr()) }
    }
}

impl Drop for Anchored {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the borrow ends here.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}
