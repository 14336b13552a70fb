//! Starts a rank's actors in the current actix system, and ends them.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::{Addr, Context};
use conga_core::selection::Abilities;
use conga_core::wire::{Member, Profile};
use conga_core::{Departure, Error, Result};
use futures::future::join_all;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{mpsc, oneshot};

use crate::connection::{self, Connections, Lost};
use crate::lanes::local::{LocalQueue, LocalWriter};
use crate::lanes::quic::endpoint::{self, Purpose};
use crate::lanes::{Listeners, bind};
use crate::membership::{Command, Event, Membership};
use crate::poller::Poller;
use crate::scheduler::{LONG_WAIT, Scheduler};
use crate::window::Windows;
use crate::{Lane, Node, Settings, calibration};

pub struct Runtime {
    connections: Rc<Connections>,
    ending: mpsc::UnboundedReceiver<Event>,
}

impl Runtime {
    /// Returns once every rank of the job has joined.
    pub async fn start(settings: Settings) -> Result<Self> {
        let root = if settings.size > 1 { Some(resolve(&settings).await?) } else { None };
        let membership_socket = root.map(|root| bind(root, settings.rank, root.port())).transpose()?;
        let (data, windows) = (Listeners::open(&settings, root)?, Listeners::open(&settings, root)?);
        let member = Member {
            ip: Ipv4Addr::LOCALHOST.into(),
            membership_port: membership_socket
                .as_ref()
                .and_then(|socket| socket.local_addr().ok())
                .map_or(0, |at| at.port()),
            data: data.doors(),
            windows: windows.doors(),
            lanes: settings.lanes.iter().fold(0, |bits, lane| bits | 1 << *lane as u8),
            message_bytes: settings.limits.message_bytes as u32,
            gpus: gpus(),
            host: 0,
            local_rank: 0,
            crowding: 1,
        };
        let profile = Profile { size: settings.size as u32, member, host: host(), cpus: cpus() };
        let (event_sender, mut events) = mpsc::unbounded_channel();
        let network = membership_socket.zip(root);
        let (membership, directory) = Membership::start(settings.clone(), network, profile, event_sender).await?;
        let endpoint = data.quic.map(|socket| endpoint::open(socket, &settings.key, &Purpose::Data)).transpose();
        let endpoint = endpoint.map_err(|error| Error::system("open a QUIC endpoint", error))?;
        tracing::info!(rank = settings.rank, size = settings.size, "joined the job");

        let (address, mailbox) = actix::dev::channel::channel(0);
        let node = Node::new(settings, directory, Addr::new(address), membership.watcher())?;
        Windows::start(&node, windows)?;
        membership.command(Command::Represent(Arc::downgrade(&node)));
        let (own, local) = (node.peer(node.id().index())?.clone(), Arc::<LocalQueue>::default());
        let abilities = Abilities { maps_memory: false, reads_heap: false, ..Lane::Shm.abilities() };
        own.attach(Box::new(LocalWriter(local.clone(), node.signal.clone())), abilities, None);
        let (fault_sender, mut faults) = mpsc::unbounded_channel();
        let poller = Rc::new(Poller::new(node.clone(), own, local, fault_sender));
        let connections = Connections::new(node, endpoint.clone(), membership, poller.clone());
        Context::with_receiver(mailbox).run(Scheduler { connections: connections.clone(), poller });
        let unheard = |error| Error::system("listen for links", error);
        if let Some((_, listener)) = data.unix {
            let listener = UnixListener::from_std(listener).map_err(unheard)?;
            actix::spawn(connection::listen_shm(connections.clone(), listener));
        }
        if let Some(endpoint) = endpoint {
            actix::spawn(connection::listen_quic(connections.clone(), endpoint));
        }
        if let Some(listener) = data.tcp {
            let listener = TcpListener::from_std(listener).map_err(unheard)?;
            actix::spawn(connection::listen_tcp(connections.clone(), listener));
        }

        let (costs_sender, costs) = oneshot::channel();
        let mut costs_sender = Some(costs_sender);
        let (ending_sender, ending) = mpsc::unbounded_channel();
        let router = connections.clone();
        actix::spawn(async move {
            loop {
                tokio::select! {
                    Some((id, error)) = faults.recv() => router.to(id).do_send(Lost::fault(&error)),
                    event = events.recv() => match event {
                        Some(Event::Lost(id, how)) => {
                            costs_sender.take_if(|_| id.0 == 0);
                            router.to(id).do_send(Lost(how));
                        }
                        Some(Event::Costs(costs)) => drop(costs_sender.take().map(|sender| sender.send(*costs).ok())),
                        Some(event) => drop(ending_sender.send(event)),
                        None => return,
                    },
                }
            }
        });
        let runtime = Self { connections, ending };
        // As a task, since the future given to `block_on` gets a turn only after a long run of tasks.
        let connections = runtime.connections.clone();
        let agreed =
            actix::spawn(async move { calibration::agree(&connections.node, &connections.membership, costs).await });
        agreed.await.map_err(Error::startup)?;
        Ok(runtime)
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.connections.node
    }

