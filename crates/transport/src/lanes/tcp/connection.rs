//! One TCP connection, and the task that reads it and writes what had to wait.

use std::future::poll_fn;
use std::io::{self, Read};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use conga_core::selection::Protocol;
use conga_core::wire::{Decoder, Header};
use parking_lot::Mutex;

use super::stream_state::{SLACK_BYTES, StreamState, turn_bytes};
use crate::lane::{CardAccess, LaneEnd, Report};
use crate::lanes::batch::Batch;
use crate::worker::Watched;
use crate::{Body, Inlet, Landing, Worker};

/// The most that one read takes, unless it goes straight into a large body.
const READ_BYTES: usize = 64 << 10;
/// The limit after a large body. Another may follow, and little of it should be copied through the buffer.
const SHORT_READ_BYTES: usize = 1 << 10;

pub(super) struct Socket {
    pub stream: TcpStream,
    pub tls: Option<Box<rustls::Connection>>,
}

pub(super) struct TcpConnection {
    stream: Watched<TcpStream>,
    /// This lock is taken before the `handoff`'s, and is not held while frames are handled.
    state: Mutex<StreamState>,
    /// Where senders leave frames if a bulk thread runs the connection. They would otherwise wait for `state` while
    /// that thread encrypts.
    handoff: Option<Mutex<Handoff>>,
    worker: Arc<Worker>,
}

struct Handoff {
    batch: Batch,
    /// The connection's unsent bytes when it last took the batch.
    unsent: usize,
    waker: Option<Waker>,
}

/// A connection's use of a call's buffer, from which it has yet to write.
pub(super) struct BufferUse {
    connection: Weak<TcpConnection>,
    at: Range<usize>,
}

impl CardAccess for BufferUse {
    fn has_ended(&self) -> bool {
        self.connection.upgrade().is_none_or(|connection| !connection.holds(&self.at))
    }
}

impl Drop for BufferUse {
    /// Writes what the socket takes, and copies the rest.
    fn drop(&mut self) {
        let Some(connection) = self.connection.upgrade() else { return };
        let mut state = connection.state.lock();
        while connection.handoff.is_none() && state.batch.holds(&self.at) && state.flush(connection.socket()).is_ok() {}
        state.batch.release(&self.at);
        if let Some(handoff) = &connection.handoff {
            handoff.lock().batch.release(&self.at);
        }
    }
}

impl TcpConnection {
    /// `worker` must then run it.
    pub fn new(Socket { stream, tls }: Socket, worker: &Arc<Worker>, inlet: &Inlet) -> io::Result<Arc<Self>> {
        let memory = &inlet.link.memory;
        let handoff = || Mutex::new(Handoff { batch: Batch::new(memory.clone()), unsent: 0, waker: None });
        let (state, handoff) = (Mutex::new(StreamState::new(tls, memory.clone())), inlet.is_relayed().then(handoff));
        Ok(Arc::new(Self { stream: worker.sockets().watch(stream)?, state, handoff, worker: worker.clone() }))
    }

    pub fn socket(&self) -> &TcpStream {
        &self.stream.socket
    }

    pub fn has_own_thread(&self) -> bool {
        self.handoff.is_some()
    }

    pub fn send(&self, header: &Header, body: Body<'_>, protocol: Protocol, is_unhurried: bool) {
        let waker = if let Some(mut handoff) = self.handoff.as_ref().map(Mutex::lock) {
            handoff.batch.push(header, body, protocol, 0);
            handoff.waker.take()
        } else {
            let mut state = self.state.lock();
            state.is_unhurried = is_unhurried;
            state.send(self.socket(), header, body, protocol);
            state.waker.take()
        };
        if let Some(waker) = waker {
            waker.wake();
            self.stream.expect();
        }
    }

    /// What ends the use of the memory at these addresses, which was just sent. `None` if it has all been written.
    pub fn use_of(self: &Arc<Self>, at: Range<usize>) -> Option<BufferUse> {
        (self.has_own_thread() || self.holds(&at)).then(|| BufferUse { connection: Arc::downgrade(self), at })
    }

    fn holds(&self, at: &Range<usize>) -> bool {
        let state = self.state.lock();
        state.batch.holds(at) || self.handoff.as_ref().is_some_and(|handoff| handoff.lock().batch.holds(at))
    }

    /// Sends a last frame, and writes as much as the socket takes without waiting.
    pub fn send_now(&self, header: &Header, body: &[u8]) {
        let mut state = self.state.lock();
        state.send(self.socket(), header, Body::Borrowed(body), Protocol::Inline);
        let _ = state.flush(self.socket());
    }

    /// What the socket has yet to be given.
    pub fn unsent_bytes(&self) -> usize {
        match self.handoff.as_ref().map(Mutex::lock) {
            Some(handoff) => handoff.unsent + handoff.batch.len(),
            None => self.state.lock().batch.len(),
        }
    }

    /// What the socket has been given, and the peer's host has not acknowledged.
    pub fn bytes_under_way(&self) -> usize {
        conga_sys::net::bytes_under_way(self.socket())
    }

    /// Ends the connection's task, without reporting a failure.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }

    pub fn round_trip(&self) -> Option<Duration> {
        conga_sys::net::round_trip(self.socket())
    }

