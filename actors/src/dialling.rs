//! The first steps of a link on each lane, which the connection and window actors take alike.

use std::io;
use std::net::SocketAddr;

use conga_core::NodeId;
use conga_core::wire::{Doors, Member};
use quinn::{Connection, Endpoint, Incoming, RecvStream, SendStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::lanes::proof::authenticate;
use crate::lanes::quic::endpoint;
use crate::lanes::strangers::{Stranger, persist};
use crate::lanes::tcp::handshake::{Proven, Role};
use crate::lanes::{descriptors, shm, tcp};
use crate::{Lane, Node};

/// A connection, and its first stream.
pub(crate) struct QuicCall {
    pub connection: Connection,
    pub send: SendStream,
    pub receive: RecvStream,
}

impl QuicCall {
    /// Also gives who is calling.
    pub async fn greet(incoming: Incoming, stranger: Stranger) -> io::Result<(NodeId, Self)> {
        let greeting = async {
            let connection = incoming.await?;
            let (send, mut receive) = connection.accept_bi().await?;
            Ok((NodeId(receive.read_u32().await?), Self { connection, send, receive }))
        };
        let (caller, mut call) = stranger.limit(greeting).await?;
        // By this the caller knows that it was not dropped for being slow.
        call.send.write_u8(0).await.map(|()| (caller, call))
    }
}

/// The way to one of another rank's threads.
pub(crate) struct Callee<'a> {
    node: &'a Node,
    id: NodeId,
    ours: &'a Doors,
    theirs: &'a Doors,
}

impl<'a> Callee<'a> {
    pub fn new(node: &'a Node, id: NodeId, doors: fn(&Member) -> &Doors) -> Self {
        Self { node, id, ours: doors(node.member(node.id())), theirs: doors(node.member(id)) }
    }

    /// A socket on which both have proved the key, or `None` if the network is to be tried.
    pub async fn shm(&self, may_fall_back: impl FnOnce() -> bool) -> io::Result<Option<UnixStream>> {
        let Some(name) = self.ours.socket.and(self.theirs.socket) else { return Ok(None) };
        let attempt = || async {
            let mut socket = shm::handshake::connect(name).await?;
            descriptors::check_room_beside(&socket)?;
            Ok(authenticate(&self.node.settings, Lane::Shm, &mut socket, true).await.map(|_| socket))
        };
        match persist(None, attempt).await {
            Ok(socket) => Ok(Some(socket)),
            Err(error) if may_fall_back() => {
                tracing::debug!(peer = self.id.0, %error, "no shared memory with this peer");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The first network lane that both allow.
    pub fn lane(&self) -> io::Result<Lane> {
        let first = self.node.member(self.node.id()).network_to(self.node.member(self.id)).next();
        first.ok_or_else(|| io::Error::other("CONGA_LANES leaves no lane between the two ranks"))
    }

    /// It never times out, since the callee's thread may be busy; the membership actor tells if it died.
    pub async fn quic(&self, endpoint: &Endpoint) -> io::Result<QuicCall> {
        let address = self.address(self.theirs.quic_port, "UDP").await?;
        let call = || async {
            let connection = endpoint::connect(endpoint, address).await?;
            let (mut send, mut receive) = connection.open_bi().await?;
            send.write_u32(self.node.id().0).await?;
            receive.read_u8().await?;
            Ok(QuicCall { connection, send, receive })
        };
        let attempt = || async {
            match call().await {
                Err(error) if !endpoint::was_dropped(&error) => Err(error),
                called => Ok(called),
            }
        };
        persist(None, attempt).await
    }

    /// `None` if the callee prefers its own link.
    pub async fn tcp(&self, role: Role) -> io::Result<Option<Proven>> {
        tcp::handshake::dial(self.node, self.address(self.theirs.tcp_port, "TCP").await?, role).await
    }

    async fn address(&self, port: Option<u16>, protocol: &str) -> io::Result<SocketAddr> {
        let port = port.ok_or_else(|| io::Error::other(format!("it does not listen on {protocol}")))?;
        Ok(SocketAddr::new(self.node.membership.route(self.id).await, port))
    }
}
