//! An allreduce that goes on without stragglers. Rank 0's actor decides each round, and answers all who ask.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{FutureExt, LocalBoxFuture, Shared};

use crate::prelude::*;
use crate::{Departure, Error, Interruption, Result, Team};

/// When a round is decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Quorum {
    ranks: usize,
    grace: Duration,
}

impl Quorum {
    /// As soon as this many ranks have contributed.
    pub fn of(ranks: usize) -> Self {
        Self { ranks: ranks.max(1), grace: Duration::ZERO }
    }

    /// And then this much later, unless all have contributed by then.
    pub fn with_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }
}

/// The result of one round, which has the same bits on every rank that gets it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Decision {
    /// The round, from 0.
    pub round: u64,
    /// The sum of the contributors' values, in rank order.
    pub sum: Vec<f32>,
    /// The ranks of the group whose values are in it, in order.
    pub contributors: Vec<usize>,
}

/// Sums vectors over whichever ranks are in time. A rank that is late gets the latest decision at once, in which
/// it has no part, and goes on from that round.
///
/// Ranks that die or drop their handle are not waited for. The group's rank 0 may be late like any other, but it
/// must live and its thread must not block, since its actor decides. Its quorum is the one that counts.
#[derive(Debug)]
pub struct QuorumAllReduce {
    coordinator: Remote<Coordinator>,
    round: u64,
}

impl QuorumAllReduce {
    /// Starts it on every member of `group`.
    ///
    /// # Cancel safety
    /// As for [`Group::spawn`].
    pub fn start(group: &Group, quorum: Quorum) -> impl Future<Output = Result<Self>> + Send + use<> {
        let actor = group.spawn(move |team: Team<Coordinator>, context| {
            if team.group().rank() != 0 {
                context.stop();
            }
            Coordinator {
                active: vec![true; team.group().size()],
                team,
                quorum,
                round: 0,
                waiting: BTreeMap::new(),
                latest: None,
                shortfall: None,
            }
        });
        async { Ok(Self { coordinator: actor.await?.1.peers()[0].clone(), round: 0 }) }
    }

    /// Contributes `values` to this rank's next round. It fails if too few ranks are left for a quorum.
    ///
    /// # Cancel safety
    /// If the future is dropped, the values may still count. The next call is then for the same round, so repeat
    /// them: they count once, and it gets the decision.
    pub async fn all_reduce(&mut self, values: Vec<f32>) -> Result<Decision> {
        let outcome = self.coordinator.ask(&Contribution { round: self.round, values }).await?;
        let (round, sum, contributors) = outcome.map_err(|problem| Error::Invalid { problem })?;
        self.round = round + 1;
        Ok(Decision { round, sum, contributors: contributors.into_iter().map(|rank| rank as usize).collect() })
    }
}

impl Drop for QuorumAllReduce {
    fn drop(&mut self) {
        // `Critical` has credit even while contributions wait for theirs. It is an ask because a tell to a rank that
        // has gone would fail this rank's shutdown.
        drop(self.coordinator.with_priority(Priority::Critical).ask(&Retirement));
    }
}

/// The round, the sum and the contributors.
type Outcome = std::result::Result<(u64, Vec<f32>, Vec<u32>), String>;
type Pending = Shared<LocalBoxFuture<'static, Outcome>>;

#[crate::message(name = "conga::Contribution", reply = Outcome)]
struct Contribution {
    round: u64,
    values: Vec<f32>,
}

#[crate::message(name = "conga::Retirement")]
struct Retirement;

struct Coordinator {
    team: Team<Self>,
    quorum: Quorum,
    /// Ranks that may yet contribute.
    active: Vec<bool>,
    round: u64,
    waiting: BTreeMap<usize, (Vec<f32>, oneshot::Sender<Pending>)>,
    latest: Option<Pending>,
    /// Why no round can be decided any more. All ranks hear the same, however late they ask.
    shortfall: Option<String>,
}

