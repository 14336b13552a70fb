//! QUIC. Each priority has a stream in each direction, and small frames are written in batches.

pub mod endpoint;
mod socket;

use std::future::poll_fn;
use std::io;
use std::net::UdpSocket;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use conga_core::limits::{MOST_WINDOW, SLICE_BYTES};
use conga_core::selection::{Lane, Protocol};
use conga_core::wire::{Decoder, Header, Priority};
use conga_core::{Departure, NodeId, Result};
use endpoint::Purpose;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use quinn::{Connection, ConnectionError, Incoming, RecvStream, SendStream, WriteError, Written};
use socket::OnWorker;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::batch::Batch;
use super::{Call, Calls, Connecting, Dial, Endpoint, Router};
use crate::lane::{LaneEnd, Opened, Report, Writer, Wrote};
use crate::net::accept_each;
use crate::net::handshakes::{HandshakePermit, persist};
use crate::{Body, Inlet, Link, Transport, Worker};

/// quinn counts a chunk against the send window until all of it is acknowledged.
const CHUNK_BYTES: usize = 32 << 10;

pub(super) struct QuicEndpoint {
    transport: Arc<Transport>,
    endpoint: quinn::Endpoint,
    route: Router,
}

impl QuicEndpoint {
    pub fn listen(transport: &Arc<Transport>, socket: UdpSocket, calls: Calls) -> io::Result<Self> {
        let runtime = OnWorker { worker: transport.worker.clone(), timers: tokio::runtime::Handle::current() };
        let endpoint = endpoint::open_on(Arc::new(runtime), socket, &transport.settings.key, &Purpose::Data)?;
        let (listener, route) = (endpoint.clone(), calls.route.clone());
        let accept = async move || match listener.accept().await {
            Some(incoming) => Ok(incoming),
            None => std::future::pending().await,
        };
        let greet = async move |incoming, permit: HandshakePermit| {
            calls.announce(permit.limit(greet(incoming, calls.transport.worker.clone())).await).await;
        };
        tokio::task::spawn_local(accept_each(transport.id(), accept, greet));
        Ok(Self { transport: transport.clone(), endpoint, route })
    }
}

async fn greet(incoming: Incoming, worker: Arc<Worker>) -> io::Result<Call> {
    let connection = incoming.await?;
    let (mut send, mut receive) = connection.accept_bi().await?;
    let (from, epoch) = (NodeId(receive.read_u32().await?), receive.read_u32().await?);
    Ok(Call::new(from, Lane::Quic, epoch, async move |is_taken: bool| {
        send.write_u8(is_taken.into()).await?;
        if !is_taken {
            // Dropping the connection now could discard the answer.
            connection.closed().await;
        }
        Ok(is_taken.then(|| ready(connection, worker)))
    }))
}

impl Endpoint for QuicEndpoint {
    fn dial(&self, dial: Dial) -> Connecting {
        let (transport, endpoint, route) = (self.transport.clone(), self.endpoint.clone(), self.route.clone());
        let dialling = async move {
            let (address, from) = dial.address(&route, transport.member(dial.to).data.quic_port, "UDP").await?;
            let call = || async {
                let connection = endpoint::connect(&endpoint, address).await?;
                let (mut send, mut receive) = connection.open_bi().await?;
                send.write_all(&[from.0.to_be_bytes(), dial.epoch.to_be_bytes()].concat()).await?;
                io::Result::Ok((receive.read_u8().await? != 0).then(|| ready(connection, transport.worker.clone())))
            };
            persist(|| async {
                match call().await {
                    Err(error) if endpoint::was_dropped(&error) => Ok(Err(error)),
                    // Only `TimedOut` tells the caller that a later attempt may succeed.
                    Err(error) if endpoint::connection_error(&error) == Some(&ConnectionError::TimedOut) => Err(
                        io::Error::new(io::ErrorKind::TimedOut, format!("UDP port {} does not answer", address.port())),
                    ),
                    called => called.map(Ok),
                }
            })
            .await
        };
        dialling.boxed_local()
    }

    fn close(&self, how: &Departure) -> LocalBoxFuture<'static, ()> {
        let (endpoint, how) = (self.endpoint.clone(), how.clone());
        async move { endpoint::close(&endpoint, &how).await }.boxed_local()
    }
}

fn ready(connection: Connection, worker: Arc<Worker>) -> super::Connection {
    Box::new(move |inlet: Inlet, report: Report| {
        let window = Arc::new(SendWindow { link: inlet.link.clone(), bytes: 0.into(), overdrafts: Default::default() });
        let streams = Priority::ALL.map(|priority| {
            let batch = Batch::new(inlet.link.memory.clone());
            let outgoing = Arc::new(Mutex::new(Outgoing { batch, waker: None, closed: false }));
            worker.spawn(write_stream(connection.clone(), priority, outgoing.clone(), window.clone()).map(drop));
            outgoing
        });
        worker.spawn(read_streams(connection.clone(), inlet, report, worker.clone()));
        let writer = Box::new(QuicWriter { connection, streams });
        Ok(Opened { capabilities: Lane::Quic.capabilities(), writer, reader: None, neighbour: None })
    })
}

struct Outgoing {
    batch: Batch,
    waker: Option<Waker>,
    closed: bool,
}

impl Outgoing {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// It is never full: credits bound what is given to it.
struct QuicWriter {
    connection: Connection,
    streams: [Arc<Mutex<Outgoing>>; 3],
}

impl Writer for QuicWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote {
        let mut outgoing = self.streams[header.priority as usize].lock();
        outgoing.batch.push(header, body.take(), protocol, 0);
        outgoing.wake();
        Wrote::All
    }

