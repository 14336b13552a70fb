//! Tagged sends and receives of typed buffers.
//!
//! A short send is buffered at its receiver. A longer one is only offered; the receive that matches it reads
//! the sender's memory, or pulls it in pieces. The actor does the reading, a slice per turn.

mod desk;
mod fetching;
mod leaving;
mod on_device;
mod parts;
mod receiving;
mod sending;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, ready};
use std::time::{Duration, Instant};

use actix::prelude::*;
use conga_core::matching::Pattern;
use conga_core::selection::Route;
use conga_core::wire::{Header, Kind, Priority};
use conga_core::{DataType, Departure, Error, NodeId, Result};
use desk::Desk;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
pub use parts::Parts;

use crate::journal::Journal;
use crate::lanes::{Body, NETWORK_TURNS};
use crate::memory::Memories;
use crate::{Node, Peer};

const TICK: Duration = Duration::from_millis(100);
/// The group of the measurements at start-up, whose leftovers are nobody's loss.
pub(crate) const CALIBRATION: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Send<'a> {
    pub group: u32,
    pub to: &'a Arc<Peer>,
    pub tag: u64,
    pub data_type: DataType,
    pub priority: Option<Priority>,
    pub deadline: Option<Duration>,
    /// In place of the table's choice.
    pub route: Option<Route>,
}

pub struct Receive {
    pub pattern: Pattern,
    /// Those who may send.
    pub members: Arc<[NodeId]>,
    pub data_type: DataType,
    pub deadline: Option<Duration>,
}

/// What a send held.
#[derive(Clone, Copy, Debug)]
pub struct Contents {
    pub from: NodeId,
    pub tag: u64,
    pub data_type: DataType,
    pub bytes: usize,
}

pub struct Transfers {
    desk: Mutex<Desk>,
    /// Gives the actor a turn.
    more: AtomicWaker,
}

impl Transfers {
    pub(crate) fn start(node: Weak<Node>, me: NodeId, memory: Arc<Memories>, journal: Arc<Journal>) -> Arc<Self> {
        let transfers =
            Arc::new(Self { desk: Mutex::new(Desk::new(node, me, memory, journal)), more: AtomicWaker::new() });
        TransferActor(transfers.clone()).start();
        transfers
    }

    #[inline]
    fn drive<R>(&self, change: impl FnOnce(&mut Desk) -> R) -> R {
        let mut desk = self.desk.lock();
        let result = change(&mut desk);
        if desk.has_reading() {
            self.more.wake();
        }
        result
    }

    #[inline]
    fn transfer(self: &Arc<Self>, start: impl FnOnce(&mut Desk) -> Result<u64>) -> Result<Transfer> {
        Ok(Transfer { number: Some(self.drive(start)?), transfers: self.clone(), turns: NETWORK_TURNS })
    }

    #[inline]
    pub fn send(self: &Arc<Self>, send: Send<'_>, parts: Parts) -> Result<Transfer> {
        self.transfer(|desk| desk.send(send, parts))
    }

    pub fn try_send(&self, send: Send<'_>, bytes: &[u8]) -> Result<()> {
        self.drive(|desk| desk.try_send(send, bytes))
    }

    /// With no buffers, it only looks.
    #[inline]
    pub fn post(self: &Arc<Self>, receive: Receive, parts: Option<Parts>) -> Result<Transfer> {
        self.transfer(|desk| desk.post(receive, parts))
    }

    #[inline]
    pub(crate) fn receive(&self, peer: &Arc<Peer>, header: &Header, body: Body<'_>) -> Result<()> {
        self.drive(|desk| match header.kind {
            Kind::Offer => desk.offered(peer, header, body),
            Kind::Pull => desk.pulled(peer, header),
            Kind::Chunk => desk.chunk(peer, header, body),
            _ => desk.done(peer, header, body),
        })
    }

    pub(crate) fn withdrawn(&self, peer: &Arc<Peer>, send: u64) {
        self.drive(|desk| desk.withdrawn(peer, send));
    }

    pub(crate) fn awaited(&self, peer: &Arc<Peer>) {
        self.drive(|desk| desk.review(peer));
    }

    pub(crate) fn left(&self, peer: &Arc<Peer>, sends: u64) {
        self.drive(|desk| {
            desk.partner(peer).their_sends = Some(sends);
            desk.review(peer);
        });
    }

    pub(crate) fn tallied(&self, peer: &Arc<Peer>, unreceived: u64) {
        self.drive(|desk| desk.tallied(peer, unreceived));
    }

    pub(crate) fn lose(&self, peer: &Arc<Peer>, how: &Departure) {
        self.drive(|desk| desk.lose(peer, how));
    }

    pub(crate) fn end_calibration(&self) {
        self.drive(Desk::end_calibration);
    }

    /// Takes no more calls. Resolves once every rank that was sent to has left too, and fails if one of them
    /// never received something.
    pub(crate) async fn leave(&self) -> Result<()> {
        self.drive(Desk::leave);
        poll_fn(|context| self.desk.lock().poll_tallies(context.waker())).await
    }

    pub(crate) fn shut_down(&self, error: &Error) {
        self.drive(|desk| desk.shut_down(error));
    }
}

/// Resolves to a transfer's buffers. Dropping it earlier takes the send or the receive back.
pub struct Transfer {
    transfers: Arc<Transfers>,
    number: Option<u64>,
    /// How many turns the network lanes' tasks get before the user has the result.
    turns: u8,
}

impl Future for Transfer {
    type Output = Result<(Parts, Contents)>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self { transfers, number, turns } = &mut *self;
        let waiting = number.expect("a transfer is not polled after its result");
        if !transfers.desk.lock().has_ended(waiting) {
            crate::poller::look_ahead();
        }
        let outcome = ready!(transfers.desk.lock().poll(waiting, turns, context.waker()));
        *number = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.transfers.drive(|desk| desk.cancel(number));
        }
    }
}

struct TransferActor(Arc<Transfers>);

impl Actor for TransferActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(TICK, |actor, _| actor.0.drive(|desk| desk.tick(Instant::now())));
        let transfers = self.0.clone();
        actix::spawn(poll_fn(move |context| {
            transfers.more.register(context.waker());
            transfers.drive(Desk::read_a_slice);
            Poll::<()>::Pending
        }));
    }
}
