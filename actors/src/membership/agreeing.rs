//! Enters the rank's [`Agreements`], and keeps an eye on those that take long.

use std::sync::Arc;
use std::time::Duration;

use actix::{AsyncContext, Context};
use conga_core::NodeId;
use conga_core::agreement::{Agreements, Outcome, Topic, Vote};
use tokio::sync::oneshot;

use super::actor::MembershipActor;
use crate::scheduler::LONG_WAIT;

const TICK: Duration = Duration::from_millis(50);

pub(crate) struct Entry {
    pub topic: Topic,
    pub group: String,
    pub members: Arc<[NodeId]>,
    pub vote: Vote,
    pub outcome: oneshot::Sender<Outcome>,
}

impl MembershipActor {
    pub(super) fn enter(&mut self, Entry { topic, group, members, vote, outcome }: Entry, context: &mut Context<Self>) {
        // The others may have been told not to wait for this rank. The voter learns that it has shut down.
        if self.roster.agreements().has_left && members.len() > 1 {
            return;
        }
        self.voters.insert(topic, outcome);
        self.drive(|roster| roster.agree(|agreements| agreements.enter(topic, members, vote)));
        self.attend(topic, group, 0, context);
    }

    fn attend(&mut self, topic: Topic, group: String, ticks: u32, context: &mut Context<Self>) {
        context.run_later(TICK, move |actor, context| {
            let Some(awaited) = actor.roster.agreements().awaited(topic) else { return };
            if TICK * ticks == Duration::from_secs(LONG_WAIT.into()) {
                let (rank, awaited) = (actor.me.0, awaited.iter().take(16).map(|id| id.0).collect::<Vec<_>>());
                alert!("rank {rank} has waited {LONG_WAIT} s for ranks {awaited:?} to agree on group {group:?}");
            }
            actor.drive(|roster| roster.agree(Agreements::tick));
            actor.attend(topic, group, ticks + 1, context);
        });
    }
}
