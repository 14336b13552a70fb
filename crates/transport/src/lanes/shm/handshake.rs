//! Opens a shared-memory lane over a Unix socket: both sides prove the key, then swap files.
//!
//! The socket stays open. It carries wake-ups, then the end of the lane, then the release of the other's memory.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use conga_core::Departure;
use conga_core::selection::{Capabilities, CostSetting, Lane, Protocol, Route};
use conga_shm::{LinkEnd, PeerArena, PeerHeap};
use conga_sys::net::close_on_fork;
use conga_sys::net::unix::Listener;
use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::{LANE_END, PeerWaker, ReleaseNotice, ShmReader, ShmWriter};
use crate::lane::{LaneEnd, Opened, Report};
use crate::lanes::{Call, Calls, Connecting, Connection, Dial, Endpoint};
use crate::loan::Neighbour;
use crate::net::accept_each;
use crate::net::descriptors::check_room_beside;
use crate::net::handshakes::{HandshakePermit, persist};
use crate::net::proof::authenticate;
use crate::net::unix::{connect, receive_file, send_file};
use crate::{Inlet, Transport};

pub(in crate::lanes) struct ShmEndpoint(Arc<Transport>);

impl ShmEndpoint {
    pub fn listen(transport: &Arc<Transport>, listener: Listener<UnixListener>, calls: Calls) -> Self {
        let rank = transport.clone();
        let greet = async move |mut socket: UnixStream, permit: HandshakePermit| {
            let greeting = async {
                close_on_fork(&socket);
                check_room_beside(&socket)?;
                permit.limit(authenticate(&rank.settings, Lane::Shm, &mut socket, false)).await
            };
            let (from, rank) = (greeting.await, rank.clone());
            let answer = async move |is_taken: bool| {
                socket.write_u8(is_taken.into()).await?;
                if is_taken { establish(&rank, Arc::new(socket), false).await.map(Some) } else { Ok(None) }
            };
            calls.announce(from.map(|from| Call::new(from, Lane::Shm, 0, answer))).await;
        };
        tokio::task::spawn_local(accept_each(transport.id(), async move || Ok(listener.accept().await?.0), greet));
        Self(transport.clone())
    }
}

impl Endpoint for ShmEndpoint {
    fn dial(&self, dial: Dial) -> Connecting {
        let transport = self.0.clone();
        let dialling = async move {
            let name =
                transport.member(dial.to).data.socket.ok_or_else(|| io::Error::other("it has no Unix socket"))?;
            let attempt = || async {
                let mut socket = connect(name).await?;
                check_room_beside(&socket)?;
                Ok(authenticate(&transport.settings, Lane::Shm, &mut socket, true).await.map(|_| socket))
            };
            let mut socket = persist(attempt).await?;
            match socket.read_u8().await? {
                0 => Ok(None),
                _ => establish(&transport, Arc::new(socket), true).await.map(Some),
            }
        };
        dialling.boxed_local()
    }
}

/// Both sides send these few bytes before they read, which the socket has room for.
async fn swap<const N: usize>(socket: &UnixStream, mut bytes: [u8; N]) -> io::Result<[u8; N]> {
    socket.async_io(tokio::io::Interest::WRITABLE, || socket.try_write(&bytes)).await?;
    match socket.async_io(tokio::io::Interest::READABLE, || socket.try_read(&mut bytes)).await? {
        len if len == N => Ok(bytes),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

/// The steps after both sides have proved the key and agreed on this socket.
pub async fn establish(transport: &Transport, socket: Arc<UnixStream>, is_dialling: bool) -> io::Result<Connection> {
    let send_files = async || {
        send_file(&socket, transport.memory.arena.file()).await?;
        send_file(&socket, transport.memory.window_file.file()).await
    };
    let receive_files =
        async || -> io::Result<[OwnedFd; 2]> { Ok([receive_file(&socket).await?, receive_file(&socket).await?]) };
    // They take turns, so that no file is on its way to a rank that is itself waiting to send one.
    let (end, [arena, window_file]) = if is_dialling {
        let end = receive_file(&socket).await.and_then(|file| {
            // SAFETY: the peer has proved the key, and creates this file for this lane alone.
            unsafe { LinkEnd::open(file.as_fd()) }
        })?;
        let files = receive_files().await?;
        send_files().await?;
        (end, files)
    } else {
        let (end, file) = LinkEnd::create()?;
        send_file(&socket, file.as_fd()).await?;
        drop(file);
        send_files().await?;
        (end, receive_files().await?)
    };
    let marker = u64::from_ne_bytes(swap(&socket, PeerHeap::marker().to_ne_bytes()).await?);
    // Some sandboxes kill a process that tries to read another's memory, so it is not tried if single-copy is off.
    let single_copy = Route { protocol: Protocol::SingleCopy, lane: Lane::Shm };
    let rule = transport.settings.costs.iter().rfind(|rule| rule.covers(single_copy));
    let pid = socket.peer_cred()?.pid().filter(|_| rule.is_none_or(|rule| rule.setting != CostSetting::Off));
    let heap = pid.and_then(|pid| PeerHeap::probe(pid, marker));
    let reads_heap = swap(&socket, [heap.is_some().into()]).await? != [0];

    let (me, worker) = (transport.id(), transport.worker.clone());
    Ok(Box::new(move |inlet: Inlet, report: Report| {
        let arena = PeerArena::new(arena, ReleaseNotice(socket.clone()));
        let peer = PeerWaker { bell: end.peer_bell, socket: socket.clone() };
        let writer = ShmWriter::new(end.producers, &inlet.link, peer.clone());
        let reader = ShmReader { rings: end.consumers, arena: arena.clone(), me, bell: end.own_bell, peer, inlet };
        tokio::task::spawn_local(async move { follow(&socket, || worker.signal.post(), &report).await });
        Ok(Opened {
            capabilities: Capabilities { reads_heap, ..Lane::Shm.capabilities() },
            writer: Box::new(writer),
            reader: Some(Box::new(reader)),
            neighbour: Some(Neighbour { arena, heap, window_file: window_file.into() }),
        })
    }))
}

/// Reads the socket to its end, which may come long after that of the lane.
async fn follow(socket: &UnixStream, wake: impl Fn(), report: &Report) {
    let (mut bytes, hung_up) = ([0; 64], || report(LaneEnd::Goodbye(Departure::hung_up())));
    while socket.readable().await.is_ok() {
        match socket.try_read(&mut bytes) {
            Ok(len @ 1..) if bytes[..len].contains(&LANE_END) => hung_up(),
            Ok(1..) => wake(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => break,
        }
    }
    hung_up();
    report(LaneEnd::Released);
}
