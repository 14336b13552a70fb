//! Who is in a pool. A task on the helper thread looks the name up on every rank, and monitors what it finds.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use conga_actors::Node;
use conga_core::NodeId;
use conga_core::wire::Patience;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{Notify, oneshot};

use crate::{Error, Remote, RemoteActor, Result};

struct Member<A> {
    actor: Remote<A>,
    /// The pool's asks that it has not finished.
    load: AtomicUsize,
}

/// Counts as load on an actor until it is dropped.
pub(super) struct Lease<A>(Arc<Member<A>>);

impl<A> Lease<A> {
    pub fn actor(&self) -> &Remote<A> {
        &self.0.actor
    }
}

impl<A> Drop for Lease<A> {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}

/// Why a rank may be about to have an actor of the name.
#[derive(Clone, Copy, PartialEq)]
enum Prospect {
    /// It has yet to say, or its actor has just gone and may have a successor.
    Asked,
    /// It has none, but is in its main.
    InMain,
}

struct State<A> {
    /// In the order of their ranks.
    present: Vec<Arc<Member<A>>>,
    prospects: BTreeMap<usize, Prospect>,
    has_had_one: bool,
    /// Where the next search for the least loaded begins, so that equals take turns.
    turn: usize,
    /// Why the name is of no use, such as that it belongs to an actor of another type.
    problem: Option<Error>,
}

struct Shared<A> {
    node: Arc<Node>,
    name: String,
    state: Mutex<State<A>>,
    changed: Notify,
}

pub(super) struct Members<A> {
    shared: Arc<Shared<A>>,
    /// Dropping it ends the task.
    _following: oneshot::Sender<()>,
}

/// SplitMix64's finaliser.
fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

impl<A> State<A> {
    fn asked(&self) -> impl Iterator<Item = usize> {
        self.prospects.iter().filter(|(_, prospect)| **prospect == Prospect::Asked).map(|(rank, _)| *rank)
    }

    fn is_asking(&self) -> bool {
        self.asked().next().is_some()
    }

    /// The caller's own rank does not count, since its main may be the caller.
    fn expects_more(&self, own: usize) -> bool {
        self.prospects.iter().any(|(rank, prospect)| *prospect == Prospect::Asked || *rank != own)
    }

