//! Letters that wait for one actor. Credits bound it, and it serves higher priorities first but starves none.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use conga_core::NodeId;
use conga_core::wire::{Control, Priority, Refusal};

use super::{BriefLock, Letter};
use crate::{Node, Peer};

/// A letter at the front of its class is passed over for this many of higher ones.
const PATIENCE: u8 = 16;

pub struct Mailbox {
    pub id: u64,
    pub name: Arc<str>,
    pub(super) type_name: &'static str,
    /// The actor's `Addr`, by which it is told that it sends to itself.
    pub owner: OnceLock<Box<dyn Any + Send + Sync>>,
    node: Weak<Node>,
    state: BriefLock<State>,
    /// The last letter has had its reply.
    replied: AtomicBool,
}

type Successor = Box<dyn FnOnce(&Mailbox, &Refusal) + Send>;

/// No letter may be dropped while this is locked, since dropping one answers it.
#[derive(Default)]
struct State {
    by_priority: [VecDeque<Letter>; 3],
    passed_over: [u8; 3],
    /// Letters from peers that are behind in taking their replies, so that they hold up nobody else.
    held_back: Vec<(Arc<Peer>, VecDeque<Letter>)>,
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
        if let Some(index) = self.held_back.iter().position(|(peer, _)| peer.inbound.poll_room(waker)) {
            let letter = self.held_back[index].1.pop_front();
            self.held_back.retain(|(_, letters)| !letters.is_empty());
            return letter;
        }
        loop {
            let letter = self.next_in_turn()?;
            let peer = letter.peer();
            match self.held_back.iter_mut().find(|(held, _)| held.id == peer.id) {
                Some((_, letters)) => letters.push_back(letter),
                None if letter.wants_reply() && peer.inbound.is_congested() && !peer.inbound.poll_room(waker) => {
                    self.held_back.push((peer.clone(), [letter].into()));
                }
                None => return Some(letter),
            }
        }
    }
}

impl Mailbox {
    pub(super) fn new(id: u64, name: &str, type_name: &'static str, node: Weak<Node>) -> Self {
        let (owner, state, replied) = Default::default();
        Self { id, name: name.into(), type_name, owner, node, state, replied }
    }

    /// Gives the letter back if the actor has ended.
    #[inline(always)]
    pub(super) fn push(&self, letter: Letter) -> Option<Letter> {
        let mut state = self.state.lock();
        if state.fate.is_none() {
            state.by_priority[letter.priority() as usize].push_back(letter);
            state.waker.take().into_iter().for_each(Waker::wake);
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
                    crate::poller::look_ahead();
                }
                None => {
                    state.waker = Some(waker.clone());
                    return Next::Empty;
                }
            }
        }
    }

    pub(super) fn start_running(&self) -> u64 {
        self.state.lock().start_running()
    }

    pub(super) fn stop_running(&self, place: u64) {
        let mut state = self.state.lock();
        state.running.remove(&place);
        let oldest = state.running.first().copied().unwrap_or(u64::MAX);
        let ready = state.flushes.partition_point(|(before, _)| *before <= oldest);
        let flushes: Vec<_> = state.flushes.drain(..ready).collect();
        let gone = state.fate.is_some() && state.running.is_empty();
        drop((state, flushes));
        if let Some(node) = self.node.upgrade().filter(|_| gone) {
            node.registry.forget(self.id);
            node.known_peers().for_each(|peer| peer.inbound.forget(self.id));
        }
    }

    pub fn fate(&self) -> Option<Refusal> {
        self.state.lock().fate.clone()
    }

    /// `hook` runs when the actor ends, and may pass its name on.
    pub fn before_freeing_name(&self, hook: impl FnOnce(&Self, &Refusal) + Send + 'static) {
        self.state.lock().successor = Some(Box::new(hook));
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
        let held_back = std::mem::take(&mut state.held_back).into_iter().map(|(_, letters)| letters);
        let letters = held_back.chain(std::mem::take(&mut state.by_priority)).flatten();
        let (flushes, messages): (Vec<_>, Vec<_>) = letters.partition(Letter::is_flush);
        flushes.into_iter().for_each(|flush| state.hold_flush(flush));
        state.waker.take().into_iter().for_each(Waker::wake);
        let (monitors, successor) = (std::mem::take(&mut state.monitors), state.successor.take());
        drop(state);
        successor.into_iter().for_each(|hook| hook(self, &fate));
        if let Some(node) = self.node.upgrade() {
            node.registry.free_name(self, fate.clone());
        }
        for ((_, token), peer) in monitors {
            peer.control(Priority::Critical, &Control::Exited { token, why: fate.clone() });
        }
        drop(messages);
        self.stop_running(closing);
    }
}
