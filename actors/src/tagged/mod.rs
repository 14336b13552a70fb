//! Tagged sends and receives of typed buffers.
//!
//! A short send is buffered at its receiver. A longer one is only offered; the receive that matches it reads
//! the sender's memory, or pulls it in pieces. The worker does the reading, a slice per turn.
//!
//! A send that has arrived is *kept* for a receive, *taken* by one, and *consumed* only when that receive's future
//! gives its result. Dropping the future at any earlier moment makes it kept again, in its old place. A kept send that
//! no receive can take any more is *discarded*, and its sender hears of that.
//!
//! The matcher is locked before the table of groups and before a link.

mod fetching;
mod leaving;
mod matcher;
mod on_device;
mod parts;
mod receiving;
mod sending;
mod steps;

use std::future::poll_fn;
use std::num::NonZeroU64;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker, ready};
use std::time::Duration;

use actix::prelude::*;
use conga_core::matching::Pattern;
use conga_core::selection::Route;
use conga_core::wire::{Header, Kind, Priority};
use conga_core::{ElementCode, Error, NodeId, Result};
use conga_transport::waits::Timer;
use conga_transport::{Body, BriefLock, Link, Place, Wait, Worker};
use futures::task::AtomicWaker;
use matcher::TagMatcher;
pub use parts::Parts;
pub use steps::Step;

use crate::collective::{Groups, INTERNAL};
use crate::services::{News, PeerEvent, Services};

const TICK: Duration = Duration::from_millis(100);
/// The group of the measurements at start-up. Its sends that are never received do not count as lost.
pub(crate) const CALIBRATION: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Send<'a> {
    pub group: u32,
    pub to: &'a Arc<Link>,
    pub tag: u64,
    pub element: ElementCode,
    pub priority: Option<Priority>,
    pub deadline: Option<Duration>,
    /// The number of its [`Step`], or 0.
    pub step: u64,
    /// It waits for its receive however short it is, and so can be taken back.
    pub is_synchronous: bool,
    /// Overrides the route that the link would choose.
    pub route: Option<Route>,
}

pub struct Receive<'a> {
    pub pattern: Pattern,
    /// Those who may send, if the pattern names none.
    pub members: Option<&'a Arc<[NodeId]>>,
    pub element: ElementCode,
    pub deadline: Option<Duration>,
}

/// What a send held.
#[derive(Clone, Copy, Debug)]
pub struct Contents {
    pub from: NodeId,
    pub tag: u64,
    pub element: ElementCode,
    pub bytes: usize,
}

type Resolution = Result<Parts, Box<Error>>;

pub struct Transfers {
    matcher: BriefLock<TagMatcher>,
    services: Arc<Services>,
    /// The one in `services`, two loads nearer.
    worker: Arc<Worker>,
    /// Wakes the task that reads.
    more: AtomicWaker,
}

impl Transfers {
    pub(crate) fn start(services: Arc<Services>, groups: Arc<Groups>) -> (Arc<Self>, Recipient<News>) {
        let transfers = Arc::new_cyclic(|this| {
            let matcher = BriefLock::new(TagMatcher::new(services.clone(), groups, this.clone()));
            Self { matcher, worker: services.worker.clone(), services, more: AtomicWaker::new() }
        });
        let this = transfers.clone();
        transfers.worker.spawn(poll_fn(move |context| {
            let mut matcher = this.matcher.lock();
            matcher.read_a_slice();
            if matcher.has_reading() {
                this.worker.defer(context.waker())
            } else {
                this.more.register(context.waker())
            }
            Poll::Pending
        }));
        (transfers.clone(), TransferActor(transfers).start().recipient())
    }

    #[inline]
    fn drive<R>(&self, change: impl FnOnce(&mut TagMatcher) -> R) -> R {
        let mut matcher = self.matcher.lock();
        let result = change(&mut matcher);
        self.unlock(matcher);
        result
    }

