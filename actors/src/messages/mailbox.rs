//! Letters that wait for one actor. Credits bound it, and it serves higher priorities first but starves none.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use conga_core::NodeId;
use conga_core::outbox::{Address, Ticket};
use conga_core::wire::{Control, Priority, Refusal};
use conga_transport::Worker;
use rustc_hash::FxHashMap;

use super::flow::Source;
use super::pause::{Pause, Unsent};
use super::waiter::Waiter;
use super::{BriefLock, Letter, Messenger, Peer, Scope, deadlock};

/// A letter at the front of its class is passed over for this many of higher ones.
const PATIENCE: u8 = 16;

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
}

/// No letter may be dropped while this is locked, since dropping one answers it.
#[derive(Default)]
pub(super) struct State {
    pub by_priority: [VecDeque<Letter>; 3],
    passed_over: [u8; 3],
    /// The letters of each flow that must wait, so that they hold up no other: its rank is behind in taking replies,
    /// its handlers are over their budget, or the actor is paused. None is empty, and the most urgent is first.
    held_back: Vec<VecDeque<Letter>>,
    pub pause: Pause,
    /// By their places.
    pub handlers: FxHashMap<u64, Handler>,
    waker: Option<Waker>,
    fate: Option<Refusal>,
    /// Tells whose handlers' futures have not finished, and flushes that wait for those before a place.
    running: BTreeSet<u64>,
    next_place: u64,
    flushes: VecDeque<(u64, Letter)>,
    /// By their ranks and tokens.
    monitors: BTreeMap<(NodeId, u64), Arc<Peer>>,
    successor: Option<Successor>,
}

pub enum Next {
    Letter(Letter),
    Empty,
    Closed,
}

impl State {
    fn hold_flush(&mut self, flush: Letter) {
        self.flushes.push_back((self.next_place, flush));
    }

    fn start_running(&mut self) -> u64 {
        self.running.insert(self.next_place);
        self.take_place()
    }

    fn take_place(&mut self) -> u64 {
        self.next_place += 1;
        self.next_place - 1
    }

    #[inline(always)]
    fn next_in_turn(&mut self) -> Option<Letter> {
        let mut waiting = (0..3).filter(|class| !self.by_priority[*class].is_empty());
        let mut chosen = waiting.next()?;
        for class in waiting {
            self.passed_over[class] = self.passed_over[class].saturating_add(1);
            chosen = if self.passed_over[class] > PATIENCE { class } else { chosen };
        }
        self.passed_over[chosen] = 0;
        self.by_priority[chosen].pop_front()
    }

    #[inline(always)]
    fn pop(&mut self, waker: &Waker) -> Option<Letter> {
        if !self.held_back.is_empty() || self.pause.is_on() {
            return self.pop_admitted(None, waker);
        }
        let letter = self.next_in_turn()?;
        if letter.flow().handlers.is_over() || (letter.wants_reply() && letter.peer().inbound.is_congested()) {
            return self.pop_admitted(Some(letter), waker);
        }
        Some(letter)
    }

    /// Holds back the letters that cannot be handled now. `next` is given only if none is held back yet.
    #[cold]
    fn pop_admitted(&mut self, mut next: Option<Letter>, waker: &Waker) -> Option<Letter> {
        self.pause.review(Some(waker));
        if let Some(index) = self.held_back.iter().position(|held| admit(&held[0], &mut self.pause, waker)) {
            let letter = self.held_back[index].pop_front();
            self.held_back.retain(|held| !held.is_empty());
            return letter;
        }
        loop {
            let letter = next.take().or_else(|| self.next_in_turn())?;
            match self.held_back.iter_mut().find(|held| held[0].source() == letter.source()) {
                Some(held) => held.push_back(letter),
                None if admit(&letter, &mut self.pause, waker) => return Some(letter),
                None => {
                    let place =
                        self.held_back.partition_point(|held| held[0].priority() as u8 <= letter.priority() as u8);
                    self.held_back.insert(place, [letter].into());
                }
            }
        }
    }

