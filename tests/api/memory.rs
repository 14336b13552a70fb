//! Memory domains in a running job.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use conga::memory::{DomainKind, DomainLimits, EventKind, MemoryKind, Recovery, Shortage};
use conga::prelude::*;
use conga::{Config, Error, Revocation};

use crate::actors::*;
use crate::{assert_says, lanes, on_each, on_each_lane, protocols};

fn used(rank: &Rank, kind: DomainKind) -> usize {
    rank.memory().usage().iter().filter(|usage| usage.domain.kind == kind).map(|usage| usage.total()).sum()
}

/// Frames and acknowledgements may still be on their way.
pub async fn drains(rank: &Rank) {
    for _ in 0..6000 {
        if rank.memory().usage().iter().all(|usage| usage.total() == 0) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("rank {} still holds {:#?}", rank.id(), rank.memory());
}

#[test]
fn buffers_are_charged_to_their_domain_and_refused_past_its_limit() {
    let job = Config::new().memory("user=1MiB").local(2, async |rank| {
        let cache = rank.memory().domain(7, DomainLimits::total(64 << 10));
        let (plain, cached) = (rank.alloc::<f32>(1000)?, rank.alloc_in::<u8>(&cache, 5000)?);
        assert_eq!((used(&rank, DomainKind::User), cache.usage().of(MemoryKind::Shared)), (4096 + 8192, 8192));
        let Err(Error::OutOfMemory { failure }) = rank.alloc_in::<u64>(&cache, 8192) else { panic!() };
        assert_eq!((failure.source, failure.domain, failure.bytes), (Shortage::ReservationLimit, cache.id(), 65_536));
        assert_eq!((failure.domain.id, failure.domain.rank), (7, rank.id()));
        assert_says(rank.alloc::<u8>(2 << 20).unwrap_err(), &["2097152 bytes of shared memory", "user domain 0"]);
        let last = *rank.memory().events(0).events.last().unwrap();
        assert!(last.kind == EventKind::Failed(Shortage::ReservationLimit) && last.pool_bytes >= Some(8192));
        drop((plain, cached));
        drains(&rank).await;
        Ok(())
    });
    job.unwrap();
}

#[test]
fn a_policy_can_trim_the_pool_and_retry() {
    conga::local(1, async |rank| {
        drop(rank.alloc::<u8>(8 << 20)?);
        rank.memory().set_policy(|_, attempt| if attempt == 1 { Recovery::TrimAndRetry } else { Recovery::Decline });
        let next = rank.memory().events(0).next;
        rank.memory().fail_allocation(1);
        let _buffer = rank.alloc::<u8>(1)?;
        let [failed, trimmed, _] = rank.memory().events(next).events[..] else { panic!() };
        assert_eq!((failed.kind, trimmed.kind), (EventKind::Failed(Shortage::Physical), EventKind::Trimmed));
        assert!(failed.pool_bytes >= Some(8 << 20) && trimmed.pool_bytes < Some(1 << 20));
        Ok(())
    })
    .unwrap();
}

struct Keeper(conga::memory::Domain, Vec<Incoming<Hold>>);

impl Actor for Keeper {
    type Context = Context<Self>;
}

handler!(Keeper, Hold => (), |keeper, hold, _| {
    let mut hold = hold;
    if hold.keep(&keeper.0).is_ok() {
        keeper.1.push(hold);
    }
});
handler!(Keeper, Release => u64, |keeper, _, _| keeper.1.drain(..).count() as u64);
conga::remote!(Keeper: Hold, Release);

#[test]
fn a_message_that_is_kept_moves_from_the_queues_to_the_users_domain() {
    on_each_lane(2, async |rank| {
        let domain = rank.memory().domain(1, DomainLimits::total(20 * (1 << 20 | 4096)));
        rank.spawn("keeper", Keeper(domain.clone(), Vec::new()))?;
        let keeper: Remote<Keeper> = rank.lookup(1 - rank.id(), "keeper").await?;
        for _ in 0..25 {
            keeper.tell(&Hold(vec![1; 1 << 20].into())).await?;
        }
        keeper.flush().await?;
        rank.world().barrier().await?;
        assert_eq!((Some(domain.usage().total()), used(&rank, DomainKind::Queues)), (domain.usage().limit, 0));
        rank.world().barrier().await?;
        assert_eq!(keeper.ask(&Release).await?, 20);
        drains(&rank).await;
        Ok(())
    });
}

#[test]
fn many_flooded_actors_share_one_pool() {
    on_each(lanes().map(|config| config.memory("queues=12MiB")), 3, async |rank| {
        let names: Vec<_> = (0..40).map(|index| format!("log {index}")).collect();
        if rank.id() > 0 {
            let hold = Hold(vec![1; 1 << 20].into());
            let floods = names.iter().map(async |name| rank.lookup::<Log>(0, name).await?.tell(&hold).await);
            return futures::future::try_join_all(floods).await.map(drop);
        }
        names.iter().try_for_each(|name| rank.spawn(name, Log::default()).map(drop))?;
        let mut released = 0;
        while released < 80 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            for name in &names {
                released += rank.lookup::<Log>(0, name).await?.ask(&Release).await?;
            }
        }
        let queues = rank.memory().usage().into_iter().find(|usage| usage.domain.kind == DomainKind::Queues).unwrap();
        assert!((1 << 20..=12 << 20).contains(&queues.peak), "{queues:?}");
        Ok(())
    });
}

