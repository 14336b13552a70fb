//! Opens a shared-memory link over a Unix socket: both sides prove the key, then swap files.
//!
//! The socket stays open to carry wake-ups, and its end is the notice of the peer's death.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use conga_core::NodeId;
use conga_shm::{LinkEnd, PeerArena, PeerHeap};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::{Knocker, Neighbour, ShmReader, ShmWriter};
use crate::Node;
use crate::settings::random;

pub(crate) struct ShmLink {
    pub writer: ShmWriter,
    pub reader: ShmReader,
    pub neighbour: Neighbour,
    pub socket: Arc<UnixStream>,
}

/// In the abstract namespace, which leaves no file behind.
fn address(name: u128) -> String {
    format!("\0conga-{name:032x}")
}

pub(crate) fn listen() -> io::Result<(u128, UnixListener)> {
    let name = random();
    Ok((name, UnixListener::bind(address(name))?))
}

pub(crate) async fn connect(name: u128) -> io::Result<UnixStream> {
    UnixStream::connect(address(name)).await
}

/// Proves the key in both directions, and returns who is at the other end.
pub(crate) async fn authenticate(node: &Node, socket: &mut UnixStream, dialling: bool) -> io::Result<NodeId> {
    let ours = [&node.id().0.to_le_bytes()[..], &random().to_le_bytes()].concat();
    let mut theirs = vec![0; ours.len()];
    socket.write_all(&ours).await?;
    socket.read_exact(&mut theirs).await?;
    let (key, mut given) = (&node.settings.key, [0; 32]);
    socket.write_all(&key.derive("shm", &[&[u8::from(dialling)], &ours, &theirs])).await?;
    socket.read_exact(&mut given).await?;
    if !key.verify("shm", &[&[u8::from(!dialling)], &theirs, &ours], &given) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it does not hold the job's key"));
    }
    Ok(NodeId(u32::from_le_bytes([theirs[0], theirs[1], theirs[2], theirs[3]])))
}

pub(crate) async fn establish(node: &Node, mut socket: UnixStream, dialling: bool) -> io::Result<ShmLink> {
    let end = if dialling {
        LinkEnd::open(receive_file(&socket).await?.as_fd())?
    } else {
        let (end, file) = LinkEnd::create()?;
        send_file(&socket, file.as_fd()).await?;
        end
    };
    send_file(&socket, node.arena().file()).await?;
    socket.write_u64(PeerHeap::beacon()).await?;
    let arena = PeerArena::new(receive_file(&socket).await?);
    let beacon = socket.read_u64().await?;
    let pid = socket.peer_cred()?.pid().filter(|_| node.settings.single_copy);
    let heap = pid.and_then(|pid| PeerHeap::probe(pid, beacon));
    socket.write_u8(heap.is_some().into()).await?;
    let reads_our_heap = socket.read_u8().await? != 0;

    let socket = Arc::new(socket);
    let peer = Knocker { bell: end.peer_bell, socket: socket.clone() };
    Ok(ShmLink {
        writer: ShmWriter { rings: end.producers, arena: node.arena().clone(), peer: peer.clone() },
        reader: ShmReader { rings: end.consumers, arena: arena.clone(), bell: end.own_bell, peer },
        neighbour: Neighbour { arena, heap, reads_our_heap },
        socket,
    })
}

async fn send_file(socket: &UnixStream, file: BorrowedFd<'_>) -> io::Result<()> {
    let send = || {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, net::SendFlags::NOSIGNAL).map(drop)?)
    };
    socket.async_io(Interest::WRITABLE, send).await
}

async fn receive_file(socket: &UnixStream) -> io::Result<OwnedFd> {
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
            _ => io::Error::other("no file descriptor arrived; is `ulimit -n` too low?"),
        })
    };
    socket.async_io(Interest::READABLE, receive).await
}
