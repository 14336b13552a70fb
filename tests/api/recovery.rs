//! Revoking, agreeing and shrinking. tests/processes/recovery.rs has the deaths.

use conga::prelude::*;
use conga::{Config, Error};

use crate::{assert_says, on_each, on_each_lane};

#[test]
fn a_revoked_group_still_agrees_and_shrinks_to_a_fresh_one() {
    on_each_lane(3, async |rank| {
        let world = rank.world();
        if rank.id() == 1 {
            world.send([1u8], 0, 0).await?;
            world.revoke();
        }
        assert_says(world.barrier().await.unwrap_err(), &["rank 1 cancelled"]);
        let (yes, no) = futures::try_join!(world.agree(true), world.agree(rank.id() != 2))?;
        assert_eq!((yes.all, no.all, yes.lost), (true, false, vec![]));
        let fresh = world.shrink().await?;
        assert_eq!((fresh.all_reduce([rank.id() as u32], Sum).await?, fresh.name()), ([3], "world/shrunk3"));
        match rank.id() {
            0 => assert_eq!((fresh.recv([0u8], 1, 0).await?.0, world.recv([0u8], 1, 0).await?.0), ([2], [1])),
            1 => _ = fresh.send([2u8], 0, 0).await?,
            _ => {}
        }
        Ok(())
    });
}

#[test]
fn ranks_that_return_are_left_out_even_the_first_and_most_of_them() {
    on_each_lane(5, async |rank| {
        let mut group = rank.world().clone();
        for step in 0..3 {
            if step == 1 && rank.id() % 2 == 0 {
                return Ok(());
            }
            let sum = group.commit(async |group| group.all_reduce([rank.id() as u32], Sum).await).await?;
            assert_eq!(sum, [if step == 0 { 10 } else { 4 }]);
        }
        assert_eq!((group.rank(), rank.world().agree(true).await?.lost), (rank.id() / 2, vec![0, 2, 4]));
        Ok(())
    });
}

#[test]
fn a_step_that_fails_on_one_rank_fails_on_all_whatever_they_wait_for() {
    on_each([Config::new()], 4, async |rank| {
        let mut group = rank.world().clone();
        let failed = group.commit(async |group| match group.rank() {
            0 => Ok(()),
            1 => group.barrier().await,
            2 => group.recv([0u8], 3, 0).await.map(drop),
            _ => Err(Error::Invalid { problem: "bad input".into() }),
        });
        assert_says(
            failed.await.unwrap_err(),
            &[["failed on another rank", "cancelled", "cancelled", "bad input"][rank.id()]],
        );
        assert_eq!(group.commit(async |group| group.all_reduce([1u8], Sum).await).await?, [4]);
        Ok(())
    });
}

#[test]
fn a_step_is_run_again_if_one_rank_met_a_loss_whatever_the_others_met() {
    on_each([Config::new()], 3, async |rank| {
        let (mut group, mut attempts) = (rank.world().clone(), 0);
        // As when rank 0 loses its link to rank 1, which still votes, and so takes back its send to rank 2.
        let step = async |group: &Group| {
            attempts += 1;
            match (attempts, group.rank()) {
                (1, 0) => Err(Error::RankLost { rank: 1, how: conga::Departure::Unreachable("no link".into()) }),
                (1, 2) => Err(Error::SendCancelled { rank: 0, tag: 0 }),
                _ => group.all_reduce([1u8], Sum).await,
            }
        };
        assert_eq!((group.commit(step).await?, attempts), ([3], 2));
        Ok(())
    });
}

#[test]
fn groups_of_one_name_have_agreements_of_their_own() {
    conga::local(3, async |rank| {
        let first = rank.world().subgroup_among(&[0, 1, 2], "team").await?;
        assert!(first.agree(true).await?.all);
        let second = rank.world().subgroup_among(&[0, 1, 2], "team").await?;
        if rank.id() == 0 {
            // The others' votes then find the first agreement ended, and the second not begun.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        assert!(!second.agree(rank.id() != 1).await?.all);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_name_stays_short_however_often_its_group_shrinks() {
    conga::local(1, async |rank| {
        let mut group = rank.world().clone();
        for _ in 0..1000 {
            group = group.shrink().await?;
        }
        assert_eq!(group.name(), format!("world/…{}", "/shrunk1".repeat(6)));
        Ok(())
    })
    .unwrap();
}

#[test]
fn only_the_sends_of_a_step_that_is_given_up_are_nobodys_loss() {
    for config in crate::lanes() {
        let job = config.local(3, async |rank| {
            let mut group = rank.world().clone();
            // The first step runs on the world, which lasts, and the second on a group that is then dropped.
            for _ in 0..2 {
                let (before, other) = (group.clone(), (rank.id() + 1) % 3);
                before.send([1u8], other, 0).await?;
                let step = async |group: &Group| {
                    group.send([2u8], other, 0).await?;
                    group.with_priority(Priority::Bulk).try_send(&[3u8; 20_000], other, 1)?;
                    group.split(0, 0).await?.send([4u8], other, 0).await?;
                    Err::<(), _>(Error::Invalid { problem: "bad input".into() })
                };
                assert!(group.commit(step).await.is_err());
                assert_eq!(before.recv([0u8], None, 0).await?.0, [1]);
            }
            crate::memory::drains(&rank).await;
            group.barrier().await?;
            // Nobody receives this one, and its step commits.
            group.commit(async |group| if group.rank() == 2 { group.try_send(&[5u8], 0, 0) } else { Ok(()) }).await
        });
        assert_eq!(job.unwrap_err(), Error::Unreceived { rank: 0, count: 1 });
    }
}
