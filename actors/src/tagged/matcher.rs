//! The state of all of a rank's tagged transfers, and of the futures that wait for them.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use conga_core::journal::JournalEntry;
use conga_core::matching::Matcher;
use conga_core::numbered::Numbered;
use conga_core::pending::{Closed, Pending};
use conga_core::{Error, NodeId, Result};
use conga_transport::Link;
use conga_transport::waits::Description;
use rustc_hash::FxHashMap;

use super::leaving::Partner;
use super::receiving::{Arrival, Receiving};
use super::sending::Sending;
use super::steps::Recipients;
use super::{CALIBRATION, INTERNAL, Parts, Resolution, Transfers};
use crate::collective::Groups;
use crate::services::Services;

/// After this many ticks, a waiting receive asks its senders to say when they leave.
const SHORT_WAIT: u8 = 2;
/// How many entries a table keeps room for when it shrinks after a burst.
const KEPT_ROOM: usize = 16 << 10;

pub(super) struct TagMatcher {
    pub services: Arc<Services>,
    pub groups: Arc<Groups>,
    pub owner: Weak<Transfers>,
    /// Sends, receives and arrivals are numbered together, from 1.
    numbers: u64,
    /// The sends and receives whose futures exist. A receive waits here with its state, and a send with `None`.
    pub calls: Pending<Resolution, Option<Receiving>>,
    /// Sends that were over the limit, and whose futures have not said so, with the ranks that they were for.
    pub refusals: FxHashMap<u64, NodeId>,
    /// The steps of `commit` that are running.
    pub steps: FxHashMap<u64, Recipients>,
    pub sends: FxHashMap<u64, Sending>,
    pub arrivals: FxHashMap<u64, Arrival>,
    pub unmatched: Matcher,
    /// Receives that have a loan to read, in turn.
    pub reading: VecDeque<u64>,
    /// By rank. A late call may make an entry for a lost rank again, which the next tick removes.
    pub partners: Numbered<Box<Partner>>,
    /// Ranks that have died.
    pub lost_ranks: Vec<NodeId>,
    /// Whether this rank or any other is known to have died or left. Until then, any receive may still be matched.
    pub has_departures: bool,
    /// Why no call is taken any more.
    pub closed: Option<Error>,
    pub calibrating: bool,
    pub tally_waker: Option<Waker>,
}

impl TagMatcher {
    pub fn new(services: Arc<Services>, groups: Arc<Groups>, owner: Weak<Transfers>) -> Self {
        let (calls, refusals, steps) = Default::default();
        let (sends, arrivals, unmatched, reading, partners, lost_ranks) = Default::default();
        let (numbers, closed, calibrating, tally_waker) = (0, None, true, None);
        Self {
            services,
            groups,
            owner,
            numbers,
            calls,
            refusals,
            steps,
            sends,
            arrivals,
            unmatched,
            reading,
            partners,
            lost_ranks,
            has_departures: false,
            closed,
            calibrating,
            tally_waker,
        }
    }

    #[inline(always)]
    pub fn partner(&mut self, peer: &Arc<Link>) -> &mut Partner {
        self.partners.get_or_insert_with(peer.id.into(), || Partner::new(peer.clone()).into())
    }

    #[inline]
    pub fn has_reading(&self) -> bool {
        !self.reading.is_empty()
    }

    #[inline]
    pub fn note(&self, group: u32, entry: JournalEntry) {
        if group != CALIBRATION {
            self.services.journal.note(entry);
        }
    }

    #[inline(always)]
    pub fn check_open(&self) -> Result<(), Box<Error>> {
        self.closed.as_ref().map_or(Ok(()), |error| Err(error.clone().into()))
    }

    #[inline]
    pub fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    #[inline(always)]
    pub fn open_send(&mut self) -> u64 {
        let number = self.next_number();
        self.calls.open(number, None);
        number
    }

    #[inline]
    pub fn receiving(&self, number: u64) -> Option<&Receiving> {
        self.calls.state(number)?.as_ref()
    }

    /// The receives that no send has matched.
    pub fn posted(&mut self) -> Vec<u64> {
        let is_posted = |state: &Option<Receiving>| state.as_ref().is_some_and(|each| each.arrival.is_none());
        self.calls.all_waiting().filter(|(_, state)| is_posted(state)).map(|(number, _)| number).collect()
    }

