//! After a dropped call that makes a group or agrees, all ranks can find their way to one group again.

use conga::prelude::*;
use conga::{Error, Result, Revocation};
use futures::TryFutureExt;
use futures::future::{join_all, try_join, try_join_all};

use super::sweep::{Boxed, DROPPER, OTHERS, SMALL, Trial, boxed, is_cancelled, is_revoked, sweep, sweep_each};

/// Puts the dropper's between the others'.
fn in_order<T>(own: T, mut others: Vec<T>) -> Vec<T> {
    others.insert(DROPPER, own);
    others
}

#[test]
fn a_split_revokes_its_parent_or_fails_the_calls_on_the_new_group() {
    type Split = fn(&Group) -> Boxed<'static, Group>;
    let calls: [(_, Split); 3] = [
        ("Group::split", |group| boxed(group.split(7, 0))),
        ("Group::split_by_host", |group| boxed(group.split_by_host())),
        ("Group::subgroup", |group| boxed(group.subgroup(&[0, 1, 2]).map_ok(Option::unwrap))),
    ];
    sweep_each(&calls, SMALL, async |trial, split| {
        let groups = trial.groups().await?;
        let others = async { Ok(join_all(OTHERS.map(|other| split(&groups[other]))).await) };
        let (own, others) = trial.cut(|| split(&groups[DROPPER]), boxed(others)).await;
        let (others, is_parent_revoked) = (others.await?, is_revoked(&groups).await);
        if let Some(own) = own {
            let new = in_order(own, others).into_iter().collect::<Result<Vec<_>>>()?;
            assert!(!is_parent_revoked && !is_revoked(&new).await);
            return Ok(());
        }
        let barriers = others.iter().map(async |new| new.clone()?.barrier().await);
        for error in join_all(barriers).await.into_iter().map(Result::unwrap_err) {
            // If the parent is revoked, the split may have failed on one of the others too.
            let is_abandoned = matches!(error, Error::Collective { cause: Revocation::Dropped { rank }, .. }
                if rank == DROPPER || is_parent_revoked);
            assert!(is_abandoned || (is_parent_revoked && is_cancelled(&error)), "{error}");
        }
        Ok(())
    });
}

#[test]
fn subgroup_among_can_be_called_again() {
    // The first of the ranks gathers from the others.
    let calls = [("Group::subgroup_among", [0, 1, 2]), ("Group::subgroup_among", [1, 2, 0])];
    sweep_each(&calls, SMALL, async |trial, ranks| {
        let groups = trial.groups().await?;
        let attempt = async |rank: usize| groups[rank].subgroup_among(&ranks, "again").await;
        let use_or_retry = async |rank: usize, mut made: Option<Result<Group>>| {
            for _ in 0..3 {
                let new = match made.take() {
                    Some(made) => made,
                    None => attempt(rank).await,
                };
                if let Ok(ids) = async { new?.all_gather(vec![rank as u64]).await }.await {
                    assert_eq!(ids, ranks.map(|rank| rank as u64));
                    return Ok(());
                }
            }
            panic!("rank {rank} finds no group");
        };
        let others = try_join_all(OTHERS.map(|other| use_or_retry(other, None)));
        let (own, others) = trial.cut(|| boxed(attempt(DROPPER)), boxed(others)).await;
        try_join(use_or_retry(DROPPER, own), others).await.map(drop)
    });
}

#[test]
fn a_vote_counts() {
    sweep("Group::agree", SMALL, async |trial| {
        let (groups, flag) = (trial.groups().await?, trial.number.is_multiple_of(3));
        let others = async { try_join_all(OTHERS.map(|other| groups[other].agree(true))).await };
        let (own, others) = trial.cut(|| boxed(groups[DROPPER].agree(flag)), boxed(others)).await;
        let next = groups[DROPPER].agree(!flag);
        let first: Vec<_> = others.await?.into_iter().chain(own.transpose()?).collect();
        let (next, others) = try_join(next, try_join_all(OTHERS.map(|other| groups[other].agree(true)))).await?;
        assert!(first.iter().all(|agreement| agreement.all == flag && agreement.lost.is_empty()));
        assert!(others.iter().chain([&next]).all(|agreement| agreement.all != flag));
        Ok(())
    });
}

async fn cut_shrink(trial: &Trial, groups: &[Group]) -> Result<(Option<Group>, Vec<Group>)> {
    let others = async { try_join_all(OTHERS.map(|other| groups[other].shrink())).await };
    let (own, others) = trial.cut(|| boxed(groups[DROPPER].shrink()), boxed(others)).await;
    Ok((own.transpose()?, others.await?))
}

