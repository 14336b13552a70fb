//! Tagged sends and receives of typed buffers.
//!
//! A short send is buffered at its receiver. A longer one is only offered; the receive that matches it reads
//! the sender's memory, or pulls it in pieces. The actor does the reading, a slice per turn.
//!
//! A send that has arrived is *kept* for a receive, *taken* by one, and *consumed* only when that receive's future gives
//! its result. Dropping the future at any earlier moment makes it kept again, in its old place. A kept send that no
//! receive can take any more is *discarded*, and its sender hears of that.
//!
//! The desk is locked before the table of groups and before an outbox.

mod desk;
mod fetching;
mod leaving;
mod on_device;
mod parts;
mod receiving;
mod sending;
mod steps;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll};
use std::time::Duration;

use actix::prelude::*;
use conga_core::matching::Pattern;
use conga_core::selection::Route;
use conga_core::wire::{Header, Kind, Priority};
use conga_core::{DataType, Departure, Error, NodeId, Result};
use desk::Desk;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
pub use parts::Parts;
pub use steps::Step;

use crate::journal::Journal;
use crate::lanes::{Body, NETWORK_TURNS};
use crate::memory::Memories;
use crate::waits::{Timer, Waits};
use crate::{Node, Peer};

const TICK: Duration = Duration::from_millis(100);
/// Set in a group's number for Conga's own sends on it, which no receive of the user's matches.
pub const INTERNAL: u32 = 1 << 31;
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
    /// The number of its [`Step`], or 0.
    pub step: u64,
    /// It waits for its receive however short it is, and so can be taken back.
    pub is_synchronous: bool,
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
    waits: Arc<Waits>,
    /// Gives the actor a turn.
    more: AtomicWaker,
}

impl Transfers {
    pub(crate) fn start(
        node: Weak<Node>,
        me: NodeId,
        memory: Arc<Memories>,
        journal: Arc<Journal>,
        waits: Arc<Waits>,
    ) -> Arc<Self> {
        let transfers =
            Arc::new(Self { desk: Mutex::new(Desk::new(node, me, memory, journal)), waits, more: AtomicWaker::new() });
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
    fn transfer(
        self: &Arc<Self>,
        deadline: Option<Duration>,
        start: impl FnOnce(&mut Desk) -> Result<u64>,
    ) -> Result<Transfer> {
        let (number, deadline) =
            self.drive(|desk| start(desk).map(|number| (number, deadline.filter(|_| desk.outcome(number).is_none()))))?;
        Ok(Transfer {
            number: Some(number),
            transfers: self.clone(),
            timer: self.waits.timer(deadline),
            turns: NETWORK_TURNS,
        })
    }

    #[inline]
    pub fn send(self: &Arc<Self>, send: Send<'_>, parts: Parts) -> Result<Transfer> {
        self.transfer(send.deadline, |desk| desk.send(send, parts))
    }

    pub fn try_send(&self, send: Send<'_>, bytes: &[u8]) -> Result<()> {
        self.drive(|desk| desk.try_send(send, bytes))
    }

    /// With no buffers, it only looks.
    #[inline]
    pub fn post(self: &Arc<Self>, receive: Receive, parts: Option<Parts>) -> Result<Transfer> {
        self.transfer(receive.deadline, |desk| desk.post(receive, parts))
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

    /// Whether the peer is known to have returned from main while this rank has not. The first call only asks it.
    pub fn has_left(&self, peer: &Arc<Peer>) -> bool {
        self.drive(|desk| desk.closed.is_none() && desk.has_left(peer))
    }

    pub(crate) fn end_group(&self, group: u32) {
        self.drive(|desk| desk.end_group(group));
    }

    pub(crate) fn census(&self) -> [(&'static str, usize); 3] {
        self.desk.lock().census()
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
    timer: Timer,
    /// How many turns the network lanes' tasks get before the user has the result.
    turns: u8,
}

impl Transfer {
    /// As `poll`, but a result is left where dropping the future does not lose it.
    pub fn poll_failure(&mut self, context: &mut task::Context<'_>) -> Poll<Error> {
        self.poll_with(context, true).map(|outcome| outcome.err().expect("a result is not taken"))
    }

    #[inline]
    fn poll_with(&mut self, context: &mut task::Context<'_>, only_failure: bool) -> Poll<Result<(Parts, Contents)>> {
        let Self { transfers, number, timer, turns } = self;
        let waiting = number.expect("a transfer is not polled after its result");
        loop {
            let mut desk = transfers.desk.lock();
            if only_failure && desk.outcome(waiting) == Some(true) {
                return Poll::Pending;
            }
            if let Poll::Ready(outcome) = desk.poll(waiting, turns, context.waker()) {
                *number = None;
                return Poll::Ready(outcome);
            }
            // It only gives the lanes their turns.
            if desk.outcome(waiting).is_some() {
                return Poll::Pending;
            }
            drop(desk);
            let describe = || transfers.desk.lock().describe(waiting);
            let Poll::Ready(late) = timer.poll(&transfers.waits, context.waker(), describe) else {
                return Poll::Pending;
            };
            transfers.drive(|desk| desk.fail(waiting, late));
        }
    }
}

impl Future for Transfer {
    type Output = Result<(Parts, Contents)>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if self.number.is_some_and(|number| self.transfers.desk.lock().outcome(number).is_none()) {
            crate::poller::look_ahead();
        }
        self.poll_with(context, false)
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
        context.run_interval(TICK, |actor, _| actor.0.drive(Desk::tick));
        let transfers = self.0.clone();
        actix::spawn(poll_fn(move |context| {
            transfers.more.register(context.waker());
            transfers.drive(Desk::read_a_slice);
            Poll::<()>::Pending
        }));
    }
}
