//! The `fabric` lane: RDMA through libfabric, which is loaded at run time.
//!
//! Each priority's frames are a stream, which is copied through registered packets. A frame that goes zero-copy is
//! *lent* instead: a packet says where its body is, and the peer reads it. Either side may find that it cannot register
//! the memory, and the frame then goes in the stream after all. The link puts the two kinds back in order.

mod abi;
mod cards;
mod channel;
mod fetching;
mod handshake;
mod library;
mod monitor;
mod object;
mod one_sided;
mod packet;
mod queue_pair;
mod reader;
mod regions;
mod sending;
mod session;

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
pub use cards::Cards;
use conga_core::Departure;
use conga_core::selection::{Capabilities, Lane, Protocol};
use conga_core::wire::{Decoder, Header, encode};
use handshake::FabricEndpoint;
use reader::FabricReader;
use rustix::net::SendFlags;
use session::{BufferUse, DROPPED, Session, State, Use};
use tokio::net::{TcpListener, TcpStream};

use super::{Calls, Connection, Endpoint};
use crate::lane::{CardAccess, Opened, RemoteMemory, Report, Writer, Wrote};
use crate::{Body, Inlet, Settings, Transport};

pub(super) fn listen(listener: TcpListener, cards: Cards, calls: Calls) -> Rc<dyn Endpoint> {
    Rc::new(FabricEndpoint::listen(listener, cards, calls))
}

/// A peer that is merely stopped looks the same as a broken fabric, so the lane waits for as long as membership does.
fn stall_time(settings: &Settings) -> Duration {
    settings.silence.unwrap_or(Duration::MAX).clamp(Duration::from_secs(4), Duration::from_secs(60))
}

/// It is never full: credits bound what is given to it.
struct FabricWriter {
    session: Arc<Session>,
    control: Arc<TcpStream>,
    /// The session's `signs_of_life` at the last tick, and for how many ticks a busy session has shown no more.
    seen: u64,
    stalled_ticks: u64,
    patience: Duration,
}

fn ready(session: Arc<Session>, control: TcpStream, transport: Arc<Transport>) -> Connection {
    Box::new(move |inlet: Inlet, report: Report| {
        let (control, worker, flushed) = (Arc::new(control), &transport.worker, session.clone());
        let open = session.look(|State { channel, .. }| (channel.buffers.clone(), channel.pair.may_read));
        let (buffers, has_rdma) = open.ok_or(std::io::ErrorKind::ConnectionAborted)?;
        tokio::task::spawn_local(monitor::run(session.clone(), control.clone(), worker.signal.clone(), report));
        worker.spawn(poll_fn(move |context| {
            flushed.attempt(|state| {
                state.flusher.get_or_insert_with(|| context.waker().clone());
                state.sending.is_corked = false;
                state.sending.pump(&mut state.channel)
            });
            if flushed.has_failed() { Poll::Ready(()) } else { Poll::Pending }
        }));
        let (decoders, signal) = (std::array::from_fn(|_| Decoder::new(inlet.limits)), worker.signal.clone());
        let reader = Box::new(FabricReader { session: session.clone(), buffers, inlet, decoders, signal });
        let writer =
            FabricWriter { session, control, seen: 0, stalled_ticks: 0, patience: stall_time(&transport.settings) };
        Ok(Opened {
            capabilities: Capabilities { has_rdma, ..Lane::Fabric.capabilities() },
            writer: Box::new(writer),
            reader: Some(reader),
            neighbour: None,
        })
    })
}

impl FabricWriter {
    #[inline]
    fn send<R>(&self, send: impl FnOnce(&mut State) -> std::io::Result<R>) -> Option<R> {
        self.session.attempt(|state| {
            let sent = send(state);
            // The worker then also lets the provider work.
            if let Some(flusher) = state.flusher.take() {
                flusher.wake();
            }
            sent
        })
    }
}

impl Writer for FabricWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote {
        self.send(|State { sending, channel, .. }| match (body.take(), protocol) {
            (Body::Rope(parts), Protocol::ZeroCopy) => sending.lend(channel, header, parts, false).map(drop),
            (body, _) => sending.copy(channel, header, body, protocol),
        });
        Wrote::All
    }

    fn writes_at_once(&self) -> bool {
        true
    }

    unsafe fn write_held(&mut self, header: &Header, bytes: &[u8], protocol: Protocol) -> Option<Box<dyn CardAccess>> {
        if protocol != Protocol::ZeroCopy {
            self.write(header, &mut Body::Borrowed(bytes), protocol);
            return None;
        }
        // SAFETY: they last until the result is dropped, which ends the loan, and nothing else keeps them.
        let parts = vec![Bytes::from_static(unsafe { &*std::ptr::from_ref(bytes) })];
        let loan = self.send(|state| state.sending.lend(&mut state.channel, header, parts, true));
        if loan.is_none() {
            self.session.give_up("it failed while it lent a call's buffer");
        }
        Some(Box::new(BufferUse { session: self.session.clone(), kind: Use::Lent(loan??) }))
    }

    fn remote_memory(&self) -> Option<Arc<dyn RemoteMemory>> {
        Some(self.session.clone())
    }

    fn tick(&mut self, _: bool) {
        let waiting = self.send(|state| {
            state.channel.tick();
            state.pump()?;
            Ok((state.is_busy() || state.channel.awaits_credit()).then_some(state.signs_of_life))
        });
        let is_stalled = waiting.flatten().is_some_and(|signs| std::mem::replace(&mut self.seen, signs) == signs);
        self.stalled_ticks = if is_stalled { self.stalled_ticks + 1 } else { 0 };
        if self.stalled_ticks > self.patience.as_secs() {
            self.session.fail(format!("nothing came back for {:?}", self.patience));
        }
    }

    /// The goodbye goes over TCP, since the kernel delivers it even if this process exits, and a provider may not.
    fn say_goodbye(&mut self, how: &Departure) {
        self.session.attempt(State::pump);
        let said = encode(how);
        let said = [&(said.len() as u32).to_be_bytes()[..], &said].concat();
        let _ = rustix::net::send(&*self.control, &said, SendFlags::DONTWAIT | conga_sys::net::NO_SIGNAL);
    }
}

impl Drop for FabricWriter {
    fn drop(&mut self) {
        self.session.give_up(DROPPED);
    }
}
