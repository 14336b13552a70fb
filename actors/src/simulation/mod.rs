//! Whole jobs on one thread, with a simulated clock and network. The ranks are the real ones but for their network
//! sockets, and a seed fixes everything that happens.

mod faults;
pub mod fuzz;
mod links;
mod loans;
mod network;
mod process;
mod wires;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use actix::{Addr, AsyncContext, Context};
use conga_core::NodeId;
use conga_core::wire::{Member, Membership as Wire};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use loans::LoanStop;
pub use loans::Touch;
pub(crate) use loans::before_touching;
use network::{Network, Packet};
use process::Process;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use wires::Wiring;

use crate::connection::Connections;
use crate::membership::{Joined, Lobby, Membership, MembershipActor};
use crate::runtime::Unlinked;
use crate::window::WindowActor;
use crate::{Node, Runtime, Settings};

thread_local! {
    static RANDOM: RefCell<Option<fastrand::Rng>> = const { RefCell::new(None) };
    static JOB: RefCell<Weak<Job>> = const { RefCell::new(Weak::new()) };
}

/// In place of the system's, on a thread that is simulating.
pub(crate) fn random() -> Option<u128> {
    RANDOM.with_borrow_mut(|random| Some(random.as_mut()?.u128(..)))
}

/// What each rank runs. Its process exits when that returns.
pub type Main = Box<dyn Fn(Runtime) -> LocalBoxFuture<'static, ()>>;

/// Starts a rank on each of `hosts`, and runs `body` beside them. Time passes only while every task waits.
pub fn run<T>(seed: u64, settings: &Settings, hosts: &[usize], main: Main, body: impl AsyncFnOnce(Rc<Job>) -> T) -> T {
    RANDOM.set(Some(fastrand::Rng::with_seed(seed)));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
    let result = actix::System::with_tokio_rt(|| runtime().expect("there are descriptors for it")).block_on(async {
        let settings = Settings { size: hosts.len(), polls: false, measure: false, ..settings.clone() };
        let (ranks, early, neighbours, ended) = Default::default();
        let job = Rc::new(Job { settings, main, network: Network::new(seed), ranks, early, neighbours, ended });
        JOB.set(Rc::downgrade(&job));
        let first_on = |host: &usize| hosts.iter().position(|other| other == host).unwrap_or(0) as u32;
        let seated = |host: &usize| Arc::new(Member { host: first_on(host), ..member(&job.settings, *host) });
        let members: Vec<_> = hosts.iter().map(seated).collect();
        for me in (0..hosts.len() as u32).map(NodeId) {
            job.start(Joined { me, members: members.clone(), admission: None, tracer: None });
        }
        let delivering = job.clone();
        actix::spawn(async move {
            loop {
                let (from, to, packet) = delivering.network.next().await;
                delivering.deliver(from, to, packet);
            }
        });
        let result = body(job.clone()).await;
        for rank in job.ranks.take().into_values() {
            rank.process.exit();
            rank.node.shut_down();
            // Memory that is kept for a neighbour would be leaked, and its arena with it.
            rank.node.known_peers().for_each(|peer| peer.released());
        }
        result
    });
    RANDOM.set(None);
    result
}

fn member(settings: &Settings, host: usize) -> Member {
    let lanes = settings.lanes.iter().fold(0, |bits, lane| bits | 1 << *lane as u8);
    Member { machine: host as u64, lanes, crowding: 1, ..Member::default() }
}

struct Rank {
    node: Arc<Node>,
    process: Process,
    connections: Rc<Connections>,
    windows: Addr<WindowActor>,
    /// What has arrived for membership, and from each peer for the rank's own thread.
    words: UnboundedSender<(NodeId, Packet)>,
    data: RefCell<BTreeMap<NodeId, UnboundedSender<Packet>>>,
    fails_link: Cell<bool>,
    fails_window_link: Cell<bool>,
    loan_stop: LoanStop,
}

pub struct Job {
    settings: Settings,
    main: Main,
    network: Network,
    ranks: RefCell<BTreeMap<NodeId, Rc<Rank>>>,
    /// What has reached newcomers before their welcome.
    early: RefCell<BTreeMap<NodeId, Vec<(NodeId, Packet)>>>,
    /// Pairs of which one has dialled the other over shared memory.
    neighbours: RefCell<BTreeSet<(NodeId, NodeId)>>,
    ended: Notify,
}

