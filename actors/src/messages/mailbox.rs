//! A mailbox holds the letters that wait for one actor. Credit bounds it, and it serves higher priorities first but
//! starves none.
//!
//! It is *open*, or *paused* while one of its actor's `tell_from`s waits for credit. It is *closed* once it has a
//! `fate`, which says why the actor ended, and it then refuses every letter. A flush is answered only when the handlers
//! of all earlier tells have ended.
//!
//! A peer's table of flows is locked before a mailbox, and a mailbox before an outbox.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use conga_core::NodeId;
use conga_core::mailbox::{Flushes, Letters, Pause, Queued, Source, Unsent};
use conga_core::outbox::{Address, Ticket};
use conga_core::wire::{Control, Priority, Refusal};
use conga_transport::Worker;
use rustc_hash::FxHashMap;

use super::waiter::Waiter;
use super::{BriefLock, Demand, Letter, Messenger, Peer, Scope, deadlock};

pub struct Mailbox {
    pub id: u64,
    pub name: Arc<str>,
    pub(super) type_name: &'static str,
    /// The actor's `Addr`, by which its `tell_from`s find this.
    pub owner: OnceLock<Box<dyn Any + Send + Sync>>,
    pub(super) waiter: Arc<Waiter>,
    messenger: Weak<Messenger>,
    worker: Arc<Worker>,
    pub(super) state: BriefLock<State>,
    /// The last letter has had its reply.
    replied: AtomicBool,
}

type Successor = Box<dyn FnOnce(&Mailbox, &Refusal) + Send>;

/// An async handler that has not ended.
pub(super) struct Handler {
    pub source: Source,
    /// The token, if it is for an ask.
    pub ask: Option<u64>,
    /// Flushes wait for it.
    pub is_tell: bool,
    pub waiter: Arc<Waiter>,
    /// Its future is polled only while the actor is not paused.
    pub runs_in_actor: bool,
    /// A stream ends with its actor.
    pub demand: Option<Arc<Demand>>,
}

/// No letter may be dropped while this is locked, since dropping one answers it.
#[derive(Default)]
pub(super) struct State {
    /// A flow's letters are held back while its sender is slow to take replies, its handlers are over their budget, or
    /// the actor is paused.
    pub letters: Letters<Letter>,
    pub pause: Pause<Peer>,
    /// The running async handlers, by the keys that `start_handler` gives.
    pub handlers: FxHashMap<u64, Handler>,
    waker: Option<Waker>,
    fate: Option<Refusal>,
    flushes: Flushes<Letter>,
    /// The peers that wait for the actor to end, by their ranks and tokens.
    monitors: BTreeMap<(NodeId, u64), Arc<Peer>>,
    successor: Option<Successor>,
}

pub enum Next {
    Letter(Letter),
    Empty,
    Closed,
}

impl State {
    #[inline(always)]
    fn pop(&mut self, waker: &Waker) -> Option<Letter> {
        if self.letters.holds_any_back() || self.pause.is_on() {
            return self.pop_admitted(None, waker);
        }
        let letter = self.letters.next_in_turn()?;
        if letter.flow().handlers.is_over() || (letter.wants_reply() && letter.peer().inbound.is_congested()) {
            return self.pop_admitted(Some(letter), waker);
        }
        Some(letter)
    }

    /// The slow path of `pop`, for when letters may have to be held back. `next` is a letter that `pop` has already
    /// taken, which it does only if none is held back yet.
    #[cold]
    fn pop_admitted(&mut self, next: Option<Letter>, waker: &Waker) -> Option<Letter> {
        self.pause.review(Some(waker));
        self.letters.next_admitted(next, |letter| admit(letter, &mut self.pause, waker))
    }

    #[inline(always)]
    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// Whether the letter may be handled now. If so it is counted as handled, so the caller must not put it back. If not,
/// `waker` is woken when that may have changed.
fn admit(letter: &Letter, pause: &mut Pause<Peer>, waker: &Waker) -> bool {
    if letter.wants_reply() && !letter.peer().inbound.poll_room(waker) {
        return false;
    }
    if pause.stops(letter.source())
        || !(letter.is_flush() || letter.flow().handlers.admit(letter.handler_cost(), waker))
    {
        deadlock::watch(letter.flow());
        return false;
    }
    pause.use_pass(letter.source(), letter.cost());
    true
}

impl Mailbox {
    pub(super) fn new(id: u64, name: &str, type_name: &'static str, messenger: &Messenger) -> Arc<Self> {
        let (worker, messenger) = (messenger.services.worker.clone(), messenger.this.clone());
        let (owner, state, replied) = Default::default();
        Arc::new_cyclic(|mailbox| {
            let waiter = Arc::new(Waiter::of_actor(mailbox.clone()));
            Self { id, name: name.into(), type_name, owner, waiter, messenger, worker, state, replied }
        })
    }

    /// The scope in which to poll the actor's futures, other than those of async handlers that have their own.
    pub fn scope(&self) -> Scope {
        Scope::new(self.waiter.clone())
    }

    /// Notes a `tell_from` that waits for credit. Returns whether the whole actor must wait for it.
    pub(crate) fn pause(&self, peer: &Arc<Peer>, ticket: Ticket) -> bool {
        let is_to_itself =
            ticket.flow.0 == self.id && self.messenger.upgrade().is_some_and(|messenger| messenger.id() == peer.id);
        let mut state = self.state.lock();
        state.pause.add(Unsent { peer: peer.clone(), ticket, is_to_itself });
        state.pause.review(None);
        !is_to_itself && !state.pause.has_passes()
    }

    /// Whether the paused actor must run, since it is in a cycle. If not, `waker` hears when it must.
    pub(crate) fn poll_passes(&self, waker: &Waker) -> bool {
        let mut state = self.state.lock();
        state.waker = Some(waker.clone());
        state.pause.has_passes()
    }

