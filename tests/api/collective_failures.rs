use conga::prelude::*;
use conga::{Departure, Error, ReduceOp, Revocation};

use crate::actors::*;
use crate::{assert_says, on_each_lane};

/// Rank 2 of 4 makes the odd call. A rank that only sent learns at the next one.
fn disagree<F>(odd_says: &'static str, others_say: &'static str, call: F)
where
    F: AsyncFn(&Group, bool) -> conga::Result<()> + Clone + Send + Sync + 'static,
{
    on_each_lane(4, async move |rank| {
        let log = next_log(&rank).await?;
        let outcome = async {
            call(rank.world(), rank.id() == 2).await?;
            rank.world().barrier().await
        };
        let error = outcome.await.unwrap_err();
        assert!(matches!(error, Error::Collective { cause: Revocation::Mismatch { .. }, .. }), "{error}");
        assert_says(error, &["on group \"world\"", &format!("rank 2 {odd_says}"), others_say]);
        log.ask(&Push(1)).await
    });
}

#[test]
fn another_count_is_named() {
    disagree("passed 1000 × f32", "passed 1024 × f32", async |world, odd| {
        world.all_reduce(vec![1f32; if odd { 1000 } else { 1024 }], Sum).await.map(|_| panic!("a wrong answer"))
    });
}

#[test]
fn a_count_that_picks_another_algorithm_is_named() {
    disagree("passed 0 × u8", "passed 3000000 × u8", async |world, odd| {
        world.all_reduce(vec![1u8; if odd { 0 } else { 3_000_000 }], Sum).await.map(|_| panic!("a wrong answer"))
    });
}

#[test]
fn fused_buffers_in_another_order_are_a_mismatch() {
    disagree("", "", async |world, odd| {
        let buffers = if odd { [5, 3] } else { [3, 5] }.map(|len| vec![1f32; len]);
        world.all_reduce_many(buffers.into(), Sum).await.map(|_| panic!("a wrong answer"))
    });
}

#[test]
fn another_type_is_named() {
    disagree("passed 1 × i32", "passed 1 × f32", async |world, odd| match odd {
        true => world.all_gather([1i32]).await.map(drop),
        false => world.all_gather([1f32]).await.map(drop),
    });
}

#[test]
fn another_op_is_named() {
    disagree("asked for max", "asked for sum", async |world, odd| {
        world.all_reduce([1u32], if odd { Max } else { Sum }).await.map(drop)
    });
}

#[test]
fn another_root_is_named_even_if_everyone_waits() {
    disagree("named root 0", "named root 2", async |world, odd| {
        world.broadcast([1u32], if odd { 0 } else { 2 }).await.map(|_| panic!("nobody sent this"))
    });
}

#[test]
fn two_roots_are_named() {
    disagree("named root 2", "named root 0", async |world, odd| {
        world.broadcast([1u32], if odd { 2 } else { 0 }).await.map(drop)
    });
}

#[test]
fn another_collective_is_named() {
    disagree("called barrier", "called allreduce", async |world, odd| match odd {
        true => world.barrier().await,
        false => world.all_reduce([0u8; 0], Sum).await.map(drop),
    });
}

#[test]
fn a_rank_that_left_is_not_said_to_have_crashed() {
    on_each_lane(4, async |rank| {
        for _ in 0..10 {
            assert_eq!(rank.world().all_reduce([1u8], Sum).await?, [4]);
        }
        if rank.id() != 0 {
            let error = rank.world().all_reduce([1u8], Sum).await.unwrap_err();
            let left = Revocation::RankLost { rank: 0, how: Departure::Left };
            assert!(matches!(&error, Error::Collective { number: 11, cause, .. } if *cause == left), "{error}");
        }
        Ok(())
    });
}

#[test]
fn dropping_a_call_revokes_the_group_from_that_call_on() {
    on_each_lane(3, async |rank| {
        let first = rank.world().all_reduce(vec![1u32; 500_000], Sum);
        let second = rank.world().all_reduce(vec![1u32; 500_000], Sum);
        let later = if rank.id() == 1 {
            drop(second);
            rank.world().barrier().await
        } else {
            second.await.map(drop)
        };
        assert_says(later.unwrap_err(), &["rank 1 cancelled call #2"]);
        assert!(first.await?.iter().all(|sum| *sum == 3));
        Ok(())
    });
}

/// Wipes its elements when it is dropped, which a peer that still read them would turn into a wrong result.
struct Wiped(Vec<u32>);

impl conga::Buffer for Wiped {
    type Element = u32;

    fn memory(&mut self) -> conga::Memory<'_, u32> {
        self.0.as_mut_slice().into()
    }
}

impl Drop for Wiped {
    fn drop(&mut self) {
        self.0.fill(0);
        std::hint::black_box(&self.0);
    }
}

#[test]
fn cancelling_at_any_moment_never_gives_a_wrong_answer() {
    for polls in [0, 1, 2, 3, 5, 8, 13, 30, 100] {
        let job = conga::Config::new().costs("single-copy=first").local(2, async move |rank| {
            rank.world().barrier().await?;
            let mut call = Box::pin(rank.world().broadcast(Wiped(vec![7 - rank.id() as u32; 1_000_000]), 0));
            if rank.id() == 1 {
                match call.await {
                    Ok(buffer) => assert!(buffer.0.iter().all(|element| *element == 7)),
                    Err(error) => assert_says(error, &["rank 0 cancelled"]),
                }
                return Ok(());
            }
            for _ in 0..polls {
                if futures::poll!(&mut call).is_ready() {
                    break;
                }
                tokio::task::yield_now().await;
            }
            Ok(())
        });
        job.unwrap();
    }
}

#[test]
fn one_ranks_bad_argument_fails_the_call_everywhere() {
    on_each_lane(3, async |rank| {
        let error = rank.world().broadcast([0u8], if rank.id() == 1 { 9 } else { 1 }).await.unwrap_err();
        assert_says(error, &["there is no rank 9 among 3"]);
        Ok(())
    });
    on_each_lane(1, async |rank| {
        assert_says(
            rank.world().all_reduce([0f32], ReduceOp::BitOr).await.unwrap_err(),
            &["bitor is not defined on f32"],
        );
        Ok(())
    });
    on_each_lane(1, async |rank| {
        assert_says(rank.world().all_gather_into([0u8; 2], [0; 3]).await.unwrap_err(), &["holds 3 elements"]);
        Ok(())
    });
}