impl Job {
    /// Those that have started, and have neither exited nor crashed.
    pub fn living_ranks(&self) -> Vec<usize> {
        self.ranks.borrow().iter().filter(|(_, rank)| !rank.process.is_gone()).map(|(id, _)| id.index()).collect()
    }

    pub async fn until_ended(&self) {
        while !self.living_ranks().is_empty() {
            self.ended.notified().await;
        }
    }

    /// A digest of when every packet arrived, and what it held.
    pub fn history(&self) -> u64 {
        self.network.history()
    }

    fn rank(&self, id: NodeId) -> Rc<Rank> {
        self.ranks.borrow()[&id].clone()
    }

    fn living(&self, id: NodeId) -> Option<Rc<Rank>> {
        self.ranks.borrow().get(&id).filter(|rank| !rank.process.is_gone()).cloned()
    }

    fn start(self: &Rc<Self>, joined: Joined) {
        let (me, settings) = (joined.me, Settings { is_newcomer: joined.admission.is_some(), ..self.settings.clone() });
        let process = Process::start(me, self.network.random());

        let in_background = process.background.tasks().enter();
        let (context, lobby) = (Context::new(), Arc::<Lobby>::default());
        let ((sender, events), (words, arrived)) = (unbounded_channel(), unbounded_channel());
        let wiring = Wiring::new(&joined, self.network.clone(), lobby.clone());
        let membership = Membership { actor: context.address(), lobby };
        actix::spawn(wiring.clone().read(arrived, context.address()));
        context.run(MembershipActor::new(&settings, &joined, Some(Box::new(wiring)), None, sender));
        let unlinked = {
            let _on_main = process.main.tasks().enter();
            Unlinked::new(settings, joined, membership).expect("there is memory for a rank")
        };
        let (node, job) = (unlinked.node.clone(), self.clone());
        let windows = WindowActor::simulate(&node, Box::new(move |to| job.clone().dial_window(me, to).boxed_local()));
        drop(in_background);

        let connections = Connections::new(node.clone(), None, unlinked.poller.clone());
        let (job, dialler, losing) = (self.clone(), self.clone(), connections.clone());
        process.main.tasks().spawn_local(async move {
            let started = unlinked.run(events, move |to| dialler.dial(me, to), move |id, lost| losing.send(id, lost));
            (job.main)(started.await.expect("a simulated rank starts")).await;
            job.rank(me).process.exit();
            job.ended.notify_waiters();
        });
        let (data, fails_link, fails_window_link, loan_stop) = Default::default();
        let rank = Rank { node, process, connections, windows, words, data, fails_link, fails_window_link, loan_stop };
        self.ranks.borrow_mut().insert(me, Rc::new(rank));
    }

    fn deliver(self: &Rc<Self>, from: NodeId, to: NodeId, packet: Packet) {
        let rank = self.ranks.borrow().get(&to).cloned();
        match (rank, packet) {
            (Some(_), Packet::Word(Wire::Welcome(..))) => panic!("two newcomers were given the number {}", to.0),
            (None, Packet::Word(Wire::Welcome(directory, admission))) => {
                let members = directory.members.into_iter().map(Arc::new).collect();
                self.start(Joined { me: to, members, admission, tracer: None });
                let early = self.early.borrow_mut().remove(&to);
                early.into_iter().flatten().for_each(|(from, packet)| self.deliver(from, to, packet));
            }
            (None, packet) => self.early.borrow_mut().entry(to).or_default().push((from, packet)),
            (Some(rank), _) if rank.process.has_exited() => {}
            (Some(rank), packet) if packet.is_for_membership() => drop(rank.words.send((from, packet))),
            (Some(rank), packet) => {
                let listen = || {
                    let (sender, packets) = unbounded_channel();
                    rank.process.main.tasks().spawn_local(self.clone().read(from, to, packets));
                    sender
                };
                let _ = rank.data.borrow_mut().entry(from).or_insert_with(listen).send(packet);
            }
        }
    }
}
