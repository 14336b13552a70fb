//! Pools, and the faults that a test can cause.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use conga::prelude::*;
use conga::testing::{cut_off, kill};
use conga::{Config, Departure, Error, Restart, Result};
use futures::future::{join, join_all, try_join_all};
use futures::{StreamExt, TryStreamExt};

use crate::worker::*;
use crate::{assert_says, count, eventually, in_app, shut_down};

/// Rank 0 has a pool of supervised workers on ranks 1 to 3.
fn with_pool(test: impl AsyncFnOnce(&[Rank], Pool<Worker>, Arc<Probe>) -> Result<()>) {
    in_app(async {
        let (ranks, probe) = (Config::new().measure(false).start_local(4).await?, Probe::new());
        let pool = ranks[0].pool("worker");
        for rank in &ranks[1..] {
            let (own, probe) = (rank.clone(), probe.clone());
            rank.supervise("worker", Restart::ALWAYS, move |_| Worker::new(&own, &probe))?;
        }
        pool.members(3).await?;
        test(&ranks, pool, probe).await?;
        shut_down(&ranks).await
    });
}

async fn homes(pool: &Pool<Worker>) -> Result<Vec<usize>> {
    try_join_all((0..300).map(async |key| Ok(pool.by_key(format!("user {key}")).ask(&Square(1)).await?.0))).await
}

#[test]
fn asks_take_turns_and_pass_a_loaded_actor_by() {
    with_pool(async |_, pool, probe| {
        let mut used = BTreeSet::new();
        for number in 0..3 {
            used.insert(pool.ask(&Square(number)).await?.0);
        }
        assert_eq!(used, [1, 2, 3].into());
        let mut items = pool.ask_stream(&Items::ENDLESS).await?;
        let others = async {
            probe.until_waiting(1).await;
            used.clear();
            for number in 0..20 {
                used.insert(pool.ask(&Square(number)).await?.0);
            }
            probe.gate.add_permits(1);
            Ok(())
        };
        let ((slow, _), ()) = futures::try_join!(pool.ask(&SquareLater(1)), others)?;
        assert!(used.len() == 1 && !used.contains(&slow));
        items.next().await.unwrap().map(drop)
    });
}

#[test]
fn keys_spread_alike_from_every_rank_and_only_a_dead_ranks_move() {
    with_pool(async |ranks, pool, _| {
        let before = homes(&pool).await?;
        assert!((1..4).all(|rank| (70..130).contains(&before.iter().filter(|home| **home == rank).count())));
        assert_eq!(homes(&ranks[2].pool("worker")).await?, before);
        pool.members(3).await?[0].ask(&Stop).await?;
        assert_eq!(homes(&pool).await?, before);
        kill(&ranks[0], 2).await?;
        assert!(homes(&pool).await?.iter().zip(before).all(|(now, then)| *now != 2 && (*now == then || then == 2)));
        Ok(())
    });
}

#[test]
fn what_a_panicked_actor_had_not_begun_goes_to_another_and_nothing_runs_twice() {
    with_pool(async |_, pool, probe| {
        let one = pool.by_key(7);
        let behind = join_all((1..=50).map(async |number| one.ask(&Square(number)).await));
        let release = async {
            probe.until_waiting(1).await;
            probe.gate.add_permits(1);
        };
        let (blocked, panicked, behind, ()) = futures::join!(one.ask(&Block), one.ask(&Panic), behind, release);
        assert!(blocked.is_ok() && matches!(panicked, Err(Error::ActorPanicked { .. })));
        assert!(behind.into_iter().zip(1..).all(|(reply, number)| reply.unwrap().1 == number * number));
        let mut begun = probe.begun();
        begun.sort();
        assert_eq!(begun, (0..=50).collect::<Vec<_>>());
        Ok(())
    });
}

#[test]
fn an_ask_that_a_dead_rank_had_is_repeated_only_if_it_is_idempotent() {
    with_pool(async |ranks, pool, probe| {
        let (plain, repeated) = (pool.by_key(7), pool.by_key(7).idempotent());
        let home = plain.ask(&Square(0)).await?.0;
        let stream = async {
            let items = repeated.ask_stream(&Items { count: 9, stall: 0, ..Items::ENDLESS }).await?;
            items.try_collect::<Vec<_>>().await
        };
        let fault = async {
            probe.until_waiting(3).await;
            kill(&ranks[0], home).await.unwrap();
            probe.until_waiting(5).await;
            probe.gate.add_permits(5);
        };
        let (lost, again, items, ()) =
            futures::join!(plain.ask(&SquareLater(2)), repeated.ask(&SquareLater(3)), stream, fault);
        assert!(matches!(lost, Err(Error::RankLost { rank, .. }) if rank == home));
        assert!(again.is_ok_and(|(rank, square)| rank != home && square == 9) && items?.len() == 9);
        assert_eq!(probe.begun(), [0, 2, 3, 3]);
        Ok(())
    });
}

