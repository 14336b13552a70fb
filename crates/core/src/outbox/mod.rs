//! Decides which of users' messages go out to one peer, and when. A state machine: its owner locks it and tells it of
//! sends, credit, answers and ticks, and it hands frames to a [`Transmit`].
//!
//! An outbox is *open*, then perhaps *sealed*, when it takes no more messages, and at last *closed*, when everything
//! that waits has failed. It has a *flow* for each actor and priority, which is *running*, then *stopped* once its
//! actor has gone, and *finished* once the fate of every message on it is known. A message is sent at once, or else
//! waits in its flow's backlog under a [`Ticket`] until it is sent, withdrawn or failed.
//!
//! - A flow's messages are sent at most once, in the order in which they were posted, and only within its credit.
//! - A flush takes no credit, but keeps its place. Flushes with no message between them share one frame.
//! - A tell that may not have been handled leaves a *loss* on its flow, which is kept until a call has reported it.
//! - Every request gets one answer, at the latest when the outbox closes.

mod backlog;
mod flow;
mod flows;
mod streams;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::task::{Poll, Waker};

use backlog::BacklogEntry;
pub use flow::{Address, FlowKey, MessageType};
use flow::{Flow, SharedFlush};
use flows::Flows;
use rustc_hash::{FxHashMap, FxHashSet};
use streams::UnreadItems;

use crate::credit::{Credit, CreditRequest, message_cost};
use crate::limits::{self, Limits};
use crate::memory::Reservation;
use crate::pending::Pending;
use crate::wire::{Found, Header, Kind, Priority, Refusal};
use crate::{Departure, Error, NodeId, Result};

/// The way out to the peer. It delivers frames in order within a priority, and never calls the outbox.
pub trait Transmit {
    type Body<'a>;
    /// The body of a reply that has arrived.
    type Reply;

    fn empty() -> Self::Body<'static>;
    fn peer(&self) -> NodeId;
    /// How the peer went, if it has.
    fn lost(&self) -> Option<&Departure>;
    fn len(body: &Self::Body<'_>) -> usize;
    /// This and `keep` spend the body.
    fn send(&self, header: Header, body: &mut Self::Body<'_>);
    /// For a body that has to wait. If that takes a copy, it comes with the charge for it.
    fn keep(&self, body: &mut Self::Body<'_>) -> (Self::Body<'static>, Option<Reservation>);
}

/// The limit on a flow's backlog, as errors name it.
pub const BACKLOG: &str = "bytes that wait for one actor's credit: 4 × CONGA_MAX_MESSAGE, or at least 64 MiB";
/// The token of the flush that follows an actor's stop, after which nothing more is heard of its messages.
const LAST_FLUSH: u64 = u64::MAX;

/// Describes a message that is being posted.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub to: &'a Address,
    pub priority: Priority,
    pub message: MessageType,
    /// The first sender of a tell that this rank relays. It is sent as an ask, so that its failure goes to that sender
    /// and does not become a loss on this rank's flow.
    pub origin: Option<NodeId>,
    pub is_cancellable: bool,
}

/// A place in a flow's backlog.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub flow: FlowKey,
    pub number: u64,
}

#[derive(Debug)]
pub enum Answer<R> {
    /// Charged to the queues until it is taken, unless it is tiny.
    Reply(R, Option<Box<Reservation>>),
    Found(Option<Box<Found>>),
    Flushed,
    Exited(Box<Refusal>),
    /// An ask has failed, and no handler has seen it or will.
    Unhandled(Box<Error>),
}

pub type Answered<R> = Result<Answer<R>, Box<Error>>;

type PostResult = Result<Option<Box<Ticket>>, Box<Error>>;

pub struct Outbox<T: Transmit> {
    link: T,
    flows: Flows<T::Body<'static>>,
    tickets: u64,
    most_waiting: usize,
    /// The requests that wait for answers, by token. Tokens are made from the count in `requests`.
    answers: Pending<Answered<T::Reply>>,
    requests: u64,
    streams: FxHashMap<u64, UnreadItems<T::Reply>>,
    closed: Option<Error>,
    /// Why no more of users' messages are taken. It is set whenever `closed` is.
    refusal: Option<Error>,
    /// Users' messages so far, by which shutdown tells whether the job is quiet.
    pub messages: u64,
}

impl<T: Transmit> Outbox<T> {
    pub fn new(link: T, limits: &Limits) -> Self {
        let ((flows, answers, streams, closed, refusal), most_waiting) = (Default::default(), limits.backlog_bytes());
        Self { link, flows, tickets: 0, most_waiting, answers, requests: 0, streams, closed, refusal, messages: 0 }
    }

