//! The state of one rank that all its threads share, and the routing of frames that arrive.

use std::sync::{Arc, OnceLock};

use actix::{Addr, ArbiterHandle};
use conga_core::credit::Credit;
use conga_core::limits::Limits;
use conga_core::selection::Costs;
use conga_core::wire::{Control, Header, Kind, Member, Priority, decode};
use conga_core::{Departure, Error, NodeId, Result};
use parking_lot::Mutex;

use crate::collective::{Event, Groups};
use crate::device::Devices;
use crate::journal::Journal;
use crate::lanes::{Body, Parcel};
use crate::membership::{Joined, Membership};
use crate::memory::Memories;
use crate::messages::{self, CreditPool, Registry};
use crate::meter::Publisher;
use crate::poller::Signal;
use crate::scheduler::{Answer, Scheduler};
use crate::seats::Seats;
use crate::tagged::Transfers;
use crate::trace::Tracer;
use crate::waits::Waits;
use crate::window::Windows;
use crate::{Lane, Peer, Settings};

pub struct Node {
    pub settings: Settings,
    pub(crate) signal: Arc<Signal>,
    pub(crate) scheduler: Addr<Scheduler>,
    pub(crate) credit_pool: CreditPool,
    pub memory: Arc<Memories>,
    pub transfers: Arc<Transfers>,
    pub waits: Arc<Waits>,
    pub registry: Registry,
    pub groups: Groups,
    pub devices: Devices,
    pub windows: Windows,
    pub(crate) journal: Arc<Journal>,
    pub(crate) membership: Membership,
    pub(crate) tracer: Option<Arc<Tracer>>,
    publisher: Mutex<Publisher>,
    pub(crate) seats: Seats,
    /// What rank 0 published, unless it was lost before every survivor had that.
    pub(crate) agreed_costs: Arc<Mutex<Option<Costs>>>,
    /// With this rank's overrides.
    costs: Mutex<Costs>,
    arbiter: ArbiterHandle,
    thread: std::thread::ThreadId,
    first_loss: OnceLock<NodeId>,
    sealed: OnceLock<Error>,
    shut_down: OnceLock<Error>,
}

impl Node {
    pub(crate) fn new(
        settings: Settings,
        Joined { me, members, admission, tracer }: Joined,
        scheduler: Addr<Scheduler>,
        membership: Membership,
    ) -> Result<Arc<Self>> {
        let (seats, settings) = (Seats::new(members), Settings { rank: me.index(), ..settings });
        let memory = Arc::new(Memories::new(&settings)?);
        let (window_file, waits) = (Windows::file()?, Waits::new(me));
        let journal = Arc::<Journal>::default();
        Ok(Arc::new_cyclic(|node| Self {
            windows: Windows::new(node.clone(), window_file, memory.clone(), waits.clone(), &settings),
            membership,
            signal: Arc::default(),
            scheduler,
            credit_pool: CreditPool::new(&settings),
            transfers: Transfers::start(node.clone(), me, memory.clone(), journal.clone(), waits.clone()),
            memory,
            journal,
            waits,
            registry: Registry::new(settings.rank),
            groups: Groups::start(node, me, &seats, admission.map(|admission| admission.group)),
            devices: Devices::new(node.clone()),
            tracer,
            publisher: Mutex::default(),
            seats,
            agreed_costs: Arc::default(),
            costs: Mutex::new(Costs::default().overridden(&settings.costs)),
            arbiter: actix::Arbiter::current(),
            thread: std::thread::current().id(),
            first_loss: OnceLock::new(),
            sealed: OnceLock::new(),
            shut_down: OnceLock::new(),
            settings,
        }))
    }

    pub fn id(&self) -> NodeId {
        NodeId(self.settings.rank as u32)
    }

    /// How many ranks the job has had.
    pub fn size(&self) -> usize {
        self.seats.count()
    }

