//! Does on one host what the launcher orders: starts ranks, signals them, and reports what becomes of them.
//!
//! On the launcher's host the agent is a task, and on any other host a process. When its connection to the launcher
//! ends, it kills its ranks.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::rc::Rc;
use std::time::Duration;

use conga_sys::cpus;
use futures::future::{FutureExt, LocalBoxFuture};
use futures::stream::{FuturesUnordered, StreamExt};
use rustix::process::{Pid, Signal, getpgid, kill_process};
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, Command};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use super::process_group::{self, ProcessGroup};
use super::protocol::{FromAgent, OutputStream, Setup, ToAgent};
use super::relay::Relays;
use super::sessions::Sessions;
use super::{binding, paths, session};
use crate::config::rendezvous::Rendezvous;
use crate::config::variables::Variables;
use crate::{Config, Error, Result};

/// How often the agent checks whether the ranks' children have finished handling a signal.
const POLL: Duration = Duration::from_millis(50);
/// Ranks do not inherit these. They would make a rank launch a job itself, have two keys, or join a different job.
const UNINHERITED: [&str; 3] = ["CONGA_LAUNCH", "CONGA_KEY_FILE", "CONGA_JOIN"];
/// A shell's exit codes for a program that it cannot run, and for one that it cannot find.
const NOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

struct Agent {
    setup: Setup,
    reports: UnboundedSender<FromAgent>,
    group: Rc<ProcessGroup>,
    /// With `--bind`, the CPUs of each local rank.
    shares: Vec<Vec<u32>>,
    /// By process number, for the processes that have not been reaped.
    pids: HashMap<u32, Pid>,
    exits: FuturesUnordered<LocalBoxFuture<'static, (u32, io::Result<ExitStatus>)>>,
    sessions: Sessions,
    relays: Relays,
    input: Option<UnboundedSender<Vec<u8>>>,
    rendezvous: Option<Rendezvous>,
    tasks: JoinSet<()>,
}

/// Call it inside a `LocalSet`.
pub(super) async fn run(mut orders: UnboundedReceiver<ToAgent>, reports: UnboundedSender<FromAgent>) {
    let Some(ToAgent::Prepare(setup)) = orders.recv().await else { return };
    let serve = async {
        let mut agent = Agent::new(setup, reports.clone())?;
        agent.report(FromAgent::Ready { machine: conga_transport::net::machine() });
        loop {
            tokio::select! {
                order = orders.recv() => match order {
                    Some(order) => agent.execute(order)?,
                    None => return Ok::<_, Error>(()),
                },
                Some((process, status)) = agent.exits.next() => {
                    let status = status.map_err(|error| Error::system("wait for a rank", error))?;
                    agent.pids.remove(&process);
                    agent.report(FromAgent::Ended(process, status.into_raw()));
                }
            }
        }
    };
    if let Err(error) = serve.await {
        let _ = reports.send(FromAgent::Failed(error.to_string()));
    }
}

impl Agent {
    fn new(setup: Setup, reports: UnboundedSender<FromAgent>) -> Result<Self> {
        if let Some(directory) = setup.directory.as_deref().map(OsStr::from_bytes) {
            let refused = |error| Error::system(&format!("work in {directory:?}"), format!("{error}; see --wdir"));
            std::fs::metadata(Path::new(directory).join(".")).map_err(refused)?;
        }
        conga_transport::net::descriptors::raise_limit(setup.ranks as usize);
        Ok(Self {
            group: Rc::new(ProcessGroup::new().map_err(|error| Error::system("start ranks", error))?),
            shares: if setup.bind { binding::shares(setup.ranks as usize) } else { Vec::new() },
            pids: HashMap::new(),
            exits: FuturesUnordered::new(),
            sessions: Sessions::listen(reports.clone(), setup.is_witness)
                .map_err(|error| Error::system("listen for ranks", error))?,
            relays: Relays::new(reports.clone()),
            input: None,
            rendezvous: None,
            tasks: JoinSet::new(),
            setup,
            reports,
        })
    }

    fn report(&self, report: FromAgent) {
        let _ = self.reports.send(report);
    }

