//! A group's calls, from their start to their result or the group's revocation. A state machine.
//!
//! Calls run one at a time, in the order in which they were made.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use conga_core::ledger::Ledger;
use conga_core::wire::{Control, Priority};
use conga_core::{Error, Result, Revocation, Signature};

use super::channel::Channels;
use super::exchange::{Exchange, Piece};
use super::on_device::Finished;
use super::run::{Progress, Run, Site};

/// Ticks after which a waiting call is logged.
const LONG_WAIT: u32 = 100;

/// Boxed, since it changes hands several times within a microsecond.
pub(super) type Outcome = Result<Box<Run>, Box<Error>>;

/// What a call's future waits on.
struct Slot {
    number: u64,
    waker: Option<Waker>,
    outcome: Option<Outcome>,
}

pub(super) struct Engine {
    name: &'static str,
    me: usize,
    pub exchange: Exchange,
    /// The number of the latest call.
    pub calls: u64,
    /// The number of the call that is running, or ran last.
    pub current: u64,
    queue: VecDeque<Box<Run>>,
    channels: Channels,
    /// A failed call, kept while others may read its memory. `channels` stays as it left them.
    wreck: Option<Box<Run>>,
    slots: VecDeque<Slot>,
    ledger: Ledger,
    /// The first call that fails, and why.
    revoked: Option<(u64, Revocation)>,
    shut_down: Option<Error>,
    /// Ticks for which `current` has run.
    ticks: u32,
}

impl Engine {
    pub fn new(name: &'static str, me: usize, exchange: Exchange) -> Self {
        Self {
            name,
            me,
            exchange,
            calls: 0,
            current: 0,
            queue: VecDeque::new(),
            channels: Default::default(),
            wreck: None,
            slots: VecDeque::new(),
            ledger: Ledger::default(),
            revoked: None,
            shut_down: None,
            ticks: 0,
        }
    }

    fn failure(&self, number: u64, call: &Signature) -> Option<Error> {
        let (_, cause) = self.revoked.as_ref().filter(|(first, _)| number >= *first)?;
        Some(Error::Collective { collective: call.collective, number, group: self.name.into(), cause: cause.clone() })
    }

    /// Takes the next number for a call, or fails if it cannot be made.
    #[inline]
    pub fn number(&mut self, call: &Signature) -> Result<u64> {
        self.calls += 1;
        if self.revoked.is_none() && self.shut_down.is_none() {
            return Ok(self.calls);
        }
        self.shut_down.clone().or_else(|| self.failure(self.calls, call)).map_or(Ok(self.calls), Err)
    }

    #[inline]
    pub fn enqueue(&mut self, run: Box<Run>) {
        self.slots.push_back(Slot { number: run.number, waker: None, outcome: None });
        self.queue.push_back(run);
    }

    /// Does what can be done now. Returns whether it paused with more to do.
    #[inline]
    pub fn advance(&mut self) -> bool {
        while let Some(run) = self.queue.front_mut() {
            let number = run.number;
            let mut started = Ok(());
            if self.current != number {
                (self.current, self.ticks) = (number, 0);
                self.ledger.advance(number);
                if let Err(cause) = self.ledger.observe(number, self.me, run.call) {
                    self.revoke(number, cause);
                    continue;
                }
                started = run.start(&mut self.channels);
            }
            match started.and_then(|()| run.advance(&mut self.channels, &mut self.exchange)) {
                Ok(Progress::Waiting) => return false,
                Ok(Progress::Paused) => return true,
                Ok(Progress::Finished) => {
                    let run = self.queue.pop_front().expect("it is at the front");
                    self.resolve(number, Ok(run));
                }
                Err(error) => self.fail(number, error),
            }
        }
        if self.revoked.is_some() {
            self.clear_up();
        }
        false
    }

