//! A neighbour's arena, mapped as it is needed.

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, OnceLock};

use crate::arena::{BLOCK_HEADER, FREE, SEGMENTS, map_segment, segment_of, segment_start};
use crate::mapping::Mapping;

#[derive(Debug)]
pub struct PeerArena {
    file: OwnedFd,
    segments: [OnceLock<Mapping>; SEGMENTS],
    _notice: Box<dyn Any + Send + Sync>,
}

fn outside() -> io::Error {
    io::Error::other("an offset lies outside the peer's shared memory")
}

impl PeerArena {
    /// `notice` is dropped once nothing here can touch the arena any more.
    pub fn new(file: OwnedFd, notice: impl Any + Send + Sync) -> Arc<Self> {
        Arc::new(Self { file, segments: Default::default(), _notice: Box::new(notice) })
    }

    #[inline]
    pub(crate) fn span(&self, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        let (mapping, start) = self.place(offset)?;
        mapping.at(start, len).ok_or_else(outside)
    }

    /// `offset` is a multiple of 8.
    #[inline]
    pub(crate) fn word(&self, offset: u64) -> io::Result<&AtomicU64> {
        self.place(offset).map(|(mapping, start)| mapping.word(start))
    }

    /// Takes over a block that the neighbour gave away. It stays readable if the neighbour exits.
    ///
    /// # Safety
    /// The neighbour must have given this rank the block at `offset`, with at least `len` bytes, and it is adopted
    /// once.
    pub unsafe fn adopt(self: &Arc<Self>, offset: u64, len: usize) -> io::Result<PeerBlock> {
        if !offset.is_multiple_of(BLOCK_HEADER) {
            return Err(outside());
        }
        let (mapping, start) = self.place(offset)?;
        let data = mapping.at(start + BLOCK_HEADER as usize, len).ok_or_else(outside)?;
        Ok(PeerBlock { arena: self.clone(), offset, data, len })
    }

    /// Frees a block whose segment could not be mapped, by mapping only the page with its header. If that fails too,
    /// the block stays in use.
    ///
    /// # Safety
    /// As for [`adopt`](Self::adopt), in whose place it is called.
    pub unsafe fn discard(&self, offset: u64) {
        /// The largest page size of any supported system. Every segment is a multiple of it.
        const PAGE: u64 = 64 << 10;
        if let Ok(mapping) = Mapping::new(self.file.as_fd(), offset - offset % PAGE, PAGE as usize) {
            mapping.word((offset % PAGE) as usize).store(FREE, Release);
        }
    }

    #[inline]
    fn place(&self, offset: u64) -> io::Result<(&Mapping, usize)> {
        let segment = segment_of(offset);
        let slot = self.segments.get(segment).ok_or_else(outside)?;
        let mapping = match slot.get() {
            Some(mapping) => mapping,
            None => {
                let mapping = map_segment(self.file.as_fd(), segment)?;
                slot.get_or_init(|| mapping)
            }
        };
        Ok((mapping, (offset - segment_start(segment)) as usize))
    }
}

#[derive(Debug)]
pub struct PeerBlock {
    arena: Arc<PeerArena>,
    offset: u64,
    data: NonNull<u8>,
    len: usize,
}

// SAFETY: the bytes are immutable while the block is held.
unsafe impl Send for PeerBlock {}

impl AsRef<[u8]> for PeerBlock {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while `arena` lives, and their owner waits for `FREE` to reuse them.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.len) }
    }
}

impl Drop for PeerBlock {
    fn drop(&mut self) {
        if let Ok(state) = self.arena.word(self.offset) {
            state.store(FREE, Release);
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::{Arena, Lease, Loan};

    pub(crate) fn pair() -> (Arc<Arena>, Arc<PeerArena>) {
        let arena = Arena::new().unwrap();
        let view = PeerArena::new(arena.file().try_clone_to_owned().unwrap(), ());
        (arena, view)
    }

    fn resident(arena: &Arena) -> usize {
        arena.resident().unwrap()
    }

    #[test]
    fn a_dead_neighbours_blocks_are_reclaimed_and_no_others() {
        let (arena, _) = pair();
        let given = [4, 5].map(|holder| arena.allocate(5000).unwrap().give(holder));
        // SAFETY: nobody has adopted a block.
        unsafe { arena.reclaim(5) };
        let [again, fresh] = [0, 0].map(|holder| arena.allocate(5000).unwrap().give(holder));
        assert!(again == given[1] && !given.contains(&fresh));
    }

    #[test]
    fn blocks_are_freed_in_any_order_reused_and_outlive_their_owner() {
        let (arena, view) = pair();
        let (mut random, mut held) = (fastrand::Rng::with_seed(5), Vec::new());
        for turn in 0..3000 {
            let len = random.usize(..100_000);
            let mut block = arena.allocate(len).unwrap();
            block.fill(turn as u8);
            // SAFETY: it has just been given.
            held.push((turn as u8, unsafe { view.adopt(block.give(0), len) }.unwrap()));
            if held.len() > 40 {
                let (byte, block) = held.swap_remove(random.usize(..held.len()));
                assert!(block.as_ref().iter().all(|found| *found == byte));
            }
        }
        assert!(resident(&arena) < 16 << 20, "{} bytes", resident(&arena));
        drop(arena);
        assert!(held.iter().all(|(byte, block)| block.as_ref().iter().all(|found| found == byte)));
    }

    #[test]
    fn trimming_returns_idle_pages_and_spares_held_ones() {
        let (arena, view) = pair();
        let mut kept = arena.allocate(5000).unwrap();
        kept.fill(7);
        arena.allocate(70 << 20).unwrap().fill(1);
        (0..3).for_each(|_| arena.trim(2));
        assert!(resident(&arena) < 1 << 20);
        let loan = Loan::new(&arena).unwrap();
        let lease = Lease::new(view, loan.ticket()).unwrap().unwrap();
        // SAFETY: the loan stands throughout.
        assert_eq!(unsafe { lease.bytes(arena.locate(&kept).unwrap(), 5000) }.unwrap(), [7; 5000]);
    }

    #[test]
    fn bad_offsets_are_errors() {
        let (arena, view) = pair();
        let _block = arena.allocate(1).unwrap();
        assert!(view.span(0, usize::MAX).is_err() && view.span(1 << 30, 1).is_err() && view.span(u64::MAX, 1).is_err());
        // SAFETY: it is refused before anything is read.
        assert!(unsafe { view.adopt(3, 1) }.is_err() && arena.allocate(usize::MAX).is_err());
        assert_eq!(arena.locate(&[1, 2, 3]), None);
    }
}