    /// Fails everything that waits, and all that comes later.
    pub fn close(&mut self, error: &Error) {
        // Once this rank has shut down, it says so, whether or not it had heard that the peer left.
        self.closed.take_if(|_| matches!(error, Error::ShutDown { .. }));
        let error = self.closed.get_or_insert_with(|| error.clone());
        self.refusal = Some(error.clone());
        for flow in self.flows.by_key.values_mut() {
            if (flow.tells > flow.flushed_tells || !flow.detours.is_empty()) && flow.stopped.is_none() {
                flow.loss.get_or_insert_with(|| error.clone());
            }
            flow.stopped.get_or_insert_with(|| error.clone());
            for BacklogEntry { header, waker, .. } in flow.waiting.take_all() {
                if header.kind == Kind::Ask {
                    self.answers.resolve(header.token, Ok(Answer::Unhandled(error.clone().into())));
                }
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
        }
        self.answers.resolve_all(|()| Err(error.clone().into()));
        self.flows.close();
    }

    /// Takes no more of users' messages. Those that it has go on.
    pub fn seal(&mut self, error: &Error) {
        self.refusal.get_or_insert_with(|| error.clone());
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    /// Whether a message would not have to wait for the actor to read. It may wait for a wider window.
    pub fn has_credit(&self, to: &Address, priority: Priority, bytes: usize) -> bool {
        let cost = message_cost(bytes);
        self.flows.by_key.get(&(to.id, priority)).is_none_or(|Flow { stopped, waiting, balance, .. }| {
            stopped.is_some() || (waiting.is_empty() && (balance.covers(cost) || balance.is_too_narrow(cost)))
        })
    }

    /// Asks for credit after `try_tell` was refused. That message is in no backlog, so the receiver would otherwise
    /// never hear that credit is wanted.
    pub fn ask_for_credit(&mut self, to: &Address, priority: Priority, bytes: usize) {
        let key = (to.id, priority);
        if let Some(flow) = self.flows.get(key).filter(|flow| flow.waiting.is_empty()) {
            flow.busy = true;
            request_credit(&self.link, key, flow.balance.request_credit(message_cost(bytes), false));
        }
    }

    /// Sends a tell, or an ask if there is a token. A ticket means that it waits for credit.
    #[inline(always)]
    pub fn post(&mut self, envelope: Envelope<'_>, token: Option<u64>, body: &mut T::Body<'_>) -> PostResult {
        let Envelope { to, priority, ref message, is_cancellable, .. } = envelope;
        let flow = match self.flows.get((to.id, priority)) {
            Some(flow) if flow.is_sound() && self.refusal.is_none() && self.link.lost().is_none() => flow,
            _ => {
                self.notice_loss();
                Self::start_flow(&mut self.flows, envelope, token.is_some(), &self.refusal)?
            }
        };
        flow.remember(message);
        let kind = if token.is_some() { Kind::Ask } else { Kind::Tell };
        let header = Header::new(kind, priority, to.id, message.fingerprint, token.unwrap_or(0));
        let header = Header { channel: is_cancellable.into(), ..header };
        let cost = message_cost(T::len(body));
        (flow.busy, flow.open_flush) = (true, 0);
        if !(flow.waiting.is_empty() && flow.balance.covers(cost)) {
            return self.hold(header, body);
        }
        flow.tells += u64::from(kind == Kind::Tell);
        self.messages += 1;
        flow.balance.spend(cost);
        self.link.send(header, body);
        Ok(None)
    }

    /// A user may hear of a loss from another protocol before the scheduler has.
    #[cold]
    fn notice_loss(&mut self) {
        if let Some(how) = self.link.lost().filter(|_| self.closed.is_none()).cloned() {
            self.close(&Error::RankLost { rank: self.link.peer().index(), how });
        }
    }

    /// Finds or starts the envelope's flow, unless there is an error to report first.
    #[cold]
    fn start_flow<'a>(
        flows: &'a mut Flows<T::Body<'static>>,
        Envelope { to, priority, origin, .. }: Envelope<'_>,
        is_ask: bool,
        refusal: &Option<Error>,
    ) -> Result<&'a mut Flow<T::Body<'static>>, Box<Error>> {
        // An ask's future may be dropped with its error, so the loss stays until that has been polled.
        let report = |flow: &mut Flow<_>| flow.loss.clone().filter(|_| is_ask).map_or_else(|| flow.report(), Err);
        if let Some(error) = refusal {
            flows.get((to.id, priority)).map_or(Ok(()), report)?;
            return Err(error.clone().into());
        }
        let flow = flows.start(to, priority);
        match origin {
            // A relayed tell must not take the flow's loss, which is for this rank's own user.
            Some(_) => flow.stopped.clone().map_or(Ok(()), Err)?,
            None => report(flow)?,
        }
        Ok(flow)
    }

    #[inline(never)]
    fn hold(&mut self, header: Header, body: &mut T::Body<'_>) -> PostResult {
        let key = (header.target, header.priority);
        let flow = self.flows.get(key).expect("it was just posted to");
        let cost = message_cost(T::len(body));
        limits::check(BACKLOG, self.most_waiting, flow.waiting.cost() + cost)?;
        flow.tells += u64::from(header.kind == Kind::Tell);
        (self.messages, self.tickets) = (self.messages + 1, self.tickets + 1);
        let (body, _charge) = self.link.keep(body);
        flow.waiting.push(BacklogEntry { ticket: self.tickets, header, cost, body, _charge, waker: None });
        self.refund(key, Credit::default());
        Ok(Some(Box::new(Ticket { flow: key, number: self.tickets })))
    }

    /// The flow stays in the table for as long as this copy of its actor's name lives.
    pub fn pin(&mut self, key: FlowKey) -> Option<Arc<str>> {
        self.flows.get(key).map(|flow| flow.address.name.clone())
    }

    /// Asks to hear when everything posted so far has been handled. `None` if nothing can be outstanding.
    pub fn flush(&mut self, to: &Address, priority: Priority) -> Option<u64> {
        let key = (to.id, priority);
        self.flows.get(key).filter(|flow| self.closed.is_none() && !(flow.is_finished && flow.detours.is_empty()))?;
        let token = self.open_request(None);
        let flow = self.flows.get(key)?;
        if flow.open_flush == 0 {
            flow.open_flush = token;
            self.queue_flush(key, token);
        } else {
            if flow.sharing.len() == flow.sharing.capacity() {
                flow.sharing.retain(|flush| self.answers.waiting(flush.token).is_some());
                flow.sharing.reserve(flow.sharing.len());
            }
            flow.sharing.push(SharedFlush { token, sent: flow.open_flush });
        }
        Some(token)
    }

    fn queue_flush(&mut self, key @ (actor, priority): FlowKey, token: u64) {
        let Some(flow) = self.flows.get(key) else { return };
        let header = Header::new(Kind::Flush, priority, actor, flow.tells, token);
        self.tickets += 1;
        flow.waiting.push(BacklogEntry {
            ticket: self.tickets,
            header,
            cost: 0,
            body: T::empty(),
            _charge: None,
            waker: None,
        });
        self.refund(key, Credit::default());
    }

    pub fn flushed(&mut self, key: FlowKey, tells: u64, sent: u64) {
        let Some(flow) = self.flows.get(key) else { return self.answers.resolve(sent, Ok(Answer::Flushed)) };
        flow.flushed_tells = flow.flushed_tells.max(tells);
        if sent == LAST_FLUSH && self.closed.is_none() {
            return self.flows.finish(key);
        }
        for token in flow.end_flush(sent) {
            if flow.detours.first().is_some_and(|detour| *detour < token) {
                flow.late_flushes.push(token);
            } else {
                self.answers.resolve(token, Ok(Answer::Flushed));
            }
        }
    }

    pub fn begin_detour(&mut self, to: &Address, priority: Priority) -> u64 {
        let number = self.open_request(None);
        self.answers.close(number);
        let flow = self.flows.start(to, priority);
        flow.detours.insert(number);
        // If the outbox is closed, no flush would wait for the detour, so it counts as lost now.
        flow.loss = flow.loss.take().or_else(|| self.closed.clone());
        number
    }

    pub fn end_detour(&mut self, key: FlowKey, number: u64) {
        let Some(flow) = self.flows.get(key) else { return };
        flow.detours.remove(&number);
        let oldest = flow.detours.first().copied().unwrap_or(u64::MAX);
        for token in flow.late_flushes.extract_if(.., |token| *token < oldest) {
            self.answers.resolve(token, Ok(Answer::Flushed));
        }
    }

    pub fn note_loss(&mut self, to: &Address, priority: Priority, loss: Error) {
        self.flows.start(to, priority).loss.get_or_insert(loss);
    }

    pub fn note_withdrawal(&mut self, to: &Address, priority: Priority) {
        self.flows.start(to, priority).withdrew = true;
    }

    pub fn note_reported(&mut self, to: &Address, priority: Priority, error: &Error) {
        if let Some(flow) = self.flows.get((to.id, priority)) {
            flow.loss.take_if(|loss| loss == error);
        }
    }

    /// Takes the flow's unreported loss.
    pub fn take_loss(&mut self, to: &Address, priority: Priority) -> Result<()> {
        self.flows.get((to.id, priority)).and_then(Flow::take_loss).map_or(Ok(()), Err)
    }

    pub fn take_any_loss(&mut self) -> Option<Error> {
        self.flows.take_any_loss()
    }

    /// Every flow in the table, since a flush that the user began may not have ended.
    pub fn flows(&self) -> Vec<(Address, Priority)> {
        self.flows.by_key.iter().map(|((_, priority), flow)| (flow.address.clone(), *priority)).collect()
    }

    /// Adds credit, admits what it covers, and asks for what it does not.
    pub fn refund(&mut self, key: FlowKey, credit: Credit) {
        let Some(flow) = self.flows.get(key) else { return };
        flow.balance.refund(credit);
        while let Some(mut next) = flow.waiting.pop_if(|next| flow.balance.covers(next.cost)) {
            if next.header.kind != Kind::Flush {
                flow.balance.spend(next.cost);
                flow.admitted = next.ticket;
            }
            self.link.send(next.header, &mut next.body);
            if let Some(waker) = next.waker {
                waker.wake();
            }
        }
        let wanted = flow.waiting.front().map_or(0, |next| next.cost);
        request_credit(&self.link, key, flow.balance.request_credit(wanted, false));
    }

    /// The cost of all that waits on a ticket's flow, unless the ticket's own message has left. `waker` hears when it
    /// does.
    pub fn backlog_with(&mut self, ticket: Ticket, waker: Option<&Waker>) -> Option<usize> {
        let backlog = &mut self.flows.get(ticket.flow)?.waiting;
        let waiting = backlog.get_mut(ticket.number)?;
        if let Some(waker) = waker {
            waiting.waker = Some(waker.clone());
        }
        Some(backlog.cost())
    }

    /// The credit that it takes to send the tell with this ticket, and the requests with these tokens.
    pub fn credit_needed(&mut self, key: FlowKey, ticket: u64, tokens: &FxHashSet<u64>) -> usize {
        let Some(flow) = self.flows.get(key) else { return 0 };
        let shared: FxHashSet<_> =
            flow.sharing.iter().filter(|flush| tokens.contains(&flush.token)).map(|flush| flush.sent).collect();
        let (mut total, mut needed) = (0, 0);
        for waiting in flow.waiting.iter() {
            total += waiting.cost;
            if waiting.ticket <= ticket
                || tokens.contains(&waiting.header.token)
                || shared.contains(&waiting.header.token)
            {
                needed = total;
            }
        }
        needed
    }

    /// A failure counts as reported only if a user `attends` to it.
    pub fn poll_ticket(&mut self, ticket: Ticket, attends: bool, waker: &Waker) -> Poll<Result<()>> {
        if self.backlog_with(ticket, Some(waker)).is_some() {
            return Poll::Pending;
        }
        Poll::Ready(match self.flows.get(ticket.flow) {
            _ if !attends => Ok(()),
            None => self.check_open(),
            Some(flow) => match flow.failed.as_deref() {
                Some((tickets, error)) if tickets.contains(&ticket.number) => {
                    flow.loss.take_if(|loss| *loss == *error);
                    Err(error.clone())
                }
                _ if ticket.number <= flow.admitted => Ok(()),
                _ => flow.report(),
            },
        })
    }

    /// Takes back a message that still waits, and returns its actor. If it was a tell, `flush` or shutdown reports that
    /// unless the caller `is_told`.
    pub fn withdraw(&mut self, ticket: Ticket, is_told: bool) -> Option<Address> {
        let flow = self.flows.get(ticket.flow)?;
        let was_tell = flow.waiting.remove(ticket.number)?.header.kind == Kind::Tell;
        flow.withdrew |= was_tell && !is_told;
        let address = flow.address.clone();
        self.refund(ticket.flow, Credit::default());
        Some(address)
    }

    pub fn refuse(
        &mut self,
        key @ (id, _): FlowKey,
        token: Option<u64>,
        fingerprint: u64,
        why: Refusal,
        is_unopened: bool,
    ) {
        let failure = |error: Error| if is_unopened { Ok(Answer::Unhandled(error.into())) } else { Err(error.into()) };
        let Some(flow) = self.flows.get(key) else {
            // An ask's handler can outlive its actor, and so the flow.
            if let Some(token) = token {
                let actor = Address { node: self.link.peer(), id, name: "(stopped)".into() };
                self.answers.resolve(token, failure(actor.refusal(why, "message")));
            }
            return;
        };
        let is_final = matches!(why, Refusal::Stopped | Refusal::Panicked(_));
        let error = flow.address.refusal(why.clone(), flow.type_name(fingerprint));
        match token {
            Some(token) => self.answers.resolve(token, failure(error.clone())),
            // Whoever has heard that the actor stopped knows that the messages still on their way are lost.
            None if flow.stopped.is_some() && flow.told_of_loss => {}
            None => {
                flow.told_of_loss = is_final;
                flow.loss.get_or_insert_with(|| error.clone());
            }
        }
        if is_final {
            self.stop(key, why);
        }
    }

    /// The actor takes nothing more.
    pub fn stop(&mut self, key: FlowKey, why: Refusal) {
        let Some(flow) = self.flows.get(key).filter(|flow| flow.stopped.is_none()) else { return };
        let error = flow.address.refusal(why, "message");
        for BacklogEntry { header, waker, .. } in flow.waiting.take_all() {
            match header.kind {
                Kind::Tell if !std::mem::replace(&mut flow.told_of_loss, true) => flow.loss = Some(error.clone()),
                Kind::Tell => {}
                Kind::Flush => {
                    for token in flow.end_flush(header.token) {
                        self.answers.resolve(token, Err(error.clone().into()));
                    }
                }
                _ => self.answers.resolve(header.token, Ok(Answer::Unhandled(error.clone().into()))),
            }
            if let Some(waker) = waker {
                waker.wake();
            }
        }
        flow.stopped = Some(error);
        self.queue_flush(key, LAST_FLUSH);
    }

    /// Fails the messages that wait for credit. The actor takes later ones.
    pub fn fail_waiting(&mut self, key: FlowKey, error: Error) {
        let Some(flow) = self.flows.get(key) else { return };
        let Some(first) = flow.waiting.front().map(|first| first.ticket) else { return };
        for waiting in flow.waiting.take_all() {
            match waiting.header.kind {
                Kind::Flush => flow.waiting.push(waiting),
                Kind::Ask => self.answers.resolve(waiting.header.token, Err(error.clone().into())),
                _ => {
                    flow.loss.get_or_insert_with(|| error.clone());
                    if let Some(waker) = waiting.waker {
                        waker.wake();
                    }
                }
            }
        }
        flow.failed = Some(Box::new((first..=self.tickets, error)));
        self.refund(key, Credit::default());
    }

    /// Gives up the credit of idle flows, and forgets those that are done with.
    pub fn tick(&mut self) {
        self.flows.sweep(self.closed.is_some());
        for (key, flow) in self.flows.by_key.iter_mut().filter(|(_, flow)| flow.stopped.is_none()) {
            if flow.waiting.is_empty() && !std::mem::take(&mut flow.busy) {
                flow.waiting.shrink();
                request_credit(&self.link, *key, flow.balance.request_credit(0, true));
            }
        }
    }

    pub fn count_flows(&self) -> usize {
        self.flows.count()
    }

    pub fn count_requests(&self) -> usize {
        self.answers.count() + self.streams.len()
    }

    #[inline]
    pub fn open_request(&mut self, origin: Option<NodeId>) -> u64 {
        self.requests += 1;
        let token = Header::request_token(self.requests, origin);
        self.answers.open(token, ());
        token
    }

    #[inline(always)]
    pub fn resolve(&mut self, token: u64, answer: Answered<T::Reply>) {
        self.answers.resolve(token, answer);
    }

    #[inline]
    pub fn poll_request(&mut self, token: u64, waker: &Waker) -> Poll<Answered<T::Reply>> {
        self.answers.poll(token, waker)
    }

    #[inline]
    pub fn has_answer(&self, token: u64) -> bool {
        self.answers.outcome(token).is_some()
    }

    pub fn close_request(&mut self, token: u64) {
        self.answers.close(token);
    }
}

fn request_credit<T: Transmit>(link: &T, (actor, priority): FlowKey, request: Option<CreditRequest>) {
    if let Some(CreditRequest { wanted, given_up }) = request {
        link.send(Header::new(Kind::CreditRequest, priority, actor, wanted as u64, given_up as u64), &mut T::empty());
    }
}