#[test]
fn a_message_that_kills_its_actor_is_tried_three_times_at_most() {
    with_pool(async |_, pool, probe| {
        assert_says(pool.idempotent().ask(&Panic).await.unwrap_err(), &["panicked: as asked"]);
        assert_eq!(probe.begun(), [0; 3]);
        pool.ask(&Square(1)).await.map(drop)
    });
}

#[test]
fn a_pool_that_has_lost_all_fails_at_once_and_takes_in_a_later_actor() {
    with_pool(async |ranks, pool, probe| {
        kill(&ranks[0], 1).await?;
        cut_off(&ranks[0], 2).await?;
        kill(&ranks[0], 3).await?;
        assert_eq!(pool.ask(&Square(1)).await, Err(Error::EmptyPool { actor: "worker".into() }));
        assert_says(pool.members(1).await.unwrap_err(), &["only 0 actors"]);
        Worker::start(&ranks[0], &probe)?;
        eventually("it is found", async || pool.ask(&Square(2)).await == Ok((0, 4))).await;
        Ok(())
    });
}

#[test]
fn a_first_call_waits_for_an_actor_only_while_one_may_come() {
    in_app(async {
        let (ranks, probe) = (Config::new().start_local(2).await?, Probe::new());
        let [pool, nothing] = ["worker", "nothing"].map(|name| ranks[0].pool::<Worker>(name));
        let late = pool.with_deadline(Duration::from_millis(20)).ask(&Square(1)).await.unwrap_err();
        assert_says(late, &["finding actors named \"worker\"", "20ms"]);
        let (reply, started) = join(pool.ask(&Square(3)), async { Worker::start(&ranks[1], &probe) }).await;
        assert_eq!(started.and(reply)?, (1, 9));
        let returned = ranks[1].shutdown();
        assert!(matches!(nothing.ask(&Square(1)).await, Err(Error::EmptyPool { .. })));
        drop((pool, nothing));
        eventually("they stop following", async || count(&ranks[1], "look-ups") + count(&ranks[1], "monitors") == 0)
            .await;
        join(ranks[0].shutdown(), returned).await.0
    });
}

#[test]
fn a_killed_rank_has_no_vote_and_one_that_is_cut_off_has_no_quorum() {
    let sums = conga::local(4, async |rank| {
        let mut group = rank.world().clone();
        match rank.id() {
            0 => kill(&rank, 0).await?,
            1 => {
                let _ = group.barrier().await;
                cut_off(&rank, 3).await?;
            }
            _ => {}
        }
        match group.commit(async |group| group.all_reduce([rank.id() as u32], Sum).await).await {
            Err(Error::NoQuorum { .. }) if rank.id() == 3 => Ok([0]),
            sum => sum,
        }
    });
    assert_eq!(sums, Ok(vec![[3], [3], [0]]));
}

#[test]
fn a_rank_can_be_killed_while_it_blocks_after_its_main() {
    let probe = Probe::new();
    let job = conga::local(2, async move |rank| {
        if rank.id() == 1 {
            return Worker::start(&rank, &probe);
        }
        let blocked = rank.lookup::<Worker>(1, "worker").await?.ask(&Block);
        probe.until_waiting(1).await;
        assert_eq!(kill(&rank, 2).await, Err(Error::NoSuchRank { rank: 2, size: 2 }));
        kill(&rank, 1).await?;
        probe.gate.add_permits(1);
        assert_eq!(blocked.await, Err(Error::RankLost { rank: 1, how: Departure::Died }));
        Ok(())
    });
    job.unwrap();
}

#[test]
fn a_stream_that_misses_its_deadline_names_the_handles_own() {
    with_pool(async |_, pool, _| {
        let allowed = Duration::from_millis(500);
        let stalling = Items { stall: 1, ..Items::ENDLESS };
        let all = async { pool.with_deadline(allowed).ask_stream(&stalling).await?.try_collect::<Vec<_>>().await };
        assert!(matches!(all.await, Err(Error::Deadline { deadline, .. }) if deadline == allowed));
        Ok(())
    });
}
