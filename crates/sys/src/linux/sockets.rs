//! Whom a socket can reach, and closing it on fork.
//!
//! A child of a process with threads may take no lock, so there is no list of the sockets to close. Each carries a mark
//! instead: the signal that it would raise in `O_ASYNC` mode, which it is never in.

use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Once;

use rustix::fs::{Mode, OFlags, RawDir, open};

pub const SPARE_LOOPBACK: Option<Ipv4Addr> = Some(Ipv4Addr::new(127, 0, 0, 2));

const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;
/// Nobody asks for this one, since it cannot be caught.
const MARK: libc::c_int = libc::SIGSTOP;

pub fn host_identity() -> Option<Vec<u8>> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").ok()?;
    Some([&boot[..], &namespace.ino().to_le_bytes()].concat())
}

pub fn close_on_fork(socket: impl AsFd) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler makes only system calls, and allocates nothing.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_marked)) });
    // SAFETY: it sets a number on an open file.
    unsafe { libc::fcntl(socket.as_fd().as_raw_fd(), F_SETSIG, MARK) };
}

/// Each number stays taken, by a file that cannot be written, since the child may yet run its owner's destructor.
extern "C" fn close_marked() {
    let Ok(folder) = open(c"/proc/self/fd", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) else { return };
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) else { continue };
        // SAFETY: this is the child's only thread, so no marked socket is in use.
        unsafe {
            if libc::fcntl(number, F_GETSIG) == MARK {
                libc::dup3(folder.as_raw_fd(), number, libc::O_CLOEXEC);
            }
        }
    }
}
