//! All of a rank's tagged transfers, and the futures that wait for them. A state machine.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use conga_core::matching::Matcher;
use conga_core::pending::{Closed, Pending};
use conga_core::{Error, NodeId, Result};
use rustc_hash::FxHashMap;

use super::Transfers;
use super::leaving::Partner;
use super::receiving::{Arrival, Receiving};
use super::sending::Sending;
use super::steps::Recipients;
use super::{CALIBRATION, Contents, INTERNAL, Parts, Receive};
use crate::collective::Groups;
use crate::journal::JournalEntry;
use crate::services::Services;
use conga_transport::Link;
use conga_transport::waits::Description;

/// Ticks after which a receive makes sure to hear if its senders leave.
const SHORT_WAIT: u8 = 2;
/// Entries that a table keeps room for after a burst.
const KEPT_ROOM: usize = 16 << 10;

pub(super) struct Finished {
    pub parts: Parts,
    pub contents: Contents,
    pub claim: Claim,
}

/// What must be undone if nobody takes a result.
pub(super) enum Claim {
    Nothing,
    /// This arrival is kept until then.
    Buffered(u64),
    /// So is this one, but its sender has finished, and its data is only in the receive's buffers.
    Confirmed(u64),
}

pub(super) struct TagMatcher {
    pub services: Arc<Services>,
    pub groups: Arc<Groups>,
    pub owner: Weak<Transfers>,
    /// Sends, receives and arrivals are numbered together, from 1.
    numbers: u64,
    calls: Pending<Result<Finished>>,
    /// Sends that were over the limit, and whose futures have not said so, with the ranks that they were for.
    pub refusals: FxHashMap<u64, NodeId>,
    /// The steps of `commit` that are running.
    pub steps: FxHashMap<u64, Recipients>,
    pub sends: FxHashMap<u64, Sending>,
    pub receives: FxHashMap<u64, Receiving>,
    pub arrivals: FxHashMap<u64, Arrival>,
    pub unmatched: Matcher,
    /// Receives that have a loan to read, in turn.
    pub reading: VecDeque<u64>,
    /// One that a late call makes for a lost rank goes at the next tick.
    pub partners: FxHashMap<NodeId, Partner>,
    /// Ranks that have died.
    pub casualties: Vec<NodeId>,
    /// Why no call is taken any more.
    pub closed: Option<Error>,
    pub calibrating: bool,
    pub leaver: Option<Waker>,
}

impl TagMatcher {
    pub fn new(services: Arc<Services>, groups: Arc<Groups>, owner: Weak<Transfers>) -> Self {
        let (calls, refusals, steps) = Default::default();
        let (sends, receives, arrivals, unmatched, reading, partners, casualties) = Default::default();
        let (numbers, closed, calibrating, leaver) = (0, None, true, None);
        Self {
            services,
            groups,
            owner,
            numbers,
            calls,
            refusals,
            steps,
            sends,
            receives,
            arrivals,
            unmatched,
            reading,
            partners,
            casualties,
            closed,
            calibrating,
            leaver,
        }
    }

    #[inline]
    pub fn partner(&mut self, peer: &Arc<Link>) -> &mut Partner {
        self.partners.entry(peer.id).or_insert_with(|| Partner::new(peer.clone()))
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

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    #[inline]
    pub fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    #[inline]
    pub fn open_call(&mut self) -> u64 {
        let number = self.next_number();
        self.calls.open(number, ());
        number
    }

    #[inline]
    pub fn resolve(&mut self, number: u64, outcome: Result<Finished>) {
        self.calls.resolve(number, outcome);
    }

    /// Whether it went well, if it has ended.
    #[inline]
    pub fn outcome(&self, number: u64) -> Option<bool> {
        self.calls.outcome(number).map(Result::is_ok)
    }

    #[inline]
    pub fn poll(&mut self, number: u64, waker: &Waker) -> Poll<Result<(Parts, Contents)>> {
        if !self.refusals.is_empty() {
            self.pass_on_refusal(number);
        }
        self.calls.poll(number, waker).map_ok(|Finished { parts, contents, claim, .. }| {
            if let Claim::Buffered(arrival) | Claim::Confirmed(arrival) = claim {
                self.consume(arrival);
            }
            (parts, contents)
        })
    }

    /// The transfer's future was dropped.
    pub fn cancel(&mut self, number: u64) {
        self.forget_refusal(number);
        match self.calls.close(number) {
            Some(Closed::Waiting(())) => self.take_back(number),
            Some(Closed::Resolved(Ok(Finished { claim: Claim::Buffered(arrival), .. }))) => self.place(arrival),
            Some(Closed::Resolved(Ok(Finished { claim: Claim::Confirmed(arrival), parts, .. }))) => {
                self.restore(arrival, parts);
            }
            _ => {}
        }
    }

    /// Fails a transfer and takes it back, unless it has ended.
    pub fn fail(&mut self, number: u64, error: Error) {
        if self.outcome(number).is_none() {
            self.resolve(number, Err(error));
            self.take_back(number);
        }
    }

    fn take_back(&mut self, number: u64) {
        self.withdraw(number);
        if let Some(arrival) = self.unpost(number).and_then(|receiving| receiving.arrival) {
            self.place(arrival);
        }
    }

    pub fn tick(&mut self) {
        let mut slow = Vec::new();
        for (number, receiving) in self.receives.iter_mut().filter(|(_, receiving)| receiving.ticks < SHORT_WAIT) {
            receiving.ticks += 1;
            slow.extend((receiving.ticks == SHORT_WAIT).then_some(*number));
        }
        slow.into_iter().for_each(|number| self.watch_senders(number));
        self.partners.retain(|_, partner| !partner.is_lost());
        self.sends.shrink_to(KEPT_ROOM.max(2 * self.sends.len()));
        self.receives.shrink_to(KEPT_ROOM.max(2 * self.receives.len()));
        self.arrivals.shrink_to(KEPT_ROOM.max(2 * self.arrivals.len()));
    }

    pub fn describe(&self, number: u64) -> Description {
        let (subject, group, tag) = match (self.sends.get(&number), self.receives.get(&number)) {
            (Some(send), _) => (format!("a send to rank {}", send.to.id.0), send.group, Some(send.contents.tag)),
            (_, Some(Receiving { receive: Receive { pattern, .. }, .. })) => {
                let from = pattern.from.map_or("any rank".into(), |from| format!("rank {}", from.0));
                (format!("a receive from {from}"), pattern.group, pattern.tag)
            }
            _ => return String::from("a transfer that has just ended").into(),
        };
        let detail = match tag {
            _ if group & INTERNAL != 0 => " that makes a group".into(),
            Some(tag) => format!(" with tag {tag}"),
            None => " with any tag".into(),
        };
        Description { subject, detail }
    }

    pub fn census(&self) -> [(&'static str, usize); 3] {
        let unreceived = self.partners.values().map(|partner| partner.steps.count()).sum::<usize>();
        [
            ("transfers", self.calls.count() + self.sends.len() + self.receives.len() + self.refusals.len()),
            ("unreceived sends", self.arrivals.len() + self.steps.len() + unreceived),
            ("lost partners", self.partners.values().filter(|partner| partner.is_lost()).count()),
        ]
    }

    pub fn shut_down(&mut self, error: &Error) {
        self.closed = Some(error.clone());
        self.calls.resolve_all(|()| Err(error.clone()));
        self.sends.clear();
        (self.receives, self.arrivals, self.unmatched, self.reading, self.partners) = Default::default();
    }
}
