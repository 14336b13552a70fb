//! What each rank runs: the plan's steps, with messages and window operations beside each.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;

use conga::Error;
use conga::prelude::*;
use conga_actors::Runtime;
use fastrand::Rng;

use crate::buffers::{Numbers, Place, Series};
use crate::faults::Progress;
use crate::job::Plan;
use crate::messages::Messages;
use crate::record::Record;
use crate::windows::Counters;

pub struct Program {
    pub id: usize,
    pub rank: Rank,
    pub plan: Rc<Plan>,
    pub record: Rc<Record>,
    progress: Progress,
    step: Cell<usize>,
}

impl Program {
    pub async fn run(plan: Rc<Plan>, record: Rc<Record>, progress: Progress, runtime: Runtime) {
        let rank = conga::__private::rank(runtime.node().clone());
        let program = Rc::new(Self { id: rank.id(), rank, plan, record, progress, step: Cell::new(0) });
        let mut random = Rng::with_seed(program.plan.seed << 16 | program.id as u64);
        let mut messages = Messages::new(program.clone(), random.fork()).unwrap();
        match program.main(&mut messages, random).await {
            Ok(()) => program.excuse(messages.finish(runtime.finish().await)),
            Err(error) => {
                let is_left_out = matches!(error, Error::NoQuorum { .. } | Error::Evicted { .. });
                program.require(is_left_out && !program.plan.faults.must_finish(program.id), || {
                    format!("failed: {error}")
                });
                runtime.abort(error.to_string()).await;
            }
        }
    }

    async fn main(self: &Rc<Self>, messages: &mut Messages, mut random: Rng) -> conga::Result<()> {
        let mut group = self.rank.world().clone();
        let (first, counters) = match self.rank.is_newcomer() {
            true => (self.record.first_steps.borrow()[&self.id], None),
            false => (0, Counters::new(self.clone()).map_err(|error| self.excuse(Err(error))).ok()),
        };
        for (number, step) in self.plan.steps.iter().enumerate().skip(first) {
            self.step.set(number);
            let before: Vec<_> = group.ids().collect();
            let together = async {
                let outcome = self.count_polls(step.run(self, counters.as_ref(), &mut group)).await?;
                self.conclude(outcome, &before, &group);
                conga::Result::<()>::Ok(())
            };
            let (together, aside) =
                futures::join!(together, self.aside(messages, counters.as_ref(), &before, &mut random));
            self.excuse(aside);
            together?;
        }
        Ok(())
    }

    async fn count_polls<T>(&self, step: impl Future<Output = T>) -> T {
        let (mut step, mut polls) = (pin!(step), 0);
        poll_fn(|context| {
            polls += 1;
            self.progress.reach(self.id, self.step.get(), polls);
            step.as_mut().poll(context)
        })
        .await
    }

    fn conclude(&self, outcome: String, before: &[usize], group: &Group) {
        let (number, ids) = (self.step.get(), group.ids().collect::<Vec<_>>());
        self.record.concur(format!("step {number}"), format!("{outcome} by {ids:?}"));
        self.require_none_wronged(|id| before.contains(&id) && !ids.contains(&id));
        self.record
            .first_steps
            .borrow_mut()
            .extend(ids.iter().filter(|id| !before.contains(id)).map(|id| (*id, number + 1)));
        self.progress.reach(self.id, number + 1, 0);
        if before.iter().any(|id| !ids.contains(id)) {
            self.progress.shrink(self.id);
            // These would get any blocks that were taken back from a rank that still holds messages in them.
            drop([1000, 2000, 4000].map(|len| self.buffer(Place::Shared, len, Series::default())));
        }
    }

    async fn aside(
        &self,
        messages: &mut Messages,
        counters: Option<&Counters>,
        ids: &[usize],
        random: &mut Rng,
    ) -> conga::Result<()> {
        // The first two ranks are fought over.
        let most = if random.bool() { ids.len().min(2) } else { ids.len() };
        let target = ids[random.usize(..most)];
        match (random.usize(..24), counters.filter(|_| target < self.plan.hosts.len())) {
            (0..5, _) => messages.flood(target).await,
            (5, _) => messages.tell_all(&ids[..most.min(7)]).await,
            (6..10, Some(counters)) => counters.count(target, random).await,
            (10..14, Some(counters)) => counters.count_under_lock(target, random).await,
            _ => Ok(()),
        }
    }

    /// Names one attempt at a step alike on all its ranks.
    pub fn attempt(&self, group: &Group) -> String {
        format!("step {} on {:?}", self.step.get(), group.ids().collect::<Vec<_>>())
    }

    pub fn buffer(&self, place: Place, len: usize, series: Series) -> conga::Result<Numbers> {
        self.record.reused.buffer(&self.rank, place, len, series)
    }

    pub fn require(&self, holds: bool, problem: impl FnOnce() -> String) {
        self.record.require(holds, || format!("in step {}, rank {} {}", self.step.get(), self.id, problem()));
    }

    pub fn require_none_wronged(&self, is_left_out: impl Fn(usize) -> bool) {
        let wronged = (0..self.rank.size()).find(|id| is_left_out(*id) && self.plan.faults.must_finish(*id));
        self.require(wronged.is_none(), || format!("left out the healthy rank {wronged:?}"));
    }

    /// An error must have a cause in the plan.
    fn excuse(&self, outcome: conga::Result<()>) {
        let (Err(error), faults) = (outcome, &self.plan.faults) else { return };
        let is_fair = match &error {
            Error::RankLost { rank, .. } => faults.may_blame(self.id, *rank),
            Error::Undelivered { .. } => {
                faults.lacks_memory() || (0..self.rank.size()).any(|id| !faults.must_finish(id))
            }
            Error::Unreceived { rank, .. } => self.record.unreceived.borrow().contains(&(*rank, self.id)),
            // A neighbour sees that in the part before it hears why.
            Error::Window { problem, .. } if problem.ends_with("has shut down") => (0..self.rank.size())
                .any(|id| problem.starts_with(&format!("rank {id} ")) && faults.may_blame(self.id, id)),
            Error::OutOfMemory { .. } | Error::Window { .. } => faults.lacks_memory(),
            _ => false,
        };
        self.require(is_fair, || format!("met this: {error}"));
    }
}
