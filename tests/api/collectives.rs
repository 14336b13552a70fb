//! Collectives against serial answers. `conga doctor`, in the process tests, covers every type with every op.

use conga::prelude::*;
use conga::{Config, Lane, bf16, f16};
use futures::TryFutureExt;
use futures::future::Either;

use crate::on_each_lane;

fn value(rank: usize, index: usize) -> u64 {
    ((rank as u64) << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn values(rank: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| value(rank, index)).collect()
}

fn sums(ranks: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (0..ranks).fold(0u64, |sum, rank| sum.wrapping_add(value(rank, index)))).collect()
}

async fn check_all(rank: &Rank, len: usize, root: usize) -> conga::Result<()> {
    let (world, mine, ranks) = (rank.world(), values(rank.id(), len), rank.size());
    let mut shared = rank.alloc(len)?;
    shared.copy_from_slice(&mine);
    // All are outstanding at once, and only some ranks' buffers are shared.
    let (reduced, mixed, spread, gathered, ()) = futures::try_join!(
        world.all_reduce(mine.clone(), Sum),
        match rank.id() % 2 {
            0 => Either::Left(world.all_reduce(shared, Sum).map_ok(|shared| shared.to_vec())),
            _ => Either::Right(world.all_reduce(mine.clone(), Sum)),
        },
        world.broadcast(mine.clone().into_boxed_slice(), root),
        world.all_gather(mine.clone()),
        world.barrier(),
    )?;
    assert!(reduced == sums(ranks, len) && mixed == reduced, "allreduce of {len} on {ranks}");
    assert!(*spread == values(root, len), "broadcast of {len} on {ranks}");
    assert!(gathered.into_iter().eq((0..ranks).flat_map(|rank| values(rank, len))), "allgather of {len} on {ranks}");
    Ok(())
}

#[test]
fn the_chosen_algorithms_are_exact_at_awkward_lengths_and_rank_counts() {
    let configs: Vec<_> = crate::lanes().chain(crate::protocols()).collect();
    for (config, ranks) in configs.iter().flat_map(|config| [1, 2, 5].map(|ranks| (config, ranks))) {
        let job = config.clone().local(ranks, async move |rank| {
            let mut random = fastrand::Rng::with_seed(ranks as u64);
            for len in [0, 1, ranks - 1, ranks + 1, 1023, 1025, 9001, 32_769, 150_001 + random.usize(..200_000)] {
                check_all(&rank, len, random.usize(..ranks)).await?;
            }
            Ok(())
        });
        job.unwrap_or_else(|error| panic!("{ranks} ranks with {config:?}: {error}"));
    }
}

#[test]
fn rings_are_exact_in_shared_memory() {
    let job = conga::local(17, async |rank| {
        check_all(&rank, 3, 16).await?;
        check_all(&rank, 40_003, 5).await?;
        let ring = rank.world().with_algorithm(&conga::Algorithm::named("ring"));
        assert!(ring.all_reduce(values(rank.id(), 2_300_001), Sum).await? == sums(17, 2_300_001));
        Ok(())
    });
    job.unwrap();
}

#[test]
fn large_random_counts_are_exact() {
    on_each_lane(3, async |rank| {
        let len = 3 * fastrand::Rng::with_seed(4).usize((1 << 20) / 3..(4 << 20) / 3);
        let (mine, sums) = (values(rank.id(), len), sums(3, len));
        assert!(rank.world().reduce_scatter(mine.clone(), Sum).await? == sums.chunks(len / 3).nth(rank.id()).unwrap());
        assert!(rank.world().all_reduce(mine, Sum).await? == sums);
        Ok(())
    });
}

#[test]
fn halves_keep_partial_sums_in_f32() {
    on_each_lane(5, async |rank| {
        for len in [3, 100_001] {
            // Adding the ones to the large value one at a time would round each of them away.
            let id = rank.id();
            let mine = |large: f32| (0..len).map(move |index| if index % 5 == id { large } else { 1.0 });
            let sums = rank.world().all_reduce(mine(256.0).map(bf16::from_f32).collect::<Vec<_>>(), Sum).await?;
            assert!(sums.iter().all(|sum| sum.to_f32() == 260.0));
            let sums = rank.world().all_reduce(mine(2048.0).map(f16::from_f32).collect::<Vec<_>>(), Sum).await?;
            assert!(sums.iter().all(|sum| sum.to_f32() == 2052.0));
        }
        Ok(())
    });
}

#[test]
fn all_ranks_get_the_same_bits_of_inexact_sums() {
    on_each_lane(7, async |rank| {
        for len in [100, 50_001] {
            let mut random = fastrand::Rng::with_seed(rank.id() as u64);
            let mine: Vec<f32> = (0..len).map(|_| (random.f32() - 0.5) * 10f32.powi(random.i32(-8..8))).collect();
            let bits: Vec<u32> = rank.world().all_reduce(mine, Sum).await?.into_iter().map(f32::to_bits).collect();
            assert!(rank.world().all_gather(bits.clone()).await?.chunks(len).all(|theirs| theirs == bits));
        }
        Ok(())
    });
}

#[test]
fn nan_and_signed_zero_follow_the_promises() {
    for ranks in [1, 3] {
        on_each_lane(ranks, async move |rank| {
            let last = rank.id() == ranks - 1;
            let mine = if last { [f32::from_bits(0xffc1_2345), -0.0, 0.0] } else { [1.0, 0.0, -0.0] };
            let (zero, negative) = (0, 1 << 31);
            let least = rank.world().all_reduce(mine, Min).await?.map(f32::to_bits);
            let greatest = rank.world().all_reduce(mine, Max).await?.map(f32::to_bits);
            assert_eq!((least[0], least[1], greatest[0], greatest[2]), (0x7fc0_0000, negative, 0x7fc0_0000, zero));
            assert_eq!(rank.world().broadcast(mine, ranks - 1).await?[0].to_bits(), 0xffc1_2345);
            Ok(())
        });
    }
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    for lane in [Lane::Shm, Lane::Quic] {
        let entered = AtomicUsize::new(0);
        let job = Config::new().lanes([lane]).local(5, async move |rank| {
            for round in 1..=200 {
                entered.fetch_add(1, SeqCst);
                rank.world().barrier().await?;
                assert!(entered.load(SeqCst) >= 5 * round);
            }
            Ok(())
        });
        job.unwrap();
    }
}

#[test]
fn a_root_that_runs_far_ahead_is_held_back_without_harm() {
    on_each_lane(3, async |rank| {
        if rank.id() == 2 {
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        }
        for turn in 0..10_000 {
            assert_eq!(rank.world().broadcast([turn + rank.id() as u32], 0).await?, [turn]);
        }
        Ok(())
    });
}

#[test]
fn a_finished_call_does_not_need_its_rank_any_more() {
    let all_done = std::sync::Arc::new(std::sync::Barrier::new(3));
    on_each_lane(3, async move |rank| {
        for len in [1, 1000, 500_000] {
            assert_eq!(rank.world().all_reduce(vec![1u32; len], Sum).await?[0], 3);
            // Blocks the thread, as a computation would.
            all_done.wait();
        }
        Ok(())
    });
}
