//! Lends a borrowed slice to code that needs to own its buffers.

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

#[derive(Debug, Default)]
struct Latch {
    returned: Mutex<bool>,
    changed: Condvar,
}

/// A slice whose owner waits until this is dropped.
#[derive(Debug)]
pub struct Lent<T> {
    slice: NonNull<[T]>,
    latch: Arc<Latch>,
}

// SAFETY: it stands for a `&mut [T]`.
unsafe impl<T: Send> Send for Lent<T> {}

impl<T> AsMut<[T]> for Lent<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: `lend` holds the exclusive borrow until `self` is dropped.
        unsafe { self.slice.as_mut() }
    }
}

impl<T> Drop for Lent<T> {
    fn drop(&mut self) {
        *self.latch.returned.lock() = true;
        self.latch.changed.notify_one();
    }
}

/// Calls `borrower`, and neither returns nor unwinds until the [`Lent`] has been dropped.
pub fn lend<T, R>(slice: &mut [T], borrower: impl FnOnce(Lent<T>) -> R) -> R {
    struct Wait(Arc<Latch>);

    impl Drop for Wait {
        fn drop(&mut self) {
            self.0.changed.wait_while(&mut self.0.returned.lock(), |returned| !*returned);
        }
    }

    let wait = Wait(Arc::default());
    borrower(Lent { slice: slice.into(), latch: wait.0.clone() })
}
