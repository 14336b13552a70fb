//! Collective actors: a user's own, and the three that are shipped.

use std::time::Duration;

use conga::prelude::*;
use conga::protocols::{CompressedAllReduce, Compression, Gossip, Quorum, QuorumAllReduce};
use conga::{Config, Departure, Interruption, Team};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedSender, unbounded};

use crate::actors::handler;
use crate::{assert_says, lanes, on_each, on_each_lane};

/// Goes once round the team, and each member adds to it.
#[conga::message]
struct Token(Vec<u32>);

#[derive(Debug, PartialEq)]
enum Seen {
    Total(Vec<u32>),
    Interruption(Interruption),
}

struct Relay(Team<Relay>, UnboundedSender<Seen>);

impl Actor for Relay {
    type Context = Context<Self>;
}

handler!(Relay, Token => ResponseFuture<()>, |relay, token, _| {
    let (team, seen, Token(values)) = (relay.0.clone(), relay.1.clone(), token.decode().unwrap());
    Box::pin(async move {
        let rank = team.group().rank();
        let (values, _) = team.reduce(values, vec![1 << rank; 100_001], Sum).await.unwrap();
        match team.peers().get(rank + 1) {
            Some(next) => next.tell(&Token(values)).await.unwrap(),
            None => seen.unbounded_send(Seen::Total(values)).unwrap(),
        }
    })
});
conga::remote!(Relay: Token);

impl Handler<Interruption> for Relay {
    type Result = ();

    fn handle(&mut self, interruption: Interruption, _: &mut Context<Self>) {
        let _ = self.1.unbounded_send(Seen::Interruption(interruption));
    }
}

async fn relay(group: &Group) -> conga::Result<(Team<Relay>, impl StreamExt<Item = Seen> + Unpin + use<>)> {
    let (seen, all_seen) = unbounded();
    Ok((group.spawn(|team, _| Relay(team, seen)).await?.1, all_seen))
}

#[test]
fn a_collective_actor_messages_its_peers_reduces_and_is_cancelled() {
    on_each_lane(4, async |rank| {
        let reversed = rank.world().split(0, -(rank.id() as i64)).await?;
        let (team, mut seen) = relay(&reversed).await?;
        if reversed.rank() == 0 {
            team.peers()[0].tell(&Token((0..100_001).collect())).await?;
        } else if reversed.rank() == 3 {
            assert_eq!(seen.next().await, Some(Seen::Total((15..100_016).collect())));
        }
        team.settle().await?;
        reversed.barrier().await?;
        if reversed.rank() == 1 {
            team.cancel();
        }
        assert_eq!(seen.next().await, Some(Seen::Interruption(Interruption::Cancelled { rank: 1 })));
        assert_says(team.group().barrier().await.unwrap_err(), &["rank 2 cancelled"]);
        reversed.barrier().await
    });
}

/// Rank 1 fails once `body` has returned there. The other ranks must pass.
fn with_a_failure(ranks: usize, body: impl AsyncFn(Rank) -> conga::Result<()> + Send + Sync + 'static) {
    let (passed, passes) = std::sync::mpsc::channel();
    let job = Config::new().local(ranks, async move |rank| {
        let id = rank.id();
        body(rank).await.unwrap();
        passed.send(id).unwrap();
        if id == 1 { Err(conga::Error::Invalid { problem: "gave up".into() }) } else { Ok(()) }
    });
    assert_says(job.unwrap_err(), &["gave up"]);
    assert_eq!(passes.try_iter().count(), ranks);
}

/// Lets rank 1 go on only once all others have finished their collectives, which its failure would fail.
async fn before_the_failure(rank: &Rank) -> conga::Result<()> {
    if rank.id() != 1 {
        return rank.world().send([0u8], 1, 0).await.map(drop);
    }
    futures::future::try_join_all((1..rank.size()).map(|_| rank.world().recv([0u8], None, 0))).await.map(drop)
}

#[test]
fn a_collective_actor_is_told_of_a_failure() {
    with_a_failure(3, async |rank| {
        let (_team, mut seen) = relay(rank.world()).await?;
        before_the_failure(&rank).await?;
        if rank.id() != 1 {
            let lost = Interruption::RankLost { rank: 1, how: Departure::Failed("gave up".into()) };
            assert_eq!(seen.next().await, Some(Seen::Interruption(lost)));
        }
        Ok(())
    });
}