    fn execute(&mut self, order: ToAgent) -> Result<()> {
        match order {
            ToAgent::Prepare(_) => return Err(Error::malformed("a second setup")),
            ToAgent::FindRoot { on_loopback } => {
                let rendezvous = if on_loopback { Rendezvous::new()? } else { self.rendezvous_for_other_hosts()? };
                self.report(FromAgent::Root(rendezvous.root.clone()));
                self.rendezvous = Some(rendezvous);
            }
            ToAgent::Start { process, local_rank, variables } => {
                if let Err(error) = self.start(process, local_rank, variables) {
                    let code = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_RUN };
                    self.report(FromAgent::Unstarted(process, code, self.explain(&error).to_string()));
                }
            }
            ToAgent::Signal(number) => {
                self.signal(number);
                if number == libc::SIGTSTP {
                    self.report(FromAgent::Suspended);
                }
            }
            ToAgent::Kill(process) => self.kill(process),
            ToAgent::KillIfStopped(process) => {
                let pid = self.sessions.pid(process).or(self.pids.get(&process).copied());
                if pid.is_some_and(process_group::is_stopped) {
                    self.report(FromAgent::WasStopped(process));
                    self.kill(process);
                }
            }
            ToAgent::Announce(death) => self.sessions.announce(&death),
            ToAgent::Input(bytes) => {
                if let Some(input) = &self.input {
                    let _ = input.send(bytes);
                }
            }
            ToAgent::Written(stream) => self.relays.written(stream),
            ToAgent::Close(stream) => self.relays.close(stream),
            ToAgent::Finish { after } => self.finish(after),
        }
        Ok(())
    }

    fn rendezvous_for_other_hosts(&self) -> Result<Rendezvous> {
        let forwarded = self.variables().map(|(name, value)| (name.into(), value.into()));
        let all = std::env::vars_os().chain(forwarded);
        let variables = Variables(all.filter(|(name, _)| name == "CONGA_INTERFACE" || name == "CONGA_PORTS").collect());
        Rendezvous::for_other_hosts(&Config::from_variables(&variables)?.prepare()?.settings)
    }

    fn variables(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.setup.variables.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)))
    }

    fn start(&mut self, process: u32, local_rank: u32, variables: Vec<(String, String)>) -> io::Result<()> {
        let Setup { program, found_at, arguments, directory, relays_input, relays_output, .. } = &self.setup;
        let found_at = found_at.as_deref().map(OsStr::from_bytes).filter(|path| paths::is_program(Path::new(path)));
        let mut command = Command::new(found_at.unwrap_or(OsStr::from_bytes(program)));
        command.args(arguments.iter().map(|argument| OsStr::from_bytes(argument))).envs(self.variables());
        for name in UNINHERITED {
            command.env_remove(name);
        }
        command.envs(variables).env(session::VARIABLE, session::locator(self.sessions.name(), process));
        if let Some(directory) = directory.as_deref().map(OsStr::from_bytes) {
            command.current_dir(directory).env("PWD", directory);
        }
        command.process_group(self.group.id()).stdin(match process {
            0 if *relays_input => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        if *relays_output {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let mut child = on_cpus(self.shares.get(local_rank as usize), || command.spawn())?;
        tracing::debug!(process, pid = child.id(), "launched");

        if let Some(pipe) = child.stdin.take() {
            let (input, pieces) = unbounded_channel();
            self.input = Some(input);
            self.tasks.spawn_local(feed(pipe, pieces, self.reports.clone()));
        }
        if let Some((out, err)) = child.stdout.take().zip(child.stderr.take()) {
            self.relays.add(process, OutputStream::Out, out);
            self.relays.add(process, OutputStream::Err, err);
        }
        self.pids.extend(child.id().and_then(|pid| Some((process, Pid::from_raw(pid as i32)?))));
        self.exits.push(async move { (process, child.wait().await) }.boxed_local());
        Ok(())
    }

    fn explain(&self, error: &io::Error) -> Error {
        let was_searched = error.kind() == ErrorKind::NotFound && !self.setup.program.contains(&b'/');
        let hint = if was_searched { "; it is not on PATH, and a file in this folder needs ./ in front" } else { "" };
        Error::system(&format!("run {:?}", OsStr::from_bytes(&self.setup.program)), format!("{error}{hint}"))
    }

    fn signal(&self, number: i32) {
        self.group.signal(number);
        // Some wrappers, such as `timeout`, make a process group of their own. Its id cannot be reused until the
        // wrapper is reaped, so it is safe to signal.
        let leaders = self.pids.values().filter(|pid| getpgid(Some(**pid)) == Ok(**pid));
        let mut groups: Vec<_> = leaders.map(|leader| leader.as_raw_pid()).collect();
        for group in &groups {
            process_group::signal(*group, number);
        }
        groups.push(self.group.id());
        // If a script ran such a wrapper, the agent knows the rank's pid only from its session.
        for rank in self.sessions.ranks().pids() {
            if getpgid(Some(rank)).is_ok_and(|group| !groups.contains(&group.as_raw_pid())) {
                process_group::signal_process(rank, number);
            }
        }
    }

    /// Kills both the process that was started and the rank, which differ if the first is a wrapper.
    fn kill(&self, process: u32) {
        for pid in self.sessions.pid(process).into_iter().chain(self.pids.get(&process).copied()) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    fn finish(&mut self, after: Option<i32>) {
        let (group, output, reports) = (self.group.clone(), self.relays.finish(), self.reports.clone());
        let ranks = self.sessions.ranks();
        self.tasks.spawn_local(async move {
            // A signal may end a wrapper script at once, while the program under it writes a checkpoint.
            while after.is_some_and(|number| group.is_handling(number, &ranks.pids())) {
                tokio::time::sleep(POLL).await;
            }
            group.signal(libc::SIGKILL);
            output.await;
            let _ = reports.send(FromAgent::Finished);
        });
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
    }
}

/// Binds this thread to `share` while it spawns, since a child inherits the affinity of the thread that spawned it.
fn on_cpus<T>(share: Option<&Vec<u32>>, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(share) = share else { return spawn() };
    let own = cpus::allowed();
    cpus::bind(share.iter().copied())?;
    let child = spawn();
    let _ = cpus::bind(own);
    child
}

async fn feed(mut pipe: ChildStdin, mut pieces: UnboundedReceiver<Vec<u8>>, reports: UnboundedSender<FromAgent>) {
    while let Some(piece) = pieces.recv().await
        && !piece.is_empty()
        && pipe.write_all(&piece).await.is_ok()
    {
        let _ = reports.send(FromAgent::InputTaken);
    }
}
