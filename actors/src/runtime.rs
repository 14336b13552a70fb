//! Starts a rank's actors in the current actix system, and ends them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::dev::channel::AddressReceiver;
use actix::{Addr, Context};
use conga_core::membership::LAST_WAVE;
use conga_core::selection::Abilities;
use conga_core::{Departure, Error, NodeId, Result};
use futures::future::join_all;
use quinn::Endpoint;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{mpsc, oneshot};

use crate::connection::{self, Connections, Dial, Lost};
use crate::lanes::local::{LocalQueue, LocalWriter};
use crate::lanes::quic::endpoint::{self, Purpose};
use crate::membership::{self, Command, Event, Joined, Membership};
use crate::poller::Poller;
use crate::profile::Sockets;
use crate::scheduler::Scheduler;
use crate::window::Windows;
use crate::{Lane, Node, Settings, calibration};

pub struct Runtime {
    node: Arc<Node>,
    endpoint: Option<Endpoint>,
    ending: mpsc::UnboundedReceiver<Event>,
    _membership: Option<membership::Thread>,
}

/// A rank that has joined, and has yet to be given its links.
pub(crate) struct Unlinked {
    pub node: Arc<Node>,
    pub poller: Rc<Poller>,
    mailbox: AddressReceiver<Scheduler>,
    faults: mpsc::UnboundedReceiver<(NodeId, Error)>,
    /// A newcomer's come with its welcome.
    costs: Option<Event>,
}

impl Unlinked {
    pub fn new(settings: Settings, joined: Joined, membership: Membership) -> Result<Self> {
        let costs = joined.admission.as_ref().map(|admission| Event::Costs(admission.costs.clone().into()));
        let (address, mailbox) = actix::dev::channel::channel(0);
        let node = Node::new(settings, joined, Addr::new(address), membership)?;
        let (own, local) = (node.peer(node.id().index())?.clone(), Arc::<LocalQueue>::default());
        let abilities = Abilities { maps_memory: false, reads_heap: false, ..Lane::Shm.abilities() };
        own.attach(Box::new(LocalWriter(local.clone(), node.signal.clone())), abilities, None);
        let (fault_sender, faults) = mpsc::unbounded_channel();
        Ok(Self { poller: Rc::new(Poller::new(node.clone(), own, local, fault_sender)), node, mailbox, faults, costs })
    }

    /// Call it once the window actor has started. `dial` opens the link to a peer, and `lose` ends it.
    pub async fn run(
        self,
        mut events: mpsc::UnboundedReceiver<Event>,
        dial: impl Fn(NodeId) + 'static,
        lose: impl Fn(NodeId, Lost) + 'static,
    ) -> Result<Runtime> {
        let Self { node, poller, mailbox, mut faults, costs: mut first } = self;
        node.membership.command(Command::Represent(Arc::downgrade(&node)));
        Context::with_receiver(mailbox).run(Scheduler { node: node.clone(), dial: Box::new(dial), poller });
        let ((costs_sender, costs), (ending_sender, ending)) = (oneshot::channel(), mpsc::unbounded_channel());
        let (mut costs_sender, routed) = (Some(costs_sender), node.clone());
        actix::spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    Some((id, error)) = faults.recv() => lose(id, Lost::fault(&error)),
                    event = async { if first.is_some() { first.take() } else { events.recv().await } } => match event {
                        Some(Event::Admitted(id, member)) => routed.seats.add(id, member),
                        Some(Event::Lost(id, how)) => {
                            costs_sender.take_if(|_| id.0 == 0);
                            lose(id, Lost(how));
                        }
                        Some(Event::Costs(costs)) => drop(costs_sender.take().map(|sender| sender.send(*costs).ok())),
                        Some(event) => drop(ending_sender.send(event)),
                        None => return,
                    },
                }
            }
        });
        let runtime = Runtime { node: node.clone(), endpoint: None, ending, _membership: None };
        // As a task, since the future given to `block_on` gets a turn only after a long run of tasks.
        actix::spawn(async move { calibration::agree(&node, costs).await }).await.map_err(Error::startup)?;
        Ok(runtime)
    }
}

