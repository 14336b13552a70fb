//! A membership connection: each side's protocol version and number, then length-prefixed rkyv messages.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use conga_core::limits::{self, INTERNAL_FRAME_BYTES};
use conga_core::membership::{PING_TICKS, TICKS};
use conga_core::wire::{Membership, Protocol, decode, encode};
use conga_core::{Departure, NodeId};
use conga_transport::lanes::quic::endpoint;
use conga_transport::waits;
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

/// The number that a process gives for itself before it is in a job.
pub(super) const NOBODY: NodeId = NodeId(u32::MAX);
/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(50);

pub(crate) struct Channel {
    pub peer: NodeId,
    pub connection: Connection,
    pub sender: SendStream,
    pub receiver: RecvStream,
}

pub(super) fn close(connection: &Connection, how: &Departure) {
    let (code, reason) = endpoint::goodbye(how);
    connection.close(code, reason);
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

    /// Accepts a connection, and reads the caller's first message.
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

    /// Sends what is `queued`, and hands what arrives to `hear`, but for pings. Returns how the other end went, once it
    /// has closed or been silent for too long.
    pub async fn converse(
        self,
        (outbox, mut queued): (UnboundedSender<Membership>, UnboundedReceiver<Membership>),
        (silence, quiet_ticks): (Option<Duration>, &Cell<u32>),
        hear: impl Fn(Membership),
    ) -> Departure {
        let Self { connection, mut sender, mut receiver, .. } = self;
        let write = async {
            while let Some(message) = queued.recv().await {
                let _ = send(&mut sender, &message).await;
            }
            std::future::pending().await
        };
        let read = async {
            loop {
                match receive(&mut receiver).await {
                    Ok(Membership::Ping) => drop(outbox.send(Membership::Pong(0))),
                    Ok(message) => hear(message),
                    Err(error) => {
                        let failed = || Departure::Unreachable(error.to_string());
                        return connection.close_reason().map_or_else(failed, endpoint::departure);
                    }
                }
                quiet_ticks.set(0);
            }
        };
        let watch = async {
            while quiet_ticks.get() < TICKS {
                waits::ticks(silence, 1).await;
                quiet_ticks.update(|ticks| ticks + 1);
                if quiet_ticks.get().is_multiple_of(PING_TICKS) {
                    let _ = outbox.send(Membership::Ping);
                }
            }
            Departure::Silent(silence.unwrap_or_default())
        };
        tokio::select! { how = write => how, how = read => how, how = watch => how }
    }

    /// Sends a request and reads its answer. If the connection has closed, the error gives the reason for that.
    pub async fn request(&mut self, request: &Membership) -> io::Result<Membership> {
        let exchange = async {
            send(&mut self.sender, request).await?;
            receive(&mut self.receiver).await
        };
        exchange.await.map_err(|error| self.connection.close_reason().map_or(error, Into::into))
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
