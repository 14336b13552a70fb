//! Runs the collectives of a rank's groups.
//!
//! Each [`Group`] has an *engine* that queues its calls. The *planner* gives each call this rank's plan, which is a
//! list of sends and folds. A *run* cuts the buffers into slices and walks the plan once for each, on one of several
//! *channels*. What one send carries is a *piece*. A small call that was made before takes a shorter way, as a
//! *replay*.
//!
//! A call starts on the caller's thread, and a piece is used by the thread that reads it, so a small call never waits
//! for the actor. Long work pauses now and then, and the worker resumes it. The actor only watches for stalls, and
//! revokes the groups of lost ranks.
//!
//! The table of groups is locked before a group's engine, and that before a link.

mod attempt;
mod channel;
mod engine;
mod event;
mod exchange;
mod groups;
mod growing;
mod layout;
mod members;
mod on_device;
mod on_host;
mod pipelining;
mod planner;
mod replay;
mod request;
mod revoking;
mod run;
mod watching;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{self, Poll, ready};
use std::time::Duration;

pub use attempt::{Attempt, Remainder, ReplayKey};
use conga_core::agreement::{Decision, Outcome, Vote};
use conga_core::algorithms::Model;
use conga_core::journal::JournalEntry;
use conga_core::{Collective, Departure, Error, NodeId, Result, Revocation, Signature};
use conga_transport::waits::Awaited;
use conga_transport::{Link, Wait, Worker};
use engine::Engine;
pub(crate) use event::Event;
use groups::Turns;
pub use groups::{Forming, Groups, INTERNAL};
pub use growing::Growing;
pub use members::Members;
use on_device::Finished;
use parking_lot::{Mutex, MutexGuard};
pub use planner::choose;
pub use replay::REPLAY_BYTES;
pub use request::{Algorithm, FollowUp, Operands, Options, OwnOp, Request};
use run::Run;
use tokio::time::Instant;
use watching::Alarm;

use crate::membership::{Command, Entry};
use crate::services::Services;

/// How long a rank that shuts down waits for peers to confirm the loans that they may write to. The memory of an
/// unconfirmed loan has to be leaked.
const RECALL_TIME: Duration = Duration::from_secs(1);

pub struct Group {
    pub members: Arc<Members>,
    engine: Mutex<Engine>,
    this: Weak<Self>,
    services: Arc<Services>,
    /// The one in `services`, two loads nearer.
    worker: Arc<Worker>,
    groups: Weak<Groups>,
    turns: Arc<Turns>,
    alarm: Arc<Alarm>,
    /// The latest call that this rank has made.
    entered: AtomicU64,
    /// The latest call whose stall another rank is reporting, so that this one need not.
    explained: AtomicU64,
    agreements: AtomicU64,
    /// The groups that fail when this one is cancelled.
    dependents: Mutex<Vec<Weak<Self>>>,
}

impl Group {
    fn new(services: Arc<Services>, groups: Weak<Groups>, members: Members, turns: Arc<Turns>) -> Arc<Self> {
        let members = Arc::new(members);
        Arc::new_cyclic(|this| {
            let alarm = Alarm::new(this.clone(), turns.clone());
            let engine = Mutex::new(Engine::new(services.clone(), this.clone(), members.clone(), alarm.clone().into()));
            Self {
                members,
                engine,
                this: this.clone(),
                worker: services.worker.clone(),
                services,
                groups,
                turns,
                alarm,
                entered: 0.into(),
                explained: 0.into(),
                agreements: 0.into(),
                dependents: Mutex::default(),
            }
        })
    }

    /// Changes the engine, and then runs its calls as far as they can go.
    #[inline(always)]
    fn drive<R>(&self, change: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.engine.lock();
        let result = change(&mut engine);
        let paused = engine.advance(&[]);
        self.unlock(engine, paused);
        result
    }

