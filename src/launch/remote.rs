//! Carries orders and reports between the launcher and an agent on another host, through a remote shell.
//!
//! The remote command is the one word `sh`, so it makes no difference whether or how a login shell reads it. Its input
//! is a line that starts the agent. Once the agent has greeted, the two streams carry frames. So the program, its
//! arguments, the variables and the key never meet a shell or a command line.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use futures::StreamExt;
use rustix::process::setsid;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout;

use super::agent;
use super::protocol::{Framed, FromAgent, ToAgent, VERSION, receive};
use crate::signals;

/// With no terminal, ssh could not ask for a password anyway. `-T` overrules a configuration that would mangle frames.
pub(super) const SSH: [&str; 4] = ["ssh", "-T", "-o", "BatchMode=yes"];
const GREETING: &str = "conga agent ";
/// Each side sends something this often. It counts the other's silence in steps of this length, and not by the clock,
/// so that a long pause of its own counts as only one step.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(500);
/// How long a remote shell whose connection has ended gets to say why.
const EXIT_TIME: Duration = Duration::from_secs(5);
const LONGEST_LINE: u64 = 4096;

/// The launcher's end. `deliver` gets the agent's reports, and `say` the remote shell's standard error. It returns when
/// the connection has ended, with the reason.
pub(super) async fn connect(
    shell: &[String],
    host: &str,
    silence_limit: Option<Duration>,
    mut orders: UnboundedReceiver<ToAgent>,
    deliver: impl Fn(FromAgent),
    say: impl Fn(String),
) -> String {
    let mut child = match spawn(shell, host) {
        Ok(child) => child,
        Err(error) => return format!("cannot run {:?}: {error}; see --remote-shell", shell[0]),
    };
    let (mut to, from, errors) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (mut from, mut errors) =
        (BufReader::new(from.expect("it is piped")), BufReader::new(errors.expect("it is piped")));
    let mut has_greeted = false;
    let talk = async {
        let mut to = to.take().expect("it is piped");
        // If this fails, the remote shell has ended, and will say why.
        let _ = to.write_all(&start_command()?).await;
        greeting(&mut from).await?;
        has_greeted = true;
        let silence_limit = Cell::new(silence_limit);
        tokio::select! {
            error = receive_all(&mut from, &silence_limit, deliver) => Err(error),
            never = send_all(&mut to, async || orders.recv().await.map(with_linux_signal)) => never,
        }
    };
    let error_lines = async {
        while let Ok(line) = line(&mut errors).await {
            say(line.trim_end().into());
        }
    };
    let mut error_lines = pin!(futures::future::maybe_done(error_lines));
    let beside = async {
        error_lines.as_mut().await;
        std::future::pending().await
    };
    let ended: io::Result<()> = tokio::select! { ended = talk => ended, never = beside => never };
    match ended {
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => error.to_string(),
        _ => {
            let _ = timeout(EXIT_TIME, futures::future::join(error_lines, child.wait())).await;
            let Ok(Some(status)) = child.try_wait() else { return "the connection ended".into() };
            let advice = match status.code() {
                _ if has_greeted => String::new(),
                Some(0) => "; it must pass on its input, so ssh must have no -n, and `docker exec` needs -i".into(),
                Some(2 | 126 | 127) => {
                    format!("; conga {} must be there, at its path here or on PATH", release(VERSION))
                }
                _ => format!("; `{} {host} true` must work with no question asked", shell.join(" ")),
            };
            format!("{} ended with {status}{advice}", shell[0])
        }
    }
}

fn release(version: &str) -> &str {
    version.split('/').next().unwrap_or(version)
}

fn spawn(shell: &[String], host: &str) -> io::Result<Child> {
    let mut command = Command::new(&shell[0]);
    command.args(&shell[1..]).args([host, "sh"]).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // A signal that is meant for the ranks must not end ssh. It installs no handler for a signal that is ignored.
    let detach = || {
        signals::ignore_relayed();
        setsid()?;
        conga_sys::process::die_with_parent()
    };
    // SAFETY: it only makes system calls, which a forked child may.
    unsafe { command.pre_exec(detach) };
    command.spawn()
}

fn with_linux_signal(order: ToAgent) -> ToAgent {
    if let ToAgent::Signal(number) = order { ToAgent::Signal(signals::to_linux(number)) } else { order }
}

/// `None` for a signal that this system lacks.
fn with_local_signal(order: ToAgent) -> Option<ToAgent> {
    if let ToAgent::Signal(number) = order { signals::from_linux(number).map(ToAgent::Signal) } else { Some(order) }
}

