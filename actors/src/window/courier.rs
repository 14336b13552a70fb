//! Runs a rank's QUIC links to targets on whichever thread waits for them.
//!
//! Handing an operation to the actor's thread, and its reply back, costs as much as the round trip. So the links'
//! tasks belong to no thread: a waiter polls them and the socket itself, and the actor's thread does when nobody has.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncTimer, AsyncUdpSocket, UdpPoller};
use tokio::io::Interest;
use tokio::runtime::Handle;

use super::actor::Vigil;

/// While waiters run the tasks, the actor's thread looks only this often.
const TICK: Duration = Duration::from_millis(1);
/// Enough for a request to pass from its link through QUIC to the socket.
const ROUNDS: usize = 4;

type Task = BoxFuture<'static, ()>;

#[derive(Default)]
struct Signal {
    woken: AtomicBool,
    /// Waiters run the tasks, so the actor's thread is not woken for them.
    attended: AtomicBool,
    thread: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, SeqCst);
        if !self.attended.load(SeqCst) {
            self.thread.wake();
        }
    }
}

pub(super) struct Courier {
    /// `None` once it has stopped.
    tasks: Mutex<Option<FuturesUnordered<Task>>>,
    spawned: Mutex<Vec<Task>>,
    signal: Arc<Signal>,
    /// A waiter has run the tasks since the last tick.
    helped: AtomicBool,
    socket: OnceLock<Arc<Socket>>,
    /// The actor's runtime, which has the timers.
    runtime: Handle,
}

impl Courier {
    pub fn new() -> Arc<Self> {
        let ((spawned, signal, helped, socket), tasks) =
            (Default::default(), Mutex::new(Some(FuturesUnordered::new())));
        Arc::new(Self { tasks, spawned, signal, helped, socket, runtime: Handle::current() })
    }

    pub fn spawn(&self, task: Task) {
        self.spawned.lock().push(task);
        self.signal.wake_by_ref();
    }

    fn turn(&self, tasks: &mut Option<FuturesUnordered<Task>>, receives: bool) {
        let Some(tasks) = tasks else { return };
        let (_timers, waker) = (self.runtime.enter(), Waker::from(self.signal.clone()));
        if let Some(socket) = self.socket.get().filter(|_| receives) {
            socket.drained.store(false, Relaxed);
            socket.reader.wake();
        }
        for _ in (0..ROUNDS).take_while(|_| self.signal.woken.swap(false, SeqCst)) {
            tasks.extend(self.spawned.lock().drain(..));
            while let Poll::Ready(Some(())) = tasks.poll_next_unpin(&mut Context::from_waker(&waker)) {}
        }
    }

    /// For a waiter, which must go on calling it until it has its reply or calls `hand_back`.
    pub fn help(&self) {
        self.helped.store(true, Relaxed);
        if !self.signal.attended.swap(true, SeqCst) {
            self.signal.thread.wake();
        }
        self.tasks.try_lock().iter_mut().for_each(|tasks| self.turn(tasks, true));
    }

    /// Sends what was just queued, which would otherwise wait for the tick.
    pub fn push(&self) {
        if self.signal.attended.load(SeqCst) {
            self.tasks.try_lock().iter_mut().for_each(|tasks| self.turn(tasks, false));
        }
    }

    pub fn hand_back(&self) {
        if self.signal.attended.swap(false, SeqCst) {
            self.signal.thread.wake();
        }
    }

    /// The actor's share of the work. Its tasks end with it, while their timers still work.
    pub async fn run(self: Arc<Self>, vigil: Arc<Vigil>) {
        let stop = Stop(self);
        let (this, signal) = (&*stop.0, &stop.0.signal);
        let socket = this.socket.get().expect("its endpoint has a socket");
        let mut copy = None;
        loop {
            // Only meanwhile is the socket in the thread's poll set, where every reply would wake it.
            let copied = copy.take().map_or_else(|| socket.udp.try_clone(), Ok);
            let Ok(watched) = copied.and_then(tokio::net::UdpSocket::from_std) else {
                // No descriptor is left. The links must go on, so they are polled until there is one.
                this.turn(&mut this.tasks.lock(), true);
                tokio::time::sleep(TICK).await;
                continue;
            };
            poll_fn(|context| {
                signal.thread.register(context.waker());
                if signal.attended.load(SeqCst) {
                    return Poll::Ready(());
                }
                let readable = watched.poll_recv_ready(context).is_ready();
                if readable {
                    // The turn empties the socket, or wakes its own task to.
                    let _ = watched.try_io(Interest::READABLE, || io::Result::<()>::Err(ErrorKind::WouldBlock.into()));
                }
                if readable || signal.woken.load(SeqCst) {
                    this.turn(&mut this.tasks.lock(), readable);
                    vigil.stir();
                    context.waker().wake_by_ref();
                }
                Poll::Pending
            })
            .await;
            copy = watched.into_std().ok();
            while signal.attended.load(SeqCst) {
                let handed_back = poll_fn(|context| {
                    signal.thread.register(context.waker());
                    if signal.attended.load(SeqCst) { Poll::Pending } else { Poll::Ready(()) }
                });
                let _ = tokio::time::timeout(TICK, handed_back).await;
                if !this.helped.swap(false, Relaxed) {
                    signal.attended.store(false, SeqCst);
                }
            }
        }
    }
}

struct Stop(Arc<Courier>);

impl Drop for Stop {
    fn drop(&mut self) {
        let tasks = self.0.tasks.lock().take();
        drop(tasks);
        drop(std::mem::take(&mut *self.0.spawned.lock()));
    }
}

impl std::fmt::Debug for Courier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Courier")
    }
}

impl quinn::Runtime for Courier {
    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        quinn::TokioRuntime.new_timer(at)
    }

    fn spawn(&self, task: Task) {
        self.spawn(task);
    }

    fn wrap_udp_socket(&self, udp: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        let (state, (reader, drained)) = (UdpSocketState::new((&udp).into())?, Default::default());
        Ok(self.socket.get_or_init(|| Arc::new(Socket { udp, state, reader, drained })).clone())
    }
}

/// It asks the kernel itself, since no runtime may be watching it.
#[derive(Debug)]
struct Socket {
    udp: UdpSocket,
    state: UdpSocketState,
    reader: AtomicWaker,
    /// The last read found nothing more, which spares this turn another.
    drained: AtomicBool,
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    /// A datagram that finds the kernel's buffer full is lost, like one that finds a switch's full.
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        match self.state.send((&self.udp).into(), transmit) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            sent => sent,
        }
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.reader.register(context.waker());
        if self.drained.load(Relaxed) {
            return Poll::Pending;
        }
        match self.state.recv((&self.udp).into(), buffers, meta) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            Ok(count) => {
                self.drained.store(count < buffers.len().min(meta.len()), Relaxed);
                Poll::Ready(Ok(count))
            }
            failed => Poll::Ready(failed),
        }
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

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
