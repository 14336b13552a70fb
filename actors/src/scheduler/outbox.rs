//! Decides what goes out to one peer, and when. A state machine: [`Peer`](crate::Peer) locks and drives it.

use std::sync::Arc;
use std::task::{Poll, Waker};

use conga_core::credit::{Credit, message_cost};
use conga_core::selection::{Lane, Route, Table};
use conga_core::wire::{Header, Kind, Priority, Refusal};
use conga_core::{Error, NodeId, Result};
use rustc_hash::FxHashMap;

use super::answers::{Answer, Answered, Answers};
use super::flow::{Address, Flow, FlowKey, MessageType, Waiting};
use super::queues::Queues;
use crate::lanes::{Body, LaneWriter};
use crate::memory::Memories;
use crate::meter::Meter;

/// A message on its way in.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub to: &'a Address,
    pub priority: Priority,
    pub message: MessageType,
    /// For a tell that this rank relays.
    pub origin: Option<NodeId>,
}

/// A place in a flow's queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket(pub(super) FlowKey, u64);

pub(super) type Posted = Result<Option<Box<Ticket>>, Box<Error>>;

pub(crate) struct Outbox {
    queues: Queues,
    flows: FxHashMap<FlowKey, Flow>,
    answers: Answers,
    closed: Option<Error>,
    /// Users' messages so far, by which shutdown tells whether the job is quiet.
    pub messages: u64,
}

impl Outbox {
    pub fn new(memory: Arc<Memories>, meter: Arc<Meter>) -> Self {
        let (flows, answers) = Default::default();
        Self { queues: Queues::new(memory, meter), flows, answers, closed: None, messages: 0 }
    }

    /// Follow with `select`.
    pub fn attach(&mut self, lane: Lane, writer: Box<dyn LaneWriter>) {
        if self.closed.is_none() {
            self.queues.lanes[lane as usize] = Some(writer);
        }
    }

    pub fn select(&mut self, table: Arc<Table>) {
        self.queues.table = Some(table);
        self.queues.pump();
    }

    pub fn say_goodbye(&mut self, body: &[u8]) {
        self.queues.say_goodbye(body);
    }

    /// Fails everything that waits, and all that comes later.
    pub fn close(&mut self, error: &Error) {
        self.queues = Queues::new(self.queues.memory.clone(), self.queues.meter.clone());
        let error = self.closed.get_or_insert_with(|| error.clone());
        self.answers.fail_all(error);
        for flow in self.flows.values_mut() {
            if flow.tells > flow.flushed_tells && flow.stopped.is_none() {
                flow.loss.get_or_insert_with(|| error.clone());
            }
            flow.stopped.get_or_insert_with(|| error.clone());
            flow.waiting.drain(..).filter_map(|waiting| waiting.waker).for_each(Waker::wake);
        }
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.queues.len() > 0
    }

    /// Whether a message of this priority is partly copied to the lane.
    pub fn is_streaming(&self, priority: Priority) -> bool {
        self.queues.is_streaming(priority)
    }

    /// Whether anything was written.
    pub fn pump(&mut self) -> bool {
        self.queues.pump()
    }

    /// Sends one of Conga's own frames, which take no credit here.
    #[inline]
    pub fn send(&mut self, header: Header, body: Body<'_>, route: Option<Route>) {
        if self.closed.is_none() {
            self.queues.send(header, body, route);
        }
    }

    #[inline]
    pub fn try_write(&mut self, header: Header, body: &mut Body<'_>, route: Option<Route>) -> bool {
        self.queues.try_write(header, body, route)
    }

    /// Whether a message would not have to wait for the actor to read. It may wait for a wider window.
    pub fn has_credit(&self, to: &Address, priority: Priority, bytes: usize) -> bool {
        let cost = message_cost(bytes);
        self.flows.get(&(to.id, priority)).is_none_or(|Flow { stopped, waiting, balance, .. }| {
            stopped.is_some() || (waiting.is_empty() && (balance.covers(cost) || balance.is_too_narrow(cost)))
        })
    }

