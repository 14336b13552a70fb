//! Starts the ranks of a job as processes on this host, and sees them all end.

mod binding;
mod output;
mod process_group;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use conga_actors::Key;
use conga_core::limits::RANKS;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use process_group::ProcessGroup;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::variables::{Variables, number, switch};
use crate::{Config, Error, Result};

/// After a failure, how long the other ranks get to report it themselves, and then to obey SIGTERM.
const GRACE: Duration = Duration::from_secs(1);

/// A fresh key, and a root address on loopback that no other job gets.
pub(crate) struct Rendezvous {
    pub root: String,
    pub key: String,
    /// Holding the port on 127.0.0.1 keeps it free for rank 0 on 127.0.0.2. Failing ranks also report here.
    socket: UdpSocket,
}

impl Rendezvous {
    pub fn new() -> Result<Self> {
        let bound = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| {
            socket.set_nonblocking(true)?;
            Ok(Self { root: format!("127.0.0.2:{}", socket.local_addr()?.port()), key: Key::random_secret(), socket })
        });
        bound.map_err(|error| Error::system("listen on loopback", error))
    }

    fn first_blamed(&self) -> Option<usize> {
        let mut rank = [0; size_of::<usize>()];
        self.socket.recv(&mut rank).ok().map(|_| usize::from_ne_bytes(rank))
    }
}

/// Tells the launcher, if there is one, which rank failed first. The order of exits does not show that:
/// a rank that hears of a failure can exit before the one that failed.
pub(crate) fn blame(rank: usize) {
    if let Ok(Some(launcher)) = Variables::of_process().parse("CONGA_LAUNCHER", str::parse::<SocketAddr>) {
        let _ =
            UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| socket.send_to(&rank.to_ne_bytes(), launcher));
    }
}

/// With `CONGA_LAUNCH` set, runs this program as a job and exits with it.
pub(crate) fn if_asked() -> Result<()> {
    let variables = Variables::of_process();
    let Some(ranks) = variables.parse("CONGA_LAUNCH", number)? else { return Ok(()) };
    if variables.get("CONGA_RANK")?.is_some() {
        return Err(Error::setting("CONGA_LAUNCH", "is set, and so is CONGA_RANK: keep one"));
    }
    if !(1..=RANKS).contains(&ranks) {
        return Err(Error::setting("CONGA_LAUNCH", format!("{ranks} is not from 1 to {RANKS}")));
    }
    std::process::exit(Launch::this_program(ranks)?.run()?.into())
}

#[derive(Debug)]
pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub ranks: usize,
    pub tag_output: bool,
    /// A rank that fails does not end the others.
    pub keep_going: bool,
    /// Pins each rank to a share of the CPUs.
    pub bind: bool,
    /// A rank whose death is intended.
    pub doomed: Option<usize>,
    pub variables: Vec<(&'static str, String)>,
}

impl Launch {
    pub fn new(program: OsString, arguments: Vec<OsString>, ranks: usize) -> Result<Self> {
        // A bad setting is reported once, and not by every rank.
        let _ = Config::from_env()?;
        let tag_output = Variables::of_process().parse("CONGA_TAG_OUTPUT", switch)?.unwrap_or(false);
        let keep_going = Variables::of_process().parse("CONGA_KEEP_GOING", switch)?.unwrap_or(false);
        let bind = Variables::of_process().parse("CONGA_BIND", switch)?.unwrap_or(false);
        Ok(Self { program, arguments, ranks, tag_output, keep_going, bind, doomed: None, variables: Vec::new() })
    }

    pub fn this_program(ranks: usize) -> Result<Self> {
        let program = std::env::current_exe().map_err(|error| Error::system("find this program", error))?;
        Self::new(program.into(), std::env::args_os().skip(1).collect(), ranks)
    }

