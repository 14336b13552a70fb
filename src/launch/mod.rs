//! Starts the ranks of a job as processes, on this host or on several, and sees them all end.
//!
//! The launcher's [`supervisor`] decides, its [`driver`] does the I/O, and an [`agent`] on each host runs the ranks
//! there. Each rank has a [`session`] with its agent.

mod agent;
mod binding;
mod driver;
mod hosts;
mod input;
mod output;
mod paths;
mod process_group;
mod protocol;
mod relay;
mod remote;
mod session;
mod sessions;
mod supervisor;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use conga_core::limits::RANKS;
use conga_transport::Settings;
use hosts::Host;
use protocol::Setup;
pub(crate) use session::Session;

use crate::config::variables::{Variables, duration, number, switch};
use crate::{Config, Error, Result, signals};

/// The default grace period, which Slurm, Kubernetes and torchrun have too.
const GRACE: Duration = Duration::from_secs(30);
/// The connection to an agent may be silent for this many times `CONGA_TIMEOUT`. It gets longer than a rank does, since
/// the ranks can go on working without it.
const SILENCE_FACTOR: u32 = 12;
/// Other hosts get these variables, and all of Conga's own, without `-x`.
const FORWARDED: [&str; 2] = ["RUST_BACKTRACE", "RUST_LOG"];