#[test]
fn compression_sends_k_values_loses_nothing_and_gives_all_the_same_bits() {
    on_each(lanes().take(2), 3, async |rank| {
        let gradient = |rank: usize, step: usize| {
            (0..101).map(|index| ((index * 37 + rank * 11 + step) % 41) as f32 * 0.1 - 2.0).collect::<Vec<_>>()
        };
        for (compression, most) in
            [(Compression::TopK(7), 21), (Compression::RandomK(7), 7), (Compression::TopK(500), 101)]
        {
            let (mut compressed, mut applied) =
                (CompressedAllReduce::start(rank.world(), 101, compression).await?, vec![0.0; 101]);
            for step in 0..30 {
                let sum = compressed.all_reduce(gradient(rank.id(), step)).await?;
                let bits: Vec<_> = sum.iter().map(|value| value.to_bits()).collect();
                assert!(rank.world().all_gather(bits.clone()).await?.chunks(101).all(|theirs| theirs == bits));
                assert!((1..=most).contains(&sum.iter().filter(|value| **value != 0.0).count()));
                applied.iter_mut().zip(sum).for_each(|(applied, sum)| *applied += sum);
            }
            let unsent = rank.world().all_reduce(compressed.residual().await?, Sum).await?;
            for index in 0..101 {
                let exact: f32 = (0..90).map(|each| gradient(each % 3, each / 3)[index]).sum();
                assert!((applied[index] + unsent[index] - exact).abs() < 1e-3, "{compression:?} at {index}");
            }
        }
        let mut top = CompressedAllReduce::start(rank.world(), 4, Compression::TopK(1)).await?;
        assert_eq!(top.all_reduce(vec![1.0, -3.0, 2.0, 0.0]).await?, [0.0, -9.0, 0.0, 0.0]);
        assert_eq!(top.all_reduce(vec![0.0; 4]).await?, [0.0, 0.0, 6.0, 0.0]);
        Ok(())
    });
}

#[test]
fn a_quorum_goes_on_without_a_straggler_and_says_who_contributed() {
    for straggler in [0, 2] {
        on_each_lane(4, async move |rank| {
            let mut quorum = QuorumAllReduce::start(rank.world(), Quorum::of(3)).await?;
            let (mine, others) =
                (vec![(1 << rank.id()) as f32; 1001], (0..4).filter(|id| *id != straggler).collect::<Vec<_>>());
            let rounds = if rank.id() == straggler { 4..5 } else { 0..5 };
            if rank.id() == straggler {
                rank.world().barrier().await?;
            }
            for round in rounds {
                let decision = quorum.all_reduce(mine.clone()).await?;
                assert_eq!((decision.round, &decision.contributors), (round, &others));
                assert!(decision.sum == [(15 - (1 << straggler)) as f32; 1001]);
            }
            if rank.id() != straggler {
                rank.world().barrier().await?;
            }
            let mut patient =
                QuorumAllReduce::start(rank.world(), Quorum::of(2).with_grace(Duration::from_secs(600))).await?;
            assert_eq!(patient.all_reduce(vec![1.0]).await?.sum, [4.0]);
            Ok(())
        });
    }
}

#[test]
fn a_quorum_outlives_a_failure_and_says_when_too_few_are_left() {
    with_a_failure(4, async |rank| {
        let mut quorum =
            QuorumAllReduce::start(rank.world(), Quorum::of(3).with_grace(Duration::from_secs(600))).await?;
        before_the_failure(&rank).await?;
        if rank.id() != 1 {
            assert_eq!(quorum.all_reduce(vec![1.0]).await?.contributors, [0, 2, 3]);
        }
        if rank.id() % 2 == 0 {
            assert_says(quorum.all_reduce(vec![1.0]).await.unwrap_err(), &["only 2 ranks are left for a quorum of 3"]);
        }
        Ok(())
    });
}

#[test]
fn gossip_converges_to_the_mean_and_conserves_it() {
    for (config, ranks) in lanes().zip([7, 1, 2, 4, 5]) {
        on_each([config], ranks, async move |rank| {
            let gossip = Gossip::start(rank.world(), vec![rank.id() as f32, 100.0]).await?;
            gossip.add(vec![0.0, if rank.id() == 0 { ranks as f32 } else { 0.0 }]).await?;
            let is_mean = |estimate: &[f32]| {
                (estimate[0] - (ranks - 1) as f32 / 2.0).abs() < 1e-3 && (estimate[1] - 101.0).abs() < 1e-3
            };
            let mut steps = 0;
            while rank.world().all_reduce([u8::from(is_mean(&gossip.step().await?))], Min).await? == [0] {
                steps += 1;
                assert!(steps < 500);
            }
            assert!(is_mean(&gossip.finish().await?));
            Ok(())
        });
    }
}
