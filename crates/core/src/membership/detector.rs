//! The failure detector: it decides which ranks to ping, and which have been silent for too long. It counts the ticks
//! of a [`Ticker`](super::Ticker).

use std::collections::{BTreeMap, BTreeSet};

use crate::NodeId;

/// A rank is lost after this many ticks of silence.
pub const TICKS: u32 = 20;
/// A quiet rank is pinged this often. Several pings fit into `TICKS`, so a rank can pause for four fifths of that time
/// and not be lost.
pub const PING_TICKS: u32 = 3;

#[derive(Default)]
pub(super) struct Detector {
    /// Ranks that are pinged whenever they are quiet. News goes to them.
    pub watched: BTreeSet<NodeId>,
    /// Ranks that this one has sent to. A few at a time are checked, in case only the path to them is cut. Each has the
    /// first tick at which it may be checked again.
    contacts: BTreeMap<NodeId, u64>,
    last_checked: u32,
    /// Ticks since the last message from each rank that is watched or being checked.
    quiet: BTreeMap<NodeId, u32>,
    answered: BTreeSet<NodeId>,
    ticks: u64,
}

impl Detector {
    /// Adds a contact, and returns whether it is new.
    pub fn meet(&mut self, id: NodeId) -> bool {
        let is_new = !self.contacts.contains_key(&id);
        if is_new {
            self.contacts.insert(id, 0);
            self.quiet.entry(id).or_default();
        }
        is_new
    }

    /// Returns those that were not watched before.
    pub fn watch(&mut self, ids: BTreeSet<NodeId>) -> Vec<NodeId> {
        let new: Vec<_> = ids.difference(&self.watched).copied().collect();
        for id in &new {
            self.quiet.entry(*id).or_default();
        }
        self.watched = ids;
        new
    }

    pub fn hear(&mut self, id: NodeId) {
        self.answered.insert(id);
        if self.watched.contains(&id) {
            self.quiet.insert(id, 0);
        } else {
            self.quiet.remove(&id);
        }
    }

    /// How many ranks this one has heard from.
    pub fn callers(&self) -> u32 {
        self.answered.len() as u32
    }

    /// Puts off the next check of `id` in proportion to its number of `callers`, so that a popular rank is not flooded
    /// with pings.
    pub fn spare(&mut self, id: NodeId, callers: u32) {
        let rounds = u64::from(callers) / self.watched.len().max(1) as u64;
        self.contacts.entry(id).and_modify(|until| *until = self.ticks + rounds * u64::from(PING_TICKS));
    }

    pub fn has_answered(&self, id: NodeId) -> bool {
        self.answered.contains(&id)
    }

    pub fn forget(&mut self, id: NodeId) {
        self.contacts.remove(&id);
        self.answered.remove(&id);
        self.quiet.remove(&id);
    }

    /// Returns the ranks to ping, and those that are silent.
    pub fn tick(&mut self) -> (Vec<NodeId>, Vec<NodeId>) {
        self.ticks += 1;
        if self.ticks.is_multiple_of(PING_TICKS.into()) {
            let last = NodeId(self.last_checked);
            let turn = self.contacts.range(NodeId(last.0 + 1)..).chain(self.contacts.range(..=last));
            for (id, _) in
                turn.filter(|(id, until)| **until <= self.ticks && !self.watched.contains(id)).take(self.watched.len())
            {
                self.quiet.entry(*id).or_insert(PING_TICKS - 1);
                self.last_checked = id.0;
            }
        }
        let (mut pinged, mut silent) = (Vec::new(), Vec::new());
        for (id, ticks) in &mut self.quiet {
            *ticks += 1;
            if *ticks >= TICKS {
                silent.push(*id);
            } else if ticks.is_multiple_of(PING_TICKS) {
                pinged.push(*id);
            }
        }
        (pinged, silent)
    }
}
