//! One flow's messages that wait for credit, in the order of their calls and so of their tickets.

use std::collections::VecDeque;
use std::task::Waker;

use crate::memory::Reservation;
use crate::wire::Header;

pub(super) struct BacklogEntry<B> {
    pub ticket: u64,
    pub header: Header,
    /// 0 for a flush, which waits only to keep its place.
    pub cost: usize,
    pub body: B,
    pub _charge: Option<Reservation>,
    pub waker: Option<Waker>,
}

pub(super) struct Backlog<B> {
    queue: VecDeque<BacklogEntry<B>>,
    cost: usize,
}

impl<B> Default for Backlog<B> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), cost: 0 }
    }
}

impl<B> Backlog<B> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn cost(&self) -> usize {
        self.cost
    }

    pub fn iter(&self) -> impl Iterator<Item = &BacklogEntry<B>> {
        self.queue.iter()
    }

    pub fn front(&self) -> Option<&BacklogEntry<B>> {
        self.queue.front()
    }

    pub fn push(&mut self, waiting: BacklogEntry<B>) {
        self.cost += waiting.cost;
        self.queue.push_back(waiting);
    }

    pub fn pop_if(&mut self, is_ready: impl FnOnce(&BacklogEntry<B>) -> bool) -> Option<BacklogEntry<B>> {
        self.front().is_some_and(is_ready).then(|| self.remove_at(0))?
    }

    pub fn get_mut(&mut self, ticket: u64) -> Option<&mut BacklogEntry<B>> {
        let position = self.position(ticket)?;
        self.queue.get_mut(position)
    }

    pub fn remove(&mut self, ticket: u64) -> Option<BacklogEntry<B>> {
        self.remove_at(self.position(ticket)?)
    }

    pub fn take_all(&mut self) -> VecDeque<BacklogEntry<B>> {
        std::mem::take(self).queue
    }

    /// Frees the capacity that a burst left behind.
    pub fn shrink(&mut self) {
        self.queue.shrink_to_fit();
    }

    fn position(&self, ticket: u64) -> Option<usize> {
        self.queue.binary_search_by_key(&ticket, |waiting| waiting.ticket).ok()
    }

    fn remove_at(&mut self, position: usize) -> Option<BacklogEntry<B>> {
        let waiting = self.queue.remove(position)?;
        self.cost -= waiting.cost;
        Some(waiting)
    }
}
