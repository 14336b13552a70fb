//! The state of one rank that all its threads share, and the routing of frames that arrive.

use std::sync::{Arc, OnceLock};

use actix::{Addr, ArbiterHandle};
use conga_core::algorithms::Topology;
use conga_core::credit::Pool;
use conga_core::limits::Limits;
use conga_core::wire::{Control, Directory, Header, Kind, Member, Priority, decode};
use conga_core::{Departure, Error, NodeId, Result};
use conga_shm::Arena;

use crate::collective::Group;
use crate::device::Devices;
use crate::lanes::Body;
use crate::messages::{self, Registry};
use crate::poller::Signal;
use crate::scheduler::{Answer, Scheduler};
use crate::{Peer, Settings};

pub struct Node {
    pub settings: Settings,
    pub(crate) signal: Arc<Signal>,
    pub(crate) scheduler: Addr<Scheduler>,
    pub(crate) credit_pool: Pool,
    pub registry: Registry,
    pub world: Arc<Group>,
    pub devices: Devices,
    directory: Directory,
    arena: Arc<Arena>,
    arbiter: ArbiterHandle,
    thread: std::thread::ThreadId,
    peers: Box<[OnceLock<Arc<Peer>>]>,
    first_loss: OnceLock<NodeId>,
    shut_down: OnceLock<Error>,
}

impl Node {
    pub(crate) fn new(settings: Settings, directory: Directory, scheduler: Addr<Scheduler>) -> Result<Arc<Self>> {
        let topology = Topology {
            ranks: settings.size,
            shared_memory: directory.one_host && directory.members.iter().all(|member| member.socket.is_some()),
            crowded: directory.members.iter().any(|member| member.crowded),
            one_gpu: directory.members.iter().all(|member| member.gpus <= 1),
        };
        let arena = Arena::new().map_err(|error| Error::system("create shared memory", error))?;
        Ok(Arc::new_cyclic(|node| Self {
            signal: Arc::default(),
            scheduler,
            credit_pool: Pool::default(),
            registry: Registry::new(settings.rank),
            world: Group::start(node.clone(), "world", settings.rank, topology),
            devices: Devices::new(node.clone()),
            directory,
            arena,
            arbiter: actix::Arbiter::current(),
            thread: std::thread::current().id(),
            peers: (0..settings.size).map(|_| OnceLock::new()).collect(),
            first_loss: OnceLock::new(),
            shut_down: OnceLock::new(),
            settings,
        }))
    }

    pub fn id(&self) -> NodeId {
        NodeId(self.settings.rank as u32)
    }

    pub fn size(&self) -> usize {
        self.settings.size
    }

    pub fn local_rank(&self) -> usize {
        self.member(self.id()).local_rank as usize
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    #[inline]
    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    /// The rank's own thread.
    pub fn arbiter(&self) -> &ArbiterHandle {
        &self.arbiter
    }

    pub fn is_on_own_thread(&self) -> bool {
        std::thread::current().id() == self.thread
    }

    /// The first other rank that this one saw fail.
    pub fn first_loss(&self) -> Option<NodeId> {
        self.first_loss.get().copied()
    }

    pub fn check_running(&self) -> Result<()> {
        self.shut_down.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn is_on_one_host(&self) -> bool {
        self.directory.one_host
    }

    pub(crate) fn member(&self, id: NodeId) -> &Member {
        &self.directory.members[id.index()]
    }

    pub fn peer(self: &Arc<Self>, rank: usize) -> Result<&Arc<Peer>> {
        let slot = self.peers.get(rank).ok_or(Error::NoSuchRank { rank, size: self.size() })?;
        let peer = slot.get_or_init(|| Arc::new(Peer::new(NodeId(rank as u32), self)));
        // Shutdown closes only the peers that existed by then.
        if let Some(error) = self.shut_down.get() {
            peer.close(error);
        }
        Ok(peer)
    }

    pub(crate) fn known_peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.peers.iter().filter_map(OnceLock::get)
    }

    /// An error means that the peer broke the protocol.
    #[inline]
    pub(crate) fn receive(self: &Arc<Self>, peer: &Arc<Peer>, header: &Header, body: Body<'_>) -> Result<()> {
        peer.check_sequence(header)?;
        match header.kind {
            Kind::Tell | Kind::Ask | Kind::Flush => messages::deliver(self, peer, header, body.into_bytes()),
            Kind::Reply => {
                let reply = body.into_bytes();
                peer.took_reply(reply.len());
                peer.outbox.lock().resolve(header.token, Answer::Reply(reply));
            }
            Kind::Credit => {
                let priority = Priority::from_repr(header.token as u8).ok_or_else(|| Error::malformed("a priority"))?;
                peer.drive(|outbox| outbox.refund((header.target, priority), header.tag));
            }
            Kind::ReplyCredit => peer.inbound.replies_taken(header.tag),
            Kind::Piece => self.world.receive_piece(peer, header, body)?,
            Kind::Taken => self.world.receive_taken(peer, header)?,
            Kind::Control => self.control(peer, header.priority, decode(&body.into_bytes())?),
        }
        Ok(())
    }

    fn control(self: &Arc<Self>, peer: &Arc<Peer>, priority: Priority, message: Control) {
        tracing::trace!(from = peer.id.0, ?message);
        match message {
            Control::Lookup { token, name } => self.registry.lookup(peer, token, name),
            Control::Found { token, actor } => peer.outbox.lock().resolve(token, Answer::Found(actor)),
            Control::Flushed { actor, tells, token } => peer.outbox.lock().flushed((actor, priority), tells, token),
            Control::Refused { actor, token, fingerprint, why } => {
                peer.outbox.lock().refuse((actor, priority), token, fingerprint, why);
            }
            Control::Probe { number, call, .. } => self.world.probed(peer, number, call),
            Control::Revoke { number, cause, .. } => self.world.revoke(number, cause),
            Control::Unmap { allocation } => self.devices.unmap(peer, allocation),
            Control::Unmapped { allocation } => self.devices.unmapped(peer.id, allocation),
            Control::Goodbye(how) => drop(peer.farewell.set(how)),
        }
    }

    /// Fails whatever waits on a peer that is gone.
    pub(crate) fn lose(&self, peer: &Peer, how: &Departure) {
        if peer.lost.set(how.clone()).is_err() {
            return;
        }
        let rank = peer.id.index();
        if *how != Departure::Left {
            tracing::info!(rank = self.settings.rank, "rank {rank} {how}");
            self.first_loss.get_or_init(|| peer.id);
        }
        peer.close(&Error::RankLost { rank, how: how.clone() });
        self.world.lose(rank, how);
    }

    pub(crate) fn shut_down(&self) {
        let error = self.shut_down.get_or_init(|| Error::ShutDown { rank: self.settings.rank });
        self.known_peers().for_each(|peer| peer.close(error));
        self.devices.stop();
        self.world.shut_down(error);
        self.registry.close_all();
    }
}
