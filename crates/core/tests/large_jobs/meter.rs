//! Charges heap memory and time to the rank whose turn it is.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Default)]
pub struct Meter {
    /// Bytes on the heap.
    held: isize,
    most_held: isize,
    held_before: isize,
    pub time: Duration,
}

thread_local! {
    static RUNNING: Cell<Option<Meter>> = const { Cell::new(None) };
}

impl Meter {
    pub fn run<R>(&mut self, work: impl FnOnce() -> R) -> R {
        RUNNING.set(Some(*self));
        let began = Instant::now();
        let result = work();
        *self = RUNNING.take().expect("turns do not nest");
        self.time += began.elapsed();
        result
    }

    pub fn restart(&mut self) {
        (self.most_held, self.held_before, self.time) = (self.held, self.held, Duration::ZERO);
    }

    /// The most that the heap has held since the restart, beyond what it held then.
    pub fn rise(&self) -> usize {
        (self.most_held - self.held_before) as usize
    }
}

fn charge(bytes: isize) {
    if let Some(meter) = RUNNING.get() {
        let held = meter.held + bytes;
        RUNNING.set(Some(Meter { held, most_held: meter.most_held.max(held), ..meter }));
    }
}

struct Metered;

#[global_allocator]
static ALLOCATOR: Metered = Metered;

// SAFETY: every call goes to the system's allocator unchanged, and `charge` neither allocates nor unwinds.
unsafe impl GlobalAlloc for Metered {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        charge(layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        charge(layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        charge(size as isize - layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        charge(-(layout.size() as isize));
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}
