//! Sending from any thread, and the futures that wait for credit and answers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use conga_core::journal::JournalEntry;
use conga_core::outbox::{Address, BACKLOG, Envelope, FlowKey, Ticket};
use conga_core::wire::{Control, Found, LookupWait, Priority, Refusal};
use conga_core::{Error, NodeId, Result, limits};
use conga_transport::waits::Timer;
use conga_transport::{Body, Wait as Driving};

use super::waiter::{Awaited, Entry, Wait};
use super::{Answer, Mailbox, Peer};

/// Resolves once a tell has its credit. Dropping it earlier takes the message back.
#[derive(Debug)]
pub struct Admission(Option<Box<Unsent>>);

#[derive(Debug)]
enum Unsent {
    Refused(Box<Error>, Arc<Peer>, Address, Priority),
    Waiting(WaitingTell, Ticket),
}

/// A tell that has to wait.
#[derive(Debug)]
struct WaitingTell {
    peer: Arc<Peer>,
    actor: Arc<str>,
    message: &'static str,
    timer: Timer,
    driving: Driving,
    entry: Option<Box<Entry>>,
}

impl WaitingTell {
    /// `pinned` is the copy of the actor's name that the flow keeps, if there is one.
    fn new(peer: &Arc<Peer>, Envelope { to, message, .. }: Envelope<'_>, pinned: Option<Arc<str>>) -> Self {
        let actor = pinned.unwrap_or_else(|| to.name.clone());
        Self {
            peer: peer.clone(),
            actor,
            message: message.name,
            timer: Timer::default(),
            driving: Driving::Fresh,
            entry: None,
        }
    }

    fn poll_timer(&mut self, waker: &Waker) -> Poll<Error> {
        let Self { peer, actor, message, timer, .. } = self;
        let describe = || format!("telling actor {actor:?} on rank {} `{message}` (it has too much unread)", peer.id.0);
        timer.poll(&peer.waits, waker, describe)
    }

    fn until_resumed(mut self, ticket: Ticket, mailbox: Option<Arc<Mailbox>>) -> impl Future<Output = ()> {
        std::future::poll_fn(move |context| {
            let has_left = self.peer.outbox.lock().poll_ticket(ticket, false, context.waker()).is_ready();
            if has_left || mailbox.as_ref().is_some_and(|mailbox| mailbox.poll_passes(context.waker())) {
                return Poll::Ready(());
            }
            self.poll_timer(context.waker()).map(drop)
        })
    }
}

impl Admission {
    /// If it is dropped unpolled, `error` is left for a later call to report.
    #[cold]
    pub fn refused(error: Box<Error>, peer: &Arc<Peer>, to: &Address, priority: Priority) -> Self {
        Self(Some(Box::new(Unsent::Refused(error, peer.clone(), to.clone(), priority))))
    }

    /// Past `deadline`, a message that still waits for credit is taken back, and the tell fails.
    #[inline]
    pub fn within(mut self, deadline: Option<Duration>) -> Self {
        if let Some(Unsent::Waiting(tell, _)) = self.0.as_deref_mut() {
            tell.timer = tell.peer.waits.timer(deadline);
        }
        self
    }

    /// Lets the tell go on without being awaited, for a sync handler. `sender` finds the mailbox of that handler's
    /// actor.
    ///
    /// If the actor must pause until the tell has credit, this returns a future for the end of the pause. If the
    /// message is lost later, a later call reports that.
    pub fn unattended(
        mut self,
        sender: &dyn Fn() -> Option<Arc<Mailbox>>,
    ) -> Result<Option<impl Future<Output = ()> + use<>>> {
        match self.0.take().map(|unsent| *unsent) {
            Some(Unsent::Refused(error, _, to, _)) => {
                let is_full = matches!(*error, Error::Limit { limit: BACKLOG, .. });
                let cycle = is_full.then(sender).flatten().and_then(|mailbox| mailbox.cycle(&to));
                Err(cycle.map_or(*error, |cycle| Error::Deadlock { cycle }))
            }
            Some(Unsent::Waiting(tell, ticket)) => {
                let mailbox = sender();
                let must_wait = mailbox.as_ref().is_none_or(|mailbox| mailbox.pause(&tell.peer, ticket));
                Ok(must_wait.then(|| tell.until_resumed(ticket, mailbox)))
            }
            _ => Ok(None),
        }
    }

