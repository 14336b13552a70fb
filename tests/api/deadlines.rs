//! A deadline bounds every call that is made through its handle.

use std::time::Duration;

use conga::prelude::*;
use conga::window::{DuctKind, Topology};
use conga::{Config, Error, Spawn};

use crate::actors::*;
use crate::flow::fill;
use crate::{assert_says, on_each, on_each_lane};

const SHORT: Duration = Duration::from_millis(30);

#[track_caller]
fn assert_late<T>(result: conga::Result<T>, parts: &[&str]) {
    match result {
        Err(error @ Error::Deadline { deadline: SHORT, .. }) => assert_says(error, parts),
        other => panic!("{:?} is no missed deadline", other.err()),
    }
}

impl Spawn for Log {
    type Arguments = ();

    fn build((): (), _: &Rank, _: &mut Context<Self>) -> Self {
        Self::default()
    }
}

#[test]
fn a_tell_that_misses_its_deadline_is_taken_back_and_reported_once() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        fill(&log, 100_000).await?;
        fill(&log, 0).await?;
        let hasty = log.with_deadline(SHORT);
        assert_late(hasty.tell(&Push(1)).await, &["telling actor \"log\" on rank", "`Push`"]);
        assert_late(hasty.ask(&Push(2)).await, &["asking actor \"log\" on rank", "`Push`"]);
        let patient = log.tell(&Push(3));
        assert_late(hasty.flush().await, &["flushing", "actor \"log\" on rank"]);
        rank.world().barrier().await?;
        rank.lookup::<Log>(rank.id(), "log").await?.ask(&Release).await?;
        patient.await?;
        log.flush().await?;
        assert_eq!(log.ask(&Read).await?, [3]);
        Ok(())
    });
}

#[test]
fn looking_up_and_spawning_on_all_name_the_rank_that_is_late() {
    on_each_lane(3, async |rank| {
        if rank.id() == 0 {
            let hasty = rank.world().with_deadline(SHORT);
            assert_late(hasty.lookup_all::<Log>("log").await, &["looking up actor \"log\" on rank "]);
            assert_late(hasty.spawn_on_all::<Log>("log", &()).await, &["starting actor \"log\" on rank "]);
        }
        rank.world().barrier().await
    });
}

#[test]
fn a_deadline_passes_while_the_ranks_thread_is_blocked() {
    on_each([Config::new()], 2, async |rank| {
        if rank.id() == 1 {
            return rank.world().agree(true).await.map(drop);
        }
        rank.spawn("log", Log::default())?;
        let (log, world) =
            (rank.lookup::<Log>(0, "log").await?.with_deadline(SHORT), rank.world().with_deadline(SHORT));
        let calls = async move {
            assert_late(log.ask(&Read).await, &["`Read`"]);
            assert_late(world.lookup_all::<Log>("log").await, &["looking up"]);
            assert_late(world.recv([0u8], 1, 0).await, &["a receive from rank 1 with tag 0"]);
            assert_says(world.barrier().await.unwrap_err(), &["its deadline of 30ms passed"]);
        };
        std::thread::spawn(|| futures::executor::block_on(calls)).join().unwrap();
        rank.world().agree(true).await.map(drop)
    });
}

#[test]
fn a_windows_calls_take_the_deadline_of_its_group() {
    on_each_lane(2, async |rank| {
        let (world, hasty) = (rank.world(), rank.world().with_deadline(SHORT));
        let early = (rank.id() == 0).then(|| hasty.window::<u8>("late", 1).open()).transpose()?;
        if let Some(window) = &early {
            assert_late(window.part(1).await, &["rank 1 to open window \"late\""]);
            assert_late(window.regions_at(1).await, &["rank 1 to open window \"late\""]);
            assert_late(hasty.ducts::<u8>("ducts", DuctKind::Latest, &Topology::ring()).await, &["\"ducts\""]);
        }
        let locked = if rank.id() == 0 { &hasty } else { world }.window::<u8>("locked", 1).locked().open()?;
        let held = if rank.id() == 1 { Some(locked.lock(1).await?) } else { None };
        world.barrier().await?;
        if rank.id() == 0 {
            while let Err(Error::Deadline { .. }) = locked.part(1).await {}
            assert_late(locked.lock(1).await, &["the lock of window \"locked\" of rank 1"]);
            assert_late(locked.lock_shared(1).await, &["the lock of window \"locked\" of rank 1"]);
        }
        world.barrier().await?;
        // The requests that were late have given up their places.
        if let Some(held) = held {
            drop(held);
            drop(locked.lock(1).await?);
        }
        Ok(())
    });
}

#[test]
fn agreements_fail_by_their_deadline_and_name_who_is_late() {
    on_each([Config::new()], 2, async |rank| {
        let mut groups = Vec::new();
        for _ in 0..4 {
            groups.push(rank.world().split(0, 0).await?.with_deadline(SHORT));
        }
        if rank.id() == 0 {
            assert_late(groups[0].agree(true).await, &["agreeing on group \"world/1:0\""]);
            assert_late(groups[1].shrink().await, &["agreeing on group"]);
            assert_late(groups[2].commit(async |group| group.barrier().await).await, &["agreeing on group"]);
            assert_late(groups[3].subgroup_among(&[0, 1], "pair").await, &["making group \"pair\" with rank 1"]);
            let mut world = rank.world().with_deadline(SHORT);
            assert_late(world.grow().await, &["agreeing on group \"world\""]);
            rank.world().send([0u8], 1, 0).await?;
        } else {
            rank.world().recv([0u8], 0, 0).await?;
        }
        Ok(())
    });
}

#[test]
fn a_shrink_or_commit_that_was_late_is_taken_up_by_the_next() {
    on_each_lane(3, async |rank| {
        let (world, is_slow) = (rank.world(), rank.id() == 1);
        let mut group = world.split(0, 0).await?;
        if !is_slow {
            assert_late(group.with_deadline(SHORT).shrink().await, &[]);
        }
        world.barrier().await?;
        group = group.shrink().await?;

        // The slow rank finds the group revoked, so nobody commits the step.
        if !is_slow {
            assert_late(group.with_deadline(SHORT).commit(async |_| Ok(())).await, &[]);
        }
        world.barrier().await?;
        if is_slow {
            assert!(group.commit(async |group| group.barrier().await).await.is_err());
        }
        assert_eq!(group.commit(async |group| group.all_reduce([1u8], Sum).await).await?, [3]);

        // Its step needs nobody, so it commits; then no rank goes on as if all had.
        if !is_slow {
            assert_late(group.with_deadline(SHORT).commit(async |_| Ok(())).await, &[]);
        }
        world.barrier().await?;
        if is_slow {
            group.commit(async |_| Ok(())).await?;
        }
        let error = group.commit(async |_| Ok(())).await.unwrap_err();
        assert_eq!(matches!(error, Error::Evicted { .. }), !is_slow, "{error}");
        assert_eq!(group.commit(async |group| group.all_reduce([1u8], Sum).await).await?, [3]);
        Ok(())
    });
}

#[test]
fn a_collective_that_nobody_polls_still_fails_its_group_by_its_deadline() {
    on_each([Config::new()], 2, async |rank| {
        if rank.id() == 0 {
            let _unpolled = rank.world().with_deadline(SHORT).barrier();
            assert_says(rank.world().barrier().await.unwrap_err(), &["barrier #2", "its deadline of 30ms passed"]);
        }
        rank.world().agree(true).await.map(drop)
    });
}
