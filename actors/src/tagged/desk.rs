//! All of a rank's tagged transfers, and the futures that wait for them. A state machine.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use conga_core::matching::Matcher;
use conga_core::{Error, NodeId, Result};
use rustc_hash::FxHashMap;

use super::leaving::Partner;
use super::receiving::{Arrival, Receiving};
use super::sending::Sending;
use super::{CALIBRATION, Contents, Parts};
use crate::journal::{Deed, Journal};
use crate::memory::Memories;
use crate::{Node, Peer};

/// Ticks after which a receive makes sure to hear if its senders leave, and after which a wait is logged.
const SHORT_WAIT: u32 = 2;
const LONG_WAIT: u32 = 100;

pub(super) struct Finished {
    pub parts: Parts,
    pub contents: Contents,
    /// Whether its last frame went to a network lane.
    pub used_network: bool,
    pub claim: Claim,
}

/// What must be undone if nobody takes a result.
pub(super) enum Claim {
    Nothing,
    /// This arrival is kept until then.
    Buffered(u64),
    /// The sender has been told that it is taken.
    Confirmed,
}

struct Wait {
    waker: Option<Waker>,
    outcome: Option<Result<Finished>>,
    deadline: Option<(Instant, Duration)>,
    ticks: u32,
}

pub(super) struct Desk {
    pub node: Weak<Node>,
    pub me: NodeId,
    pub memory: Arc<Memories>,
    journal: Arc<Journal>,
    /// Sends, receives and arrivals are numbered together, from 1.
    numbers: u64,
    waits: FxHashMap<u64, Wait>,
    pub sends: FxHashMap<u64, Sending>,
    pub receives: FxHashMap<u64, Receiving>,
    pub arrivals: FxHashMap<u64, Arrival>,
    pub matcher: Matcher,
    /// Receives that have a loan to read, in turn.
    pub reading: VecDeque<u64>,
    pub partners: FxHashMap<NodeId, Partner>,
    /// Ranks that have died.
    pub casualties: Vec<NodeId>,
    /// Why no call is taken any more.
    pub closed: Option<Error>,
    pub calibrating: bool,
    pub leaver: Option<Waker>,
}

impl Desk {
    pub fn new(node: Weak<Node>, me: NodeId, memory: Arc<Memories>, journal: Arc<Journal>) -> Self {
        let (waits, sends, receives, arrivals, matcher, reading, partners, casualties) = Default::default();
        let (numbers, closed, calibrating, leaver) = (0, None, true, None);
        Self {
            node,
            me,
            memory,
            journal,
            numbers,
            waits,
            sends,
            receives,
            arrivals,
            matcher,
            reading,
            partners,
            casualties,
            closed,
            calibrating,
            leaver,
        }
    }

    #[inline]
    pub fn partner(&mut self, peer: &Arc<Peer>) -> &mut Partner {
        self.partners.entry(peer.id).or_insert_with(|| Partner::new(peer.clone()))
    }

    #[inline]
    pub fn has_reading(&self) -> bool {
        !self.reading.is_empty()
    }

    #[inline]
    pub fn note(&self, group: u32, deed: Deed) {
        if group != CALIBRATION {
            self.journal.note(deed);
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
    pub fn open_wait(&mut self, deadline: Option<Duration>) -> u64 {
        let (number, deadline) =
            (self.next_number(), deadline.and_then(|time| Some((Instant::now().checked_add(time)?, time))));
        self.waits.insert(number, Wait { waker: None, outcome: None, deadline, ticks: 0 });
        number
    }

    #[inline]
    pub fn resolve(&mut self, number: u64, outcome: Result<Finished>) {
        if let Some(wait) = self.waits.get_mut(&number).filter(|wait| wait.outcome.is_none()) {
            wait.outcome = Some(outcome);
            wait.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    #[inline]
    pub fn has_ended(&self, number: u64) -> bool {
        self.waits.get(&number).is_some_and(|wait| wait.outcome.is_some())
    }

    #[inline]
    pub fn poll(&mut self, number: u64, turns: &mut u8, waker: &Waker) -> Poll<Result<(Parts, Contents)>> {
        let wait = self.waits.get_mut(&number).expect("a transfer is not polled after its result");
        // The result stays here meanwhile, so that dropping the future loses nothing.
        if *turns > 0 && matches!(wait.outcome, Some(Ok(Finished { used_network: true, .. }))) {
            *turns -= 1;
            waker.wake_by_ref();
            return Poll::Pending;
        }
        let Some(outcome) = wait.outcome.take() else {
            wait.waker = Some(waker.clone());
            return Poll::Pending;
        };
        self.waits.remove(&number);
        Poll::Ready(outcome.map(|Finished { parts, contents, claim, .. }| {
            if let Claim::Buffered(arrival) = claim {
                self.consume(arrival);
            }
            (parts, contents)
        }))
    }

    /// The transfer's future was dropped.
    pub fn cancel(&mut self, number: u64) {
        match self.waits.remove(&number).and_then(|wait| wait.outcome) {
            None => self.take_back(number),
            Some(Ok(Finished { claim: Claim::Buffered(arrival), .. })) => self.place(arrival),
            Some(Ok(Finished { claim: Claim::Confirmed, contents, .. })) => {
                self.partners.get_mut(&contents.from).into_iter().for_each(|partner| partner.unreceived += 1);
            }
            Some(_) => {}
        }
    }

    fn take_back(&mut self, number: u64) {
        self.withdraw(number);
        if let Some(arrival) = self.unpost(number).and_then(|receiving| receiving.arrival) {
            self.place(arrival);
        }
    }

    pub fn tick(&mut self, now: Instant) {
        let mut due = Vec::new();
        for (number, wait) in self.waits.iter_mut().filter(|(_, wait)| wait.outcome.is_none()) {
            wait.ticks += 1;
            let expired = wait.deadline.filter(|(at, _)| *at <= now).map(|(_, deadline)| deadline);
            if expired.is_some() || matches!(wait.ticks, SHORT_WAIT | LONG_WAIT) {
                due.push((*number, wait.ticks, expired));
            }
        }
        // One line stands for all that began together.
        if let Some((number, ..)) = due.iter().find(|(_, ticks, _)| *ticks == LONG_WAIT) {
            alert!("rank {} has been in {} for 10 s, and goes on waiting", self.me.0, self.describe(*number));
        }
        for (number, _, expired) in due {
            if let Some(deadline) = expired {
                self.resolve(number, Err(Error::Deadline { what: self.describe(number), deadline }));
                self.take_back(number);
            } else {
                self.watch_senders(number);
            }
        }
    }

    fn describe(&self, number: u64) -> String {
        if let Some(send) = self.sends.get(&number) {
            return format!("a send to rank {} with tag {}", send.to.id.0, send.contents.tag);
        }
        let pattern = self.receives.get(&number).map(|receiving| receiving.receive.pattern);
        let from =
            pattern.and_then(|pattern| pattern.from).map_or("any rank".into(), |from| format!("rank {}", from.0));
        let tag = pattern.and_then(|pattern| pattern.tag).map_or("any tag".into(), |tag| format!("tag {tag}"));
        format!("a receive from {from} with {tag}")
    }

    pub fn shut_down(&mut self, error: &Error) {
        self.closed = Some(error.clone());
        for number in self.waits.keys().copied().collect::<Vec<_>>() {
            self.resolve(number, Err(error.clone()));
        }
        self.sends.clear();
        (self.receives, self.arrivals, self.matcher, self.reading, self.partners) = Default::default();
    }
}
