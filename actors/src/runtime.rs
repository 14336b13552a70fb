//! Starts a rank's threads and actors, and ends them.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use conga_core::membership::LAST_WAVE;
use conga_core::selection::Costs;
use conga_core::{Departure, Error, Result};
use conga_transport::lanes::{self, Calls, Endpoints};
use conga_transport::{FrameTracer, Settings, Transport};
use futures::future::join_all;
use tokio::sync::{mpsc, oneshot};

use crate::calibration;
use crate::connection::{self, Connections};
use crate::device::Devices;
use crate::membership::{self, Command, Event, Joined, Membership};
use crate::node::{Node, OwnThread};
use crate::profile::Sockets;
use crate::services::Services;

const TICK: Duration = Duration::from_secs(1);
/// Ticks for which a free block keeps its pages.
const IDLE_TICKS: u8 = 2;

/// A rank, as its own thread has it.
pub struct Runtime {
    node: Arc<Node>,
    /// It fails if rank 0 is lost first.
    costs: Option<oneshot::Receiver<Costs>>,
    ending: mpsc::UnboundedReceiver<Event>,
    /// Has the helper close the endpoints, and then drop the sender.
    closing: Option<oneshot::Sender<(Departure, oneshot::Sender<()>)>>,
    threads: Option<(Helper, membership::Thread)>,
}

/// The thread of the protocols' actors and the timers, which drives the worker when no other does.
struct Helper(Option<Arbiter>);

impl Drop for Helper {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            thread.stop();
            let _ = thread.join();
        }
    }
}

/// What a rank has once it has joined.
pub(crate) struct Joining {
    pub settings: Settings,
    pub joined: Joined,
    pub membership: Membership,
    pub events: mpsc::UnboundedReceiver<Event>,
    pub thread: OwnThread,
}

impl Joining {
    /// Call it on the helper thread. Follow with [`Runtime::begin`] on the rank's own.
    pub fn assemble(self, listen: impl FnOnce(&Calls) -> io::Result<Endpoints>) -> Result<(Runtime, Rc<Connections>)> {
        let Self { settings, joined: Joined { me, members, admission, tracer, client }, membership, events, thread } =
            self;
        let frame_tracer = tracer.clone().map(|tracer| tracer as Arc<dyn FrameTracer>);
        let (transport, mut wanted) =
            Transport::new(Settings { rank: me.index(), ..settings }, (members, client), frame_tracer)?;
        let (devices, (journal, agreed_costs)) = (Devices::new(transport.clone()), Default::default());
        let services = Arc::new(Services { transport, devices, tracer, journal, membership, agreed_costs });
        let (group, first_costs) = admission.map(|admission| (admission.group, admission.costs)).unzip();
        let node = Node::start(services.clone(), group, thread);
        let ((costs_sender, costs), (ending_sender, ending)) = (oneshot::channel(), mpsc::unbounded_channel());
        let (closing, closed) = oneshot::channel();
        let runtime = Runtime { node: node.clone(), costs: Some(costs), ending, closing: Some(closing), threads: None };

        let (groups, journal) = (Arc::downgrade(&node.groups), node.journal.clone());
        let whereabouts = move |group, call| Some(groups.upgrade()?.whereabouts(&journal, group, call));
        node.membership.command(Command::SetLocator(Box::new(whereabouts)));
        let connections = Connections::new(services, node.clone(), node.actors.to_vec());
        let endpoints = listen(&connections.calls()).map_err(|error| Error::system("listen for links", error))?;
        connections.endpoints.get_or_init(|| endpoints.clone());
        actix::spawn(node.worker.clone().help().map_err(|error| Error::system("create a timer", error))?);
        actix::spawn(node.waits.clone().run());
        actix::spawn(node.memory.disposal.run());
        actix::spawn(keep_house(node.clone()));
        // A newcomer's come with its welcome.
        let costs_sender = match first_costs {
            Some(costs) => {
                let _ = costs_sender.send(costs);
                None
            }
            None => Some(costs_sender),
        };
        actix::spawn(route(node, connections.clone(), events, costs_sender, ending_sender));
        let dialler = connections.clone();
        actix::spawn(async move {
            while let Some(peer) = wanted.recv().await {
                dialler.send(peer, connection::Event::Wanted);
            }
        });
        actix::spawn(async move {
            if let Ok((how, _closed)) = closed.await {
                join_all(endpoints.iter().map(|(_, endpoint)| endpoint.close(&how))).await;
            }
        });
        Ok((runtime, connections))
    }
}

/// Passes on what the membership actor finds.
async fn route(
    node: Arc<Node>,
    connections: Rc<Connections>,
    mut events: mpsc::UnboundedReceiver<Event>,
    mut costs: Option<oneshot::Sender<Costs>>,
    ending: mpsc::UnboundedSender<Event>,
) {
    while let Some(event) = events.recv().await {
        match event {
            Event::Admitted(id, member) => node.peers.add(id, member),
            Event::Client(id) => node.add_client(id),
            Event::AdmissionBegun(round) => node.membership.lobby.hear_round(round),
            Event::Lost(id, how) => {
                costs.take_if(|_| id.0 == 0);
                connections.send(id, connection::Event::Lost(how));
            }
            Event::Proven(id) => connections.prove(id),
            Event::Costs(published) => drop(costs.take().map(|sender| sender.send(*published).ok())),
            event => drop(ending.send(event)),
        }
    }
}

async fn keep_house(node: Arc<Node>) {
    loop {
        tokio::time::sleep(TICK).await;
        node.peers.all_links().for_each(|link| link.tick());
        node.publish_metrics();
        node.memory.arena.trim(IDLE_TICKS);
    }
}

