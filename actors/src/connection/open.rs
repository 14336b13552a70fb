//! Dialling and answering: shared memory if it works, otherwise the first network lane that both allow.

use std::io;
use std::rc::Rc;

use conga_core::NodeId;
use conga_core::wire::Priority;
use quinn::{Connection, Endpoint, SendStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UnixListener, UnixStream};

use super::{Connections, Knock};
use crate::dialling::{Callee, QuicCall};
use crate::lanes::shm::handshake::{self, ShmLink};
use crate::lanes::tcp::handshake::{Proven, Role};
use crate::lanes::tcp::{self, Socket};
use crate::lanes::{Stranger, accept_each, greet_unix};
use crate::{Lane, Node};

pub(crate) enum Link {
    Shm(Box<ShmLink>),
    Quic(Connection),
    /// One of a lane's three.
    Tcp(Role, Socket),
}

/// A peer that has proved the key and waits to hear whether its link is the one to keep.
pub(super) enum Caller {
    Shm(UnixStream),
    Quic(Connection, SendStream),
    Tcp(Role, Proven),
}

impl Caller {
    /// Whether it opens the link, and does not add to one.
    pub fn opens(&self) -> bool {
        !matches!(self, Self::Tcp(Role { opens: false, .. }, _))
    }

    pub async fn answer(self, connections: &Connections, peer: NodeId, accept: bool) -> io::Result<Option<Link>> {
        match self {
            Self::Shm(mut socket) => {
                socket.write_u8(accept.into()).await?;
                if !accept {
                    return Ok(None);
                }
                Ok(Some(Link::Shm(Box::new(handshake::establish(&connections.node, peer, socket, false).await?))))
            }
            Self::Quic(connection, mut stream) => {
                stream.write_u8(accept.into()).await?;
                if !accept {
                    // Dropping the connection now could discard the answer.
                    connection.closed().await;
                }
                Ok(accept.then_some(Link::Quic(connection)))
            }
            Self::Tcp(role, proven) => {
                let proven = proven.answer(accept).await?;
                Ok(accept.then(|| Link::Tcp(role, proven.into_socket())))
            }
        }
    }
}

/// `None` if the peer is dialling too, and its link wins.
pub(super) async fn dial(connections: &Connections, peer: NodeId) -> io::Result<Option<Link>> {
    let node = &connections.node;
    let callee = Callee::new(node, peer, |member| &member.data);
    if let Some(mut socket) = callee.shm(|| callee.lane().is_ok() || !node.is_on_one_host()).await? {
        if socket.read_u8().await? == 0 {
            return Ok(None);
        }
        return Ok(Some(Link::Shm(Box::new(handshake::establish(node, peer, socket, true).await?))));
    }
    match (callee.lane()?, &connections.endpoint) {
        (Lane::Quic, Some(endpoint)) => {
            let mut call = callee.quic(endpoint).await?;
            Ok((call.receive.read_u8().await? != 0).then_some(Link::Quic(call.connection)))
        }
        (lane, _) => dial_tcp(connections, peer, Role { lane, priority: Priority::Critical, opens: true }).await,
    }
}

pub(super) async fn dial_tcp(connections: &Connections, peer: NodeId, role: Role) -> io::Result<Option<Link>> {
    let proven = Callee::new(&connections.node, peer, |member| &member.data).tcp(role).await?;
    Ok(proven.map(|proven| Link::Tcp(role, proven.into_socket())))
}

async fn admit(connections: &Rc<Connections>, called: io::Result<(NodeId, Caller)>) {
    match called {
        Ok((id, caller)) if id != connections.node.id() => {
            connections.node.seats.until_taken(id).await;
            connections.send(id, Knock(caller));
        }
        Ok((id, _)) => tracing::warn!("a caller claims to be rank {}", id.0),
        Err(error) => tracing::debug!(%error, "turned a caller away"),
    }
}

async fn listen<S: 'static>(
    connections: Rc<Connections>,
    accept: impl AsyncFn() -> io::Result<S>,
    greet: impl AsyncFn(&Node, S, Stranger) -> io::Result<(NodeId, Caller)> + Copy + 'static,
) {
    let me = connections.node.id();
    let greet =
        async move |caller, stranger| admit(&connections, greet(&connections.node, caller, stranger).await).await;
    accept_each(me, accept, greet).await;
}

pub(crate) async fn listen_shm(connections: Rc<Connections>, listener: UnixListener) {
    let greet = async |node: &Node, mut socket, stranger| {
        Ok((greet_unix(&node.settings, &mut socket, stranger).await?, Caller::Shm(socket)))
    };
    listen(connections, async || Ok(listener.accept().await?.0), greet).await;
}

pub(crate) async fn listen_tcp(connections: Rc<Connections>, listener: TcpListener) {
    let greet = async |node: &Node, stream, stranger| {
        tcp::handshake::greet(node, stream, stranger).await.map(|(id, role, proven)| (id, Caller::Tcp(role, proven)))
    };
    listen(connections, async || Ok(listener.accept().await?.0), greet).await;
}

pub(crate) async fn listen_quic(connections: Rc<Connections>, endpoint: Endpoint) {
    let greet = async |_: &Node, incoming, stranger| {
        QuicCall::greet(incoming, stranger).await.map(|(id, call)| (id, Caller::Quic(call.connection, call.send)))
    };
    let accept = async || match endpoint.accept().await {
        Some(incoming) => Ok(incoming),
        None => std::future::pending().await,
    };
    listen(connections, accept, greet).await;
}
