//! Reads a neighbour's ordinary memory in one copy, where the system allows it.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::LazyLock;

const MAGIC: u64 = u64::from_le_bytes(*b"conga ok");

/// What a neighbour reads to find out whether it may, and a number that no other process has there.
static BEACON: LazyLock<[u64; 2]> = LazyLock::new(|| [MAGIC, RandomState::new().hash_one(())]);

#[derive(Clone, Copy, Debug)]
pub struct PeerHeap {
    pid: libc::pid_t,
    beacon: u64,
    nonce: u64,
}

impl PeerHeap {
    /// The address to give a neighbour for [`probe`](Self::probe).
    pub fn beacon() -> u64 {
        BEACON.as_ptr().addr() as u64
    }

    /// `None` under Yama, seccomp or a foreign pid namespace.
    pub fn probe(pid: i32, beacon: u64) -> Option<Self> {
        let [magic, nonce] = read_with_beacon(pid, beacon, 0, &mut []).ok()?;
        (magic == MAGIC).then_some(Self { pid, beacon, nonce })
    }

    /// Fails with `ESRCH` if the neighbour has ended, even if another process has its id by now.
    pub fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        match read_with_beacon(self.pid, self.beacon, address, into)? == [MAGIC, self.nonce] {
            true => Ok(()),
            false => Err(rustix::io::Errno::SRCH.into()),
        }
    }
}

/// In one call, so that both come from one process.
fn read_with_beacon(pid: libc::pid_t, beacon: u64, address: u64, into: &mut [u8]) -> io::Result<[u64; 2]> {
    let mut found = [0u64; 2];
    let local = [into, bytemuck::cast_slice_mut(&mut found)]
        .map(|room| libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() });
    let remote = [(address, local[0].iov_len), (beacon, local[1].iov_len)]
        .map(|(at, iov_len)| libc::iovec { iov_base: std::ptr::without_provenance_mut(at as usize), iov_len });
    // SAFETY: only `into` and `found` are written, and the kernel checks the other process's addresses.
    match unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) } {
        -1 => Err(io::Error::last_os_error()),
        read if read as usize == local[0].iov_len + local[1].iov_len => Ok(found),
        _ => Err(rustix::io::Errno::FAULT.into()),
    }
}
