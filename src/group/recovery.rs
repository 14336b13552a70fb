//! Lets a group go on after a failure, as MPI's ULFM extension does.
//!
//! `agree`, `shrink` and `commit` all rest on one agreement. Each member votes with a word of flags, and every survivor
//! learns the AND of those words and the same list of survivors, from which it forms a new group.
//!
//! A [`Vote`] cannot be taken back once it is cast. If the caller of `shrink` or `commit` stops waiting, the others may
//! still move to the new group. So the vote is kept in the group's `unfinished` queue, and the next such call waits for
//! it before it casts another. That queue's lock is held only to push or pop.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::task::Poll;

use conga_actors::collective::{self, Members};
use conga_actors::tagged::Step;
use conga_transport::waits::{Awaited, Description};
use futures::future::{BoxFuture, Either, select};
use futures::{FutureExt, TryFutureExt};

use super::Group;
use super::growing::Growth;
use crate::cancelling::OnDrop;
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

/// A flag in a vote on a step: the step succeeded on this rank.
const DONE: u64 = 1;
/// The step did not fail for the loss of a member.
const NO_LOSS: u64 = 2;
/// This rank can run the step again. One that called `shrink`, or has missed a committed step, cannot.
const CAN_REPEAT: u64 = 4;
/// Added to the agreed flags if the step was committed and has grown the group.
const GROWN: u64 = 8;
/// How often in a row a step is run again when it failed for a lost rank, but the agreement still lists that rank. It
/// may have died just after its vote. If it goes on voting, only a link to it is broken, and more tries would not help.
const RETRIES: usize = 2;

/// A vote that has been cast.
pub(super) struct Vote {
    /// Resolves to the agreed flags and the group of the survivors, or the grown one.
    decided: BoxFuture<'static, Result<(u64, Arc<collective::Group>)>>,
    awaited: Awaited,
}

impl Vote {
    /// Attaches a step's clean-up to the vote: discarding its tagged sends if it failed, or growing the group if it was
    /// committed. That then happens even if it is a later call that waits for the outcome.
    fn on_step(self, sends: Step, growth: Option<Growth>, members: Arc<Members>) -> Self {
        let decided = self.decided.map(move |decided| {
            let (flags, survivors) = decided?;
            if flags & DONE == 0 {
                sends.give_up();
            } else if let Some(Growth { growing, proposals }) = growth
                && let Some(grown) = growing.finish(&members, &proposals).transpose()
            {
                survivors.release();
                return Ok((flags | GROWN, grown?));
            }
            Ok((flags, survivors))
        });
        Self { decided: decided.boxed(), ..self }
    }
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
    /// Ranks that are known to have ended have no vote. Of the rest, more than half must be reached, or half with the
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
    /// # Cancel safety
    /// The vote is cast by the call. If the future is dropped or its deadline passes, the next `shrink` or `commit` on
    /// this group goes on waiting for the same agreement, and so joins the others. Their calls on the new group wait
    /// for that, and fail if this rank drops this group or leaves.
    pub fn shrink(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        let unfinished = self.unfinished().pop_front();
        let (old, decided) = (self.clone(), self.decide(unfinished.unwrap_or_else(|| self.vote(0)), true));
        async move {
            match decided.await? {
                // The others committed a step, and so have not shrunk yet.
                (flags, new) if flags & DONE != 0 => {
                    let theirs = if flags & GROWN != 0 { new } else { old };
                    theirs.decide(theirs.vote(0), true).await.map(|(_, group)| group)
                }
                (_, group) => Ok(group),
            }
        }
    }

    fn unfinished(&self) -> MutexGuard<'_, VecDeque<Vote>> {
        self.shared.unfinished.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn vote(&self, flags: u64) -> Vote {
        let (old, awaited) = (self.members().clone(), Awaited::default());
        let cast = self
            .node()
            .groups
            .reserve()
            .map(|forming| (self.inner().agree(flags, forming.id, awaited.clone()), forming));
        let decided = async move {
            let ((number, decision), forming) = cast?;
            let decision = decision.await?;
            let (flags, survivors): (_, Vec<_>) = (decision.flags, decision.survivors(&old.nodes).collect());
            if survivors.iter().all(|(id, _)| *id != old.nodes[old.me]) {
                return Err(Error::Evicted { group: old.name.clone() });
            }
            Ok((flags, forming.of_all(old.all_of).form(format!("{}/shrunk{number}", old.name), survivors)?))
        };
        Vote { decided: decided.boxed(), awaited }
    }

