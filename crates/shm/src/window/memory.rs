//! One rank's part of a window: a word that says that it is open, the lock, and the elements.
//!
//! All of a rank's parts lie in one sparse file, at offsets that are never reused. So a neighbour that is late
//! can harm no other window.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use parking_lot::Mutex;

use super::duct::{self, Cells};
use super::lock::FIXED_WORDS;
use super::numbers::Number;
use crate::arena::BLOCK_HEADER;
use crate::mapping::{Mapping, copy_racing, grow_file};

/// The largest page size, to which mappings must be aligned.
const ALIGNMENT: u64 = 64 << 10;
/// Every access reads the first word, so the lock keeps off its cache line.
const LOCK_START: usize = 128;

/// Where a part is in its rank's file.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub start: u64,
    pub lock_slots: u32,
    pub bytes: u64,
}

impl Extent {
    /// The elements begin mid-page, for the reason that a block's data does.
    fn header(&self) -> usize {
        let (words_end, half_page) = (LOCK_START + 8 * (FIXED_WORDS + self.lock_slots as usize), BLOCK_HEADER as usize);
        (words_end + half_page).next_multiple_of(2 * half_page) - half_page
    }

    pub fn total(&self) -> usize {
        self.header().saturating_add(self.bytes as usize)
    }
}

#[derive(Debug)]
pub struct WindowFile {
    file: OwnedFd,
    end: Mutex<u64>,
}

impl WindowFile {
    pub fn new() -> io::Result<Self> {
        Ok(Self { file: conga_sys::memory::shared_file("conga-windows")?, end: Mutex::new(0) })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Allocates a part that is filled with zeros.
    pub fn allocate(&self, lock_slots: u32, bytes: u64) -> io::Result<WindowMemory> {
        let mut end = self.end.lock();
        let extent = Extent { start: *end, lock_slots, bytes };
        // Far beyond any address space, and far from overflowing.
        if extent.total() >= 1 << 47 {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        *end += (extent.total() as u64).next_multiple_of(ALIGNMENT);
        grow_file(&self.file, *end)?;
        let memory = WindowMemory::map(self.file(), extent)?;
        memory.mapping.word(0).store(1, Release);
        Ok(memory)
    }

    /// Closes a part, and gives its pages back.
    pub fn free(&self, memory: &WindowMemory) {
        memory.mapping.word(0).store(0, SeqCst);
        let bytes = (memory.extent.total() as u64).next_multiple_of(ALIGNMENT);
        conga_sys::memory::punch_hole(self.file(), memory.extent.start, bytes);
    }
}

/// Offsets count bytes from the first element, and one outside the part panics.
#[derive(Debug)]
pub struct WindowMemory {
    mapping: Mapping,
    pub extent: Extent,
    header: usize,
}

impl WindowMemory {
    pub fn map(file: BorrowedFd<'_>, extent: Extent) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::new(file, extent.start, extent.total())?, extent, header: extent.header() })
    }

    /// Whether the part is still open. If so, what was read before this call is valid.
    #[inline]
    pub fn is_open(&self) -> bool {
        fence(Acquire);
        self.mapping.word(0).load(Relaxed) == 1
    }

    #[inline]
    pub(super) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        self.mapping.at(self.header.saturating_add(offset), len).expect("accesses are checked first").as_ptr()
    }

    /// All the elements, mapped while `self` lives. Whoever makes a slice of them must keep writers away, and for a
    /// mutable one readers too: here, and on every rank that maps the part.
    pub fn elements(&self) -> *mut [u8] {
        let len = self.extent.bytes as usize;
        std::ptr::slice_from_raw_parts_mut(self.at(0, len), len)
    }

    /// The write is atomic if it is a single number of `width` bytes.
    #[inline(always)]
    pub fn write(&self, offset: usize, width: usize, bytes: &[u8]) {
        fence(Release);
        match bytes.len() == width {
            true => Number::at(self, offset, width).store(bytes),
            // SAFETY: the range is mapped, and whoever has made a slice of the `elements` keeps this call away.
            false => unsafe { copy_racing(self.at(offset, bytes.len()), bytes.as_ptr(), bytes.len()) },
        }
    }

    /// The read is atomic if it is a single number of `width` bytes.
    #[inline]
    pub fn read(&self, offset: usize, width: usize, into: &mut [u8]) {
        match into.len() == width {
            true => Number::at(self, offset, width).load_into(into),
            // SAFETY: as for `write`.
            false => unsafe { copy_racing(into.as_mut_ptr(), self.at(offset, into.len()), into.len()) },
        }
        fence(Acquire);
    }
}

/// A part's lock.
#[derive(Clone, Debug)]
pub struct LockWords(pub Arc<WindowMemory>);

impl AsRef<[AtomicU64]> for LockWords {
    fn as_ref(&self) -> &[AtomicU64] {
        let words = FIXED_WORDS + self.0.extent.lock_slots as usize;
        let start = self.0.mapping.at(LOCK_START, 8 * words).expect("the header is mapped");
        // SAFETY: the words are aligned, mapped while `self` lives, and only ever used as atomics.
        unsafe { std::slice::from_raw_parts(start.as_ptr().cast(), words) }
    }
}

/// One duct within a part.
pub struct DuctCells {
    pub memory: Arc<WindowMemory>,
    pub start: usize,
    pub value_bytes: usize,
}

impl DuctCells {
    /// Where a cell begins in its duct. Each has cache lines of its own.
    pub fn place(value_bytes: usize, cell: u64) -> usize {
        (value_bytes + 8).next_multiple_of(64).saturating_mul(cell as usize).saturating_add(8 * duct::WORDS)
    }

    fn cell(&self, cell: u64) -> usize {
        self.start + Self::place(self.value_bytes, cell)
    }

    fn word_at(&self, offset: usize) -> &AtomicU64 {
        self.memory.mapping.word(self.memory.header + offset)
    }
}

impl Cells for DuctCells {
    fn word(&self, index: usize) -> &AtomicU64 {
        self.word_at(self.start + 8 * index)
    }

    fn store(&self, cell: u64, stamp: u64, value: &[u8]) {
        self.word_at(self.cell(cell)).store(stamp, Relaxed);
        self.memory.write(self.cell(cell) + 8, 1, value);
    }

    fn load(&self, cell: u64, value: &mut [u8]) -> u64 {
        self.memory.read(self.cell(cell) + 8, 1, value);
        self.word_at(self.cell(cell)).load(Relaxed)
    }
}
