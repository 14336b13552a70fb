//! Boxes that a thread reuses. A value that is moved many times on a message's way is kept in one, so that each move
//! copies only a pointer.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

/// The spare boxes that a thread keeps of each type. It is enough for a burst from each of a few peers.
const MOST_SPARES: usize = 128;

pub type Spares<T> = RefCell<Vec<Box<Option<T>>>>;

pub trait Recycle: Sized + 'static {
    const SPARES: &'static LocalKey<Spares<Self>>;
}

/// Both options are `Some` until it is dropped.
#[derive(Debug)]
pub struct Recycled<T: Recycle>(Option<Box<Option<T>>>);

/// An empty box. Take it before making its value, which is then built in it and never moved.
pub struct Spare<T>(Box<Option<T>>);

impl<T: Recycle> Spare<T> {
    #[inline(always)]
    pub fn take() -> Self {
        Self(T::SPARES.try_with(|spares| spares.borrow_mut().pop()).ok().flatten().unwrap_or_default())
    }

    #[inline(always)]
    pub fn fill(mut self, value: T) -> Recycled<T> {
        // The compiler cannot see that there is nothing to drop.
        std::mem::forget(self.0.replace(value));
        Recycled(Some(self.0))
    }
}

impl<T: Recycle> Deref for Recycled<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.0.as_deref().and_then(Option::as_ref).expect("it is not dropped")
    }
}

impl<T: Recycle> DerefMut for Recycled<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_deref_mut().and_then(Option::as_mut).expect("it is not dropped")
    }
}

impl<T: Recycle> Drop for Recycled<T> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut spare) = self.0.take() else { return };
        // Drop the value before the spares are borrowed, since its drop may recycle other boxes.
        *spare = None;
        let _ = T::SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < MOST_SPARES {
                spares.push(spare);
            }
        });
    }
}
