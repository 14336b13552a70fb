//! Ends transfers when a rank returns from main or dies, so that none waits for ever and no unreceived send goes
//! unreported.
//!
//! A rank that returns from main has *left*. It tells each partner how many sends it has made to it. Once both have
//! left and all of a partner's sends have arrived, it answers with a *tally* of those that were never received.
//! Shutdown waits for the tallies of all partners that are not lost, and fails if one is not zero.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use conga_core::limits::BUFFERED_SEND_CREDIT;
use conga_core::matching::{Label, Pattern};
use conga_core::wire::{Control, Header, Kind, Priority, TransferMode};
use conga_core::{Departure, Error, NodeId, Result};
use conga_transport::{Body, CreditCounter, Link};
use rustc_hash::FxHashMap;

use super::matcher::TagMatcher;
use super::receiving::Envelope;
use super::steps::Steps;
use super::{CALIBRATION, INTERNAL};

/// The accounts with one other rank.
pub(super) struct Partner {
    pub peer: Arc<Link>,
    /// How many sends this rank has made to it.
    pub sends: u64,
    /// How many of them have not ended.
    pub waiting_sends: usize,
    /// How many of them were measurements at start-up, which need no tally.
    measurements: u64,
    /// The credit for buffered sends, in both directions.
    pub credit: CreditCounter<BUFFERED_SEND_CREDIT>,
    /// How many of the matcher's `refusals` are of sends to it.
    pub refusals: usize,
    pub steps: Steps,
    /// How many of its sends have arrived.
    pub offers: u64,
    /// Maps its number for each send that waits for a receive to that send's arrival here.
    pub waiting_offers: FxHashMap<u64, u64>,
    /// The receives that have more to pull from it.
    pub pulling: VecDeque<u64>,
    /// How many pulls it has not answered.
    pub pulls: usize,
    /// How many sends it has made to this rank in all. It says so when it leaves.
    pub their_sends: Option<u64>,
    pub unreceived: u64,
    their_tally: Option<u64>,
    lost: Option<Departure>,
    told: Told,
}

/// Which of the messages that are sent only once a partner has been sent.
#[derive(Default)]
struct Told {
    awaiting: bool,
    left: bool,
    tally: bool,
}

impl Partner {
    pub fn new(peer: Arc<Link>) -> Self {
        Self {
            lost: peer.lost.get().cloned(),
            peer,
            sends: 0,
            waiting_sends: 0,
            measurements: 0,
            credit: CreditCounter::default(),
            refusals: 0,
            steps: Steps::default(),
            offers: 0,
            waiting_offers: FxHashMap::default(),
            pulling: VecDeque::new(),
            pulls: 0,
            their_sends: None,
            unreceived: 0,
            their_tally: None,
            told: Told::default(),
        }
    }

    #[inline]
    pub fn is_lost(&self) -> bool {
        self.lost.is_some()
    }

    /// Returns credit for its buffered sends.
    #[inline(never)]
    pub fn refund(&self, credit: u64) {
        self.peer.send(Header::new(Kind::Finish, Priority::Critical, 0, credit, 0), Body::EMPTY);
    }

    /// Whether it has left, and all that it sent has arrived.
    fn is_exhausted(&self) -> bool {
        self.their_sends == Some(self.offers)
    }
}

impl TagMatcher {
    /// Fails a receive that no send can match any more. One from any rank fails as soon as one has died.
    pub fn fail_if_unmatchable(&mut self, number: u64) {
        let Some(receive) = self.receiving(number) else { return };
        let members = receive.members.as_deref().unwrap_or_default();
        let gone = |id: &NodeId| {
            let Some(partner) = self.partners.get((*id).into()) else {
                return self.lost_ranks.first().and_then(|_| self.services.loss_of(id.index()));
            };
            let how = partner.lost.clone().or(partner.is_exhausted().then_some(Departure::Left))?;
            Some(Error::RankLost { rank: id.index(), how })
        };
        let error = match receive.pattern.from() {
            Some(from) => gone(&from),
            None => self.lost_ranks.iter().find(|id| members.contains(id)).and_then(gone).or_else(|| {
                let mut others = members.iter().filter(|id| **id != self.services.id());
                others.try_fold(None, |first: Option<Error>, id| gone(id).map(|error| first.or(Some(error))))?
            }),
        };
        if let Some(error) = error {
            self.fail(number, error);
        }
    }

    fn fail_unmatchable(&mut self) {
        self.posted().into_iter().for_each(|number| self.fail_if_unmatchable(number));
    }

    /// Asks the ranks that a receive waits for to say when they leave.
    pub fn watch_senders(&mut self, number: u64) {
        let (Some(receive), services) = (self.receiving(number), self.services.clone()) else { return };
        let senders = receive.pattern.from().map_or(receive.members.clone(), |from| Some([from].into()));
        for peer in senders.unwrap_or_default().iter().filter_map(|id| services.link(id.index()).ok()) {
            self.has_left(peer);
        }
    }

