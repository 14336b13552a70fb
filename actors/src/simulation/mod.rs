//! Whole jobs on one thread, with a simulated clock and network. The ranks are the real ones but for their network
//! sockets, and a seed fixes everything that happens.

mod faults;
pub mod fuzz;
mod links;
mod loans;
mod membership;
mod network;
mod process;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use actix::{AsyncContext, Context};
use conga_core::NodeId;
use conga_core::selection::Lane;
use conga_core::wire::{ListenAddresses, Member, Membership as Wire};
use conga_transport::Settings;
use conga_transport::lanes::{Calls, Endpoint};
pub use conga_transport::simulation::Touch;
use conga_transport::simulation::{HOOKS, Hooks};
use futures::future::LocalBoxFuture;
use links::Simulated;
use loans::LoanStop;
use membership::SimulatedMembership;
use network::{Network, Packet};
use process::Process;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::connection::Connections;
use crate::membership::{Joined, Lobby, Membership, MembershipActor};
use crate::node::{Node, OwnThread};
use crate::runtime::{Joining, Runtime};

thread_local! {
    static RANDOM: RefCell<Option<fastrand::Rng>> = const { RefCell::new(None) };
    static JOB: RefCell<Weak<Job>> = const { RefCell::new(Weak::new()) };
}

fn random() -> u128 {
    RANDOM.with_borrow_mut(|random| random.as_mut().expect("it is set with the hooks").u128(..))
}

/// What each rank runs. Its process exits when that returns.
pub type Main = Box<dyn Fn(Runtime) -> LocalBoxFuture<'static, ()>>;

/// Starts a rank on each of `hosts`, and runs `body` beside them. Time passes only while every task waits.
pub fn run<T>(seed: u64, settings: &Settings, hosts: &[usize], main: Main, body: impl AsyncFnOnce(Rc<Job>) -> T) -> T {
    RANDOM.set(Some(fastrand::Rng::with_seed(seed)));
    HOOKS.set(Some(Hooks { random, before_touching: loans::before_touching }));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
    let result = actix::System::with_tokio_rt(|| runtime().expect("there are descriptors for it")).block_on(async {
        let settings = Settings { size: hosts.len(), polls: false, measure: false, ..settings.clone() };
        let (ranks, early, ended) = Default::default();
        let job = Rc::new(Job { settings, main, network: Network::new(seed), ranks, early, ended });
        JOB.set(Rc::downgrade(&job));
        let first_on = |host: &usize| hosts.iter().position(|other| other == host).unwrap_or(0) as u32;
        let seated = |host: &usize| Arc::new(Member { host: first_on(host), ..member(&job.settings, *host) });
        let members: Vec<_> = hosts.iter().map(seated).collect();
        for me in (0..hosts.len() as u32).map(NodeId) {
            job.start(Joined { me, members: members.clone(), admission: None, tracer: None, client: None });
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
            rank.node.worker.stop();
            // Memory that is kept for a neighbour would be leaked, and its arena with it.
            #[expect(unsafe_code)]
            // SAFETY: every rank is on this thread, and the job is over, so none reads or writes a loan again.
            rank.node.peers.links().for_each(|link| unsafe { link.released() });
        }
        job.network.clear();
        result
    });
    HOOKS.set(None);
    result
}

fn member(settings: &Settings, host: usize) -> Member {
    let lanes = Lane::bits(&settings.lanes);
    let data = ListenAddresses { socket: settings.lanes.contains(&Lane::Shm).then_some(0), ..Default::default() };
    Member { machine: host as u64, lanes, data, crowding: 1, ..Member::default() }
}

struct Rank {
    node: Arc<Node>,
    process: Process,
    connections: Rc<Connections>,
    /// What has arrived for membership.
    membership_inbox: UnboundedSender<(NodeId, Packet)>,
    fails_link: Cell<bool>,
    loan_stop: LoanStop,
}

pub struct Job {
    settings: Settings,
    main: Main,
    network: Network,
    ranks: RefCell<BTreeMap<NodeId, Rc<Rank>>>,
    /// What has reached newcomers before their welcome.
    early: RefCell<BTreeMap<NodeId, Vec<(NodeId, Packet)>>>,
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
        let ((sender, events), (membership_inbox, arrived)) = (unbounded_channel(), unbounded_channel());
        let simulated = SimulatedMembership::new(&joined, self.network.clone(), lobby.clone());
        let membership = Membership::new(me, context.address().recipient(), lobby);
        actix::spawn(simulated.clone().read(arrived, context.address()));
        context.run(MembershipActor::new(&settings, &joined, Some(Box::new(simulated)), None, sender));
        let endpoint: Rc<dyn Endpoint> = Rc::new(Simulated { job: Rc::downgrade(self), me });
        let listen = |_: &Calls| Ok(Lane::ALL.iter().map(|lane| (*lane, endpoint.clone())).collect());
        let joining = Joining { settings, joined, membership, events, thread: OwnThread::current() };
        let (runtime, connections) = joining.assemble(listen).expect("there is memory for a rank");
        drop(in_background);

        let (node, job) = (runtime.node().clone(), self.clone());
        process.main.tasks().spawn_local(async move {
            (job.main)(runtime.begin().await.expect("a simulated rank starts")).await;
            job.rank(me).process.exit();
            job.ended.notify_waiters();
        });
        let (fails_link, loan_stop) = Default::default();
        let rank = Rank { node, process, connections, membership_inbox, fails_link, loan_stop };
        self.ranks.borrow_mut().insert(me, Rc::new(rank));
    }

    fn deliver(self: &Rc<Self>, from: NodeId, to: NodeId, packet: Packet) {
        let rank = self.ranks.borrow().get(&to).cloned();
        match (rank, packet) {
            (Some(_), Packet::Membership(Wire::Welcome(..))) => panic!("two newcomers were given the number {}", to.0),
            (None, Packet::Membership(Wire::Welcome(directory, admission))) => {
                let members = directory.members.into_iter().map(Arc::new).collect();
                self.start(Joined { me: to, members, admission, tracer: None, client: None });
                let early = self.early.borrow_mut().remove(&to);
                early.into_iter().flatten().for_each(|(from, packet)| self.deliver(from, to, packet));
            }
            (None, packet) => self.early.borrow_mut().entry(to).or_default().push((from, packet)),
            (Some(rank), Packet::Call(call)) if rank.process.has_exited() => self.refuse(from, to, call),
            (Some(rank), _) if rank.process.has_exited() => {}
            (Some(rank), Packet::Call(call)) => {
                drop(rank.process.background.tasks().spawn_local(self.clone().announce(from, to, call)))
            }
            (Some(_), Packet::Answer(_, caller, answer)) => drop(caller.send(answer)),
            (Some(_), Packet::Segment(wire, segment)) => wire.deliver(to, segment),
            (Some(rank), packet) => drop(rank.membership_inbox.send((from, packet))),
        }
    }
}
