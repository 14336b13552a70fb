//! The collective actor: one group's running choreographies.
//!
//! A call starts on the caller's thread and a piece is used where it arrives, so a small call never waits
//! for the actor. The actor takes over long work, a turn at a time, and watches for stalls.

mod channel;
mod engine;
mod exchange;
mod layout;
mod on_device;
mod on_host;
mod run;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, ready};
use std::time::{Duration, Instant};

use actix::prelude::*;
use bytes::Bytes;
use conga_core::algorithms::{Algorithm, Topology};
use conga_core::choreography::Plan;
use conga_core::limits::CHANNELS;
use conga_core::memory::MemoryKind;
use conga_core::wire::{Form, Header, PieceId, Priority};
use conga_core::{Collective, Departure, Error, Result, Revocation, Signature};
use engine::Engine;
use exchange::{Exchange, Piece};
use futures::task::AtomicWaker;
use layout::Layout;
use on_device::{Finished, OnDevice};
use on_host::OnHost;
use parking_lot::Mutex;
use run::{Run, Site};
use rustc_hash::FxHashMap;

use crate::lanes::{Body, NETWORK_TURNS};
use crate::{Node, Operand, Peer};

const TICK: Duration = Duration::from_millis(100);
/// How long a rank that is closing waits for busy peers to end its loans.
const RECALL_TIME: Duration = Duration::from_secs(1);
/// A call on more than this goes as Bulk.
const REALTIME_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Operands {
    pub input: Operand,
    pub output: Operand,
}

pub struct Group {
    me: usize,
    topology: Topology,
    state: Mutex<(Engine, FxHashMap<Algorithm, Arc<Plan>>)>,
    /// Gives the actor a turn.
    more: AtomicWaker,
}

impl Group {
    pub(crate) fn start(node: Weak<Node>, name: &'static str, me: usize, topology: Topology) -> Arc<Self> {
        let engine = Engine::new(name, me, Exchange::new(node, 0, topology.ranks));
        let group = Arc::new(Self {
            me,
            topology,
            state: Mutex::new((engine, FxHashMap::default())),
            more: AtomicWaker::new(),
        });
        CollectiveActor(group.clone()).start();
        group
    }

    /// Changes the engine and lets it go on.
    #[inline]
    fn drive<R>(&self, change: impl FnOnce(&mut Engine) -> R) -> R {
        let engine = &mut self.state.lock().0;
        let result = change(engine);
        if engine.advance() {
            self.more.wake();
        }
        result
    }

    /// Starts the group's next call. If `arguments` is an error, the other ranks get it too.
    #[inline]
    pub fn call(
        self: &Arc<Self>,
        node: &Node,
        call: Signature,
        priority: Option<Priority>,
        arguments: Result<Operands>,
    ) -> Result<Call> {
        let (engine, plans) = &mut *self.state.lock();
        let number = engine.number(&call)?;
        let run = arguments.and_then(|operands| {
            let schedule = self.topology.schedule(&call);
            let project = || Arc::new(Plan::project(&*schedule.algorithm.choreography(), self.topology.ranks, self.me));
            let plan = plans.entry(schedule.algorithm).or_insert_with(project).clone();
            let layout = Layout::new(&plan, call.data_type, operands.output.bytes, schedule.piece_bytes);
            let priority = priority.unwrap_or(match call.collective {
                Collective::Barrier => Priority::Critical,
                _ if operands.output.bytes <= REALTIME_BYTES => Priority::Realtime,
                _ => Priority::Bulk,
            });
            let site = match operands.output.ordinal() {
                None => Site::Host(OnHost { memory: node.memory.clone(), scratch: None }),
                Some(ordinal) => {
                    Site::Device(Box::new(OnDevice::new(node.devices.get(ordinal)?, Arc::downgrade(self))))
                }
            };
            tracing::trace!(number, ?call, algorithm = ?schedule.algorithm, "collective");
            let ranks = self.topology.ranks as u32;
            Ok(Box::new(Run { number, call, plan, layout, ranks, priority, operands, site, used_network: false }))
        });
        let started = run.map(|run| engine.enqueue(run)).inspect_err(|error| engine.fail(number, error.clone()));
        if engine.advance() {
            self.more.wake();
        }
        node.signal.stir();
        started.map(|()| Call { group: self.clone(), number: Some(number), finished: None })
    }