    /// Unlocks the engine. It schedules the rest of the work if that has `paused`, and removes the group if nothing
    /// needs it any more.
    #[inline(always)]
    fn unlock(&self, engine: MutexGuard<'_, Engine>, paused: bool) {
        if paused {
            self.turns.add(&self.this);
        } else if engine.is_removable() {
            let failure = engine.ending.first_notice();
            drop(engine);
            if let Some(groups) = self.groups.upgrade() {
                groups.remove(self.members.id_at(self.members.me), failure);
            }
        }
    }

    /// Starts the group's next call. If `request` is an error, the other ranks get it too.
    pub fn call(
        self: &Arc<Self>,
        (call, request): (Signature, Result<Request>),
        options: &Options,
        follow_up: Option<FollowUp>,
    ) -> Result<Call> {
        let mut engine = self.engine.lock();
        self.enter(call.collective, engine.calls + 1, engine.calls + 1 + u64::from(follow_up.is_some()));
        let number = engine.call(&self.services, call, request, options, follow_up);
        self.advance_after_call(engine, number)
    }

    /// Records that this rank has entered a call, for the report of a stall. A call with a follow-up has two numbers.
    #[inline(always)]
    fn enter(&self, collective: Collective, first: u64, last: u64) {
        self.services.journal.note(JournalEntry::Called(collective, self.members.id_at(self.members.me), first));
        self.entered.store(last, Relaxed);
    }

    #[inline(always)]
    fn advance_after_call(self: &Arc<Self>, mut engine: MutexGuard<'_, Engine>, call: Result<u64>) -> Result<Call> {
        let paused = engine.advance(&[]);
        self.unlock(engine, paused);
        Ok(Call { group: self.clone(), number: Some(call?), wait: Wait::Fresh })
    }

    /// Casts this rank's vote in the group's next agreement. Returns the agreement's number and a future for its
    /// decision.
    pub fn agree(
        &self,
        flags: u64,
        group: u32,
        awaited: Awaited,
    ) -> (u64, impl Future<Output = Result<Decision>> + Send + use<>) {
        /// A flag that survives only if every rank has rank 0's measured costs. Otherwise all drop them, since ranks
        /// with different costs would choose different algorithms.
        const HAS_COSTS: u64 = 1 << 63;
        let services = self.services.clone();
        let flags = if services.agreed_costs.lock().is_some() { flags | HAS_COSTS } else { flags };
        let (Members { name, nodes, .. }, number) = (&*self.members, self.agreements.fetch_add(1, Relaxed) + 1);
        let ((outcome, ended), topic) = (tokio::sync::oneshot::channel(), (self.members.identity(), number));
        services.membership.command(Command::Agree(Entry {
            topic,
            awaited,
            members: nodes.clone(),
            vote: Vote { flags, group },
            outcome,
        }));
        let (group, rank) = (name.clone(), services.id().index());
        (number, async move {
            match ended.await.map_err(|_| Error::ShutDown { rank })? {
                Outcome::Decided(decision) => {
                    services.agreed_costs.lock().take_if(|_| decision.flags & HAS_COSTS == 0);
                    Ok(Decision { flags: decision.flags & !HAS_COSTS, ..decision })
                }
                Outcome::NoQuorum { reached, of } => {
                    Err(Error::NoQuorum { group, reached: reached as usize, of: of as usize })
                }
            }
        })
    }

    pub fn model(&self) -> Model {
        *self.engine.lock().planner.model(&self.services)
    }

    fn handle(&self, peer: &Link, event: Event) {
        self.handle_with(peer, event, &[]);
    }

    #[inline(always)]
    fn handle_with(&self, peer: &Link, event: Event, in_lane: &[u8]) {
        let Some(rank) = self.members.rank_of(peer.id) else { return };
        let (mut engine, channel) =
            (self.engine.lock(), if let Event::Piece(channel, ..) = event { channel } else { 0 });
        engine.handle(rank, event);
        let paused = engine.advance(in_lane);
        if !in_lane.is_empty() {
            engine.exchange.keep(rank, channel.into(), in_lane);
        }
        self.unlock(engine, paused);
    }