    #[inline(never)]
    fn poll_unsent(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Box<Error>>> {
        let Some(Unsent::Waiting(tell, ticket)) = self.0.as_deref_mut() else {
            let Some(Unsent::Refused(error, ..)) = self.0.take().map(|unsent| *unsent) else {
                return Poll::Ready(Ok(()));
            };
            return Poll::Ready(Err(error));
        };
        let (peer, ticket) = (&tell.peer, *ticket);
        ready!(tell.driving.poll(&peer.worker, context, || peer.outbox.lock().backlog_with(ticket, None).is_none()));
        let polled = peer.outbox.lock().poll_ticket(ticket, true, context.waker());
        let outcome = match polled {
            Poll::Ready(admitted) => admitted,
            Poll::Pending => {
                let wait = || Wait { peer: peer.clone(), flow: ticket.flow, awaited: Awaited::Credit(ticket.number) };
                tell.entry = tell.entry.take().or_else(|| Entry::new(wait));
                let late = ready!(tell.poll_timer(context.waker()));
                // The credit came just then, and has woken this task.
                if tell.peer.outbox.lock().withdraw(ticket, true).is_none() {
                    return Poll::Pending;
                }
                Err(late)
            }
        };
        self.0 = None;
        Poll::Ready(outcome.map_err(Box::new))
    }

    #[inline(never)]
    fn abandon(&mut self) {
        match self.0.take().map(|unsent| *unsent) {
            Some(Unsent::Refused(error, peer, to, priority)) => peer.note_loss(&to, priority, *error),
            Some(Unsent::Waiting(tell, ticket)) => {
                if let Some(to) = tell.peer.drive(|outbox| outbox.withdraw(ticket, false)) {
                    alert!("{}", to.withdrawal());
                }
            }
            _ => {}
        }
    }
}

impl Future for Admission {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        match self.0 {
            None => Poll::Ready(Ok(())),
            Some(_) => self.poll_unsent(context).map_err(|error| *error),
        }
    }
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.abandon();
        }
    }
}

/// Resolves to the peer's answer.
#[derive(Debug)]
pub struct Request {
    pub(super) peer: Arc<Peer>,
    token: Option<u64>,
    ticket: Option<Box<Ticket>>,
    pub(super) driving: Driving,
    subject: Subject,
    /// The priority of an ask that may be cancelled.
    cancels_at: Option<Priority>,
    /// It has failed, and no handler has seen it or will.
    pub is_unhandled: bool,
    /// Counts it among the asks that are being awaited.
    awaited: Option<Arc<()>>,
}

/// What a request waits for, which a search for a deadlock follows. It is `Entered` once it is listed in its scope.
#[derive(Debug)]
enum Subject {
    Nothing,
    Ask(u64, Priority),
    Flush(u64, Priority),
    Entered { _entry: Box<Entry> },
}

impl Request {
    fn new(peer: &Arc<Peer>, token: u64, subject: Subject) -> Self {
        let (peer, driving) = (peer.clone(), Driving::Fresh);
        Self {
            peer,
            token: Some(token),
            ticket: None,
            driving,
            subject,
            cancels_at: None,
            is_unhandled: false,
            awaited: None,
        }
    }

    pub(super) fn token(&self) -> u64 {
        self.token.expect("a request is not polled after its answer")
    }

    #[inline(always)]
    pub(super) fn conclude(&mut self, answer: Result<Answer, Box<Error>>) -> Result<Answer, Box<Error>> {
        self.token = None;
        match answer {
            Ok(Answer::Unhandled(error)) => {
                self.is_unhandled = true;
                Err(error)
            }
            answer => answer,
        }
    }

    pub(super) fn cancel(&self, token: u64) {
        if let Some(priority) = self.cancels_at {
            self.peer.cancel(token, priority);
        }
    }

    fn abandon(&self, token: u64) {
        let withdrawn = self.peer.drive(|outbox| {
            outbox.close_request(token);
            outbox.withdraw(*self.ticket.as_deref()?, true)
        });
        if withdrawn.is_none() {
            self.cancel(token);
        }
    }

    /// Takes the message back if it still waits for credit, and returns whether it did.
    pub fn withdraw(&mut self) -> bool {
        self.ticket.take().is_some_and(|ticket| self.peer.drive(|outbox| outbox.withdraw(*ticket, true)).is_some())
    }

    #[inline]
    pub(super) fn enter_scope(&mut self, token: u64) {
        let (flow, awaited): (FlowKey, _) = match self.subject {
            Subject::Ask(actor, priority) => ((actor, priority), Awaited::Reply(token)),
            Subject::Flush(actor, priority) => ((actor, priority), Awaited::Flush(token)),
            _ => return,
        };
        if let Some(_entry) = Entry::new(|| Wait { peer: self.peer.clone(), flow, awaited }) {
            self.subject = Subject::Entered { _entry };
        }
    }

