//! Runs quinn on the worker, so that whichever thread drives that also drives QUIC.

use std::fmt;
use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Instant;

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, UdpPoller};
use tokio::runtime::Handle;
use tokio::time::Sleep;

use crate::Worker;
use crate::worker::Watched;

/// Less than any path carries in a datagram, so one that is shorter is not part of a longer message.
const SHORT_BYTES: usize = 1024;

pub(super) struct OnWorker {
    pub worker: Arc<Worker>,
    /// The helper's runtime.
    pub timers: Handle,
}

impl fmt::Debug for OnWorker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnWorker")
    }
}

impl Runtime for OnWorker {
    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        let _entered = self.timers.enter();
        Box::pin(LazyTimer { at, sleep: Box::pin(tokio::time::sleep_until(at.into())) })
    }

    fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        self.worker.spawn(task);
    }

    fn wrap_udp_socket(&self, udp: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        let state = UdpSocketState::new((&udp).into())?;
        Ok(Arc::new(WatchedUdp {
            udp: self.worker.sockets().watch(udp)?,
            state,
            is_full: false.into(),
            was_short: false.into(),
            awaits_answer: false.into(),
        }))
    }
}

/// quinn moves its timer with every packet. The helper thread's is moved only if it would otherwise fire too late.
#[derive(Debug)]
struct LazyTimer {
    at: Instant,
    sleep: Pin<Box<Sleep>>,
}

impl AsyncTimer for LazyTimer {
    fn reset(mut self: Pin<&mut Self>, at: Instant) {
        self.at = at;
        if at < self.sleep.deadline().into_std() {
            self.sleep.as_mut().reset(at.into());
        }
    }

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Self { at, sleep } = &mut *self;
        while Future::poll(sleep.as_mut(), context).is_ready() {
            if sleep.deadline().into_std() >= *at {
                return Poll::Ready(());
            }
            sleep.as_mut().reset((*at).into());
        }
        Poll::Pending
    }
}

#[derive(Debug)]
struct WatchedUdp {
    udp: Watched<UdpSocket>,
    state: UdpSocketState,
    /// The last send found no room.
    is_full: AtomicBool,
    /// The last read gave one short datagram.
    was_short: AtomicBool,
    /// Something was sent after such a read.
    awaits_answer: AtomicBool,
}

impl AsyncUdpSocket for WatchedUdp {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writable(self))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let sent = self.state.send((&self.udp.socket).into(), transmit);
        self.is_full.store(sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock), Relaxed);
        self.awaits_answer.store(self.was_short.load(Relaxed), Relaxed);
        self.udp.expect();
        sent
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        // Looking for a second datagram would hold up an answer, so that is left for the next pass.
        let is_answer = self.awaits_answer.load(Relaxed);
        let room = if is_answer { 1 } else { buffers.len().min(meta.len()) };
        let read = |udp: &UdpSocket| self.state.recv(udp.into(), &mut buffers[..room], &mut meta[..room]);
        match self.udp.poll_read(context.waker(), room, read) {
            Poll::Ready(Ok(count)) => {
                self.was_short.store(count == 1 && meta[0].len < SHORT_BYTES, Relaxed);
                self.awaits_answer.store(false, Relaxed);
                if is_answer {
                    self.udp.pause();
                }
                Poll::Ready(Ok(count))
            }
            // As in quinn's own socket, errors are ignored: they tell of some earlier datagram. The task is woken to
            // read again, since a loop here would hold the worker for as long as an error lasted.
            Poll::Ready(Err(_)) => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Poll::Pending => Poll::Pending,
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.udp.socket.local_addr()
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
struct Writable(Arc<WatchedUdp>);

impl UdpPoller for Writable {
    /// A false `Ready` is harmless, since it only lets a connection try to send again.
    fn poll_writable(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.0.is_full.load(Relaxed) && self.0.is_full.swap(false, Relaxed) {
            self.0.udp.await_room(context.waker());
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }
}
