//! One stream each way on quinn, with the lane's settings. The runtime does nothing but poll quinn's tasks in a loop.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use conga_core::limits::FAR_PIECE;
use conga_transport::Key;
use conga_transport::lanes::quic::endpoint::{self, Purpose};
use futures::future::{BoxFuture, try_join};
use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncTimer, AsyncUdpSocket, Endpoint, RecvStream, Runtime, SendStream, UdpPoller};

use crate::Pipe;

#[derive(Default)]
struct Tasks {
    spawned: Mutex<Vec<BoxFuture<'static, ()>>>,
    running: Mutex<Vec<BoxFuture<'static, ()>>>,
}

impl Tasks {
    fn poll(&self) {
        let mut running = self.running.lock();
        running.append(&mut self.spawned.lock());
        running.retain_mut(|task| task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }
}

/// Polls the runtimes until `future` is ready.
fn finish<T>(runtimes: &[Arc<Tasks>], future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
        runtimes.iter().for_each(|tasks| tasks.poll());
    }
}

impl std::fmt::Debug for Tasks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Tasks")
    }
}

impl Runtime for Tasks {
    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(Timer(at))
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.spawned.lock().push(task);
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        Ok(Arc::new(Udp { state: UdpSocketState::new((&socket).into())?, socket, has_read: Mutex::default() }))
    }
}

#[derive(Debug)]
struct Timer(Instant);

impl AsyncTimer for Timer {
    fn reset(mut self: Pin<&mut Self>, at: Instant) {
        self.0 = at;
    }

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        if Instant::now() < self.0 { Poll::Pending } else { Poll::Ready(()) }
    }
}

#[derive(Debug)]
struct Udp {
    socket: UdpSocket,
    state: UdpSocketState,
    /// quinn reads until it is told to wait, and finding the socket empty would take another system call.
    has_read: Mutex<bool>,
}

impl AsyncUdpSocket for Udp {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.state.send((&self.socket).into(), transmit)
    }

    fn poll_recv(
        &self,
        _: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut has_read = self.has_read.lock();
        if std::mem::take(&mut *has_read) {
            return Poll::Pending;
        }
        match self.state.recv((&self.socket).into(), buffers, meta) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            read => {
                *has_read = true;
                Poll::Ready(read)
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.state.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

struct Streams {
    tasks: Arc<Tasks>,
    send: SendStream,
    receive: RecvStream,
    _endpoint: Endpoint,
}

impl Pipe for Streams {
    fn exchange(&mut self, out: &[u8], into: &mut [u8]) {
        finish(std::slice::from_ref(&self.tasks), async {
            self.send.write_all(out).await.expect("loopback does not fail");
            // It is sent even if the peer's bytes are here already.
            futures::pending!();
            self.receive.read_exact(into).await.expect("loopback does not fail");
        });
    }

    fn piece_bytes(&self) -> usize {
        FAR_PIECE
    }
}

pub fn pair() -> [Box<dyn Pipe>; 2] {
    let runtimes = [(); 2].map(|()| Arc::<Tasks>::default());
    let open = |tasks: &Arc<Tasks>| {
        endpoint::open_on(
            tasks.clone(),
            UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?,
            &Key::new("floors"),
            &Purpose::Data,
        )
    };
    let connect = async {
        let (client, server) = (open(&runtimes[0])?, open(&runtimes[1])?);
        let dial = async {
            let (mut send, receive) = endpoint::connect(&client, server.local_addr()?).await?.open_bi().await?;
            // The peer learns of a stream from its first byte.
            send.write_all(&[0]).await?;
            io::Result::Ok((send, receive))
        };
        let accept = async {
            let (send, mut receive) = server.accept().await.expect("it is open").await?.accept_bi().await?;
            receive.read_exact(&mut [0]).await.map_err(io::Error::other)?;
            Ok((send, receive))
        };
        let (dialled, accepted) = try_join(dial, accept).await?;
        io::Result::Ok([(&runtimes[0], dialled, client), (&runtimes[1], accepted, server)])
    };
    let ends = finish(&runtimes, connect).expect("loopback is up");
    ends.map(|(tasks, (send, receive), _endpoint)| {
        Box::new(Streams { tasks: tasks.clone(), send, receive, _endpoint }) as _
    })
}
