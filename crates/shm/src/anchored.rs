//! Keeps a buffer's bytes at one address, so that neighbours can use them. The buffer's own code does not run
//! meanwhile, so it cannot move or free them.

use std::alloc::Layout;
use std::any::Any;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use crate::recycled::{Recycled, drop_raw, free};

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
        let mut owner = Recycled::uninit().fill(owner).into_raw();
        // Made first, so that a panic in `look` drops the owner.
        let mut anchored = Self { owner, bytes: NonNull::from(&[]), writable: false };
        // SAFETY: the owner is ours, and nothing else touches it until `take` or `drop`.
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

    /// The slice is empty if the buffer is read-only.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and that borrow was exclusive.
        if self.writable { unsafe { self.bytes.as_mut() } } else { &mut [] }
    }

    /// It panics unless the owner is a `B`.
    #[inline(always)]
    pub fn take<B: Any>(self) -> B {
        // SAFETY: the owner is alive. Only its type is looked at.
        assert!(unsafe { self.owner.as_ref() }.is::<B>(), "a buffer comes back as the type it was");
        let place = ManuallyDrop::new(self).owner;
        // SAFETY: it is a `B`, and the borrow ends with `self`, whose `drop` does not run.
        unsafe {
            let owner = place.cast::<B>().read();
            free(place.cast(), Layout::new::<B>());
            owner
        }
    }
}

impl Drop for Anchored {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it came from a `Recycled`, and the borrow ends here.
        unsafe { drop_raw(self.owner) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[repr(align(64))]
    struct Aligned;

    #[test]
    fn owners_of_every_size_come_back_or_are_dropped_once() {
        fn check<const N: usize>() {
            let witness = Arc::new(());
            let anchor = || Anchored::new((witness.clone(), [1u8; N]), |(_, bytes)| (View::Writable(bytes), ())).0;
            let (mut taken, dropped) = (anchor(), anchor());
            taken.bytes_mut().fill(2);
            assert_eq!(dropped.bytes(), [1; N]);
            drop(dropped);
            assert_eq!(taken.take::<(Arc<()>, [u8; N])>().1, [2; N]);
            assert_eq!(Arc::strong_count(&witness), 1);
        }
        check::<0>();
        check::<184>();
        check::<185>();
        Anchored::new(Aligned, |_| (View::ReadOnly(&[]), ())).0.take::<Aligned>();
    }
}
