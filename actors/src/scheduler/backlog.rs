//! One flow's messages that wait for credit, in the order of their calls and so of their tickets.

use std::collections::VecDeque;
use std::task::Waker;

use conga_core::credit::message_cost;
use conga_core::memory::Reservation;
use conga_core::wire::{Header, Kind};

use conga_transport::Body;

pub(super) struct Waiting {
    pub ticket: u64,
    pub header: Header,
    pub body: Body<'static>,
    pub _charge: Option<Reservation>,
    pub waker: Option<Waker>,
}

impl Waiting {
    /// A flush waits only to keep its place.
    pub fn cost(&self) -> usize {
        if self.header.kind == Kind::Flush { 0 } else { message_cost(self.body.len()) }
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    queue: VecDeque<Waiting>,
    cost: usize,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn cost(&self) -> usize {
        self.cost
    }

    pub fn iter(&self) -> impl Iterator<Item = &Waiting> {
        self.queue.iter()
    }

    pub fn front(&self) -> Option<&Waiting> {
        self.queue.front()
    }

    pub fn push(&mut self, waiting: Waiting) {
        self.cost += waiting.cost();
        self.queue.push_back(waiting);
    }

    pub fn pop_if(&mut self, is_ready: impl FnOnce(&Waiting) -> bool) -> Option<Waiting> {
        self.front().is_some_and(is_ready).then(|| self.remove_at(0))?
    }

    pub fn get_mut(&mut self, ticket: u64) -> Option<&mut Waiting> {
        let position = self.position(ticket)?;
        self.queue.get_mut(position)
    }

    pub fn remove(&mut self, ticket: u64) -> Option<Waiting> {
        self.remove_at(self.position(ticket)?)
    }

    pub fn take_all(&mut self) -> VecDeque<Waiting> {
        std::mem::take(self).queue
    }

    /// Gives back the room of a burst.
    pub fn shrink(&mut self) {
        self.queue.shrink_to_fit();
    }

    fn position(&self, ticket: u64) -> Option<usize> {
        self.queue.binary_search_by_key(&ticket, |waiting| waiting.ticket).ok()
    }

    fn remove_at(&mut self, position: usize) -> Option<Waiting> {
        self.queue.remove(position).inspect(|waiting| self.cost -= waiting.cost())
    }
}
