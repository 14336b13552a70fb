//! Dialling and answering: shared memory if it works, otherwise QUIC.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use conga_core::NodeId;
use quinn::{Connection, Endpoint, SendStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::{Connections, Knock};
use crate::lanes::quic::endpoint;
use crate::lanes::shm::handshake::{self, ShmLink};
use crate::membership::Command;

pub(super) enum Link {
    Shm(Box<ShmLink>),
    Quic(Connection),
}

/// A peer that has proved the key and waits to hear whether its link is the one to keep.
pub(super) enum Caller {
    Shm(UnixStream),
    Quic(Connection, SendStream),
}

impl Caller {
    pub async fn answer(self, connections: &Connections, accept: bool) -> io::Result<Option<Link>> {
        match self {
            Self::Shm(mut socket) => {
                socket.write_u8(accept.into()).await?;
                if !accept {
                    return Ok(None);
                }
                Ok(Some(Link::Shm(Box::new(handshake::establish(&connections.node, socket, false).await?))))
            }
            Self::Quic(connection, mut stream) => {
                stream.write_u8(accept.into()).await?;
                if !accept {
                    // Dropping the connection now could discard the answer.
                    connection.closed().await;
                }
                Ok(accept.then_some(Link::Quic(connection)))
            }
        }
    }
}

/// `None` if the peer is dialling too, and its link wins.
pub(super) async fn dial(connections: &Connections, peer: NodeId) -> io::Result<Option<Link>> {
    let node = &connections.node;
    let (ours, theirs) = (node.member(node.id()), node.member(peer));
    let network = connections.endpoint.as_ref().zip(theirs.data_port);
    if let Some(name) = theirs.socket.filter(|_| ours.socket.is_some()) {
        match handshake::connect(name).await {
            Ok(mut socket) => {
                handshake::authenticate(node, &mut socket, true).await?;
                if socket.read_u8().await? == 0 {
                    return Ok(None);
                }
                return Ok(Some(Link::Shm(Box::new(handshake::establish(node, socket, true).await?))));
            }
            Err(error) if network.is_none() && node.is_on_one_host() => return Err(error),
            Err(error) => tracing::debug!(peer = peer.0, %error, "no shared memory with this peer"),
        }
    }
    let (endpoint, port) =
        network.ok_or_else(|| io::Error::other("CONGA_LANES leaves no lane between the two ranks"))?;
    // This dial never times out, since the peer's thread may be busy; the membership actor tells if it died.
    connections.membership.command(Command::Watch(peer));
    let connection = endpoint::connect(endpoint, SocketAddr::new(theirs.ip, port)).await?;
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_u32(node.id().0).await?;
    Ok((receive.read_u8().await? != 0).then_some(Link::Quic(connection)))
}

fn admit(connections: &Rc<Connections>, called: io::Result<(NodeId, Caller)>) {
    match called {
        Ok((id, caller)) if id.index() < connections.node.size() && id != connections.node.id() => {
            connections.to(id).do_send(Knock(caller));
        }
        Ok((id, _)) => tracing::warn!("a caller claims to be rank {}", id.0),
        Err(error) => tracing::debug!(%error, "turned a caller away"),
    }
}

pub(crate) async fn listen_shm(connections: Rc<Connections>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((mut socket, _)) => {
                let connections = connections.clone();
                actix::spawn(async move {
                    let id = handshake::authenticate(&connections.node, &mut socket, false).await;
                    admit(&connections, id.map(|id| (id, Caller::Shm(socket))));
                });
            }
            Err(error) => {
                alert!("rank {} cannot accept a link from its host: {error}", connections.node.id().0);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

pub(crate) async fn listen_quic(connections: Rc<Connections>, endpoint: Endpoint) {
    while let Some(incoming) = endpoint.accept().await {
        let connections = connections.clone();
        actix::spawn(async move {
            let greet = async {
                let connection = incoming.await?;
                let (send, mut receive) = connection.accept_bi().await?;
                Ok((NodeId(receive.read_u32().await?), Caller::Quic(connection, send)))
            };
            admit(&connections, greet.await);
        });
    }
}