    pub fn held_back_of(&self, source: Source) -> Option<&VecDeque<Letter>> {
        self.held_back.iter().find(|held| held[0].source() == source)
    }

    /// Takes a flow's messages that are held back, and leaves its flushes.
    pub fn take_held(&mut self, source: Source) -> Option<VecDeque<Letter>> {
        let held = self.held_back.iter_mut().find(|held| held[0].source() == source)?;
        let (flushes, messages): (VecDeque<_>, _) = std::mem::take(held).into_iter().partition(Letter::is_flush);
        *held = flushes;
        self.held_back.retain(|held| !held.is_empty());
        Some(messages)
    }

    #[inline(always)]
    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// Whether the letter may be handled now, which it then must be. If not, `waker` hears when that may have changed.
fn admit(letter: &Letter, pause: &mut Pause, waker: &Waker) -> bool {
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

    /// For the actor's futures, other than those of handlers that have their own.
    pub fn scope(&self) -> Scope {
        Scope::new(self.waiter.clone())
    }

    /// For a `tell_from` that waits for credit. Returns whether the whole actor must wait for it.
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
            state.by_priority[letter.priority() as usize].push_back(letter);
            state.wake();
        } else if letter.is_flush() && !state.running.is_empty() {
            state.hold_flush(letter);
        } else {
            return Some(letter);
        }
        None
    }

    /// An asker often asks again at once, and an actor that reads the rings itself meanwhile needs no wake-up.
    #[inline]
    pub(super) fn expect_another(&self) {
        self.replied.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn next(&self, waker: &Waker) -> Next {
        let mut lingers = self.replied.load(Relaxed);
        self.replied.store(false, Relaxed);
        loop {
            let mut state = self.state.lock();
            if state.fate.is_some() {
                return Next::Closed;
            }
            match state.pop(waker) {
                Some(letter) if !letter.is_flush() => return Next::Letter(letter),
                Some(flush) if !state.running.is_empty() => state.hold_flush(flush),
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

    /// Returns its place.
    pub(super) fn start_handler(&self, handler: Handler) -> u64 {
        let mut state = self.state.lock();
        let place = if handler.is_tell { state.start_running() } else { state.take_place() };
        state.handlers.insert(place, handler);
        place
    }

    pub(super) fn stop_running(&self, place: u64) {
        let mut state = self.state.lock();
        state.running.remove(&place);
        state.handlers.remove(&place);
        if !state.held_back.is_empty() {
            state.wake();
        }
        let oldest = state.running.first().copied().unwrap_or(u64::MAX);
        let ready = state.flushes.partition_point(|(before, _)| *before <= oldest);
        let flushes: Vec<_> = state.flushes.drain(..ready).collect();
        let gone = state.fate.is_some() && state.running.is_empty();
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
        state.by_priority.iter().chain(&state.held_back).map(VecDeque::len).sum::<usize>() + state.flushes.len()
    }

    pub(super) fn count_handlers(&self) -> usize {
        self.state.lock().handlers.len()
    }

    pub(super) fn count_monitors(&self) -> usize {
        self.state.lock().monitors.len()
    }

    /// Gives the actor's fate instead, if it has one.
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
        let closing = state.start_running();
        state.pause = Pause::default();
        let held_back = std::mem::take(&mut state.held_back).into_iter();
        let letters = held_back.chain(std::mem::take(&mut state.by_priority)).flatten();
        let (flushes, messages): (Vec<_>, Vec<_>) = letters.partition(Letter::is_flush);
        flushes.into_iter().for_each(|flush| state.hold_flush(flush));
        state.wake();
        let (monitors, successor) = (std::mem::take(&mut state.monitors), state.successor.take());
        drop(state);
        successor.into_iter().for_each(|hook| hook(self, &fate));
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
