//! Ranks that die, GPUs that break or run out, and loans that are taken back.

use std::time::{Duration, Instant};

use conga::prelude::*;
use conga::{Error, Revocation};
use rustix::process::{Signal, getpid, kill_process};

use crate::buffers::*;
use crate::common::assert_says;
use crate::stand_in::{self, *};
use crate::support::*;

/// Rank 2 dies while its GPU owes the others work. The survivors go on, and let go of its memory.
async fn outlive_a_death(rank: Rank) -> conga::Result<()> {
    let mut buffer = rank.world().all_reduce(Kind::Own.holding(&rank, &values(rank.id(), 100_003)).await?, Sum).await?;
    rank.world().agree(true).await?;
    stand_in::set(c"STALLED", usize::from(rank.id() == 2));
    let error = loop {
        let call = rank.world().all_reduce(buffer, Max);
        if rank.id() == 2 {
            tokio::time::sleep(Duration::from_millis(50)).await;
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        match call.await {
            Ok(result) => buffer = result,
            Err(error) => break error,
        }
    };
    let lost = Instant::now();
    assert_says(error, &["rank 2"]);
    // Asking for too much empties the pools, so only the dead rank's memory could stay mapped.
    let device = rank.device().await?;
    while stand_in::get(c"MAPPED") + stand_in::get(c"USED") > 0 {
        assert!(device.alloc::<u8>(1 << 46).await.is_err());
        assert!(lost.elapsed().as_secs() < 120, "memory stays mapped");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let survivors = rank.world().shrink().await?;
    checked_sum(&rank, &survivors, Kind::Foreign, 100_003).await?;
    println!("survived");
    Ok(())
}

#[test]
fn survivors_go_on_and_unmap_a_killed_ranks_memory() {
    let rank = as_rank(outlive_a_death);
    for setting in [MAPPED, APART, NETWORK] {
        let job = ByHand::new();
        let start = |id| Some(Running::start(apply(setting, &mut job.rank(rank(), id, 8))?));
        let Some(ranks) = Option::<Vec<_>>::from_iter((0..8).map(start)) else { return };
        for (id, rank) in ranks.into_iter().map(Running::finish).enumerate() {
            assert!(id == 2 || rank.succeeded().contains("survived"));
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn eight_hosts_of_eight_gpus_survive_a_killed_rank() {
    let rank = as_rank(outlive_a_death);
    for setting in [MAPPED, APART] {
        for (id, rank) in crate::collectives::on_a_cluster(setting, &rank).into_iter().enumerate() {
            assert!(id == 2 || rank.succeeded().contains("survived"));
        }
    }
}

#[test]
fn running_out_at_any_allocation_fails_every_rank_and_hangs_none() {
    job!(3, [MAPPED, APART, NETWORK], async |rank: Rank| {
        for allowed in 0.. {
            let (group, buffer) =
                (rank.world().split(0, 0).await?, Kind::Foreign.holding(&rank, &values(rank.id(), 100_001)).await?);
            // Asking for too much empties the pools.
            assert!(rank.device().await?.alloc::<u8>(1 << 46).await.is_err());
            stand_in::set(c"ALLOCATIONS_LEFT", if rank.id() == 1 { allowed } else { usize::MAX });
            let outcome = group.all_reduce(buffer, Sum).await;
            match &outcome {
                Ok(sum) => assert!(sum.read() == sums(0..3, 100_001)),
                Err(
                    Error::OutOfMemory { failure }
                    | Error::Collective { cause: Revocation::OutOfMemory { failure }, .. },
                ) => {
                    assert_eq!(failure.domain.rank, 1);
                }
                Err(other) => panic!("{other}"),
            }
            let is_over = rank.world().agree(outcome.is_ok()).await?.all;
            stand_in::set(c"ALLOCATIONS_LEFT", usize::MAX);
            if is_over {
                assert!(allowed > 0);
                break;
            }
        }
        Ok(())
    });
}

#[test]
fn a_gpu_that_breaks_fails_collectives_sends_and_puts_at_both_ends() {
    let settings =
        [MAPPED, APART, NETWORK].into_iter().flat_map(|each| [0, 1].map(|faulty| format!("{each} FAULTY={faulty}")));
    job!(2, Vec::from_iter(settings).iter(), async |rank: Rank| {
        let (world, device, mut buffers) = (rank.world(), rank.device().await?, Vec::new());
        let window = world.window::<u32>("numbers", 200_001).open_on(&device).await?;
        for _ in 0..3 {
            buffers.push(Kind::Foreign.holding(&rank, &values(rank.id(), 200_001)).await?);
        }
        let (group, mut next) = (world.split(0, 0).await?, || buffers.pop().unwrap());
        stand_in::set(c"BROKEN", usize::from(stand_in::get(c"FAULTY") == rank.id()));
        world.barrier().await?;
        assert_says(group.all_reduce(next(), Sum).await.unwrap_err(), &["illegal instruction"]);
        if rank.id() == 0 {
            assert_says(world.send(next(), 1, 0).await.unwrap_err(), &["illegal instruction"]);
            assert_says(window.put_from(window.part(1).await?, next()).await.unwrap_err(), &["illegal instruction"]);
        } else {
            assert!(world.recv(next(), 0, 0).await.is_err());
        }
        world.barrier().await
    });
}

#[test]
fn a_gpu_that_reads_a_loan_after_it_was_taken_back_fails_its_call() {
    job!(2, ["KIND=0", "KIND=1"], async |rank: Rank| {
        let (world, group, device) = (rank.world(), rank.world().split(0, 0).await?, rank.device().await?);
        let (queue, mut buffer) = (device.queue(device.stream()).await?, device.alloc::<u32>(100_001).await?);
        stand_in::set(c"STALLS_ON_MAPPING", rank.id());
        let (give_up, given_up) = futures::channel::oneshot::channel::<()>();
        let call = queue.enqueue([&mut buffer], |[buffer]| {
            use futures::{FutureExt, TryFutureExt};
            let call = match (stand_in::get(c"KIND"), rank.id()) {
                (0, _) => group.broadcast(buffer, 0).map_ok(drop).boxed(),
                (_, 0) => group.send(buffer, 1, 0).map_ok(drop).boxed(),
                _ => group.recv(buffer, 0, 0).map_ok(drop).boxed(),
            };
            futures::future::select(call, given_up.map(|_| Ok(()))).map(|ended| ended.factor_first().0)
        })?;
        until("the reader has mapped it", || rank.id() == 0 || stand_in::get(c"MAPS") > 0).await;
        world.barrier().await?;
        if rank.id() == 0 {
            drop(give_up);
            call.await?;
            buffer.copy_from_slice(&values(5, 100_001))?;
            return world.barrier().await;
        }
        world.barrier().await?;
        stand_in::set(c"STALLED", 0);
        assert_says(call.await.unwrap_err(), &["rank 0 cancelled"]);
        Ok(())
    });
}
