//! A message in a mailbox, and the duty to answer it.

use std::sync::Arc;

use bytes::Bytes;
use conga_core::Result;
use conga_core::credit::message_cost;
use conga_core::memory::{Domain, MemoryFailure, MemoryKind, Reservation};
use conga_core::wire::{Control, Header, Kind, Refusal};

use super::flow::InFlow;
use crate::Peer;
use crate::lanes::Body;

/// Holds a message's credit and its charge to the queues, which end when this is dropped.
pub struct Receipt {
    flow: Arc<InFlow>,
    bytes: usize,
    memory: MemoryKind,
    /// What a domain of the user's is charged in place of both.
    kept: Option<Box<Reservation>>,
}

impl Receipt {
    #[inline]
    fn new(flow: Arc<InFlow>, bytes: usize, memory: MemoryKind) -> Self {
        flow.peer.memory.queues.add(memory, memory.aligned(bytes));
        Self { flow, bytes, memory, kept: None }
    }

    pub fn sender(&self) -> &Arc<Peer> {
        &self.flow.peer
    }

    pub fn keep(&mut self, domain: &Domain) -> Result<()> {
        let reservation = domain.try_reserve(self.memory, self.bytes)?;
        if self.kept.replace(Box::new(reservation)).is_none() {
            self.release();
        }
        Ok(())
    }

    #[inline]
    fn release(&self) {
        self.flow.peer.memory.queues.subtract(self.memory, self.memory.aligned(self.bytes));
        self.flow.release(message_cost(self.bytes));
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        if self.kept.is_none() {
            self.release();
        }
    }
}

/// Dropping a letter that was neither answered nor refused tells the sender that the actor stopped.
pub struct Letter {
    pub(super) flow: Arc<InFlow>,
    pub(super) kind: Kind,
    token: u64,
    fingerprint: u64,
    /// `None` for a flush, and once it is opened.
    contents: Option<(Bytes, Receipt)>,
    /// Its place among the tells whose handlers are still running.
    running: Option<u64>,
    answered: bool,
}

impl Letter {
    /// With a failure if its body was lost on the way.
    #[inline]
    pub(super) fn new(flow: Arc<InFlow>, header: &Header, body: Body<'_>) -> Result<(Self, Option<MemoryFailure>)> {
        let (kind, token, fingerprint, bytes) = (header.kind, header.token, header.tag, header.len as usize);
        let (mut contents, mut lost) = (None, None);
        if kind != Kind::Flush {
            flow.arrive(message_cost(bytes))?;
            let (body, memory) = body.arrive().unwrap_or_else(|failure| {
                lost = Some(failure);
                (Bytes::new(), MemoryKind::Host)
            });
            contents = Some((body, Receipt::new(flow.clone(), bytes, memory)));
        }
        Ok((Self { flow, kind, token, fingerprint, contents, running: None, answered: false }, lost))
    }

    #[inline]
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    #[inline]
    pub fn peer(&self) -> &Arc<Peer> {
        &self.flow.peer
    }

    #[inline]
    pub fn wants_reply(&self) -> bool {
        self.kind == Kind::Ask
    }

    #[inline]
    pub fn open(&mut self) -> (Bytes, Receipt) {
        self.contents.take().expect("a letter is opened once")
    }

    /// The handler goes on in a future, which later flushes wait for if this is a tell.
    pub fn defer(&mut self) {
        if self.kind == Kind::Tell {
            self.running = Some(self.flow.mailbox.start_running());
        }
    }

    #[inline]
    pub fn reply(&self, body: Body<'_>) {
        let InFlow { peer, priority, .. } = &*self.flow;
        if peer.lost.get().is_none() {
            peer.inbound.sent_reply(body.len());
            peer.send(Header::new(Kind::Reply, *priority, 0, 0, self.token), body);
        }
    }

    /// It was handled, and any reply is sent.
    #[inline]
    pub fn finish(mut self) {
        self.answered = true;
    }

    pub fn refuse(&mut self, why: Refusal) {
        let (actor, token) = (self.flow.mailbox.id, self.wants_reply().then_some(self.token));
        self.answered = true;
        self.flow
            .peer
            .control(self.flow.priority, &Control::Refused { actor, token, fingerprint: self.fingerprint, why });
    }

    /// The handler panicked, which stops the actor.
    pub fn panicked(mut self, text: String) {
        let mailbox = self.flow.mailbox.clone();
        self.refuse(Refusal::Panicked(text.clone()));
        drop(self);
        mailbox.close(Refusal::Panicked(text));
    }
}

impl Drop for Letter {
    #[inline]
    fn drop(&mut self) {
        if self.kind == Kind::Flush {
            let (actor, tells, token) = (self.flow.mailbox.id, self.fingerprint, self.token);
            self.flow.peer.control(self.flow.priority, &Control::Flushed { actor, tells, token });
        } else if !self.answered {
            let dropped = || Refusal::Rejected("its handler's future panicked or was dropped".into());
            self.refuse(self.flow.mailbox.fate().unwrap_or_else(dropped));
        }
        if let Some(place) = self.running {
            self.flow.mailbox.stop_running(place);
        }
    }
}
