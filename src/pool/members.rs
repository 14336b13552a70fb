//! Tracks which actors are in a pool, and chooses among them.
//!
//! A task on the helper thread looks the name up on every rank, monitors each actor that it finds, and looks again when
//! that actor ends. So each rank has a member, or has a [`Lookup`] that callers may wait for, or has neither. A rank
//! with neither is gone, has the name on another type, or has returned from main; a later actor there still becomes a
//! member.
//!
//! One lock guards the state. It is never held across an await.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use conga_actors::Node;
use conga_core::NodeId;
use conga_core::wire::LookupWait;
use futures::StreamExt;
use futures::future::{BoxFuture, Either, Ready, ready};
use futures::stream::FuturesUnordered;
use tokio::sync::{Notify, oneshot};

use crate::remote::Untyped;
use crate::{Error, Result};

struct Member {
    actor: Untyped,
    /// The pool's asks that it has not finished.
    load: AtomicUsize,
}

/// Counts as load on an actor until it is dropped.
pub(super) struct Lease(Arc<Member>);

impl Lease {
    pub fn actor(&self) -> &Untyped {
        &self.0.actor
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}

/// The state of the look-up on a rank that has no member, but may soon have one.
#[derive(Clone, Copy, PartialEq)]
enum Lookup {
    /// The rank has not answered yet, or its actor has just ended and may have been restarted.
    Unanswered,
    /// The rank has no such actor, but its main is still running and may start one.
    InMain,
}

struct State {
    /// In the order of their ranks.
    present: Vec<Arc<Member>>,
    lookups: BTreeMap<usize, Lookup>,
    has_had_one: bool,
    /// Where the next search for the least loaded member begins, so that members with equal loads take turns.
    turn: usize,
    /// The error to give if the pool is empty, such as that the name belongs to an actor of another type.
    problem: Option<Error>,
}

struct Shared {
    node: Arc<Node>,
    name: String,
    type_name: &'static str,
    state: Mutex<State>,
    changed: Notify,
}

pub(super) struct Members {
    shared: Arc<Shared>,
    /// Dropping it ends the task.
    _following: oneshot::Sender<()>,
}

/// It allocates only if it has to wait.
type Finding<'a, T> = Either<Ready<Result<T>>, BoxFuture<'a, Result<T>>>;

/// SplitMix64's finaliser.
fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

impl State {
    fn unanswered(&self) -> impl Iterator<Item = usize> {
        self.lookups.iter().filter(|(_, lookup)| **lookup == Lookup::Unanswered).map(|(rank, _)| *rank)
    }

    fn has_unanswered(&self) -> bool {
        self.unanswered().next().is_some()
    }

    /// Whether another actor may yet appear. The main of the rank `own` does not count, since it may be the one
    /// waiting.
    fn expects_more(&self, own: usize) -> bool {
        self.lookups.iter().any(|(rank, lookup)| *lookup == Lookup::Unanswered || *rank != own)
    }

    fn choose(&mut self, key: Option<u64>) -> Option<Lease> {
        let chosen = match key {
            Some(key) => {
                // Rendezvous hashing: a key belongs to the rank that has the highest score for it.
                let score = |rank: usize| mix(mix(key) ^ mix(rank as u64 + 1));
                let best = self.present.iter().max_by_key(|each| score(each.actor.rank()))?;
                // Wait if a rank with a higher score has not answered, or callers could disagree about the key.
                if self.unanswered().any(|rank| score(rank) > score(best.actor.rank())) {
                    return None;
                }
                best
            }
            None => {
                self.turn = (self.turn + 1).checked_rem(self.present.len())?;
                let (before, after) = self.present.split_at(self.turn);
                after.iter().chain(before).min_by_key(|each| each.load.load(Relaxed))?
            }
        };
        chosen.load.fetch_add(1, Relaxed);
        Some(Lease(chosen.clone()))
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, rank: usize, actor: Option<Untyped>, lookup: Option<Lookup>) {
        self.update(&mut self.state(), rank, actor, lookup);
    }

    fn update(&self, state: &mut State, rank: usize, actor: Option<Untyped>, lookup: Option<Lookup>) {
        state.present.retain(|member| member.actor.rank() != rank);
        if let Some(actor) = actor {
            let place = state.present.partition_point(|member| member.actor.rank() < rank);
            state.present.insert(place, Arc::new(Member { actor, load: 0.into() }));
            state.has_had_one = true;
        }
        match lookup {
            Some(lookup) => state.lookups.insert(rank, lookup),
            None => state.lookups.remove(&rank),
        };
        self.changed.notify_waiters();
    }

    async fn follow_all(&self, mut known: usize) {
        let follow = |rank: usize| async move {
            if let Err(error @ Error::Limit { .. }) = self.follow(rank).await {
                self.state().problem = Some(error);
            }
            self.set(rank, None, None);
        };
        let mut ranks: FuturesUnordered<_> = (0..known).map(follow).collect();
        loop {
            tokio::select! {
                Some(()) = ranks.next() => {}
                () = self.node.peers.until_known(NodeId(known as u32)) => {
                    self.set(known, None, Some(Lookup::InMain));
                    ranks.push(follow(known));
                    known += 1;
                }
            }
        }
    }