    /// Polls it with a timer, which it uses only if it has to wait.
    #[inline]
    pub fn poll_within(
        &mut self,
        timer: &mut Timer,
        context: &mut Context<'_>,
        describe: impl FnOnce(NodeId) -> String,
    ) -> Poll<Result<Answer, Box<Error>>> {
        match Pin::new(&mut *self).poll(context) {
            Poll::Pending => {
                timer.poll(&self.peer.waits, context.waker(), || describe(self.peer.id)).map(|late| Err(late.into()))
            }
            answered => answered,
        }
    }

    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }
}

impl Future for Request {
    type Output = Result<Answer, Box<Error>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let token = self.token();
        let Self { peer, driving, subject, awaited, .. } = &mut *self;
        if *driving == Driving::Fresh && peer.worker.has_unsent() && matches!(subject, Subject::Ask(..)) {
            // If other asks are being awaited, let their tasks run first. Driving the worker for this reply alone would
            // send the asks one at a time.
            if Arc::strong_count(awaited.insert(peer.awaited_asks.clone())) > 2 {
                ready!(driving.give_way(&peer.worker, context));
            }
        }
        ready!(driving.poll(&peer.worker, context, || peer.outbox.lock().has_answer(token)));
        let answer = self.peer.outbox.lock().poll_request(token, context.waker());
        match answer {
            Poll::Ready(answer) => Poll::Ready(self.conclude(answer)),
            Poll::Pending => {
                self.enter_scope(token);
                Poll::Pending
            }
        }
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if let Some(token) = self.token {
            self.abandon(token);
        }
    }
}

/// A monitor's request. Dropping it unanswered removes it from the actor's rank.
struct Monitor {
    request: Request,
    actor: u64,
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some(token) = self.request.token {
            self.request
                .peer
                .control(Priority::Critical, &Control::Monitor { actor: self.actor, token, wanted: false });
        }
    }
}

/// A look-up's request. Dropping it unanswered removes it from the peer.
struct Lookup<'a> {
    request: Request,
    name: &'a str,
}

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        if let Some(token) = self.request.token {
            self.request
                .peer
                .control(Priority::Critical, &Control::Lookup { token, name: self.name.into(), patience: None });
        }
    }
}

/// Describes a flush, for the log of a long wait or a deadline's error.
pub fn flushing(actor: &str, rank: NodeId) -> String {
    format!("flushing the messages to actor {actor:?} on rank {}", rank.0)
}

impl Peer {
    pub fn tell(self: &Arc<Self>, envelope: Envelope<'_>, body: &mut Body<'_>) -> Admission {
        self.journal.note(JournalEntry::SentMessage(self.id));
        let mut outbox = self.outbox.lock();
        let admission = match outbox.post(envelope, None, body) {
            Ok(None) => Admission(None),
            Ok(Some(ticket)) => Admission(Some(Box::new(Unsent::Waiting(
                WaitingTell::new(self, envelope, outbox.pin(ticket.flow)),
                *ticket,
            )))),
            Err(error) => Admission::refused(error, self, envelope.to, envelope.priority),
        };
        drop(outbox);
        self.worker.leave_sending();
        admission
    }

    pub fn try_tell(&self, envelope: Envelope<'_>, body: &mut Body<'_>) -> Result<()> {
        self.journal.note(JournalEntry::SentMessage(self.id));
        let outcome = self.drive(|outbox| match outbox.has_credit(envelope.to, envelope.priority, body.len()) {
            true => outbox.post(envelope, None, body).map(drop).map_err(|error| *error),
            false => {
                outbox.ask_for_credit(envelope.to, envelope.priority, body.len());
                Err(Error::Full { rank: self.id.index(), actor: envelope.to.name.to_string() })
            }
        });
        self.worker.leave_sending();
        outcome
    }

    pub fn ask(self: &Arc<Self>, envelope: Envelope<'_>, body: &mut Body<'_>) -> Result<Request, Box<Error>> {
        self.send_ask(envelope, body, false)
    }

    #[inline(always)]
    pub(super) fn send_ask(
        self: &Arc<Self>,
        envelope: Envelope<'_>,
        body: &mut Body<'_>,
        is_stream: bool,
    ) -> Result<Request, Box<Error>> {
        self.journal.note(JournalEntry::SentMessage(self.id));
        let mut outbox = self.outbox.lock();
        let token = outbox.open_request(envelope.origin);
        let ticket = outbox.post(envelope, Some(token), body).inspect_err(|_| outbox.close_request(token))?;
        if is_stream {
            outbox.open_stream(token);
        }
        drop(outbox);
        let (subject, driving) = (Subject::Ask(envelope.to.id, envelope.priority), Driving::Fresh);
        let cancels_at = envelope.is_cancellable.then_some(envelope.priority);
        Ok(Request {
            peer: self.clone(),
            token: Some(token),
            ticket,
            driving,
            subject,
            cancels_at,
            is_unhandled: false,
            awaited: None,
        })
    }

