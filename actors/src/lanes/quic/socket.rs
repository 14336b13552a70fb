//! A UDP socket for quinn that answers the poller's prompts, and spends no system call on finding itself empty.

use std::fmt;
use std::io::{self, ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, UdpPoller};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::poller::Prompt;

#[derive(Debug)]
pub(super) struct Socket {
    udp: UdpSocket,
    state: UdpSocketState,
    prompt: Arc<Prompt>,
}

impl Socket {
    pub fn new(udp: std::net::UdpSocket) -> io::Result<Self> {
        let state = UdpSocketState::new((&udp).into())?;
        Ok(Self { udp: UdpSocket::from_std(udp)?, state, prompt: Arc::default() })
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writable { socket: self, waiting: None })
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let sent = self.udp.try_io(Interest::WRITABLE, || self.state.send((&self.udp).into(), transmit));
        self.prompt.expect(false);
        sent
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut count = 0;
        if self.prompt.is_due(context.waker()) {
            count = self.state.recv((&self.udp).into(), &mut buffers[..1], meta).unwrap_or(0);
        }
        while count == 0 {
            ready!(self.udp.poll_recv_ready(context))?;
            // As in quinn's own socket, errors are ignored: they tell of some earlier datagram.
            let _ = self.udp.try_io(Interest::READABLE, || {
                count = self.state.recv((&self.udp).into(), buffers, meta)?;
                if count < buffers.len().min(meta.len()) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
        }
        self.prompt.expect(true);
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.udp.local_addr()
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

type Waiting = Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>;

/// Each connection has its own, since tokio's `poll_send_ready` wakes only the latest caller.
struct Writable {
    socket: Arc<Socket>,
    waiting: Option<Waiting>,
}

impl UdpPoller for Writable {
    fn poll_writable(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, waiting } = &mut *self;
        if socket.udp.try_io(Interest::WRITABLE, || Ok(())).is_err() {
            let wait = |socket: Arc<Socket>| -> Waiting { Box::pin(async move { socket.udp.writable().await }) };
            ready!(waiting.get_or_insert_with(|| wait(socket.clone())).as_mut().poll(context))?;
        }
        *waiting = None;
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for Writable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Writable")
    }
}
