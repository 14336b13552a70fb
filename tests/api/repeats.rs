//! A small call that a group has made before skips the engine, and falls back on it part of the way through.

use std::time::Duration;

use conga::prelude::*;
use conga::{Algorithm, Config, Lane, UserOp, bf16};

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
fn a_loop_of_exchanges_returns_its_credit_with_its_pieces() {
    const CALLS: usize = 200;
    on_each([Config::new().lanes([Lane::Quic]).measure(false)], 2, async |rank| {
        let (group, len) = (rank.world().with_algorithm(&Algorithm::named("recursive-doubling")), 8191);
        for call in 0..CALLS {
            dawdle(&rank, call);
            let sums = group.all_reduce(values(call, rank.id(), len), Sum).await?;
            assert!(sums.into_iter().eq((0..len).map(|index| sum(call, 2, index))));
        }
        // Refunds of their own would add a frame to every fourth or fifth call.
        let frames: u64 = rank.traffic().iter().map(|way| way.frames_sent).sum();
        assert!((CALLS..CALLS + CALLS / 8).contains(&(frames as usize)), "{frames}");
        Ok(())
    });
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

#[test]
fn repeated_varied_calls_and_users_operations_are_exact_whoever_is_late() {
    on_each_lane(3, async |rank| {
        let (world, me) = (rank.world(), rank.id());
        for call in 0..REPEATS {
            dawdle(&rank, call);
            // Only rank 0's counts stay the same, so its replays meet others' first calls.
            let count = |from: usize, to: usize| (from + 2 * to + from * to * (call / 5)) % 4;
            let block = |from: usize, to: usize| values(call, 3 * from + to, count(from, to));
            let (sent, expected) = ([0, 1, 2].map(|to| count(me, to)), [0, 1, 2].map(|from| count(from, me)));
            let input: Vec<_> = (0..3).flat_map(|to| block(me, to)).collect();
            let (_, got) = world.all_to_all_varied(input, vec![0; expected.iter().sum()], &sent, &expected).await?;
            assert!(got.into_iter().eq((0..3).flat_map(|from| block(from, me))), "call {call}");

            dawdle(&rank, call + 1);
            let counts = [2, call % 2, 3];
            let all = vec![0; counts.iter().sum()];
            let (_, all) = world.all_gather_varied(values(call, me, counts[me]), all, &counts).await?;
            assert!(all.into_iter().eq((0..3).flat_map(|from| values(call, from, counts[from]))));

            dawdle(&rank, call + 2);
            let line = |rank| [value(call, rank, 0), value(call, rank, 1)];
            let mut serial = line(0);
            (1..3).for_each(|rank| compose(&mut serial, &line(rank)));
            assert_eq!(world.all_reduce([line(me)], UserOp::new("compose", compose)).await?, [serial]);
        }
        Ok(())
    });
}

/// Of two affine maps. It does not commute.
fn compose([slope, offset]: &mut [u64; 2], &[next_slope, next_offset]: &[u64; 2]) {
    (*slope, *offset) = (slope.wrapping_mul(next_slope), offset.wrapping_mul(next_slope).wrapping_add(next_offset));
}

#[test]
fn an_operation_that_panics_in_a_replay_fails_its_call() {
    on_each_lane(2, async |rank| {
        let fussy = UserOp::new("fussy", |total: &mut u8, next| *total = total.checked_add(*next).expect("too much"));
        for _ in 0..5 {
            assert_eq!(rank.world().all_reduce([100u8], fussy.clone()).await?, [200]);
        }
        assert_says(rank.world().all_reduce([200u8], fussy.clone()).await.unwrap_err(), &["too much"]);
        Ok(())
    });
}
