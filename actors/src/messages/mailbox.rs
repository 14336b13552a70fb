//! Letters that wait for one actor. Credits bound it, and it serves higher priorities first.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::task::Waker;

use conga_core::wire::{Kind, Refusal};
use parking_lot::Mutex;

use super::Letter;
use crate::{Node, Peer};

pub struct Mailbox {
    pub id: u64,
    pub name: Arc<str>,
    pub(super) type_name: &'static str,
    node: Weak<Node>,
    state: Mutex<State>,
}

/// No letter may be dropped while this is locked, since dropping one answers it.
#[derive(Default)]
struct State {
    by_priority: [VecDeque<Letter>; 3],
    /// Letters from peers that are behind in taking their replies, so that they hold up nobody else.
    held_back: Vec<(Arc<Peer>, VecDeque<Letter>)>,
    waker: Option<Waker>,
    fate: Option<Refusal>,
    /// Tells whose handlers' futures have not finished, and flushes that wait for those before a place.
    running: BTreeSet<u64>,
    next_place: u64,
    flushes: VecDeque<(u64, Letter)>,
}

pub enum Next {
    Letter(Letter),
    Empty,
    Closed,
}

impl State {
    #[inline]
    fn pop(&mut self, waker: &Waker) -> Option<Letter> {
        if let Some(index) = self.held_back.iter().position(|(peer, _)| peer.inbound.poll_room(waker)) {
            let letter = self.held_back[index].1.pop_front();
            self.held_back.retain(|(_, letters)| !letters.is_empty());
            return letter;
        }
        loop {
            let letter = self.by_priority.iter_mut().find_map(VecDeque::pop_front)?;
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
        Self { id, name: name.into(), type_name, node, state: Mutex::default() }
    }

    #[inline]
    pub(super) fn push(&self, letter: Letter) {
        let mut state = self.state.lock();
        if state.fate.is_some() {
            drop(state);
            return letter.peer().inbound.forget(self.id);
        }
        state.by_priority[letter.flow.priority as usize].push_back(letter);
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }

    #[inline]
    pub fn next(&self, waker: &Waker) -> Next {
        loop {
            let mut state = self.state.lock();
            if state.fate.is_some() {
                return Next::Closed;
            }
            match state.pop(waker) {
                Some(letter) if letter.kind != Kind::Flush => return Next::Letter(letter),
                Some(flush) if !state.running.is_empty() => {
                    let place = state.next_place;
                    state.flushes.push_back((place, flush));
                }
                Some(flush) => drop((state, flush)),
                None => {
                    state.waker = Some(waker.clone());
                    return Next::Empty;
                }
            }
        }
    }

    pub(super) fn start_running(&self) -> u64 {
        let mut state = self.state.lock();
        let place = state.next_place;
        state.running.insert(place);
        state.next_place += 1;
        place
    }

    pub(super) fn stop_running(&self, place: u64) {
        let mut state = self.state.lock();
        state.running.remove(&place);
        let oldest = state.running.first().copied().unwrap_or(u64::MAX);
        let ready = state.flushes.partition_point(|(before, _)| *before <= oldest);
        let flushes: Vec<_> = state.flushes.drain(..ready).collect();
        drop((state, flushes));
    }

    pub fn fate(&self) -> Option<Refusal> {
        self.state.lock().fate.clone()
    }

    /// Frees the name, and refuses every letter that waits or is still to come.
    pub fn close(&self, fate: Refusal) {
        let mut state = self.state.lock();
        if state.fate.is_some() {
            return;
        }
        state.fate = Some(fate.clone());
        let (held_back, queues) = (std::mem::take(&mut state.held_back), std::mem::take(&mut state.by_priority));
        state.waker.take().into_iter().for_each(Waker::wake);
        drop(state);
        // In order, so that a flush is answered after the refusals before it.
        drop((held_back, queues));
        if let Some(node) = self.node.upgrade() {
            node.registry.remove(self, fate);
            node.known_peers().for_each(|peer| peer.inbound.forget(self.id));
        }
    }
}
