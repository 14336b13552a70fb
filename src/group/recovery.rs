//! Going on after a failure, as in ULFM.

use std::pin::pin;

use conga_actors::collective::Groups;
use conga_core::agreement::Decision;
use futures::future::{Either, select};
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
    /// The vote is cast by the call, and counts if the future is dropped.
    pub fn agree(&self, flag: bool) -> impl Future<Output = Result<Agreement>> + Send + use<> {
        let before = self.clone();
        self.vote(flag.into()).map_ok(move |(flags, after)| Agreement {
            all: flags == 1,
            lost: before.ids().filter(|id| after.rank_of(*id).is_none()).collect(),
        })
    }

    /// Makes a group of the survivors, numbered densely in their old order. Nothing that was sent on this group
    /// reaches it. It is an agreement, as for [`agree`](Self::agree); a rank that dies late may still be in it.
    ///
    /// # Cancel safety
    /// If the future is dropped, the other survivors' calls on the new group fail.
    pub fn shrink(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.vote(0).map_ok(|(_, group)| group)
    }

    fn vote(&self, flags: u64) -> impl Future<Output = Result<(u64, Self)>> + Send + use<> {
        let old = self.clone();
        let cast =
            Groups::reserve(self.node()).map(|forming| (self.inner().agree(self.node(), flags, forming.id), forming));
        async move {
            let ((number, decision), forming) = cast?;
            let Decision { flags, survivors } = decision.await?;
            if survivors.iter().all(|(id, _)| *id != old.node().id()) {
                return Err(Error::Evicted { group: old.name().into() });
            }
            let new = forming.of_all(old.members().all_of).form(format!("{}/shrunk{number}", old.name()), survivors)?;
            Ok((flags, old.child(new)))
        }
    }

    /// Runs `step` so that all survivors get its result, or none does. If members are lost first, it shrinks this
    /// handle to the survivors and runs `step` again; so `step` should copy its inputs, and change nothing until this
    /// returns. A step that is waiting when a member is lost or fails is dropped.
    ///
    /// If a step fails for another reason, every survivor gets an error, and a fresh group in this handle.
    ///
    /// # Cancel safety
    /// Dropping the future during the step drops the step, and leaves the others waiting until this rank agrees,
    /// returns or dies. After the step its vote counts, but this handle does not follow the others to a new group.
    pub async fn commit<T>(&mut self, mut step: impl AsyncFnMut(&Self) -> Result<T>) -> Result<T> {
        let mut fruitless = 0;
        loop {
            let interrupted = self.inner().notice(0).map(|cause| self.interruption(cause));
            let outcome = match select(pin!(step(self)), pin!(interrupted)).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right((error, _)) => Err(error),
            };
            let verdict = outcome.as_ref().map_or_else(|error| self.judge(error), |_| DONE | NO_LOSS | NO_FAULT);
            let (flags, survivors) = self.vote(verdict).await?;
            if flags & DONE != 0 {
                return outcome;
            }
            let old = std::mem::replace(self, survivors);
            fruitless = if self.size() == old.size() { fruitless + 1 } else { 0 };
            // Any error may come of a loss. One that does not will come again.
            if fruitless > if flags == NO_FAULT { RETRIES } else { 0 } {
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
