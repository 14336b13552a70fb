//! Acts on a group's [`RevocationState`](conga_core::revoking::RevocationState): fails calls, warns members, and keeps a failed call's
//! memory for as long as it may be touched.

use std::sync::Arc;

use conga_core::wire::Control;
use conga_core::{Error, Revocation, Signature};
use parking_lot::Mutex;

use super::engine::Engine;
use super::run::{Backend, Run};

impl Engine {
    #[inline]
    pub fn failure(&self, number: u64, call: &Signature) -> Option<Error> {
        self.ending.failure(&self.members.name, call.collective, number)
    }

    /// Whether a new call would begin at once: none is queued, no entry probe waits for an answer, and the group is not
    /// revoked.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && !self.roll_call.owes_answers() && self.ending.is_sound()
    }

    /// Fails a call in which this rank cannot do its part, and revokes the group.
    pub fn fail(&mut self, number: u64, error: Error) {
        let cause = Revocation::caused_by(self.members.my_node(), &error);
        // This comes before the revocation, so that the caller gets the original error.
        if !matches!(error, Error::RankLost { .. }) {
            self.resolve(number, Err(error.into()));
        }
        self.revoke(number, cause);
    }

    /// Fails every call from `first` on, here and on the ranks that this one deals with, which pass it on.
    pub fn revoke(&mut self, first: u64, cause: Revocation) {
        if !self.ending.revoke(first, cause.clone()) {
            return;
        }
        tracing::debug!(rank = self.members.my_node(), group = self.members.name, first, %cause, "revoked");
        while let Some(error) = self.queue.back().and_then(|run| self.failure(run.number, &run.call)) {
            self.abandon_last(error);
        }
        self.exchange.known_ranks().into_iter().for_each(|rank| self.warn(rank));
    }

    /// As `revoke`, but it tells every member directly. Passing it on would miss those that have not yet dealt with
    /// each other.
    pub fn revoke_everywhere(&mut self, number: u64, cause: Revocation) {
        for rank in (0..self.members.nodes.len()).filter(|rank| *rank != self.members.me) {
            self.exchange.pair(rank).control(|group| Control::Revoke { group, number, cause: cause.clone() });
        }
        self.revoke(number, cause);
    }

    pub fn release(&mut self) {
        self.ending.release();
        self.revoke(self.calls + 1, Revocation::Dropped { rank: self.members.my_node() });
    }

    /// Whether the group can be removed: the user has released it, and no call is left.
    #[inline]
    pub fn is_removable(&self) -> bool {
        self.ending.is_released() && self.queue.is_empty() && self.failed_runs.is_empty()
    }

    fn abandon_last(&mut self, error: Error) {
        let mut run = self.queue.pop_back().expect("there is a call to abandon");
        self.resolve(run.number, Err(error.clone().into()));
        if run.number == self.current {
            self.trace_end(&run, Some(&error));
        }
        if run.has_started() {
            // A follow-up's buffers were never lent, and their owner may be waiting for them.
            run.extras = None;
            run.loan.revoke();
            if let Backend::Device(device) = &run.backend {
                device.abandon();
            }
            self.failed_runs.push_back(run);
        }
    }

    /// Tells `rank` of any revocation, unless it has been told.
    #[inline]
    pub fn warn(&mut self, rank: usize) {
        if let Some((number, cause)) = self.ending.warn(rank) {
            self.exchange.pair(rank).control(|group| Control::Revoke { group, number: *number, cause: cause.clone() });
        }
    }

    /// Cleans up a revoked group once it has no call left to run. It ends the peers' loans, and frees the failed calls'
    /// memory that no peer may still write to.
    #[inline]
    pub fn clean_up(&mut self) {
        let Some(&(first, _)) = self.ending.revoked() else { return };
        if self.calls + 1 < first || self.failed_runs.iter().any(|run| run.is_device_busy()) {
            return;
        }
        // A call that ran after the revocation was known may have sent to ranks that have not been told.
        self.exchange.known_ranks().into_iter().for_each(|rank| self.warn(rank));
        self.exchange.discard();
        while let Some(place) = self.failed_runs.iter().position(|run| !run.is_in_use(&self.exchange)) {
            let run = self.failed_runs.remove(place).expect("it was just found");
            self.dispose(run);
        }
    }

    /// Call only once the device has stopped.
    pub fn shut_down(&mut self, error: &Error) {
        self.ending.shut_down(error);
        while !self.queue.is_empty() {
            self.abandon_last(error.clone());
        }
        while let Some(run) = self.failed_runs.pop_front() {
            self.dispose(run);
        }
        self.exchange.forget_all();
    }

    /// Frees a failed call's memory, as soon as no peer could wake up and write to it.
    fn dispose(&self, run: Box<Run>) {
        let run = Arc::new(Mutex::new(run));
        for peer in run.lock().writers(&self.exchange) {
            peer.keep_until_released(run.clone());
        }
    }

    /// An unfinished call that waits for the device, or for a living peer that may write to its memory.
    pub fn run_in_use(&self) -> Option<&Run> {
        let started = self.failed_runs.iter().chain(self.queue.iter().take_while(|run| run.has_started()));
        started.map(|run| &**run).find(|run| run.is_in_use(&self.exchange))
    }
}