    fn lose(&self, id: NodeId, how: &Departure) {
        if self.members.rank_of(id).is_some() {
            self.drive(|engine| engine.revoke(0, Revocation::RankLost { rank: id.index(), how: how.clone() }));
        }
    }

    fn leave(&self) {
        // Nobody waits for a group of one, and actors that outlive main still reduce with theirs.
        if self.members.nodes.len() == 1 {
            return;
        }
        let cause = Revocation::RankLost { rank: self.members.my_node(), how: Departure::Left };
        self.drive(|engine| engine.revoke(engine.calls + 1, cause));
    }

    /// The user has no handle left. The group goes once its calls have ended.
    pub fn release(&self) {
        self.drive(Engine::release);
    }

    /// As if the next call were made and dropped: it fails on every member, and earlier ones go on.
    pub fn cancel_next(&self) {
        self.drive(|engine| {
            let number = engine.calls + 1;
            engine.revoke(number, Revocation::Cancelled { rank: self.members.my_node(), number });
        });
    }

    /// Fails every call on every member.
    pub fn cancel(&self) {
        let rank = self.members.my_node();
        self.drive(|engine| engine.revoke_everywhere(0, Revocation::Cancelled { rank, number: engine.calls + 1 }));
        let problem = format!("it revoked group {:?}", self.members.name);
        let dependents = std::mem::take(&mut *self.dependents.lock());
        dependents.iter().filter_map(Weak::upgrade).for_each(|group| group.fail(problem.clone()));
    }

    /// Fails the next call on every member, and tells them all at once.
    pub fn fail(&self, problem: String) {
        let cause = Revocation::Failed { rank: self.members.my_node(), problem };
        self.drive(|engine| engine.revoke_everywhere(engine.calls + 1, cause));
    }

    /// Cancelling this group will fail that one too.
    pub fn add_dependent(&self, group: &Arc<Self>) {
        let mut dependents = self.dependents.lock();
        dependents.retain(|group| group.strong_count() > 0);
        dependents.push(Arc::downgrade(group));
    }

    /// Waits for the group's next failure after the first `seen`. `None` once the group is released.
    pub async fn notice(&self, seen: usize) -> Option<Revocation> {
        poll_fn(|context| self.engine.lock().ending.poll_notice(seen, context.waker())).await
    }

    async fn recall_loans(&self, how: &Departure) {
        if self.drive(|engine| engine.run_in_use().is_some()) {
            self.lose(self.members.nodes[self.members.me], how);
        }
        let deadline = Instant::now() + RECALL_TIME;
        while self.drive(|engine| engine.run_in_use().is_some()) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn task_finished(&self, channel: usize, is_fold: bool, result: Result<Finished>) {
        self.drive(|engine| engine.task_finished(channel, is_fold, result));
    }

    fn shut_down(&self, error: &Error) {
        self.engine.lock().shut_down(error);
    }
}

/// Resolves to a call's buffers. Dropping it earlier revokes the group.
pub struct Call {
    group: Arc<Group>,
    number: Option<u64>,
    wait: Wait,
}

pub struct Completed(Box<Run>);

impl Completed {
    #[inline]
    pub fn operands(&mut self) -> &mut Operands {
        &mut self.0.operands
    }

    pub fn number(&self) -> u64 {
        self.0.number
    }
}

impl Future for Call {
    type Output = Result<Completed>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self { group, number, wait } = &mut *self;
        let awaited = number.expect("a call is not polled after its result");
        ready!(wait.poll(&group.worker, context, || group.engine.lock().has_ended(awaited)));
        let outcome = ready!(group.engine.lock().poll(awaited, context.waker()));
        *number = None;
        Poll::Ready(outcome.map(Completed).map_err(|error| *error))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.group.drive(|engine| engine.cancel(number));
        }
    }
}