impl Runtime {
    /// Returns once every rank of the job has joined.
    pub async fn start(mut settings: Settings) -> Result<Self> {
        let sockets = Sockets::open(&settings)?;
        let (profile, Sockets { membership, data, windows }) = (sockets.profile(&settings), sockets);
        let (event_sender, events) = mpsc::unbounded_channel();
        let (membership, joined, thread) =
            Membership::start(settings.clone(), membership, profile, event_sender).await?;
        settings.key = settings.key.of_job(joined.members[0].lifeline);
        let endpoint = data.quic.map(|socket| endpoint::open(socket, &settings.key, &Purpose::Data)).transpose();
        let endpoint = endpoint.map_err(|error| Error::system("open a QUIC endpoint", error))?;
        tracing::info!(rank = joined.me.0, size = joined.members.len(), "joined the job");

        let rank = Unlinked::new(settings, joined, membership)?;
        Windows::start(&rank.node, windows)?;
        let connections = Connections::new(rank.node.clone(), endpoint.clone(), rank.poller.clone());
        let unheard = |error| Error::system("listen for links", error);
        if let Some((_, listener)) = data.unix {
            let listener = UnixListener::from_std(listener).map_err(unheard)?;
            actix::spawn(connection::listen_shm(connections.clone(), listener));
        }
        if let Some(endpoint) = endpoint.clone() {
            actix::spawn(connection::listen_quic(connections.clone(), endpoint));
        }
        if let Some(listener) = data.tcp {
            let listener = TcpListener::from_std(listener).map_err(unheard)?;
            actix::spawn(connection::listen_tcp(connections.clone(), listener));
        }
        let dialler = connections.clone();
        let lose = move |id, lost| connections.send(id, lost);
        let mut runtime = rank.run(events, move |id| dialler.send(id, Dial), lose).await?;
        (runtime.endpoint, runtime._membership) = (endpoint, Some(thread));
        Ok(runtime)
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Leaves every group, and serves until all ranks have done so and every message is handled.
    /// Fails if a message was lost and no call has said so, or if its actors were still sending when time ran out.
    pub async fn finish(mut self) -> Result<()> {
        let node = self.node().clone();
        node.registry.seal();
        node.groups.leave();
        node.membership.command(Command::Retire);
        node.windows.leave();
        let unreceived = node.transfers.leave().await;
        let sent = || node.known_peers().map(|peer| peer.outbox.lock().messages).sum::<u64>();
        let (mut wave, mut settled, mut is_cut_off) = (0, 0, false);
        loop {
            let before = sent();
            settle(&node).await;
            node.windows.settle().await;
            let quiet = sent() == std::mem::replace(&mut settled, before);
            node.membership.command(Command::Drained { wave, quiet });
            let Some(next) = self.next_wave(wave).await else { break };
            wave = next;
            if wave == LAST_WAVE {
                is_cut_off = !quiet;
                node.seal();
            }
        }
        let cut_off = is_cut_off.then(|| Error::Deadline {
            what: "the messaging between actors after every rank had returned from main (CONGA_LINGER)".into(),
            deadline: node.settings.linger,
        });
        let loss = cut_off.or_else(|| node.known_peers().find_map(|peer| peer.outbox.lock().take_any_loss()));
        self.close(Departure::Left).await;
        loss.map_or(unreceived.and(node.windows.report()), Err)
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

    async fn close(self, how: Departure) {
        let node = self.node();
        tracing::debug!(rank = node.id().0, "this rank {how}");
        node.groups.recall_loans(&how).await;
        node.known_peers().for_each(|peer| peer.say_goodbye(&how));
        node.publish_metrics();
        node.shut_down();
        let (gone, left) = oneshot::channel();
        node.membership.command(Command::Leave(how.clone(), gone));
        if let Some(endpoint) = &self.endpoint {
            endpoint::close(endpoint, &how).await;
        }
        let _ = left.await;
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.node().shut_down();
    }
}

/// Waits until everything that this rank has sent is handled or refused.
async fn settle(node: &Node) {
    let flows = node.known_peers().flat_map(|peer| {
        let flows = peer.outbox.lock().flows();
        flows.into_iter().map(move |flow| (peer, flow))
    });
    join_all(flows.map(|(peer, (to, priority))| peer.settle(&to, priority))).await;
}
