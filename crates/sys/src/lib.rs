//! Everything that differs between operating systems. Internal: depend on `conga` instead.
//!
//! There are two sides with the same items, which are documented here. `linux` uses what only Linux has. `posix` is
//! for macOS, and the feature `portable` selects it on Linux too, where the tests can run it. The few things for which
//! POSIX has no call come from the system's own module: `linux::native` or `macos`.

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
compile_error!("Conga runs on Linux and macOS. On Windows, use WSL 2.");

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(any(target_os = "macos", feature = "portable"))]
mod posix;
#[cfg(test)]
mod tests;
mod unix;

#[cfg(all(target_os = "linux", not(feature = "portable")))]
use linux as side;
#[cfg(target_os = "linux")]
use linux::native;
#[cfg(target_os = "macos")]
use macos as native;
#[cfg(any(target_os = "macos", feature = "portable"))]
use posix as side;

/// Whether this is the POSIX side.
pub const IS_PORTABLE: bool = cfg!(any(target_os = "macos", feature = "portable"));

/// The CPUs that a thread runs on. The POSIX side cannot bind threads, and knows of no quota.
pub mod cpus {
    /// Those that this thread may run on.
    pub use crate::side::cpus::allowed;
    /// Lets this thread, and those that it starts, run only on these.
    pub use crate::side::cpus::bind;
    /// The one that this thread is on.
    pub use crate::side::cpus::current;
    /// Its socket and its core.
    pub use crate::side::cpus::place;
    /// How many CPUs' time this process may use, if that is fewer than it has, and a name for all who share the limit.
    pub use crate::side::cpus::quota;
}

/// Shared libraries that are loaded at run time.
pub mod libraries {
    /// Makes later loads of the first name find the library of the second, which is loaded already.
    pub use crate::native::alias_library as alias;
    /// The file name of a library, such as `libfabric.so.1` for `fabric` and 1.
    pub use crate::native::library_file as file_name;
    /// The file of a library that another process has loaded, whose name begins so.
    pub use crate::side::process::loaded_library as loaded_by;
}

/// Memory that processes share.
pub mod memory {
    /// Frees a range of a file, which then reads as zeros. Failing only leaves it in use.
    pub use crate::native::punch_hole;
    /// As [`punch_hole`], for whole pages that this process has mapped.
    pub use crate::side::memory::punch_mapped;
    /// An empty file that has no name on any disk. It may grow, and must never shrink.
    pub use crate::side::memory::shared_file;
    pub use rustix::param::page_size;
}

/// Sockets of every kind.
pub mod net {
    /// Whether an `accept` that finds no descriptor drops its caller. Otherwise that stays in the backlog.
    pub use crate::native::FAILED_ACCEPT_DROPS;
    /// What a TCP socket has been given, and the peer's host has not acknowledged.
    pub use crate::native::bytes_under_way;
    /// The round trip of a TCP connection, as the kernel has measured it.
    pub use crate::native::round_trip;
    /// Makes the kernel end a TCP connection that has had nothing acknowledged for so long.
    pub use crate::native::set_stall_time;
    /// Replaces a TCP connection's congestion control if that is BBR, which spreads a burst out over time.
    pub use crate::native::stop_pacing;
    /// A loopback address other than 127.0.0.1, if the system has one without being configured.
    pub use crate::side::sockets::SPARE_LOOPBACK;
    /// Closes a socket in every child that this process forks.
    ///
    /// A socket ends only when its last holder does. A child that never calls `exec`, such as a data loader's worker,
    /// would otherwise hide its parent's death from the other ranks, and keep its locks and ports.
    pub use crate::side::sockets::close_on_fork;
    /// Equal for processes that can reach each other's Unix sockets, and also for clones of one virtual machine.
    pub use crate::side::sockets::host_identity;

    /// Makes a send to a closed socket fail, where it would raise SIGPIPE.
    pub const NO_SIGNAL: rustix::net::SendFlags = rustix::net::SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as u32);

    /// Unix sockets, by names that are freed when their owner ends. All are non-blocking, and closed on fork.
    pub mod unix {
        /// Holds a name, so that another claim of it fails with `AddrInUse`.
        pub use crate::side::names::Claim;
        /// Fails with `ConnectionRefused` only if nobody holds the name, and with `WouldBlock` if its backlog is full.
        pub use crate::side::names::connect;
        /// Whether the other end of such a socket belongs to this process's user.
        pub use crate::side::names::is_same_user;
        pub use crate::unix::{Listener, inode, receive_file, send_file};
    }
}

/// This process and others.
pub mod process {
    /// The command that shows how many files the whole system may have open.
    pub use crate::native::MOST_FILES_SETTING;
    /// The signals that this system has beyond those that Linux and macOS share.
    pub use crate::native::extra_signals;
    /// Every process of a process group.
    pub use crate::native::members;
    /// `None` if there is no such process.
    pub use crate::native::status;
    /// The variables that a process started with, each as `NAME=value`. `None` if this user may not read them.
    pub use crate::native::variables;
    /// Has a child killed when its parent ends, if the system can. Call it between `fork` and `exec`.
    pub use crate::side::process::die_with_parent;
    /// Leaves numbers on this process for as long as it lives, which its children inherit.
    pub use crate::side::process::mark;
    /// The marks of a process, each after the process that made it. This process's include those that it inherited.
    pub use crate::side::process::marks;
    /// The bytes of memory that no other process maps.
    pub use crate::side::process::private_bytes;
    /// Copies two ranges of another process's memory in one call. Each is an address and the room for it.
    pub use crate::side::process::read_memory;
    /// Tells this thread from the process's others.
    pub use crate::side::process::thread_id;

    #[derive(Clone, Copy, Debug)]
    pub struct Status {
        pub parent: u32,
        pub group: u32,
        pub is_stopped: bool,
        pub is_zombie: bool,
        /// The signals that it is known to ignore. Bit 0 stands for signal 1.
        pub ignored: u64,
    }
}

/// Clocks and timers.
pub mod time {
    /// Wakes a task after a time, as exactly as the system allows. Make it inside a tokio runtime.
    pub use crate::side::time::Timer;
    /// A number that changes every few milliseconds, and is as cheap to read as the system allows.
    pub use crate::side::time::coarse_clock;
}
