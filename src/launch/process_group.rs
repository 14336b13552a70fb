//! A process group that dies with the launcher, even if that is killed with SIGKILL.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

/// The group's leader waits for its input to end, which the kernel sees to when the launcher goes.
/// A parent-death signal would miss the children of a wrapper such as `cargo run`.
const WATCHDOG: &str = "trap '' INT TERM HUP; read -r _; kill -s KILL 0";

pub(super) struct ProcessGroup(Child);

impl ProcessGroup {
    pub fn new() -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", WATCHDOG]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().map(Self).map_err(|error| io::Error::other(format!("the launcher needs /bin/sh: {error}")))
    }

    pub fn id(&self) -> i32 {
        self.0.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        // The leader is not reaped until `drop`, so the id is still this group's.
        let _ = kill_process_group(Pid::from_child(&self.0), signal);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.0.wait();
    }
}
