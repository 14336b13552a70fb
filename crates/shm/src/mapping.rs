//! Shared files, and their mappings.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::fs::{fstat, ftruncate};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::process::{Resource, getrlimit};

/// Fails where `ftruncate` would raise SIGXFSZ, which ends a process: `ulimit -f` holds for shared memory too.
pub(crate) fn grow_file(file: impl AsFd, len: u64) -> io::Result<()> {
    if getrlimit(Resource::Fsize).current.is_some_and(|most| len > most) {
        return Err(rustix::io::Errno::FBIG.into());
    }
    Ok(ftruncate(file, len)?)
}

#[derive(Debug)]
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    /// Where it begins in its file.
    start: u64,
}

// SAFETY: a mapping is plain memory, and hands out only raw pointers and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        if (fstat(file)?.st_size as u64) < offset + len as u64 {
            return Err(io::Error::other("the shared file is too short"));
        }
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let base =
            unsafe { mmap(null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, offset)? };
        Ok(Self { base: NonNull::new(base.cast()).expect("mmap never returns null"), len, start: offset })
    }

    /// The start of `len` bytes at `offset`, if they lie inside.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: the offset was checked against the mapping's length.
        (offset.checked_add(len)? <= self.len).then(|| unsafe { self.base.add(offset) })
    }

    /// Where the address is in this mapping, if it is.
    #[inline]
    pub fn offset_of(&self, address: usize) -> Option<usize> {
        address.checked_sub(self.base.addr().get()).filter(|offset| *offset < self.len)
    }

    /// Gives the system back the whole pages among these bytes, which then read as zeros.
    /// Failing only leaves them in use.
    ///
    /// # Safety
    /// `file` is the one that is mapped, and nothing may refer to the bytes.
    pub unsafe fn punch(&self, file: BorrowedFd<'_>, offset: usize, len: usize) {
        let page = conga_sys::memory::page_size();
        // The system would round the end up, into the next block.
        let (first, end) = (offset.next_multiple_of(page), (offset + len) / page * page);
        if let Some(start) = end.checked_sub(first).and_then(|len| self.at(first, len)) {
            let pages = std::ptr::slice_from_raw_parts_mut(start.as_ptr(), end - first);
            // SAFETY: the caller's promise.
            unsafe { conga_sys::memory::punch_mapped(file, self.start + first as u64, pages) };
        }
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.at(offset, 8).filter(|_| offset.is_multiple_of(8)).expect("an aligned word in the mapping");
        // SAFETY: it is aligned and in bounds, and lives as long as the mapping.
        unsafe { AtomicU64::from_ptr(word.as_ptr().cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: everything that points into a mapping also keeps it alive, so no pointer remains.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// Copies bytes that another process may be changing. `memcpy` is called through a volatile pointer, so the compiler
/// cannot assume that there is no race. The effect is that of relaxed atomic accesses to each byte.
///
/// # Safety
/// Both ranges are valid for `len` bytes, and lie apart.
#[inline]
pub(crate) unsafe fn copy_racing(into: *mut u8, from: *const u8, len: usize) {
    static COPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memcpy;
    // SAFETY: the caller's promise.
    unsafe { (&raw const COPY).read_volatile()(into.cast(), from.cast(), len) };
}

/// One shared atomic word.
#[derive(Clone, Debug)]
pub(crate) struct Word {
    word: NonNull<AtomicU64>,
    _mapping: std::sync::Arc<Mapping>,
}

// SAFETY: it stands for a reference to an atomic.
unsafe impl Send for Word {}
// SAFETY: as above.
unsafe impl Sync for Word {}

impl Word {
    pub fn new(mapping: std::sync::Arc<Mapping>, offset: usize) -> Self {
        Self { word: mapping.word(offset).into(), _mapping: mapping }
    }
}

impl std::ops::Deref for Word {
    type Target = AtomicU64;

    #[inline]
    fn deref(&self) -> &AtomicU64 {
        // SAFETY: it lies in the mapping, which this keeps alive.
        unsafe { self.word.as_ref() }
    }
}
