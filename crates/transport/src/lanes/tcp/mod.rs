//! The `tls` and `tcp` lanes. Each priority has a connection of its own, which carries both directions.
//!
//! A frame that finds its connection idle is written at once. Small frames that follow before the worker's next pass
//! are gathered and written together.

mod handshake;
mod pipe;
mod quiet;

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::Arc;
use std::task::{Poll, Waker};

use conga_core::Departure;
use conga_core::selection::Protocol;
use conga_core::wire::{Decoder, Header};
pub(super) use handshake::TcpEndpoint;
use parking_lot::Mutex;
use pipe::Pipe;
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, recv};

use super::Connection;
use crate::lane::{Ending, Opened, Report, Writer, Wrote, goodbye};
use crate::worker::Watched;
use crate::{Body, Inlet, Worker};

/// What one read takes in, unless it goes straight to a large body.
const READ_BYTES: usize = 64 << 10;

struct Socket {
    stream: TcpStream,
    tls: Option<Box<rustls::Connection>>,
}

struct Shared {
    stream: Watched<TcpStream>,
    pipe: Mutex<Pipe>,
}

/// By priority. It is never full: credits bound what is given to it.
struct TcpWriter(Vec<Arc<Shared>>);

fn ready(sockets: Vec<Socket>, worker: Arc<Worker>) -> Connection {
    Box::new(move |inlet: Inlet, report: Report| {
        let mut writer = TcpWriter(Vec::new());
        for Socket { stream, tls } in sockets {
            let pipe = Mutex::new(Pipe::new(tls, inlet.link.memory.clone()));
            let shared = Arc::new(Shared { stream: worker.sockets().watch(stream)?, pipe });
            writer.0.push(shared.clone());
            let (own, inlet, report) = (worker.clone(), inlet.clone(), report.clone());
            worker.spawn(async move {
                tokio::select! {
                    biased;
                    () = write(&own, &shared) => {}
                    Err(ending) = read(&own, &inlet, &shared) => report(ending),
                }
            });
        }
        Ok(Opened { abilities: inlet.lane.abilities(), writer: Box::new(writer), reader: None, neighbour: None })
    })
}

impl Writer for TcpWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote {
        let Shared { stream, pipe } = &*self.0[header.priority as usize];
        let mut pipe = pipe.lock();
        pipe.send(&stream.socket, header, body.take(), protocol);
        if let Some(waker) = pipe.waker.take() {
            waker.wake();
            stream.expect();
        }
        Wrote::All
    }

    /// On each connection, since the peer acts on whichever ends first.
    fn say_goodbye(&mut self, how: &Departure) {
        let (header, body) = goodbye(how);
        for shared in &self.0 {
            let mut pipe = shared.pipe.lock();
            pipe.send(&shared.stream.socket, &header, Body::Borrowed(&body), Protocol::Inline);
            let _ = pipe.flush(&shared.stream.socket);
        }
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
fn write(worker: &Worker, Shared { stream, pipe }: &Shared) -> impl Future<Output = ()> {
    poll_fn(|context| {
        let mut pipe = pipe.lock();
        if pipe.closed {
            return Poll::Ready(());
        }
        (pipe.corked, pipe.waker) = (false, Some(context.waker().clone()));
        if !pipe.is_flushed() {
            match pipe.flush(&stream.socket) {
                Ok(()) if pipe.is_flushed() => {}
                Ok(()) => worker.defer(context.waker()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => stream.await_room(context.waker()),
                // A failed socket is reported by its reader, which first takes in what the peer last sent.
                Err(_) => {}
            }
        }
        Poll::Pending
    })
}

async fn read(worker: &Worker, inlet: &Inlet, Shared { stream, pipe }: &Shared) -> Result<Infallible, Ending> {
    let (mut decoder, is_encrypted) = (Decoder::new(inlet.limits), pipe.lock().is_encrypted());
    let turn = pipe.lock().turn_bytes();
    let (mut received, mut plain, mut taken) = (Vec::with_capacity(READ_BYTES), Vec::new(), 0);
    loop {
        if is_encrypted {
            let mut rest = &received[..];
            // The lock is not held while frames are handled, since that may send. A record that does not decrypt is the
            // network's doing, and not the peer's.
            while pipe
                .lock()
                .decrypt(&mut rest, &mut decoder, &mut plain)
                .map_err(|error| Ending::Failed(error.to_string()))?
            {
                inlet.feed(&mut decoder, &plain).map_err(Ending::Malformed)?;
            }
        } else {
            inlet.feed(&mut decoder, &received).map_err(Ending::Malformed)?;
        }
        received.clear();
        if taken >= turn {
            taken = 0;
            worker.next_pass().await;
        }
        let room = decoder.unfilled();
        let len = if is_encrypted || room.is_empty() {
            let mut read = |socket: &TcpStream| Ok(recv(socket, spare_capacity(&mut received), RecvFlags::empty())?.0);
            poll_fn(|context| stream.poll_read(context.waker(), READ_BYTES, &mut read)).await
        } else {
            let most = room.len().min(turn);
            let mut read = |mut socket: &TcpStream| socket.read(&mut room[..most]);
            let len = poll_fn(|context| stream.poll_read(context.waker(), most, &mut read)).await;
            len.inspect(|len| decoder.filled(*len))
        };
        match len {
            Ok(0) => return Err(Ending::Failed("the connection ended".into())),
            Ok(len) => taken += len,
            Err(error) => return Err(Ending::Failed(error.to_string())),
        }
    }
}
