//! Reads a neighbour's ordinary memory in one copy, where the system allows it.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::LazyLock;

const MAGIC: u64 = u64::from_le_bytes(*b"conga ok");

/// A neighbour reads this to find out whether it may read this process's memory. The second word is random, so it also
/// tells this process from a later one with the same id.
static MARKER: LazyLock<[u64; 2]> = LazyLock::new(|| [MAGIC, RandomState::new().hash_one(())]);

#[derive(Clone, Copy, Debug)]
pub struct PeerHeap {
    pid: i32,
    marker: u64,
    nonce: u64,
}

impl PeerHeap {
    /// The address to give a neighbour for [`probe`](Self::probe).
    pub fn marker() -> u64 {
        MARKER.as_ptr().addr() as u64
    }

    /// `None` under Yama or seccomp, in a foreign pid namespace, and on macOS.
    pub fn probe(pid: i32, marker: u64) -> Option<Self> {
        let [magic, nonce] = read_with_marker(pid, marker, 0, &mut []).ok()?;
        (magic == MAGIC).then_some(Self { pid, marker, nonce })
    }

    /// Fails with `ESRCH` if the neighbour has ended, even if another process has its id by now.
    pub fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        match read_with_marker(self.pid, self.marker, address, into)? == [MAGIC, self.nonce] {
            true => Ok(()),
            false => Err(rustix::io::Errno::SRCH.into()),
        }
    }
}

/// Reads the data and the marker in one system call, so that both come from the same process.
fn read_with_marker(pid: i32, marker: u64, address: u64, into: &mut [u8]) -> io::Result<[u64; 2]> {
    let mut found = [0u64; 2];
    conga_sys::process::read_memory(pid, [(address, into), (marker, bytemuck::cast_slice_mut(&mut found))])?;
    Ok(found)
}
