//! Making and dropping groups, and deadlines.

use std::time::Duration;

use conga::prelude::*;
use conga::{Algorithm, Error, Revocation};
use futures::future::{join_all, try_join_all};

use crate::actors::*;
use crate::{assert_says, lanes, on_each, on_each_lane};

#[test]
fn groups_split_by_colour_and_key_by_list_and_by_host() {
    on_each_lane(7, async |rank| {
        let (world, me) = (rank.world(), rank.id());
        let group = world.split(me as u64 % 3, -(me as i64)).await?;
        let members: Vec<_> = (0..7).rev().filter(|id| id % 3 == me % 3).collect();
        assert!(
            group.ids().eq(members.iter().copied())
                && members[group.rank()] == me
                && group.rank_of(me) == Some(group.rank())
        );
        assert!(group.all_gather([me as u8]).await?.into_iter().map(usize::from).eq(members.iter().copied()));

        // The same tag in two groups does not mix.
        let (next, previous) = ((group.rank() + 1) % group.size(), (group.rank() + group.size() - 1) % group.size());
        world.send([0u8], members[next], 1).await?;
        let (_, [from], status) = group.send_recv([me as u8 + 1], next, [0u8], None, 1).await?;
        assert_eq!((usize::from(from), status.from), (members[previous] + 1, previous));
        assert_eq!(world.recv([9u8], None, 1).await?.0, [0]);

        let listed = world.subgroup(&[5, 0, 3]).await?;
        assert_eq!(listed.as_ref().map(Group::rank), [5, 0, 3].iter().position(|id| *id == me));
        if let Some(listed) = listed {
            let inner = listed.split(u64::from(listed.rank() > 0), 0).await?;
            assert_eq!(inner.broadcast([me as u8], 0).await?, [if me == 5 { 5 } else { 0 }]);
        }
        assert_eq!(world.split_by_host().await?.size(), 7);
        assert_says(world.subgroup(&[me / 6, 2]).await.unwrap_err(), &["ranks 0 and 6 asked for different groups"]);
        assert_says(world.subgroup(&[1, 1]).await.unwrap_err(), &["rank 1 is listed twice"]);
        Ok(())
    });
}

#[test]
fn a_subgroup_forms_among_its_members_alone() {
    on_each_lane(5, async |rank| {
        let (world, me) = (rank.world(), rank.id());
        // Rank 2 is in neither, and is already waiting in the world's next call.
        let barrier = world.barrier();
        for (name, ranks) in [("three", &[4, 0, 3][..]), ("two", &[1, 4]), ("one", &[1])] {
            if !ranks.contains(&me) {
                assert_says(world.subgroup_among(ranks, name).await.unwrap_err(), &["is not among those of"]);
                continue;
            }
            let group = world.subgroup_among(ranks, name).await?;
            assert_eq!(group.name(), format!("world/{name}"));
            assert!(group.all_gather([me as u8]).await?.into_iter().map(usize::from).eq(ranks.iter().copied()));
        }
        barrier.await?;
        match me {
            0..3 => {
                let error = world.subgroup_among(if me == 1 { &[0, 1] } else { &[0, 1, 2] }, "odd").await.unwrap_err();
                assert_says(error, &["listed different ranks for group \"odd\""]);
            }
            3 => {
                let hasty = world.with_deadline(Duration::from_millis(50));
                let error = hasty.subgroup_among(&[3, 4], "late").await.unwrap_err();
                assert_says(error, &["making group \"late\" with rank 4 did not finish"]);
            }
            _ => assert_says(world.subgroup_among(&[4, 9], "far").await.unwrap_err(), &["no rank 9"]),
        }
        world.barrier().await
    });
}

