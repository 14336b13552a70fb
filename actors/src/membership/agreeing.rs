//! Enters the rank's [`Agreements`], and tells their callers whom they wait for.

use std::sync::Arc;
use std::time::Duration;

use actix::{AsyncContext, Context};
use conga_core::NodeId;
use conga_core::agreement::{Agreements, Outcome, Topic, Vote};
use conga_transport::waits::Awaited;
use tokio::sync::oneshot;

use super::actor::MembershipActor;

const TICK: Duration = Duration::from_millis(50);

pub(crate) struct Entry {
    pub topic: Topic,
    pub awaited: Awaited,
    pub members: Arc<[NodeId]>,
    pub vote: Vote,
    pub outcome: oneshot::Sender<Outcome>,
}

impl MembershipActor {
    pub(super) fn enter(
        &mut self,
        Entry { topic, awaited, members, vote, outcome }: Entry,
        context: &mut Context<Self>,
    ) {
        // The others may have been told not to wait for this rank. The voter learns that it has shut down.
        if self.roster.agreements().has_left && members.len() > 1 {
            return;
        }
        self.voters.insert(topic, outcome);
        self.drive(|roster| roster.agree(|agreements| agreements.enter(topic, members, vote)));
        self.track_awaited(topic, awaited, context);
    }

    fn track_awaited(&mut self, topic: Topic, awaited: Awaited, context: &mut Context<Self>) {
        let Some(ranks) = self.roster.agreements().awaited(topic) else { return };
        awaited.set(ranks);
        context.run_later(TICK, move |actor, context| {
            if actor.voters.contains_key(&topic) {
                actor.drive(|roster| roster.agree(Agreements::tick));
                actor.track_awaited(topic, awaited, context);
            }
        });
    }
}
