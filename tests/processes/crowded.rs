//! Far more ranks than cores, all opening links at once. A busy rank is not silent.

use conga::prelude::*;

use crate::namespaces::Hosts;
use crate::support::*;

const RANKS: usize = 64;
const BLOCK: usize = 4096;

async fn all_to_all(rank: Rank) -> conga::Result<()> {
    let (world, id) = (rank.world().with_algorithm(&conga::Algorithm::named("pairwise")), rank.id());
    let value = |from: usize, index: usize| (index * RANKS + from) as u32;
    let got = world.all_to_all((0..RANKS * BLOCK).map(|index| value(id, index)).collect::<Vec<_>>()).await?;
    assert!(got.into_iter().eq((0..RANKS * BLOCK).map(|index| value(index / BLOCK, id * BLOCK + index % BLOCK))));
    Ok(())
}

/// The processes that this thread starts inherit them.
fn keep_to_two_cores() {
    let mut two = rustix::thread::CpuSet::new();
    conga_sys::cpus::allowed().into_iter().take(2).for_each(|cpu| two.set(cpu as usize));
    rustix::thread::sched_setaffinity(None, &two).unwrap();
}

#[test]
#[ignore = "overloads the host"]
fn sixty_four_ranks_on_two_cores_finish_over_the_network_lanes() {
    let rank = as_rank(all_to_all);
    keep_to_two_cores();
    run(&mut launched(RANKS, "quic,tls", rank())).succeeded();
}

#[test]
#[ignore = "needs root and iproute2, and overloads the host"]
fn so_do_they_on_two_hosts() {
    let (rank, hosts) = (as_rank(all_to_all), Hosts::new("crowded"));
    keep_to_two_cores();
    let encrypted = || {
        let mut rank = rank();
        rank.env("CONGA_LANES", "quic,tls");
        rank
    };
    hosts.start(RANKS, encrypted).into_iter().for_each(|rank| drop(rank.finish().succeeded()));
}
