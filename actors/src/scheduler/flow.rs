//! The sender's view of its messages to one actor at one priority.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use conga_core::credit::Balance;
use conga_core::memory::Reservation;
use conga_core::wire::{Header, Priority, Refusal};
use conga_core::{Error, NodeId};
use smallvec::SmallVec;

use crate::lanes::Body;

/// One incarnation of an actor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub node: NodeId,
    pub id: u64,
    pub name: Arc<str>,
}

impl Address {
    pub(super) fn withdrawal(&self) -> Error {
        Error::Withdrawn { rank: self.node.index(), actor: self.name.to_string() }
    }

    pub(crate) fn refusal(&self, why: Refusal, message: &'static str) -> Error {
        let (rank, actor) = (self.node.index(), self.name.to_string());
        match why {
            Refusal::Stopped => Error::ActorStopped { rank, actor },
            Refusal::Panicked(text) => Error::ActorPanicked { rank, actor, text },
            Refusal::UnknownType => Error::MessageType { rank, actor, message },
            Refusal::OutOfMemory(failure) => failure.into(),
            Refusal::Rejected(problem) => Error::Rejected { rank, actor, problem },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MessageType {
    pub name: &'static str,
    pub fingerprint: u64,
}

pub(super) type FlowKey = (u64, Priority);

pub(super) struct Waiting {
    pub ticket: u64,
    pub header: Header,
    pub body: Body<'static>,
    pub _charge: Option<Reservation>,
    pub waker: Option<Waker>,
}

pub(super) struct Flow {
    pub address: Address,
    pub balance: Balance,
    /// In the order of the calls, and so of their tickets.
    pub waiting: VecDeque<Waiting>,
    pub tickets: u64,
    /// Tickets up to this one have left the queue for the lane.
    pub admitted: u64,
    /// Why the actor takes nothing more.
    pub stopped: Option<Error>,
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

impl Flow {
    pub fn new(address: &Address) -> Self {
        Self {
            address: address.clone(),
            balance: Balance::default(),
            waiting: VecDeque::new(),
            tickets: 0,
            admitted: 0,
            stopped: None,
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
    pub fn remember(&mut self, message: MessageType) {
        if !self.types.iter().any(|known| known.fingerprint == message.fingerprint) {
            self.types.push(message);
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

    pub fn position(&self, ticket: u64) -> Option<usize> {
        self.waiting.binary_search_by_key(&ticket, |waiting| waiting.ticket).ok()
    }
}
