//! Going on after a failure, as in ULFM.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::task::Poll;

use conga_actors::collective::{self, Groups};
use conga_actors::waits::{Awaited, Description};
use conga_core::agreement::Decision;
use futures::future::{BoxFuture, Either, select};
use futures::{FutureExt, TryFutureExt};

use super::Group;
use crate::{Departure, Error, Result, Revocation};

/// What a group's survivors have agreed, from [`Group::agree`]. It is the same on all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Agreement {
    /// Whether every survivor passed `true`.
    pub all: bool,
    /// The members that had died, been cut off or returned from main, by their numbers in the job.
    pub lost: Vec<usize>,
}

/// What a rank says of a step.
const DONE: u64 = 1;
const NO_LOSS: u64 = 2;
const NO_FAULT: u64 = 4;
/// How often in a row a step is run again for a lost rank that then votes. It may have died just after its vote, but
/// if it goes on voting, only a link to it is broken.
const RETRIES: usize = 2;

/// A vote that has been cast.
pub(super) struct Vote {
    /// Resolves to the agreed flags and the group of the survivors.
    decided: BoxFuture<'static, Result<(u64, Arc<collective::Group>)>>,
    awaited: Awaited,
}

impl Group {
    /// Fails the group's running and later collectives on every member. One rank calls it, so that the others
    /// stop waiting for it and [`shrink`](Self::shrink). Tagged sends and messages go on working.
    pub fn revoke(&self) {
        self.inner().cancel();
    }

    /// Gives all survivors the same answer, even if the group is revoked or ranks die meanwhile. Every living
    /// member calls it; `agree`, `shrink` and `commit` count as one sequence, apart from the collectives.
    ///
    /// Ranks that died or said goodbye have no vote. Of the rest, more than half must be reached, or half with the
    /// lowest rank; otherwise it fails with [`Error::NoQuorum`]. An actor that calls it after main has returned gets
    /// [`Error::ShutDown`].
    ///
    /// # Cancel safety
    /// The vote is cast by the call, and counts if the future is dropped or its deadline passes.
    pub fn agree(&self, flag: bool) -> impl Future<Output = Result<Agreement>> + Send + use<> {
        let before = self.clone();
        self.decide(self.vote(flag.into()), false).map_ok(move |(flags, after)| Agreement {
            all: flags == 1,
            lost: before.ids().filter(|id| after.rank_of(*id).is_none()).collect(),
        })
    }

    /// Makes a group of the survivors, numbered densely in their old order. Nothing that was sent on this group
    /// reaches it. It is an agreement, as for [`agree`](Self::agree); a rank that dies late may still be in it.
    ///
    /// If its deadline passes, the next `shrink` or `commit` on this group goes on waiting for the same agreement.
    ///
    /// # Cancel safety
    /// If the future is dropped, the other survivors' calls on the new group fail.
    pub fn shrink(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        let unfinished = self.unfinished().pop_front();
        let (old, decided) = (self.clone(), self.decide(unfinished.unwrap_or_else(|| self.vote(0)), true));
        async move {
            match decided.await? {
                // The others committed a step, and so are still on this group.
                (flags, _) if flags & DONE != 0 => old.decide(old.vote(0), true).await.map(|(_, group)| group),
                (_, group) => Ok(group),
            }
        }
    }

    fn unfinished(&self) -> MutexGuard<'_, VecDeque<Vote>> {
        self.shared.unfinished.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn vote(&self, flags: u64) -> Vote {
        let (old, awaited) = (self.members().clone(), Awaited::default());
        let cast = Groups::reserve(self.node())
            .map(|forming| (self.inner().agree(self.node(), flags, forming.id, awaited.clone()), forming));
        let decided = async move {
            let ((number, decision), forming) = cast?;
            let Decision { flags, survivors } = decision.await?;
            if survivors.iter().all(|(id, _)| *id != old.nodes[old.me]) {
                return Err(Error::Evicted { group: old.name.clone() });
            }
            Ok((flags, forming.of_all(old.all_of).form(format!("{}/shrunk{number}", old.name), survivors)?))
        };
        Vote { decided: decided.boxed(), awaited }
    }