    /// A refused message waits nowhere, but the receiver must hear of it, or the credit might never come.
    pub fn ask_for_credit(&mut self, to: &Address, priority: Priority, bytes: usize) {
        let key = (to.id, priority);
        if let Some(flow) = self.flows.get_mut(&key).filter(|flow| flow.waiting.is_empty()) {
            flow.busy = true;
            self.queues.appeal(key, flow.balance.appeal(message_cost(bytes), false));
        }
    }

    /// Sends a tell, or an ask if there is a token. A ticket means that it waits for credit.
    #[inline(always)]
    pub(super) fn post(&mut self, envelope: Envelope<'_>, token: Option<u64>, body: Body<'_>) -> Posted {
        let Envelope { to, priority, message, origin } = envelope;
        let flow = match self.flows.get_mut(&(to.id, priority)) {
            Some(flow) if flow.is_sound() && self.closed.is_none() => flow,
            _ => Self::start_flow(&mut self.flows, to, priority, &self.closed)?,
        };
        flow.remember(message);
        flow.tells += u64::from(token.is_none());
        self.messages += 1;
        let kind = if token.is_some() { Kind::Ask } else { Kind::Tell };
        let token = token.or(origin.map(|id| u64::from(id.0) + 1)).unwrap_or(0);
        let header = Header::new(kind, priority, to.id, message.fingerprint, token);
        let cost = message_cost(body.len());
        flow.busy = true;
        if !(flow.waiting.is_empty() && flow.balance.covers(cost)) {
            return Ok(Some(self.hold(header, body)));
        }
        flow.balance.spend(cost);
        self.queues.send(header, body, None);
        Ok(None)
    }

