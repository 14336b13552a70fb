//! A link outlives its connections: a job finishes with nothing lost or repeated when the network fails them.

use std::process::Command;
use std::time::Duration;

use conga::prelude::*;
use rustix::process::Signal;

use crate::namespaces::Hosts;
use crate::skipping::has_libfabric;
use crate::support::*;

const LEN: usize = 1_000_003;
const RESET: &str = "meta l4proto tcp tcp flags & rst == 0 reject with tcp reset";

#[conga::message]
struct Numbered(u64, Vec<u8>);

/// It panics unless the numbers count up.
struct Reader(u64);

impl Actor for Reader {
    type Context = Context<Self>;
}

impl Handler<Incoming<Numbered>> for Reader {
    type Result = ();

    fn handle(&mut self, message: Incoming<Numbered>, _: &mut Context<Self>) {
        assert!(message.0 == self.0 && message.1.iter().all(|byte| *byte == self.0 as u8));
        self.0 += 1;
    }
}

conga::remote!(Reader: Numbered);

/// Every kind of traffic, checked, until a signal. It pauses for `PAUSE` seconds after the first step.
async fn steps(rank: Rank) -> conga::Result<()> {
    let (world, me, other) = (rank.world(), rank.id(), 1 - rank.id());
    rank.spawn("reader", Reader(0))?;
    let (reader, window) = (rank.lookup::<Reader>(other, "reader").await?, world.window::<u64>("count", 1).open()?);
    let (count, mut step) = (window.part(other).await?, 0);
    let mut pause = std::env::var("PAUSE").ok().map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    while !world.stop_requested().await? {
        let given = |rank: usize| (0..LEN).map(move |index| (index * 3 + rank + step) as u32);
        for (number, len) in (4 * step as u64..).zip([0, 300_001, 17, 5001]) {
            reader.tell(&Numbered(number, vec![number as u8; len])).await?;
        }
        let sum = world.all_reduce(given(me).collect::<Vec<_>>(), Sum);
        let exchange = world.send_recv(given(me).collect::<Vec<_>>(), other, vec![0u32; LEN], other, 0);
        assert_eq!(window.fetch_op(count, 1, Sum).await?, step as u64);
        assert!(sum.await?.into_iter().eq(given(0).zip(given(1)).map(|(one, other)| one + other)));
        assert!(exchange.await?.1.into_iter().eq(given(other)));
        step += 1;
        println!("step {step}.");
        std::thread::sleep(pause.take().unwrap_or_default());
    }
    reader.flush().await
}

fn start(hosts: &Hosts, rank: &dyn Fn() -> Command, lanes: &str, pause: &str) -> Vec<Running> {
    hosts.start(2, || {
        let mut rank = rank();
        rank.envs([("CONGA_LANES", lanes), ("CONGA_COSTS", "tls=first"), ("CONGA_FABRIC", "tcp"), ("PAUSE", pause)]);
        rank
    })
}

fn finish(ranks: Vec<Running>) {
    ranks[0].signal(Signal::USR1);
    ranks.into_iter().for_each(|rank| drop(rank.finish().succeeded()));
}

