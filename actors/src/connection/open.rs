//! Dialling and answering: shared memory if it works, otherwise the first network lane that both allow.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use conga_core::NodeId;
use conga_core::wire::Priority;
use quinn::{Connection, Endpoint, SendStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UnixListener, UnixStream};

use super::{Connections, Knock};
use crate::lanes::accept_each;
use crate::lanes::proof::authenticate;
use crate::lanes::quic::endpoint;
use crate::lanes::shm::handshake::{self, ShmLink};
use crate::lanes::tcp::handshake::{Proven, Role};
use crate::lanes::tcp::{self, Socket};
use crate::{Lane, Node};

pub(super) enum Link {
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
    let (ours, theirs) = (node.member(node.id()), node.member(peer));
    let network = ours.network_to(theirs).next();
    if let Some(name) = theirs.data.socket.filter(|_| ours.data.socket.is_some()) {
        match handshake::connect(name).await {
            Ok(mut socket) => {
                authenticate(&node.settings, Lane::Shm, &mut socket, true).await?;
                if socket.read_u8().await? == 0 {
                    return Ok(None);
                }
                return Ok(Some(Link::Shm(Box::new(handshake::establish(node, peer, socket, true).await?))));
            }
            Err(error) if network.is_none() && node.is_on_one_host() => return Err(error),
            Err(error) => tracing::debug!(peer = peer.0, %error, "no shared memory with this peer"),
        }
    }
    let lane = network.ok_or_else(|| io::Error::other("CONGA_LANES leaves no lane between the two ranks"))?;
    // This dial never times out, since the peer's thread may be busy; the membership actor tells if it died.
    let (Lane::Quic, Some(endpoint), Some(port)) = (lane, &connections.endpoint, theirs.data.quic_port) else {
        return dial_tcp(connections, peer, Role { lane, priority: Priority::Critical, opens: true }).await;
    };
    let connection = endpoint::connect(endpoint, SocketAddr::new(node.membership.route(peer).await, port)).await?;
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_u32(node.id().0).await?;
    Ok((receive.read_u8().await? != 0).then_some(Link::Quic(connection)))
}

pub(super) async fn dial_tcp(connections: &Connections, peer: NodeId, role: Role) -> io::Result<Option<Link>> {
    let (node, theirs) = (&connections.node, connections.node.member(peer));
    let port = theirs.data.tcp_port.ok_or_else(|| io::Error::other("it does not listen on TCP"))?;
    let proven = tcp::handshake::dial(node, SocketAddr::new(node.membership.route(peer).await, port), role).await?;
    Ok(proven.map(|proven| Link::Tcp(role, proven.into_socket())))
}

async fn admit(connections: &Rc<Connections>, called: io::Result<(NodeId, Caller)>) {
    match called {
        Ok((id, caller)) if id != connections.node.id() => {
            connections.node.seats.until_taken(id).await;
            connections.to(id).do_send(Knock(caller));
        }
        Ok((id, _)) => tracing::warn!("a caller claims to be rank {}", id.0),
        Err(error) => tracing::debug!(%error, "turned a caller away"),
    }
}

async fn listen<S: 'static, A>(
    connections: Rc<Connections>,
    accept: impl AsyncFn() -> io::Result<(S, A)>,
    greet: impl AsyncFn(&Node, S) -> io::Result<(NodeId, Caller)> + Copy + 'static,
) {
    let (me, accept) = (connections.node.id(), async || Ok(accept().await?.0));
    accept_each(me, accept, async move |socket| admit(&connections, greet(&connections.node, socket).await).await)
        .await;
}

pub(crate) async fn listen_shm(connections: Rc<Connections>, listener: UnixListener) {
    let greet = async |node: &Node, mut socket| {
        Ok((authenticate(&node.settings, Lane::Shm, &mut socket, false).await?, Caller::Shm(socket)))
    };
    listen(connections, async || listener.accept().await, greet).await;
}

pub(crate) async fn listen_tcp(connections: Rc<Connections>, listener: TcpListener) {
    let greet = async |node: &Node, stream| {
        tcp::handshake::greet(node, stream).await.map(|(id, role, proven)| (id, Caller::Tcp(role, proven)))
    };
    listen(connections, async || listener.accept().await, greet).await;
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
            admit(&connections, greet.await).await;
        });
    }
}
