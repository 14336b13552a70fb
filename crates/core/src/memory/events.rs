//! The latest allocator events.

use std::collections::VecDeque;
use std::time::SystemTime;

use super::{DomainId, MemoryKind, Shortage};
use crate::limits::MEMORY_EVENTS;

/// What happened to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// It was reserved or allocated.
    Reserved,
    /// It was given back.
    Released,
    /// It was refused.
    Failed(Shortage),
    /// Pools gave their idle memory to the system, on the policy's word.
    Trimmed,
}

/// One allocator event. The clock and the pool are sampled only when something fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Counts this rank's events, from 0.
    pub sequence: u64,
    /// What happened.
    pub kind: EventKind,
    /// The domain concerned.
    pub domain: DomainId,
    /// The kind of memory.
    pub memory: MemoryKind,
    /// The aligned size of the request.
    pub bytes: usize,
    /// The GPU's ordinal, if it is known.
    pub device: Option<usize>,
    /// When, if that was sampled.
    pub time: Option<SystemTime>,
    /// The bytes that the shared-memory pool held, idle ones included, if that was sampled.
    pub pool_bytes: Option<usize>,
}

/// A run of events, from [`Accounts::events`](super::Accounts::events).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Events {
    /// Oldest first, with no gap.
    pub events: Vec<Event>,
    /// How many of those asked for were overwritten before this call.
    pub missed: u64,
    /// The sequence number to ask for next.
    pub next: u64,
}

#[derive(Default)]
pub(super) struct EventRing {
    events: VecDeque<Event>,
    next: u64,
}

impl EventRing {
    pub fn push(&mut self, event: Event) {
        if self.events.len() == MEMORY_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(Event { sequence: self.next, ..event });
        self.next += 1;
    }

    pub fn since(&self, sequence: u64) -> Events {
        let oldest = self.next - self.events.len() as u64;
        let events = self.events.iter().filter(|event| event.sequence >= sequence).copied().collect();
        Events { events, missed: oldest.saturating_sub(sequence), next: self.next }
    }
}
