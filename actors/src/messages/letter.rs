//! A message in a mailbox, and the duty to answer it.

use std::sync::Arc;

use conga_core::memory::{Domain, MemoryKind, Reservation};
use conga_core::wire::{Control, Header, Kind, Refusal};
use conga_core::{NodeId, Result};

use super::flow::InFlow;
use crate::Peer;
use crate::journal::Deed;
use crate::lanes::{Body, Parcel};

/// Holds a message's credit and its charge to the queues, which end when this is dropped.
pub struct Receipt {
    flow: Arc<InFlow>,
    bytes: usize,
    memory: MemoryKind,
    /// The rank that sent it first.
    pub origin: NodeId,
    /// What a domain of the user's is charged in place of both.
    kept: Option<Box<Reservation>>,
}

impl Receipt {
    pub fn sender(&self) -> &Arc<Peer> {
        &self.flow.peer
    }

    pub fn keep(&mut self, domain: &Domain) -> Result<()> {
        let reservation = domain.try_reserve(self.memory, self.bytes)?;
        if self.kept.replace(Box::new(reservation)).is_none() {
            self.flow.release(self.bytes, self.memory);
        }
        Ok(())
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        if self.kept.is_none() {
            self.flow.release(self.bytes, self.memory);
        }
    }
}

/// Dropping a letter that was neither answered nor refused tells the sender that the actor stopped.
pub struct Letter {
    pub(super) flow: Arc<InFlow>,
    pub(super) kind: Kind,
    token: u64,
    fingerprint: u64,
    /// Its place among the tells whose handlers are still running.
    running: Option<u64>,
    body: Parcel,
    /// What it holds of its credit until it is opened: the length that was sent, and the kind of memory.
    unopened: Option<(u32, MemoryKind)>,
    answered: bool,
}

impl Letter {
    /// Puts a frame in its actor's mailbox, or refuses it if its body was lost on the way. Gives the letter back if
    /// the actor has ended.
    #[inline(always)]
    pub(super) fn post(flow: &Arc<InFlow>, header: &Header, body: Body<'_>) -> Result<Option<Self>> {
        let (kind, token, fingerprint, mut lost) = (header.kind, header.token, header.tag, None);
        let (body, memory) = Parcel::of(body).unwrap_or_else(|failure| {
            lost = Some(Box::new(failure));
            (Parcel::EMPTY, MemoryKind::Host)
        });
        if kind != Kind::Flush {
            flow.arrive(header.len as usize, memory)?;
        }
        let unopened = (kind != Kind::Flush).then_some((header.len, memory));
        let mut letter =
            Self { flow: flow.clone(), kind, token, fingerprint, running: None, body, unopened, answered: false };
        let Some(failure) = lost else { return Ok(flow.mailbox.push(letter)) };
        letter.refuse(Refusal::OutOfMemory(*failure));
        Ok(None)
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
    pub fn open(&mut self) -> (Parcel, Receipt) {
        let (bytes, memory) = self.unopened.take().expect("a letter is opened once");
        let relayed = self.token.checked_sub(1).filter(|_| self.kind == Kind::Tell);
        let origin = relayed.map_or(self.flow.peer.id, |origin| NodeId(origin as u32));
        self.flow.peer.journal.note(Deed::BeganHandler(origin));
        let receipt = Receipt { origin, flow: self.flow.clone(), bytes: bytes as usize, memory, kept: None };
        (std::mem::replace(&mut self.body, Parcel::EMPTY), receipt)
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

    fn conclude(&mut self) {
        if let Some((bytes, memory)) = self.unopened {
            self.flow.release(bytes as usize, memory);
        }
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

impl Drop for Letter {
    #[inline]
    fn drop(&mut self) {
        if !self.answered || self.running.is_some() || self.unopened.is_some() {
            self.conclude();
        }
    }
}
