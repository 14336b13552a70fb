//! Small boxes whose memory a thread reuses, since the allocator is slow when many are live. A value that is moved many
//! times on a message's way is kept in one, so that each move copies only a pointer.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

/// Blocks are multiples of this, and aligned to it.
const GRAIN: usize = 16;
const SIZE_CLASSES: usize = 12;
/// The spare blocks that a thread keeps of each size. It is enough for a burst from each of a few peers.
const MOST_SPARES: usize = 128;

/// A spare block begins with a pointer to the next.
type Next = Option<NonNull<u8>>;

struct FreeList {
    first: Cell<Next>,
    /// How many more blocks it may keep. That is none unless the thread's `Keeper` lives.
    room: Cell<usize>,
}

/// Empties the lists when their thread ends. They have no destructor themselves, which would slow every use.
struct Keeper;

thread_local! {
    static SPARES: [FreeList; SIZE_CLASSES] =
        const { [const { FreeList { first: Cell::new(None), room: Cell::new(0) } }; SIZE_CLASSES] };
    static KEEPER: Keeper = {
        SPARES.with(|lists| lists.iter().for_each(|list| list.room.set(MOST_SPARES)));
        Keeper
    };
}

impl FreeList {
    #[inline(always)]
    fn pop(&self) -> Option<NonNull<u8>> {
        let block = self.first.get()?;
        // SAFETY: `push` wrote it, and the block has been the list's alone since.
        self.first.set(unsafe { block.cast::<Next>().read() });
        self.room.set(self.room.get() + 1);
        Some(block)
    }

    /// Returns `false` if the list is full.
    ///
    /// # Safety
    /// The block must be of this list's size, and nothing else may use it.
    #[inline(always)]
    unsafe fn push(&self, block: NonNull<u8>) -> bool {
        let has_room = self.room.get() > 0;
        if has_room {
            // SAFETY: the caller's promise.
            unsafe { block.cast::<Next>().write(self.first.replace(Some(block))) };
            self.room.set(self.room.get() - 1);
        }
        has_room
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        SPARES.with(|lists| {
            for (class, list) in lists.iter().enumerate() {
                while let Some(block) = list.pop() {
                    // SAFETY: a list has only blocks of its class.
                    unsafe { alloc::dealloc(block.as_ptr(), layout_of(class)) };
                }
                list.room.set(0);
            }
        });
    }
}

/// `None` for what is too large to be kept.
#[inline(always)]
fn class_of(layout: Layout) -> Option<usize> {
    let class = layout.size().saturating_sub(1) / GRAIN;
    (class < SIZE_CLASSES && layout.align() <= GRAIN).then_some(class)
}

fn layout_of(class: usize) -> Layout {
    Layout::from_size_align((class + 1) * GRAIN, GRAIN).expect("a class is small")
}

/// What the allocator is asked for. It is never empty.
fn block_for(layout: Layout) -> Layout {
    let exact = || Layout::from_size_align(layout.size().max(1), layout.align()).expect("it is a type's");
    class_of(layout).map_or_else(exact, layout_of)
}

#[inline(never)]
fn allocate(layout: Layout) -> NonNull<u8> {
    // SAFETY: the block is not empty.
    NonNull::new(unsafe { alloc::alloc(block_for(layout)) }).unwrap_or_else(|| alloc::handle_alloc_error(layout))
}

/// # Safety
/// `block` must have held a `Recycled` value of this layout, which is gone.
#[inline(always)]
pub(crate) unsafe fn free(block: NonNull<u8>, layout: Layout) {
    #[inline(never)]
    unsafe fn deallocate(block: NonNull<u8>, layout: Layout) {
        let _ = KEEPER.try_with(|_| ());
        // SAFETY: `allocate` gave it for this layout, or for another of its class.
        unsafe { alloc::dealloc(block.as_ptr(), block_for(layout)) }
    }
    // SAFETY: the caller's promise.
    unsafe {
        if !class_of(layout).is_some_and(|class| SPARES.try_with(|lists| lists[class].push(block)) == Ok(true)) {
            deallocate(block, layout);
        }
    }
}

