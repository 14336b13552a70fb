//! After a reset, a partition or a death, at most one side commits.

use std::process::Command;
use std::time::Duration;

use conga::prelude::*;
use rustix::process::Signal;

use crate::namespaces::Hosts;
use crate::support::*;

/// Commits steps until a member is lost, says who is left, and then does as `THEN` says.
async fn until_a_loss(rank: Rank) -> conga::Result<()> {
    let mut group = rank.world().clone();
    let mut is_first = true;
    while group.size() == rank.size() {
        let sums = group.commit(async |group| group.all_reduce(vec![1 << rank.id(); 100_003], Sum).await).await?;
        assert!(sums.iter().all(|sum| *sum == group.ids().map(|id| 1 << id).sum::<u32>()));
        if std::mem::take(&mut is_first) {
            println!("under way");
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    println!("committed with {:?}", group.ids().collect::<Vec<_>>());
    println!("because {}", rank.world().barrier().await.unwrap_err());
    if std::env::var_os("THEN").is_some_and(|then| then == "die") {
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    }
    Ok(())
}

fn with(mut rank: Command, variables: &[(&str, &str)]) -> Command {
    rank.envs(variables.iter().copied());
    rank
}

fn under_way(mut ranks: Vec<Running>) -> Vec<Running> {
    ranks.iter_mut().for_each(|rank| drop(rank.line("under way")));
    ranks
}

#[track_caller]
fn lacks_a_quorum(rank: Running) {
    let ended = rank.finish();
    ended.failed_with(&["no quorum"]);
    assert!(!ended.out.contains("committed"), "{ended:#?}");
}

#[test]
fn a_rank_that_resumes_does_not_repeat_a_step_that_its_dead_neighbours_committed() {
    let rank = as_rank(until_a_loss);
    for (lane, size) in [("shm", 2), ("quic", 3)] {
        let job = ByHand::new();
        let variables = [("CONGA_LANES", lane), ("CONGA_TIMEOUT", "2s"), ("THEN", "die")];
        let start = |id| Running::start(&mut with(job.rank(rank(), id, size), &variables));
        let mut ranks = under_way((0..size).map(start).collect());
        let stopped = ranks.pop().unwrap();
        stopped.signal(Signal::STOP);
        let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.finish().out).collect();
        assert!(outputs.iter().any(|out| out.contains("committed with [0")), "{outputs:?}");
        stopped.signal(Signal::CONT);
        lacks_a_quorum(stopped);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_neighbour_that_is_cut_off_does_not_repeat_a_step_that_the_dead_one_committed() {
    let (rank, mut host) = (as_rank(until_a_loss), Hosts::apart("neighbours", 1));
    host.root = "127.0.0.1:29500".into();
    // Rank 1 sees the death before it could have missed rank 0 in any other way.
    let start = |(id, timeout)| {
        host.rank(id, 2, with(rank(), &[("CONGA_LANES", "quic"), ("CONGA_TIMEOUT", timeout), ("THEN", "die")]))
    };
    let mut ranks = under_way([(0, "2s"), (1, "off")].map(start).into());
    host.filter(0, "meta l4proto udp drop");
    assert!(ranks.remove(0).finish().out.contains("committed with [0]"));
    lacks_a_quorum(ranks.remove(0));
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn lasting_resets_are_no_death_and_only_one_side_goes_on() {
    let rank = as_rank(until_a_loss);
    // With QUIC among its lanes, the link would go on.
    for lanes in ["tls", "tcp"] {
        let hosts = Hosts::new("reset");
        let mut ranks = under_way(hosts.start(2, || with(rank(), &[("CONGA_LANES", lanes), ("CONGA_TIMEOUT", "2s")])));
        (0..2).for_each(|host| hosts.filter(host, "meta l4proto tcp tcp flags & rst == 0 reject with tcp reset"));
        let out = ranks.remove(0).finish().succeeded();
        assert!(out.contains("committed with [0]") && out.contains("rank 1 is unreachable"), "{out}");
        lacks_a_quorum(ranks.remove(0));
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_killed_rank_loses_its_vote_on_every_host_only_if_a_neighbour_saw_it_end() {
    let (rank, hosts) = (as_rank(until_a_loss), Hosts::new("witness"));
    // With no timeout, only rank 2's word can tell rank 1 of this death.
    let mut ranks = under_way(hosts.start(3, || with(rank(), &[("CONGA_TIMEOUT", "off")])));
    ranks.remove(0).signal(Signal::KILL);
    for survivor in ranks {
        let out = survivor.finish().succeeded();
        assert!(out.contains("committed with [1, 2]") && out.contains("rank 0 died\n"), "{out}");
    }
    let mut ranks = under_way(hosts.start(2, rank));
    ranks.remove(0).signal(Signal::KILL);
    lacks_a_quorum(ranks.remove(0));
}
