//! Sending from any thread, and the futures that wait for credit and answers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use conga_core::wire::{Control, Found, Priority, Refusal};
use conga_core::{Error, Result, limits};

use super::answers::Answered;
use super::outbox::{Envelope, Ticket};
use super::{Address, Answer};
use crate::Peer;
use crate::journal::Deed;
use crate::lanes::Body;

/// Resolves once a tell has its credit. Dropping it earlier takes the message back.
#[derive(Debug)]
pub struct Admission(Option<Box<Unsent>>);

#[derive(Debug)]
enum Unsent {
    Refused(Box<Error>),
    /// It has its credit, but the rank's thread needs turns to write it.
    Queued(Arc<Peer>, Priority),
    Waiting(Arc<Peer>, Ticket),
}

impl Admission {
    #[cold]
    pub fn refused(error: Box<Error>) -> Self {
        Self(Some(Box::new(Unsent::Refused(error))))
    }

    /// If the message waits, a future for when it no longer does. A later loss is left for a later call to report.
    pub fn unattended(mut self) -> Result<Option<impl Future<Output = ()>>> {
        match self.0.take().map(|unsent| *unsent) {
            Some(Unsent::Refused(error)) => Err(*error),
            Some(Unsent::Waiting(peer, ticket)) => Ok(Some(std::future::poll_fn(move |context| {
                peer.outbox.lock().poll_ticket(ticket, false, context.waker()).map(drop)
            }))),
            _ => Ok(None),
        }
    }

    #[inline(never)]
    fn poll_unsent(&mut self, waker: &Waker) -> Poll<Result<(), Box<Error>>> {
        let Some(mut unsent) = self.0.take() else { return Poll::Ready(Ok(())) };
        let (peer, priority) = match *unsent {
            Unsent::Refused(error) => return Poll::Ready(Err(error)),
            Unsent::Queued(peer, priority) => (peer, priority),
            Unsent::Waiting(ref peer, ticket) => {
                let polled = peer.outbox.lock().poll_ticket(ticket, true, waker);
                let Poll::Ready(admitted) = polled else {
                    self.0 = Some(unsent);
                    return Poll::Pending;
                };
                admitted?;
                (peer.clone(), ticket.0.1)
            }
        };
        // If the caller went on to compute on the rank's thread, a message that is partly copied would stay so.
        let streaming = peer.outbox.lock().is_streaming(priority);
        if streaming && peer.node().is_some_and(|node| node.is_on_own_thread()) {
            *unsent = Unsent::Queued(peer, priority);
            self.0 = Some(unsent);
        }
        waker.wake_by_ref();
        Poll::Pending
    }

    #[inline(never)]
    fn withdraw(&self) {
        if let Some(Unsent::Waiting(peer, ticket)) = self.0.as_deref()
            && let Some(to) = peer.drive(|outbox| outbox.withdraw(*ticket))
        {
            alert!("{}", to.withdrawal());
        }
    }
}

impl Future for Admission {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        match self.0 {
            None => Poll::Ready(Ok(())),
            Some(_) => self.poll_unsent(context.waker()).map_err(|error| *error),
        }
    }
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.withdraw();
        }
    }
}

/// Resolves to the peer's answer.
#[derive(Debug)]
pub struct Request {
    peer: Arc<Peer>,
    token: Option<u64>,
    ticket: Option<Box<Ticket>>,
    polled: bool,
}

impl Request {
    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }
}

impl Future for Request {
    type Output = Answered;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let token = self.token.expect("a request is not polled after its answer");
        if !std::mem::replace(&mut self.polled, true) {
            crate::poller::look_ahead();
        }
        let answer = ready!(self.peer.outbox.lock().poll_request(token, context.waker()));
        self.token = None;
        Poll::Ready(answer)
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if let Some(token) = self.token {
            self.peer.drive(|outbox| {
                outbox.close_request(token);
                self.ticket.as_deref().map(|ticket| outbox.withdraw(*ticket))
            });
        }
    }
}

/// A request that its actor's rank holds until it is taken back.
struct Monitor(Request, u64);

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some(token) = self.0.token {
            self.0.peer.control(Priority::Critical, &Control::Monitor { actor: self.1, token, wanted: false });
        }
    }
}

