//! A small call that a group has made before skips the engine, and falls back on it part of the way through.

use std::time::Duration;

use conga::prelude::*;
use conga::{Algorithm, Config, bf16};

use crate::{assert_says, on_each, on_each_lane};

const REPEATS: usize = 40;

fn value(call: usize, rank: usize, index: usize) -> u64 {
    ((call as u64) << 40 | (rank as u64) << 20 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn values(call: usize, rank: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| value(call, rank, index)).collect()
}

fn sum(call: usize, ranks: usize, index: usize) -> u64 {
    (0..ranks).fold(0, |sum, rank| sum.wrapping_add(value(call, rank, index)))
}

/// Every third call, another rank is later than a replay waits for.
fn dawdle(rank: &Rank, call: usize) {
    if call.is_multiple_of(3) && call / 3 % rank.size() == rank.id() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn repeated_calls_are_exact_whoever_is_late() {
    for ranks in [2, 3, 5] {
        on_each_lane(ranks, async move |rank| {
            let (world, me, len) = (rank.world(), rank.id(), 7);
            for call in 0..REPEATS {
                dawdle(&rank, call);
                let sums = world.all_reduce(values(call, me, len), Sum).await?;
                assert!(sums.into_iter().eq((0..len).map(|index| sum(call, ranks, index))));
                dawdle(&rank, call + 1);
                assert_eq!(world.broadcast(values(call, me, len), 1).await?, values(call, 1, len));
                dawdle(&rank, call + 2);
                let (_, mine) = world.reduce_scatter_into(values(call, me, ranks * len), vec![0; len], Sum).await?;
                assert!(mine.into_iter().eq((0..len).map(|index| sum(call, ranks, me * len + index))));
                let (_, all) = world.all_gather_into(values(call, me, len), vec![0; ranks * len]).await?;
                assert!(all.into_iter().eq((0..ranks).flat_map(|from| values(call, from, len))));
                world.barrier().await?;
            }
            Ok(())
        });
    }
}

#[test]
fn partial_sums_outlast_the_end_of_a_replay() {
    on_each([Config::new()], 5, async |rank| {
        // Sums of these are exact in f32, and would not be in bf16.
        let given = |call: usize, rank: usize, index: usize| ((call * 31 + rank * 57 + index * 13) % 255) as f32;
        for name in ["ring", "recursive-doubling"] {
            let group = rank.world().with_algorithm(&Algorithm::named(name));
            for call in 0..REPEATS {
                dawdle(&rank, call);
                let len = [23, 0][call % 2];
                let mine: Vec<_> = (0..len).map(|index| bf16::from_f32(given(call, rank.id(), index))).collect();
                let exact = |index| bf16::from_f32((0..rank.size()).map(|from| given(call, from, index)).sum());
                assert!(group.all_reduce(mine, Sum).await?.into_iter().eq((0..len).map(exact)), "{name}, call {call}");
            }
        }
        Ok(())
    });
}

#[test]
fn two_familiar_calls_still_mismatch() {
    on_each_lane(2, async |rank| {
        let world = rank.world();
        for _ in 0..3 {
            world.all_reduce([1u64], Sum).await?;
            world.all_reduce([1u64], Max).await?;
        }
        let outcome = match rank.id() {
            0 => world.all_reduce([1u64], Sum).await,
            _ => world.all_reduce([1u64], Max).await,
        };
        assert_says(outcome.unwrap_err(), &["allreduce #7", "sum", "max"]);
        Ok(())
    });
}

#[test]
fn a_rank_that_computes_between_repeats_still_serves_its_timers() {
    on_each_lane(2, async |rank| {
        let world = rank.world();
        for _ in 0..5 {
            world.barrier().await?;
        }
        let timer = tokio::spawn(tokio::time::sleep(Duration::from_millis(1)));
        for _ in 0..16 {
            // The slower rank always finds its piece waiting.
            if rank.id() == 0 {
                std::thread::sleep(Duration::from_millis(12));
            }
            world.barrier().await?;
        }
        assert!(timer.is_finished());
        Ok(())
    });
}