    fn round_trip(&self) -> Option<Duration> {
        Some(self.connection.min_rtt())
    }

    fn say_goodbye(&mut self, how: &Departure) {
        let (code, reason) = endpoint::goodbye(how);
        self.connection.close(code, reason);
    }
}

impl Drop for QuicWriter {
    fn drop(&mut self) {
        self.connection.close(endpoint::DROPPED.into(), b"");
        for mut outgoing in self.streams.iter().map(|outgoing| outgoing.lock()) {
            outgoing.closed = true;
            outgoing.wake();
        }
    }
}

/// Limits a connection's unacknowledged bytes. An urgent packet queues behind all of them, so the limit is no more than
/// the path needs. The streams share it, and only the thread that holds the worker uses it.
struct SendWindow {
    link: Arc<Link>,
    bytes: AtomicUsize,
    /// What each urgent stream has written beyond it since any write last fitted.
    overdrafts: [AtomicUsize; 2],
}

impl SendWindow {
    fn set(&self, connection: &Connection, extra: usize) {
        let bytes = self.link.window() / 2 + extra;
        if self.bytes.swap(bytes, Relaxed) != bytes {
            connection.set_send_window(bytes as u64);
        }
    }

    /// An urgent stream does not wait for bulk that has filled the window. One that has overdrawn it by a slice does,
    /// or it would starve the bulk.
    fn poll_write(
        &self,
        (connection, stream): (&Connection, &mut SendStream),
        chunks: &mut [Bytes],
        class: Priority,
        context: &mut Context<'_>,
    ) -> Poll<Result<Written, WriteError>> {
        let mut write = |extra| {
            self.set(connection, extra);
            pin!(stream.write_chunks(chunks)).poll(context)
        };
        if let Poll::Ready(written) = write(0) {
            self.overdrafts.iter().for_each(|overdraft| overdraft.store(0, Relaxed));
            return Poll::Ready(written);
        } else if self.is_overdrawn(class) {
            return Poll::Pending;
        }
        let written = write(MOST_WINDOW);
        self.set(connection, 0);
        if let Poll::Ready(Ok(written)) = &written {
            self.overdrafts[class as usize].fetch_add(written.bytes, Relaxed);
        }
        written
    }

    fn is_overdrawn(&self, class: Priority) -> bool {
        class == Priority::Bulk || self.overdrafts[class as usize].load(Relaxed) >= SLICE_BYTES
    }
}

/// Ends quietly when the connection does, which its reader reports.
async fn write_stream(
    connection: Connection,
    class: Priority,
    outgoing: Arc<Mutex<Outgoing>>,
    window: Arc<SendWindow>,
) -> Option<()> {
    let mut stream = connection.open_uni().await.ok()?;
    let (mut chunks, mut current) = (Vec::new(), None);
    loop {
        poll_fn(|context| {
            let mut outgoing = outgoing.lock();
            if outgoing.batch.is_empty() && !outgoing.closed {
                outgoing.waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            for mut chunk in outgoing.batch.chunks().drain(..) {
                while chunk.len() > CHUNK_BYTES {
                    chunks.push(chunk.split_to(CHUNK_BYTES));
                }
                chunks.push(chunk);
            }
            Poll::Ready((!outgoing.closed).then_some(()))
        })
        .await?;
        // quinn's priorities are strict, so a class that floods takes turns with Bulk rather than starve it.
        let floods = chunks.iter().map(Bytes::len).sum::<usize>() > SLICE_BYTES || window.is_overdrawn(class);
        let priority = if floods { Priority::Bulk } else { class };
        if current.replace(priority) != Some(priority) {
            stream.set_priority(-(priority as i32)).ok()?;
        }
        let mut rest = &mut chunks[..];
        while !rest.is_empty() {
            let written = poll_fn(|context| window.poll_write((&connection, &mut stream), rest, priority, context));
            let done = written.await.ok()?.chunks;
            rest = &mut rest[done..];
        }
        chunks.clear();
    }
}

async fn read_streams(connection: Connection, inlet: Inlet, report: Report, worker: Arc<Worker>) {
    let error = loop {
        let stream = match connection.accept_uni().await {
            Ok(stream) => stream,
            Err(ConnectionError::LocallyClosed) => return,
            Err(error) => break error,
        };
        let (own, inlet, report) = (worker.clone(), inlet.clone(), report.clone());
        worker.spawn(async move {
            if let Err(error) = read_stream(&own, &inlet, stream).await {
                report(LaneEnd::Malformed(error));
            }
        });
    };
    report(endpoint::goodbye_of(&error).map_or_else(|| LaneEnd::Failed(error.to_string()), LaneEnd::Goodbye));
}

/// Fails only if the peer breaks the protocol.
async fn read_stream(worker: &Worker, inlet: &Inlet, mut stream: RecvStream) -> Result<()> {
    let mut decoder = Decoder::new(inlet.limits);
    let (mut chunks, mut taken) = ([const { Bytes::new() }; 16], 0);
    while let Ok(Some(count)) = stream.read_chunks(&mut chunks).await {
        for chunk in chunks[..count].iter_mut().map(std::mem::take) {
            inlet.feed(&mut decoder, &chunk)?;
            taken += chunk.len();
        }
        if taken >= SLICE_BYTES {
            taken = 0;
            worker.next_pass().await;
        }
    }
    Ok(())
}
