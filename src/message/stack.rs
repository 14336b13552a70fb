//! Grows the stack for large values. rkyv builds each value on the stack, even one that lives in a `Box` or a `Vec`.

use super::layout::Layout;

/// A type whose parts are smaller than this together fits any thread's stack.
const SMALL_BYTES: usize = 16 << 10;
/// How many copies of a value may be on the stack at once. Unoptimised code makes about half as many.
const COPIES: usize = 16;
/// Extra stack for the frames that hold no large value.
const MARGIN: usize = 1 << 20;

/// What a type that contains itself adds to a footprint, if each level has `bytes`.
pub(super) fn of_recursion(bytes: usize) -> usize {
    const LARGE_LEVEL: usize = 1 << 10;
    const LEVELS: usize = 128;
    const MOST: usize = 64 << 20;
    if bytes < LARGE_LEVEL { 0 } else { (bytes * LEVELS).min(MOST) }
}

/// Runs `work`, which writes or reads a `T`, on a stack that is large enough.
#[inline(always)]
pub(super) fn with_room_for<T: Layout, R>(work: impl FnOnce() -> R) -> R {
    if const { T::IS_FLAT && T::BYTES < SMALL_BYTES } {
        return work();
    }
    match T::footprint() {
        ..SMALL_BYTES => in_own_frame(work),
        bytes => {
            let (mut work, mut result) = (Some(work), None);
            on_stack_for(bytes, &mut || result = work.take().map(in_own_frame));
            result.expect("the work has run")
        }
    }
}

fn on_stack_for(bytes: usize, work: &mut dyn FnMut()) {
    stacker::maybe_grow(bytes * COPIES, bytes * COPIES + MARGIN, work);
}

/// If `work` were inlined, its frame would be set up before the stack had grown.
#[inline(never)]
fn in_own_frame<R>(work: impl FnOnce() -> R) -> R {
    work()
}
