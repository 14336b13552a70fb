//! Who is in the job, who is lost, and when it is over. A state machine, with no I/O and no clock.
//!
//! The ranks form a ring. Each watches the ranks 1, 2, 4, … places ahead, or living ones in their place, and the next
//! rank on its own host. It passes news on to the ranks that it watches, and sends all that it knows to one that it
//! begins to watch. The next living rank is always among them, so all living ranks come to know the same, whoever dies
//! meanwhile.
//!
//! A rank that is lost stays lost. It keeps its vote in agreements until there is proof that its process has ended: its
//! goodbye, or the word of a *neighbour*, a rank on the same host. The proof may come after the loss.

mod detector;
pub mod forming;
mod termination;
#[cfg(test)]
mod tests;
mod ticker;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use detector::Detector;
pub use detector::{PING_TICKS, TICKS};
pub use termination::LAST_WAVE;
use termination::{Termination, TerminationStep};
pub use ticker::Ticker;

use crate::agreement::{Agreements, Outcome, Topic};
use crate::limits::RANKS;
use crate::wire::{Loss, Member, Membership as Wire, Round};
use crate::{Departure, NodeId};

#[derive(Debug)]
pub enum Effect {
    Send(NodeId, Wire),
    /// Report the end of this process, which is on the same host.
    WatchExit(NodeId),
    Admitted(NodeId, Arc<Member>),
    Lost(NodeId, Departure),
    /// A rank that was lost is now known to have ended.
    Proven(NodeId, Departure),
    Agreed(Topic, Outcome),
    AdmissionBegun(Round),
    Drain(u64),
    /// Every rank has returned or died, and its actors are quiet or out of time.
    Done,
}

/// The caller empties `effects` after each call.
pub struct Roster {
    me: NodeId,
    members: Vec<Arc<Member>>,
    /// How many of them started the job.
    founders: usize,
    /// The most members that any rank is known to have counted.
    most_reported: usize,
    /// Each with its place in `losses`.
    lost: BTreeMap<NodeId, usize>,
    /// In the order in which they became known, so that the loss that caused the others is passed on first.
    losses: Vec<Loss>,
    /// Neighbours whose end will be reported.
    attended: BTreeSet<NodeId>,
    coordinator: NodeId,
    silence: Option<Duration>,
    detector: Detector,
    agreements: Agreements,
    termination: Termination,
    /// Repeated to each new coordinator.
    last_report: Option<Wire>,
    knocked: Round,
    pub effects: Vec<Effect>,
}

impl Roster {
    pub fn new(
        me: NodeId,
        (members, founders): (Vec<Arc<Member>>, usize),
        losses: Vec<Loss>,
        silence: Option<Duration>,
    ) -> Self {
        let mut roster = Self {
            me,
            members,
            founders,
            most_reported: 0,
            lost: BTreeMap::new(),
            losses: Vec::new(),
            attended: BTreeSet::new(),
            coordinator: NodeId(0),
            silence,
            detector: Detector::default(),
            agreements: Agreements::new(me),
            termination: Termination::default(),
            last_report: None,
            knocked: Round::default(),
            effects: Vec::new(),
        };
        for loss in losses {
            roster.record_loss(loss);
        }
        roster.rewatch();
        roster
    }

    /// How long after the last main has returned actors may keep the job alive by messaging each other.
    pub fn with_linger(mut self, linger: Duration) -> Self {
        self.termination.linger = linger;
        self
    }

    pub fn members(&self) -> (&[Arc<Member>], usize) {
        (&self.members, self.founders)
    }

    pub fn losses(&self) -> &[Loss] {
        &self.losses
    }

    /// A newcomer that this rank has not heard of yet does not count as lost.
    fn is_lost(&self, id: NodeId) -> bool {
        self.lost.contains_key(&id)
    }

    /// Whether `id` is a known, living rank other than this one.
    fn is_other(&self, id: NodeId) -> bool {
        id != self.me && id.index() < self.members.len() && !self.is_lost(id)
    }

    /// The other living ranks, around the ring from `first`.
    fn around(&self, first: usize) -> impl Iterator<Item = NodeId> {
        let size = self.members.len();
        (first..first + size).map(move |place| NodeId((place % size) as u32)).filter(|id| self.is_other(*id))
    }

    fn is_near(&self, id: NodeId) -> bool {
        self.members[id.index()].host == self.members[self.me.index()].host
    }

