//! Reads a neighbour's ordinary memory in one copy, where the system allows it.

use std::io;

/// What a neighbour reads to find out whether it may.
static BEACON: [u8; 16] = *b"conga heap probe";

#[derive(Clone, Copy, Debug)]
pub struct PeerHeap(libc::pid_t);

impl PeerHeap {
    /// The address to give a neighbour for [`probe`](Self::probe).
    pub fn beacon() -> u64 {
        BEACON.as_ptr().addr() as u64
    }

    /// `None` under Yama, seccomp or a foreign pid namespace.
    pub fn probe(pid: i32, beacon: u64) -> Option<Self> {
        let mut found = [0; BEACON.len()];
        (Self(pid).read(beacon, &mut found).is_ok() && found == BEACON).then_some(Self(pid))
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: into.len() };
        // SAFETY: only `into` is written, and the kernel checks the other process's address.
        match unsafe { libc::process_vm_readv(self.0, &local, 1, &remote, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            read if read as usize == into.len() => Ok(()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}
