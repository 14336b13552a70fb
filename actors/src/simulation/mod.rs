//! Whole jobs on one thread, with a simulated clock and network. The ranks are the real ones from the lanes upwards,
//! and a seed fixes everything that happens.

pub mod fuzz;
mod network;
mod wires;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use actix::{Addr, AsyncContext, Context};
use conga_core::wire::{Decoder, Loss, Member};
use conga_core::{NodeId, Result};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
pub use network::Network;
use network::{Packet, Writer};
use wires::Wiring;

use crate::connection::Lost;
use crate::membership::{Command, Joined, Membership, MembershipActor, Received};
use crate::memory::Pooled;
use crate::runtime::Unlinked;
use crate::window::{Accepted, Pipe, WindowActor};
use crate::{Lane, Node, Runtime, Settings};

thread_local! {
    static RANDOM: RefCell<Option<fastrand::Rng>> = const { RefCell::new(None) };
}

/// In place of the system's, on a thread that is simulating.
pub(crate) fn random() -> Option<u128> {
    RANDOM.with_borrow_mut(|random| Some(random.as_mut()?.u128(..)))
}

/// Resolves to a rank once it has started.
pub type Starting = LocalBoxFuture<'static, Result<Runtime>>;

/// Rank `r` is on host `r % hosts`. Time passes only while every task waits.
pub fn run<T>(seed: u64, settings: &Settings, hosts: usize, body: impl AsyncFnOnce(Network, Vec<Starting>) -> T) -> T {
    RANDOM.set(Some(fastrand::Rng::with_seed(seed)));
    let clock = || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let result = actix::System::with_tokio_rt(|| clock().expect("it needs nothing of the system")).block_on(async {
        let network = Network::new(seed, settings.size);
        let job = Rc::new(Job { network: network.clone(), ranks: RefCell::default(), streams: RefCell::default() });
        let member =
            |rank: usize| Member { host: (rank % hosts) as u32, lanes: 0b111, crowding: 1, ..Member::default() };
        let members: Vec<_> = (0..settings.size).map(member).map(Arc::new).collect();
        let start = |rank| {
            job.start(settings, Joined { me: NodeId(rank), members: members.clone(), admission: None, tracer: None })
        };
        let ranks = (0..settings.size as u32).map(start).collect();
        let delivering = job.clone();
        actix::spawn(async move {
            loop {
                let (from, to, packet) = delivering.network.next().await;
                delivering.deliver(from, to, packet);
            }
        });
        let result = body(network, ranks).await;
        job.streams.take();
        job.ranks.take().iter().for_each(|rank| rank.node.shut_down());
        result
    });
    RANDOM.set(None);
    result
}

struct Rank {
    node: Arc<Node>,
    wiring: Wiring,
    windows: Addr<WindowActor>,
    lanes: BTreeSet<(NodeId, u8)>,
}

/// Its ends, lane and priority.
type Stream = (NodeId, NodeId, u8, u8);

struct Job {
    network: Network,
    ranks: RefCell<Vec<Rank>>,
    streams: RefCell<BTreeMap<Stream, Decoder<Pooled>>>,
}

impl Job {
    fn start(self: &Rc<Self>, settings: &Settings, joined: Joined) -> Starting {
        let (me, settings) = (joined.me, Settings { polls: false, measure: false, ..settings.clone() });
        let ((sender, events), context) = (tokio::sync::mpsc::unbounded_channel(), Context::new());
        let (wiring, membership) =
            (Wiring::new(me, self.network.clone()), Membership { actor: context.address(), lobby: Arc::default() });
        context.run(MembershipActor::new(&settings, &joined, Some(Box::new(wiring.clone())), None, sender));
        let rank = Unlinked::new(settings, joined, membership).expect("there is memory for a rank");
        let (node, job) = (rank.node.clone(), self.clone());
        let windows =
            WindowActor::simulate(&node, Box::new(move |to| job.clone().dial_window(me, to).map(Ok).boxed_local()));
        self.ranks.borrow_mut().push(Rank { node: node.clone(), wiring, windows, lanes: BTreeSet::new() });
        let (network, dialler) = (self.network.clone(), node.clone());
        let dial = move |to| {
            dialler.membership.command(Command::Route(to, tokio::sync::oneshot::channel().0));
            [Lane::Quic, Lane::Tls].into_iter().for_each(|lane| network.post(me, to, Packet::Open(lane)));
        };
        rank.run(events, dial, move |id, lost| lose(&node, id, lost)).boxed_local()
    }

    async fn dial_window(self: Rc<Self>, from: NodeId, to: NodeId) -> Pipe {
        let membership = self.ranks.borrow()[from.index()].node.membership.clone();
        membership.route(to).await;
        self.network.cross(from, to).await;
        let (ours, theirs) = self.network.pipe(from, to);
        self.ranks.borrow()[to.index()].windows.do_send(Accepted(from, Pipe::new(theirs, false)));
        Pipe::new(ours, false)
    }

    fn deliver(&self, from: NodeId, to: NodeId, packet: Packet) {
        let mut ranks = self.ranks.borrow_mut();
        let Some(Rank { node, wiring, lanes, .. }) = ranks.get_mut(to.index()) else { return };
        let peer = || node.peer(from.index()).expect("it is in the job");
        match packet {
            Packet::Word(message) if wiring.accepts(from) => node.membership.actor.do_send(Received(from, message)),
            Packet::Closed(how) => node.membership.command(Command::Lost(Loss {
                id: from,
                proof: (!how.is_dismissal()).then(|| self.network.outvoted_by(from)),
                how,
            })),
            Packet::Open(lane) if lanes.insert((from, lane as u8)) => {
                self.network.post(to, from, Packet::Open(lane));
                peer().attach(
                    Box::new(Writer { network: self.network.clone(), from: to, to: from, lane }),
                    lane.abilities(),
                    None,
                );
                node.groups.nudge();
            }
            Packet::Bytes(lane, priority, bytes) if peer().lost.get().is_none() => {
                let mut streams = self.streams.borrow_mut();
                let stream = streams.entry((from, to, lane as u8, priority as u8));
                let decoder = stream.or_insert_with(|| Decoder::new(node.settings.limits));
                crate::lanes::take_in(node, peer(), lane, decoder, &bytes).expect("no rank breaks the protocol");
            }
            _ => {}
        }
    }
}

fn lose(node: &Arc<Node>, id: NodeId, Lost(how): Lost) {
    node.lose(node.peer(id.index()).expect("it is in the job"), &how);
}
