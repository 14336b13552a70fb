//! No member of a team is left waiting for one that dropped a call.

use conga::prelude::*;
use conga::{Interruption, Result, Team};
use futures::channel::mpsc::{self, UnboundedReceiver};
use futures::future::{join_all, ok, try_join_all};
use futures::{StreamExt, TryFutureExt};

use super::store::{Put, Read, Store, block, lose_a_tell};
use super::sweep::{BOTH, Boxed, DROPPER, OTHERS, SMALL, Trial, boxed, is_cancelled, is_revoked, sweep};

fn spawn(group: &Group) -> Boxed<'static, (Team<Store>, UnboundedReceiver<Interruption>)> {
    let (sender, interruptions) = mpsc::unbounded();
    boxed(group.spawn(|_, _| Store::reporting_to(sender)).map_ok(|(_, team)| (team, interruptions)))
}

async fn teams(trial: &Trial) -> Result<Vec<Team<Store>>> {
    try_join_all(trial.job.ranks.iter().map(|rank| spawn(rank.world()).map_ok(|(team, _)| team))).await
}

fn groups(teams: &[Team<Store>]) -> Vec<Group> {
    teams.iter().map(|team| team.group().clone()).collect()
}

#[test]
fn a_member_that_has_started_its_actor_is_told_of_a_dropped_spawn() {
    sweep("Group::spawn", SMALL, async |trial| {
        let groups = trial.groups().await?;
        let others = async { Ok(join_all(OTHERS.map(|other| spawn(&groups[other]))).await) };
        let (own, others) = trial.cut(|| spawn(&groups[DROPPER]), boxed(others)).await;
        let (own, others, is_revoked) = (own.transpose()?, others.await?, is_revoked(&groups).await);
        for other in others {
            match other {
                Err(error) => assert!(own.is_none() && is_revoked && is_cancelled(&error), "{error}"),
                Ok((team, _)) if own.is_some() => assert!(team.peers()[DROPPER].ask(&Read).await?.is_empty()),
                Ok((team, mut interruptions)) => {
                    assert_eq!(interruptions.next().await, Some(Interruption::Cancelled { rank: DROPPER }));
                    assert!(team.peers()[DROPPER].ask(&Read).await.is_err() && team.group().barrier().await.is_err());
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_round_is_whole_or_fails() {
    sweep("Team::exchange", BOTH, async |trial| {
        let teams = teams(trial).await?;
        let round = |rank: usize| boxed(teams[rank].exchange([((rank + 1) % 3, trial.data(rank))]));
        let (own, others) = trial.cut(|| round(DROPPER), boxed(async { Ok(join_all(OTHERS.map(round)).await) })).await;
        let (others, is_revoked) = (others.await?, is_revoked(&groups(&teams)).await);
        for (rank, arrived) in OTHERS.into_iter().zip(others).chain(own.map(|own| (DROPPER, own))) {
            let sent = [((rank + 2) % 3, trial.data((rank + 2) % 3))];
            assert!(arrived.map_or_else(|error| is_revoked && is_cancelled(&error), |arrived| arrived == sent));
        }
        Ok(())
    });
}

#[test]
fn a_reduction_task_affects_nothing_else() {
    sweep("Team::reduce", BOTH, async |trial| {
        let teams = teams(trial).await?;
        let reduce = || boxed(teams[DROPPER].reduce(trial.data(1), trial.data(2), Max));
        let first = trial.cut(reduce, boxed(ok(()))).await.0.transpose()?;
        assert!(first.into_iter().chain([reduce().await?]).all(|both| both == (trial.data(2), trial.data(2))));
        assert!(!is_revoked(&groups(&teams)).await);
        Ok(())
    });
}

#[test]
fn the_others_settle_only_once_the_droppers_messages_are_handled() {
    sweep("Team::settle", SMALL, async |trial| {
        let teams = teams(trial).await?;
        let store = &teams[DROPPER].peers()[0];
        let (unblock, told) = (block(store).await?, store.tell(&Put(trial.bytes(1))));
        let others = async {
            let settled = join_all(OTHERS.map(|other| teams[other].settle()));
            unblock.await?;
            Ok((settled.await, teams[0].peers()[0].ask(&Read).await?))
        };
        let (own, others) = trial.cut(|| boxed(teams[DROPPER].settle()), boxed(others)).await;
        let ((settled, puts), is_revoked) = (others.await?, is_revoked(&groups(&teams)).await);
        assert!(own.transpose()?.is_none() || !is_revoked);
        for settled in settled {
            assert!(settled.map_or_else(|error| is_revoked && is_cancelled(&error), |()| puts == [trial.bytes(1)]));
        }
        told.await.and(store.flush().await)
    });
}

#[test]
fn a_dropped_settle_keeps_the_loss_that_it_had_found() {
    sweep("Team::settle", SMALL, async |trial| {
        let teams = teams(trial).await?;
        lose_a_tell(&trial.job, &teams[DROPPER].peers()[0]).await?;
        let others = async { Ok(join_all(OTHERS.map(|other| teams[other].settle())).await) };
        let (own, others) = trial.cut(|| boxed(teams[DROPPER].settle()), boxed(others)).await;
        others.await?;
        match own {
            Some(own) => crate::assert_says(own.unwrap_err(), &["stopped"]),
            None => trial.expect_shutdown("stopped"),
        }
        Ok(())
    });
}
