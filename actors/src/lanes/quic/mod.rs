//! QUIC. Each priority has a stream in each direction, and small frames are written in batches.

pub(crate) mod endpoint;
mod socket;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use bytes::Bytes;
use conga_core::Result;
use conga_core::limits::SLICE_BYTES;
use conga_core::selection::Protocol;
use conga_core::wire::{Decoder, Header, Priority};
use parking_lot::Mutex;
use quinn::{Connection, RecvStream};

use super::batch::Batch;
use super::{Body, LaneWriter, Wrote};
use crate::memory::Memories;
use crate::{Lane, Node, Peer};

struct Outgoing {
    batch: Batch,
    waker: Option<Waker>,
    closed: bool,
}

/// Never full: credits bound what is given to it.
pub(crate) struct QuicWriter([Arc<Mutex<Outgoing>>; 3]);

impl QuicWriter {
    pub fn start(connection: &Connection, memory: &Arc<Memories>) -> Self {
        Self(Priority::ALL.map(|priority| {
            let outgoing =
                Arc::new(Mutex::new(Outgoing { batch: Batch::new(memory.clone()), waker: None, closed: false }));
            tokio::task::spawn_local(write_stream(connection.clone(), priority, outgoing.clone()));
            outgoing
        }))
    }
}

impl LaneWriter for QuicWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote {
        let mut outgoing = self.0[header.priority as usize].lock();
        outgoing.batch.push(header, body.take(), protocol, 0);
        outgoing.waker.take().into_iter().for_each(Waker::wake);
        Wrote::All
    }
}

impl Drop for QuicWriter {
    fn drop(&mut self) {
        for mut outgoing in self.0.iter().map(|outgoing| outgoing.lock()) {
            outgoing.closed = true;
            outgoing.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

/// Ends quietly when the link does, which the connection actor reports.
async fn write_stream(connection: Connection, class: Priority, outgoing: Arc<Mutex<Outgoing>>) -> Option<()> {
    let mut stream = connection.open_uni().await.ok()?;
    let (mut chunks, mut current) = (VecDeque::new(), None);
    loop {
        poll_fn(|context| {
            let mut outgoing = outgoing.lock();
            if outgoing.batch.is_empty() && !outgoing.closed {
                outgoing.waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            std::mem::swap(outgoing.batch.chunks(), &mut chunks);
            Poll::Ready((!outgoing.closed).then_some(()))
        })
        .await?;
        // quinn's priorities are strict, so a class that floods takes turns with Bulk rather than starve it.
        let priority = if chunks.iter().map(Bytes::len).sum::<usize>() > SLICE_BYTES { Priority::Bulk } else { class };
        if current.replace(priority) != Some(priority) {
            stream.set_priority(-(priority as i32)).ok()?;
        }
        stream.write_all_chunks(chunks.make_contiguous()).await.ok()?;
        chunks.clear();
    }
}

/// Fails only if the peer breaks the protocol.
pub(crate) async fn read_stream(node: &Arc<Node>, peer: &Arc<Peer>, mut stream: RecvStream) -> Result<()> {
    let mut decoder = Decoder::new(node.settings.limits);
    let (mut chunks, mut taken) = ([const { Bytes::new() }; 16], 0);
    while let Ok(Some(count)) = stream.read_chunks(&mut chunks).await {
        for chunk in chunks[..count].iter_mut().map(std::mem::take) {
            super::take_in(node, peer, Lane::Quic, &mut decoder, &chunk)?;
            taken += chunk.len();
        }
        if taken >= SLICE_BYTES {
            taken = 0;
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}
