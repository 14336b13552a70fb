//! A rank's shared heap: one sparse file that its neighbours map, cut into blocks.
//!
//! A block's first word says whether it is in use. Whoever holds the block clears that word, in any
//! order and from any process, and the owner finds it free when it next looks.

use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::loan::first_ticket;
use crate::mapping::{Mapping, grow_file};

/// The unit of blocks. It need not be the system's page size: only the system's whole pages are ever given back.
const PAGE: u64 = 4096;
/// Large heap buffers begin near the start of a page, and a copy is slower to a place just beyond its source's within
/// the page: on AMD's Zen 3, up to sixteen times. Data that begins mid-page avoids that in both directions.
pub(crate) const BLOCK_HEADER: u64 = PAGE / 2;
pub(crate) const FREE: u64 = 0;
const IN_USE: u64 = 1;
/// A block that was given away has this state plus the number of the neighbour that holds it.
const GIVEN: u64 = 2;

/// The file is mapped in segments that double in size, so an offset alone says which one it is in.
const FIRST_SEGMENT: u64 = 64 << 20;
pub(crate) const SEGMENTS: usize = 18;
/// How many blocks are checked for a free one before a new one is made.
const SEARCH: usize = 16;
/// The `idle_trims` of a block whose pages have been given back.
const TRIMMED: u8 = u8::MAX;

#[inline]
pub(crate) fn segment_start(segment: usize) -> u64 {
    FIRST_SEGMENT * ((1 << segment) - 1)
}

#[inline]
pub(crate) fn segment_of(offset: u64) -> usize {
    (offset / FIRST_SEGMENT + 1).ilog2() as usize
}

pub(crate) fn map_segment(file: BorrowedFd<'_>, segment: usize) -> io::Result<Mapping> {
    Mapping::new(file, segment_start(segment), (FIRST_SEGMENT << segment) as usize)
}

#[derive(Debug)]
struct FreeBlock {
    offset: u64,
    idle_trims: u8,
}

/// The blocks of one size.
#[derive(Debug, Default)]
struct SizeClass {
    free: Vec<FreeBlock>,
    /// The blocks in use, oldest first, which is the order in which they are usually freed.
    out: VecDeque<u64>,
}

#[derive(Debug, Default)]
struct Blocks {
    classes: Vec<SizeClass>,
    /// The tickets that no loan has. Their words are never used for anything else, since a reader may check one at any
    /// time.
    tickets: Vec<u64>,
    ticket_pages: Vec<u64>,
    end: u64,
}

/// Sizes double; the extra page lets a power of two fit together with its message's fields.
fn class_bytes(class: usize) -> u64 {
    (PAGE << class) + PAGE
}

#[derive(Debug)]
pub struct Arena {
    file: OwnedFd,
    segments: [OnceLock<Mapping>; SEGMENTS],
    blocks: Mutex<Blocks>,
    trims: AtomicU64,
}

