//! How a group's survivors agree on who they are, with no fixed coordinator. It does no I/O and reads no clock.
//!
//! A decision needs a majority of the members that have a vote. A rank that is proven dead has none, so one survivor
//! can be enough. A rank that is only unreachable keeps its vote, since it may be alive beyond a partition.
//!
//! A dead rank may have helped the other side of a partition to decide before it died. If this side then stopped
//! counting it, both sides could find a majority. So before a rank makes or accepts a proposal, it records the ranks
//! with a vote that the proposal leaves out, which it has [outvoted]. Those ranks go on counting its vote after its
//! death. Two sides that both decided would then each have counted the other and been the larger, which cannot be.
//!
//! [outvoted]: Agreements::outvoted

mod instance;
mod runs;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use instance::Instance;
use rkyv::{Archive, Deserialize, Serialize};
pub use runs::Runs;

use crate::NodeId;

/// How many outcomes are kept for members that missed them, in all and for each group. The second limit keeps a busy
/// group from pushing out the outcomes of the others.
const REMEMBERED: usize = 4096;
const REMEMBERED_OF_A_GROUP: u64 = 64;
/// Takes the place of a group's number for a member that is not a survivor. No rank's numbers go this high.
const LEFT_OUT: u32 = u32::MAX;

/// The group's identity, and the agreement's number in that group.
pub type Topic = (u64, u64);

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vote {
    pub flags: u64,
    /// The voter's own number for a group of the survivors.
    pub group: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// The bits that every survivor set.
    pub flags: u64,
    /// Each member's number for the group of the survivors. Ranks that have made equally many groups have the same.
    pub groups: Runs<u32>,
}

impl Decision {
    /// Those of the group's `members` that go on, each with its number for their group.
    pub fn survivors(&self, members: &[NodeId]) -> impl Iterator<Item = (NodeId, u32)> {
        self.groups.of(members).filter(|(_, group)| *group != LEFT_OUT)
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Decided(Decision),
    NoQuorum { reached: u32, of: u32 },
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub enum AgreementMessage {
    /// A vote, with the last proposal that the voter accepted and its proposer's place in the group.
    Vote(Vote, Option<(u32, Decision)>),
    /// A leader proposes again, in a further round, if it has to leave out more ranks that have a vote.
    Propose {
        decision: Decision,
        round: u32,
        outvoted: Runs<bool>,
    },
    Accept {
        round: u32,
    },
    Ended(Outcome),
    /// Asks for the outcome. Sending it also opens a connection, which shows by closing if the receiver has died.
    Poll,
    /// The sender has returned from main, and will never vote.
    Absent,
}

/// One rank's part in every agreement. The caller empties `outbox` and `ended` after each call.
pub struct Agreements {
    me: NodeId,
    /// The ranks that are lost, each with whether it is dead and so has no vote.
    lost: BTreeMap<NodeId, bool>,
    outvoted: BTreeSet<NodeId>,
    running: BTreeMap<Topic, Instance>,
    /// Messages about agreements that this rank has not entered yet.
    early: BTreeMap<Topic, Vec<(NodeId, AgreementMessage)>>,
    past: VecDeque<(Topic, Outcome)>,
    pub has_left: bool,
    pub outbox: Vec<(NodeId, Topic, AgreementMessage)>,
    pub ended: Vec<(Topic, Outcome)>,
}

impl Agreements {
    pub fn new(me: NodeId) -> Self {
        let (lost, outvoted, running, early, past) = Default::default();
        Self { me, lost, outvoted, running, early, past, has_left: false, outbox: Vec::new(), ended: Vec::new() }
    }

    pub fn enter(&mut self, topic: Topic, members: Arc<[NodeId]>, vote: Vote) {
        let mut instance = Instance::new(self.me, members, vote);
        self.lost.iter().for_each(|(&id, &is_dead)| instance.exclude(id, is_dead));
        let early = self.early.remove(&topic).unwrap_or_default();
        early.into_iter().for_each(|(from, message)| instance.hear(from, message));
        self.running.insert(topic, instance);
        self.change(topic, |_| {});
    }

    pub fn hear(&mut self, from: NodeId, topic: Topic, message: AgreementMessage) {
        if self.running.contains_key(&topic) {
            return self.change(topic, |instance| instance.hear(from, message));
        }
        if self.lost.contains_key(&from)
            || !matches!(
                message,
                AgreementMessage::Vote(..) | AgreementMessage::Propose { .. } | AgreementMessage::Poll
            )
        {
            return;
        }
        match self.past.iter().rfind(|(past, _)| *past == topic) {
            Some((_, outcome)) => self.outbox.push((from, topic, AgreementMessage::Ended(outcome.clone()))),
            None if self.has_left => self.outbox.push((from, topic, AgreementMessage::Absent)),
            None => self.early.entry(topic).or_default().push((from, message)),
        }
    }

    /// The ranks that this one has agreed to go on without, although they had a vote. Whoever could see this rank die
    /// must be able to learn them before anything in `outbox` or `ended` is acted on.
    pub fn outvoted(&self) -> &BTreeSet<NodeId> {
        &self.outvoted
    }

    /// Ignores `id` from now on. Pass `is_dead` only if its process has ended and it had not outvoted this rank.
    pub fn lose(&mut self, id: NodeId, is_dead: bool) {
        *self.lost.entry(id).or_default() |= is_dead;
        self.early.retain(|_, messages| {
            messages.retain(|(from, _)| *from != id);
            !messages.is_empty()
        });
        self.change_all(|instance| instance.exclude(id, is_dead));
    }

    /// This rank will enter no more agreements.
    pub fn leave(&mut self) {
        self.has_left = true;
        for (topic, messages) in std::mem::take(&mut self.early) {
            messages.into_iter().for_each(|(from, message)| self.hear(from, topic, message));
        }
    }

    /// Call it now and then while an agreement runs.
    pub fn tick(&mut self) {
        self.change_all(Instance::poll);
    }

    /// `None` once the agreement has ended.
    pub fn awaited(&self, topic: Topic) -> Option<Vec<NodeId>> {
        self.running.get(&topic).map(Instance::awaited)
    }

    fn change_all(&mut self, change: impl Fn(&mut Instance)) {
        for topic in self.running.keys().copied().collect::<Vec<_>>() {
            self.change(topic, &change);
        }
    }

    fn change(&mut self, topic: Topic, change: impl FnOnce(&mut Instance)) {
        let Some(instance) = self.running.get_mut(&topic) else { return };
        change(instance);
        let outcome = instance.advance();
        self.outvoted.extend(instance.outvoted.drain(..));
        self.outbox.extend(instance.outbox.drain(..).map(|(to, message)| (to, topic, message)));
        let Some(outcome) = outcome else { return };
        self.running.remove(&topic);
        let (group, number) = topic;
        let outdated = (group, number.wrapping_sub(REMEMBERED_OF_A_GROUP));
        let forgotten = self.past.iter().rposition(|(past, _)| *past == outdated);
        if let Some(place) = forgotten.or((self.past.len() == REMEMBERED).then_some(0)) {
            self.past.remove(place);
        }
        self.past.push_back((topic, outcome.clone()));
        self.ended.push((topic, outcome));
    }
}
