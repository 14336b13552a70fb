//! macOS's calls for what POSIX has none for.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::time::Duration;

use crate::process::Status;

pub const FAILED_ACCEPT_DROPS: bool = true;
pub const MOST_FILES_SETTING: &str = "sysctl kern.maxfiles";

/// From `netinet/tcp.h`, in seconds.
const TCP_RXT_CONNDROPTIME: c_int = 0x80;

pub fn punch_hole(file: BorrowedFd<'_>, offset: u64, len: u64) {
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset: offset as i64, fp_length: len as i64 };
    // SAFETY: this request reads such a structure.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) };
}

/// Zeros if it fails.
///
/// # Safety
/// `T` is all integers.
unsafe fn option<T>(socket: impl AsFd, level: c_int, name: c_int) -> T {
    // SAFETY: the caller's promise, and the kernel writes at most `len` bytes.
    unsafe {
        let (mut value, mut len) = (zeroed::<T>(), size_of::<T>() as libc::socklen_t);
        libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw mut value).cast(), &mut len);
        value
    }
}

pub fn bytes_under_way(socket: impl AsFd) -> usize {
    // SAFETY: it is an integer.
    unsafe { option::<c_int>(socket, libc::SOL_SOCKET, libc::SO_NWRITE) as usize }
}

/// macOS gives only a smoothed time, in milliseconds, and never less than one. That says nothing of a short path.
pub fn round_trip(socket: impl AsFd) -> Option<Duration> {
    // SAFETY: it is all integers.
    let info: libc::tcp_connection_info = unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_CONNECTION_INFO) };
    (info.tcpi_srtt > 1).then(|| Duration::from_millis(info.tcpi_srtt.into()))
}

pub fn stop_pacing(_: impl AsFd) {}

pub fn set_stall_time(socket: impl AsFd, time: Duration) -> io::Result<()> {
    let (socket, seconds, len) = (socket.as_fd().as_raw_fd(), time.as_secs() as c_int, size_of::<c_int>() as u32);
    // SAFETY: it reads one `int`.
    match unsafe { libc::setsockopt(socket, libc::IPPROTO_TCP, TCP_RXT_CONNDROPTIME, (&raw const seconds).cast(), len) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn extra_signals() -> impl Iterator<Item = i32> {
    std::iter::empty()
}

pub fn status(pid: u32) -> Option<Status> {
    let len = size_of::<libc::proc_bsdshortinfo>() as c_int;
    // SAFETY: it is all integers, and the kernel writes at most `len` bytes of it.
    let (written, info) = unsafe {
        let mut info = zeroed::<libc::proc_bsdshortinfo>();
        (libc::proc_pidinfo(pid as c_int, libc::PROC_PIDT_SHORTBSDINFO, 0, (&raw mut info).cast(), len), info)
    };
    (written == len).then_some(Status {
        parent: info.pbsi_ppid,
        group: info.pbsi_pgid,
        is_stopped: info.pbsi_status == libc::SSTOP,
        is_zombie: info.pbsi_status == libc::SZOMB,
        ignored: ignored_signals(pid).unwrap_or(0).into(),
    })
}

/// Gives how much of `into` was written.
fn sysctl<T: bytemuck::Pod>(name: &mut [c_int], into: &mut [T]) -> Option<usize> {
    let (parts, mut len) = (name.len() as u32, size_of_val(into));
    // SAFETY: the kernel reads the name, and writes at most `len` bytes.
    let status = unsafe { libc::sysctl(name.as_mut_ptr(), parts, into.as_mut_ptr().cast(), &mut len, null_mut(), 0) };
    (status == 0).then_some(len)
}

/// The libc crate has no `kinfo_proc` for macOS, so it is read as words.
fn ignored_signals(pid: u32) -> Option<u32> {
    const P_PID: usize = 40 / 4;
    const P_SIGIGNORE: usize = 232 / 4;
    let mut info = [0u32; 648 / 4];
    let len = sysctl(&mut [libc::CTL_KERN, libc::KERN_PROC, libc::KERN_PROC_PID, pid as c_int], &mut info)?;
    (len == size_of_val(&info) && info[P_PID] == pid).then_some(info[P_SIGIGNORE])
}

pub fn members(group: u32) -> Vec<u32> {
    /// More processes than macOS lets one user have.
    const MOST: usize = 1 << 15;
    let mut pids = vec![0u32; MOST];
    // SAFETY: the kernel writes at most that many bytes.
    unsafe { libc::proc_listpgrppids(group as c_int, pids.as_mut_ptr().cast(), size_of_val(&pids[..]) as c_int) };
    pids.retain(|pid| *pid != 0);
    pids
}

pub fn variables(pid: u32) -> Option<Vec<Vec<u8>>> {
    /// `kern.argmax`. The kernel refuses more room than that.
    const MOST_BYTES: usize = 1 << 20;
    let mut bytes = vec![0u8; MOST_BYTES];
    let len = sysctl(&mut [libc::CTL_KERN, libc::KERN_PROCARGS2, pid as c_int], &mut bytes)?;
    // The number of arguments comes first. Then the program's path, padding, the arguments and the variables.
    let (arguments, rest) = bytes.get(..len)?.split_first_chunk()?;
    let strings = rest.split(|byte| *byte == 0).skip(1).skip_while(|padding| padding.is_empty());
    let variables = strings.skip(u32::from_ne_bytes(*arguments) as usize).take_while(|entry| !entry.is_empty());
    // For the system's own programs, such as its shells, macOS leaves the variables out.
    Some(variables.map(Vec::from).collect::<Vec<_>>()).filter(|variables| !variables.is_empty())
}

pub fn library_file(name: &str, version: u32) -> String {
    format!("lib{name}.{version}.dylib")
}

pub fn alias_library(_alias: &CStr, _library: &CStr) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