    /// Returns once the rank is gone.
    async fn follow(&self, rank: usize) -> Result<()> {
        let (peer, name) = (self.node.peer(rank)?, &self.name);
        loop {
            let mut found = peer.find(name, LookupWait::None).await?;
            for (patience, lookup) in
                [(LookupWait::UntilMainReturns, Some(Lookup::InMain)), (LookupWait::Endless, None)]
            {
                if found.is_none() {
                    self.set(rank, None, lookup);
                    found = peer.find(name, patience).await?;
                }
            }
            let Some(found) = found else { return Ok(()) };
            if found.type_name == self.type_name {
                self.set(rank, Some(Untyped::at(&self.node, rank, found.id, name)?), None);
            } else {
                let (actor, expected) = (name.clone(), self.type_name);
                self.state().problem = Some(Error::ActorType { rank, actor, expected, found: found.type_name });
                self.set(rank, None, None);
            }
            peer.monitor(found.id).await?;
            self.set(rank, None, Some(Lookup::Unanswered));
        }
    }
}

impl Members {
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    pub fn follow(node: &Arc<Node>, name: &str, type_name: &'static str) -> Arc<Self> {
        let known = node.size();
        let lookups = (0..known).map(|rank| (rank, Lookup::Unanswered)).collect();
        let state = Mutex::new(State { present: Vec::new(), lookups, has_had_one: false, turn: 0, problem: None });
        let shared =
            Arc::new(Shared { node: node.clone(), name: name.into(), type_name, state, changed: Notify::new() });
        let ((_following, dropped), followed) = (oneshot::channel(), shared.clone());
        node.messenger.helper.spawn(async move {
            futures::future::select(pin!(followed.follow_all(known)), dropped).await;
        });
        Arc::new(Self { shared, _following })
    }

    /// Removes an actor that a call has found to be gone or draining, since the task may not have heard of that yet.
    pub fn remove(&self, actor: &Untyped, is_rank_gone: bool) {
        let state = &mut *self.shared.state();
        if state.present.iter().any(|member| member.actor == *actor) {
            self.shared.update(state, actor.rank(), None, (!is_rank_gone).then_some(Lookup::Unanswered));
        }
    }

    pub fn choose(&self, key: Option<u64>, deadline: Option<Duration>) -> Finding<'_, Lease> {
        let Shared { node, name, .. } = &*self.shared;
        self.until(deadline, move |state| match state.choose(key) {
            None if state.has_unanswered() || (!state.has_had_one && state.expects_more(node.id().index())) => None,
            None => Some(Err(state.problem.clone().unwrap_or_else(|| Error::EmptyPool { actor: name.clone() }))),
            lease => lease.map(Ok),
        })
    }

    pub fn at_least(&self, count: usize, deadline: Option<Duration>) -> Finding<'_, Vec<Untyped>> {
        let Shared { node, name, .. } = &*self.shared;
        self.until(deadline, move |state| match state.present.len() {
            _ if state.has_unanswered() => None,
            present if present >= count => Some(Ok(state.present.iter().map(|each| each.actor.clone()).collect())),
            _ if node.peers[0].admits || state.expects_more(node.id().index()) => None,
            present => {
                let problem =
                    format!("only {present} actors are named {name:?}, not {count}, and no other rank is in main");
                Some(Err(state.problem.clone().unwrap_or_else(|| Error::invalid(problem))))
            }
        })
    }

    fn until<'a, T: Send + 'a>(
        &'a self,
        deadline: Option<Duration>,
        find: impl Fn(&mut State) -> Option<Result<T>> + Send + Sync + 'a,
    ) -> Finding<'a, T> {
        let Shared { node, name, changed, .. } = &*self.shared;
        let look = move || {
            if let Err(error) = node.check_running() {
                return Some(Err(error));
            }
            let state = &mut *self.shared.state();
            state.present.retain(|member| !member.actor.peer.is_draining.load(Relaxed));
            find(state)
        };
        if let Some(found) = look() {
            return Either::Left(ready(found));
        }
        let wait = async move {
            loop {
                let changed = pin!(changed.notified());
                if let Some(found) = look() {
                    return found;
                }
                futures::future::select(changed, pin!(node.messenger.until_shut_down())).await;
            }
        };
        let describe = move || {
            let state = self.shared.state();
            let ranks: Vec<_> = if state.has_unanswered() {
                state.unanswered().collect()
            } else {
                state.lookups.keys().copied().collect()
            };
            let from = if ranks.is_empty() { "newcomers".into() } else { conga_core::list_ranks(&ranks) };
            format!("finding actors named {name:?} on {from}")
        };
        Either::Right(Box::pin(node.waits.watch(deadline, wait, describe)))
    }
}