#[test]
fn the_next_shrink_gives_the_group_that_the_others_have() {
    sweep("Group::shrink", SMALL, async |trial| {
        let groups = trial.groups().await?;
        let (own, others) = cut_shrink(trial, &groups).await?;
        let own = match own {
            Some(own) => own,
            None => groups[DROPPER].shrink().await?,
        };
        assert!(!is_revoked(&in_order(own, others)).await);
        Ok(())
    });
}

#[test]
fn a_rank_that_gives_up_after_a_shrink_fails_the_calls_on_the_new_group() {
    sweep_each(&[("Group::shrink", false), ("Group::shrink", true)], SMALL, async |trial, leaves| {
        let groups = trial.groups().await?;
        let (None, others) = cut_shrink(trial, &groups).await? else { return Ok(()) };
        let barriers = join_all(others.iter().map(Group::barrier));
        if leaves {
            drop(trial.dropper().shutdown());
            trial.expect_shutdown("");
        } else {
            drop(groups);
        }
        for error in barriers.await.into_iter().map(Result::unwrap_err) {
            crate::assert_says(error, &["rank 1"]);
        }
        Ok(())
    });
}

/// Two collectives with a pause between them, so that the step can be dropped while neither runs.
async fn step(group: &Group, seed: u64, fails: bool) -> Result<[u64; 2]> {
    let first = group.all_reduce(vec![seed], Sum).await?[0];
    tokio::task::yield_now().await;
    let second = group.all_reduce(vec![100 * seed], Sum).await?[0];
    if fails { Err(Error::Invalid { problem: "bad input".into() }) } else { Ok([first, second]) }
}

/// Commits a step until that succeeds, and gives how often it failed.
pub async fn recover(group: &mut Group) -> usize {
    for failures in 0..3 {
        if let Ok(sums) = group.commit(async |group| step(group, 2, false).await).await {
            assert_eq!(sums, [2, 200].map(|each| each * group.size() as u64));
            return failures;
        }
    }
    panic!("rank {} commits nothing", group.rank());
}

#[test]
fn a_step_is_committed_by_all_or_all_hear_of_it() {
    // If the step fails on rank 0, the others move to a fresh group.
    sweep_each(&[("Group::commit", false), ("Group::commit", true)], SMALL, async |trial, fails| {
        let mut groups = trial.groups().await?;
        let mut own = groups.remove(DROPPER);
        let commit = async |group: &mut Group| group.commit(async |g| step(g, 1, fails && g.rank() == 0).await).await;
        let others = groups.into_iter().map(async |mut group| {
            let first = commit(&mut group).await;
            Ok((first, recover(&mut group).await, group))
        });
        let (mut first, others) = trial.cut(|| boxed(commit(&mut own)), boxed(try_join_all(others))).await;
        let dropper = async {
            if trial.polls() == 0 {
                first = Some(commit(&mut own).await);
            }
            Ok(recover(&mut own).await)
        };
        let (failures, others) = try_join(dropper, others).await?;
        let mut groups = Vec::new();
        for (theirs, their_failures, group) in others {
            assert!(theirs.as_ref().is_ok_and(|sums| *sums == [3, 300] && !fails) || theirs.is_err());
            match &first {
                Some(first) => assert_eq!((theirs.is_ok(), first.is_ok(), failures), (!fails, !fails, 0)),
                None if theirs.is_ok() => assert_eq!((failures, their_failures), (1, 1)),
                None => {}
            }
            groups.push(group);
        }
        assert!(!is_revoked(&in_order(own, groups)).await);
        Ok(())
    });
}

#[test]
fn the_others_commit_without_a_rank_that_drops_its_step_and_leaves() {
    sweep("Group::commit", SMALL, async |trial| {
        let mut groups = trial.groups().await?;
        let mut own = groups.remove(DROPPER);
        let others = groups.into_iter().map(async |mut group| {
            let size = group.size();
            let mut sums = group.commit(async |group| step(group, 1, false).await).await;
            // A rank that drops the call after it has voted still counts, so it fails a step that another is still in.
            if sums.is_err() {
                assert_eq!(group.size(), size);
                sums = group.commit(async |group| step(group, 1, false).await).await;
                assert_eq!(group.size(), size - 1);
            }
            assert_eq!(sums?, [1, 100].map(|each| each * group.size() as u64));
            Ok(())
        });
        let call = boxed(own.commit(async |group| step(group, 1, false).await));
        let (first, others) = trial.cut(|| call, boxed(try_join_all(others))).await;
        if first.transpose()?.is_none() {
            drop(trial.dropper().shutdown());
            trial.expect_shutdown("");
        }
        others.await.map(drop)
    });
}
