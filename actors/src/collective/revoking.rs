//! How a group ends: a revocation fails its calls from some number on, and spreads from member to member.

use std::sync::Arc;
use std::task::{Poll, Waker};

use conga_core::wire::Control;
use conga_core::{Departure, Error, Revocation, Signature};
use parking_lot::Mutex;

use super::engine::Engine;
use super::run::Run;

#[derive(Default)]
pub(super) struct Ending {
    /// The first call that fails, and why.
    revoked: Option<(u64, Revocation)>,
    /// A failed call, kept while the device uses its memory or a living peer may write to it. The channels stay as it
    /// left them.
    pub wreck: Option<Box<Run>>,
    shut_down: Option<Error>,
    released: bool,
    /// What a collective actor is told.
    notices: Vec<Revocation>,
    listener: Option<Waker>,
}

impl Engine {
    #[inline]
    pub fn failure(&self, number: u64, call: &Signature) -> Option<Error> {
        if self.ending.revoked.is_none() && self.ending.shut_down.is_none() {
            return None;
        }
        self.ending.shut_down.clone().or_else(|| {
            let (_, cause) = self.ending.revoked.clone().filter(|(first, _)| number >= *first)?;
            Some(Error::Collective { collective: call.collective, number, group: self.members.name.clone(), cause })
        })
    }

    /// Whether a new call would begin at once, with nothing else to see to.
    #[inline]
    pub fn is_at_ease(&self) -> bool {
        self.queue.is_empty()
            && self.rolls.is_empty()
            && self.ending.revoked.is_none()
            && self.ending.shut_down.is_none()
    }

    /// This rank cannot do its part in a call.
    pub fn fail(&mut self, number: u64, error: Error) {
        let cause = Revocation::caused_by(self.members.my_node(), &error);
        // First, since a call's first outcome counts.
        if !matches!(error, Error::RankLost { .. }) {
            self.resolve(number, Err(error.into()));
        }
        self.revoke(number, cause);
    }

    /// Fails every call from `first` on, here and on the ranks that this one deals with, which pass it on.
    pub fn revoke(&mut self, first: u64, cause: Revocation) {
        let orderly = matches!(cause, Revocation::Dropped { .. } | Revocation::RankLost { how: Departure::Left, .. });
        if !orderly && !self.ending.notices.contains(&cause) {
            self.ending.notices.push(cause.clone());
            self.ending.listener.take().into_iter().for_each(Waker::wake);
        }
        if self.ending.revoked.as_ref().is_some_and(|(known, _)| *known <= first) {
            return;
        }
        tracing::debug!(rank = self.members.my_node(), group = self.members.name, first, %cause, "revoked");
        self.ending.revoked = Some((first, cause));
        while let Some(error) = self.queue.back().and_then(|run| self.failure(run.number, &run.call)) {
            self.abandon_last(error);
        }
        self.exchange.acquaintances().into_iter().for_each(|rank| self.warn(rank));
    }

    /// Tells every member itself, since they may never have dealt with each other.
    pub fn cancel_all(&mut self) {
        let cause = Revocation::Cancelled { rank: self.members.my_node(), number: self.calls + 1 };
        for rank in (0..self.members.nodes.len()).filter(|rank| *rank != self.members.me) {
            self.exchange.pair(rank).control(|group| Control::Revoke { group, number: 0, cause: cause.clone() });
        }
        self.revoke(0, cause);
    }

    pub fn release(&mut self) {
        self.ending.released = true;
        self.ending.listener.take().into_iter().for_each(Waker::wake);
        self.revoke(self.calls + 1, Revocation::Dropped { rank: self.members.my_node() });
    }

    /// Whether it is released, and nothing is left that needs it.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.ending.released && self.queue.is_empty() && self.ending.wreck.is_none()
    }

    pub fn first_notice(&self) -> Option<Revocation> {
        self.ending.notices.first().cloned()
    }

    pub fn poll_notice(&mut self, seen: usize, waker: &Waker) -> Poll<Option<Revocation>> {
        let notice = self.ending.notices.get(seen).cloned();
        if notice.is_none() && !self.ending.released {
            self.ending.listener = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(notice)
    }

    fn abandon_last(&mut self, error: Error) {
        let mut run = self.queue.pop_back().expect("there is a call to abandon");
        self.resolve(run.number, Err(error.clone().into()));
        if run.number == self.current {
            self.trace_end(&run, Some(&error));
            // A sequel's buffers were never lent, and their owner may be waiting for them.
            run.rare = None;
            run.loan.revoke();
            self.ending.wreck = Some(run);
        }
    }

    /// Tells `rank` of any revocation, unless it has been told.
    #[inline]
    pub fn warn(&mut self, rank: usize) {
        let Some((number, cause)) = &self.ending.revoked else { return };
        let pair = self.exchange.pair(rank);
        if std::mem::replace(&mut pair.told, *number) > *number {
            pair.control(|group| Control::Revoke { group, number: *number, cause: cause.clone() });
        }
    }

    /// With no call left to run in a revoked group, ends the peers' loans and frees what they no longer write.
    #[inline]
    pub fn clear_up(&mut self) {
        let Some((first, _)) = self.ending.revoked else { return };
        if self.calls + 1 < first || self.ending.wreck.as_ref().is_some_and(|run| run.is_device_busy()) {
            return;
        }
        // A call that ran after the revocation was known may have sent to ranks that have not been told.
        self.exchange.acquaintances().into_iter().for_each(|rank| self.warn(rank));
        self.exchange.discard();
        if let Some(run) = self.ending.wreck.take_if(|run| !run.is_in_use(&self.channels, &self.exchange)) {
            self.dispose(run);
            self.channels = Default::default();
        }
    }

    /// Call only once the device has stopped.
    pub fn shut_down(&mut self, error: &Error) {
        self.ending.shut_down = Some(error.clone());
        while !self.queue.is_empty() {
            self.abandon_last(error.clone());
        }
        if let Some(run) = self.ending.wreck.take() {
            self.dispose(run);
        }
        self.exchange.forget_all();
    }

    /// Frees a failed call's memory, as soon as no peer could wake up and write to it.
    fn dispose(&self, run: Box<Run>) {
        let run = Arc::new(Mutex::new(run));
        for peer in run.lock().writers(&self.channels, &self.exchange) {
            peer.keep_until_released(run.clone());
        }
    }

    /// An unfinished call that waits for the device, or for a living peer that may write to its memory.
    pub fn lender(&self) -> Option<&Run> {
        let run = self.ending.wreck.as_ref().or(self.queue.front());
        run.map(|run| &**run).filter(|run| run.is_in_use(&self.channels, &self.exchange))
    }
}
