//! A message in a mailbox, and the duty to answer it.

use std::sync::Arc;

use bytes::Bytes;
use conga_core::credit::message_cost;
use conga_core::wire::{Control, Header, Kind, Refusal};

use super::inbound::InFlow;
use crate::Peer;
use crate::lanes::Body;

/// Holds a message's credit, which returns to the sender when this is dropped.
pub struct Receipt {
    flow: Arc<InFlow>,
    cost: usize,
}

impl Receipt {
    pub fn sender(&self) -> &Arc<Peer> {
        &self.flow.peer
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        if let Some(bytes) = self.flow.grant.release(self.cost) {
            self.flow.give_credit(bytes);
        }
    }
}

/// Dropping a letter that was neither answered nor refused tells the sender that the actor stopped.
pub struct Letter {
    pub(super) flow: Arc<InFlow>,
    pub(super) kind: Kind,
    token: u64,
    fingerprint: u64,
    body: Option<Bytes>,
    /// Its place among the tells whose handlers are still running.
    running: Option<u64>,
    answered: bool,
}

impl Letter {
    #[inline]
    pub(super) fn new(flow: Arc<InFlow>, header: &Header, body: Bytes) -> Self {
        let (kind, token, fingerprint) = (header.kind, header.token, header.tag);
        Self { flow, kind, token, fingerprint, body: Some(body), running: None, answered: false }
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
        let body = self.body.take().expect("a letter is opened once");
        let receipt = Receipt { flow: self.flow.clone(), cost: message_cost(body.len()) };
        (body, receipt)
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
        if self.body.is_some() {
            self.open();
        }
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
