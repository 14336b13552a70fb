//! What a test can do to a job. A fault for a rank that has not started, or is gone, does nothing.

use std::time::Duration;

use conga_core::NodeId;
use conga_core::wire::{Member, Profile};

use super::{Job, Touch};

fn id(rank: usize) -> NodeId {
    NodeId(rank as u32)
}

impl Job {
    /// Ends a rank with no goodbye. If it `is_killed`, its neighbours notice at once. Otherwise its host has failed,
    /// and it only falls silent.
    pub fn crash(&self, rank: usize, is_killed: bool) {
        let Some(crashed) = self.living(id(rank)) else { return };
        self.network.crash(id(rank), is_killed);
        if is_killed {
            crashed.process.exit();
        } else {
            crashed.process.stop_for_good();
        }
        self.ended.notify_waiters();
    }

    /// As SIGSTOP, and SIGCONT after `time`.
    pub fn stop(&self, rank: usize, time: Duration) {
        if let Some(rank) = self.living(id(rank)) {
            rank.process.stop(time);
        }
    }

    /// Lets the rank make `others` accesses of this kind to loans. It stops just before the next, until that loan's
    /// lender has given up on it.
    pub fn stop_in_loan(&self, rank: usize, touch: Touch, others: usize) {
        if let Some(rank) = self.living(id(rank)) {
            rank.loan_stop.set(Some((touch, others)));
        }
    }

    /// Blocks the rank's own thread for `time`, as a handler that computes would. The helper and membership go on.
    pub fn block(&self, rank: usize, time: Duration) {
        if let Some(rank) = self.living(id(rank)) {
            rank.process.main.hold(time);
        }
    }

    /// The network carries nothing between `ranks` and the others until a later call. Unix sockets and shared memory
    /// are not affected.
    pub fn partition(&self, ranks: &[usize]) {
        self.network.partition(ranks.iter().copied().map(id).collect());
    }

    /// Breaks connections between `ranks` and the others, and loses what they were carrying. Their ends find that out
    /// within `most_delay`: at once if they are reset, and late if they stall.
    pub fn break_connections(&self, ranks: &[usize], most_delay: Duration) {
        for other in self.living_ranks().into_iter().filter(|other| !ranks.contains(other)) {
            for rank in ranks {
                self.network.break_wires(id(*rank), id(other), most_delay);
            }
        }
    }

    /// Makes the rank's `nth` allocation from now fail, counting from 1.
    pub fn fail_allocation(&self, rank: usize, nth: usize) {
        if let Some(rank) = self.living(id(rank)) {
            rank.node.memory.accounts.fail_allocation(nth);
        }
    }

    /// The rank finds no descriptor for the next lane that it dials.
    pub fn fail_link(&self, rank: usize) {
        if let Some(rank) = self.living(id(rank)) {
            rank.fails_link.set(true);
        }
    }

    /// A process on `host` asks `rank` to let it in. It starts once it is welcomed.
    pub fn apply(&self, rank: usize, host: usize) {
        if let Some(rank) = self.living(id(rank)) {
            let member = Member { exit_watch: self.network.random().u128(..), ..super::member(&self.settings, host) };
            rank.node.membership.lobby.simulate(Profile {
                job: String::new(),
                size: 1,
                member,
                cpus: (0..64).collect(),
                quota: None,
            });
        }
    }
}
