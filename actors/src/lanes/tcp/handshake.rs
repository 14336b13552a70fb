//! Opens one connection of the `tls` or `tcp` lane.
//!
//! The dialler names the lane, both prove the key, the dialler says who it is and what the connection is for,
//! and the listener answers whether it keeps it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use conga_core::NodeId;
use conga_core::wire::Priority;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::quiet::Quiet;
use crate::lanes::strangers::{Stranger, persist};
use crate::lanes::{crypto, proof};
use crate::{Lane, Node};

/// A slow handshake usually says that a rank was busy, but a path that drops it looks the same.
const PATIENCE: Duration = Duration::from_secs(300);

pub(crate) struct Socket {
    pub stream: TcpStream,
    pub tls: Option<Box<rustls::Connection>>,
}

/// What a connection is for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Role {
    pub lane: Lane,
    pub priority: Priority,
    /// It opens the link, so the listener may prefer its own.
    pub opens: bool,
}

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Duplex for S {}

/// A connection whose other end has proved the key.
pub(crate) enum Proven {
    Plain(TcpStream),
    Encrypted(Box<TlsStream<Quiet>>),
}

impl Proven {
    fn io(&mut self) -> &mut dyn Duplex {
        match self {
            Self::Plain(stream) => stream,
            Self::Encrypted(stream) => stream,
        }
    }

    async fn say(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.io().write_all(bytes).await?;
        self.io().flush().await
    }

    pub async fn answer(mut self, keep: bool) -> io::Result<Self> {
        self.say(&[keep.into()]).await.map(|()| self)
    }

    pub fn into_duplex(self) -> Box<dyn Duplex> {
        match self {
            Self::Plain(stream) => Box::new(stream),
            Self::Encrypted(stream) => stream,
        }
    }

    pub fn into_socket(self) -> Socket {
        fn parts(inner: (Quiet, impl Into<rustls::Connection>)) -> Socket {
            Socket { stream: inner.0.0, tls: Some(Box::new(inner.1.into())) }
        }
        match self {
            Self::Plain(stream) => Socket { stream, tls: None },
            Self::Encrypted(stream) => match *stream {
                TlsStream::Client(stream) => parts(stream.into_inner()),
                TlsStream::Server(stream) => parts(stream.into_inner()),
            },
        }
    }
}

async fn prove(node: &Node, lane: Lane, mut stream: TcpStream, dialling: bool) -> io::Result<Proven> {
    conga_shm::close_on_fork(&stream);
    stream.set_nodelay(true)?;
    if lane == Lane::Tcp {
        proof::authenticate(&node.settings, lane, &mut stream, dialling).await?;
        return Ok(Proven::Plain(stream));
    }
    let (client, server) = crypto::configure(&node.settings.key).map_err(io::Error::other)?;
    let name = ServerName::try_from("conga").map_err(io::Error::other)?;
    Ok(Proven::Encrypted(Box::new(match dialling {
        true => TlsConnector::from(client).connect(name, Quiet(stream)).await?.into(),
        false => TlsAcceptor::from(server).accept(Quiet(stream)).await?.into(),
    })))
}

/// `None` if the listener prefers its own link.
pub(crate) async fn dial(node: &Node, address: SocketAddr, role: Role) -> io::Result<Option<Proven>> {
    let attempt = async |mut stream: TcpStream| {
        stream.write_u8(role.lane as u8).await?;
        let mut proven = prove(node, role.lane, stream, true).await?;
        proven.say(&[&node.id().0.to_le_bytes()[..], &[role.priority as u8, role.opens.into()]].concat()).await?;
        io::Result::Ok((proven.io().read_u8().await? != 0).then_some(proven))
    };
    persist(Some(PATIENCE), || async { Ok(attempt(TcpStream::connect(address).await?).await) }).await
}

pub(crate) async fn greet(
    node: &Node,
    mut stream: TcpStream,
    stranger: Stranger,
) -> io::Result<(NodeId, Role, Proven)> {
    let greeting = async {
        let allowed = |lane: &Lane| matches!(lane, Lane::Tls | Lane::Tcp) && node.settings.lanes.contains(lane);
        let lane = Lane::from_repr(stream.read_u8().await?).filter(allowed);
        let lane = lane.ok_or_else(|| io::Error::other("it asked for a lane that this rank does not allow"))?;
        let (mut proven, mut hello) = (prove(node, lane, stream, false).await?, [0; 6]);
        proven.io().read_exact(&mut hello).await?;
        let [id @ .., priority, opens] = hello;
        let priority = Priority::from_repr(priority).ok_or_else(|| io::Error::other("it named no priority"))?;
        Ok((NodeId(u32::from_le_bytes(id)), Role { lane, priority, opens: opens != 0 }, proven))
    };
    stranger.limit(greeting).await
}