impl Runtime {
    /// Returns once every rank of the job has joined.
    pub async fn start(mut settings: Settings) -> Result<Self> {
        let (cards, sockets) = (lanes::fabric::Cards::of(&settings)?, Sockets::open(&settings)?);
        let (profile, Sockets { membership, data }) = (sockets.profile(&settings), sockets);
        let (event_sender, events) = mpsc::unbounded_channel();
        let (membership, joined, membership_thread) =
            Membership::start(settings.clone(), membership, profile, event_sender).await?;
        settings.key = settings.key.of_job(joined.members[0].exit_watch);
        tracing::info!(rank = joined.me.0, size = joined.members.len(), "joined the job");

        let thread = Arbiter::try_new().map_err(|error| Error::system("start a thread", error))?;
        let joining = Joining { settings, joined, membership, events, thread: OwnThread::current() };
        let ((started, assembled), span) = (oneshot::channel(), tracing::Span::current());
        thread.spawn_fn(move || {
            actix::spawn(async move {
                let _entered = span.entered();
                let _ = started
                    .send(joining.assemble(|calls| lanes::listen(data, cards, calls)).map(|(runtime, _)| runtime));
                std::future::pending::<()>().await;
            });
        });
        let helper = Helper(Some(thread));
        let mut runtime = assembled.await.map_err(|_| Error::startup("the helper thread ended"))??;
        runtime.threads = Some((helper, membership_thread));
        runtime.begin().await
    }

    pub(crate) async fn begin(mut self) -> Result<Self> {
        let (node, costs) = (self.node.clone(), self.costs.take().expect("it begins once"));
        actix::spawn(node.worker.clone().poll());
        // As a task, since the future given to `block_on` gets a turn only after a long run of tasks.
        actix::spawn(async move { calibration::agree(&node, costs).await }).await.map_err(Error::startup)?;
        Ok(self)
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Leaves every group, and serves until all ranks have done so and every message is handled.
    /// Fails if a message was lost and no call has said so, or if its actors were still sending when time ran out.
    pub async fn finish(mut self) -> Result<()> {
        let node = self.node().clone();
        node.messenger.registry.seal();
        node.groups.leave();
        node.membership.command(Command::Retire);
        let describe = || "the calls that are queued on streams (CONGA_LINGER)".to_string();
        let queued = node.waits.watch(Some(node.settings.linger), node.devices.settle(), describe).await;
        node.windows.leave();
        let unreceived = queued.and(node.transfers.leave().await);
        let (ended, how) = if node.id().is_client() {
            node.messenger.seal();
            node.messenger.settle().await;
            (Ok(()), Departure::Left)
        } else {
            let mut is_draining = node.is_draining.subscribe();
            let ended = tokio::select! {
                biased;
                _ = is_draining.wait_for(|is_draining| *is_draining) => None,
                ended = self.end_with_job() => Some(ended),
            };
            match ended {
                Some(ended) => (ended, Departure::Left),
                None => (Self::leave_alone(&node).await, Departure::Drained),
            }
        };
        let loss = ended.err().or_else(|| node.messenger.take_any_loss());
        self.close(how).await;
        loss.map_or(unreceived.and(node.windows.report()), Err)
    }

    async fn leave_alone(node: &Arc<Node>) -> Result<()> {
        let drained = node.drain().await;
        node.messenger.seal();
        node.messenger.settle().await;
        node.windows.settle().await;
        drained
    }

    async fn end_with_job(&mut self) -> Result<()> {
        let node = self.node().clone();
        let sent = || node.messenger.count_sent();
        let (mut wave, mut settled, mut is_cut_off) = (0, 0, false);
        loop {
            let before = sent();
            node.messenger.settle().await;
            node.windows.settle().await;
            let quiet = sent() == std::mem::replace(&mut settled, before);
            node.membership.command(Command::Drained { wave, quiet });
            let Some(next) = self.next_wave(wave).await else { break };
            wave = next;
            if wave == LAST_WAVE {
                is_cut_off = !quiet;
                node.messenger.seal();
            }
        }
        let cut_off = is_cut_off.then(|| Error::Deadline {
            what: "the messaging between actors after every rank had returned from main (CONGA_LINGER)".into(),
            deadline: node.settings.linger,
        });
        cut_off.map_or(Ok(()), Err)
    }

    /// Leaves at once, and tells the other ranks why.
    pub async fn abort(self, why: String) {
        /// For news of the rank that failed first, which the others must hear before they hear of this one.
        const HEAD_START: Duration = Duration::from_millis(100);
        if self.node.first_loss().is_some() && !self.node.is_on_one_host() {
            tokio::time::sleep(HEAD_START).await;
        }
        self.close(Departure::Failed(why)).await;
    }

    async fn next_wave(&mut self, current: u64) -> Option<u64> {
        loop {
            match self.ending.recv().await? {
                Event::Drain(wave) if wave > current => return Some(wave),
                Event::Done => return None,
                _ => {}
            }
        }
    }

    async fn close(mut self, how: Departure) {
        let (closing, node) = (self.closing.take(), self.node());
        tracing::debug!(rank = node.id().0, "this rank {how}");
        node.groups.recall_loans(&how).await;
        node.devices.recall(how.is_orderly()).await;
        node.peers.all_links().for_each(|link| link.say_goodbye(&how));
        node.publish_metrics();
        node.shut_down();
        let (gone, left) = oneshot::channel();
        node.membership.command(Command::Leave(how.clone(), gone));
        let (shut, closed) = oneshot::channel();
        closing.map(|closing| closing.send((how.clone(), shut)));
        let _ = closed.await;
        let _ = left.await;
        if how.is_orderly() {
            node.messenger.until_threads_end().await;
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.node.shut_down();
        self.node.worker.stop();
    }
}