    #[inline(always)]
    fn unlock(&self, matcher: impl Deref<Target = TagMatcher>) {
        if matcher.has_reading() {
            self.more.wake();
        }
    }

    #[inline(always)]
    fn transfer(self: &Arc<Self>, number: u64, deadline: Option<Duration>) -> Transfer {
        let timer = match deadline {
            Some(_) if self.matcher.lock().outcome(number).is_none() => self.services.waits.timer(deadline),
            _ => Timer::default(),
        };
        Transfer { number: NonZeroU64::new(number), transfers: self.clone(), timer, wait: Wait::Fresh }
    }

    /// Returns whether the send has ended, as most short ones do before their call returns. If not, nothing is sent.
    #[inline(always)]
    pub fn send_at_once(&self, send: &Send<'_>, bytes: &[u8]) -> bool {
        self.matcher.lock().send_at_once(send, bytes)
    }

    pub fn send(self: &Arc<Self>, send: Send<'_>, parts: Parts) -> Result<Transfer> {
        Ok(self.transfer(self.drive(|matcher| matcher.send(send, parts))?, send.deadline))
    }

    pub fn try_send(&self, send: Send<'_>, bytes: &[u8]) -> Result<()> {
        self.drive(|matcher| matcher.try_send(send, bytes))?;
        self.worker.leave_sending();
        Ok(())
    }

    /// Posts a receive. With no `parts` it is a probe, which leaves the send where it is.
    #[inline(always)]
    pub fn post(self: &Arc<Self>, receive: Receive<'_>, parts: Option<Parts>) -> Result<Transfer, Box<Error>> {
        // It takes the fields apart, since a struct that was just written is slow to copy.
        #[inline(never)]
        fn post(
            transfers: &Transfers,
            parts: Option<Parts>,
            pattern: Pattern,
            element: ElementCode,
            members: Option<&Arc<[NodeId]>>,
        ) -> Result<u64, Box<Error>> {
            let mut matcher = transfers.matcher.lock();
            let number = matcher.post(pattern, members, element, parts);
            transfers.unlock(matcher);
            number
        }
        let Receive { pattern, members, element, deadline } = receive;
        Ok(self.transfer(post(self, parts, pattern, element, members)?, deadline))
    }

    #[inline(never)]
    pub(crate) fn offered(&self, peer: &Arc<Link>, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        let mut matcher = self.matcher.lock();
        let taken = matcher.offered(peer, header, body);
        self.unlock(matcher);
        taken
    }

