//! The messages between a rank and one other, or itself.

use std::fmt;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::task::Waker;

use conga_core::journal::Journal;
use conga_core::limits::Limits;
use conga_core::mailbox::Addressee;
use conga_core::memory::Reservation;
use conga_core::outbox::{self, Ticket, Transmit};
use conga_core::wire::Header;
use conga_core::{Departure, Error, NodeId};
use conga_transport::waits::Waits;
use conga_transport::{Body, BriefLock, Link, Payload, Via, Worker};

use super::Messenger;
use super::inbound::Inbound;
use crate::trace::Tracer;

pub type Answer = outbox::Answer<Payload>;
type Outbox = outbox::Outbox<ToPeer>;

pub(super) struct ToPeer(Arc<Link>);

impl Transmit for ToPeer {
    type Body<'a> = Body<'a>;
    type Reply = Payload;

    fn empty() -> Body<'static> {
        Body::EMPTY
    }

    fn peer(&self) -> NodeId {
        self.0.id
    }

    #[inline(always)]
    fn lost(&self) -> Option<&Departure> {
        self.0.lost.get()
    }

    #[inline(always)]
    fn len(body: &Body<'_>) -> usize {
        body.len()
    }

    #[inline(always)]
    fn send(&self, header: Header, body: &mut Body<'_>) {
        self.0.send_from(header, body, Via::MESSAGE);
    }

    fn keep(&self, body: &mut Body<'_>) -> (Body<'static>, Option<Reservation>) {
        body.take().keep(&self.0.memory.staging)
    }
}

pub struct Peer {
    link: Arc<Link>,
    pub limits: Limits,
    pub tracer: Option<Arc<Tracer>>,
    pub waits: Arc<Waits>,
    pub(super) worker: Arc<Worker>,
    pub(super) journal: Arc<Journal>,
    /// It is locked before the link.
    pub(super) outbox: BriefLock<Outbox>,
    pub(super) inbound: Inbound,
    /// Its reference count says how many asks over a network are being awaited, since each holds a clone.
    pub(super) awaited_asks: Arc<()>,
    pub is_draining: AtomicBool,
    /// It has been told that this rank is draining.
    pub(super) is_warned: AtomicBool,
    messenger: Weak<Messenger>,
}

impl Peer {
    pub(super) fn new(link: &Arc<Link>, messenger: &Messenger) -> Self {
        let services = &messenger.services;
        Self {
            link: link.clone(),
            limits: *services.limits(),
            tracer: services.tracer.clone(),
            waits: services.waits.clone(),
            worker: services.worker.clone(),
            journal: services.journal.clone(),
            outbox: BriefLock::new(Outbox::new(ToPeer(link.clone()), services.limits())),
            inbound: Inbound::default(),
            awaited_asks: Arc::default(),
            is_draining: AtomicBool::new(false),
            is_warned: AtomicBool::new(false),
            messenger: messenger.this.clone(),
        }
    }

    pub(crate) fn messenger(&self) -> Option<Arc<Messenger>> {
        self.messenger.upgrade()
    }

    #[inline(always)]
    pub(super) fn drive<R>(&self, change: impl FnOnce(&mut Outbox) -> R) -> R {
        change(&mut self.outbox.lock())
    }

    pub(super) fn close(&self, error: &Error) {
        self.outbox.lock().close(error);
        self.inbound.close();
    }
}

impl Addressee for Peer {
    fn rank(&self) -> NodeId {
        self.id
    }

    fn backlog_with(&self, ticket: Ticket, waker: Option<&Waker>) -> Option<usize> {
        self.outbox.lock().backlog_with(ticket, waker)
    }
}

impl Deref for Peer {
    type Target = Link;

    #[inline]
    fn deref(&self) -> &Link {
        &self.link
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.id.0).finish()
    }
}
