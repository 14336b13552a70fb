//! A ring's memory in a shared mapping: a page with the consumer's position, then the lines.

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::{LINE, STAMP};
use crate::mapping::{Mapping, Word};

const HEAD_BYTES: usize = 4096;

#[derive(Debug)]
pub(crate) struct Lines {
    head: Word,
    first: NonNull<u8>,
    count: usize,
}

// SAFETY: `first` points into the mapping that `head` owns.
unsafe impl Send for Lines {}

impl Lines {
    pub const fn bytes(count: usize) -> usize {
        HEAD_BYTES + count * LINE
    }

    pub fn new(mapping: &Arc<Mapping>, offset: usize, count: usize) -> Self {
        assert!(count.is_power_of_two() && offset.is_multiple_of(LINE));
        let first = mapping.at(offset + HEAD_BYTES, count * LINE).expect("the ring lies in its mapping");
        Self { head: Word::new(mapping.clone(), offset), first, count }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn head(&self) -> &AtomicU64 {
        &self.head
    }

    #[inline]
    fn line(&self, position: u64) -> *mut u8 {
        self.first.as_ptr().wrapping_add((position as usize & (self.count - 1)) * LINE)
    }

    #[inline]
    pub fn stamp(&self, position: u64) -> &AtomicU64 {
        // SAFETY: every line is aligned and inside the mapping.
        unsafe { AtomicU64::from_ptr(self.line(position).cast()) }
    }

    #[inline]
    pub fn prefetch_to_read(&self, position: u64) {
        let _line = self.line(position).addr();
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a hint, which never faults.
        unsafe {
            std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nomem, nostack, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line, options(nomem, nostack, preserves_flags));
        }
    }

    /// Asks for the line with the right to write it.
    #[inline]
    pub fn prefetch_to_write(&self, position: u64) {
        let _line = self.line(position).addr();
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a hint, which processors without it skip. The intrinsic needs a feature that is off by default.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nomem, nostack, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a hint, which never faults.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _line, options(nomem, nostack, preserves_flags));
        }
    }

    /// # Safety
    /// The record must not wrap, and nobody else may touch its lines.
    #[inline]
    pub unsafe fn write(&self, position: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: the caller's promise.
        fill(unsafe { slice::from_raw_parts_mut(self.line(position).add(STAMP), len) })
    }

    /// # Safety
    /// The record must not wrap, and nobody may write to its lines.
    #[inline]
    pub unsafe fn record(&self, position: u64, len: usize) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.line(position).add(STAMP), len) }
    }
}
