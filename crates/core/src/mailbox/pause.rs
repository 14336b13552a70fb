//! Pauses an actor whose `tell_from`s wait for credit. It takes no more messages, so the backpressure reaches its own
//! senders.
//!
//! If it waits for itself, directly or through a cycle of actors, pausing would deadlock. So the flow that closes the
//! cycle gets a *pass*, and is still read while the others wait.

use std::sync::Arc;
use std::task::Waker;

use rustc_hash::FxHashMap;

use super::Source;
use crate::NodeId;
use crate::limits::OWN_BACKLOG;
use crate::outbox::Ticket;
use crate::wire::{FlowName, SearchPath};

/// A rank that the actor sends to.
pub trait Addressee {
    fn rank(&self) -> NodeId;
    /// As [`Outbox::backlog_with`](crate::outbox::Outbox::backlog_with).
    fn backlog_with(&self, ticket: Ticket, waker: Option<&Waker>) -> Option<usize>;
}

/// The latest `tell_from` to one actor at one priority.
pub struct Unsent<A> {
    pub peer: Arc<A>,
    pub ticket: Ticket,
    pub is_to_itself: bool,
}

impl<A: Addressee> Unsent<A> {
    /// The bytes that wait on its flow, if that is a reason to pause.
    fn backlog(&self, waker: Option<&Waker>) -> Option<usize> {
        let bytes = self.peer.backlog_with(self.ticket, waker)?;
        (!self.is_to_itself || bytes > OWN_BACKLOG).then_some(bytes)
    }
}

pub struct Pause<A> {
    unsent: Vec<Unsent<A>>,
    /// The cost of the letters that each of these flows may still bring.
    passes: Vec<(Source, usize)>,
    /// The cycle that the actor was found in.
    pub cycle: Option<String>,
    pub visits: Visits,
}

impl<A> Default for Pause<A> {
    fn default() -> Self {
        Self { unsent: Vec::new(), passes: Vec::new(), cycle: None, visits: Visits::default() }
    }
}

impl<A: Addressee> Pause<A> {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Call `review` next.
    pub fn add(&mut self, new: Unsent<A>) {
        self.unsent.retain(|old| (old.peer.rank(), old.ticket.flow) != (new.peer.rank(), new.ticket.flow));
        self.unsent.push(new);
    }

    /// Forgets the messages that have been sent, and returns the bytes that still wait. `waker` is woken when they are
    /// sent.
    pub fn review(&mut self, waker: Option<&Waker>) -> usize {
        let mut bytes = 0;
        self.unsent.retain(|unsent| {
            let Some(backlog) = unsent.backlog(waker) else { return false };
            bytes += backlog;
            true
        });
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
        let is_own = |unsent: &Unsent<A>| unsent.is_to_itself && (unsent.peer.rank(), unsent.ticket.flow.1) == source;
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

    pub fn unsent(&self) -> &[Unsent<A>] {
        &self.unsent
    }
}

/// The latest deadlock search from each origin that has reached this actor. A search that comes by twice is going round
/// a cycle that its origin is not in, and is dropped.
#[derive(Default)]
pub struct Visits(FxHashMap<(FlowName, bool), u64>);

impl Visits {
    pub fn is_first(&mut self, trail: &SearchPath) -> bool {
        let latest = self.0.entry((trail.origin, trail.paused_with.is_some())).or_default();
        std::mem::replace(latest, trail.serial.max(*latest)) < trail.serial
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;
    use crate::wire::Priority;

    const OWN: Source = (NodeId(0), Priority::Realtime);
    const OTHER: Source = (NodeId(1), Priority::Realtime);

    /// Rank 0, with the bytes that wait for it.
    struct Backlog(Mutex<Option<usize>>);

    impl Addressee for Backlog {
        fn rank(&self) -> NodeId {
            OWN.0
        }

        fn backlog_with(&self, _: Ticket, _: Option<&Waker>) -> Option<usize> {
            *self.0.lock()
        }
    }

    fn paused(bytes: usize, is_to_itself: bool) -> (Pause<Backlog>, Arc<Backlog>) {
        let (mut pause, peer) = (Pause::default(), Arc::new(Backlog(Mutex::new(Some(bytes)))));
        for number in [1, 2] {
            pause.add(Unsent { peer: peer.clone(), ticket: Ticket { flow: (7, OWN.1), number }, is_to_itself });
        }
        pause.review(None);
        (pause, peer)
    }

    #[test]
    fn a_pass_lets_one_flow_through_until_it_is_used_up_or_the_pause_ends() {
        let (mut pause, peer) = paused(500, false);
        assert!(pause.review(None) == 500 && pause.stops(OTHER) && !pause.has_passes());
        pause.give_pass(OTHER, 150);
        pause.use_pass(OTHER, 100);
        assert!(pause.stops(OWN) && !pause.stops(OTHER));
        pause.use_pass(OTHER, 100);
        assert!(pause.stops(OTHER));
        pause.give_pass(OTHER, 150);
        *peer.0.lock() = None;
        assert!(pause.review(None) == 0 && !pause.is_on() && !pause.has_passes());
    }

    #[test]
    fn an_actor_waits_only_for_a_long_backlog_to_itself_and_goes_on_reading_that() {
        assert!(!paused(OWN_BACKLOG, true).0.is_on());
        let (pause, _) = paused(OWN_BACKLOG + 1, true);
        assert!(pause.has_passes() && pause.stops(OTHER) && !pause.stops(OWN));
    }

    #[test]
    fn a_search_visits_once_and_never_after_a_later_one() {
        let (mut visits, origin) = (Visits::default(), FlowName { sender: 0, receiver: 1, actor: 7, priority: 0 });
        let visit = |serial| visits.is_first(&SearchPath { origin, serial, paused_with: None, actors: Vec::new() });
        assert_eq!([1, 1, 3, 2].map(visit), [true, false, true, false]);
    }
}
