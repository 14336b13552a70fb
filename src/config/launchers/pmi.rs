//! The text protocol of PMI-1, which MPICH's `mpiexec` and `srun --mpi=pmi2` speak on a socket.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::io::{FdFlags, fcntl_getfd, retry_on_intr};
use rustix::net::send;

use crate::{Error, Result};

/// A session, which ends when this is dropped.
pub(super) struct Pmi {
    socket: BufReader<UnixStream>,
    /// The name of the job's key-value store.
    pub name: String,
}

fn failed(problem: impl std::fmt::Display) -> Error {
    Error::setting("PMI_FD", format!("{problem}; set CONGA_ROOT and CONGA_KEY to do without it"))
}

impl Pmi {
    /// `None` if a wrapper has closed the descriptor, or an earlier program has had its one session.
    pub fn open(descriptor: i32) -> Result<Option<Self>> {
        static IS_USED: AtomicBool = AtomicBool::new(false);
        if IS_USED.swap(true, SeqCst) || conga_sys::net::unix::inode(descriptor).is_none() {
            return Ok(None);
        }
        // SAFETY: it is open, and the launcher gave it to the process for this use.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        // An inherited descriptor cannot be close-on-exec, so this is another socket that has reused the number.
        if fcntl_getfd(descriptor).map_err(failed)?.contains(FdFlags::CLOEXEC) {
            return Ok(None);
        }
        let socket = UnixStream::from(descriptor.try_clone_to_owned().map_err(failed)?);
        socket.set_nonblocking(false).map_err(failed)?;
        let mut pmi = Self { socket: BufReader::new(socket), name: String::new() };
        match pmi.ask("init pmi_version=1 pmi_subversion=1", "cmd") {
            Err(error) if error.kind() != ErrorKind::InvalidData => return Ok(None),
            answer => answer.map_err(failed)?,
        };
        pmi.name = pmi.ask("get_my_kvsname", "kvsname").map_err(failed)?;
        Ok(Some(pmi))
    }

    /// Returns one field of the answer.
    fn ask(&mut self, command: &str, wanted: &str) -> io::Result<String> {
        let (line, mut answer) = (format!("cmd={command}\n"), String::new());
        // A line is far shorter than the socket's buffer, so it is sent whole.
        retry_on_intr(|| send(self.socket.get_ref(), line.as_bytes(), conga_sys::net::NO_SIGNAL))?;
        if self.socket.read_line(&mut answer)? == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the launcher has closed it"));
        }
        let field = |name: &str| answer.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let found = field(wanted).filter(|_| field("rc").is_none_or(|code| code == "0"));
        let refused = || io::Error::new(ErrorKind::InvalidData, format!("the answer to `{command}` was {answer:?}"));
        found.map(Into::into).ok_or_else(refused)
    }

    /// Every rank gets the text that rank 0 gives.
    pub fn share(mut self, text: Option<String>) -> Result<String> {
        let name = self.name.clone();
        if let Some(text) = text {
            self.ask(&format!("put kvsname={name} key=conga-root value={text}"), "cmd").map_err(failed)?;
        }
        self.ask("barrier_in", "cmd").map_err(failed)?;
        self.ask(&format!("get kvsname={name} key=conga-root"), "value").map_err(failed)
    }
}

impl Drop for Pmi {
    /// A launcher takes a process that exits in the middle of a session for one that failed.
    fn drop(&mut self) {
        const FINALIZE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
        if self.socket.get_ref().set_read_timeout(Some(FINALIZE_TIMEOUT)).is_ok() {
            let _ = self.ask("finalize", "cmd");
        }
    }
}
