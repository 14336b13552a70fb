//! Whom a socket can reach, and closing it on fork.
//!
//! A child of a process with threads may take no lock, so there is no list of the sockets to close. Each carries a mark
//! instead: a time to linger, which the kernel keeps and never uses while lingering is off.

use std::ffi::c_int;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use libc::{SO_LINGER, SOL_SOCKET, linger, socklen_t};

pub const SPARE_LOOPBACK: Option<Ipv4Addr> = None;

/// macOS keeps 16 bits of it.
const MARK: c_int = 17_223;
const OPTION_BYTES: socklen_t = size_of::<linger>() as socklen_t;

/// The child looks no further, since the limit on descriptors may be in the millions.
static HIGHEST_MARKED: AtomicI32 = AtomicI32::new(0);

pub fn host_identity() -> Option<Vec<u8>> {
    let folder = super::names::own_folder().ok()?;
    let name = rustix::system::uname();
    Some(format!("{:?} {} {} {:?}", name.nodename(), folder.dev(), folder.ino(), folder.created().ok()).into())
}

pub fn close_on_fork(socket: impl AsFd) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler makes only system calls, and allocates nothing.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_marked)) });
    let number = socket.as_fd().as_raw_fd();
    HIGHEST_MARKED.fetch_max(number, SeqCst);
    // Linux takes the time only while lingering is on.
    for l_onoff in [1, 0] {
        let option = linger { l_onoff, l_linger: MARK };
        // SAFETY: it reads a structure of that length.
        unsafe { libc::setsockopt(number, SOL_SOCKET, SO_LINGER, (&raw const option).cast(), OPTION_BYTES) };
    }
}

/// Each number stays taken, by a file that cannot be written, since the child may yet run its owner's destructor.
extern "C" fn close_marked() {
    // SAFETY: this is the child's only thread, so no marked socket is in use. `getsockopt` writes at most `len` bytes.
    unsafe {
        for number in 0..=HIGHEST_MARKED.load(SeqCst) {
            let (mut option, mut len) = (linger { l_onoff: 0, l_linger: 0 }, OPTION_BYTES);
            libc::getsockopt(number, SOL_SOCKET, SO_LINGER, (&raw mut option).cast(), &mut len);
            if option.l_linger == MARK {
                // Closing it first makes room, even in a process that has no descriptor left.
                libc::close(number);
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
                if null != number {
                    libc::dup2(null, number);
                    libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
                    libc::close(null);
                }
            }
        }
    }
}
