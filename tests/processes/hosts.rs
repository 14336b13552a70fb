//! The second tier: two network namespaces stand for two hosts.

use std::process::Command;

use conga::prelude::*;

use crate::support::*;

/// Two namespaces joined by one link and to nothing else.
struct Hosts([String; 2]);

fn ip(arguments: &str) {
    run(command("ip").args(arguments.split(' '))).succeeded();
}

impl Hosts {
    fn new(test: &str) -> Self {
        let hosts = Self([0, 1].map(|host| format!("conga-{test}-{}-{host}", std::process::id())));
        let [first, second] = &hosts.0;
        hosts.0.iter().for_each(|host| ip(&format!("netns add {host}")));
        ip(&format!("link add wire netns {first} type veth peer name wire netns {second}"));
        for (index, host) in hosts.0.iter().enumerate() {
            ip(&format!("-n {host} address add 192.0.2.{}/24 dev wire", index + 1));
            ip(&format!("-n {host} link set wire up"));
            ip(&format!("-n {host} link set lo up"));
        }
        hosts
    }

    /// Even ranks are on the first host, and odd ones on the second.
    fn start(&self, size: usize, program: impl Fn() -> Command) -> Vec<Running> {
        let mut job = ByHand::new();
        job.root = "192.0.2.1:29500".into();
        let start = |rank: usize| {
            let (program, mut inside) = (program(), command("ip"));
            inside.args(["netns", "exec", &self.0[rank % 2]]).arg(program.get_program()).args(program.get_args());
            Running::start(&mut job.rank(inside, rank, size))
        };
        (0..size).map(start).collect()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|host| drop(run(command("ip").args(["netns", "delete", host]))));
    }
}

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
    ip(&format!("-n {} link set wire down", hosts.0[1]));
    ranks.into_iter().for_each(|rank| rank.finish().failed_with(&["is cut off"]));
}
