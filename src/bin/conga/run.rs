//! `conga run`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use conga::__private::Launch;

use crate::job;

/// An alias, since clap would take a plain `Vec` for a flag that may be repeated.
type ShellCommand = Vec<String>;

#[derive(Args)]
pub struct Options {
    /// How many ranks. With hosts, the default is one for each slot.
    #[arg(short = 'n', long, value_parser = job::ranks(1), required_unless_present_any = ["hosts", "hostfile"])]
    ranks: Option<usize>,
    /// The hosts, such as `a,b` or `a:4,me@b:2`.
    #[arg(short = 'H', long, alias = "host", value_name = "LIST")]
    hosts: Vec<String>,
    /// A file with a host on each line, such as `a`, `a:4` or `a slots=4`.
    #[arg(short = 'f', long, alias = "machinefile", value_name = "FILE", conflicts_with = "hosts")]
    hostfile: Option<PathBuf>,
    /// What to run in place of ssh, such as `ssh -p 2222`. It gets a host and `sh` as its last arguments.
    #[arg(long, value_name = "COMMAND", value_parser = Launch::parse_command)]
    remote_shell: Option<ShellCommand>,
    /// Gives the ranks a variable, with its value here or with this one.
    #[arg(short = 'x', long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(OsString, OsString)>,
    /// The ranks' working directory, in place of this one.
    #[arg(long, value_name = "DIRECTORY")]
    wdir: Option<PathBuf>,
    /// Puts the rank in front of every line of output.
    #[arg(long)]
    tag_output: bool,
    /// Leaves the other ranks running when one fails. The exit code still tells of it.
    #[arg(long)]
    keep_going: bool,
    /// Starts a newcomer when a rank dies, up to this many times. The program takes it in with `Group::grow`.
    #[arg(long, value_name = "N")]
    restart: Option<usize>,
    /// How long ranks get after SIGTERM or Ctrl-C before they are killed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = Launch::parse_time)]
    grace: Option<Duration>,
    /// Pins each rank to its own share of its host's CPUs.
    #[arg(long)]
    bind: bool,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Turns the flags of `mpirun` into ours. As they are, clap would read `-hostfile` as `-h`, print help and exit with 0.
pub fn translate_mpirun_flags(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_none_or(|command| command != "run") {
        return arguments;
    }
    let known = Options::augment_args(clap::Command::new("run"));
    let mut words = arguments.iter_mut().skip(2);
    // The program's own arguments stay as they are.
    while let Some(word) = words.next().filter(|word| word.as_bytes().starts_with(b"-") && *word != "--") {
        match word.as_bytes() {
            b"-np" | b"--np" => *word = "--ranks".into(),
            b"-host" | b"-hosts" | b"--host" => *word = "--hosts".into(),
            b"-hostfile" | b"-machinefile" | b"--machinefile" => *word = "--hostfile".into(),
            b"-wdir" => *word = "--wdir".into(),
            _ => {}
        }
        let is_named = |flag: &clap::Arg| {
            flag.get_long().is_some_and(|long| *word == *format!("--{long}"))
                || flag.get_short().is_some_and(|short| *word == *format!("-{short}"))
        };
        if known.get_arguments().any(|flag| is_named(flag) && flag.get_action().takes_values()) {
            words.next();
        }
    }
    arguments
}

fn variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=').map(|part| OsStr::from_bytes(part).to_owned());
    let name = parts.next().filter(|name| !name.is_empty()).ok_or("expected NAME or NAME=VALUE")?;
    let value = parts.next().or_else(|| std::env::var_os(&name)).ok_or("no such variable is set")?;
    Ok((name, value))
}

impl Options {
    pub fn run(mut self) -> conga::Result<ExitCode> {
        let launch = Launch::new(self.command.remove(0), self.command, self.ranks.unwrap_or(1))?;
        let launch = launch.on_hosts(&self.hosts, self.hostfile.as_deref(), self.ranks)?;
        let launch = Launch {
            remote_shell: self.remote_shell.unwrap_or(launch.remote_shell),
            exported: self.env,
            directory: self.wdir,
            tag_output: self.tag_output || launch.tag_output,
            keep_going: self.keep_going || launch.keep_going,
            restarts: self.restart.unwrap_or(launch.restarts),
            grace: self.grace.unwrap_or(launch.grace),
            bind: self.bind || launch.bind,
            ..launch
        };
        launch.run().map(ExitCode::from)
    }
}