    pub fn resolve(&mut self, number: u64, outcome: Result<Parts>) {
        self.calls.resolve(number, outcome.map_err(Box::new));
    }

    /// Whether the transfer succeeded, or `None` if it has not ended.
    #[inline]
    pub fn outcome(&self, number: u64) -> Option<bool> {
        self.calls.outcome(number).map(Result::is_ok)
    }

    #[inline]
    pub fn poll(&mut self, number: u64, waker: Option<&Waker>) -> Poll<Resolution> {
        if !self.refusals.is_empty() {
            self.pass_on_refusal(number);
        }
        let taken = self.calls.take(number, waker);
        if let Poll::Ready(Ok(parts)) = &taken
            && let Some(envelope) = parts.claim()
        {
            self.release(envelope);
        }
        taken
    }

    /// The transfer's future was dropped.
    pub fn cancel(&mut self, number: u64) {
        self.forget_refusal(number);
        match self.calls.close(number) {
            Some(Closed::Waiting(receiving)) => self.take_back(number, receiving),
            Some(Closed::Resolved(Ok(parts))) => self.restore(parts),
            _ => {}
        }
    }

    /// Fails a transfer and takes it back, unless it has ended.
    pub fn fail(&mut self, number: u64, error: Error) {
        if let Some(receiving) = self.calls.waiting(number).map(Option::take) {
            self.resolve(number, Err(error));
            self.take_back(number, receiving);
        }
    }

    fn take_back(&mut self, number: u64, receiving: Option<Receiving>) {
        match receiving {
            None => self.withdraw(number),
            Some(Receiving { arrival: None, pattern, .. }) => self.unmatched.remove_receive(pattern, number),
            Some(Receiving { arrival: Some(arrival), .. }) => self.place(arrival),
        }
    }

    pub fn tick(&mut self) {
        let mut slow = Vec::new();
        for (number, state) in self.calls.all_waiting() {
            if let Some(Receiving { ticks: ticks @ ..SHORT_WAIT, .. }) = state {
                *ticks += 1;
                slow.extend((*ticks == SHORT_WAIT).then_some(number));
            }
        }
        slow.into_iter().for_each(|number| self.watch_senders(number));
        self.partners.retain(|partner| !partner.is_lost());
        self.sends.shrink_to(KEPT_ROOM.max(2 * self.sends.len()));
        self.arrivals.shrink_to(KEPT_ROOM.max(2 * self.arrivals.len()));
        self.unmatched.shrink();
    }

    pub fn describe(&self, number: u64) -> Description {
        let (subject, group, tag) = match (self.sends.get(&number), self.receiving(number)) {
            (Some(send), _) => (format!("a send to rank {}", send.to.id.0), send.group, Some(send.contents.tag)),
            (_, Some(Receiving { pattern, .. })) => {
                let from = pattern.from().map_or("any rank".into(), |from| format!("rank {}", from.0));
                (format!("a receive from {from}"), pattern.group(), pattern.tag())
            }
            _ => return String::from("a transfer that has just ended").into(),
        };
        let detail = match tag {
            _ if group & INTERNAL != 0 => " that makes a group or updates neighbours".into(),
            Some(tag) => format!(" with tag {tag}"),
            None => " with any tag".into(),
        };
        Description { subject, detail }
    }

    pub fn census(&self) -> [(&'static str, usize); 3] {
        let unreceived = self.partners.values().map(|partner| partner.steps.count()).sum::<usize>();
        [
            ("transfers", self.calls.count() + self.sends.len() + self.refusals.len()),
            ("unreceived sends", self.arrivals.len() + self.steps.len() + unreceived),
            ("lost partners", self.partners.values().filter(|partner| partner.is_lost()).count()),
        ]
    }

    pub fn shut_down(&mut self, error: &Error) {
        self.closed = Some(error.clone());
        self.calls.resolve_all(|_| Err(error.clone().into()));
        self.sends.clear();
        (self.arrivals, self.unmatched, self.reading, self.partners) = Default::default();
    }
}
