//! Unix sockets between the ranks of one host, and passing files over them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use conga_core::timers::LONG_WAIT;
use conga_shm::close_on_fork;
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use crate::random;

/// In the abstract namespace, which leaves no file behind.
fn address(name: u128) -> String {
    format!("\0conga-{name:032x}")
}

pub fn listen() -> io::Result<(u128, UnixListener)> {
    let name = random();
    let listener = UnixListener::bind(address(name))?;
    close_on_fork(&listener);
    Ok((name, listener))
}

/// Waits while the backlog is full.
pub async fn connect(name: u128) -> io::Result<UnixStream> {
    let attempt = async || UnixStream::connect(address(name)).await;
    retry_while(Errno::AGAIN, "the backlog of a neighbour's Unix socket is full", attempt)
        .await
        .inspect(|socket| close_on_fork(socket))
}

/// The kernel gives no notice when these conditions end.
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

/// All of a user's processes together may have only as many files on their way as the sender may have open.
pub(crate) async fn send_file(socket: &UnixStream, file: BorrowedFd<'_>) -> io::Result<()> {
    let send = || {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, net::SendFlags::NOSIGNAL).map(drop)?)
    };
    let condition = "this user's processes are passing more files than `ulimit -n` allows";
    retry_while(Errno::TOOMANYREFS, condition, || socket.async_io(Interest::WRITABLE, send)).await
}

pub(crate) async fn receive_file(socket: &UnixStream) -> io::Result<OwnedFd> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, net::RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.ok_or_else(|| match received.bytes {
            0 => io::ErrorKind::UnexpectedEof.into(),
            // The kernel drops a file that it has no number for.
            _ => Errno::MFILE.into(),
        })
    };
    socket.async_io(Interest::READABLE, receive).await
}

#[cfg(test)]
#[tokio::test]
async fn a_full_backlog_is_waited_out() {
    let (name, listener) = listen().unwrap();
    net::listen(&listener, 0).unwrap();
    let _first = connect(name).await.unwrap();
    let mut second = std::pin::pin!(connect(name));
    assert!(futures::poll!(&mut second).is_pending());
    listener.accept().await.unwrap();
    second.await.unwrap();
}
