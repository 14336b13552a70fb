//! Starting, growing and ending a job, and waiting for memory.

use std::net::UdpSocket;
use std::time::Duration;

use conga::memory::{DomainLimits, MemoryKind};
use conga::prelude::*;
use conga::{Config, Departure, Error, Result, Revocation};
use futures::future::{join_all, ok, try_join, try_join_all};

use super::groups::recover;
use super::store::{Put, lose_a_tell};
use super::sweep::{DROPPER, Job, OTHERS, SMALL, Trial, boxed, is_revoked, sweep, sweep_each};

/// A job beside the trial's own.
struct Address {
    /// Holding the port on 127.0.0.1 keeps it free on 127.0.0.2.
    port: UdpSocket,
    config: Config,
}

impl Address {
    fn new(trial: &Trial) -> Self {
        let config = trial.config.clone().key("0123456789abcdef");
        let any = || Self { port: UdpSocket::bind("127.0.0.1:0").unwrap(), config: config.clone() };
        std::iter::repeat_with(any).find(|address| UdpSocket::bind(address.root()).is_ok()).unwrap()
    }

    fn root(&self) -> String {
        format!("127.0.0.2:{}", self.port.local_addr().unwrap().port())
    }

    async fn start(&self, rank: usize) -> Result<Rank> {
        self.config.clone().root(&self.root()).rank(rank, 3).start().await
    }
}

async fn shut_down(ranks: &[Rank]) -> Result<()> {
    try_join_all(ranks.iter().map(Rank::shutdown).collect::<Vec<_>>()).await.map(drop)
}

#[test]
fn a_rank_whose_start_is_dropped_joins_and_leaves() {
    sweep("Config::start", SMALL, async |trial| {
        let address = Address::new(trial);
        let others = try_join_all(OTHERS.map(|other| address.start(other)));
        let (own, others) = trial.cut(|| boxed(address.start(DROPPER)), boxed(others)).await;
        let own = async { if trial.polls() == 0 { address.start(DROPPER).await.map(Some) } else { own.transpose() } };
        let (own, mut ranks) = try_join(own, others).await?;
        ranks.extend(own);
        for barrier in join_all(ranks.iter().map(|rank| rank.world().barrier())).await {
            let left = Revocation::RankLost { rank: DROPPER, how: Departure::Left };
            let has_left = matches!(&barrier, Err(Error::Collective { cause, .. }) if *cause == left);
            assert!(if ranks.len() == 3 { barrier.is_ok() } else { has_left }, "{barrier:?}");
        }
        shut_down(&ranks).await
    });
}

#[test]
fn a_local_job_whose_start_is_dropped_ends() {
    sweep("Config::start_local", SMALL, async |trial| {
        let folder = tempfile::tempdir().unwrap();
        let trace = folder.path().join("trace.json");
        let start = || boxed(trial.config.clone().trace(&trace).start_local(3));
        match trial.cut(start, boxed(ok(()))).await.0 {
            Some(ranks) => shut_down(&ranks?).await?,
            None if trial.polls() == 0 => return Ok(()),
            None => {}
        }
        // Rank 0 opens the trace once the job has formed, and keeps it open until the job has ended.
        let is_open = || {
            let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
            descriptors.filter_map(|each| each.path().read_link().ok()).any(|file| file == trace)
        };
        while !trace.exists() || is_open() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    });
}

#[test]
fn a_shutdown_goes_on_and_the_next_call_has_its_outcome() {
    sweep_each(&[("Rank::shutdown", false), ("Rank::shutdown", true)], SMALL, async |trial, loses| {
        // The trial's own job has the thread that polls this.
        let job = Job::new(trial.config.clone().start_local(3).await?).await?;
        let store = job.store(0, "store").await?;
        match loses {
            true => lose_a_tell(&job, &store).await?,
            false => store.tell(&Put(trial.bytes(1))).await?,
        }
        let others = async { try_join_all(OTHERS.map(|other| job.ranks[other].shutdown())).await };
        let (first, others) = trial.cut(|| boxed(job.ranks[DROPPER].shutdown()), boxed(others)).await;
        others.await?;
        let outcome = job.ranks[DROPPER].shutdown().await;
        assert!(if loses { matches!(outcome, Err(Error::ActorStopped { .. })) } else { outcome.is_ok() });
        assert!(first.is_none_or(|first| first == outcome));
        Ok(())
    });
}

#[test]
fn after_a_dropped_growth_all_ranks_meet_in_the_grown_group() {
    sweep("Group::grow", SMALL, async |trial| {
        let address = Address::new(trial);
        let mut ranks = try_join_all([0, 1, 2].map(|rank| address.start(rank))).await?;
        let mut joining = boxed(address.config.clone().join(&address.root()).start());
        // Nothing says when the newcomer has reached the lobby. This is time enough for most trials.
        assert!(tokio::time::timeout(Duration::from_millis(50), &mut joining).await.is_err());
        let grow = async |mut group: Group| {
            while group.size() == 3 {
                // The recovery that follows sees to an error.
                let _ = group.grow().await;
            }
            recover(&mut group).await;
            Ok(group)
        };
        let newcomer = async {
            let rank = joining.await?;
            Ok((grow(rank.world().clone()).await?, rank))
        };
        let others = try_join(try_join_all(OTHERS.map(|other| grow(ranks[other].world().clone()))), newcomer);
        let mut own = ranks[DROPPER].world().clone();
        let (first, others) = trial.cut(|| boxed(own.grow()), boxed(others)).await;
        assert!(first.transpose()?.is_none_or(|added| own.size() == 3 + added));
        let (own, (mut groups, (grown, newcomer))) = try_join(grow(own), others).await?;
        groups.extend([own, grown]);
        assert!(!is_revoked(&groups).await);
        ranks.push(newcomer);
        shut_down(&ranks).await
    });
}

#[test]
fn a_request_for_memory_gives_up_its_place() {
    sweep("Domain::reserve", SMALL, async |trial| {
        let domain = trial.dropper().memory().domain(trial.number as u64, DomainLimits::total(4096));
        let held = domain.try_reserve(MemoryKind::Host, 4096)?;
        let release = async move {
            drop(held);
            Ok(())
        };
        let mut behind = None;
        let reserve = || {
            let first = domain.reserve(MemoryKind::Host, 4096);
            behind = Some(domain.reserve(MemoryKind::Host, 4096));
            boxed(first)
        };
        let (first, release) = trial.cut(reserve, boxed(release)).await;
        assert!(first.transpose()?.is_none_or(|first| first.bytes() == 4096));
        assert_eq!(try_join(behind.unwrap(), release).await?.0.bytes(), 4096);
        assert_eq!(domain.usage().total(), 0);
        Ok(())
    });
}