    /// The rank to watch at this distance. Lost ones are passed over in strides, since otherwise the first rank after a
    /// lost rack would get the watchers of the whole rack, and hear of every loss from each.
    fn ahead(&self, distance: usize) -> Option<NodeId> {
        let (first, size) = (self.me.index() + distance, self.members.len());
        // An odd stride seldom lands on a rank that is watched at another distance.
        let places = (first..).step_by(distance | 1).take(size);
        places.map(|place| NodeId((place % size) as u32)).chain(self.around(first)).find(|id| self.is_other(*id))
    }

    fn rewatch(&mut self) {
        let (me, size) = (self.me.index(), self.members.len());
        let distances = std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(|each| *each < size);
        let ahead = distances.filter_map(|distance| self.ahead(distance));
        let watched = ahead.chain(self.around(me).find(|id| self.is_near(*id))).collect();
        for id in self.detector.watch(watched) {
            if self.is_near(id) {
                self.attend(id);
            } else {
                // A firewall shows at once, and not with the first message.
                self.send(id, Wire::Ping);
            }
            if let Some(news) = self.newcomers(self.founders) {
                self.send(id, news);
            }
            for loss in self.losses.clone() {
                self.send(id, Wire::Lost(loss));
            }
            if self.knocked != Round::default() {
                self.send(id, Wire::AdmissionRound(self.knocked));
            }
        }
    }

    /// Tells every rank to take part in this round of admitting newcomers.
    pub fn knock(&mut self, round: Round) {
        if round > self.knocked {
            self.knocked = round;
            self.send_to_watched(&Wire::AdmissionRound(round));
            self.effects.push(Effect::AdmissionBegun(round));
        }
    }

    fn attend(&mut self, id: NodeId) {
        if self.attended.insert(id) {
            self.effects.push(Effect::WatchExit(id));
        }
    }

    /// A connection to `id` has ended. If it has died, a neighbour's proof follows; if it has given up on this rank, it
    /// answers the ping with that.
    pub fn check(&mut self, id: NodeId) {
        if self.is_other(id) && self.is_near(id) {
            self.attend(id);
        }
        self.send(id, Wire::Ping);
    }

    fn newcomers(&self, first: usize) -> Option<Wire> {
        let members: Vec<_> = self.members[first..].iter().map(|member| Member::clone(member)).collect();
        (!members.is_empty()).then_some(Wire::Newcomers(NodeId(first as u32), members))
    }

    /// Data is about to flow to `id`, so it is checked from now on. A neighbour is left to its watchers, since no
    /// network fault can separate two ranks of one host. That spares a crowded host a handshake for every pair.
    pub fn link(&mut self, id: NodeId) {
        if self.is_other(id) && !self.is_near(id) {
            self.meet(id);
        }
    }

    /// From now on `id` must answer this rank.
    fn meet(&mut self, id: NodeId) {
        if self.is_other(id) && self.detector.meet(id) {
            self.effects.extend(self.newcomers(self.founders).map(|news| Effect::Send(id, news)));
        }
    }

    pub fn send(&mut self, id: NodeId, message: Wire) {
        self.meet(id);
        if self.is_other(id) {
            self.effects.push(Effect::Send(id, message));
        }
    }

    fn send_to_watched(&mut self, message: &Wire) {
        for id in self.detector.watched.clone() {
            self.send(id, message.clone());
        }
    }

    /// Sends `message` to all the other living ranks.
    pub fn announce(&mut self, message: &Wire) {
        for id in self.around(0).collect::<Vec<_>>() {
            self.send(id, message.clone());
        }
    }

    /// Handles a message, or gives it back if it is not for the roster.
    pub fn hear(&mut self, from: NodeId, message: Wire, now: Instant) -> Option<Wire> {
        if self.is_lost(from) {
            return None;
        }
        self.detector.hear(from);
        match message {
            Wire::Ping => self.effects.push(Effect::Send(from, Wire::Pong(self.detector.callers()))),
            Wire::Pong(callers) => self.detector.spare(from, callers),
            Wire::Newcomers(first, members) => self.admit(first, members, now),
            // The sender was itself given up on by `loss.id`, so its word does not count against that rank. But it may
            // have been the only watcher of that rank on this side of a partition, so check.
            Wire::Lost(loss) if loss.how.is_dismissal() => self.check(loss.id),
            Wire::Lost(loss) => self.lose(loss, now),
            Wire::Agree(topic, message) => self.agree(|agreements| agreements.hear(from, topic, message)),
            Wire::AdmissionRound(round) => self.knock(round),
            Wire::Drain { wave } => self.effects.push(Effect::Drain(wave)),
            Wire::Drained { wave, quiet, members } => {
                self.most_reported = self.most_reported.max(members as usize);
                self.termination.report(from, wave, quiet);
                self.coordinate(now);
            }
            other => return Some(other),
        }
        None
    }