/// Applies a rule on both hosts for a while.
fn disturb(hosts: &Hosts, rule: &str, time: Duration) {
    (0..2).for_each(|host| hosts.filter(host, rule));
    std::thread::sleep(time);
    (0..2).for_each(|host| drop(hosts.shell(host, "nft flush ruleset")));
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn resets_and_stalls_cost_no_rank_and_no_frame() {
    let rank = as_rank(steps);
    for lanes in ["quic,tls", "tls", "tcp"].into_iter().chain(has_libfabric().then_some("quic,fabric")) {
        let hosts = Hosts::new("resets");
        let mut ranks = start(&hosts, &rank, lanes, "0");
        ranks[0].line("step 1.");
        for _ in 0..3 {
            disturb(&hosts, RESET, Duration::from_millis(200));
            std::thread::sleep(Duration::from_millis(300));
        }
        disturb(&hosts, "meta l4proto tcp drop", Duration::from_secs(6));
        finish(ranks);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_router_that_forgets_idle_connections_stalls_nothing() {
    let (rank, hosts) = (as_rank(steps), Hosts::new("forgetful"));
    for host in 0..2 {
        hosts.filter(host, "meta l4proto tcp ct state invalid drop");
        // Sooner than keep-alives are sent.
        let settings = "/proc/sys/net/netfilter/nf_conntrack_tcp";
        hosts.shell(host, &format!("echo 0 >{settings}_loose; echo 2 >{settings}_timeout_established"));
    }
    let mut ranks = start(&hosts, &rank, "quic,tls", "3");
    ranks[0].line("step 3.");
    finish(ranks);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_hop_that_drops_long_packets_stalls_nothing() {
    let rank = as_rank(steps);
    for lanes in ["quic,tls", "tcp"] {
        let hosts = Hosts::new("narrow");
        for host in 0..2 {
            // Otherwise a packet stands for many.
            hosts.segment(host);
            hosts.block(host, "meta length > 1400");
        }
        let mut ranks = start(&hosts, &rank, lanes, "0");
        ranks[0].line("step 3.");
        finish(ranks);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_link_whose_lanes_stay_shut_fails_its_calls() {
    let (rank, hosts) = (as_rank(steps), Hosts::new("shut"));
    let mut ranks = start(&hosts, &rank, "tcp", "0");
    ranks[0].line("step 1.");
    (0..2).for_each(|host| hosts.filter(host, RESET));
    ranks.into_iter().for_each(|rank| rank.finish().failed_with(&["is unreachable"]));
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn what_is_sent_late_or_again_is_what_the_buffer_held_when_its_call_returned() {
    let rank = as_rank(async |rank| {
        // It is more than a socket takes, so some of it waits in the connection's queue.
        let (given, gate) = ((0..800_001).collect::<Vec<u64>>(), std::env::var("GATE").unwrap());
        rank.world().all_reduce(given.clone(), Max).await?;
        println!("linked.");
        eventually("the network drops packets", || std::path::Path::new(&gate).exists());
        let mut buffer =
            rank.world().broadcast(if rank.id() == 0 { given.clone() } else { vec![0; given.len()] }, 0).await?;
        assert!(buffer == given);
        buffer.fill(7);
        println!("overwritten.");
        rank.world().barrier().await?;
        assert!(buffer.iter().all(|each| *each == 7));
        Ok(())
    });
    for (lanes, resets) in [("tls", true), ("tls", false), ("tcp", true), ("tcp", false)] {
        let (hosts, folder) = (Hosts::new("again"), tempfile::tempdir().unwrap());
        let gate = folder.path().join("gate");
        let with_gate = || {
            let mut rank = rank();
            rank.env("GATE", &gate);
            rank
        };
        let mut ranks = start(&hosts, &with_gate, lanes, "0");
        ranks.iter_mut().for_each(|rank| drop(rank.line("linked.")));
        hosts.filter(1, "meta l4proto tcp drop");
        std::fs::write(&gate, "").unwrap();
        ranks[0].line("overwritten.");
        if resets {
            // In one step, so that no packet gets through between the two rules.
            hosts.shell(1, &format!("nft 'flush chain inet wall input; add rule inet wall input {RESET}'"));
            std::thread::sleep(Duration::from_secs(2));
        }
        hosts.shell(1, "nft flush ruleset");
        ranks.into_iter().for_each(|rank| drop(rank.finish().succeeded()));
    }
}

/// It then has no CPU to spare.
fn on_one_cpu(rank: Command) -> Command {
    let mut pinned = command("taskset");
    pinned.args(["--cpu-list", &rustix::thread::sched_getcpu().to_string()]);
    pinned.arg(rank.get_program()).args(rank.get_args());
    pinned.envs(rank.get_envs().filter_map(|(name, value)| Some((name, value?))));
    pinned
}

fn slow_down(hosts: &Hosts) {
    for host in 0..2 {
        hosts.shell(host, "tc qdisc add dev wire root tbf rate 200mbit burst 128k limit 64m");
    }
}

fn connections(hosts: &Hosts) -> usize {
    hosts.shell(0, "ss -Ht state established").lines().count()
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn bulk_that_waits_for_the_network_is_striped_and_survives_resets() {
    let rank = as_rank(steps);
    let pinned = || on_one_cpu(rank());
    for (lanes, rank) in [("quic,tls", &rank as &dyn Fn() -> Command), ("tls", &pinned), ("tcp", &rank)] {
        let hosts = Hosts::new("striped");
        slow_down(&hosts);
        let mut ranks = start(&hosts, rank, lanes, "0");
        for step in [2, 5] {
            eventually("both ranks have stripes", || connections(&hosts) > 3 + 3);
            ranks[0].line(&format!("step {step}."));
            disturb(&hosts, RESET, Duration::from_millis(200));
        }
        finish(ranks);
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn idle_stripes_and_their_threads_end() {
    let rank = as_rank(async |rank| {
        let given = |rank: usize| (0..3 * LEN).map(move |index| (index + rank) as u64);
        let sum = async || {
            let sums = rank.world().all_reduce(given(rank.id()).collect::<Vec<_>>(), Sum).await?;
            assert!(sums.into_iter().eq(given(0).zip(given(1)).map(|(one, other)| one + other)));
            conga::Result::Ok(())
        };
        let threads = || {
            let names = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            let names = names.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
            names.filter(|name| name.trim() == "conga-bulk").count()
        };
        sum().await?;
        assert_eq!(threads() > 0, std::thread::available_parallelism().unwrap().get() > 1);
        println!("busy.");
        while !rank.world().stop_requested().await? {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        eventually("the threads have ended", || threads() == 0);
        sum().await
    });
    let hosts = Hosts::new("idle");
    slow_down(&hosts);
    let mut ranks = start(&hosts, &rank, "tls", "0");
    ranks[0].line("busy.");
    assert!(connections(&hosts) > 3);
    eventually("the stripes are closed", || connections(&hosts) == 3);
    finish(ranks);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_flood_of_messages_does_not_starve_bulk_when_the_network_is_the_limit() {
    let rank = as_rank(async |rank| {
        rank.spawn("reader", Reader(0))?;
        let reader = rank.lookup::<Reader>(1 - rank.id(), "reader").await?;
        let is_summed = std::cell::Cell::new(false);
        let flood = async {
            for number in (0..).take_while(|_| !is_summed.get()) {
                reader.tell(&Numbered(number, vec![number as u8; 3000])).await.unwrap();
            }
        };
        let sum = async {
            // By then the flood fills the network.
            tokio::time::sleep(Duration::from_millis(300)).await;
            let patient = rank.world().with_deadline(Duration::from_secs(60));
            let sums = patient.all_reduce((0..LEN as u32).collect::<Vec<_>>(), Sum).await;
            is_summed.set(true);
            sums
        };
        assert!(tokio::join!(flood, sum).1?.into_iter().eq((0..LEN as u32).map(|index| 2 * index)));
        reader.flush().await
    });
    for lanes in ["quic", "tls"] {
        let hosts = Hosts::new("flood");
        slow_down(&hosts);
        start(&hosts, &rank, lanes, "0").into_iter().for_each(|rank| drop(rank.finish().succeeded()));
    }
}