    pub(crate) fn receive(&self, peer: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()> {
        self.drive(|matcher| match header.kind {
            Kind::ClearToSend => matcher.pulled(peer, header),
            Kind::Chunk => matcher.chunk(peer, header, body),
            _ => matcher.done(peer, header, body),
        })
    }

    pub(crate) fn place(&self, peer: &Link, header: &Header, write: &mut dyn FnMut(Place<'_>)) {
        if let Some(place) = self.matcher.lock().place_of_chunk(peer, header) {
            write(place);
        }
    }

    pub(crate) fn withdrawn(&self, peer: &Arc<Link>, send: u64) {
        self.drive(|matcher| matcher.withdrawn(peer, send));
    }

    pub(crate) fn awaited(&self, peer: &Arc<Link>) {
        self.drive(|matcher| matcher.review(peer));
    }

    pub(crate) fn left(&self, peer: &Arc<Link>, sends: u64) {
        self.drive(|matcher| {
            matcher.partner(peer).their_sends = Some(sends);
            matcher.has_departures = true;
            matcher.review(peer);
        });
    }

    pub(crate) fn tallied(&self, peer: &Arc<Link>, unreceived: u64) {
        self.drive(|matcher| matcher.tallied(peer, unreceived));
    }

    /// Whether the peer is known to have returned from main while this rank has not. The first call only asks it.
    pub fn has_left(&self, peer: &Arc<Link>) -> bool {
        self.drive(|matcher| matcher.closed.is_none() && matcher.has_left(peer))
    }

    pub(crate) fn end_group(&self, group: u32) {
        self.drive(|matcher| matcher.end_group(group));
    }

    pub(crate) fn census(&self) -> [(&'static str, usize); 3] {
        self.matcher.lock().census()
    }

    pub(crate) fn end_calibration(&self) {
        self.drive(TagMatcher::end_calibration);
    }

    /// Takes no more calls. Resolves once every rank that was sent to has left too, and fails if one of them
    /// never received something.
    pub(crate) async fn leave(&self) -> Result<()> {
        self.drive(TagMatcher::leave);
        poll_fn(|context| self.matcher.lock().poll_tallies(context.waker())).await
    }

    pub(crate) fn shut_down(&self, error: &Error) {
        self.drive(|matcher| matcher.shut_down(error));
    }
}

/// Resolves to a transfer's buffers. Dropping it earlier takes the send or the receive back.
pub struct Transfer {
    transfers: Arc<Transfers>,
    number: Option<NonZeroU64>,
    timer: Timer,
    wait: Wait,
}

impl Transfer {
    /// As `poll`, with a result that is cheap to move.
    #[inline]
    pub fn poll_parts(&mut self, context: &mut task::Context<'_>) -> Poll<Resolution> {
        self.poll_with(context, TagMatcher::poll)
    }

    /// As `poll`, but it is ready only on failure. A result stays in the matcher, so dropping the future does not lose
    /// it.
    pub fn poll_failure(&mut self, context: &mut task::Context<'_>) -> Poll<Error> {
        let number = self.number;
        let ended = ready!(self.poll_with(context, |matcher, number, waker| match matcher.outcome(number) {
            Some(true) => Poll::Ready(None),
            _ => matcher.poll(number, waker).map(Result::err),
        }));
        self.number = number.filter(|_| ended.is_none());
        ended.map_or(Poll::Pending, |error| Poll::Ready(*error))
    }

    #[inline(never)]
    fn poll_with<R>(
        &mut self,
        context: &mut task::Context<'_>,
        poll: impl Fn(&mut TagMatcher, u64, Option<&Waker>) -> Poll<R>,
    ) -> Poll<R> {
        let Self { transfers, number, timer, wait } = self;
        let waiting = number.expect("a transfer is not polled after its result").get();
        let take = |waker: Option<&Waker>| poll(&mut transfers.matcher.lock(), waiting, waker);
        let mut taken = Poll::Pending;
        ready!(wait.poll(&transfers.worker, context, || {
            taken = take(None);
            taken.is_ready()
        }));
        loop {
            if let Poll::Ready(result) = if taken.is_ready() { taken } else { take(Some(context.waker())) } {
                *number = None;
                return Poll::Ready(result);
            }
            let describe = || transfers.matcher.lock().describe(waiting);
            let late = ready!(timer.poll(&transfers.services.waits, context.waker(), describe));
            transfers.drive(|matcher| matcher.fail(waiting, late));
            taken = Poll::Pending;
        }
    }
}

impl Future for Transfer {
    type Output = Result<(Parts, Contents)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let parts = ready!(self.poll_parts(context)).map_err(|error| *error)?;
        let contents = parts.contents();
        Poll::Ready(Ok((parts, contents)))
    }
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.transfers.drive(|matcher| matcher.cancel(number.get()));
        }
    }
}

struct TransferActor(Arc<Transfers>);

impl Actor for TransferActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(TICK, |actor, _| actor.0.drive(TagMatcher::tick));
    }
}

impl Handler<News> for TransferActor {
    type Result = ();

    fn handle(&mut self, News(link, event): News, _: &mut Context<Self>) {
        if let PeerEvent::Lost(how) = event {
            self.0.drive(|matcher| matcher.lose(&link, &how));
        }
    }
}