/// The line that turns the remote `sh` into an agent.
fn start_command() -> io::Result<Vec<u8>> {
    let program = std::env::current_exe()?;
    let path = shlex::bytes::try_quote(program.as_os_str().as_bytes()).map_err(io::Error::other)?;
    Ok([b"set -- ", &*path, b"; [ -x \"$1\" ] || set -- conga; exec \"$1\" agent\n"].concat())
}

async fn line(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<String> {
    let mut line = Vec::new();
    match from.take(LONGEST_LINE).read_until(b'\n', &mut line).await? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(String::from_utf8_lossy(&line).into()),
    }
}

/// Skips what the user's login scripts print.
async fn greeting(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<()> {
    loop {
        match line(from).await?.strip_prefix(GREETING).and_then(|rest| rest.strip_suffix('\n')) {
            Some(VERSION) => return Ok(()),
            Some(other) if other.ends_with('\r') => {
                return Err(io::Error::other("the remote shell uses a terminal, and must not: leave out its -t"));
            }
            Some(other) => return Err(io::Error::other(format!("conga is {other} there but {VERSION} here"))),
            None => {}
        }
    }
}

/// Sends `None` as a heartbeat whenever `next` gives nothing for a while, so `next` must be safe to cancel. This never
/// returns: the reading side finds out that the connection has ended.
async fn send_all<T, R>(to: &mut (impl AsyncWrite + Unpin), mut next: impl AsyncFnMut() -> Option<T>) -> R
where
    Option<T>: Framed,
{
    loop {
        let message = match timeout(HEARTBEAT, next()).await {
            Ok(None) => break,
            Ok(message) => message,
            Err(_) => None,
        };
        if to.write_all(&message.frame()).await.is_err() {
            break;
        }
    }
    std::future::pending().await
}

async fn receive_all<T>(
    from: &mut (impl AsyncRead + Unpin),
    silence_limit: &Cell<Option<Duration>>,
    mut deliver: impl FnMut(T),
) -> io::Error
where
    Option<T>: Framed,
{
    loop {
        let (mut next, mut silence) = (pin!(receive::<Option<T>>(from)), Duration::ZERO);
        loop {
            match timeout(HEARTBEAT, &mut next).await {
                Ok(Ok(Some(message))) => break deliver(message),
                Ok(Ok(None)) => break,
                Ok(Err(error)) => return error,
                Err(_) => silence += HEARTBEAT,
            }
            if silence_limit.get().is_some_and(|silence_limit| silence >= silence_limit) {
                return io::Error::other(format!("the connection was silent for {silence:?}"));
            }
        }
    }
}

/// The agent's end, on this process's standard input and output. Its ranks are gone when it returns.
pub(super) async fn serve() -> io::Result<()> {
    // The remote shell gives pipes or sockets, which can be polled alike.
    let (input, output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    rustix::io::ioctl_fionbio(&input, true)?;
    rustix::io::ioctl_fionbio(&output, true)?;
    let mut from = BufReader::new(pipe::Receiver::from_owned_fd_unchecked(input)?);
    let mut to = pipe::Sender::from_owned_fd_unchecked(output)?;
    // A scheduler may signal every process of a job, and the agent must survive that. It passes no signal on, since the
    // ranks get it from the launcher or from the scheduler.
    let mut caught = signals::catch(signals::relayed())?;
    to.write_all(format!("\n{GREETING}{VERSION}\n").as_bytes()).await?;

    let ((order_sender, orders), (report_sender, mut reports)) = (unbounded_channel(), unbounded_channel());
    let (mut usual, silence_limit) = (None, Cell::new(None));
    let deliver = |order| {
        let Some(order) = with_local_signal(order) else { return };
        match &order {
            ToAgent::Prepare(setup) => {
                usual = setup.silence_limit.map(Duration::from_millis);
                silence_limit.set(usual);
            }
            // The launcher is suspended along with its ranks, for as long as the user likes.
            ToAgent::Signal(libc::SIGTSTP) => silence_limit.set(None),
            ToAgent::Signal(libc::SIGCONT) => silence_limit.set(usual),
            _ => {}
        }
        let _ = order_sender.send(order);
    };
    let work = async {
        let watch = async {
            while let Some(number) = caught.next().await {
                if number == libc::SIGTERM {
                    let _ = report_sender.send(FromAgent::Terminated);
                }
            }
        };
        futures::future::join(agent::run(orders, report_sender.clone()), watch).await;
        Ok(())
    };
    tokio::select! {
        error = receive_all(&mut from, &silence_limit, deliver) => match error.kind() {
            ErrorKind::UnexpectedEof => Ok(()),
            _ => Err(io::Error::other(format!("{error}, so the ranks on this host were killed"))),
        },
        never = send_all(&mut to, async || reports.recv().await) => never,
        never = work => never,
    }
}