impl Arena {
    pub fn new() -> io::Result<Arc<Self>> {
        let (segments, blocks, trims) = Default::default();
        Ok(Arc::new(Self { file: conga_sys::memory::shared_file("conga-arena")?, segments, blocks, trims }))
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// A block of at least `len` bytes, with whatever its last user left in it.
    pub fn allocate(self: &Arc<Self>, len: usize) -> io::Result<Block> {
        if len as u64 >= FIRST_SEGMENT << (SEGMENTS - 2) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let pages = (len as u64 + BLOCK_HEADER).div_ceil(PAGE);
        let index = (pages - 1).next_power_of_two().ilog2() as usize;
        let mut blocks = self.blocks.lock();
        if blocks.classes.len() <= index {
            blocks.classes.resize_with(index + 1, SizeClass::default);
        }
        let offset = match self.reuse(&mut blocks.classes[index]) {
            Some(offset) => offset,
            None => self.extend(&mut blocks.end, class_bytes(index))?,
        };
        self.word(offset).store(IN_USE, Relaxed);
        blocks.classes[index].out.push_back(offset);
        let (mapping, start) = self.place(offset + BLOCK_HEADER);
        let capacity = (class_bytes(index) - BLOCK_HEADER) as usize;
        let data = mapping.at(start, capacity).expect("a block lies in one segment");
        Ok(Block { arena: self.clone(), offset: Some(offset), data, len, capacity })
    }

    /// The offset at which a neighbour finds `bytes`, if they are in this arena.
    #[inline]
    pub fn locate(&self, bytes: &[u8]) -> Option<u64> {
        let mut mapped = self.segments.iter().enumerate().filter_map(|(index, slot)| Some((index, slot.get()?)));
        mapped
            .find_map(|(index, mapping)| Some(segment_start(index) + mapping.offset_of(bytes.as_ptr().addr())? as u64))
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments.iter().filter_map(OnceLock::get).any(|mapping| mapping.offset_of(address).is_some())
    }

    /// How many blocks have lost their pages. If it has not changed, a block in use has the pages that it had before.
    pub fn trims(&self) -> u64 {
        self.trims.load(Relaxed)
    }

    /// The bytes that it takes from the system.
    pub fn resident(&self) -> io::Result<usize> {
        Ok(rustix::fs::fstat(&self.file)?.st_blocks as usize * 512)
    }

    /// Frees the blocks that were given to a neighbour.
    ///
    /// # Safety
    /// The neighbour must never touch them again: it is dead, or has dropped its last view of the arena.
    pub unsafe fn reclaim(&self, holder: u32) {
        for offset in self.blocks.lock().classes.iter().flat_map(|class| &class.out) {
            let _ = self.word(*offset).compare_exchange(GIVEN + u64::from(holder), FREE, Relaxed, Relaxed);
        }
    }

    /// Gives the system back the pages of blocks that were already free in the last `patience` calls.
    pub fn trim(&self, patience: u8) {
        for (index, class) in self.blocks.lock().classes.iter_mut().enumerate() {
            self.collect(class, class.out.len());
            for block in &mut class.free {
                if block.idle_trims < patience {
                    block.idle_trims += 1;
                } else if std::mem::replace(&mut block.idle_trims, TRIMMED) != TRIMMED {
                    self.trims.fetch_add(1, Relaxed);
                    let (mapping, start) = self.place(block.offset);
                    // SAFETY: the block is free.
                    unsafe { mapping.punch(self.file(), start, class_bytes(index) as usize) };
                }
            }
        }
    }

    pub(crate) fn take_ticket(&self) -> io::Result<u64> {
        let mut blocks = self.blocks.lock();
        if blocks.tickets.is_empty() {
            let page = self.extend(&mut blocks.end, PAGE)?;
            blocks.ticket_pages.push(page);
            for offset in (page..page + PAGE).step_by(8) {
                self.word(offset).store(first_ticket(offset), Relaxed);
                blocks.tickets.push(first_ticket(offset));
            }
        }
        Ok(blocks.tickets.pop().expect("a page has many"))
    }

    pub(crate) fn is_ticket_word(&self, offset: u64) -> bool {
        self.blocks.lock().ticket_pages.contains(&(offset - offset % PAGE))
    }

    pub(crate) fn return_ticket(&self, ticket: u64) {
        self.blocks.lock().tickets.push(ticket);
    }

    fn reuse(&self, class: &mut SizeClass) -> Option<u64> {
        while class.out.front().is_some_and(|offset| self.word(*offset).load(Acquire) == FREE) {
            self.collect(class, 1);
        }
        if class.free.is_empty() {
            self.collect(class, class.out.len().min(SEARCH));
        }
        class.free.pop().map(|block| block.offset)
    }

    /// Looks at the oldest `count` blocks that are out; those still held go to the back.
    fn collect(&self, class: &mut SizeClass, count: usize) {
        for _ in 0..count {
            match class.out.pop_front() {
                Some(offset) if self.word(offset).load(Acquire) == FREE => {
                    class.free.push(FreeBlock { offset, idle_trims: 0 });
                }
                held => class.out.extend(held),
            }
        }
    }

    fn extend(&self, end: &mut u64, bytes: u64) -> io::Result<u64> {
        let fits = |segment: &usize| segment_start(*segment).max(*end) + bytes <= segment_start(segment + 1);
        let segment = (segment_of(*end)..SEGMENTS).find(fits).ok_or(io::ErrorKind::OutOfMemory)?;
        if self.segments[segment].get().is_none() {
            // It may be longer already, from a segment that could not be mapped, and it is sealed against shrinking.
            grow_file(&self.file, segment_start(segment + 1).max(rustix::fs::fstat(&self.file)?.st_size as u64))?;
            let mapping = map_segment(self.file(), segment)?;
            self.segments[segment].get_or_init(|| mapping);
        }
        let offset = segment_start(segment).max(*end);
        *end = offset + bytes;
        Ok(offset)
    }

    fn place(&self, offset: u64) -> (&Mapping, usize) {
        let segment = segment_of(offset);
        let mapping = self.segments[segment].get().expect("a block's segment is mapped");
        (mapping, (offset - segment_start(segment)) as usize)
    }

    pub(crate) fn word(&self, offset: u64) -> &AtomicU64 {
        let (mapping, start) = self.place(offset);
        mapping.word(start)
    }
}

/// Bytes in this rank's arena, aligned to half a page.
#[derive(Debug)]
pub struct Block {
    arena: Arc<Arena>,
    offset: Option<u64>,
    data: NonNull<u8>,
    len: usize,
    capacity: usize,
}

// SAFETY: a block is the sole owner of its bytes, like a `Box<[u8]>`.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity);
        self.len = len;
    }

    /// Gives the block away: the neighbour that adopts this offset frees it.
    pub fn give(mut self, holder: u32) -> u64 {
        let offset = self.offset.take().expect("a block is given away once");
        self.arena.word(offset).store(GIVEN + u64::from(holder), Relaxed);
        offset
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while `arena` lives, always initialised, and ours.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.len) }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.data.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(offset) = self.offset {
            self.arena.word(offset).store(FREE, Release);
        }
    }
}
