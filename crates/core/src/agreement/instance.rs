//! One agreement on one rank. It is Paxos with the leader's place in the group as the ballot: a rank never listens
//! to one that it has excluded, so its vote for a later leader is a promise to ignore the earlier ones.
//!
//! A rank is a *follower* until every member before it is excluded, and then leads. A leader is *gathering* until it
//! has the vote of each member that is not excluded, and then *proposing* until they have all accepted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{AgreementMessage, Decision, LEFT_OUT, Outcome, Vote};
use crate::NodeId;

enum PaxosRole {
    /// Holds the leader that this rank has sent its vote to.
    Follower(Option<NodeId>),
    /// This rank leads, and waits for the votes of these members.
    Gathering(BTreeSet<NodeId>),
    /// This rank leads, and waits for these members to accept its proposal.
    Proposing(BTreeSet<NodeId>, Proposal),
}

struct Proposal {
    decision: Decision,
    round: u32,
    outvoted: BTreeSet<NodeId>,
}

pub(super) struct Instance {
    me: NodeId,
    members: Arc<[NodeId]>,
    /// The place of the first member that is not excluded.
    leader: usize,
    role: PaxosRole,
    /// The members that this rank ignores, each with whether it is dead and so has no vote.
    excluded: BTreeMap<NodeId, bool>,
    votes: BTreeMap<NodeId, Vote>,
    /// The latest proposal that this rank or one of its voters has accepted, with its ballot.
    accepted: Option<(u32, Decision)>,
    /// The members to tell the outcome to.
    askers: BTreeSet<NodeId>,
    polled: BTreeSet<NodeId>,
    /// How many of the next leaders to poll, once all that were polled are excluded.
    to_poll: usize,
    outcome: Option<Outcome>,
    pub outbox: Vec<(NodeId, AgreementMessage)>,
    pub outvoted: Vec<NodeId>,
}

impl Instance {
    pub fn new(me: NodeId, members: Arc<[NodeId]>, vote: Vote) -> Self {
        let (excluded, askers, polled, outbox, outvoted) = Default::default();
        let (role, votes) = (PaxosRole::Follower(None), BTreeMap::from([(me, vote)]));
        Self {
            me,
            members,
            leader: 0,
            role,
            excluded,
            votes,
            accepted: None,
            askers,
            polled,
            to_poll: 1,
            outcome: None,
            outbox,
            outvoted,
        }
    }

    pub fn exclude(&mut self, id: NodeId, is_dead: bool) {
        if id == self.me {
            return;
        }
        *self.excluded.entry(id).or_default() |= is_dead;
        while self.excluded.contains_key(&self.members[self.leader]) {
            self.leader += 1;
        }
        if let PaxosRole::Gathering(awaited) | PaxosRole::Proposing(awaited, _) = &mut self.role {
            awaited.remove(&id);
        }
    }

    pub fn hear(&mut self, from: NodeId, message: AgreementMessage) {
        if self.excluded.contains_key(&from) {
            return;
        }
        let is_leader = from == self.members[self.leader];
        match (message, &mut self.role) {
            (AgreementMessage::Vote(vote, accepted), role) => {
                if let PaxosRole::Gathering(awaited) = role {
                    awaited.remove(&from);
                }
                self.votes.insert(from, vote);
                self.askers.insert(from);
                if let Some((ballot, decision)) = accepted {
                    self.adopt(ballot, decision);
                }
            }
            (AgreementMessage::Propose { decision, round, outvoted }, _) if is_leader => {
                self.adopt(self.leader as u32, decision);
                self.outvoted.extend(outvoted.of(&self.members).filter_map(|(id, is_out)| is_out.then_some(id)));
                self.outbox.push((from, AgreementMessage::Accept { round }));
            }
            (AgreementMessage::Accept { round }, PaxosRole::Proposing(awaited, proposal))
                if round == proposal.round =>
            {
                awaited.remove(&from);
            }
            (AgreementMessage::Ended(Outcome::NoQuorum { .. }), _) if !is_leader => self.exclude(from, false),
            (AgreementMessage::Ended(outcome), _) => self.outcome = Some(outcome),
            (AgreementMessage::Poll, _) => _ = self.askers.insert(from),
            (AgreementMessage::Absent, _) => self.exclude(from, true),
            (AgreementMessage::Propose { .. } | AgreementMessage::Accept { .. }, _) => {}
        }
    }

    fn adopt(&mut self, ballot: u32, decision: Decision) {
        if self.accepted.as_ref().is_none_or(|(latest, _)| *latest < ballot) {
            self.accepted = Some((ballot, decision));
        }
    }

