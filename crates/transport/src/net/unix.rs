//! Unix sockets between the ranks of one host, and passing files over them.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use conga_core::timers::LONG_WAIT;
use conga_sys::net::unix::{self, Listener};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::random;

fn address(name: u128) -> String {
    format!("conga-{name:032x}")
}

pub fn listen() -> io::Result<(u128, Listener)> {
    let name = random();
    Ok((name, Listener::bind(&address(name))?))
}

/// Whether anybody listens under this name, even with a full backlog.
pub fn is_listening(name: u128) -> bool {
    !unix::connect(&address(name)).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Waits while the backlog is full.
pub async fn connect(name: u128) -> io::Result<UnixStream> {
    let attempt = async || UnixStream::from_std(unix::connect(&address(name))?);
    retry_while(Errno::AGAIN, "the backlog of a neighbour's Unix socket is full", attempt).await
}

/// Repeats `attempt` while it fails with `code`. It has to poll, since the kernel gives no notice when these conditions
/// end.
async fn retry_while<T, F>(code: Errno, condition: &str, attempt: impl Fn() -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    const PAUSE: Duration = Duration::from_millis(10);
    let mut waited = Duration::ZERO;
    loop {
        match attempt().await {
            Err(error) if Errno::from_io_error(&error) == Some(code) => tokio::time::sleep(PAUSE).await,
            result => return result,
        }
        waited += PAUSE;
        if waited == LONG_WAIT {
            alert!("a link has waited for {waited:?} because {condition}");
        }
    }
}

/// Retries while too many descriptors are in flight. Linux limits those of all of a user's processes together to the
/// sender's `ulimit -n`.
pub(crate) async fn send_file(socket: &UnixStream, file: BorrowedFd<'_>) -> io::Result<()> {
    let send = || unix::send_file(socket, file);
    let condition = "this user's processes are passing more files than `ulimit -n` allows";
    retry_while(Errno::TOOMANYREFS, condition, || socket.async_io(Interest::WRITABLE, send)).await
}

pub(crate) async fn receive_file(socket: &UnixStream) -> io::Result<OwnedFd> {
    socket.async_io(Interest::READABLE, || unix::receive_file(socket)).await
}

#[cfg(test)]
#[tokio::test]
async fn a_full_backlog_is_waited_out() {
    let (name, listener) = listen().unwrap();
    rustix::net::listen(&*listener, 1).unwrap();
    let _earlier: Vec<_> = std::iter::from_fn(|| unix::connect(&address(name)).ok()).collect();
    assert!(is_listening(name) && !is_listening(name ^ 1));
    let mut second = std::pin::pin!(connect(name));
    assert!(futures::poll!(&mut second).is_pending());
    listener.accept().unwrap();
    second.await.unwrap();
}