    pub fn local_rank(&self) -> usize {
        self.member(self.id()).local_rank as usize
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    pub fn costs(&self) -> Costs {
        self.costs.lock().clone()
    }

    /// Selects protocols anew for every peer.
    pub fn set_costs(&self, costs: Costs) {
        *self.costs.lock() = costs.clone();
        self.known_peers().for_each(|peer| peer.reselect(&costs));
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
        self.seats.members().all(|member| member.host == 0)
    }

    pub fn directory(&self) -> &Seats {
        &self.seats
    }

    pub(crate) fn member(&self, id: NodeId) -> &Member {
        &self.seats[id.index()]
    }

    pub fn peer(self: &Arc<Self>, rank: usize) -> Result<&Arc<Peer>> {
        let slot = self.seats.peer(rank).ok_or_else(|| Error::NoSuchRank { rank, size: self.size() })?;
        let peer = slot.get_or_init(|| Arc::new(Peer::new(NodeId(rank as u32), self)));
        // Sealing and shutdown reach only the peers that existed by then.
        if let Some(error) = self.sealed.get() {
            peer.outbox.lock().seal(error);
        }
        if let Some(error) = self.shut_down.get() {
            peer.close(error);
        }
        Ok(peer)
    }

    /// Why that rank takes nothing more, if this one knows.
    pub fn loss_of(&self, rank: usize) -> Option<Error> {
        Some(Error::RankLost { rank, how: self.seats.peer(rank)?.get()?.lost.get()?.clone() })
    }

    pub(crate) fn known_peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.seats.peers()
    }

    pub(crate) fn publish_metrics(&self) {
        self.publisher.lock().publish(self);
    }