    /// Unless there is an error to report first.
    #[cold]
    fn start_flow<'a>(
        flows: &'a mut FxHashMap<FlowKey, Flow>,
        to: &Address,
        priority: Priority,
        closed: &Option<Error>,
    ) -> Result<&'a mut Flow, Box<Error>> {
        let flow = flows.entry((to.id, priority)).or_insert_with(|| Flow::new(to));
        flow.report()?;
        closed.clone().map_or(Ok(flow), |error| Err(error.into()))
    }

    #[inline(never)]
    fn hold(&mut self, header: Header, body: Body<'_>) -> Box<Ticket> {
        let key = (header.target, header.priority);
        let flow = self.flows.get_mut(&key).expect("flows are kept");
        flow.tickets += 1;
        let (ticket, (body, _charge)) = (flow.tickets, body.keep(&self.queues.memory.staging));
        flow.waiting.push_back(Waiting { ticket, header, body, _charge, waker: None });
        self.refund(key, Credit::default());
        Box::new(Ticket(key, ticket))
    }

    /// Asks to hear when everything posted so far has been handled. `None` if nothing can be outstanding.
    pub fn flush(&mut self, to: &Address, priority: Priority) -> Option<u64> {
        let flow = self.flows.get_mut(&(to.id, priority)).filter(|_| self.closed.is_none())?;
        let token = self.answers.open();
        let header = Header::new(Kind::Flush, priority, to.id, flow.tells, token);
        flow.tickets += 1;
        flow.waiting.push_back(Waiting { ticket: flow.tickets, header, body: Body::EMPTY, _charge: None, waker: None });
        self.refund((to.id, priority), Credit::default());
        Some(token)
    }

    pub fn flushed(&mut self, key: FlowKey, tells: u64, token: u64) {
        if let Some(flow) = self.flows.get_mut(&key) {
            flow.flushed_tells = flow.flushed_tells.max(tells);
        }
        self.answers.resolve(token, Ok(Answer::Flushed));
    }

    /// Takes the flow's unreported loss.
    pub fn take_loss(&mut self, to: &Address, priority: Priority) -> Result<()> {
        self.flows.get_mut(&(to.id, priority)).and_then(Flow::take_loss).map_or(Ok(()), Err)
    }

    pub fn final_loss(&self, to: &Address, priority: Priority) -> Option<Error> {
        self.flows.get(&(to.id, priority)).filter(|flow| flow.told_of_loss)?.stopped.clone()
    }

    pub fn take_any_loss(&mut self) -> Option<Error> {
        self.flows.values_mut().find_map(Flow::take_loss)
    }

    /// Every flow that was ever used, since a flush that the user began may not have ended.
    pub fn flows(&self) -> Vec<(Address, Priority)> {
        self.flows.iter().map(|((_, priority), flow)| (flow.address.clone(), *priority)).collect()
    }

    /// Adds credit, admits what it covers, and asks for what it does not.
    pub fn refund(&mut self, key: FlowKey, credit: Credit) {
        let Some(flow) = self.flows.get_mut(&key) else { return };
        flow.balance.refund(credit);
        let cost = |next: &Waiting| if next.header.kind == Kind::Flush { 0 } else { message_cost(next.body.len()) };
        while let Some(cost) = flow.waiting.front().map(cost).filter(|cost| flow.balance.covers(*cost)) {
            let Some(Waiting { ticket, header, body, waker, .. }) = flow.waiting.pop_front() else { break };
            if header.kind != Kind::Flush {
                flow.balance.spend(cost);
                flow.admitted = ticket;
            }
            self.queues.send(header, body, None);
            waker.into_iter().for_each(Waker::wake);
        }
        self.queues.appeal(key, flow.balance.appeal(flow.waiting.front().map_or(0, cost), false));
    }

    /// A failure counts as reported only if a user `attends` to it.
    pub fn poll_ticket(&mut self, Ticket(key, ticket): Ticket, attends: bool, waker: &Waker) -> Poll<Result<()>> {
        let flow = self.flows.get_mut(&key).expect("flows are kept");
        match flow.position(ticket) {
            Some(position) => {
                flow.waiting[position].waker = Some(waker.clone());
                Poll::Pending
            }
            None if ticket <= flow.admitted => Poll::Ready(Ok(())),
            None if attends => Poll::Ready(flow.report()),
            None => Poll::Ready(Ok(())),
        }
    }

    /// Takes back a message that still waits. Returns its actor if it was a tell, which `flush` or shutdown reports
    /// unless the caller `is_told`.
    pub fn withdraw(&mut self, Ticket(key, ticket): Ticket, is_told: bool) -> Option<Address> {
        let flow = self.flows.get_mut(&key)?;
        let was_tell = flow.waiting.remove(flow.position(ticket)?)?.header.kind == Kind::Tell;
        flow.withdrew |= was_tell && !is_told;
        let address = was_tell.then(|| flow.address.clone());
        self.refund(key, Credit::default());
        address
    }

    pub fn refuse(&mut self, key: FlowKey, token: Option<u64>, fingerprint: u64, why: Refusal) {
        let Some(flow) = self.flows.get_mut(&key) else { return };
        let is_final = matches!(why, Refusal::Stopped | Refusal::Panicked(_));
        let error = flow.address.refusal(why.clone(), flow.type_name(fingerprint));
        match token {
            Some(token) => self.answers.resolve(token, Err(error.clone().into())),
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
        let Some(flow) = self.flows.get_mut(&key) else { return };
        let error = flow.address.refusal(why, "message");
        for Waiting { header, waker, .. } in std::mem::take(&mut flow.waiting) {
            match header.kind {
                Kind::Tell if !std::mem::replace(&mut flow.told_of_loss, true) => flow.loss = Some(error.clone()),
                Kind::Tell => {}
                _ => self.answers.resolve(header.token, Err(error.clone().into())),
            }
            waker.into_iter().for_each(Waker::wake);
        }
        flow.stopped.get_or_insert(error);
    }

    /// Gives up the credit of idle flows.
    pub fn tick(&mut self) {
        for (key, flow) in self.flows.iter_mut().filter(|(_, flow)| flow.stopped.is_none()) {
            if flow.waiting.is_empty() && !std::mem::take(&mut flow.busy) {
                self.queues.appeal(*key, flow.balance.appeal(0, true));
            }
        }
    }

    pub fn count_flows(&self) -> usize {
        self.flows.len()
    }

    pub fn count_requests(&self) -> usize {
        self.answers.calls.count()
    }

    #[inline]
    pub fn open_request(&mut self) -> u64 {
        self.answers.open()
    }

    #[inline]
    pub fn resolve(&mut self, token: u64, answer: Answered) {
        self.answers.resolve(token, answer);
    }

    #[inline]
    pub fn poll_request(&mut self, token: u64, waker: &Waker) -> Poll<Answered> {
        self.answers.poll(token, waker)
    }

    pub fn close_request(&mut self, token: u64) {
        self.answers.close(token);
    }
}
