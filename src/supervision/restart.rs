//! Actors that are started again when they end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Context;
use conga_actors::Node;
use conga_actors::messages::{Mailbox, Registry};
use conga_core::wire::Refusal;

use crate::message::hosting;
use crate::message::inbox::Inbox;
use crate::{Rank, Remote, RemoteActor, Result};

/// When a supervised actor is replaced by a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Restart {
    after_stop: bool,
    most: usize,
    within: Duration,
    delay: Duration,
}

impl Restart {
    /// It is not replaced.
    pub const NEVER: Self = Self::ON_PANIC.at_most(0, Duration::ZERO);
    /// It is replaced at once if it panics, up to five times in ten seconds.
    pub const ON_PANIC: Self =
        Self { after_stop: false, most: 5, within: Duration::from_secs(10), delay: Duration::ZERO };
    /// As `ON_PANIC`, and also if it stops itself.
    pub const ALWAYS: Self = Self { after_stop: true, ..Self::ON_PANIC };

    /// It stays gone, and its name is free, if it ends after this many restarts within that time.
    pub const fn at_most(self, restarts: usize, within: Duration) -> Self {
        Self { most: restarts, within, ..self }
    }

    /// The new one starts after this pause. It has the name meanwhile, and its messages wait.
    pub const fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

/// A policy, and the recent restarts that count against it.
struct RestartHistory {
    policy: Restart,
    recent: VecDeque<Instant>,
}

impl RestartHistory {
    fn new(policy: Restart) -> Self {
        Self { policy, recent: VecDeque::new() }
    }

    /// Whether the policy restarts an actor that has ended in this way.
    fn covers(&self, fate: &Refusal) -> bool {
        self.policy.most > 0 && (self.policy.after_stop || matches!(fate, Refusal::Panicked(_)))
    }

    /// Counts a restart, unless there have been too many.
    fn admit(&mut self, now: Instant) -> bool {
        let Self { policy: Restart { most, within, .. }, recent } = self;
        while recent.front().is_some_and(|then| now - *then > *within) {
            recent.pop_front();
        }
        let admitted = recent.len() < *most;
        if admitted {
            recent.push_back(now);
        }
        admitted
    }
}

pub(super) type Create<A> = Arc<dyn Fn(&mut Context<A>) -> A + Send + Sync>;

pub(super) fn supervise<A: RemoteActor>(
    node: &Arc<Node>,
    name: &str,
    restart: Restart,
    create: Create<A>,
) -> Result<u64> {
    let mailbox = Registry::register(&node.messenger, name, A::NAME)?;
    let id = mailbox.id;
    start(node, mailbox, RestartHistory::new(restart), create, Duration::ZERO).map(|()| id)
}

fn start<A: RemoteActor>(
    node: &Arc<Node>,
    mailbox: Arc<Mailbox>,
    mut history: RestartHistory,
    create: Create<A>,
    delay: Duration,
) -> Result<()> {
    let (weak, again) = (Arc::downgrade(node), create.clone());
    mailbox.before_freeing_name(move |ended, fate| {
        let Some(node) = weak.upgrade().filter(|node| node.check_running().is_ok() && history.covers(fate)) else {
            return;
        };
        let Restart { most, within, delay, .. } = history.policy;
        if !history.admit(Instant::now()) {
            let (rank, name) = (node.id().0, &ended.name);
            conga_transport::alert!(
                "actor {name:?} on rank {rank} ended again after {most} restarts in {within:?}, and stays gone"
            );
        } else if let Some(next) = Registry::succeed(&node.messenger, ended) {
            // If it cannot be started, its mailbox is closed as after a panic, which runs this hook again.
            let _ = start(&node, next, history, again, delay);
        }
    });
    hosting::start_after(node, Inbox::new(mailbox, true), delay, move |context| create(context)).map(drop)
}

impl Rank {
    /// As [`spawn_with`](Self::spawn_with), but when the actor ends, `create` may make another, which takes over the
    /// name without a gap. References to the old one fail, and so do the messages that it had not handled: look
    /// the name up again.
    pub fn supervise<A, F>(&self, name: &str, restart: Restart, create: F) -> Result<Remote<A>>
    where
        A: RemoteActor,
        F: Fn(&mut Context<A>) -> A + Send + Sync + 'static,
    {
        Remote::at(self.node(), self.id(), supervise(self.node(), name, restart, Arc::new(create))?, name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_restarts_count() {
        let (mut history, start) =
            (RestartHistory::new(Restart::ON_PANIC.at_most(2, Duration::from_secs(10))), Instant::now());
        let admitted = [0, 6, 9, 11, 12, 17].map(|seconds| history.admit(start + Duration::from_secs(seconds)));
        assert_eq!(admitted, [true, true, false, true, false, true]);
    }
}