    /// Returns how it failed, if it did.
    pub async fn run(self: Arc<Self>, inlet: Inlet, report: Report) -> Option<io::ErrorKind> {
        let failure = tokio::select! {
            biased;
            () = poll_fn(|context| self.poll_write(context.waker())) => return None,
            failure = self.read(&inlet) => failure,
        };
        let kind = failure.as_ref().ok().map(io::Error::kind);
        report(failure.map_or_else(LaneEnd::Malformed, |error| LaneEnd::Failed(error.to_string())));
        kind
    }

    /// Writes what had to wait, a turn at a time. It is ready once it is closed.
    fn poll_write(&self, waker: &Waker) -> Poll<()> {
        let mut state = self.state.lock();
        if state.closed {
            return Poll::Ready(());
        }
        state.corked = false;
        state.waker.get_or_insert_with(|| waker.clone());
        self.take_handoff(&mut state, waker);
        if !state.is_flushed() {
            let flushed = state.flush(self.socket());
            self.take_handoff(&mut state, waker);
            match flushed {
                Ok(()) if state.is_flushed() => {}
                Ok(()) => self.worker.defer(waker),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.stream.await_room(waker),
                // A failed socket is reported by its reader, which first takes in what the peer last sent.
                Err(_) => {}
            }
        }
        Poll::Pending
    }

    fn take_handoff(&self, state: &mut StreamState, waker: &Waker) {
        if let Some(mut handoff) = self.handoff.as_ref().map(Mutex::lock) {
            state.batch.chunks().append(handoff.batch.chunks());
            (handoff.unsent, handoff.waker) = (state.batch.len(), Some(waker.clone()));
        }
    }

    /// Gives what ended the connection, or fails if the peer breaks the protocol.
    async fn read(&self, inlet: &Inlet) -> conga_core::Result<io::Error> {
        let (mut decoder, is_plain) = (Decoder::<Landing>::new(inlet.limits), !self.state.lock().is_encrypted());
        let mut source = PlaintextReader::new(self);
        let (mut small, mut most, mut taken) = (Vec::new(), SHORT_READ_BYTES, 0);
        loop {
            let turn = turn_bytes(is_plain && !inlet.link.is_hurried());
            let read = poll_fn(|context| {
                let mut placed = None;
                decoder.read_with(|room| {
                    let most = room.len().min(turn + SLACK_BYTES);
                    match placed.insert(source.poll_read(context.waker(), &mut room[..most])) {
                        Poll::Ready(Ok(len)) => *len,
                        _ => 0,
                    }
                });
                small.resize(small.len().max(most), 0);
                match placed {
                    Some(read) => read.map_ok(|len| (len, 0)),
                    None => source.poll_read(context.waker(), &mut small[..most]).map_ok(|len| (len, len)),
                }
            });
            let (len, buffered) = match read.await {
                Ok((0, _)) => return Ok(io::Error::other("the connection ended")),
                Ok(read) => read,
                // A record that does not decrypt counts as a fault of the network, and not of the peer.
                Err(error) => return Ok(error),
            };
            inlet.feed(&mut decoder, &small[..buffered])?;
            most = if buffered == 0 { SHORT_READ_BYTES } else { READ_BYTES.min(most.max(8 * buffered)) };
            // A large frame often ends a call. If the peer's next were read before the caller had sent its own, the two
            // ranks would take turns instead of working at once.
            if buffered == 0 && decoder.is_between_frames() {
                self.stream.pause();
            }
            taken += len;
            if taken >= turn {
                taken = 0;
                self.worker.next_pass().await;
            }
        }
    }
}

/// A connection's incoming bytes, decrypted.
struct PlaintextReader<'a> {
    connection: &'a TcpConnection,
    /// With TLS, the ciphertext that was last received, and how much of it rustls has taken.
    received: Option<(Vec<u8>, usize)>,
    /// rustls may have more plaintext without another read from the socket.
    is_primed: bool,
}

impl<'a> PlaintextReader<'a> {
    fn new(connection: &'a TcpConnection) -> Self {
        let received = connection.state.lock().is_encrypted().then(|| (Vec::with_capacity(2 * READ_BYTES), 0));
        Self { connection, received, is_primed: true }
    }

    fn poll_read(&mut self, waker: &Waker, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let TcpConnection { stream, state, .. } = self.connection;
        let Some((received, used)) = &mut self.received else {
            return stream.poll_read(waker, into.len(), |mut socket| socket.read(into));
        };
        loop {
            if self.is_primed {
                let mut rest = &received[*used..];
                let len = state.lock().decrypt(&mut rest, into)?;
                (*used, self.is_primed) = (received.len() - rest.len(), len == into.len());
                if len > 0 {
                    return Poll::Ready(Ok(len));
                }
            }
            received.clear();
            let (room, flags) = (received.capacity(), rustix::net::RecvFlags::empty());
            let receive =
                |socket: &_| Ok(rustix::net::recv(socket, rustix::buffer::spare_capacity(received), flags)?.0);
            if ready!(stream.poll_read(waker, room, receive))? == 0 {
                return Poll::Ready(Ok(0));
            }
            (*used, self.is_primed) = (0, true);
        }
    }
}
