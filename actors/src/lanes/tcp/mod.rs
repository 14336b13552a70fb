//! The `tls` and `tcp` lanes. Each priority has a connection of its own, which carries both directions.
//!
//! A frame that finds its connection idle is written at once, from the sender's own memory. Small frames that
//! follow in the same turn are gathered and written together.

pub(crate) mod handshake;
mod pipe;
mod quiet;

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use conga_core::Result;
use conga_core::selection::Protocol;
use conga_core::wire::{Decoder, Header};
pub(crate) use handshake::Socket;
use parking_lot::Mutex;
use pipe::Pipe;
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, recv};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use super::{Body, LaneWriter, Wrote};
use crate::poller::Prompt;
use crate::{Lane, Node, Peer};

/// What one read takes in, unless it goes straight to a large body.
const READ_BYTES: usize = 64 << 10;

struct Shared {
    socket: OwnedWriteHalf,
    pipe: Mutex<Pipe>,
    prompt: Arc<Prompt>,
}

/// Never full: credits bound what is given to it.
pub(crate) struct TcpWriter([Arc<Shared>; 3]);

/// Opens the lane. `ended` hears of each connection's end, with an error if the peer broke the protocol.
pub(crate) fn start(
    node: &Arc<Node>,
    peer: &Arc<Peer>,
    sockets: [Socket; 3],
    ended: impl Fn(Result<()>) + Clone + 'static,
) -> TcpWriter {
    TcpWriter(sockets.map(|Socket { stream, tls }| {
        let (reading, socket) = stream.into_split();
        let shared =
            Arc::new(Shared { socket, pipe: Mutex::new(Pipe::new(tls, node.memory.clone())), prompt: Arc::default() });
        let (node, peer, ended, served) = (node.clone(), peer.clone(), ended.clone(), shared.clone());
        actix::spawn(async move {
            tokio::select! {
                biased;
                () = write(&served) => {}
                result = read(&node, &peer, reading, &served) => ended(result),
            }
        });
        shared
    }))
}

impl LaneWriter for TcpWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote {
        let shared = &self.0[header.priority as usize];
        let mut pipe = shared.pipe.lock();
        pipe.send(shared.socket.as_ref(), header, body.take(), protocol);
        if let Some(waker) = pipe.waker.take() {
            waker.wake();
            shared.prompt.expect(false);
        }
        Wrote::All
    }

    fn flush(&mut self) {
        self.0.iter().for_each(|shared| drop(shared.pipe.lock().flush(shared.socket.as_ref())));
    }
}

impl Drop for TcpWriter {
    fn drop(&mut self) {
        for mut pipe in self.0.iter().map(|shared| shared.pipe.lock()) {
            pipe.closed = true;
            pipe.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

/// Writes what had to wait, a turn at a time. Returns once the lane is dropped.
async fn write(shared: &Shared) {
    let socket = shared.socket.as_ref();
    loop {
        let open = poll_fn(|context| {
            let mut pipe = shared.pipe.lock();
            (pipe.corked, pipe.waker) = (false, Some(context.waker().clone()));
            while !pipe.closed && !pipe.is_flushed() {
                match pipe.flush(socket) {
                    Ok(()) if pipe.is_flushed() => {}
                    Ok(()) => return Poll::Ready(true),
                    // A failed socket is reported by its reader, which first takes in what the peer last sent.
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Poll::Pending,
                    Err(_) if matches!(socket.poll_write_ready(context), Poll::Ready(Ok(()))) => {}
                    Err(_) => return Poll::Pending,
                }
            }
            if pipe.closed { Poll::Ready(false) } else { Poll::Pending }
        });
        if !open.await {
            return;
        }
        // tokio's yield lets urgent sockets be noticed.
        tokio::task::yield_now().await;
    }
}

async fn read(node: &Arc<Node>, peer: &Arc<Peer>, mut socket: OwnedReadHalf, shared: &Shared) -> Result<()> {
    let (mut decoder, encrypted) = (Decoder::new(node.settings.limits), shared.pipe.lock().is_encrypted());
    let turn = shared.pipe.lock().turn_bytes();
    let (mut received, mut plain, mut taken) = (Vec::with_capacity(READ_BYTES), Vec::new(), 0);
    loop {
        if encrypted {
            let mut rest = &received[..];
            // The lock is not held while frames are handled, since that may send.
            while shared.pipe.lock().decrypt(&mut rest, &mut decoder, &mut plain)? {
                super::take_in(node, peer, Lane::Tls, &mut decoder, &plain)?;
            }
        } else {
            super::take_in(node, peer, Lane::Tcp, &mut decoder, &received)?;
        }
        received.clear();
        if taken >= turn {
            taken = 0;
            tokio::task::yield_now().await;
        }
        let room = decoder.unfilled();
        let len = if encrypted || room.is_empty() {
            poll_fn(|context| {
                if shared.prompt.is_due(context.waker())
                    && let Ok((len, _)) = recv(socket.as_ref(), spare_capacity(&mut received), RecvFlags::DONTWAIT)
                {
                    return Poll::Ready(Ok(len));
                }
                pin!(socket.read_buf(&mut received)).poll(context)
            })
            .await
        } else {
            let most = room.len().min(turn);
            socket.read(&mut room[..most]).await.inspect(|len| decoder.filled(*len))
        };
        match len {
            Ok(0) | Err(_) => return Ok(()),
            Ok(len) => taken += len,
        }
        shared.prompt.expect(true);
    }
}
