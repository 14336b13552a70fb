//! What one process can do with another, with no `/proc`.

use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use socket2::{Domain, SockRef, Socket, Type};

use super::names::{bind_claim, claim_path, folder, is_held};

/// Each mark is a claim whose socket stays open, also across `exec`.
pub fn mark(marks: &[u64]) -> io::Result<()> {
    for mark in marks {
        let socket = Socket::new_raw(Domain::UNIX, Type::DGRAM, None)?;
        match bind_claim(&socket, &claim_path(&format!("mark-{}-{mark:x}", std::process::id()))) {
            Ok(()) => _ = socket.into_raw_fd(),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn parse_mark(claim: &Path) -> Option<(u32, u64)> {
    let (owner, mark) = claim.file_stem()?.to_str()?.strip_prefix("mark-")?.split_once('-')?;
    Some((owner.parse().ok()?, u64::from_str_radix(mark, 16).ok()?))
}

pub fn marks(pid: u32) -> Vec<(u32, u64)> {
    let entries = |folder: &Path| std::fs::read_dir(folder).into_iter().flatten().flatten();
    if pid != std::process::id() {
        let is_alive = |claim: &Path| is_held(claim).is_ok_and(|held| held);
        let made = |claim: PathBuf| parse_mark(&claim).filter(|(owner, _)| *owner == pid && is_alive(&claim));
        return entries(&folder()).filter_map(|entry| made(entry.path())).collect();
    }
    let held = |number| {
        // SAFETY: only its address is asked for, which is harmless even if another thread has closed it meanwhile.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        parse_mark(SockRef::from(&file).local_addr().ok()?.as_pathname()?)
    };
    entries(Path::new("/dev/fd")).filter_map(|entry| held(entry.file_name().to_str()?.parse().ok()?)).collect()
}

pub fn loaded_library(_pid: u32, _name: &str) -> Option<PathBuf> {
    None
}

pub fn read_memory(_pid: i32, _ranges: [(u64, &mut [u8]); 2]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn die_with_parent() -> io::Result<()> {
    Ok(())
}

pub fn thread_id() -> i32 {
    static LAST: AtomicI32 = AtomicI32::new(0);
    thread_local!(static ID: i32 = LAST.fetch_add(1, Relaxed) + 1);
    ID.with(|id| *id)
}

pub fn private_bytes() -> Option<u64> {
    None
}
