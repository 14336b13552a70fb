//! A membership connection: the protocol version each way, then length-prefixed rkyv messages.

use std::io;

use conga_core::limits::{self, INTERNAL_FRAME_BYTES};
use conga_core::wire::{Membership, Protocol, decode, encode};
use quinn::{Connection, RecvStream, SendStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub(super) struct Channel {
    pub connection: Connection,
    pub sender: Sender,
    pub receiver: Receiver,
}

pub(super) struct Sender(SendStream);
pub(super) struct Receiver(RecvStream);

impl Channel {
    /// An error that wraps a [`conga_core::Error`] means that the peer speaks another protocol.
    pub async fn open(connection: Connection, dialling: bool) -> io::Result<Self> {
        let (mut send, mut receive) =
            if dialling { connection.open_bi().await? } else { connection.accept_bi().await? };
        send.write_all(&Protocol::current().0).await?;
        let theirs = Protocol(receive.read_u64().await?.to_be_bytes());
        if let Err(error) = theirs.check() {
            // Lets our own version arrive before the connection goes.
            let _ = send.finish();
            let _ = send.stopped().await;
            return Err(io::Error::other(error));
        }
        Ok(Self { connection, sender: Sender(send), receiver: Receiver(receive) })
    }
}

impl Sender {
    pub async fn send(&mut self, message: &Membership) -> io::Result<()> {
        let bytes = encode(message);
        self.0.write_u32(bytes.len() as u32).await?;
        Ok(self.0.write_all(&bytes).await?)
    }
}

impl Receiver {
    pub async fn receive(&mut self) -> io::Result<Membership> {
        let len = self.0.read_u32().await? as usize;
        limits::check("bytes in one of Conga's own frames", INTERNAL_FRAME_BYTES, len).map_err(io::Error::other)?;
        let mut bytes = vec![0; len];
        AsyncReadExt::read_exact(&mut self.0, &mut bytes).await?;
        decode(&bytes).map_err(io::Error::other)
    }
}
