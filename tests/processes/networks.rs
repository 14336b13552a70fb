//! The second tier: routes, firewalls and bad links between hosts, and containers.

use std::process::Command;

use conga::Lane;
use conga::prelude::*;

use crate::namespaces::Hosts;
use crate::support::*;

/// Checks collectives and a window with every other rank, and prints how each was reached.
async fn everything(rank: Rank) -> conga::Result<()> {
    let (world, size, id) = (rank.world(), rank.size() as u64, rank.id() as u64);
    for len in [1, 1001, 150_001] {
        let sums = world.all_reduce((0..len).map(|index| index * (id + 1)).collect::<Vec<u64>>(), Sum).await?;
        assert!(sums.into_iter().eq((0..len).map(|index| index * size * (size + 1) / 2)));
    }
    let got = world.all_to_all((0..size * 3001).map(|index| index * size + id).collect::<Vec<_>>()).await?;
    assert!(got.into_iter().eq((0..size * 3001).map(|index| (id * 3001 + index % 3001) * size + index / 3001)));
    let window = world.window::<u64>("marks", 1).open()?;
    for other in 0..rank.size() {
        window.accumulate(window.part(other).await?, &[1 << id], Sum).await?;
    }
    window.fence().await?;
    assert_eq!(window.get(window.local()).await?, [(1 << size) - 1]);
    let near = rank.traffic().into_iter().filter(|way| way.lane == Lane::Shm && way.peer != rank.id());
    println!("shares memory with {:?}", near.map(|way| way.peer).collect::<std::collections::BTreeSet<_>>());
    Ok(())
}

fn with(mut program: Command, variables: &[(&str, &str)]) -> Command {
    program.envs(variables.iter().copied());
    program
}

