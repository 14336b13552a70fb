//! A membership connection: each side's protocol version and number, then length-prefixed rkyv messages.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use conga_core::NodeId;
use conga_core::limits::{self, INTERNAL_FRAME_BYTES};
use conga_core::wire::{Membership, Protocol, decode, encode};
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use conga_transport::lanes::quic::endpoint;

/// What a process says of itself before it is in a job.
pub(super) const NOBODY: NodeId = NodeId(u32::MAX);
/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(50);

pub(super) struct Channel {
    pub peer: NodeId,
    pub connection: Connection,
    pub sender: SendStream,
    pub receiver: RecvStream,
}

/// A [`conga_core::Error`] in an error means that the peer speaks another protocol.
pub(super) fn conga_error(error: &io::Error) -> Option<conga_core::Error> {
    error.get_ref()?.downcast_ref().cloned()
}

impl Channel {
    async fn open(connection: Connection, me: NodeId, dialling: bool) -> io::Result<Self> {
        let opened = async {
            let (mut sender, mut receiver) =
                if dialling { connection.open_bi().await? } else { connection.accept_bi().await? };
            sender.write_all(&[&Protocol::current().0[..], &me.0.to_le_bytes()].concat()).await?;
            let peer = read_greeting(&mut receiver).await;
            if peer.is_err() {
                // Lets our own version arrive before the connection goes.
                let _ = sender.finish();
                let _ = sender.stopped().await;
            }
            io::Result::Ok((peer?, sender, receiver))
        };
        match opened.await {
            Ok((peer, sender, receiver)) => Ok(Self { peer, connection, sender, receiver }),
            Err(error) if conga_error(&error).is_some() => Err(error),
            Err(error) => Err(connection.close_reason().map_or(error, Into::into)),
        }
    }

    /// Also gives what the caller wants.
    pub async fn answer(incoming: quinn::Incoming, me: NodeId) -> io::Result<(Membership, Self)> {
        let mut channel = Self::open(incoming.await?, me, false).await?;
        Ok((receive(&mut channel.receiver).await?, channel))
    }

    /// An attempt for each address. One may lead to another rank than `wanted`, since hosts share private addresses.
    pub fn dial(
        endpoint: &Endpoint,
        me: NodeId,
        addresses: Vec<SocketAddr>,
        wanted: Option<NodeId>,
    ) -> impl Iterator<Item = impl Future<Output = io::Result<Self>>> {
        let attempt = move |(place, address)| async move {
            if place > 0 {
                tokio::time::sleep(STAGGER * place).await;
            }
            let channel = Self::open(endpoint::connect(endpoint, address).await?, me, true).await?;
            match wanted.is_none_or(|wanted| wanted == channel.peer) {
                true => Ok(channel),
                false => Err(io::Error::other(format!("rank {} answers at {address}", channel.peer.0))),
            }
        };
        (0..).zip(addresses).map(attempt)
    }

    pub fn address(&self) -> IpAddr {
        self.connection.remote_address().ip().to_canonical()
    }
}

pub(crate) async fn read_greeting(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<NodeId> {
    Protocol(stream.read_u64().await?.to_be_bytes()).check().map_err(io::Error::other)?;
    Ok(NodeId(stream.read_u32_le().await?))
}

pub(super) async fn send(stream: &mut SendStream, message: &Membership) -> io::Result<()> {
    send_encoded(stream, &encode(message)).await
}

pub(super) async fn send_encoded(stream: &mut SendStream, bytes: &[u8]) -> io::Result<()> {
    stream.write_u32(bytes.len() as u32).await?;
    Ok(stream.write_all(bytes).await?)
}

pub(crate) async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Membership> {
    let len = stream.read_u32().await? as usize;
    limits::check("bytes in one of Conga's own frames", INTERNAL_FRAME_BYTES, len).map_err(io::Error::other)?;
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).await?;
    decode(&bytes).map_err(io::Error::other)
}