    /// An error means that the peer broke the protocol.
    #[inline(always)]
    pub(crate) fn receive(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        lane: Lane,
        header: &Header,
        body: Body<'_>,
    ) -> Result<()> {
        if header.kind == Kind::Goodbye {
            let _ = peer.farewell.set(decode(&body.arrive()?.0)?);
            return Ok(());
        }
        peer.meter.count(false, lane, header, peer.meter.start());
        if !peer.order.admit(header) {
            return peer.order.hold(header, body, &self.memory);
        }
        match header.kind {
            Kind::Tell | Kind::Ask => messages::deliver(self, peer, header, body)?,
            _ => self.dispatch(peer, header, body)?,
        }
        while let Some((header, body, _charge)) = peer.order.release(header.priority).map(|early| *early) {
            self.dispatch(peer, &header, body)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn dispatch(self: &Arc<Self>, peer: &Arc<Peer>, header: &Header, body: Body<'_>) -> Result<()> {
        match header.kind {
            Kind::Tell | Kind::Ask | Kind::Flush | Kind::Appeal => messages::deliver(self, peer, header, body)?,
            Kind::Reply => {
                peer.took_reply(header.len as usize);
                let reply = Parcel::of(body).map(|(reply, kind)| {
                    let charge = reply.held().map(|bytes| Box::new(self.memory.queues.charge(kind, bytes.len())));
                    Answer::Reply(reply, charge)
                });
                peer.outbox.lock().resolve(header.token, reply.map_err(|lost| Box::new((*lost).into())));
            }
            Kind::Credit => {
                let priority = Priority::from_repr(header.token as u8).ok_or_else(|| Error::malformed("a priority"))?;
                let credit = Credit { read: header.tag as usize, widened: header.token as isize >> 8 };
                peer.drive(|outbox| outbox.refund((header.target, priority), credit));
            }
            Kind::ReplyCredit => peer.inbound.replies_taken(header.tag),
            Kind::Piece => Event::piece(peer, header, body)
                .map(|(id, event, in_lane)| self.groups.deliver_with(id, peer, event, in_lane))?,
            Kind::Taken => Event::taken(header).map(|(id, event)| self.groups.deliver(id, peer, event))?,
            Kind::Offer | Kind::Pull | Kind::Chunk | Kind::Done => self.transfers.receive(peer, header, body)?,
            Kind::Control => self.control(peer, header.priority, decode(&body.arrive()?.0)?),
            Kind::Goodbye => {}
        }
        Ok(())
    }

    fn control(self: &Arc<Self>, peer: &Arc<Peer>, priority: Priority, message: Control) {
        tracing::trace!(from = peer.id.0, ?message);
        match message {
            Control::Lookup { token, name, wanted } => self.registry.lookup(peer, token, name, wanted),
            Control::Found { token, actor } => {
                peer.outbox.lock().resolve(token, Ok(Answer::Found(actor.map(Box::new))))
            }
            Control::Flushed { actor, tells, token } => peer.outbox.lock().flushed((actor, priority), tells, token),
            Control::Refused { actor, token, fingerprint, why } => {
                peer.drive_quietly(|outbox| outbox.refuse((actor, priority), token, fingerprint, why));
            }
            Control::Gone { actor, why } => peer.drive_quietly(|outbox| outbox.stop((actor, priority), why)),
            Control::Search(search) => messages::follow_search(self, peer, priority, search),
            Control::Deadlock { actor, cycle } => {
                peer.drive(|outbox| outbox.fail_waiting((actor, priority), Error::Deadlock { cycle }));
            }
            Control::Monitor { actor, token, wanted } => self.registry.monitor(actor, peer, token, wanted),
            Control::Exited { token, why } => peer.outbox.lock().resolve(token, Ok(Answer::Exited(why.into()))),
            Control::Probe { group, number, call } => self.groups.deliver(group, peer, Event::Probe(number, call)),
            Control::Roll { group, number } => self.groups.deliver(group, peer, Event::Roll(number)),
            Control::Present { group, number } => self.groups.deliver(group, peer, Event::Present(number)),
            Control::NoGroup { group, cause } => self.groups.dropped_by(peer, group, cause),
            Control::Revoke { group, number, cause } => {
                self.groups.deliver(group, peer, Event::Revoke(number, cause.into()))
            }
            Control::Unmap { allocation } => self.devices.unmap(peer, allocation),
            Control::Unmapped { allocation } => self.devices.unmapped(peer.id, allocation),
            Control::Withdraw { send } => self.transfers.withdrawn(peer, send),
            Control::Awaiting => self.transfers.awaited(peer),
            Control::Left { sends } => self.transfers.left(peer, sends),
            Control::Tally { unreceived } => self.transfers.tallied(peer, unreceived),
        }
    }

    /// Fails whatever waits on a peer that is gone.
    pub(crate) fn lose(&self, peer: &Arc<Peer>, how: &Departure) {
        if peer.lost.set(how.clone()).is_err() {
            return;
        }
        let rank = peer.id.index();
        if *how != Departure::Left {
            tracing::info!(rank = self.settings.rank, "rank {rank} {how}");
            self.first_loss.get_or_init(|| peer.id);
        }
        peer.close(&Error::RankLost { rank, how: how.clone() });
        self.registry.lose(peer.id);
        self.groups.lose(peer.id, how);
        self.transfers.lose(peer, how);
    }

    /// The job is about to end, so a message that was taken now might never be handled.
    pub(crate) fn seal(&self) {
        let error = self.sealed.get_or_init(|| Error::ShutDown { rank: self.settings.rank });
        self.known_peers().for_each(|peer| peer.outbox.lock().seal(error));
    }

    pub(crate) fn shut_down(&self) {
        let error = self.shut_down.get_or_init(|| Error::ShutDown { rank: self.settings.rank });
        self.known_peers().for_each(|peer| peer.close(error));
        self.windows.stop(error);
        self.devices.stop();
        self.groups.shut_down(error);
        self.transfers.shut_down(error);
        self.registry.close_all();
        self.memory.accounts.forget_policy();
    }
}