    #[inline]
    fn resolve(&mut self, number: u64, outcome: Outcome) {
        if let Some(slot) = self.position(number).map(|position| &mut self.slots[position]) {
            slot.outcome = Some(outcome);
            slot.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    #[inline]
    fn position(&self, number: u64) -> Option<usize> {
        match self.slots.front() {
            Some(first) if first.number == number => Some(0),
            _ => self.slots.binary_search_by_key(&number, |slot| slot.number).ok(),
        }
    }

    #[inline]
    pub fn poll(&mut self, number: u64, waker: &Waker) -> Poll<Outcome> {
        let position = self.position(number).expect("a call is not polled after its result");
        let Some(outcome) = self.slots[position].outcome.take() else {
            self.slots[position].waker = Some(waker.clone());
            return Poll::Pending;
        };
        if position == 0 {
            self.slots.pop_front()
        } else {
            self.slots.remove(position)
        };
        Poll::Ready(outcome)
    }

    /// The call's future was dropped.
    pub fn cancel(&mut self, number: u64) {
        if self
            .position(number)
            .and_then(|position| self.slots.remove(position))
            .is_some_and(|slot| slot.outcome.is_none())
        {
            self.revoke(number, Revocation::Cancelled { rank: self.me, number });
        }
    }

    /// This rank cannot do its part in a call.
    pub fn fail(&mut self, number: u64, error: Error) {
        match error {
            Error::RankLost { rank, how } => self.revoke(number, Revocation::RankLost { rank, how }),
            own => {
                let cause = match own {
                    Error::OutOfMemory { failure } => Revocation::OutOfMemory { failure },
                    _ => Revocation::Failed { rank: self.me, problem: own.to_string() },
                };
                self.revoke(number, cause);
                self.resolve(number, Err(own.into()));
            }
        }
    }

    /// Fails every call from `first` on, here and on the ranks that this one deals with, which pass it on.
    pub fn revoke(&mut self, first: u64, cause: Revocation) {
        if self.revoked.as_ref().is_some_and(|(known, _)| *known <= first) {
            return;
        }
        tracing::debug!(rank = self.me, group = self.name, first, %cause, "revoked");
        self.revoked = Some((first, cause));
        while let Some(error) = self.queue.back().and_then(|run| self.failure(run.number, &run.call)) {
            self.abandon_last(error);
        }
        for rank in self.exchange.acquaintances() {
            self.warn(rank);
        }
    }

    fn abandon_last(&mut self, error: Error) {
        let run = self.queue.pop_back().expect("there is a call to abandon");
        self.resolve(run.number, Err(error.into()));
        if run.number == self.current {
            self.wreck = Some(run);
        }
    }

    /// Tells `rank` of the revocation, unless it has been told.
    fn warn(&mut self, rank: usize) {
        let Some((number, cause)) = &self.revoked else { return };
        let group = self.exchange.group;
        let pair = self.exchange.pair(rank);
        if std::mem::replace(&mut pair.told, *number) > *number {
            pair.peer.control(Priority::Critical, &Control::Revoke { group, number: *number, cause: cause.clone() });
        }
    }

    /// With no call left to run, ends the peers' loans and frees what they no longer read.
    fn clear_up(&mut self) {
        let first = self.revoked.as_ref().map_or(u64::MAX, |(first, _)| *first);
        if self.calls + 1 < first || self.wreck.as_ref().is_some_and(|run| run.is_device_busy()) {
            return;
        }
        self.exchange.discard();
        if self.wreck.take_if(|run| !run.is_in_use(&self.channels, &self.exchange)).is_some() {
            self.channels = Default::default();
        }
    }

    /// Compares another rank's call with what is known of that call.
    #[inline]
    pub fn witness(&mut self, rank: usize, number: u64, call: Signature) {
        if let Err(cause) = self.ledger.observe(number, rank, call) {
            self.revoke(number, cause);
        }
        if self.revoked.is_some() {
            self.warn(rank);
        }
    }

    #[inline]
    pub fn arrive(&mut self, from: usize, channel: usize, piece: Piece) {
        self.witness(from, piece.number, piece.call);
        self.exchange.arrive(from, channel, piece);
    }

    pub fn task_finished(&mut self, index: usize, is_fold: bool, result: Result<Finished>) {
        let wrecked = self.wreck.is_some();
        let Some(run) = self.wreck.as_mut().or(self.queue.front_mut()) else { return };
        let (Site::Device(device), channel) = (&mut run.site, &mut self.channels[index]) else { return };
        device.tasks -= 1;
        if is_fold {
            channel.folded(&mut self.exchange);
        }
        match result {
            _ if wrecked => {}
            Ok(Finished::Prepared(scratch)) => device.prepared(scratch),
            Ok(Finished::Exported(export)) => run.exported(channel, &mut self.exchange, export),
            Ok(Finished::Folded) => {}
            Err(error) => self.fail(self.current, error),
        }
    }

    /// Ranks that disagree may all sit waiting, so a call that has lasted a while shows its signature to its partners.
    pub fn tick(&mut self) {
        let Some(run) = self.queue.front() else { return };
        self.ticks += 1;
        if self.ticks == 2 {
            let probe = Control::Probe { group: self.exchange.group, number: run.number, call: run.call };
            run.partners()
                .into_iter()
                .for_each(|rank| self.exchange.pair(rank).peer.control(Priority::Critical, &probe));
        } else if self.ticks == LONG_WAIT {
            let (rank, collective, number, group) = (self.me, run.call.collective, run.number, self.name);
            alert!("rank {rank} has been in {collective} #{number} on group {group:?} for 10 s, and goes on waiting");
        }
    }

    /// Call only once the device has stopped.
    pub fn shut_down(&mut self, error: &Error) {
        self.shut_down = Some(error.clone());
        while !self.queue.is_empty() {
            self.abandon_last(error.clone());
        }
        if let Some(run) = self.wreck.take().filter(|run| run.is_in_use(&self.channels, &self.exchange)) {
            // A peer that read freed memory could return a wrong result.
            std::mem::forget(run);
        }
        self.exchange.forget_all();
    }

    /// An unfinished call whose memory a peer or the device may still read.
    pub fn lender(&self) -> Option<&Run> {
        self.wreck
            .as_ref()
            .or(self.queue.front())
            .map(|run| &**run)
            .filter(|run| run.is_in_use(&self.channels, &self.exchange))
    }
}