    /// The cycle in which the actor waits when it sends to `to`, if one was found.
    pub(crate) fn cycle(&self, to: &Address) -> Option<String> {
        let messenger = self.messenger.upgrade()?;
        let is_to_itself = (to.node, to.id) == (messenger.id(), self.id);
        if is_to_itself {
            Some(format!("{} → itself", self.title(&messenger)))
        } else {
            self.state.lock().pause.cycle.clone()
        }
    }

    /// Gives the letter back if the actor has ended.
    #[inline(always)]
    pub(super) fn push(&self, letter: Letter) -> Option<Letter> {
        let mut state = self.state.lock();
        if state.fate.is_none() {
            state.letters.push(letter);
            if state.waker.is_some() {
                Worker::woke_actor();
            }
            state.wake();
        } else if letter.is_flush() && state.flushes.must_wait() {
            state.flushes.hold(letter);
        } else {
            return Some(letter);
        }
        None
    }

    /// Makes the actor poll the lanes once more before it sleeps. An asker often asks again at once, and that saves a
    /// wake-up.
    #[inline]
    pub(super) fn expect_another(&self) {
        self.replied.store(true, Relaxed);
    }

    pub fn next(&self, waker: &Waker) -> Next {
        let mut lingers = self.replied.load(Relaxed);
        self.replied.store(false, Relaxed);
        loop {
            let mut state = self.state.lock();
            if state.fate.is_some() {
                return Next::Closed;
            }
            match state.pop(waker) {
                Some(letter) if letter.is_cancelled() => {
                    drop(state);
                    letter.finish();
                }
                Some(letter) if !letter.is_flush() => return Next::Letter(letter),
                Some(flush) if state.flushes.must_wait() => state.flushes.hold(flush),
                Some(flush) => drop((state, flush)),
                None if std::mem::take(&mut lingers) => {
                    drop(state);
                    self.worker.look_ahead();
                }
                None => {
                    state.waker = Some(waker.clone());
                    Worker::expect_more();
                    return Next::Empty;
                }
            }
        }
    }

    /// Adds an async handler, and returns the key for `stop_running`.
    pub(super) fn start_handler(&self, handler: Handler) -> u64 {
        let mut state = self.state.lock();
        let place = state.flushes.begin(handler.is_tell);
        state.handlers.insert(place, handler);
        place
    }

    pub(super) fn stop_running(&self, place: u64) {
        let mut state = self.state.lock();
        state.handlers.remove(&place);
        if state.letters.holds_any_back() {
            state.wake();
        }
        let flushes = state.flushes.end(place);
        let gone = state.fate.is_some() && !state.flushes.must_wait();
        drop((state, flushes));
        if let Some(messenger) = self.messenger.upgrade().filter(|_| gone) {
            messenger.registry.forget(self.id);
            messenger.known_peers().for_each(|peer| peer.inbound.forget(self.id));
        }
    }

    pub fn fate(&self) -> Option<Refusal> {
        self.state.lock().fate.clone()
    }

    /// `hook` runs when the actor ends, and may pass its name on.
    pub fn before_freeing_name(&self, hook: impl FnOnce(&Self, &Refusal) + Send + 'static) {
        self.state.lock().successor = Some(Box::new(hook));
    }

    pub(super) fn drop_monitors_of(&self, rank: NodeId) {
        self.state.lock().monitors.retain(|(monitor, _), _| *monitor != rank);
    }

    pub(super) fn count_letters(&self) -> usize {
        let state = self.state.lock();
        state.letters.count() + state.flushes.count()
    }

    pub fn count_handlers(&self) -> usize {
        self.state.lock().handlers.len()
    }

    /// Whether a handler is running whose ask was not cancelled.
    pub(super) fn has_wanted_handlers(&self) -> bool {
        self.state.lock().handlers.values().any(|each| each.demand.as_ref().is_none_or(|demand| !demand.is_cancelled()))
    }

    pub(super) fn count_monitors(&self) -> usize {
        self.state.lock().monitors.len()
    }

    /// Adds a monitor, or removes it if it is not `wanted`. If the actor has already ended, it adds none and returns
    /// why.
    pub(super) fn monitor(&self, peer: &Arc<Peer>, token: u64, wanted: bool) -> Option<Refusal> {
        let mut state = self.state.lock();
        if wanted && state.fate.is_none() {
            state.monitors.insert((peer.id, token), peer.clone());
        } else {
            state.monitors.remove(&(peer.id, token));
        }
        state.fate.clone()
    }

    /// Frees the name, and refuses every letter that waits or is still to come.
    pub fn close(&self, fate: Refusal) {
        let mut state = self.state.lock();
        if state.fate.is_some() {
            return;
        }
        state.fate = Some(fate.clone());
        // Flushes wait for the refusals below, and for handlers that still run.
        let closing = state.flushes.begin(true);
        state.pause = Pause::default();
        let (flushes, messages): (Vec<_>, Vec<_>) = state.letters.take_all().partition(Letter::is_flush);
        flushes.into_iter().for_each(|flush| state.flushes.hold(flush));
        state.wake();
        state.handlers.values().filter_map(|handler| handler.demand.as_ref()).for_each(|demand| demand.wake());
        let (monitors, successor) = (std::mem::take(&mut state.monitors), state.successor.take());
        drop(state);
        if let Some(hook) = successor {
            hook(self, &fate);
        }
        if let Some(messenger) = self.messenger.upgrade() {
            messenger.registry.free_name(self, fate.clone());
        }
        for ((_, token), peer) in monitors {
            peer.control(Priority::Critical, &Control::Exited { token, why: fate.clone() });
        }
        drop(messages);
        self.stop_running(closing);
    }
}