    fn choose(&mut self, key: Option<u64>) -> Option<Lease<A>> {
        let chosen = match key {
            Some(key) => {
                // Rendezvous hashing.
                let claim = |rank: usize| mix(mix(key) ^ mix(rank as u64 + 1));
                let best = self.present.iter().max_by_key(|each| claim(each.actor.rank()))?;
                // The key's own actor may be about to appear.
                if self.asked().any(|rank| claim(rank) > claim(best.actor.rank())) {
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

impl<A> Shared<A> {
    fn state(&self) -> MutexGuard<'_, State<A>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, rank: usize, actor: Option<Remote<A>>, prospect: Option<Prospect>) {
        self.update(&mut self.state(), rank, actor, prospect);
    }

    fn update(&self, state: &mut State<A>, rank: usize, actor: Option<Remote<A>>, prospect: Option<Prospect>) {
        state.present.retain(|member| member.actor.rank() != rank);
        if let Some(actor) = actor {
            let place = state.present.partition_point(|member| member.actor.rank() < rank);
            state.present.insert(place, Arc::new(Member { actor, load: 0.into() }));
            state.has_had_one = true;
        }
        match prospect {
            Some(prospect) => state.prospects.insert(rank, prospect),
            None => state.prospects.remove(&rank),
        };
        self.changed.notify_waiters();
    }
}

impl<A: RemoteActor> Shared<A> {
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
                    self.set(known, None, Some(Prospect::InMain));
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
            let mut found = peer.find(name, Patience::None).await?;
            for (patience, prospect) in
                [(Patience::UntilMainReturns, Some(Prospect::InMain)), (Patience::Endless, None)]
            {
                if found.is_none() {
                    self.set(rank, None, prospect);
                    found = peer.find(name, patience).await?;
                }
            }
            let Some(found) = found else { return Ok(()) };
            if found.type_name == A::NAME {
                self.set(rank, Some(Remote::at(&self.node, rank, found.id, name)?), None);
            } else {
                let (actor, expected) = (name.clone(), A::NAME);
                self.state().problem = Some(Error::ActorType { rank, actor, expected, found: found.type_name });
                self.set(rank, None, None);
            }
            peer.monitor(found.id).await?;
            self.set(rank, None, Some(Prospect::Asked));
        }
    }
}

impl<A> Members<A> {
    pub fn name(&self) -> &str {
        &self.shared.name
    }
}

impl<A: RemoteActor> Members<A> {
    pub fn follow(node: &Arc<Node>, name: &str) -> Arc<Self> {
        let known = node.size();
        let prospects = (0..known).map(|rank| (rank, Prospect::Asked)).collect();
        let state = Mutex::new(State { present: Vec::new(), prospects, has_had_one: false, turn: 0, problem: None });
        let shared = Arc::new(Shared { node: node.clone(), name: name.into(), state, changed: Notify::new() });
        let ((_following, dropped), followed) = (oneshot::channel(), shared.clone());
        node.messenger.helper.spawn(async move {
            futures::future::select(pin!(followed.follow_all(known)), dropped).await;
        });
        Arc::new(Self { shared, _following })
    }

    /// For a call that has found the actor gone, or its rank draining. The task may not have heard yet.
    pub fn strike(&self, actor: &Remote<A>, is_rank_gone: bool) {
        let state = &mut *self.shared.state();
        if state.present.iter().any(|member| member.actor == *actor) {
            self.shared.update(state, actor.rank(), None, (!is_rank_gone).then_some(Prospect::Asked));
        }
    }

    pub async fn choose(&self, key: Option<u64>, deadline: Option<Duration>) -> Result<Lease<A>> {
        let Shared { node, name, .. } = &*self.shared;
        let chosen = self.until(deadline, |state| match state.choose(key) {
            None if state.is_asking() || (!state.has_had_one && state.expects_more(node.id().index())) => None,
            None => Some(Err(state.problem.clone().unwrap_or_else(|| Error::EmptyPool { actor: name.clone() }))),
            lease => lease.map(Ok),
        });
        chosen.await
    }

    pub async fn at_least(&self, count: usize, deadline: Option<Duration>) -> Result<Vec<Remote<A>>> {
        let Shared { node, name, .. } = &*self.shared;
        let actors = self.until(deadline, |state| match state.present.len() {
            _ if state.is_asking() => None,
            present if present >= count => Some(Ok(state.present.iter().map(|each| each.actor.clone()).collect())),
            _ if node.peers[0].admits || state.expects_more(node.id().index()) => None,
            present => {
                let problem =
                    format!("only {present} actors are named {name:?}, not {count}, and no other rank is in main");
                Some(Err(state.problem.clone().unwrap_or_else(|| Error::invalid(problem))))
            }
        });
        actors.await
    }

    async fn until<T>(
        &self,
        deadline: Option<Duration>,
        find: impl Fn(&mut State<A>) -> Option<Result<T>>,
    ) -> Result<T> {
        let Shared { node, name, changed, .. } = &*self.shared;
        let look = || {
            if let Err(error) = node.check_running() {
                return Some(Err(error));
            }
            let state = &mut *self.shared.state();
            state.present.retain(|member| !member.actor.peer.is_draining.load(Relaxed));
            find(state)
        };
        if let Some(found) = look() {
            return found;
        }
        let wait = async {
            loop {
                let changed = pin!(changed.notified());
                if let Some(found) = look() {
                    return found;
                }
                futures::future::select(changed, pin!(node.messenger.until_shut_down())).await;
            }
        };
        let describe = || {
            let state = self.shared.state();
            let ranks: Vec<_> =
                if state.is_asking() { state.asked().collect() } else { state.prospects.keys().copied().collect() };
            let from = if ranks.is_empty() { "newcomers".into() } else { conga_core::list_ranks(&ranks) };
            format!("finding actors named {name:?} on {from}")
        };
        Box::pin(node.waits.watch(deadline, wait, describe)).await
    }
}
