//! Calls that are outstanding together on one group.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use conga::choreography::{Choreography, builtins};
use conga::prelude::*;
use conga::{Algorithm, Collective, Config, Lane, UserOp};
use fastrand::Rng;
use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, TryFutureExt};

use crate::{assert_says, config, lanes, on_each};

/// Long enough to be pipelined.
const LEN: usize = 5001;

/// Ranks that share no memory count as hosts.
fn far() -> [Config; 1] {
    [config().lanes([Lane::Tcp])]
}

fn given(call: usize, rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 31 + call * 1_000_003 + rank * 7919) as u32).collect()
}

fn sum(call: usize, ranks: usize, len: usize) -> Vec<u32> {
    let add = |total: Vec<u32>, next: Vec<u32>| total.iter().zip(next).map(|(a, b)| a.wrapping_add(b)).collect();
    (0..ranks).map(|rank| given(call, rank, len)).reduce(add).unwrap()
}

/// Begins a random call, which ends by checking its result.
fn begin(world: &Group, call: usize, random: &mut Rng) -> BoxFuture<'static, conga::Result<()>> {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Scan};
    let collective =
        random.choice([AllReduce, AllReduce, AllGather, AllToAll, Broadcast, ReduceScatter, Scan]).unwrap();
    let algorithms: Vec<_> = builtins().filter(|each| each.collective() == collective).collect();
    let group = world.with_algorithm(&Algorithm::named(random.choice(algorithms).unwrap().name()));
    // Calls of different priorities overtake each other on the way.
    let group = group.with_priority(random.choice([Priority::Realtime, Priority::Bulk]).unwrap());
    let len = match random.usize(..30) {
        0 => random.usize(..50),
        6 if collective == Broadcast => random.usize(2_100_000..2_300_000),
        1..6 => random.usize(60_000..300_000),
        _ => random.usize(2100..20_000),
    };
    let (me, size, root) = (world.rank(), world.size(), call % world.size());
    let block = move |all: Vec<u32>| all[me * len..][..len].to_vec();
    let (result, serial) = match collective {
        AllReduce => (group.all_reduce(given(call, me, len), Sum).boxed(), sum(call, size, len)),
        Broadcast => (group.broadcast(given(call, me, len), root).boxed(), given(call, root, len)),
        Scan => (group.scan(given(call, me, len), Sum).boxed(), sum(call, me + 1, len)),
        AllGather => (
            group.all_gather(given(call, me, len)).boxed(),
            (0..size).flat_map(|rank| given(call, rank, len)).collect(),
        ),
        AllToAll => (
            group.all_to_all(given(call, me, size * len)).boxed(),
            (0..size).flat_map(|rank| block(given(call, rank, size * len))).collect(),
        ),
        _ => (group.reduce_scatter(given(call, me, size * len), Sum).boxed(), block(sum(call, size, size * len))),
    };
    result.map_ok(move |result| assert!(result == serial, "call {call}, {collective} of {len}")).boxed()
}

#[test]
fn outstanding_calls_give_the_serial_answers_however_many_each_rank_has() {
    for (seed, config) in (0..).zip(lanes()) {
        on_each([config], [3, 5][seed as usize % 2], async move |rank| {
            let (mut random, depth) = (Rng::with_seed(seed), [80, 1, 7][rank.id() % 3]);
            for calls in Vec::from_iter(0..80).chunks(depth) {
                try_join_all(Vec::from_iter(calls.iter().map(|call| begin(rank.world(), *call, &mut random)))).await?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_later_call_moves_while_an_earlier_one_waits_but_shares_its_fate() {
    for gives_up in [false, true] {
        let has_folded = Arc::new(AtomicBool::new(false));
        on_each(far(), 3, async move |rank| {
            let (group, seen) = (rank.world().split(0, 0).await?, has_folded.clone());
            let add = UserOp::new("add", move |total: &mut u32, next| {
                seen.store(true, SeqCst);
                *total = total.wrapping_add(*next);
            });
            // Rank 1's part of the scan needs only rank 0, but the broadcast before it needs rank 2.
            while rank.id() == 2 && !has_folded.load(SeqCst) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            if rank.id() == 2 && gives_up {
                group.revoke();
            }
            let first = group.broadcast(given(0, rank.id(), LEN), 2);
            let second = group.scan(given(1, rank.id(), LEN), add).await;
            let first = first.now_or_never().expect("it ends first");
            match gives_up {
                false => assert_eq!((first?, second?), (given(0, 2, LEN), sum(1, rank.id() + 1, LEN))),
                true => [first, second].into_iter().for_each(|each| assert_says(each.unwrap_err(), &["rank 2"])),
            }
            Ok(())
        });
    }
}

#[test]
fn dropping_a_call_fails_those_behind_it_and_none_before_it() {
    on_each(lanes(), 3, async |rank| {
        let group = rank.world().split(0, 0).await?;
        // No call can end before the drop, since rank 0 has made none.
        if rank.id() == 0 {
            rank.world().recv([0u8], 1, 0).await?;
        }
        let mut calls = Vec::from_iter((0..12).map(|call| Some(group.all_reduce(given(call, rank.id(), LEN), Sum))));
        if rank.id() == 1 {
            calls[6] = None;
            rank.world().send([0u8], 0, 0).await?;
        }
        for (call, future) in calls.into_iter().enumerate() {
            let Some(future) = future else { continue };
            match future.await {
                // Its part in these may have been done already.
                Ok(result) => assert!(result == sum(call, 3, LEN) && (call < 6 || rank.id() != 1), "{call}"),
                Err(error) => assert!(call >= 6 && error.to_string().contains("rank 1"), "{call}: {error}"),
            }
        }
        assert!(group.barrier().await.is_err());
        rank.world().barrier().await
    });
}

#[test]
fn a_root_runs_no_more_than_256_calls_ahead() {
    let ended = Arc::new(AtomicUsize::new(0));
    on_each(far(), 2, async move |rank| {
        while rank.id() == 1 && ended.load(SeqCst) < 200 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        for call in 0..700 {
            assert!(rank.id() == 0 || ended.load(SeqCst) <= call + 256);
            assert_eq!(rank.world().broadcast(given(call, rank.id(), 2100), 0).await?, given(call, 0, 2100));
            ended.fetch_add(usize::from(rank.id() == 0), SeqCst);
        }
        Ok(())
    });
}

#[test]
fn calls_that_have_finished_hold_no_scratch_while_their_results_wait() {
    on_each([config(), config().lanes([Lane::Tcp])].map(|config| config.memory("scratch=2MiB")), 3, async |rank| {
        let calls = Vec::from_iter((0..100).map(|call| rank.world().scan(given(call, rank.id(), 16_000), Sum)));
        rank.world().barrier().await?;
        for (call, result) in try_join_all(calls).await?.into_iter().enumerate() {
            assert!(result == sum(call, rank.id() + 1, 16_000));
        }
        Ok(())
    });
}
