//! How many file descriptors a rank needs, and what it says when the system refuses it something.

use std::io;
use std::os::fd::AsFd;

use conga_core::NodeId;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::UnixStream;

/// The descriptors for links to every other rank, with room to spare for the program's own files and for unfinished
/// handshakes.
pub fn needed(ranks: usize) -> u64 {
    /// Enough for a peer's lanes even while one replaces another.
    const PER_PEER: u64 = 8;
    2 * (128 + PER_PEER * ranks as u64)
}

pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Only for whoever owns the process. It goes no higher than is needed, since children inherit the limit, and old
/// programs break on a high one.
pub fn raise_limit(ranks: usize) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let wanted = needed(ranks).min(maximum.unwrap_or(u64::MAX));
    if limit() < wanted {
        // Where a sandbox forbids it, the job may still fit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// Checks for the three descriptors that a shared-memory link needs beside its socket. This comes before the lane is
/// agreed on, while another can still be tried.
pub fn check_room_beside(socket: &UnixStream) -> io::Result<()> {
    let duplicate = || socket.as_fd().try_clone_to_owned();
    let _all = (duplicate()?, duplicate()?, duplicate()?);
    Ok(())
}

/// Names the limit if `error` says that this rank has run out of something, and so says nothing of a peer.
pub fn shortage(NodeId(me): NodeId, error: &io::Error) -> Option<String> {
    let limit = match Errno::from_io_error(error)? {
        Errno::MFILE => "ulimit -n",
        Errno::NFILE => conga_sys::process::MOST_FILES_SETTING,
        Errno::NOMEM | Errno::NOBUFS => "ulimit -v",
        Errno::FBIG => "ulimit -f",
        _ => return None,
    };
    Some(format!("rank {me} has reached a limit of its own: {error}; see `{limit}`"))
}
