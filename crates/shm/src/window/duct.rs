//! Channels from one writer to one reader in which neither ever waits, even for one that has stopped.
//!
//! A duct that keeps the latest value or a running sum is a triple buffer: each side owns one cell, and swaps it for
//! the spare one. A bounded duct is a ring. Each value is stamped with the number of puts so far, so the reader can
//! tell how many it missed.

use crate::atomic::AtomicU64;
use crate::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// The spare cell's number, or how many values a ring has taken in.
const WRITTEN: usize = 0;
const DROPPED: usize = 1;
/// How many values a ring has given out. It has a cache line of its own.
const READ: usize = 8;
pub const WORDS: usize = 16;
/// Set beside the spare cell's number while the reader has not taken that cell.
const FRESH: u64 = 4;

/// A duct's memory, which starts as zeros.
pub trait Cells {
    fn word(&self, index: usize) -> &AtomicU64;
    fn store(&self, cell: u64, stamp: u64, value: &[u8]);
    /// Returns the stamp.
    fn load(&self, cell: u64, value: &mut [u8]) -> u64;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeps {
    Latest,
    Oldest(u64),
    Sum,
}

impl Keeps {
    pub fn cells(self) -> u64 {
        if let Self::Oldest(capacity) = self { capacity } else { 3 }
    }
}

pub struct Writer<C> {
    cells: C,
    keeps: Keeps,
    /// Its own cell, and the one that it last gave away.
    own: u64,
    given: u64,
    /// A copy of the sum that was last published, aligned for the kernels.
    unread: Vec<u64>,
}

impl<C: Cells> Writer<C> {
    pub fn new(cells: C, keeps: Keeps) -> Self {
        Self { cells, keeps, own: 1, given: 0, unread: Vec::new() }
    }

    /// `puts` counts every put up to this value. With no value, a ring only learns that more were dropped.
    pub fn write(&mut self, puts: u64, value: Option<&[u8]>, add: impl FnOnce(&mut [u8], &[u8])) {
        let spare = self.cells.word(WRITTEN);
        match (self.keeps, value) {
            (Keeps::Oldest(capacity), value) => {
                let mut written = spare.load(Relaxed);
                if let Some(value) = value.filter(|_| written - self.cells.word(READ).load(Acquire) < capacity) {
                    self.cells.store(written % capacity, puts, value);
                    written += 1;
                    spare.store(written, Release);
                }
                self.cells.word(DROPPED).store(puts.saturating_sub(written), Relaxed);
            }
            (_, None) => {}
            (keeps, Some(value)) => {
                if keeps == Keeps::Sum {
                    self.unread.resize(value.len().div_ceil(8), 0);
                    let unread = &mut bytemuck::cast_slice_mut(&mut self.unread)[..value.len()];
                    if spare.load(Relaxed) & FRESH != 0 {
                        add(unread, value);
                        self.cells.store(self.own, puts, unread);
                        if spare.compare_exchange(self.given | FRESH, self.own | FRESH, AcqRel, Relaxed).is_ok() {
                            return std::mem::swap(&mut self.own, &mut self.given);
                        }
                    }
                    unread.copy_from_slice(value);
                }
                self.cells.store(self.own, puts, value);
                (self.given, self.own) = (self.own, spare.swap(self.own | FRESH, AcqRel) & !FRESH);
            }
        }
    }
}

pub struct Reader<C> {
    cells: C,
    keeps: Keeps,
    own: u64,
    received: u64,
    overwritten: u64,
}

impl<C: Cells> Reader<C> {
    pub fn new(cells: C, keeps: Keeps) -> Self {
        Self { cells, keeps, own: 2, received: 0, overwritten: 0 }
    }

    /// Returns whether there was a value.
    pub fn read(&mut self, value: &mut [u8]) -> bool {
        let spare = self.cells.word(WRITTEN);
        match self.keeps {
            Keeps::Oldest(capacity) if self.received < spare.load(Acquire) => {
                self.cells.load(self.received % capacity, value);
                self.received += 1;
                self.cells.word(READ).store(self.received, Release);
            }
            Keeps::Latest | Keeps::Sum if spare.load(Relaxed) & FRESH != 0 => {
                self.own = spare.swap(self.own, AcqRel) & !FRESH;
                let puts = self.cells.load(self.own, value);
                self.received = if self.keeps == Keeps::Sum { puts } else { self.received + 1 };
                self.overwritten = puts.saturating_sub(self.received);
            }
            _ => return false,
        }
        true
    }

    /// The puts that it has read, alone or in sums.
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn missed(&self) -> u64 {
        self.overwritten + self.cells.word(DROPPED).load(Relaxed)
    }
}
