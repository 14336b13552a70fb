//! QUIC. Each priority has a stream in each direction, and small frames are written in batches.

mod crypto;
pub(crate) mod endpoint;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use bytes::{Bytes, BytesMut};
use conga_core::Result;
use conga_core::wire::{Decoder, Header, Priority};
use parking_lot::Mutex;
use quinn::{Connection, RecvStream};

use super::{Body, LaneWriter};
use crate::{Node, Peer};

/// A part up to this size is copied into the batch; a larger one goes to quinn as it is.
const BATCHED_BYTES: usize = 4096;

#[derive(Default)]
struct Batch {
    chunks: Vec<Bytes>,
    /// Follows `chunks`.
    tail: BytesMut,
    waker: Option<Waker>,
}

impl Batch {
    fn push(&mut self, part: Bytes) {
        if part.len() <= BATCHED_BYTES {
            self.tail.extend_from_slice(&part);
        } else {
            self.seal();
            self.chunks.push(part);
        }
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push(self.tail.split().freeze());
        }
    }
}

/// Never full: credits bound what is given to it.
pub(crate) struct QuicWriter([Arc<Mutex<Batch>>; 3]);

impl QuicWriter {
    pub fn start(connection: &Connection) -> Self {
        Self(Priority::ALL.map(|priority| {
            let batch = Arc::default();
            tokio::task::spawn_local(write_stream(connection.clone(), priority, Arc::clone(&batch)));
            batch
        }))
    }
}

impl LaneWriter for QuicWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>) -> Result<bool> {
        let mut batch = self.0[header.priority as usize].lock();
        if batch.tail.capacity() == 0 {
            batch.tail.reserve(BATCHED_BYTES);
        }
        batch.tail.extend_from_slice(&header.to_bytes());
        match body.take() {
            Body::Borrowed(bytes) if bytes.len() <= BATCHED_BYTES => batch.tail.extend_from_slice(bytes),
            Body::Rope(parts) => parts.into_iter().for_each(|part| batch.push(part)),
            whole => batch.push(whole.into_bytes()),
        }
        if let Some(waker) = batch.waker.take() {
            waker.wake();
        }
        Ok(true)
    }
}

/// Ends quietly when the connection does, which the connection actor reports.
async fn write_stream(connection: Connection, priority: Priority, batch: Arc<Mutex<Batch>>) -> Option<()> {
    let mut stream = connection.open_uni().await.ok()?;
    stream.set_priority(-(priority as i32)).ok()?;
    let mut chunks = Vec::new();
    loop {
        poll_fn(|context| {
            let mut batch = batch.lock();
            batch.seal();
            if batch.chunks.is_empty() {
                batch.waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            std::mem::swap(&mut batch.chunks, &mut chunks);
            Poll::Ready(())
        })
        .await;
        stream.write_all_chunks(&mut chunks).await.ok()?;
        chunks.clear();
    }
}

/// Fails only if the peer breaks the protocol.
pub(crate) async fn read_stream(node: &Arc<Node>, peer: &Arc<Peer>, mut stream: RecvStream) -> Result<()> {
    let mut decoder = Decoder::new(node.settings.limits);
    let mut chunks = [const { Bytes::new() }; 16];
    while let Ok(Some(count)) = stream.read_chunks(&mut chunks).await {
        node.signal.stir();
        for chunk in chunks[..count].iter_mut().map(std::mem::take) {
            let mut input = &chunk[..];
            while let Some((header, body)) = decoder.next(&mut input)? {
                node.receive(peer, &header, Body::Owned(body))?;
            }
        }
    }
    Ok(())
}