    /// Waits for the outcome of a vote. `moves_on` says that the members go on in the survivors' group. If the wait is
    /// given up, such a vote is kept for a later call, so that this rank can still follow them.
    fn decide(&self, vote: Vote, moves_on: bool) -> BoxFuture<'static, Result<(u64, Self)>> {
        let mut timer = self.node().waits.timer(self.deadline());
        let mut undecided = OnDrop::new((self.clone(), vote), move |(old, vote)| {
            if moves_on {
                old.unfinished().push_back(vote);
            }
        });
        Box::pin(async move {
            let (old, Vote { decided, awaited }) = undecided.value();
            let describe =
                || Description { subject: format!("agreeing on group {:?}", old.name()), detail: awaited.describe() };
            let decided = poll_fn(|context| match decided.poll_unpin(context) {
                Poll::Pending => timer.poll(&old.node().waits, context.waker(), describe).map(Err),
                decided => decided.map(Ok),
            });
            let decided = decided.await?;
            let (old, _) = undecided.disarm();
            decided.map(|(flags, new)| (flags, old.child(new)))
        })
    }

    /// Runs `step` so that all survivors get its result, or none does. If members are lost first, it shrinks this
    /// handle to the survivors and runs `step` again; so `step` should copy its inputs, and change nothing until this
    /// returns. A step that is waiting when a member is lost or fails is dropped. Inside `tokio::spawn`, write it as
    /// `async move |group|`: rustc cannot prove that an async closure which borrows is `Send`.
    ///
    /// If a step fails for another reason, every survivor gets an error, and a fresh group in this handle. Tagged
    /// sends that were made through the handle of a step that did not commit, and were not received, are thrown away.
    ///
    /// If the deadline passes in the agreement, the group is revoked, and the next `commit` goes on waiting for it. A
    /// late rank may still have committed the step; then that next call fails on every rank, here with
    /// [`Error::Evicted`].
    ///
    /// # Cancel safety
    /// Dropping the future drops the step and revokes the group. Call `commit` or `shrink` next, which brings this
    /// handle to the group that the others have; or return, and they go on without this rank. If the others committed
    /// the step, the next `commit` fails on every rank, as after a deadline.
    pub async fn commit<T>(&mut self, step: impl AsyncFnMut(&Self) -> Result<T>) -> Result<T> {
        self.commit_growing(step, |_| None).await
    }

    /// As `commit`, and takes in the newcomers that `growth` finds in the step's result.
    pub(super) async fn commit_growing<T>(
        &mut self,
        mut step: impl AsyncFnMut(&Self) -> Result<T>,
        growth: fn(&mut T) -> Option<Growth>,
    ) -> Result<T> {
        let (mut tries_without_shrinking, mut is_behind, unfinished) = (0, false, self.unfinished().pop_front());
        if let Some(vote) = unfinished {
            let (flags, new) = self.decide(vote, true).await?;
            is_behind = flags & DONE != 0;
            if !is_behind || flags & GROWN != 0 {
                *self = new;
            }
        }
        loop {
            // If this future is dropped, revoke the group, or the others' calls in this step would be matched with this
            // rank's later calls.
            let undecided = OnDrop::new(self.inner().clone(), |group| group.cancel());
            let mut sends = OnDrop::new(self.node().transfers.begin_step(), Step::give_up);
            let handle = self.with(|options| options.step = sends.value().number);
            let mut outcome = match is_behind {
                true => Err(Error::Evicted { group: self.name().into() }),
                false => match select(pin!(step(&handle)), pin!(handle.interruption())).await {
                    Either::Left((outcome, _)) => outcome,
                    Either::Right((error, _)) => Err(error),
                },
            };
            let own_flags = outcome.as_ref().map_or_else(|error| self.flags_after_failure(error), |_| DONE | NO_LOSS);
            let own_flags = if is_behind { own_flags } else { own_flags | CAN_REPEAT };
            let growth = outcome.as_mut().ok().and_then(growth);
            let vote = self.vote(own_flags).on_step(sends.disarm(), growth, self.members().clone());
            let decided = self.decide(vote, true).await;
            // Revoke it after a missed deadline too, so that a rank that is still in the step does not commit it alone.
            if !matches!(decided, Err(Error::Deadline { .. })) {
                undecided.disarm();
            }
            let (flags, survivors) = decided?;
            if flags & GROWN != 0 {
                *self = survivors;
                return outcome;
            } else if flags & DONE != 0 {
                return outcome;
            }
            let old = std::mem::replace(self, survivors);
            // The step may have been dropped while it wrote to the lost ranks' windows. That must not fail the
            // shutdown.
            for id in old.ids().filter(|id| old.size() > self.size() && self.rank_of(*id).is_none()) {
                self.node().windows.leave_out(id);
            }
            tries_without_shrinking = if self.size() == old.size() { tries_without_shrinking + 1 } else { 0 };
            // If the group has shrunk, try again whatever the error was, since a loss can cause any: a dropped step
            // takes back its sends, for example. An error with another cause will come again, and is returned then.
            let retries = if flags == CAN_REPEAT { RETRIES } else { 0 };
            if is_behind || tries_without_shrinking > retries {
                let problem = format!("a step on group {:?} failed on another rank", old.name());
                return Err(outcome.err().unwrap_or(Error::invalid(problem)));
            }
        }
    }

    /// Waits until a member is lost or the group is revoked. Only the latest task that waits is woken.
    pub(crate) async fn interruption(&self) -> Error {
        match self.inner().notice(0).await {
            Some(Revocation::RankLost { rank, how }) => Error::RankLost { rank, how },
            cause => Error::Revoked { group: self.name().into(), cause: cause.expect("this handle keeps the group") },
        }
    }

    /// Gives this rank's flags for a step that failed with `error`. It also revokes the group, so that no member goes
    /// on waiting in the step, unless the cause is a loss that all will hear of anyway.
    fn flags_after_failure(&self, error: &Error) -> u64 {
        let (own_flags, is_known) = match error {
            Error::RankLost { rank, how } | Error::Collective { cause: Revocation::RankLost { rank, how }, .. }
                if self.rank_of(*rank).is_some() =>
            {
                // The others are not told if only this rank's link has broken, or if the rank merely returned from
                // main.
                (0, *how != Departure::Left && self.node().loss_of(*rank).is_some())
            }
            _ => (NO_LOSS, false),
        };
        if !is_known {
            self.revoke();
        }
        own_flags
    }
}
