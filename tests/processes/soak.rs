//! What a rank holds follows what is alive now, and not what has been.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use conga::prelude::*;
use conga::window::{DuctKind, Topology};
use conga::{Exit, Interruption, Mesh, Spawn};
use futures::FutureExt;
use rustix::process::Signal;

use crate::support::*;

const LEN: usize = 70_001;

#[conga::message(reply = u64)]
struct Measure(Attachment);

#[conga::message]
struct Stop;

struct Worker;

impl Actor for Worker {
    type Context = Context<Self>;
}

impl Handler<Incoming<Measure>> for Worker {
    type Result = u64;

    fn handle(&mut self, bytes: Incoming<Measure>, _: &mut Context<Self>) -> u64 {
        bytes.0.len() as u64
    }
}

impl Handler<Incoming<Stop>> for Worker {
    type Result = ();

    fn handle(&mut self, _: Incoming<Stop>, context: &mut Context<Self>) {
        context.stop();
    }
}

impl Handler<Interruption> for Worker {
    type Result = ();

    fn handle(&mut self, _: Interruption, context: &mut Context<Self>) {
        context.stop();
    }
}

conga::remote!(Worker: Measure, Stop);

impl Spawn for Worker {
    type Arguments = ();

    fn build((): (), _: &Rank, _: &mut Context<Self>) -> Self {
        Self
    }
}

/// Makes one of everything, uses it with every member, and ends it.
async fn round(rank: &Rank, group: &Group, number: usize) -> conga::Result<()> {
    let (size, load) = (group.size(), Measure(vec![1; LEN].into()));
    let (next, previous) = ((group.rank() + 1) % size, (group.rank() + size - 1) % size);
    let workers: Mesh<Worker> = group.spawn_on_all(&format!("worker {number} of {}", rank.id()), &()).await?;
    workers.tell_all(&load).await?;
    for worker in &workers {
        assert!(rank.lookup::<Worker>(worker.rank(), "nobody").now_or_never().is_none());
        assert!(worker.monitor().now_or_never().is_none());
        assert_eq!(worker.ask(&load).await?, LEN as u64);
        worker.tell(&Stop).await?;
        assert_eq!(worker.monitor().await, Exit::Stopped);
    }

    let child = group.split(0, 0).await?.shrink().await?;
    assert_eq!(child.all_reduce(rank.alloc::<u32>(LEN)?, Sum).await?.len(), LEN);
    child.all_to_all(vec![1u8; size * LEN]).await?;
    child.send_recv(vec![1u8; LEN], next, vec![0u8; LEN], previous, number as u64).await?;
    assert!(child.recv([0u8], previous, u64::MAX).now_or_never().is_none());

    let (_, team) = child.spawn(|_, _| Worker).await?;
    team.peers()[next].ask(&load).await?;
    team.settle().await?;
    team.peers()[group.rank()].ask(&Stop).await?;

    let window = child.window::<u64>(&format!("window {number}"), LEN).locked().open()?;
    for id in child.ids() {
        let part = window.part(id).await?;
        window.lock(id).await?.put(part, &vec![1; LEN]).await?;
    }
    let mut ducts = child.ducts::<u32>("ducts", DuctKind::Latest, &Topology::ring()).await?;
    ducts.inlets[0].put(&1)?;
    ducts.inlets[0].flush().await?;
    window.fence().await
}

fn holdings(rank: &Rank) -> BTreeMap<&'static str, usize> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut all: BTreeMap<_, _> = conga::__private::node(rank).census().into_iter().collect();
    all.extend([
        ("descriptors", std::fs::read_dir("/proc/self/fd").unwrap().count()),
        ("threads", std::fs::read_dir("/proc/self/task").unwrap().count()),
        ("mappings", maps.lines().filter(|line| line.contains("conga-") && line.contains("memfd")).count()),
        ("tasks", tokio::runtime::Handle::current().metrics().num_alive_tasks()),
        ("charged bytes", rank.memory().usage().iter().map(|usage| usage.total()).sum()),
    ]);
    all
}

/// The least of each over a few seconds, by when what has ended is cleared away.
async fn level(rank: &Rank) -> BTreeMap<&'static str, usize> {
    let mut least = holdings(rank);
    for _ in 0..30 {
        tokio::time::sleep(Duration::from_millis(100)).await;
        holdings(rank)
            .into_iter()
            .for_each(|(name, count)| _ = least.entry(name).and_modify(|low| *low = count.min(*low)));
    }
    least
}

async fn return_to(rank: &Rank, level: &BTreeMap<&'static str, usize>) {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let grown: Vec<_> = holdings(rank).into_iter().filter(|(name, count)| *count > level[name]).collect();
        if grown.is_empty() {
            return;
        }
        assert!(Instant::now() < deadline, "{grown:?}, up from {level:?}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

#[test]
fn actors_look_ups_monitors_groups_teams_and_windows_leave_nothing_behind() {
    let rank = as_rank(async |rank: Rank| {
        rank.enroll::<Worker>()?;
        // The first round opens the links, which stay.
        round(&rank, rank.world(), 0).await?;
        let level = level(&rank).await;
        rank.world().barrier().await?;
        for number in 1..=40 {
            round(&rank, rank.world(), number).await?;
        }
        return_to(&rank, &level).await;
        rank.world().barrier().await
    });
    let jobs = ["shm", "quic,tls"].map(|lane| Running::start(&mut launched(3, lane, rank())));
    jobs.into_iter().for_each(|job| drop(job.finish().succeeded()));
}

fn join_and_die(times: usize) {
    let rank = as_rank(async move |rank: Rank| {
        rank.enroll::<Worker>()?;
        let (mut group, mut start) = (rank.world().clone(), None);
        if rank.is_newcomer() {
            round(&rank, &group, rank.id() - 2).await?;
            group.agree(true).await?;
            println!("done");
            return std::future::pending().await;
        }
        for number in 0..=times {
            println!("ready");
            while group.grow().await? == 0 {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            round(&rank, &group, number).await?;
            group.agree(true).await?;
            // The newcomer never votes again, so this waits for its death.
            group = group.shrink().await?;
            if number == 0 {
                start = Some(level(&rank).await);
            }
        }
        return_to(&rank, &start.unwrap()).await;
        group.barrier().await
    });
    let run_on = |lane| {
        let (job, start) =
            (ByHand::new(), |mut rank: std::process::Command| Running::start(rank.env("CONGA_LANES", lane)));
        let mut founders = [0, 1].map(|id| start(job.rank(rank(), id, 2)));
        for _ in 0..=times {
            if founders.iter_mut().any(|founder| founder.try_line("ready").is_none()) {
                break;
            }
            let mut newcomer = job.rank(rank(), 0, 1);
            newcomer.env("CONGA_JOIN", &job.root);
            let mut newcomer = start(newcomer);
            newcomer.line("done");
            newcomer.signal(Signal::KILL);
        }
        founders.into_iter().for_each(|founder| drop(founder.finish().succeeded()));
    };
    std::thread::scope(|scope| ["shm", "quic,tls"].map(|lane| scope.spawn(move || run_on(lane))).map(drop));
}

#[test]
fn ranks_that_join_and_die_leave_nothing_behind() {
    join_and_die(8);
}

#[test]
#[ignore = "starts 400 processes"]
fn nor_do_two_hundred_of_them() {
    join_and_die(200);
}
