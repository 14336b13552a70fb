//! One rank's links, and what they share.

use std::sync::{Arc, OnceLock};

use conga_core::limits::{Limits, MOST_WINDOW};
use conga_core::selection::{Costs, Lane};
use conga_core::wire::Member;
use conga_core::{Departure, Error, NodeId, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::lane::{Opened, Report};
use crate::link::Common;
use crate::memory::RankMemory;
use crate::waits::Waits;
use crate::{FrameTracer, Inlet, Link, PeerTable, Receiver, Settings, Traffic, Worker};

pub struct Transport {
    pub settings: Settings,
    pub memory: Arc<RankMemory>,
    pub waits: Arc<Waits>,
    pub worker: Arc<Worker>,
    pub peers: PeerTable,
    common: Common,
    /// The cost model, with this rank's overrides applied.
    costs: Mutex<Costs>,
    first_loss: OnceLock<NodeId>,
    shut_down: OnceLock<Error>,
}

impl Transport {
    /// Also returns a channel that names each peer once, when its link is first needed. If this process is a client,
    /// `client` describes it.
    pub fn new(
        settings: Settings,
        (members, client): (Vec<Arc<Member>>, Option<Member>),
        tracer: Option<Arc<dyn FrameTracer>>,
    ) -> Result<(Arc<Self>, UnboundedReceiver<NodeId>)> {
        let (me, memory) = (NodeId(settings.rank as u32), Arc::new(RankMemory::new(&settings)?));
        let peers = PeerTable::new(members, client);
        let worker = Worker::new(&settings, &peers[me.index()]);
        let worker = worker.map_err(|error| Error::system("watch sockets", error))?;
        let (wanted, to_open) = unbounded_channel();
        let (signal, most_window) = (worker.signal.clone(), MOST_WINDOW.min(settings.budgets.queues / 3));
        let transport = Self {
            common: Common { me, memory: memory.clone(), signal, tracer, wanted, most_window },
            costs: Mutex::new(Costs::default().overridden(&settings.costs)),
            settings,
            memory,
            waits: Waits::new(me),
            worker,
            peers,
            first_loss: OnceLock::new(),
            shut_down: OnceLock::new(),
        };
        Ok((Arc::new(transport), to_open))
    }

    #[inline]
    pub fn id(&self) -> NodeId {
        self.common.me
    }

    /// How many ranks the job has had.
    pub fn size(&self) -> usize {
        self.peers.count()
    }

    pub fn member(&self, id: NodeId) -> &Member {
        &self.peers[id.index()]
    }

    pub fn local_rank(&self) -> usize {
        self.member(self.id()).local_rank as usize
    }

    pub fn is_on_one_host(&self) -> bool {
        self.peers.members().all(|member| member.host == 0)
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    pub fn costs(&self) -> Costs {
        self.costs.lock().clone()
    }

    /// Selects protocols anew for every link.
    pub fn set_costs(&self, costs: Costs) {
        let mut current = self.costs.lock();
        *current = costs;
        self.peers.all_links().for_each(|link| link.reselect(&current));
    }

    /// The link to a rank. It opens when it is first used.
    #[inline]
    pub fn link(&self, rank: usize) -> Result<&Arc<Link>> {
        match self.peers.link(rank).and_then(OnceLock::get) {
            Some(link) if self.shut_down.get().is_none() => Ok(link),
            _ => self.new_link(rank),
        }
    }

    #[cold]
    fn new_link(&self, rank: usize) -> Result<&Arc<Link>> {
        let slot = self.peers.link(rank).ok_or_else(|| Error::NoSuchRank { rank, size: self.size() })?;
        let link = slot.get_or_init(|| Arc::new(Link::new(NodeId(rank as u32), self.common.clone())));
        // Shutdown reaches only the links that existed by then.
        if self.shut_down.get().is_some() {
            link.close();
        }
        Ok(link)
    }

    /// A rank's link, or that of a client which has not gone.
    pub fn find_link(&self, id: NodeId) -> Option<Arc<Link>> {
        self.link(id.index()).ok().cloned().or_else(|| self.peers.client(id))
    }

    /// Lets a client connect under this number.
    pub fn add_client(&self, id: NodeId) {
        let link = Arc::new(Link::new(id, self.common.clone()));
        self.peers.add_client(link.clone());
        if self.shut_down.get().is_some() {
            link.close();
        }
    }

    /// The error for calls to that rank, if this rank knows that it is gone.
    pub fn loss_of(&self, rank: usize) -> Option<Error> {
        self.peers.link(rank)?.get()?.loss()
    }

    pub fn traffic(&self) -> Vec<Traffic> {
        self.peers.links().flat_map(|link| link.traffic()).collect()
    }

    pub fn inlet(&self, link: &Arc<Link>, lane: Lane, receiver: Arc<dyn Receiver>) -> Inlet {
        Inlet::new(link.clone(), lane, self.settings.limits, receiver)
    }

    /// Adds a lane to a link.
    pub fn attach(&self, link: &Arc<Link>, Opened { capabilities, writer, reader, neighbour }: Opened, report: Report) {
        link.attach(writer, capabilities, neighbour, &self.costs.lock());
        if let Some(reader) = reader {
            self.worker.watch(link.clone(), capabilities.lane, reader, report);
        }
    }

    /// Closes a lane that crosses a network. The link goes on without it.
    pub fn detach(&self, link: &Link, lane: Lane) {
        self.worker.unwatch_lane(link, lane);
        link.detach(lane, &self.costs.lock());
    }

    /// Reads what a departing peer has left in its lanes, and stops receiving from it. Returns the reason from its
    /// goodbye if it sent one, and otherwise `how`.
    pub fn lose(&self, link: &Link, how: Departure) -> Departure {
        self.worker.unwatch(link, || {
            let how = link.farewell.get().cloned().unwrap_or(how);
            if !how.is_orderly() && !link.id.is_client() {
                self.first_loss.get_or_init(|| link.id);
            }
            link.lost.get_or_init(|| how).clone()
        })
    }

    /// The first other rank that this one saw fail.
    pub fn first_loss(&self) -> Option<NodeId> {
        self.first_loss.get().copied()
    }

    /// As `lose`, but does not mark the peer as lost.
    pub fn drain(&self, link: &Link) {
        self.worker.unwatch(link, || ());
    }

    pub fn check_running(&self) -> Result<()> {
        self.shut_down.get().cloned().map_or(Ok(()), Err)
    }

    /// Closes every link, and gives the error for later calls.
    pub fn shut_down(&self) -> &Error {
        let error = self.shut_down.get_or_init(|| Error::ShutDown { rank: self.settings.rank });
        self.peers.all_links().for_each(|link| link.close());
        error
    }
}
