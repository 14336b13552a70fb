//! The sender's view of its messages to one actor at one priority.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::backlog::Backlog;
use crate::credit::Balance;
use crate::wire::{Priority, Refusal};
use crate::{Error, NodeId};

/// One incarnation of an actor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub node: NodeId,
    pub id: u64,
    pub name: Arc<str>,
}

impl Address {
    pub fn withdrawal(&self) -> Error {
        Error::Withdrawn { rank: self.node.index(), actor: self.name.to_string() }
    }

    pub fn refusal(&self, why: Refusal, message: &'static str) -> Error {
        let (rank, actor) = (self.node.index(), self.name.to_string());
        match why {
            Refusal::Stopped => Error::ActorStopped { rank, actor },
            Refusal::Panicked(text) => Error::ActorPanicked { rank, actor, text },
            Refusal::UnknownType => Error::MessageType { rank, actor, message },
            Refusal::OutOfMemory(failure) => failure.into(),
            Refusal::Rejected(problem) => Error::Rejected { rank, actor, problem },
            Refusal::Deadlock(cycle) => Error::Deadlock { cycle },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MessageType {
    pub name: &'static str,
    pub fingerprint: u64,
}

pub type FlowKey = (u64, Priority);

pub(super) struct SharedFlush {
    pub token: u64,
    /// The token of the flush whose answer it takes.
    pub sent: u64,
}

pub(super) struct Flow<B> {
    /// Its `name` is a private copy, whose reference count shows whether a call still needs the flow.
    pub address: Address,
    /// The name in a user's handle to the actor, which shows whether that handle is alive.
    handle: Weak<str>,
    pub balance: Balance,
    pub waiting: Backlog<B>,
    /// Tickets up to this one have left the queue for the lane.
    pub admitted: u64,
    /// The tickets that were last failed together, and why.
    pub failed: Option<Box<(RangeInclusive<u64>, Error)>>,
    /// Why the actor takes nothing more.
    pub stopped: Option<Error>,
    pub is_finished: bool,
    /// Messages that travel through other ranks, such as relayed tells. They are numbered as requests are.
    pub detours: BTreeSet<u64>,
    /// The tokens of flushes that the receiver has answered, but that still wait for earlier detours.
    pub late_flushes: Vec<u64>,
    /// The token of an unanswered flush that no message has followed, or 0. Flushes take no credit, so further ones
    /// share its frame.
    pub open_flush: u64,
    pub sharing: Vec<SharedFlush>,
    /// A message was lost, and the user has not been told.
    pub loss: Option<Error>,
    /// The actor stopped with tells unread, and `loss` has been set for that once.
    pub told_of_loss: bool,
    /// A tell was taken back, and the user has not been told. Unlike a loss, that fails no later send.
    pub withdrew: bool,
    /// Tells so far, and how many of them a flush has confirmed.
    pub tells: u64,
    pub flushed_tells: u64,
    /// Whether anything was posted since the last tick.
    pub busy: bool,
    /// Refusals name a type only by its fingerprint.
    types: SmallVec<[MessageType; 2]>,
}

impl<B> Flow<B> {
    pub fn new(address: &Address) -> Self {
        Self {
            address: Address { name: Arc::from(&*address.name), ..*address },
            handle: Arc::downgrade(&address.name),
            balance: Balance::default(),
            waiting: Backlog::default(),
            admitted: 0,
            failed: None,
            stopped: None,
            is_finished: false,
            detours: BTreeSet::new(),
            late_flushes: Vec::new(),
            open_flush: 0,
            sharing: Vec::new(),
            loss: None,
            told_of_loss: false,
            withdrew: false,
            tells: 0,
            flushed_tells: 0,
            busy: false,
            types: SmallVec::new(),
        }
    }

    #[inline]
    pub fn remember(&mut self, message: &MessageType) {
        if !self.types.iter().any(|known| known.fingerprint == message.fingerprint) {
            self.types.push(*message);
        }
    }

    pub fn type_name(&self, fingerprint: u64) -> &'static str {
        self.types.iter().find(|known| known.fingerprint == fingerprint).map_or("message", |known| known.name)
    }

    #[inline]
    pub fn is_sound(&self) -> bool {
        self.loss.is_none() && self.stopped.is_none()
    }

    /// Takes the error that the user must hear before sending more.
    pub fn report(&mut self) -> Result<(), Error> {
        self.loss.take().or_else(|| self.stopped.clone()).map_or(Ok(()), Err)
    }

    /// Takes what a flush or shutdown must report.
    pub fn take_loss(&mut self) -> Option<Error> {
        self.loss.take().or_else(|| std::mem::take(&mut self.withdrew).then(|| self.address.withdrawal()))
    }

    pub fn has_loss(&self) -> bool {
        self.loss.is_some() || self.withdrew
    }

    pub fn note_handle(&mut self, to: &Address) {
        if self.handle.strong_count() == 0 {
            self.handle = Arc::downgrade(&to.name);
        }
    }

    /// Whether a call still waits on it, or the handle that began it is alive.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.address.name) > 1 || self.handle.strong_count() > 0 || !self.detours.is_empty()
    }

    /// Whether only detours ever used it. The receiver may then not know of the flow, and would never say that its
    /// actor has stopped.
    pub fn is_blank(&self) -> bool {
        self.types.is_empty() && self.stopped.is_none() && self.detours.is_empty() && self.sharing.is_empty()
    }

    /// The tokens that the answer to this flush is for.
    pub fn end_flush(&mut self, sent: u64) -> SmallVec<[u64; 1]> {
        if self.open_flush == sent {
            self.open_flush = 0;
        }
        self.sharing.extract_if(.., |flush| flush.sent == sent).map(|flush| flush.token).chain([sent]).collect()
    }
}