/// Two ranks to a host. Returns what they logged.
fn finish(ranks: Vec<Running>) -> Vec<String> {
    let size = ranks.len();
    let check = |(id, rank): (usize, Running)| {
        let ended = rank.finish();
        let log = ended.err.clone();
        assert!(ended.succeeded().contains(&format!("shares memory with {{{}}}", (id + size / 2) % size)));
        log
    };
    ranks.into_iter().enumerate().map(check).collect()
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_route_is_found_despite_a_shared_bridge_address_and_names_on_loopback() {
    let (rank, mut hosts) = (as_rank(everything), Hosts::apart("routes", 3));
    for host in 0..3 {
        hosts.shell(host, "ip link add name bridge0 type veth peer name container");
        hosts.configure(host, "bridge0", "172.17.0.1/16");
        hosts.resolve(host, &format!("127.0.1.1 node{host}\n{}", ["", "192.0.2.1 node0", "198.51.100.1 node0"][host]));
    }
    // Each pair has a network of its own, so the address that rank 0 sees is of no use to the others.
    hosts.wire("one", [0, 1], "192.0.2.#/24");
    hosts.wire("two", [0, 2], "198.51.100.#/24");
    hosts.wire("three", [1, 2], "203.0.113.#/24");
    hosts.root = "node0:29500".into();
    let logs = finish(hosts.start(6, || with(rank(), &[("CONGA_LOG", "info"), ("CONGA_PORTS", "40000-40011")])));
    assert!(logs[1].contains("reaches the host of rank") && logs[1].contains("at 203.0.113.3"), "{}", logs[1]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn ipv6_works_and_so_does_a_name_that_appears_late_as_in_an_indexed_job() {
    let (rank, mut hosts) = (as_rank(everything), Hosts::apart("six", 2));
    hosts.wire("wire", [0, 1], "2001:db8::#/64");
    hosts.root = "[2001:db8::1]:29500".into();
    finish(hosts.start(4, &rank));

    hosts.root = "job-0.service:29500".into();
    let pod = |id: usize| with(rank(), &[("CONGA_RANK", ""), ("JOB_COMPLETION_INDEX", &id.to_string())]);
    let pods = (0..4).map(|id| hosts.rank(id, 4, pod(id))).collect();
    std::thread::sleep(std::time::Duration::from_secs(1));
    (0..2).for_each(|host| hosts.resolve(host, "2001:db8::1 job-0.service"));
    finish(pods);
}

#[test]
#[ignore = "needs root and iproute2"]
fn listening_and_data_keep_to_the_chosen_interface() {
    let (rank, hosts) = (as_rank(everything), Hosts::new("chosen"));
    hosts.wire("fast", [0, 1], "198.51.100.#/24");
    // Such a host drops what arrives on one network from an address on another.
    (0..2).for_each(|host| drop(hosts.shell(host, "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")));
    let chosen = || with(rank(), &[("CONGA_INTERFACE", "fast"), ("CONGA_MEASURE", "off")]);
    let mut ranks: Vec<_> = (0..3).map(|id| hosts.rank(id, 4, chosen())).collect();
    let listening = |host| hosts.shell(host, "ss -Hltun | awk '{ print $1, $5 }'");
    eventually("rank 1 has dialled", || {
        listening(1).contains("udp 192.0.2.2:") && listening(0).contains("tcp 192.0.2.1:")
    });
    let elsewhere = |host| listening(host).lines().filter(|line| !line.contains(" 198.51.100.")).count();
    // Each dialler has one socket on the root's network, which takes no calls, and the root has its two.
    eventually("only those are elsewhere", || (elsewhere(0), elsewhere(1)) == (3, 1));
    assert_eq!(listening(0).matches(" 192.0.2.1:29500").count(), 2);
    assert_eq!(listening(0).matches(" 192.0.2.1:").count(), 3);
    ranks.push(hosts.rank(3, 4, chosen()));
    finish(ranks);
    let sent =
        |wire| hosts.shell(1, &format!("cat /sys/class/net/{wire}/statistics/tx_bytes")).trim().parse::<u64>().unwrap();
    assert!(sent("fast") > 1 << 20 && sent("wire") < 200 << 10, "{} and {}", sent("fast"), sent("wire"));
}

#[test]
#[ignore = "needs root and iproute2"]
fn rank_0_alone_may_be_told_that_it_is_at_localhost() {
    let hosts = Hosts::new("kubeflow");
    let pod = |id: usize| {
        let master = if id == 0 { "localhost" } else { "192.0.2.1" };
        let place = [("RANK", &*id.to_string()), ("WORLD_SIZE", "3"), ("MASTER_ADDR", master)]
            .map(|(name, value)| (name, value.to_owned()));
        Running::start(hosts.on(id % 2, example("hello")).envs(place).env("CONGA_KEY", "a key of sixteen or more"))
    };
    for rank in [0, 1, 2].map(pod) {
        assert!(rank.finish().succeeded().ends_with("all count 303\n"));
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_firewall_is_passed_on_its_open_ports_and_otherwise_named() {
    let (rank, hosts) = (as_rank(everything), Hosts::new("wall"));
    (0..2).for_each(|host| hosts.block(host, "meta l4proto udp udp dport != { 29500, 40000-40009 }"));
    finish(hosts.start(4, || with(rank(), &[("CONGA_PORTS", "40000-40009")])));
    hosts
        .rank(0, 2, with(rank(), &[("CONGA_PORTS", "40000-40000")]))
        .finish()
        .failed_with(&["CONGA_PORTS", "no UDP port"]);

    let mut ranks = hosts.start(2, &rank);
    ranks.remove(1).finish().failed_with(&["answers over TCP, so UDP is blocked"]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_job_that_forms_but_cannot_send_says_why() {
    let (rank, hosts) = (as_rank(everything), Hosts::new("formed"));
    let fail = |variable| {
        let ranks = hosts.start(2, || with(rank(), &[("CONGA_TIMEOUT", "1s"), variable]));
        ranks.into_iter().rev().for_each(|rank| rank.finish().failed_with(&["a firewall blocks UDP", "CONGA_PORTS"]));
    };
    for host in 0..2 {
        hosts.shell(host, "ip link add name unplugged type veth peer name loose");
        hosts.configure(host, "unplugged", "198.51.100.#/24");
        hosts.shell(host, "ip link set loose up");
    }
    fail(("CONGA_INTERFACE", "unplugged"));
    // Sets, since nftables 1.0.6 merges two plain inequalities into a wrong one.
    (0..2).for_each(|host| hosts.block(host, "udp dport != { 1, 29500 } udp sport != { 1, 29500 }"));
    fail(("CONGA_INTERFACE", ""));
}

#[test]
#[ignore = "needs root, iproute2 and python3"]
fn results_are_exact_with_loss_and_delay_at_either_mtu() {
    let rank = as_rank(everything);
    for (mtu, delay, loss) in [(1280, "0", "0.02"), (9000, "0", "0.02"), (1280, "0.02", "0"), (9000, "0.02", "0.02")] {
        let hosts = Hosts::apart("lossy", 2);
        let mut wire = Running::start(hosts.on(0, "python3").arg(tool("impair.py")).args([delay, loss]));
        wire.line("ready");
        hosts.shell(0, &format!("ip link set near mtu {mtu}; ip link set far mtu {mtu} netns {}", hosts.name(1)));
        hosts.configure(0, "near", "192.0.2.#/24");
        hosts.configure(1, "far", "192.0.2.#/24");
        for lanes in ["shm,quic", "shm,quic,tls"] {
            finish(hosts.start(4, || with(rank(), &[("CONGA_LANES", lanes)])));
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn hierarchies_are_chosen_between_hosts() {
    let hosts = Hosts::new("tiers");
    let explain = || with(conga(&["explain"]), &[("CONGA_MEASURE", "off")]);
    let outputs: Vec<_> = hosts.start(4, explain).into_iter().map(|rank| rank.finish().succeeded()).collect();
    let is_chosen = |line: &str| line.starts_with("allreduce") && line.contains("hierarch");
    assert!(outputs[0].lines().any(is_chosen), "{}", outputs[0]);
}

#[test]
#[ignore = "needs root and user namespaces"]
fn containers_fall_back_and_keep_working() {
    // A process can name no other in a namespace of its own, so `process_vm_readv` fails.
    let contained = || {
        let mut container = command("unshare");
        container.args(["--user", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec"]);
        container.args([r#"mount -t tmpfs -o size=4k none /dev/shm; exec "$0" doctor"#, env!("CARGO_BIN_EXE_conga")]);
        container
    };
    let job = ByHand::new();
    let ranks: Vec<_> = (0..3).map(|id| Running::start(&mut job.rank(contained(), id, 3))).collect();
    let reports: Vec<_> = ranks.into_iter().map(|rank| rank.finish().succeeded()).collect();
    assert!(
        reports[0].contains("rank 1: shm") && reports[0].contains("may not read each other's heaps"),
        "{}",
        reports[0]
    );
    assert_eq!(reports[0].matches("are exact").count(), 2);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn doctor_names_a_link_that_drops_long_packets() {
    let hosts = Hosts::new("doctor");
    (0..2).for_each(|host| hosts.segment(host));
    (0..2).for_each(|host| hosts.block(host, "meta length > 1400"));
    let ranks = hosts.start(2, || with(conga(&["doctor"]), &[("CONGA_LANES", "tls"), ("CONGA_TIMEOUT", "10m")]));
    let ended: Vec<_> = ranks.into_iter().map(Running::finish).collect();
    assert!(ended.iter().all(|rank| rank.code == Some(1)), "{ended:?}");
    assert!(ended.iter().any(|rank| rank.err.contains("between rank 0 and rank 1 did not finish")), "{ended:?}");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn doctor_names_a_bad_link_that_rank_0_is_not_on() {
    let hosts = Hosts::apart("doctor-pairs", 3);
    hosts.shell(0, "ip link add name wire type bridge");
    for host in [1, 2] {
        let pair = format!("ip link add name port{host} type veth peer name wire netns {}", hosts.name(host));
        hosts.shell(0, &format!("{pair}; ip link set port{host} master wire up"));
    }
    (0..3).for_each(|host| hosts.configure(host, "wire", "192.0.2.#/24"));
    hosts.segment(1);
    hosts.block(2, "ip saddr 192.0.2.2 meta length > 1400");
    let ranks = hosts.start(3, || with(conga(&["doctor"]), &[("CONGA_LANES", "tls")]));
    let ended: Vec<_> = ranks.into_iter().map(Running::finish).collect();
    assert!(ended.iter().all(|rank| rank.code == Some(1)), "{ended:?}");
    assert!(ended.iter().any(|rank| rank.err.contains("between rank 1 and rank 2 did not finish")), "{ended:?}");
}

#[test]
#[ignore = "needs root and iproute2"]
fn clones_of_one_machine_are_two_hosts() {
    let rank = as_rank(async |rank: Rank| {
        assert_eq!(rank.local_id(), rank.id() / 2);
        everything(rank).await
    });
    // Namespaces share their boot id already. This gives them one inode too.
    let clone = || {
        let script = r#"mount -t tmpfs none /proc; mkdir -p /proc/sys/kernel/random /proc/thread-self/ns
            echo one >/proc/sys/kernel/random/boot_id; ln -s /etc/passwd /proc/thread-self/ns/net; exec "$0" "$@""#;
        let (mut shell, rank) = (command("sh"), rank());
        shell.args(["-ec", script]).arg(rank.get_program()).args(rank.get_args());
        shell
    };
    let hosts = Hosts::new("clones");
    finish(hosts.start(4, clone));
    // As behind NAT, their interfaces no longer show the addresses that tell them apart.
    for host in 0..2 {
        let own = format!("192.0.2.{}", host + 1);
        let routes = format!("ip route add local {own} dev lo; ip route add 192.0.2.0/24 dev wire src {own}");
        hosts.shell(host, &format!("ip address flush dev wire; {routes}"));
    }
    finish(hosts.start(4, clone));
}

#[test]
#[ignore = "needs root and cgroup namespaces"]
fn a_cpu_quota_counts_as_fewer_cpus() {
    let rank = as_rank(async |rank: Rank| {
        println!("ranks per CPU: {}", conga::__private::node(&rank).peers[0].crowding);
        Ok(())
    });
    // The files of both versions, which set nothing.
    let script = r#"mount -t tmpfs none /sys/fs/cgroup; (cd /sys/fs/cgroup; mkdir cpu; : >cgroup.controllers
        echo 1000 1000 >cpu.max; echo 1000 | tee cpu/cpu.cfs_quota_us >cpu/cpu.cfs_period_us); exec "$0" "$@""#;
    let (mut container, job) = (command("unshare"), launched(3, "shm", rank()));
    container.args(["--cgroup", "--mount", "sh", "-ec", script]).arg(job.get_program()).args(job.get_args());
    assert!(run(container.env("CONGA_BIND", "on")).succeeded().contains("ranks per CPU: 3\n"));
}
