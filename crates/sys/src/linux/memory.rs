//! Sealed memfds, which leave no file behind and do not count against a small `/dev/shm`.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

pub fn shared_file(name: &str) -> io::Result<OwnedFd> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// # Safety
/// `pages` maps the file at the offset, and nothing refers to them.
pub unsafe fn punch_mapped(file: BorrowedFd<'_>, offset: u64, pages: *mut [u8]) {
    // A library that caches registrations with a network card learns of this by watching libc's calls. It would miss
    // `fallocate`, and a direct system call.
    // SAFETY: the caller's promise.
    unsafe { libc::madvise(pages.cast(), pages.len(), libc::MADV_REMOVE) };
    // That call does nothing in a process that has locked its memory, or under an emulator.
    crate::native::punch_hole(file, offset, pages.len() as u64);
}
