//! Linux's calls for what POSIX has none for. Both sides use them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::time::Duration;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use socket2::SockRef;

use crate::process::Status;

pub const FAILED_ACCEPT_DROPS: bool = false;
pub const MOST_FILES_SETTING: &str = "sysctl fs.file-max";

pub fn punch_hole(file: BorrowedFd<'_>, offset: u64, len: u64) {
    let _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
}

pub fn bytes_under_way(socket: impl AsFd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as usize
}

pub fn round_trip(socket: impl AsFd) -> Option<Duration> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: it is all integers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let (mut info, socket) = (std::mem::zeroed::<libc::tcp_info>(), socket.as_fd().as_raw_fd());
        libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    };
    (1..u32::MAX).contains(&info.tcpi_min_rtt).then(|| Duration::from_micros(info.tcpi_min_rtt.into()))
}

pub fn stop_pacing(socket: impl AsFd) {
    let socket = SockRef::from(&socket);
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // Reno is the one that every kernel has, and allows without privileges.
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

pub fn set_stall_time(socket: impl AsFd, time: Duration) -> io::Result<()> {
    SockRef::from(&socket).set_tcp_user_timeout(Some(time))
}

pub fn extra_signals() -> impl Iterator<Item = i32> {
    [libc::SIGPWR].into_iter().chain(libc::SIGRTMIN()..libc::SIGRTMAX())
}

pub fn status(pid: u32) -> Option<Status> {
    // In a new process namespace, `/proc` may still be the old one's.
    let process = if pid == std::process::id() { "self".into() } else { pid.to_string() };
    let bytes = std::fs::read(format!("/proc/{process}/status")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let field = |name| text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    // A sandbox may leave the last two out.
    Some(Status {
        parent: field("PPid:")?.parse().ok()?,
        is_stopped: field("State:")? == "T",
        is_zombie: field("State:")? == "Z",
        group: field("NSpgid:").and_then(|group| group.parse().ok()).unwrap_or(0),
        ignored: field("SigIgn:").and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0),
    })
}

pub fn members(group: u32) -> Vec<u32> {
    let all = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(|pid| status(*pid).is_some_and(|status| status.group == group)).collect()
}

pub fn variables(pid: u32) -> Option<Vec<Vec<u8>>> {
    let bytes = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    Some(bytes.split(|byte| *byte == 0).filter(|entry| !entry.is_empty()).map(Into::into).collect())
}

pub fn library_file(name: &str, version: u32) -> String {
    format!("lib{name}.so.{version}")
}

/// The loader prefers a loaded library of a name to any file, and looks symbols up in what that library needs. So this
/// loads an empty library that has the one name and needs the other.
pub fn alias_library(alias: &CStr, library: &CStr) -> io::Result<()> {
    let mut file = File::from(memfd_create(alias, MemfdFlags::CLOEXEC)?);
    file.write_all(bytemuck::cast_slice(&empty_library(alias, library)))?;
    // It stays open, since the loader would take a later file with its number for this one.
    let path = CString::new(format!("/proc/self/fd/{}", file.into_raw_fd()))?;
    // SAFETY: the library has no code, and the one that it needs is loaded already.
    let loaded = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) };
    if loaded.is_null() { Err(io::Error::other("the loader refused an alias")) } else { Ok(()) }
}

/// A little-endian ELF file.
fn empty_library(name: &CStr, needs: &CStr) -> Vec<u64> {
    let mut names = [&[0], needs.to_bytes_with_nul(), name.to_bytes_with_nul()].concat();
    names.resize(names.len().next_multiple_of(8), 0);
    let (needs_at, name_at) = (1, 2 + needs.count_bytes() as u64);
    let machine = u64::from(if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 });
    let (dynamic, symbols, strings, end) = (232, 344, 368, 368 + names.len() as u64);
    let segment = |kind: u32, start, len| [u64::from(kind) | 6 << 32, start, start, start, len, len, 1 << 16];
    let (magic, shared_object) = (u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"), u64::from(libc::ET_DYN));
    let mut words = vec![magic, 0, shared_object | machine << 16 | 1 << 32, 0, 64, 0, 64 << 32 | 56 << 48, 3];
    words.extend(segment(libc::PT_LOAD, 0, end));
    words.extend(segment(libc::PT_DYNAMIC, dynamic, symbols - dynamic));
    words.extend(segment(libc::PT_GNU_STACK, 0, 0));
    // NEEDED, SONAME, STRTAB, STRSZ, SYMTAB, SYMENT and the end; then the null symbol.
    words.extend([1, needs_at, 14, name_at, 5, strings, 10, end - strings, 6, symbols, 11, 24, 0, 0, 0, 0, 0]);
    words.extend(bytemuck::pod_collect_to_vec::<u8, u64>(&names));
    words
}
