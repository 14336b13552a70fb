//! Reads the launcher's standard input for a rank 0 that cannot: one on another host, or one that would read a
//! terminal.

use std::io::{self, ErrorKind, IsTerminal, Read};
use std::time::Duration;

use tokio::sync::mpsc::{Receiver, channel};

const READ_BYTES: usize = 256 << 10;
/// The pause between reads while the launcher is a background job, or while the input is non-blocking.
const RETRY: Duration = Duration::from_millis(100);

/// Gives the input in pieces. The last is empty.
pub(super) fn read() -> io::Result<Receiver<io::Result<Vec<u8>>>> {
    let (sender, pieces) = channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        while !sender.is_closed() {
            match io::stdin().read(&mut buffer) {
                Err(error) if is_transient(&error) => std::thread::sleep(RETRY),
                read => {
                    let is_last = !matches!(read, Ok(1..));
                    if sender.blocking_send(read.map(|count| buffer[..count].to_vec())).is_err() || is_last {
                        return;
                    }
                }
            }
        }
    })?;
    Ok(pieces)
}

fn is_transient(error: &io::Error) -> bool {
    // The launcher ignores SIGTTIN, so reading the terminal from the background fails with EIO.
    let is_refused = error.raw_os_error() == Some(libc::EIO) && io::stdin().is_terminal();
    is_refused || matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