    /// Leaves every group, and serves until all ranks have done so and every message is handled.
    /// Fails if a message was lost and no call has said so.
    pub async fn finish(mut self) -> Result<()> {
        let node = self.node().clone();
        node.registry.seal();
        node.groups.leave();
        self.connections.membership.command(Command::Retire);
        node.windows.leave();
        let unreceived = node.transfers.leave().await;
        let sent = || node.known_peers().map(|peer| peer.outbox.lock().messages).sum::<u64>();
        let (mut wave, mut settled) = (0, 0);
        loop {
            let before = sent();
            settle(&node).await;
            node.windows.settle().await;
            let quiet = sent() == std::mem::replace(&mut settled, before);
            self.connections.membership.command(Command::Drained { wave, quiet });
            match self.next_wave(wave).await {
                Some(next) => wave = next,
                None => break,
            }
        }
        let loss = node.known_peers().find_map(|peer| peer.outbox.lock().take_any_loss());
        self.close(Departure::Left).await;
        loss.map_or(unreceived.and(node.windows.report()), Err)
    }

    /// Leaves at once, and tells the other ranks why.
    pub async fn abort(self, why: String) {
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
        tokio::join!(node.groups.recall_loans(&how), node.transfers.recall_loans());
        node.known_peers().for_each(|peer| peer.say_goodbye(&how));
        node.shut_down();
        let (gone, left) = oneshot::channel();
        self.connections.membership.command(Command::Leave(how.clone(), gone));
        if let Some(endpoint) = &self.connections.endpoint {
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
    let patience = Duration::from_secs(LONG_WAIT.into());
    let waits = flows.map(|(peer, (to, priority))| async move {
        let mut settled = std::pin::pin!(peer.settle(&to, priority));
        while tokio::time::timeout(patience, &mut settled).await.is_err() {
            let (rank, name, theirs) = (node.id().0, &to.name, to.node.0);
            alert!("rank {rank} has returned, and waits for actor {name:?} on rank {theirs} to handle its messages");
        }
    });
    join_all(waits).await;
}

async fn resolve(settings: &Settings) -> Result<SocketAddr> {
    let unknown = |problem| Error::setting("CONGA_ROOT", format!("cannot resolve {:?}: {problem}", settings.root));
    let addresses = tokio::net::lookup_host(&settings.root).await.map_err(|error| unknown(error.to_string()))?;
    // Every rank must pick the same address of a name that has several.
    addresses.min().ok_or_else(|| unknown("it has no address".into()))
}

/// Equal for ranks that share a kernel and a network namespace, and so can reach each other's Unix sockets.
fn host() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map(|namespace| namespace.ino());
    match (boot, namespace) {
        (Ok(boot), Ok(namespace)) => format!("{} {namespace}", boot.trim()),
        _ => crate::settings::random().to_string(),
    }
}

fn cpus() -> Vec<u32> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).map(|cpu| cpu as u32).collect()
}

/// Counts device files, since starting CUDA would take most of a second. Only the choice of algorithm rests on it.
fn gpus() -> u32 {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let files = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    files.filter(|file| file.file_name().to_str().is_some_and(is_gpu)).count() as u32
}
