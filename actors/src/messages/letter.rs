//! A letter is a message that has arrived, with all that is needed to answer it.
//!
//! It is *posted* to a mailbox, *opened* by its handler, and then *finished* or *refused*. An async handler *defers* it
//! in between. Dropping it at any earlier point refuses it, so no sender is left waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use conga_core::credit::message_cost;
use conga_core::journal::JournalEntry;
use conga_core::mailbox::{Queued, Source, handler_cost};
use conga_core::memory::{Domain, MemoryKind, Reservation};
use conga_core::wire::{Control, Header, Kind, Refusal};
use conga_core::{Error, NodeId, Result};
use conga_shm::Recycled;
use conga_transport::{Body, Payload, Via};

use super::flow::InFlow;
use super::mailbox::Handler;
use super::waiter::Waiter;
use super::{Demand, Peer, Scope};

/// Holds a message's credit and its charge to the queues, which end when this is dropped.
pub struct Receipt {
    flow: Arc<InFlow>,
    bytes: u32,
    memory: MemoryKind,
    /// The rank that sent it first.
    pub origin: NodeId,
    pub demand: Option<Arc<Demand>>,
    /// Set once the handler has kept the message. The user's domain is then charged for it, instead of the flow's
    /// credit, the queues and the budget for async handlers.
    kept: Option<Box<Reservation>>,
}

impl Receipt {
    pub fn sender(&self) -> &Arc<Peer> {
        &self.flow.peer
    }

    pub fn keep(&mut self, domain: &Domain) -> Result<()> {
        let reservation = domain.try_reserve(self.memory, self.bytes as usize)?;
        if self.kept.replace(Box::new(reservation)).is_none() {
            self.flow.release(self.bytes as usize, self.memory);
            self.flow.handlers.refund(handler_cost(self.bytes));
            self.flow.mailbox.state.lock().wake();
        }
        Ok(())
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        if self.kept.is_none() {
            self.flow.release(self.bytes as usize, self.memory);
        } else {
            self.flow.handlers.charge(handler_cost(self.bytes));
        }
    }
}

/// Dropping a letter that was neither answered nor refused tells the sender that the actor stopped.
pub struct Letter(Recycled<LetterState>);

struct LetterState {
    flow: Arc<InFlow>,
    kind: Kind,
    token: u64,
    fingerprint: u64,
    /// Its key among the mailbox's async handlers, while its handler runs.
    running: Option<u64>,
    /// The body, until the letter is opened. A flush has none.
    body: Option<Payload>,
    /// The letter holds credit for `bytes` of `memory`, which has not passed to a receipt.
    has_credit: bool,
    bytes: u32,
    memory: MemoryKind,
    answered: bool,
    /// Set if the ask may be cancelled.
    demand: Option<Arc<Demand>>,
}

impl Queued for Letter {
    #[inline(always)]
    fn source(&self) -> Source {
        self.0.flow.source()
    }
}

impl Letter {
    /// Puts a frame in its actor's mailbox, or refuses it if its body was lost on the way. Gives the letter back if
    /// the actor has ended.
    #[inline(always)]
    pub(super) fn post(flow: &Arc<InFlow>, header: &Header, body: &mut Body<'_>) -> Result<Option<Self>, Box<Error>> {
        let (&Header { kind, token, tag: fingerprint, len: bytes, .. }, mut lost) = (header, None);
        let (body, memory) = Payload::of(body).unwrap_or_else(|failure| {
            lost = Some(failure);
            (Payload::empty(), MemoryKind::Host)
        });
        if kind != Kind::Flush {
            flow.arrive(bytes as usize, memory)?;
        }
        let demand = (kind == Kind::Ask && header.channel != 0).then(|| flow.peer.inbound.open_demand(token));
        let (spare, body) = (Recycled::uninit(), (kind != Kind::Flush).then_some(body));
        let mut letter = Self(spare.fill(LetterState {
            flow: flow.clone(),
            kind,
            token,
            fingerprint,
            running: None,
            has_credit: body.is_some(),
            body,
            bytes,
            memory,
            answered: false,
            demand,
        }));
        let Some(failure) = lost else { return Ok(flow.mailbox.push(letter)) };
        letter.refuse(Refusal::OutOfMemory(*failure));
        Ok(None)
    }