impl Actor for Coordinator {
    type Context = Context<Self>;
}

crate::remote!(Coordinator: Contribution, Retirement);

impl Coordinator {
    /// Decides the round if it can, and fails it if no quorum is possible any more.
    fn review(&mut self, context: &mut Context<Self>) {
        let awaited =
            (0..self.active.len()).filter(|rank| self.active[*rank] && !self.waiting.contains_key(rank)).count();
        let (given, needed) = (self.waiting.len(), self.quorum.ranks);
        if given + awaited < needed {
            let describe = || format!("only {} ranks are left for a quorum of {needed}", given + awaited);
            let problem = self.shortfall.get_or_insert_with(describe).clone();
            self.answer(async { Err(problem) }.boxed_local().shared());
        } else if given >= needed && (awaited == 0 || self.quorum.grace.is_zero()) {
            self.decide();
        }
        if !self.active.contains(&true) {
            context.stop();
        }
    }

    fn decide(&mut self) {
        let (team, round) = (self.team.clone(), self.round);
        let contributors = self.waiting.keys().map(|rank| *rank as u32).collect();
        let all: Vec<_> = self.waiting.values_mut().map(|(values, _)| std::mem::take(values)).collect();
        let outcome = async move {
            let mut all = all.into_iter();
            let mut sum = all.next().unwrap_or_default();
            for values in all {
                (sum, _) = team.reduce(sum, values, Sum).await.map_err(|error| format!("round {round}: {error}"))?;
            }
            Ok((round, sum, contributors))
        };
        let outcome = self.latest.insert(outcome.boxed_local().shared()).clone();
        self.answer(outcome);
        self.round += 1;
    }

    fn answer(&mut self, outcome: Pending) {
        for (_, waiter) in std::mem::take(&mut self.waiting).into_values() {
            let _ = waiter.send(outcome.clone());
        }
    }

    fn retire(&mut self, rank: Option<usize>, context: &mut Context<Self>) {
        if let Some(rank) = rank {
            self.active[rank] = false;
        }
        self.review(context);
    }
}

impl Handler<Incoming<Contribution>> for Coordinator {
    type Result = ResponseFuture<Outcome>;

    fn handle(&mut self, contribution: Incoming<Contribution>, context: &mut Context<Self>) -> Self::Result {
        if let Some(latest) = self.latest.clone().filter(|_| contribution.round < self.round) {
            return Box::pin(latest);
        }
        let (waiter, decided) = oneshot::channel();
        let values = contribution.values.iter().map(|value| value.to_native()).collect();
        if let Some(rank) = self.team.group().rank_of(contribution.sender()) {
            self.waiting.insert(rank, (values, waiter));
        }
        if self.waiting.len() == self.quorum.ranks && !self.quorum.grace.is_zero() {
            let round = self.round;
            context.run_later(self.quorum.grace, move |coordinator, _| {
                if coordinator.round == round {
                    coordinator.decide();
                }
            });
        }
        self.review(context);
        Box::pin(async { decided.await.map_err(|_| "the contribution was replaced by a later one")?.await })
    }
}

impl Handler<Incoming<Retirement>> for Coordinator {
    type Result = ();

    fn handle(&mut self, retirement: Incoming<Retirement>, context: &mut Context<Self>) {
        self.retire(self.team.group().rank_of(retirement.sender()), context);
    }
}

impl Handler<Interruption> for Coordinator {
    type Result = ();

    fn handle(&mut self, interruption: Interruption, context: &mut Context<Self>) {
        match interruption {
            // A rank that has returned from main retires when its handle is dropped.
            Interruption::RankLost { how: Departure::Left, .. } | Interruption::Failed(_) => {}
            // A rank that dropped the future of `start` never had a handle, and so sends no `Retirement`.
            Interruption::RankLost { rank, .. } | Interruption::Cancelled { rank } => self.retire(Some(rank), context),
        }
    }
}
