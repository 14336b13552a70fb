//! Opens a shared-memory link over a Unix socket: both sides prove the key, then swap files.
//!
//! The socket stays open. It carries wake-ups, then the end of the link, then the release of the other's memory.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use conga_core::NodeId;
use conga_core::selection::{Abilities, Lane, Protocol, Route, Verdict};
use conga_core::timers::LONG_WAIT;
use conga_shm::{LinkEnd, PeerArena, PeerHeap, close_on_fork};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::{Knocker, Release, ShmReader, ShmWriter};
use crate::Node;
use crate::loan::Neighbour;
use crate::settings::random;

pub(crate) struct ShmLink {
    pub writer: ShmWriter,
    pub reader: ShmReader,
    pub neighbour: Neighbour,
    pub abilities: Abilities,
    pub socket: Arc<UnixStream>,
}

/// In the abstract namespace, which leaves no file behind.
fn address(name: u128) -> String {
    format!("\0conga-{name:032x}")
}

pub(crate) fn listen() -> io::Result<(u128, UnixListener)> {
    let name = random();
    let listener = UnixListener::bind(address(name))?;
    close_on_fork(&listener);
    Ok((name, listener))
}

/// Waits while the backlog is full.
pub(crate) async fn connect(name: u128) -> io::Result<UnixStream> {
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

pub(crate) async fn establish(
    node: &Node,
    with: NodeId,
    mut socket: UnixStream,
    dialling: bool,
) -> io::Result<ShmLink> {
    // They take turns, so that no file is on its way to a rank that is itself waiting to send one.
    let (end, file) = if dialling {
        let end = LinkEnd::open(receive_file(&socket).await?.as_fd())?;
        let file = receive_file(&socket).await?;
        send_file(&socket, node.memory.arena.file()).await?;
        (end, file)
    } else {
        let (end, file) = LinkEnd::create()?;
        send_file(&socket, file.as_fd()).await?;
        drop(file);
        send_file(&socket, node.memory.arena.file()).await?;
        (end, receive_file(&socket).await?)
    };
    socket.write_u64(PeerHeap::beacon()).await?;
    let beacon = socket.read_u64().await?;
    // Some sandboxes kill a process for trying.
    let single_copy = Route { protocol: Protocol::SingleCopy, lane: Lane::Shm };
    let rule = node.settings.costs.iter().rfind(|rule| rule.covers(single_copy));
    let pid = socket.peer_cred()?.pid().filter(|_| rule.is_none_or(|rule| rule.verdict != Verdict::Off));
    let heap = pid.and_then(|pid| PeerHeap::probe(pid, beacon));
    socket.write_u8(heap.is_some().into()).await?;
    let reads_heap = socket.read_u8().await? != 0;

    let socket = Arc::new(socket);
    let arena = PeerArena::new(file, Release(socket.clone()));
    let peer = Knocker { bell: end.peer_bell, socket: socket.clone() };
    Ok(ShmLink {
        writer: ShmWriter::new(end.producers, node.memory.clone(), with, peer.clone()),
        reader: ShmReader { rings: end.consumers, arena: arena.clone(), me: node.id(), bell: end.own_bell, peer },
        neighbour: Neighbour { arena, heap },
        abilities: Abilities { reads_heap, ..Lane::Shm.abilities() },
        socket,
    })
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