/// Drops a value and frees its block, even if the drop panics.
///
/// # Safety
/// `value` must be a `Recycled`'s, and is not used again.
#[inline(always)]
pub(crate) unsafe fn drop_raw<T: ?Sized>(value: NonNull<T>) {
    struct Block(NonNull<u8>, Layout);
    impl Drop for Block {
        #[inline(always)]
        fn drop(&mut self) {
            // SAFETY: its value has been dropped.
            unsafe { free(self.0, self.1) }
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        let _block = Block(value.cast(), Layout::for_value(value.as_ref()));
        value.drop_in_place();
    }
}

/// As a `Box`.
pub struct Recycled<T>(NonNull<T>, PhantomData<T>);

// SAFETY: it owns its value, and any thread may keep or free the block.
unsafe impl<T: Send> Send for Recycled<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Recycled<T> {}

impl<T> Recycled<MaybeUninit<T>> {
    /// Take it before making a large value, which is then built in it and never moved.
    #[inline(always)]
    pub fn uninit() -> Self {
        let layout = Layout::new::<T>();
        let spare = class_of(layout).and_then(|class| SPARES.try_with(|lists| lists[class].pop()).ok()?);
        Self(spare.unwrap_or_else(|| allocate(layout)).cast(), PhantomData)
    }

    #[inline(always)]
    pub fn fill(mut self, value: T) -> Recycled<T> {
        self.write(value);
        Recycled(self.into_raw().cast(), PhantomData)
    }
}

impl<T> Recycled<T> {
    /// Follow with [`drop_raw`], or take the value and [`free`] its block.
    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<T> {
        ManuallyDrop::new(self).0
    }
}

impl<T> Deref for Recycled<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: it owns the value.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Recycled<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: it owns the value.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Recycled<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it owns the value, which is not used again.
        unsafe { drop_raw(self.0) }
    }
}

impl<T: fmt::Debug> fmt::Debug for Recycled<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn spares() -> usize {
        SPARES.with(|lists| lists.iter().map(|list| MOST_SPARES - list.room.get()).sum())
    }

    #[test]
    fn values_of_any_size_and_alignment_stay_apart() {
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[repr(align(128))]
        struct Wide<T>(T);
        fn check<T: PartialEq + fmt::Debug>(make: impl Fn(u8) -> T) {
            for _ in 0..2 {
                let boxes: Vec<_> = (0..200).map(|index| Recycled::uninit().fill(make(index))).collect();
                assert!(boxes.iter().all(|each| each.0.is_aligned()));
                (0..).zip(boxes).for_each(|(index, each)| assert_eq!(*each, make(index)));
            }
        }
        check(|_| ());
        check(|_| Wide(()));
        check(Wide);
        check(|byte| [byte; 16]);
        check(|byte| [byte; 17]);
        check(|byte| [byte; GRAIN * SIZE_CLASSES]);
        check(|byte| [byte; GRAIN * SIZE_CLASSES + 1]);
        assert_eq!(spares(), 3 * MOST_SPARES);
    }

    #[test]
    fn a_drop_that_panics_frees_its_block() {
        struct Panics;
        impl Drop for Panics {
            fn drop(&mut self) {
                std::panic::resume_unwind(Box::new(()));
            }
        }
        KEEPER.with(|_| ());
        let (anchored, ()) = crate::Anchored::new(Panics, |_| (crate::View::ReadOnly(&[]), ()));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(anchored))).is_err());
        assert_eq!(spares(), 1);
    }

    #[test]
    fn a_box_may_be_dropped_on_another_thread_and_as_that_ends() {
        thread_local!(static LAST: Cell<Option<Recycled<Arc<()>>>> = const { Cell::new(None) });
        let shared = Arc::new(());
        let [first, second, last] = [(); 3].map(|()| Recycled::uninit().fill(shared.clone()));
        let other = std::thread::spawn(|| {
            LAST.set(Some(last));
            drop((first, second));
            spares()
        });
        assert_eq!((other.join().unwrap(), Arc::strong_count(&shared)), (1, 1));
    }
}
