//! The lanes, latency and bandwidth from rank 0 to a neighbour and to other hosts, and whether those reach each other.

use std::time::Duration;

use conga::Lane;
use conga::prelude::*;

use super::host::finding;
use super::watchdog::{STEP_TIME, Watchdog};
use crate::case::Fallible;
use crate::case::method::Timing;

const MOST_HOSTS: usize = 32;
const BULK_BYTES: usize = 4 << 20;
/// A link that drops long packets must not pass. It recovers with shorter ones, but only after two stalls of 4 s.
const TRIP_TIME: Duration = Duration::from_secs(7);

/// Does nothing on any rank but these two.
async fn round_trip(world: &Group, [first, second]: [usize; 2], mut buffer: Vec<u8>) -> Fallible<Vec<u8>> {
    for (from, to) in [(first, second), (second, first)] {
        if world.rank() == from {
            buffer = world.send(buffer, to, 0).await?;
        } else if world.rank() == to {
            buffer = world.recv(buffer, Some(from), Some(0)).await?.0;
        }
    }
    Ok(buffer)
}

/// Half a round trip.
async fn one_way(rank: &Rank, other: usize, bytes: usize, watchdog: &Watchdog) -> Fallible<f64> {
    let (world, mut buffer) = (rank.world(), vec![0u8; bytes]);
    let what = format!("a round trip of {bytes} bytes between rank 0 and rank {other}");
    // The other ranks wait for all of the trips.
    let own_time = if bytes == BULK_BYTES { TRIP_TIME } else { STEP_TIME };
    let time = if [0, other].contains(&rank.id()) { own_time } else { 20 * STEP_TIME };
    watchdog.step(&what, time);
    let mut timing = Timing::new(world);
    while timing.again().await? {
        // Short trips are too many, and too quick, to report one by one.
        if bytes == BULK_BYTES {
            watchdog.step(&what, time);
        }
        buffer = round_trip(world, [0, other], buffer).await?;
    }
    Ok(timing.microseconds() / 2.0)
}

/// One trip between every two of these ranks. A collective that stalled on a bad link could not say which it is.
async fn among(rank: &Rank, ranks: &[usize], watchdog: &Watchdog) -> Fallible<()> {
    let (world, place) = (rank.world(), ranks.iter().position(|id| *id == rank.id()));
    for round in 1..ranks.len().next_power_of_two() {
        if let Some(&other) = place.and_then(|place| ranks.get(place ^ round)) {
            let pair @ [first, second] = [rank.id().min(other), rank.id().max(other)];
            watchdog
                .step(format!("a round trip of {BULK_BYTES} bytes between rank {first} and rank {second}"), TRIP_TIME);
            round_trip(world, pair, vec![0; BULK_BYTES]).await?;
        }
        // So that no rank times a trip whose other end is still busy.
        watchdog.step("the round trips between other hosts", 20 * STEP_TIME);
        world.barrier().await?;
    }
    Ok(())
}

pub async fn check(rank: &Rank, watchdog: &Watchdog) -> Fallible<()> {
    let node = conga::__private::node(rank);
    let (peers, root) = (&node.peers, &node.peers[0]);
    let is_first = |id: &usize| peers[*id].local_rank == u32::from(peers[*id].host == 0);
    let others: Vec<_> = (1..rank.size()).filter(is_first).take(MOST_HOSTS).collect();
    for &other in &others {
        let (latency, bulk) =
            (one_way(rank, other, 8, watchdog).await?, one_way(rank, other, BULK_BYTES, watchdog).await?);
        let Some(table) = node.peer(other)?.table().filter(|_| rank.id() == 0) else { continue };
        let (lanes, member) = (table.lanes.iter().map(|each| each.lane), &peers[other]);
        let fix = if table.lanes[0].maps_memory {
            (!table.lanes[0].reads_heap && !conga_sys::IS_PORTABLE).then_some(
                "ranks may not read each other's heaps, so large buffers are copied twice: \
                 `sysctl -w kernel.yama.ptrace_scope=0`, or give the container CAP_SYS_PTRACE",
            )
        } else if root.shares_memory_with(member) {
            Some("no shared memory between ranks of one host: let them reach each other's Unix sockets")
        } else {
            let is_missing = |lane: Lane| lanes.clone().all(|open| open != lane);
            root.network_to(member)
                .any(is_missing)
                .then_some("TCP did not connect: open the ports of CONGA_PORTS to it")
        };
        let (names, speed) = (lanes.map(|lane| lane.to_string()).collect::<Vec<_>>(), BULK_BYTES as f64 / bulk / 1e3);
        let fact = format!("{}, {latency:.1} µs one way, {speed:.2} GB/s", names.join(" and "));
        say!("{}", finding(&format!("rank 0 to rank {other}"), fact, fix.map(Into::into)));
    }
    among(rank, &others, watchdog).await
}

/// The first rank of each host reports on it.
pub async fn hosts(rank: &Rank) -> Fallible<()> {
    let node = conga::__private::node(rank);
    let mut report = String::new();
    if rank.local_id() == 0 {
        let crowding = node.peers[rank.id()].crowding;
        let fix = (crowding > 1)
            .then(|| "start fewer ranks here, bind them to different CPUs, or raise the CPU quota".into());
        report = format!(
            "{}\n{}\n",
            super::host::report(rank.size(), &node.settings),
            finding("ranks per CPU", crowding, fix)
        );
    }
    crate::output::write(&rank.world().gather_messages(&report, 0).await?.concat());
    Ok(())
}
