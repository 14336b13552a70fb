//! The ranks' standard streams.

use std::io::{self, IsTerminal, Write};
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Child;
use tokio::task::JoinHandle;

/// A longer line is cut, so that a rank cannot fill the launcher's memory.
const LONGEST_LINE: u64 = 1 << 20;

/// Rank 0's input. The ranks' process group may not read the terminal, so the launcher does it for them.
pub(super) fn stdin() -> io::Result<Stdio> {
    let stdin = io::stdin();
    if !stdin.is_terminal() {
        return Ok(Stdio::inherit());
    }
    if rustix::termios::tcgetpgrp(&stdin) != Ok(rustix::process::getpgrp()) {
        return Ok(Stdio::null());
    }
    let (reader, mut writer) = io::pipe()?;
    std::thread::Builder::new().spawn(move || io::copy(&mut stdin.lock(), &mut writer))?;
    Ok(reader.into())
}

/// Relays whichever of the child's outputs are piped, with its rank in front of every line.
pub(super) fn tag(rank: usize, child: &mut Child) -> impl Iterator<Item = JoinHandle<io::Result<()>>> + use<> {
    let out = child.stdout.take().map(|from| tokio::spawn(relay(rank, from, io::stdout())));
    out.into_iter().chain(child.stderr.take().map(|from| tokio::spawn(relay(rank, from, io::stderr()))))
}

async fn relay(rank: usize, from: impl AsyncRead + Unpin, mut to: impl Write) -> io::Result<()> {
    let mut from = BufReader::new(from);
    loop {
        let mut line = format!("[{rank}] ").into_bytes();
        if (&mut from).take(LONGEST_LINE).read_until(b'\n', &mut line).await? == 0 {
            return Ok(());
        }
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        to.write_all(&line)?;
    }
}

/// Waits for the rest of the output, but not for a daemon that kept a pipe.
pub(super) async fn finish(relays: Vec<JoinHandle<io::Result<()>>>) {
    for relay in relays {
        let _ = tokio::time::timeout(super::GRACE, relay).await;
    }
}
