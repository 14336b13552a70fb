//! What an actor's futures wait for, so that a [search for a deadlock](super::deadlock) can follow it.
//!
//! Each async handler is polled in a scope of its own, and the rest of an actor in another. A send that has to wait
//! enters itself in the scope that polls it. Tasks that a handler spawns are in none.

use std::cell::RefCell;
use std::sync::Arc;

use conga_core::mailbox::Visits;
use conga_core::outbox::FlowKey;
use conga_core::wire::SearchPath;
use rustc_hash::FxHashMap;

use super::{BriefLock, Mailbox, Peer};

thread_local! {
    static CURRENT: RefCell<Option<Arc<Waiter>>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Awaited {
    /// For the tell with this ticket.
    Credit(u64),
    /// For the request with this token.
    Reply(u64),
    Flush(u64),
}

#[derive(Clone)]
pub(crate) struct Wait {
    pub peer: Arc<Peer>,
    pub flow: FlowKey,
    pub awaited: Awaited,
}

#[derive(Default)]
pub(super) struct Waiter {
    state: BriefLock<State>,
    /// Set if this is the scope of the actor itself, and not of one async handler.
    mailbox: std::sync::Weak<Mailbox>,
}

#[derive(Default)]
struct State {
    waits: FxHashMap<u64, Wait>,
    entries: u64,
    visits: Visits,
}

impl Waiter {
    pub fn of_actor(mailbox: std::sync::Weak<Mailbox>) -> Self {
        Self { mailbox, ..Self::default() }
    }

    /// Adds what it waits for, unless this search has been here.
    pub fn visit(&self, trail: &SearchPath, found: &mut Vec<Wait>) {
        let mut state = self.state.lock();
        if !state.waits.is_empty() && state.visits.is_first(trail) {
            found.extend(state.waits.values().cloned());
        }
    }
}

/// Lists a wait in its scope until it is dropped.
pub(crate) struct Entry {
    waiter: Arc<Waiter>,
    number: u64,
}

impl Entry {
    /// `None` outside any scope.
    #[inline]
    pub fn new(wait: impl FnOnce() -> Wait) -> Option<Box<Self>> {
        let waiter = CURRENT.try_with(|current| current.borrow().clone()).ok()??;
        let mut state = waiter.state.lock();
        state.entries += 1;
        let number = state.entries;
        state.waits.insert(number, wait());
        drop(state);
        Some(Box::new(Self { waiter, number }))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut state = self.waiter.state.lock();
        state.waits.remove(&self.number);
        if state.waits.is_empty() {
            state.visits = Visits::default();
        }
    }
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Entry")
    }
}

/// Collects the waits of the futures that are polled inside `enter`. Meanwhile its waiter is swapped with the thread's
/// current one.
pub struct Scope(Option<Arc<Waiter>>);

impl Scope {
    pub(super) fn new(waiter: Arc<Waiter>) -> Self {
        Self(Some(waiter))
    }

    #[inline]
    pub fn enter<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        struct Leave<'a>(&'a mut Scope);
        impl Drop for Leave<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.swap();
            }
        }
        self.swap();
        let _leave = Leave(self);
        poll()
    }

    fn swap(&mut self) {
        CURRENT.with_borrow_mut(|current| std::mem::swap(current, &mut self.0));
    }

    /// The mailbox of the actor that is being polled, if Conga started it and this is no handler's future.
    pub fn actor() -> Option<Arc<Mailbox>> {
        CURRENT.with_borrow(|current| current.as_ref()?.mailbox.upgrade())
    }
}