    /// Waits for the outcome of a vote. Past the deadline, one that `moves_on` to the survivors' group is kept for a later
    /// call, since the others may yet go there.
    fn decide(&self, vote: Vote, moves_on: bool) -> impl Future<Output = Result<(u64, Self)>> + Send + use<> {
        let (old, mut vote, mut timer) = (self.clone(), Some(vote), self.node().waits.timer(self.deadline()));
        poll_fn(move |context| {
            let Vote { decided, awaited } = vote.as_mut().expect("it is not polled after its result");
            if let Poll::Ready(decided) = decided.poll_unpin(context) {
                return Poll::Ready(decided.map(|(flags, new)| (flags, old.child(new))));
            }
            let describe =
                || Description { subject: format!("agreeing on group {:?}", old.name()), detail: awaited.describe() };
            let late = std::task::ready!(timer.poll(&old.node().waits, context.waker(), describe));
            old.unfinished().extend(vote.take().filter(|_| moves_on));
            Poll::Ready(Err(late))
        })
    }

    /// Runs `step` so that all survivors get its result, or none does. If members are lost first, it shrinks this
    /// handle to the survivors and runs `step` again; so `step` should copy its inputs, and change nothing until this
    /// returns. A step that is waiting when a member is lost or fails is dropped.
    ///
    /// If a step fails for another reason, every survivor gets an error, and a fresh group in this handle. Tagged
    /// sends that were made through the handle of a step that did not commit, and were not received, are thrown away.
    ///
    /// If the deadline passes in the agreement, the group is revoked, and the next `commit` goes on waiting for it. A late
    /// rank may still have committed the step; then that next call fails on every rank, here with [`Error::Evicted`].
    ///
    /// # Cancel safety
    /// Dropping the future during the step drops the step, and leaves the others waiting until this rank agrees,
    /// returns or dies. After the step its vote counts, but this handle does not follow the others to a new group.
    pub async fn commit<T>(&mut self, mut step: impl AsyncFnMut(&Self) -> Result<T>) -> Result<T> {
        let (mut fruitless, mut is_behind, unfinished) = (0, false, self.unfinished().pop_front());
        if let Some(vote) = unfinished {
            match self.decide(vote, true).await? {
                (flags, _) if flags & DONE != 0 => is_behind = true,
                (_, survivors) => *self = survivors,
            }
        }
        loop {
            let sends = self.node().transfers.begin_step();
            let handle = self.with(|options| options.step = sends.number);
            let interrupted = handle.inner().notice(0).map(|cause| handle.interruption(cause));
            let outcome = match is_behind {
                true => Err(Error::Evicted { group: self.name().into() }),
                false => match select(pin!(step(&handle)), pin!(interrupted)).await {
                    Either::Left((outcome, _)) => outcome,
                    Either::Right((error, _)) => Err(error),
                },
            };
            let verdict = outcome.as_ref().map_or_else(|error| self.judge(error), |_| DONE | NO_LOSS | NO_FAULT);
            let (flags, survivors) = self.decide(self.vote(verdict), true).await.inspect_err(|error| {
                // So that a rank that is still in the step does not commit it without this one.
                if matches!(error, Error::Deadline { .. }) {
                    self.revoke();
                }
            })?;
            if flags & DONE != 0 {
                return outcome;
            }
            sends.give_up();
            let old = std::mem::replace(self, survivors);
            fruitless = if self.size() == old.size() { fruitless + 1 } else { 0 };
            // Any error may come of a loss. One that does not will come again.
            if is_behind || fruitless > if flags == NO_FAULT { RETRIES } else { 0 } {
                let problem = format!("a step on group {:?} failed on another rank", old.name());
                return Err(outcome.err().unwrap_or(Error::invalid(problem)));
            }
        }
    }

    fn interruption(&self, cause: Option<Revocation>) -> Error {
        match cause {
            Some(Revocation::RankLost { rank, how }) => Error::RankLost { rank, how },
            cause => Error::Revoked { group: self.name().into(), cause: cause.expect("this handle keeps the group") },
        }
    }

    /// Also makes sure that no member goes on waiting in the step. All hear of a death by themselves.
    fn judge(&self, error: &Error) -> u64 {
        let (verdict, is_known) = match error {
            Error::RankLost { rank, how } | Error::Collective { cause: Revocation::RankLost { rank, how }, .. }
                if self.rank_of(*rank).is_some() =>
            {
                // A link that broke is no news to the others.
                (NO_FAULT, *how != Departure::Left && self.node().loss_of(*rank).is_some())
            }
            Error::Revoked { cause: Revocation::Cancelled { .. }, .. }
            | Error::Collective { cause: Revocation::Cancelled { .. }, .. } => (NO_LOSS | NO_FAULT, false),
            _ => (NO_LOSS, false),
        };
        if !is_known {
            self.revoke();
        }
        verdict
    }
}