#[test]
fn thirty_two_groups_start_their_calls_in_a_different_order_on_each_rank() {
    on_each_lane(4, async |rank| {
        let groups = try_join_all(
            (0..32).map(|index| rank.world().split(0, (rank.id() as i64 + index) % 4)).collect::<Vec<_>>(),
        )
        .await?;
        let mut order: Vec<_> = (0..32usize).collect();
        fastrand::Rng::with_seed(rank.id() as u64).shuffle(&mut order);
        let mine = |group: usize| {
            (0..1 + group * group * 150).map(|index| (index * 4 + group + rank.id()) as u64).collect::<Vec<_>>()
        };
        let sums =
            try_join_all(order.iter().map(|group| groups[*group].all_reduce(mine(*group), Sum)).collect::<Vec<_>>())
                .await?;
        for (group, sums) in order.into_iter().zip(sums) {
            assert!(sums.iter().enumerate().all(|(index, sum)| *sum == (16 * index + 4 * group + 6) as u64));
        }
        Ok(())
    });
}

#[test]
fn a_dropped_group_costs_nothing_and_lets_its_last_calls_finish() {
    on_each_lane(3, async |rank| {
        for turn in 0..300 {
            let call =
                rank.world().split(0, 0).await?.all_reduce(vec![turn; [1, 100_000][turn as usize % 50 / 49]], Sum);
            assert_eq!(call.await?[0], 3 * turn);
        }
        crate::memory::drains(&rank).await;
        assert_eq!(conga::__private::node(&rank).groups.count(), 0);
        Ok(())
    });
}

#[test]
fn a_member_that_dropped_the_group_is_named_and_other_groups_go_on() {
    on_each(lanes().chain(crate::protocols()), 4, async |rank| {
        for used in [false, true] {
            let group = rank.world().split(7, 0).await?;
            if used {
                group.barrier().await?;
            }
            if rank.id() == 2 {
                drop(group);
            } else {
                let error = group.all_reduce(rank.alloc::<f32>(100_000)?, Sum).await.unwrap_err();
                assert_says(error, &["on group \"world/", ":7\": rank 2 has dropped the group"]);
            }
            rank.world().barrier().await?;
        }
        crate::memory::drains(&rank).await;
        Ok(())
    });
}

#[test]
fn a_deadline_lists_the_rank_that_never_entered_and_messages_still_work() {
    on_each(lanes().take(1).chain(lanes().last()), 5, async |rank| {
        let (log, world) = (next_log(&rank).await?, rank.world().with_deadline(Duration::from_secs(2)));
        world.barrier().await?;
        if rank.id() == 2 {
            rank.world().recv([0u8], 0, 0).await?;
        }
        let Err(Error::Collective { cause: Revocation::Deadline { absent, .. }, number: 2, .. }) =
            world.barrier().await
        else {
            panic!()
        };
        assert_eq!(absent, [2]);
        if rank.id() == 0 {
            let late = rank.world().with_deadline(Duration::from_millis(50)).recv([0u8], 2, 4).await.unwrap_err();
            assert_says(late, &["a receive from rank 2 with tag 4 did not finish within 50ms"]);
            rank.world().send([0u8], 2, 0).await?;
        }
        log.ask(&Push(1)).await
    });
}

#[test]
fn ranks_that_force_different_algorithms_are_named() {
    on_each(lanes().take(1), 4, async |rank| {
        let (first, second) = futures::try_join!(rank.world().split(0, 0), rank.world().split(0, 0))?;
        let forced = first.with_algorithm(&Algorithm::named(if rank.id() == 3 { "ring" } else { "star" }));
        assert_says(forced.all_reduce([1f32; 8], Sum).await.unwrap_err(), &["ran star, but rank 3 ran ring"]);
        let unknown = second.with_algorithm(&Algorithm::named("bruck")).all_reduce([1f32], Sum).await.unwrap_err();
        assert_says(unknown, &["allreduce has no algorithm \"bruck\"; choose from"]);
        Ok(())
    });
}