    /// Returns the exit code of the first rank that failed, or 0.
    pub fn run(&self) -> Result<u8> {
        let rendezvous = Rendezvous::new()?;
        let supervise = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(self.supervise(&rendezvous))
        };
        // The caller may be inside a runtime already.
        let outcome = std::thread::scope(|scope| scope.spawn(supervise).join().expect("the launcher does not panic"));
        outcome.map_err(|error| {
            let was_searched = error.kind() == ErrorKind::NotFound && !self.program.as_encoded_bytes().contains(&b'/');
            let hint =
                if was_searched { "; it is not on PATH, and a file in this folder needs ./ in front" } else { "" };
            Error::system(&format!("run {:?}", self.program), format!("{error}{hint}"))
        })
    }

    async fn supervise(&self, rendezvous: &Rendezvous) -> std::io::Result<u8> {
        let mut signals = futures::stream::SelectAll::new();
        for number in [Signal::INT, Signal::TERM, Signal::HUP] {
            let mut arrivals = signal(SignalKind::from_raw(number.as_raw()))?;
            signals.push(futures::stream::poll_fn(move |context| arrivals.poll_recv(context).map(|_| Some(number))));
        }
        let group = ProcessGroup::new()?;
        let (mut running, mut taggers) = (FuturesUnordered::new(), Vec::new());
        let shares = if self.bind { binding::shares(self.ranks) } else { Vec::new() };
        for rank in 0..self.ranks {
            // A child starts with the CPUs of the thread that spawned it.
            shares.get(rank).map(|share| rustix::thread::sched_setaffinity(None, share)).transpose()?;
            let mut child = self.command(rank, rendezvous)?.process_group(group.id()).spawn()?;
            tracing::debug!(rank, pid = child.id(), "launched");
            taggers.extend(output::tag(rank, &mut child));
            running.push(async move { (rank, child.wait().await) });
        }

        let (mut failures, mut succeeded, mut interrupted) = (Vec::new(), 0, None);
        // What to send the ranks when the timer next fires.
        let mut escalation = [Signal::TERM, Signal::KILL].into_iter();
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::MAX));
        while !running.is_empty() {
            tokio::select! {
                Some((rank, status)) = running.next() => {
                    let status = status?;
                    succeeded += usize::from(status.success());
                    if status.success() || self.doomed == Some(rank) || escalation.len() < 2 {
                        continue;
                    }
                    failures.push((rank, status));
                    if self.keep_going && !running.is_empty() {
                        report(&format!("rank {rank} ended with {status}; the others are left running"));
                    }
                    if failures.len() > 1 || self.keep_going {
                        continue;
                    }
                }
                Some(number) = signals.next() => {
                    interrupted = Some(number);
                    escalation.next();
                    group.signal(if escalation.len() == 1 { number } else { Signal::KILL });
                }
                () = &mut timer => group.signal(escalation.next().unwrap_or(Signal::KILL)),
            }
            timer.set(tokio::time::sleep(GRACE));
        }
        drop(group);
        output::finish(taggers).await;

        let blamed = rendezvous.first_blamed();
        let first = failures.iter().find(|(rank, _)| Some(*rank) == blamed).or(failures.first());
        Ok(match (first, interrupted) {
            (Some((rank, status)), _) => {
                let what = match blamed.filter(|lost| lost != rank && self.doomed != Some(*lost)) {
                    // It fell silent, or exited with 0 in the middle of the job.
                    Some(lost) => format!("rank {lost} was lost first, and then rank {rank} failed"),
                    None => format!("rank {rank} failed first"),
                };
                report(&format!("{what}, with {status}; {succeeded} of {} ranks exited with 0", self.ranks));
                exit_code(*status)
            }
            (None, signal) => signal.map_or(0, |signal| 128 + signal.as_raw() as u8),
        })
    }

    fn command(&self, rank: usize, rendezvous: &Rendezvous) -> std::io::Result<tokio::process::Command> {
        let mut command = tokio::process::Command::new(&self.program);
        command
            .args(&self.arguments)
            .env_remove("CONGA_LAUNCH")
            .env_remove("CONGA_KEY_FILE")
            .env_remove("CONGA_JOIN")
            .envs(self.variables.clone());
        command.env("CONGA_RANK", rank.to_string()).env("CONGA_WORLD_SIZE", self.ranks.to_string());
        command.env("CONGA_ROOT", &rendezvous.root).env("CONGA_KEY", &rendezvous.key);
        command.env("CONGA_LAUNCHER", rendezvous.socket.local_addr()?.to_string());
        command.stdin(if rank == 0 { output::stdin()? } else { Stdio::null() });
        if self.tag_output {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        Ok(command)
    }
}

/// In one write, so that it does not mix with the ranks' lines.
fn report(line: &str) {
    let _ = std::io::stderr().write_all(format!("conga: {line}\n").as_bytes());
}

fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