#[test]
fn a_collective_past_the_scratch_limit_fails_everywhere_with_the_domain() {
    let job = Config::new().lanes([conga::Lane::Tcp]).memory("scratch=4KiB").local(3, async |rank| {
        let ring = rank
            .world()
            .with_algorithm(&conga::Algorithm::named("ring"))
            .all_reduce(vec![1f32; 1 << 20], Sum)
            .await
            .unwrap_err();
        assert_says(ring, &["scratch domain 0", "over the reservation limit"]);
        drains(&rank).await;
        Ok(())
    });
    job.unwrap();
}

/// Messages, replies, a tagged transfer and a collective, of sizes that need memory at both ends.
async fn workload(rank: &Rank) -> Vec<conga::Result<()>> {
    let (world, ranks) = (rank.world(), rank.size());
    let log = next_log(rank).await.unwrap();
    let values = |rank: usize| (0..100_001).map(|index| (index * 3 + rank) as u64).collect::<Vec<_>>();
    let (next, previous) = ((rank.id() + 1) % ranks, (rank.id() + ranks - 1) % ranks);
    let mut outcomes = Vec::new();
    for bytes in [100_000, 1 << 20] {
        outcomes.push(log.ask(&Hold(vec![1; bytes].into())).await);
        outcomes.push(log.ask(&Produce(bytes as u64)).await.map(|reply| assert!(*reply == vec![7; bytes])));
    }
    log.ask(&Release).await.unwrap();
    let (sent, received) = futures::join!(world.send(values(rank.id()), next, 0), world.recv(values(9), previous, 0));
    outcomes.extend([sent.map(drop), received.map(|(got, _)| assert!(got == values(previous)))]);
    let sums = world.all_reduce(values(rank.id()), Sum).await;
    outcomes.push(sums.map(|sums| assert!(sums.into_iter().eq((0..100_001).map(|index| 9 * index + 3)))));
    outcomes
}

#[test]
fn failing_any_allocation_is_reported_and_leaves_nothing_held() {
    for config in lanes().take(3).chain(protocols().last()) {
        let failed = (1..200).take_while(|&nth| {
            let struck = Arc::new(AtomicBool::new(false));
            let noted = struck.clone();
            let job = config.clone().local(3, async move |rank| {
                rank.memory().fail_allocation(if rank.id() == 1 { nth } else { 0 });
                let outcomes = workload(&rank).await;
                for other in 0..3 {
                    rank.world().send_recv([0u8], (rank.id() + other) % 3, [0u8], None, 1 + other as u64).await?;
                }
                noted.fetch_or(rank.id() == 1 && rank.memory().fail_allocation(0) == 0, SeqCst);
                drains(&rank).await;
                Ok(outcomes)
            });
            let errors: Vec<_> = job.unwrap().into_iter().flatten().filter_map(Result::err).collect();
            for error in &errors {
                let (Error::OutOfMemory { failure }
                | Error::Collective { cause: Revocation::OutOfMemory { failure }, .. }) = error
                else {
                    panic!("allocation {nth} with {config:?}: {error}");
                };
                assert_eq!((failure.source, failure.domain.rank), (Shortage::Physical, 1));
            }
            assert_eq!(!errors.is_empty(), struck.load(SeqCst), "allocation {nth} with {config:?}");
            !errors.is_empty()
        });
        assert!((4..199).contains(&failed.count()));
    }
}

#[test]
fn cancelling_everything_leaves_nothing_held() {
    on_each(lanes().chain(protocols()), 3, async |rank| {
        let (world, log, next) = (rank.world(), next_log(&rank).await?, (rank.id() + 1) % 3);
        world.barrier().await?;
        let asks: Vec<_> = (0..20).map(|_| log.ask(&Produce(1 << 20))).collect();
        let others = (world.all_reduce(vec![1u8; 30 << 20], Sum), world.send(vec![1u8; 30 << 20], next, 0));
        tokio::time::sleep(Duration::from_millis(2)).await;
        drop((asks, others));
        drains(&rank).await;
        Ok(())
    });
}
