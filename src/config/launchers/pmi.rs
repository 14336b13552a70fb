//! The text protocol of PMI-1, which MPICH's `mpiexec` and `srun --mpi=pmi2` speak on a socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use conga_actors::Settings;
use conga_actors::lanes::interfaces;

use crate::{Error, Result};

/// So many fit into a value of 1,024 characters.
const MOST_ADDRESSES: usize = 16;

pub(super) struct Pmi {
    socket: BufReader<UnixStream>,
    /// Of the job's key-value store.
    pub name: String,
}

fn failed(problem: impl std::fmt::Display) -> Error {
    Error::setting("PMI_FD", format!("{problem}; set CONGA_ROOT and CONGA_KEY to do without it"))
}

impl Pmi {
    pub fn open(descriptor: i32, timeout: Duration) -> Result<Self> {
        static IS_USED: AtomicBool = AtomicBool::new(false);
        if IS_USED.swap(true, SeqCst) {
            return Err(failed("it serves a process only once"));
        }
        let open = || {
            std::fs::metadata(format!("/proc/self/fd/{descriptor}"))?;
            // SAFETY: it is open, and the launcher gave it to the process for this use.
            let socket = UnixStream::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(Some(timeout)).map(|()| BufReader::new(socket))
        };
        let mut pmi = Self { socket: open().map_err(failed)?, name: String::new() };
        pmi.ask("init pmi_version=1 pmi_subversion=1", "cmd")?;
        pmi.name = pmi.ask("get_my_kvsname", "kvsname")?;
        Ok(pmi)
    }

    /// Returns one field of the answer.
    fn ask(&mut self, command: &str, wanted: &str) -> Result<String> {
        let mut answer = String::new();
        let sent = self.socket.get_mut().write_all(format!("cmd={command}\n").as_bytes());
        sent.and_then(|()| self.socket.read_line(&mut answer)).map_err(|error: io::Error| match error.kind() {
            ErrorKind::WouldBlock => failed(format!("`{command}` had no answer in time (CONGA_START_TIMEOUT)")),
            _ => failed(error),
        })?;
        let field = |name: &str| answer.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let found = field(wanted).filter(|_| field("rc").is_none_or(|code| code == "0"));
        found.map(Into::into).ok_or_else(|| failed(format!("the answer to `{command}` was {answer:?}")))
    }

    /// Rank 0 gives all of its addresses, since its name may mean nothing to the others.
    pub fn share_root(&mut self, settings: &Settings, port: u16) -> Result<String> {
        let name = self.name.clone();
        if settings.rank == 0 {
            let all = || interfaces().into_iter().map(|(_, ip)| ip).take(MOST_ADDRESSES).collect();
            let mut addresses = settings.address.map_or_else(all, |chosen| vec![chosen]);
            addresses.extend(addresses.is_empty().then_some(std::net::IpAddr::from(Ipv4Addr::LOCALHOST)));
            let root: Vec<_> = addresses.into_iter().map(|ip| SocketAddr::new(ip, port).to_string()).collect();
            self.ask(&format!("put kvsname={name} key=conga-root value={}", root.join(",")), "cmd")?;
        }
        self.ask("barrier_in", "cmd")?;
        self.ask(&format!("get kvsname={name} key=conga-root"), "value")
    }

    pub fn close(mut self) -> Result<()> {
        self.ask("finalize", "cmd").map(drop)
    }
}