    #[inline]
    pub(crate) fn receive_piece(&self, node: &Node, peer: &Peer, header: &Header, body: Body<'_>) -> Result<()> {
        let id = PieceId::parse(header)?;
        if id.form != Form::Data && !peer.shares_memory() {
            return Err(Error::malformed("an address came over the network"));
        }
        let (len, body) = (header.len as usize, body.arrive());
        self.drive(|engine| {
            let (number, call, form, confirm) = (id.number_near(engine.current), id.call, id.form, id.confirm);
            let (body, memory) = body.unwrap_or_else(|failure| {
                engine.revoke(number, Revocation::OutOfMemory { failure });
                (Bytes::new(), MemoryKind::Host)
            });
            let _charge = (len > 0).then(|| node.memory.queues.charge(memory, len));
            engine.arrive(
                peer.id.index(),
                id.channel.into(),
                Piece { number, call, form, confirm, body, sent: len, _charge },
            );
        });
        Ok(())
    }

    #[inline]
    pub(crate) fn receive_taken(&self, peer: &Peer, header: &Header) -> Result<()> {
        if header.token >= CHANNELS as u64 {
            return Err(Error::malformed(format!("there is no channel {}", header.token)));
        }
        self.drive(|engine| {
            let taken = &mut engine.exchange.pair(peer.id.index()).ways[header.token as usize].taken;
            *taken = taken.saturating_add(header.tag);
        });
        Ok(())
    }

    pub(crate) fn probed(&self, peer: &Peer, number: u64, call: Signature) {
        self.drive(|engine| {
            // From now on this peer hears of a revocation.
            engine.exchange.pair(peer.id.index());
            engine.witness(peer.id.index(), number, call);
        });
    }

    pub(crate) fn revoke(&self, first: u64, cause: Revocation) {
        self.drive(|engine| engine.revoke(first, cause));
    }

    pub(crate) fn lose(&self, rank: usize, how: &Departure) {
        self.revoke(0, Revocation::RankLost { rank, how: how.clone() });
    }

    /// This rank makes no more calls.
    pub(crate) fn leave(&self) {
        self.drive(|engine| {
            engine.revoke(engine.calls + 1, Revocation::RankLost { rank: self.me, how: Departure::Left })
        });
    }

    /// Fails the running call, and gives the peers time to let go of its memory.
    pub(crate) async fn recall_loans(&self, how: &Departure) {
        if self.drive(|engine| engine.lender().is_some()) {
            self.lose(self.me, how);
        }
        let deadline = Instant::now() + RECALL_TIME;
        while self.drive(|engine| {
            engine.lender().is_some_and(|run| run.operands.output.borrowed || Instant::now() < deadline)
        }) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// A link has opened.
    pub(crate) fn nudge(&self) {
        self.drive(|_| ());
    }

    fn task_finished(&self, channel: usize, is_fold: bool, result: Result<Finished>) {
        self.drive(|engine| engine.task_finished(channel, is_fold, result));
    }

    pub(crate) fn shut_down(&self, error: &Error) {
        self.state.lock().0.shut_down(error);
    }
}

/// Resolves to a call's buffers. Dropping it earlier revokes the group.
pub struct Call {
    group: Arc<Group>,
    number: Option<u64>,
    /// The result, and how many turns the lanes' tasks still get before the user does.
    finished: Option<(Box<Run>, u8)>,
}

pub struct Completed(Box<Run>);

impl Completed {
    #[inline]
    pub fn operands(&mut self) -> &mut Operands {
        &mut self.0.operands
    }
}

impl Future for Call {
    type Output = Result<Completed>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if let Some(number) = self.number {
            let outcome = ready!(self.group.state.lock().0.poll(number, context.waker()));
            self.number = None;
            let run = outcome.map_err(|error| *error)?;
            let turns = if run.used_network { NETWORK_TURNS } else { 0 };
            self.finished = Some((run, turns));
        }
        crate::poller::after_turns(&mut self.finished, context).map(|run| Ok(Completed(run)))
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.group.drive(|engine| engine.cancel(number));
        }
    }
}

struct CollectiveActor(Arc<Group>);

impl Actor for CollectiveActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(TICK, |actor, _| actor.0.drive(Engine::tick));
        let group = self.0.clone();
        context.spawn(actix::fut::wrap_future(poll_fn(move |context| {
            group.more.register(context.waker());
            group.nudge();
            Poll::Pending
        })));
    }
}