/// With `CONGA_LAUNCH` set, runs this program as a job and exits with it.
pub(crate) fn if_asked() -> Result<()> {
    let variables = Variables::of_process();
    let Some(ranks) = variables.parse("CONGA_LAUNCH", number)? else { return Ok(()) };
    if variables.get("CONGA_RANK")?.is_some() && crate::config::has_own_rank() {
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
    /// If it is empty, all ranks run on this host.
    pub hosts: Vec<Host>,
    /// The command that comes before a host's name. It has at least one word.
    pub remote_shell: Vec<String>,
    pub directory: Option<PathBuf>,
    pub tag_output: bool,
    /// A rank that fails does not end the others.
    pub keep_going: bool,
    /// How many newcomers may be started in place of ranks that fail.
    pub restarts: usize,
    /// The time from SIGTERM to SIGKILL.
    pub grace: Duration,
    /// Pins each rank to a share of the CPUs.
    pub bind: bool,
    /// A rank whose death is no failure, because a benchmark kills it on purpose.
    pub expected_to_die: Option<usize>,
    /// Variables that Conga's own commands give the ranks.
    pub variables: Vec<(&'static str, String)>,
    /// Variables that the user gives the ranks, which override those above.
    pub exported: Vec<(OsString, OsString)>,
}

impl Launch {
    pub fn new(program: OsString, arguments: Vec<OsString>, ranks: usize) -> Result<Self> {
        let variables = Variables::of_process();
        let ssh = || remote::SSH.map(Into::into).into();
        Ok(Self {
            program,
            arguments,
            ranks,
            hosts: Vec::new(),
            remote_shell: Self::remote_shell_variable()?.unwrap_or_else(ssh),
            directory: None,
            tag_output: variables.parse("CONGA_TAG_OUTPUT", switch)?.unwrap_or(false),
            keep_going: variables.parse("CONGA_KEEP_GOING", switch)?.unwrap_or(false),
            restarts: variables.parse("CONGA_RESTART", number)?.unwrap_or(0),
            grace: variables.parse("CONGA_GRACE", duration)?.unwrap_or(GRACE),
            bind: variables.parse("CONGA_BIND", switch)?.unwrap_or(false),
            expected_to_die: None,
            variables: Vec::new(),
            exported: Vec::new(),
        })
    }

    /// Other settings have their outer quotes stripped. This one is a command line, so it needs them.
    fn remote_shell_variable() -> Result<Option<Vec<String>>> {
        const NAME: &str = "CONGA_REMOTE_SHELL";
        if Variables::of_process().get(NAME)?.is_none() {
            return Ok(None);
        }
        let command = std::env::var(NAME).unwrap_or_default();
        Self::parse_command(command.trim()).map(Some).map_err(|problem| Error::setting(NAME, problem))
    }

    pub fn this_program(ranks: usize) -> Result<Self> {
        let program = std::env::current_exe().map_err(|error| Error::system("find this program", error))?;
        Self::new(program.into(), std::env::args_os().skip(1).collect(), ranks)
    }

    pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
        duration(text)
    }

    pub fn parse_command(text: &str) -> Result<Vec<String>, &'static str> {
        shlex::split(text).filter(|words| !words.is_empty()).ok_or("expected a command such as `ssh -p 2222`")
    }

    /// Takes the hosts from a list or a file. Without `ranks`, each slot gets one.
    pub fn on_hosts(self, list: &[String], file: Option<&Path>, ranks: Option<usize>) -> Result<Self> {
        let hosts = match file {
            Some(file) => hosts::from_file(file)?,
            None if list.is_empty() => return Ok(self),
            None => hosts::from_list(&list.join(","))?,
        };
        let ranks = ranks.unwrap_or(hosts::slots(&hosts));
        conga_core::limits::check("ranks in a job", RANKS, ranks)?;
        Ok(Self { hosts, ranks, ..self })
    }

    /// Returns the exit code of the first rank that failed, or 0.
    pub fn run(&self) -> Result<u8> {
        // A bad setting is reported once, and not by every rank.
        self.settings()?;
        conga_transport::net::descriptors::raise_limit(self.ranks);
        let placement = match self.hosts.is_empty() {
            true => vec![(Host::local(), self.ranks)],
            false => hosts::place(&self.hosts, self.ranks)?,
        };
        // The caller may be inside a runtime already.
        let drive = || block_on(driver::run(self, &placement));
        let outcome = std::thread::scope(|scope| scope.spawn(drive).join().expect("the launcher does not panic"))?;
        if outcome.is_interrupted {
            // A shell leaves its loop or script only if the program died of the signal.
            signals::raise_unhandled(libc::SIGINT);
        }
        Ok(outcome.code)
    }

    /// Runs a host's ranks for a launcher that is at the other end of the standard input and output.
    pub fn serve() -> Result<()> {
        block_on(async { remote::serve().await.map_err(|error| Error::system("reach the launcher", error)) })
    }

    fn chosen_variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        let own = self.variables.iter().map(|(name, value)| (name.into(), value.into()));
        own.chain(self.exported.iter().cloned())
    }

    fn settings(&self) -> Result<Settings> {
        let variables = Variables(std::env::vars_os().chain(self.chosen_variables()).collect());
        Config::from_variables(&variables)?.job_settings()
    }

    fn setup(&self, host: &Host, ranks: usize) -> Result<Setup> {
        let is_local = host.is_local();
        let is_forwarded =
            |name: &OsStr| name.as_bytes().starts_with(b"CONGA_") || FORWARDED.iter().any(|one| name == *one);
        let forwarded = std::env::vars_os().filter(|(name, _)| !is_local && is_forwarded(name));
        let directory = match &self.directory {
            None if is_local => Ok(None),
            None => paths::working_directory().map(Some),
            Some(directory) if directory.is_absolute() => Ok(Some(directory.clone())),
            Some(directory) => paths::working_directory().map(|here| Some(here.join(directory))),
        };
        let directory = directory.map_err(|error| Error::system("find the working directory", error))?;
        let has_chosen_path = self.exported.iter().any(|(name, _)| name == "PATH");
        let found_at = if is_local || has_chosen_path { None } else { paths::search(&self.program) };
        let silence_limit =
            self.settings()?.silence.map(|time| time.saturating_mul(SILENCE_FACTOR).max(remote::HEARTBEAT * 6));
        Ok(Setup {
            program: self.program.as_bytes().into(),
            found_at: found_at.map(|path| path.into_os_string().into_vec()),
            arguments: self.arguments.iter().map(|argument| argument.as_bytes().into()).collect(),
            directory: directory.map(|directory| directory.into_os_string().into_vec()),
            variables: forwarded
                .chain(self.chosen_variables())
                .map(|(name, value)| (name.into_vec(), value.into_vec()))
                .collect(),
            ranks: ranks as u32,
            bind: self.bind,
            is_witness: ranks < self.ranks,
            relays_input: !is_local,
            relays_output: self.tag_output || !is_local,
            silence_limit: silence_limit.map(|time| time.as_millis() as u64),
        })
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::system("start the launcher", error))?;
    tokio::task::LocalSet::new().block_on(&runtime, work)
}
