//! An actor whose `tell_from`s wait for credit takes no letters, so that the pressure reaches its own senders.
//!
//! If it waits for itself, directly or round a cycle, it must go on reading the flow that closes the cycle. That flow
//! gets a pass, and the others still wait.

use std::sync::Arc;
use std::task::Waker;

use conga_core::limits::OWN_BACKLOG;
use conga_core::outbox::Ticket;

use super::Peer;
use super::flow::Source;
use super::waiter::{Awaited, Visits, Wait};

/// The latest `tell_from` to one actor at one priority.
pub(super) struct Unsent {
    pub peer: Arc<Peer>,
    pub ticket: Ticket,
    pub is_to_itself: bool,
}

impl Unsent {
    /// The bytes that wait on its flow, if that is a reason to pause.
    fn backlog(&self, waker: Option<&Waker>) -> Option<usize> {
        let bytes = self.peer.outbox.lock().backlog_with(self.ticket, waker)?;
        (!self.is_to_itself || bytes > OWN_BACKLOG).then_some(bytes)
    }
}

#[derive(Default)]
pub(super) struct Pause {
    unsent: Vec<Unsent>,
    /// The cost of the letters that each of these flows may still bring.
    passes: Vec<(Source, usize)>,
    /// The cycle that the actor was found in.
    pub cycle: Option<String>,
    pub visits: Visits,
}

impl Pause {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Call `review` next.
    pub fn add(&mut self, new: Unsent) {
        self.unsent.retain(|old| (old.peer.id, old.ticket.flow) != (new.peer.id, new.ticket.flow));
        self.unsent.push(new);
    }

    /// Forgets what has gone, and returns the bytes that have not. `waker` hears when they have.
    pub fn review(&mut self, waker: Option<&Waker>) -> usize {
        let mut bytes = 0;
        self.unsent.retain(|unsent| unsent.backlog(waker).inspect(|backlog| bytes += backlog).is_some());
        if self.unsent.is_empty() {
            *self = Self::default();
        }
        bytes
    }

    /// Whether the actor must run although it is paused.
    pub fn has_passes(&self) -> bool {
        !self.passes.is_empty() || self.unsent.iter().any(|unsent| unsent.is_to_itself)
    }

    pub fn stops(&self, source: Source) -> bool {
        let is_own = |unsent: &Unsent| unsent.is_to_itself && (unsent.peer.id, unsent.ticket.flow.1) == source;
        self.is_on() && !self.unsent.iter().any(is_own) && self.passes.iter().all(|(holder, _)| *holder != source)
    }

    pub fn give_pass(&mut self, source: Source, cost: usize) {
        if self.stops(source) {
            self.passes.push((source, cost));
        }
    }

    pub fn use_pass(&mut self, source: Source, cost: usize) {
        self.passes.retain_mut(|(holder, left)| {
            *left = left.saturating_sub(if *holder == source { cost } else { 0 });
            *left > 0
        });
    }

    pub fn waits(&self) -> impl Iterator<Item = Wait> {
        self.unsent.iter().map(|Unsent { peer, ticket, .. }| Wait {
            peer: peer.clone(),
            flow: ticket.flow,
            awaited: Awaited::Credit(ticket.number),
        })
    }
}
