//! A link outlives its connections: a job finishes with nothing lost or repeated when the network fails them.

use std::process::Command;
use std::time::Duration;

use conga::prelude::*;
use rustix::process::Signal;

use crate::namespaces::Hosts;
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
        rank.envs([("CONGA_LANES", lanes), ("CONGA_COSTS", "tls=first"), ("PAUSE", pause)]);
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
    for lanes in ["quic,tls", "tls", "tcp"] {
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
            hosts.shell(host, "ip link set wire gso_max_segs 1");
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