    /// Whether the peer is known to have returned from main. From now on it will say when it does.
    pub fn has_left(&mut self, peer: &Arc<Link>) -> bool {
        let partner = self.partner(peer);
        if !std::mem::replace(&mut partner.told.awaiting, true) {
            peer.control(Priority::Critical, &Control::Awaiting);
        }
        partner.their_sends.is_some()
    }

    /// Sends the peer whichever of `Left` and `Tally` has become due, and fails the receives that it can no longer
    /// match.
    pub fn review(&mut self, peer: &Arc<Link>) {
        let left = self.closed.is_some();
        let partner = self.partner(peer);
        if left && !std::mem::replace(&mut partner.told.left, true) {
            peer.control(Priority::Critical, &Control::Left { sends: partner.sends });
        }
        if !partner.is_exhausted() {
            return;
        }
        if left && !std::mem::replace(&mut partner.told.tally, true) {
            peer.control(Priority::Critical, &Control::Tally { unreceived: partner.unreceived });
        }
        self.fail_unmatchable();
    }

    pub fn leave(&mut self) {
        let error =
            self.closed.insert(Error::RankLost { rank: self.services.id().index(), how: Departure::Left }).clone();
        self.has_departures = true;
        for number in self.posted() {
            self.fail(number, error.clone());
        }
        self.discard_untaken(|_| true);
        for peer in self.partners.values().map(|partner| partner.peer.clone()).collect::<Vec<_>>() {
            self.review(&peer);
        }
    }

    pub fn end_calibration(&mut self) {
        self.calibrating = false;
        self.partners.iter_mut().for_each(|(_, partner)| partner.measurements = partner.sends);
        self.discard_untaken(|arrival| arrival.offer.group == CALIBRATION);
    }

    /// This rank has no handle left to the group that it numbered so.
    pub fn end_group(&mut self, group: u32) {
        for group in [group, group | INTERNAL] {
            while let Some(number) = self.unmatched.oldest_send(Pattern::new(group, None, None)) {
                self.discard(number);
            }
        }
    }

    pub fn discard_untaken(&mut self, is_unwanted: impl Fn(&Envelope) -> bool) {
        let untaken = self.arrivals.iter().filter(|(_, each)| each.taken_by.is_none() && is_unwanted(&each.envelope));
        untaken.map(|(number, _)| *number).collect::<Vec<_>>().into_iter().for_each(|number| self.discard(number));
    }

    pub fn tallied(&mut self, peer: &Arc<Link>, unreceived: u64) {
        self.partner(peer).their_tally = Some(unreceived);
        if let Some(waker) = self.tally_waker.take() {
            waker.wake();
        }
    }

    pub fn poll_tallies(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let mut result = Ok(());
        for partner in
            self.partners.values().filter(|partner| partner.sends > partner.measurements && partner.lost.is_none())
        {
            match partner.their_tally {
                None => {
                    self.tally_waker = Some(waker.clone());
                    return Poll::Pending;
                }
                Some(0) => {}
                Some(count) => result = Err(Error::Unreceived { rank: partner.peer.id.index(), count }),
            }
        }
        Poll::Ready(result)
    }

    /// Fails the transfers with a lost peer. Its sends that are buffered here can still be received, up to the first
    /// with the same group and tag whose data never came.
    pub fn lose(&mut self, peer: &Arc<Link>, how: &Departure) {
        self.partner(peer).lost = Some(how.clone());
        self.lost_ranks.push(peer.id);
        self.has_departures = true;
        let error = Error::RankLost { rank: peer.id.index(), how: how.clone() };
        let sends = self.sends.iter().filter(|(_, send)| send.to.id == peer.id);
        for number in sends.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.end_send(number, Some(error.clone()));
        }
        let envelopes = self.arrivals.values().map(|arrival| arrival.envelope);
        let offers = envelopes.filter(|each| each.from == peer.id && each.offer.mode != TransferMode::Buffered);
        let mut gaps = FxHashMap::<Label, u64>::default();
        for envelope in offers.collect::<Vec<_>>() {
            let first = gaps.entry(envelope.label()).or_insert(envelope.number);
            *first = envelope.number.min(*first);
            self.abort(envelope.number, error.clone());
        }
        // A receive would otherwise get a later send in place of one that is lost.
        self.discard_untaken(|later| gaps.get(&later.label()).is_some_and(|gap| *gap < later.number));
        self.fail_unmatchable();
        self.partners.remove(peer.id.into());
        if let Some(waker) = self.tally_waker.take() {
            waker.wake();
        }
    }
}
