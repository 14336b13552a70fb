//! A ring's memory in loom's cells. As in real memory, a long record covers later lines' stamps.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::Relaxed;

use super::{LINE, STAMP};

#[derive(Clone, Debug)]
pub(crate) struct Lines {
    head: Arc<AtomicU64>,
    lines: Arc<[(AtomicU64, UnsafeCell<[u8; LINE]>)]>,
}

// SAFETY: loom checks every access to the cells.
unsafe impl Send for Lines {}

impl Lines {
    pub fn new(count: usize) -> Self {
        let lines = (0..count).map(|_| (AtomicU64::new(0), UnsafeCell::new([0; LINE])));
        Self { head: Arc::default(), lines: lines.collect() }
    }

    pub fn count(&self) -> usize {
        self.lines.len()
    }

    pub fn head(&self) -> &AtomicU64 {
        &self.head
    }

    pub fn stamp(&self, position: u64) -> &AtomicU64 {
        &self.lines[position as usize % self.count()].0
    }

    pub fn prefetch_to_write(&self, _: u64) {}

    pub fn prefetch_to_read(&self, _: u64) {}

    pub unsafe fn write(&self, position: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut record = vec![0; (STAMP + len).next_multiple_of(LINE)];
        fill(&mut record[STAMP..][..len]);
        for (index, bytes) in record.chunks(LINE).enumerate() {
            let (stamp, cell) = &self.lines[position as usize % self.count() + index];
            // SAFETY: loom fails the model if this races.
            cell.with_mut(|line| unsafe { (*line).copy_from_slice(bytes) });
            if index > 0 {
                stamp.store(u64::from_le_bytes(bytes[..STAMP].try_into().unwrap()), Relaxed);
            }
        }
    }

    pub unsafe fn record(&self, position: u64, len: usize) -> Vec<u8> {
        let lines = &self.lines[position as usize % self.count()..][..(STAMP + len).div_ceil(LINE)];
        // SAFETY: loom fails the model if this races.
        let record: Vec<u8> = lines.iter().flat_map(|(_, cell)| cell.with(|line| unsafe { *line })).collect();
        record[STAMP..][..len].to_vec()
    }
}