    #[inline]
    pub fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }

    #[inline]
    pub fn peer(&self) -> &Arc<Peer> {
        &self.0.flow.peer
    }

    #[inline]
    pub(super) fn flow(&self) -> &Arc<InFlow> {
        &self.0.flow
    }

    pub(super) fn cost(&self) -> usize {
        message_cost(self.0.bytes as usize)
    }

    pub(super) fn handler_cost(&self) -> usize {
        handler_cost(self.0.bytes)
    }

    /// Its token, if it is an ask.
    pub(super) fn ask(&self) -> Option<u64> {
        self.wants_reply().then_some(self.0.token)
    }

    #[inline]
    pub(super) fn is_flush(&self) -> bool {
        self.0.kind == Kind::Flush
    }

    #[inline]
    pub(super) fn is_cancelled(&self) -> bool {
        self.0.demand.as_ref().is_some_and(|demand| demand.is_cancelled())
    }

    #[inline]
    pub fn wants_reply(&self) -> bool {
        self.0.kind == Kind::Ask
    }

    /// Whether it is a tell of a mesh. Its reply only says that it was handled.
    #[inline]
    pub fn is_relayed(&self) -> bool {
        Header::origin_of(self.0.token).is_some()
    }

    #[inline(always)]
    pub fn open(&mut self) -> Payload {
        self.0.body.take().expect("a letter is opened once")
    }

    /// Call it once, as the handler begins.
    #[inline(always)]
    pub fn receipt(&mut self) -> Receipt {
        assert!(std::mem::take(&mut self.0.has_credit));
        let LetterState { ref flow, token, bytes, memory, ref demand, .. } = *self.0;
        let origin = Header::origin_of(token).unwrap_or(flow.source().0);
        flow.peer.journal.note(JournalEntry::BeganHandler(origin));
        Receipt { origin, flow: flow.clone(), bytes, memory, kept: None, demand: demand.clone() }
    }

    /// The handler goes on in a future, which is to be polled in the scope that this gives. Later flushes wait for it
    /// if this is a tell.
    pub fn defer(&mut self, runs_in_actor: bool) -> Scope {
        let waiter = Arc::<Waiter>::default();
        self.start_running(waiter.clone(), runs_in_actor);
        Scope::new(waiter)
    }

    /// As `defer`, for a future that actix has taken, and that runs in its actor's scope.
    pub fn defer_to_actor(&mut self) {
        self.start_running(self.0.flow.mailbox.waiter.clone(), true);
    }

    /// As `defer`, for a streamed reply. If an async handler returned the stream, the stream takes over that handler's
    /// entry.
    pub fn begin_stream(&mut self) -> Scope {
        let before = self.0.running.take();
        let scope = self.defer(false);
        if let Some(place) = before {
            self.0.stop_running(place);
        }
        scope
    }

    fn start_running(&mut self, waiter: Arc<Waiter>, runs_in_actor: bool) {
        let (flow, is_tell) = (&self.0.flow, !self.wants_reply() || self.is_relayed());
        let (source, ask, demand) = (self.source(), self.ask(), self.0.demand.clone());
        flow.handlers.charge(self.handler_cost());
        flow.events.fetch_add(1, Relaxed);
        let place = flow.mailbox.start_handler(Handler { source, ask, is_tell, waiter, runs_in_actor, demand });
        self.0.running = Some(place);
    }

    /// Waits until the asker can take another item. Fails if the stream is to end: with the actor's fate, or with none
    /// if the asker has given up. `waker` hears of that even while there is room.
    pub fn poll_demand(&self, waker: &Waker) -> Poll<Result<(), Option<Refusal>>> {
        let (InFlow { peer, mailbox, .. }, Some(demand)) = (&*self.0.flow, &self.0.demand) else {
            return Poll::Ready(Err(Some(Refusal::Rejected("its reply is a stream".into()))));
        };
        let has_room = demand.poll_room(waker);
        if demand.is_cancelled() {
            Poll::Ready(Err(None))
        } else if let Some(fate) = mailbox.fate() {
            Poll::Ready(Err(Some(fate)))
        } else if has_room && (!peer.inbound.is_congested() || peer.inbound.poll_room(waker)) {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    pub fn send_item(&self, body: &mut Body<'_>) {
        if let Some(demand) = &self.0.demand {
            demand.spend(body.len());
            self.send(Kind::Item, body);
        }
    }

    pub fn reply(&self, body: &mut Body<'_>) {
        self.0.flow.mailbox.expect_another();
        self.send(Kind::Reply, body);
    }

    #[inline(always)]
    fn send(&self, kind: Kind, body: &mut Body<'_>) {
        let InFlow { peer, priority, .. } = &*self.0.flow;
        if peer.lost.get().is_none() {
            peer.inbound.sent_reply(body.len());
            peer.send_from(Header::new(kind, *priority, 0, 0, self.0.token), body, Via::MESSAGE);
            peer.worker.leave_sending();
        }
    }

    /// It was handled, and any reply is sent.
    #[inline]
    pub fn finish(mut self) {
        self.0.answered = true;
    }

    pub fn refuse(&mut self, why: Refusal) {
        self.0.refuse(why);
    }

    /// The handler panicked, which stops the actor.
    pub fn panicked(mut self, text: String) {
        let mailbox = self.0.flow.mailbox.clone();
        self.refuse(Refusal::Panicked(text.clone()));
        drop(self);
        mailbox.close(Refusal::Panicked(text));
    }
}

impl LetterState {
    fn refuse(&mut self, why: Refusal) {
        let (actor, token) = (self.flow.mailbox.id, (self.kind == Kind::Ask).then_some(self.token));
        self.answered = true;
        let (fingerprint, is_unopened) = (self.fingerprint, self.body.is_some());
        self.flow.peer.control(self.flow.priority, &Control::Refused { actor, token, fingerprint, why, is_unopened });
    }

    #[inline(never)]
    fn conclude(&mut self) {
        if self.has_credit {
            self.flow.release(self.bytes as usize, self.memory);
        }
        if self.kind == Kind::Flush {
            let (actor, tells, token) = (self.flow.mailbox.id, self.fingerprint, self.token);
            self.flow.peer.send(Header::new(Kind::Flushed, self.flow.priority, actor, tells, token), Body::EMPTY);
        } else if !self.answered {
            let dropped = || Refusal::Rejected("its handler's future panicked or was dropped".into());
            self.refuse(self.flow.mailbox.fate().unwrap_or_else(dropped));
        }
        if self.demand.is_some() {
            self.flow.peer.inbound.close_demand(self.token);
        }
        if let Some(place) = self.running {
            self.stop_running(place);
        }
    }

    fn stop_running(&self, place: u64) {
        self.flow.handlers.refund(handler_cost(self.bytes));
        self.flow.events.fetch_add(1, Relaxed);
        self.flow.mailbox.stop_running(place);
    }
}

impl Drop for LetterState {
    #[inline]
    fn drop(&mut self) {
        if !self.answered || self.running.is_some() || self.has_credit || self.demand.is_some() {
            self.conclude();
        }
    }
}
