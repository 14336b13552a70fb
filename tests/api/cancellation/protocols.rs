//! A protocol's call that has begun counts, whether or not anybody waits for its result.

use conga::prelude::*;
use conga::protocols::{CompressedAllReduce, Compression, Gossip, Quorum, QuorumAllReduce};
use futures::future::{join_all, ok, try_join, try_join_all};
use futures::{FutureExt, TryFutureExt};

use super::sweep::{Boxed, DROPPER, OTHERS, SMALL, Trial, boxed, sweep, sweep_each};

fn values(rank: usize, step: usize) -> Vec<f32> {
    vec![(3 * rank + 30 * step) as f32, 6.0]
}

fn sum(step: usize) -> Vec<f32> {
    vec![(9 + 90 * step) as f32, 18.0]
}

fn gossip(group: &Group) -> Boxed<'static, Gossip> {
    boxed(Gossip::start(group, values(group.rank(), 0)))
}

fn compressed(group: &Group, k: usize) -> Boxed<'static, CompressedAllReduce> {
    boxed(CompressedAllReduce::start(group, 2, Compression::TopK(k)))
}

fn quorum(group: &Group) -> Boxed<'static, QuorumAllReduce> {
    boxed(QuorumAllReduce::start(group, Quorum::of(3)))
}

/// The dropper's, and the others'.
async fn start<P>(trial: &Trial, start: impl Fn(&Group) -> Boxed<'static, P>) -> conga::Result<(P, Vec<P>)> {
    let mut all = try_join_all(trial.job.ranks.iter().map(|rank| start(rank.world()))).await?;
    Ok((all.remove(DROPPER), all))
}

/// Starts a protocol, and gives a future that sums the first values with it.
type Start = fn(&Group) -> Boxed<'static, Boxed<'static, Vec<f32>>>;

#[test]
fn the_others_get_an_error_after_a_dropped_start() {
    let calls: [(_, Start); 3] = [
        ("Gossip::start", |group| {
            let tripled = |mean: Vec<f32>| mean.iter().map(|mean| 3.0 * mean).collect();
            boxed(gossip(group).map_ok(move |gossip| boxed(gossip.finish().map_ok(tripled))))
        }),
        ("CompressedAllReduce::start", |group| {
            let values = values(group.rank(), 0);
            boxed(compressed(group, 2).map_ok(|mut sum| boxed(async move { sum.all_reduce(values).await })))
        }),
        ("QuorumAllReduce::start", |group| {
            let values = values(group.rank(), 0);
            boxed(quorum(group).map_ok(|mut sum| boxed(async move { Ok(sum.all_reduce(values).await?.sum) })))
        }),
    ];
    sweep_each(&calls, SMALL, async |trial, start| {
        let groups = trial.groups().await?;
        let others = async { Ok(join_all(OTHERS.map(|other| start(&groups[other]).try_flatten())).await) };
        let (own, others) = trial.cut(|| start(&groups[DROPPER]), boxed(others)).await;
        match own {
            Some(own) => assert_eq!(try_join(own?, others).await?, (sum(0), vec![Ok(sum(0)); 2])),
            None => assert!(others.await?.iter().all(Result::is_err)),
        }
        Ok(())
    });
}

#[test]
fn gossip_keeps_its_mean() {
    sweep_each(&[("Gossip::add", true), ("Gossip::step", false)], SMALL, async |trial, adds| {
        let (own, others) = start(trial, gossip).await?;
        let call = || if adds { boxed(own.add(vec![3.0, 0.0])) } else { boxed(own.step().map_ok(drop)) };
        let (result, steps) = trial.cut(call, boxed(try_join_all(others.iter().map(Gossip::step)))).await;
        result.transpose().and(steps.await)?;
        let mean = vec![if adds && trial.polls() > 0 { 4.0 } else { 3.0 }, 6.0];
        assert_eq!(try_join_all(others.into_iter().chain([own]).map(Gossip::finish)).await?, vec![mean; 3]);
        Ok(())
    });
}

#[test]
fn gossip_finishes() {
    sweep("Gossip::finish", SMALL, async |trial| {
        let (own, others) = start(trial, gossip).await?;
        own.step().await?;
        let others = async { try_join_all(others.into_iter().map(Gossip::finish)).await };
        let (own, others) = trial.cut(|| boxed(own.finish()), boxed(others)).await;
        assert!(others.await?.into_iter().chain(own.transpose()?).all(|mean| mean == [3.0, 6.0]));
        Ok(())
    });
}

#[test]
fn a_compressed_step_is_taken() {
    sweep("CompressedAllReduce::all_reduce", SMALL, async |trial| {
        let (mut own, others) = start(trial, |group| compressed(group, 2)).await?;
        let others = others.into_iter().zip(OTHERS).map(async |(mut other, rank)| {
            Ok([other.all_reduce(values(rank, 0)).await?, other.all_reduce(values(rank, 1)).await?])
        });
        let (first, others) =
            trial.cut(|| boxed(own.all_reduce(values(DROPPER, 0))), boxed(try_join_all(others))).await;
        assert!(first.transpose()?.is_none_or(|first| first == sum(0)));
        let rest = async {
            if trial.polls() == 0 {
                assert_eq!(own.all_reduce(values(DROPPER, 0)).await?, sum(0));
            }
            own.all_reduce(values(DROPPER, 1)).await
        };
        assert_eq!(try_join(rest, others).await?, (sum(1), vec![[sum(0), sum(1)]; 2]));
        Ok(())
    });
}

#[test]
fn the_residual_stays() {
    sweep("CompressedAllReduce::residual", SMALL, async |trial| {
        let (mut own, mut others) = start(trial, |group| compressed(group, 1)).await?;
        try_join_all(others.iter_mut().chain([&mut own]).map(|each| each.all_reduce(vec![1.0, 2.0]))).await?;
        let first = trial.cut(|| boxed(own.residual()), boxed(ok(()))).await.0.transpose()?;
        assert!(first.into_iter().chain([own.residual().await?]).all(|residual| residual == [1.0, 0.0]));
        Ok(())
    });
}

#[test]
fn a_contribution_that_is_repeated_counts_once() {
    sweep("QuorumAllReduce::all_reduce", SMALL, async |trial| {
        let (mut own, others) = start(trial, quorum).await?;
        let contribute = async |quorum: &mut QuorumAllReduce, rank, round| {
            let decision = quorum.all_reduce(values(rank, round)).await?;
            assert_eq!(
                (decision.round, decision.sum, decision.contributors),
                (round as u64, sum(round), vec![0, 1, 2])
            );
            Ok(())
        };
        let others = others.into_iter().zip(OTHERS).map(async |(mut other, rank)| {
            contribute(&mut other, rank, 0).await?;
            contribute(&mut other, rank, 1).await
        });
        let (first, others) = trial.cut(|| boxed(contribute(&mut own, DROPPER, 0)), boxed(try_join_all(others))).await;
        let rest = async {
            for round in usize::from(first.transpose()?.is_some())..2 {
                contribute(&mut own, DROPPER, round).await?;
            }
            Ok(())
        };
        try_join(rest, others).map(|both| both.map(drop)).await
    });
}
