use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Output, Stdio};
use std::time::{Duration, Instant};

use conga::Rank;

pub const LANES: [&str; 4] = ["shm", "quic", "quic,tls", "tcp"];

/// A command that sees none of the caller's settings.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CONGA_")) {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn conga(arguments: &[&str]) -> Command {
    let mut command = command(env!("CARGO_BIN_EXE_conga"));
    command.args(arguments);
    command
}

pub fn example(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_conga")).with_file_name("examples").join(name);
    assert!(path.exists(), "build the examples first, as a plain `cargo test` does");
    path
}

pub fn tool(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/processes/tools").join(name)
}

/// Lets a test be its own job: in a rank's process this runs `body` and exits, and otherwise it gives
/// the command that starts such a process.
pub fn as_rank<F>(body: impl FnOnce(Rank) -> F) -> impl Fn() -> Command
where
    F: Future<Output = conga::Result<()>> + 'static,
{
    if std::env::var_os("CONGA_RANK").is_some() {
        std::process::exit((conga::__private::main(body) != ExitCode::SUCCESS).into());
    }
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    move || {
        let mut rank = command(std::env::current_exe().unwrap());
        rank.args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        rank
    }
}

/// `rank` under `conga run`.
pub fn launched(ranks: usize, lane: &str, rank: Command) -> Command {
    let mut job = conga(&["run", "-n", &ranks.to_string(), "--"]);
    job.arg(rank.get_program()).args(rank.get_args()).env("CONGA_LANES", lane);
    job
}

/// The settings of a job that is started by hand. The socket keeps the root's port for it.
pub struct ByHand {
    pub root: String,
    _port: std::net::UdpSocket,
}

impl ByHand {
    pub fn new() -> Self {
        let port = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        Self { root: format!("127.0.0.2:{}", port.local_addr().unwrap().port()), _port: port }
    }

    pub fn rank(&self, mut command: Command, rank: usize, size: usize) -> Command {
        command.env("CONGA_RANK", rank.to_string()).env("CONGA_WORLD_SIZE", size.to_string());
        command.env("CONGA_ROOT", &self.root).env("CONGA_KEY", "a key of sixteen or more");
        command
    }
}

/// A process that does not outlive its test.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap()))
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(self.0.as_ref().unwrap()), signal).unwrap();
    }

    /// The rest of the next line of output that starts with `prefix`.
    pub fn line(&mut self, prefix: &str) -> String {
        self.try_line(prefix).expect("the output ended")
    }

    pub fn try_line(&mut self, prefix: &str) -> Option<String> {
        let output = BufReader::with_capacity(1, self.0.as_mut().unwrap().stdout.as_mut().unwrap());
        output.lines().find_map(|line| line.unwrap().strip_prefix(prefix).map(Into::into))
    }

    pub fn finish(mut self) -> Ended {
        Ended::from(self.0.take().unwrap().wait_with_output().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.as_mut().map(|child| (child.kill(), child.wait()));
    }
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ended {
    fn from(output: Output) -> Self {
        // Latin-1 keeps arbitrary bytes apart.
        let out = output.stdout.into_iter().map(char::from).collect();
        Self { code: output.status.code(), out, err: String::from_utf8_lossy(&output.stderr).into() }
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.out
    }

    #[track_caller]
    pub fn failed_with(&self, parts: &[&str]) {
        assert!(self.code != Some(0) && parts.iter().all(|part| self.err.contains(part)), "{parts:?} in {self:#?}");
    }
}

pub fn run(command: &mut Command) -> Ended {
    Running::start(command).finish()
}

#[track_caller]
pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn stop_this_process() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP).unwrap();
    // Another thread may take the signal, and this one run on until it has.
    std::thread::sleep(Duration::from_secs(1));
}
