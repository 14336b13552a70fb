//! What `/proc` and Linux's own calls let one process do with another.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Marks are the name of an empty file that the process keeps open.
const MARK: &str = "conga-rank";

pub fn mark(marks: &[u64]) -> io::Result<()> {
    let name = marks.iter().fold(format!("{MARK} {}", std::process::id()), |name, mark| format!("{name} {mark:x}"));
    std::mem::forget(memfd_create(name, MemfdFlags::empty())?);
    Ok(())
}

pub fn marks(pid: u32) -> Vec<(u32, u64)> {
    // In a new process namespace, `/proc` may still be the old one's.
    let process = if pid == std::process::id() { "self".into() } else { pid.to_string() };
    let (mut found, prefix) = (Vec::new(), format!("/memfd:{MARK} "));
    for entry in std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten() {
        let target = std::fs::read_link(entry.path()).unwrap_or_default();
        let mut words = target.to_str().and_then(|name| name.strip_prefix(&prefix)).unwrap_or_default().split(' ');
        if let Some(Ok(owner)) = words.next().map(str::parse) {
            found.extend(words.map_while(|word| Some((owner, u64::from_str_radix(word, 16).ok()?))));
        }
    }
    found
}

pub fn loaded_library(pid: u32, name: &str) -> Option<PathBuf> {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
    let mut files = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    files
        .find(|file| file.file_name().is_some_and(|each| each.as_bytes().starts_with(name.as_bytes())) && file.exists())
}

pub fn read_memory(pid: i32, ranges: [(u64, &mut [u8]); 2]) -> io::Result<()> {
    let remote = ranges.each_ref().map(|(address, room)| libc::iovec {
        iov_base: std::ptr::without_provenance_mut(*address as usize),
        iov_len: room.len(),
    });
    let local = ranges.map(|(_, room)| libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() });
    // SAFETY: only the two rooms are written, and the kernel checks the other process's addresses.
    match unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) } {
        -1 => Err(io::Error::last_os_error()),
        read if read as usize == local[0].iov_len + local[1].iov_len => Ok(()),
        _ => Err(rustix::io::Errno::FAULT.into()),
    }
}

pub fn die_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

pub fn thread_id() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}

pub fn private_bytes() -> Option<u64> {
    let usage = std::fs::read_to_string("/proc/self/smaps_rollup").ok()?;
    let private = usage.lines().filter(|line| line.starts_with("Private_"));
    Some(private.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum::<u64>() << 10)
}