#[test]
fn a_new_group_takes_the_settings_of_the_handle_that_made_it() {
    async fn children(parent: Group, name: &str) -> conga::Result<[Group; 4]> {
        Ok([
            parent.split(0, 0).await?,
            parent.subgroup(&[0, 1]).await?.unwrap(),
            parent.subgroup_among(&[0, 1], name).await?,
            parent.shrink().await?,
        ])
    }

    on_each(lanes().take(1), 2, async |rank| {
        // The call is refused only if both settings came along.
        let strict = rank.world().reproducible().with_algorithm(&Algorithm::named("double-binary-tree"));
        for group in children(strict, "strict").await? {
            assert_says(group.all_reduce([1f32; 8], Sum).await.unwrap_err(), &["reproducible mode needs"]);
        }
        let hasty = children(rank.world().with_deadline(Duration::from_secs(2)), "hasty").await?;
        let mut patient = Box::pin(hasty[0].with_deadline(None).recv([0u8], None, 1));
        for late in join_all(hasty.iter().map(|group| group.recv([0u8], None, 0))).await {
            assert!(matches!(late, Err(Error::Deadline { .. })));
        }
        assert!(futures::poll!(&mut patient).is_pending());
        // A rank that left would end the other's receives early.
        rank.world().barrier().await
    });
}

#[test]
fn every_member_of_a_subgroup_learns_that_one_is_lost_whenever_it_calls() {
    for (is_killed, late) in [(true, 0), (true, 1), (false, 1)] {
        let ends = conga::local(4, async move |rank| {
            let world = rank.world();
            match rank.id() {
                3 if is_killed => return std::future::pending().await,
                3 => return Ok(()),
                2 if is_killed => conga::testing::kill(&rank, 3).await?,
                _ => {}
            }
            if rank.id() == late {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let made = world.subgroup_among(&[0, 1, 2, 3], "short").await;
            assert!(matches!(made, Err(Error::RankLost { rank: 3, .. })), "{made:?}");
            // The leader stays, since its leaving would end the others' calls too.
            world.subgroup_among(&[0, 1, 2], "rest").await?.barrier().await
        });
        assert_eq!(ends.unwrap().len(), if is_killed { 3 } else { 4 });
    }
}

#[test]
fn groups_of_one_name_are_kept_apart_and_hidden_from_any_receive() {
    on_each_lane(3, async |rank| {
        let (world, me) = (rank.world(), rank.id());
        let mut any = Box::pin(world.recv([0u64; 8], None, None));
        // An attempt that is given up leaves nothing for the later ones to find.
        if me == 1 {
            let late = world.with_deadline(Duration::from_millis(20)).subgroup_among(&[0, 1], "twin").await;
            assert!(matches!(late, Err(Error::Deadline { .. })));
            world.send([0u8], 0, 0).await?;
        } else if me == 0 {
            assert!(matches!((&mut any).await, Err(Error::Misfit { .. })));
            world.recv([0u8], 1, 0).await?;
            any = Box::pin(world.recv([0u64; 8], None, None));
        }
        let lists = [&[0, 1, 2][..], &[0, 1], &[0, 2], &[0, 1, 2], &[2, 1, 0], &[1, 2]];
        let mine: Vec<_> = lists.into_iter().enumerate().filter(|(_, list)| list.contains(&me)).collect();
        let groups = try_join_all(mine.iter().map(|(_, list)| world.subgroup_among(list, "twin"))).await?;
        let mut sums: Vec<_> = mine.iter().zip(&groups).collect();
        sums.rotate_left(me);
        let sums = sums.into_iter().map(|((number, list), group)| {
            let sum = group.all_reduce([*number as u32], Sum);
            async move { sum.await.map(|[sum]| assert_eq!(sum as usize, number * list.len())) }
        });
        try_join_all(sums.collect::<Vec<_>>()).await?;
        assert!(futures::poll!(&mut any).is_pending());
        world.barrier().await
    });
}