impl Peer {
    #[inline]
    pub fn tell(self: &Arc<Self>, envelope: Envelope<'_>, body: Body<'_>) -> Admission {
        self.journal.note(Deed::SentMessage(self.id));
        self.drive(|outbox| match outbox.post(envelope, None, body) {
            Ok(None) if !outbox.has_backlog() => Admission(None),
            Ok(None) => Admission(Some(Box::new(Unsent::Queued(self.clone(), envelope.priority)))),
            Ok(Some(ticket)) => Admission(Some(Box::new(Unsent::Waiting(self.clone(), *ticket)))),
            Err(error) => Admission::refused(error),
        })
    }

    pub fn try_tell(&self, envelope: Envelope<'_>, body: Body<'_>) -> Result<()> {
        self.journal.note(Deed::SentMessage(self.id));
        self.drive(|outbox| match outbox.has_credit(envelope.to, envelope.priority, body.len()) {
            true => outbox.post(envelope, None, body).map(drop).map_err(|error| *error),
            false => {
                outbox.ask_for_credit(envelope.to, envelope.priority, body.len());
                Err(Error::Full { rank: self.id.index(), actor: envelope.to.name.to_string() })
            }
        })
    }

    #[inline]
    pub fn ask(self: &Arc<Self>, envelope: Envelope<'_>, body: Body<'_>) -> Result<Request, Box<Error>> {
        self.journal.note(Deed::SentMessage(self.id));
        let (peer, mut token) = (self.clone(), 0);
        let ticket = self.drive(|outbox| {
            token = outbox.open_request();
            outbox.post(envelope, Some(token), body).inspect_err(|_| outbox.close_request(token))
        })?;
        Ok(Request { peer, token: Some(token), ticket, polled: false })
    }

    /// Waits until what was sent so far is handled, without taking the news of a loss.
    pub(crate) fn settle(
        self: &Arc<Self>,
        to: &Address,
        priority: Priority,
    ) -> impl Future<Output = Result<()>> + use<> {
        let token = self.drive(|outbox| outbox.flush(to, priority));
        let request =
            token.map(|token| Request { peer: self.clone(), token: Some(token), ticket: None, polled: false });
        let peer = self.clone();
        async move {
            match request {
                Some(request) => request.await.map(drop).map_err(|error| *error),
                None => peer.outbox.lock().check_open(),
            }
        }
    }

    /// Waits until what was sent so far is handled, and fails if any of it was lost.
    pub fn flush(self: &Arc<Self>, to: &Address, priority: Priority) -> impl Future<Output = Result<()>> + use<> {
        let (settled, peer, to) = (self.settle(to, priority), self.clone(), to.clone());
        async move {
            let settled = settled.await;
            peer.outbox.lock().take_loss(&to, priority).and(settled)
        }
    }

    /// Fails if the actor has ended with a tell unhandled, even if that was reported.
    pub fn final_loss(&self, to: &Address, priority: Priority) -> Result<()> {
        self.outbox.lock().final_loss(to, priority).map_or(Ok(()), Err)
    }

    /// Waits until the actor is gone, and gives why.
    pub fn monitor(self: &Arc<Self>, actor: u64) -> impl Future<Output = Result<Refusal>> + Send + use<> {
        let monitor = self.drive(|outbox| outbox.check_open().map(|()| outbox.open_request())).map(|token| {
            self.control(Priority::Critical, &Control::Monitor { actor, token, wanted: true });
            Monitor(Request { peer: self.clone(), token: Some(token), ticket: None, polled: true }, actor)
        });
        async move {
            match (&mut monitor?.0).await.map_err(|error| *error)? {
                Answer::Exited(why) => Ok(*why),
                _ => Err(Error::malformed("a monitor was answered with no exit")),
            }
        }
    }

    /// Waits until the peer has an actor of this name, or has returned from main without one.
    pub async fn lookup(self: &Arc<Self>, name: &str) -> Result<Found> {
        limits::check("bytes in an actor's name", limits::NAME_BYTES, name.len())?;
        let token = self.drive(|outbox| outbox.check_open().map(|()| outbox.open_request()))?;
        let request = Request { peer: self.clone(), token: Some(token), ticket: None, polled: false };
        self.control(Priority::Critical, &Control::Lookup { token, name: name.into() });
        match request.await.map_err(|error| *error)? {
            Answer::Found(Some(found)) => Ok(*found),
            _ => Err(Error::NoSuchActor { rank: self.id.index(), actor: name.into() }),
        }
    }
}
