//! The second tier: two network namespaces stand for two hosts.

use conga::prelude::*;

use crate::namespaces::Hosts;
use crate::seeing::{events, flights};
use crate::support::*;

#[test]
#[ignore = "needs root and iproute2"]
fn collectives_are_exact_over_shared_memory_and_the_network_together() {
    let hosts = Hosts::new("exact");
    let outputs: Vec<_> =
        hosts.start(5, || conga(&["doctor"])).into_iter().map(|rank| rank.finish().succeeded()).collect();
    assert_eq!(outputs[0].matches("are exact").count(), 2);
}

#[test]
#[ignore = "needs root and iproute2"]
fn neighbours_and_far_ranks_share_a_windows_atomics_and_lock() {
    let rank = as_rank(async |rank: Rank| {
        let atomic = rank.world().window::<f64>("atomic", 1).open()?;
        let locked = rank.world().window::<u64>("locked", 1).locked().open()?;
        let (sum, count) = (atomic.part(0).await?, locked.part(0).await?);
        for _ in 0..500 {
            atomic.accumulate(sum, &[1.0], Sum).issue().await?;
            let guard = locked.lock(0).await?;
            guard.put(count, &[guard.get(count).await?[0] + 1]).issue().await?;
        }
        atomic.flush().await.and(locked.fence().await)?;
        println!(
            "{:?} {:?}\n{}",
            atomic.get(sum).await?,
            locked.lock_shared(0).await?.get(count).await?,
            atomic.describe()
        );
        Ok(())
    });
    let hosts = Hosts::new("windows");
    for (id, rank) in hosts.start(5, rank).into_iter().enumerate() {
        let (out, route) = (rank.finish().succeeded(), ["rank 0: mapped", "rank 0: served"][id % 2]);
        assert!(out.contains("[2500.0] [2500]") && out.contains(route), "{out}");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_cut_link_fails_both_sides() {
    let rank = as_rank(async |rank: Rank| {
        assert_eq!(rank.local_id(), rank.id() / 2);
        loop {
            rank.world().barrier().await?;
            println!("under way");
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    });
    let hosts = Hosts::new("cut");
    let mut ranks = hosts.start(4, rank);
    ranks[0].line("under way");
    hosts.shell(1, "ip link set wire down");
    ranks.into_iter().for_each(|rank| rank.finish().failed_with(&["is cut off"]));
}

#[test]
#[ignore = "needs root, iproute2 and time namespaces"]
fn a_timeline_is_on_one_clock_although_the_hosts_are_an_hour_apart() {
    let (hosts, file) = (Hosts::new("clocks"), tempfile::NamedTempFile::new().unwrap());
    let (mut root, mut ahead) = (command(example("hello")), command("unshare"));
    root.env("CONGA_TRACE", file.path());
    ahead.args(["--time", "--monotonic", "3600", "--fork", "--kill-child"]).arg(example("hello"));
    [hosts.rank(0, 2, root), hosts.rank(1, 2, ahead)].into_iter().for_each(|rank| drop(rank.finish().succeeded()));
    assert!(flights(&events(file.path())).iter().all(|flight| flight.abs() < 60e6));
}