    /// Takes every step that is due, and gives the outcome if that was the last.
    pub fn advance(&mut self) -> Option<Outcome> {
        while self.outcome.is_none() && self.step() {}
        let outcome = self.outcome.take()?;
        let askers = self.askers.iter().filter(|id| !self.excluded.contains_key(id));
        self.outbox.extend(askers.map(|&id| (id, AgreementMessage::Ended(outcome.clone()))));
        Some(outcome)
    }

    fn step(&mut self) -> bool {
        let leader = self.members[self.leader];
        match &self.role {
            PaxosRole::Follower(_) if leader == self.me => {
                self.role = PaxosRole::Gathering(self.present().filter(|id| !self.votes.contains_key(id)).collect());
            }
            PaxosRole::Follower(followed) if *followed != Some(leader) => {
                self.outbox.push((leader, AgreementMessage::Vote(self.votes[&self.me], self.accepted.clone())));
                self.role = PaxosRole::Follower(Some(leader));
            }
            PaxosRole::Gathering(awaited) if awaited.is_empty() => match self.lack_of_quorum() {
                None => {
                    let decision = self.choose();
                    self.propose(decision, 0);
                }
                lack => self.outcome = lack,
            },
            PaxosRole::Proposing(awaited, Proposal { decision, round, outvoted }) if awaited.is_empty() => {
                match self.lack_of_quorum() {
                    None if self.left_out().is_subset(outvoted) => {
                        self.outcome = Some(Outcome::Decided(decision.clone()))
                    }
                    None => self.propose(decision.clone(), round + 1),
                    lack => self.outcome = lack,
                }
            }
            _ => return false,
        }
        true
    }

    fn choose(&mut self) -> Decision {
        let group = |id| if self.excluded.contains_key(id) { LEFT_OUT } else { self.votes[id].group };
        // An earlier leader may have announced what it had proposed.
        self.accepted.take().map(|(_, decision)| decision).unwrap_or_else(|| Decision {
            flags: self.present().fold(u64::MAX, |flags, id| flags & self.votes[&id].flags),
            groups: self.members.iter().map(group).collect(),
        })
    }

    fn propose(&mut self, decision: Decision, round: u32) {
        let (others, outvoted): (BTreeSet<_>, _) =
            (self.present().filter(|id| *id != self.me).collect(), self.left_out());
        let listed = self.members.iter().map(|id| outvoted.contains(id)).collect();
        let message = AgreementMessage::Propose { decision: decision.clone(), round, outvoted: listed };
        self.outbox.extend(others.iter().map(|&id| (id, message.clone())));
        self.outvoted.extend(&outvoted);
        self.role = PaxosRole::Proposing(others, Proposal { decision, round, outvoted });
    }

    /// The members that are excluded, but have a vote.
    fn left_out(&self) -> BTreeSet<NodeId> {
        self.members.iter().copied().filter(|id| self.excluded.get(id) == Some(&false)).collect()
    }

    fn present(&self) -> impl Iterator<Item = NodeId> {
        self.members[self.leader..].iter().copied().filter(|id| !self.excluded.contains_key(id))
    }

    fn lack_of_quorum(&self) -> Option<Outcome> {
        let electorate = || self.members.iter().filter(|id| self.excluded.get(id) != Some(&true));
        let (reached, of) = (self.present().count() as u32, electorate().count() as u32);
        let wins_a_tie = electorate().next() == Some(&self.me);
        (2 * reached + u32::from(wins_a_tie) <= of).then_some(Outcome::NoQuorum { reached, of })
    }

    pub fn awaited(&self) -> Vec<NodeId> {
        match &self.role {
            PaxosRole::Follower(leader) => leader.iter().copied().collect(),
            PaxosRole::Gathering(awaited) | PaxosRole::Proposing(awaited, _) => awaited.iter().copied().collect(),
        }
    }

    /// Asks the awaited members for the outcome, since they may have finished without this rank.
    ///
    /// It also polls the next few leaders, and three times as many each time, so that a run of silent leaders is found
    /// in a few detection times and not in one for each. The number grows only when all that were polled are gone. If
    /// it grew with losses that others found, every member would dial two ranks for each loss.
    pub fn poll(&mut self) {
        let mut ids = Vec::new();
        if !self.polled.contains(&self.members[self.leader]) {
            ids.extend(self.present().take_while(|id| *id != self.me).take(self.to_poll));
            self.to_poll = self.members.len().min(3 * self.to_poll);
        }
        for id in ids.into_iter().chain(self.awaited()) {
            if self.polled.insert(id) {
                self.outbox.push((id, AgreementMessage::Poll));
            }
        }
    }
}