    /// Sends a question of Conga's own.
    pub(super) fn request(
        self: &Arc<Self>,
        priority: Priority,
        question: impl FnOnce(u64) -> Control,
    ) -> Result<Request> {
        let token = self.drive(|outbox| outbox.check_open().map(|()| outbox.open_request(None)))?;
        self.control(priority, &question(token));
        Ok(Request::new(self, token, Subject::Nothing))
    }

    /// As `settle`, for every actor and priority.
    pub(super) async fn settle_all(self: &Arc<Self>) {
        let flows = self.outbox.lock().flows();
        futures::future::join_all(flows.iter().map(|(to, priority)| self.settle(to, *priority))).await;
    }

    /// Waits until what was sent so far is handled. Unlike `flush`, it leaves any loss for a later call to report.
    pub fn settle(self: &Arc<Self>, to: &Address, priority: Priority) -> impl Future<Output = Result<()>> + use<> {
        let token = self.drive(|outbox| outbox.flush(to, priority));
        let request = token.map(|token| Request::new(self, token, Subject::Flush(to.id, priority)));
        let (peer, Address { node, name, .. }) = (self.clone(), to.clone());
        let settled = async move {
            match request {
                Some(request) => request.await.map(drop).map_err(|error| *error),
                None => peer.outbox.lock().check_open(),
            }
        };
        self.waits.watch(None, settled, move || flushing(&name, node))
    }

    /// Fails if something that was sent is lost, and no call has said so.
    pub fn take_loss(&self, to: &Address, priority: Priority) -> Result<()> {
        self.outbox.lock().take_loss(to, priority)
    }

    /// Notes that the user is being told why an ask was refused. If that is the loss of an earlier tell, it need not be
    /// reported again.
    pub fn note_reported(&self, to: &Address, priority: Priority, refusal: &Error) {
        self.outbox.lock().note_reported(to, priority, refusal);
    }

    /// Waits until what was sent so far is handled, and fails if any of it was lost.
    pub fn flush(self: &Arc<Self>, to: &Address, priority: Priority) -> impl Future<Output = Result<()>> + use<> {
        let name = self.outbox.lock().pin((to.id, priority)).unwrap_or_else(|| to.name.clone());
        let (settled, peer, to) = (self.settle(to, priority), self.clone(), Address { name, ..*to });
        async move {
            let settled = settled.await;
            peer.take_loss(&to, priority).and(settled)
        }
    }

    /// Waits until the actor is gone, and gives why.
    pub fn monitor(self: &Arc<Self>, actor: u64) -> impl Future<Output = Result<Refusal>> + Send + use<> {
        let request = self.request(Priority::Critical, |token| Control::Monitor { actor, token, wanted: true });
        let monitor = request.map(|mut request| {
            request.driving = Driving::Spent;
            Monitor { request, actor }
        });
        async move {
            match (&mut monitor?.request).await.map_err(|error| *error)? {
                Answer::Exited(why) => Ok(*why),
                _ => Err(Error::malformed("a monitor was answered with no exit")),
            }
        }
    }

    /// Waits until the peer has an actor of this name, or has returned from main without one.
    pub async fn lookup(self: &Arc<Self>, name: &str) -> Result<Found> {
        let describe = || format!("looking up actor {name:?} on rank {}", self.id.0);
        let found = self.waits.watch(None, self.find(name, LookupWait::UntilMainReturns), describe).await?;
        found.ok_or_else(|| Error::NoSuchActor { rank: self.id.index(), actor: name.into() })
    }

    /// As `lookup`, but a long wait is not logged.
    pub async fn find(self: &Arc<Self>, name: &str, patience: LookupWait) -> Result<Option<Found>> {
        limits::check("bytes in an actor's name", limits::NAME_BYTES, name.len())?;
        let question = |token| Control::Lookup { token, name: name.into(), patience: Some(patience) };
        let mut lookup = Lookup { request: self.request(Priority::Critical, question)?, name };
        match (&mut lookup.request).await.map_err(|error| *error)? {
            Answer::Found(found) => Ok(found.map(|found| *found)),
            _ => Err(Error::malformed("a look-up was answered with no actor")),
        }
    }
}
