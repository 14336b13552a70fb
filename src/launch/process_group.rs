//! A process group that dies with the launcher, even if that is killed with SIGKILL.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use conga_sys::process;
use rustix::process::Pid;

use crate::signals;

/// The group's leader is a shell that reads a pipe from the launcher. When the launcher ends, the kernel closes the
/// pipe, and the shell kills the group. A parent-death signal would miss the children of a wrapper such as `cargo run`.
const WATCHDOG: &str = "read -r _; kill -s KILL 0";

pub(super) struct ProcessGroup(Child);

impl ProcessGroup {
    pub fn new() -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", WATCHDOG]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let ignore_signals = || {
            signals::ignore_relayed();
            Ok(())
        };
        // SAFETY: it only calls `sigaction`, which a forked child may.
        unsafe { shell.pre_exec(ignore_signals) };
        shell.spawn().map(Self).map_err(|error| io::Error::other(format!("the launcher needs /bin/sh: {error}")))
    }

    pub fn id(&self) -> i32 {
        self.0.id() as i32
    }

    pub fn signal(&self, number: i32) {
        // The leader is not reaped until `drop`, so the id is still this group's.
        signal(self.id(), number);
    }

    /// Whether a member, or one of `others`, still runs and does not ignore this signal, and so may be acting on it.
    pub fn is_handling(&self, number: i32, others: &[Pid]) -> bool {
        let members = process::members(self.0.id()).into_iter().filter(|pid| *pid != self.0.id());
        let mut all = members.chain(others.iter().map(|pid| pid.as_raw_pid() as u32)).filter_map(process::status);
        all.any(|each| !each.is_zombie && each.ignored >> (number - 1) & 1 == 0)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        let _ = self.0.wait();
    }
}

pub(super) fn signal(group: i32, number: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::killpg(group, number) };
}

pub(super) fn signal_process(pid: Pid, number: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(pid.as_raw_pid(), number) };
}

pub(super) fn is_stopped(pid: Pid) -> bool {
    process::status(pid.as_raw_pid() as u32).is_some_and(|status| status.is_stopped)
}