    /// Call it at each tick of a [`Ticker`].
    pub fn tick(&mut self, now: Instant) {
        let Some(silence) = self.silence else { return };
        let (pinged, silent) = self.detector.tick();
        pinged.into_iter().for_each(|id| self.send(id, Wire::Ping));
        for id in silent {
            let how = match self.detector.has_answered(id) || self.is_near(id) {
                true => Departure::Silent(silence),
                false => Departure::unanswered(self.me, self.members[id.index()].membership_port),
            };
            self.lose(Loss::unproven(id, how), now);
        }
    }

    /// Adds the ranks from `first` on. Some may be known already.
    pub fn admit(&mut self, first: NodeId, members: Vec<Member>, now: Instant) {
        let known = self.members.len();
        let Some(repeated) = known.checked_sub(first.index()) else { return };
        for member in members.into_iter().skip(repeated).take(RANKS - known).map(Arc::new) {
            self.effects.push(Effect::Admitted(NodeId(self.members.len() as u32), member.clone()));
            self.members.push(member);
        }
        let Some(news) = self.newcomers(known) else { return };
        self.send_to_watched(&news);
        self.rewatch();
        self.coordinate(now);
    }

    pub fn lose(&mut self, mut loss: Loss, now: Instant) {
        if loss.how == Departure::Left {
            // A rank says goodbye once the coordinator has ended the job, which needs this rank's report.
            if self.is_other(loss.id) && self.last_report.is_some() {
                return self.effects.push(Effect::Done);
            }
            loss = Loss::unproven(loss.id, Departure::dismissal("was too late for the end of the job"));
        }
        let former = self.coordinator;
        if !self.record_loss(loss.clone()) {
            return;
        }
        self.send_to_watched(&Wire::Lost(loss.clone()));
        if self.detector.watched.contains(&loss.id) {
            self.rewatch();
        }
        match self.last_report.clone().filter(|_| self.coordinator != former) {
            Some(report) => self.report(report, now),
            None => self.coordinate(now),
        }
    }

    /// Returns whether it was news.
    fn record_loss(&mut self, loss: Loss) -> bool {
        let (id, is_dead) = (loss.id, loss.proof.as_ref().is_some_and(|outvoted| !outvoted.contains(&self.me)));
        if self.is_other(id) {
            self.lost.insert(id, self.losses.len());
            self.attended.remove(&id);
            self.detector.forget(id);
            self.termination.forget(id);
            while self.is_lost(self.coordinator) {
                self.coordinator.0 += 1;
            }
            self.effects.push(Effect::Lost(id, loss.how.clone()));
            self.losses.push(loss);
        } else {
            let known = self.lost.get(&id).map(|place| &mut self.losses[*place]);
            let Some(known) = known.filter(|known| known.proof.is_none() && loss.proof.is_some()) else { return false };
            self.effects.push(Effect::Proven(id, loss.how.clone()));
            *known = loss;
        }
        self.agree(|agreements| agreements.lose(id, is_dead));
        true
    }

    pub fn agreements(&self) -> &Agreements {
        &self.agreements
    }

    pub fn agree(&mut self, change: impl FnOnce(&mut Agreements)) {
        change(&mut self.agreements);
        for (to, topic, message) in std::mem::take(&mut self.agreements.outbox) {
            self.send(to, Wire::Agree(topic, message));
        }
        self.effects.extend(self.agreements.ended.drain(..).map(|(topic, outcome)| Effect::Agreed(topic, outcome)));
    }

    /// Main has returned, and this rank's messages are handled.
    pub fn drained(&mut self, wave: u64, quiet: bool, now: Instant) {
        let report = self.last_report.insert(Wire::Drained { wave, quiet, members: self.members.len() as u32 }).clone();
        self.report(report, now);
    }

    fn report(&mut self, report: Wire, now: Instant) {
        match self.coordinator == self.me {
            true => drop(self.hear(self.me, report, now)),
            false => self.send(self.coordinator, report),
        }
    }

    /// The lowest living rank coordinates the end.
    fn coordinate(&mut self, now: Instant) {
        if self.coordinator != self.me || self.most_reported > self.members.len() {
            return;
        }
        match self.termination.decide(self.members.len() - self.lost.len(), now) {
            None => {}
            Some(TerminationStep::Drain { wave }) => {
                self.announce(&Wire::Drain { wave });
                self.effects.push(Effect::Drain(wave));
            }
            Some(TerminationStep::Done) => self.effects.push(Effect::Done),
        }
    }
}
