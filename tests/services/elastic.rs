//! Workers that join and leave a running job alone.

use std::cell::Cell;
use std::time::Duration;

use conga::prelude::*;
use conga::{Config, Departure, Error, Exit, Lane, Result};
use futures::future::try_join_all;
use futures::{FutureExt, TryStreamExt};

use crate::worker::*;
use crate::{KEY, assert_says, eventually, in_app, lanes, shut_down};

fn config() -> Config {
    Config::new().key(KEY).measure(false)
}

async fn join(config: Config, through: &Rank) -> Result<Rank> {
    config.join(&through.address().unwrap()).start().await
}

#[test]
fn newcomers_are_let_in_through_any_rank_and_pools_find_them() {
    for lanes in [&[Lane::Shm, Lane::Tls][..], &[Lane::Quic]] {
        in_app(async {
            let config = || config().lanes(lanes.iter().copied());
            let (mut ranks, probe) = (config().admit(true).start_local(3).await?, Probe::new());
            let client = config().connect(&ranks[0].address().unwrap()).await?;
            let pools = [ranks[0].pool::<Worker>("worker"), client.pool("worker")];
            // A rank that has returned, or whose thread is busy, holds nothing up.
            let returned = ranks[2].shutdown();
            ranks[1].spawn("busy", Worker::new(&ranks[1], &probe))?;
            let blocked = ranks[0].lookup::<Worker>(1, "busy").await?.ask(&Block);
            ranks.extend(try_join_all([0, 1, 1].map(|through| join(config(), &ranks[through]))).await?);
            probe.gate.add_permits(1);
            blocked.await?;
            ranks[3..].sort_by_key(Rank::id);
            ranks.push(join(config(), &ranks[4]).await?);
            for (id, rank) in ranks.iter().enumerate().skip(3) {
                assert_eq!((rank.id(), rank.world().all_reduce([1u8], Sum).await?), (id, [1]));
                Worker::start(rank, &probe)?;
            }
            for pool in pools.into_iter().chain([ranks[6].pool("worker")]) {
                assert_eq!(pool.members(4).await?.ask_all(&Square(2)).await?, [3, 4, 5, 6].map(|rank| (rank, 4)));
            }
            assert_says(ranks[5].world().clone().grow().await.unwrap_err(), &["CONGA_ADMIT"]);
            client.shutdown().await?;
            shut_down(&ranks).await.and(returned.await)
        });
    }
}

#[test]
fn a_job_goes_on_admitting_when_its_founders_have_gone_one_by_one() {
    in_app(async {
        let founders = config().admit(true).start_local(4).await?;
        let mut newcomers = vec![join(config(), &founders[0]).await?];
        conga::testing::kill(&founders[0], 0).await?;
        newcomers.push(join(config(), &founders[1]).await?);
        founders[1].drain().await.and(founders[1].shutdown().await)?;
        newcomers.push(join(config(), &newcomers[0]).await?);
        conga::testing::kill(&founders[2], 2).await?;
        founders[3].drain().await.and(founders[3].shutdown().await)?;
        newcomers.push(join(config(), &newcomers[1]).await?);
        assert_eq!(newcomers.iter().map(Rank::id).collect::<Vec<_>>(), [4, 5, 6, 7]);
        shut_down(&newcomers).await
    });
}

#[test]
fn a_rank_drains_amid_requests_and_none_fails_or_runs_twice() {
    for (config, leaver) in lanes().zip([1, 0].into_iter().cycle()) {
        println!("with {config:?}");
        in_app(async {
            let (ranks, probe) = (config.start_local(3).await?, Probe::new());
            ranks[..2].iter().try_for_each(|rank| Worker::start(rank, &probe))?;
            let pool = ranks[2].pool::<Worker>("worker");
            let leaving = pool.members(2).await?[leaver].clone();
            let items = leaving.ask_stream(&Items { count: 9, bytes: 1 << 20, stall: 3, ..Items::ENDLESS });
            let (has_left, next) = (Cell::new(false), Cell::new(0));
            let number = || next.replace(next.get() + 1);
            let asks = try_join_all((0..5).map(async |_| {
                while !has_left.get() {
                    let number = number();
                    assert_eq!(pool.ask(&Square(number)).await?.1, number * number);
                    tokio::task::yield_now().await;
                }
                Ok(())
            }));
            let tells = async {
                loop {
                    let number = number();
                    if let Err(error) = leaving.tell(&Note(number)).await {
                        assert_eq!(error, Error::RankLost { rank: leaver, how: Departure::Drained });
                        probe.gate.add_permits(1);
                        return Ok(number);
                    }
                    tokio::task::yield_now().await;
                }
            };
            let leave = async {
                eventually("they are busy", async || next.get() > 200).await;
                ranks[leaver].drain().await?;
                ranks[leaver].shutdown().inspect(|_| has_left.set(true)).await
            };
            let (_, refused, items, ()) = futures::try_join!(asks, tells, items.try_collect::<Vec<_>>(), leave)?;
            assert!(items == (0..9).map(|number| (number, pattern(number, 1 << 20))).collect::<Vec<_>>());
            let mut begun = probe.begun();
            begun.sort();
            assert!(begun.into_iter().eq((0..next.get()).filter(|number| *number != refused)));
            assert_eq!((leaving.monitor().await, pool.ask(&Square(2)).await?), (Exit::RankLeft, (1 - leaver, 4)));
            shut_down(&ranks).await
        });
    }
}

#[test]
fn a_drain_that_takes_too_long_fails_and_so_does_the_call_that_it_cuts_off() {
    in_app(async {
        let (ranks, probe) = (config().linger(Duration::from_millis(50)).start_local(2).await?, Probe::new());
        Worker::start(&ranks[1], &probe)?;
        let stuck = ranks[0].lookup::<Worker>(1, "worker").await?.ask(&SquareLater(1));
        probe.until_waiting(1).await;
        assert_says(ranks[1].drain().await.unwrap_err(), &["draining", "CONGA_LINGER"]);
        assert_says(ranks[1].shutdown().await.unwrap_err(), &["CONGA_LINGER"]);
        assert_eq!(stuck.await, Err(Error::RankLost { rank: 1, how: Departure::Drained }));
        ranks[0].shutdown().await
    });
}

#[test]
fn a_draining_rank_gets_no_work_from_its_own_pool_or_a_late_client_and_waits_for_no_cancelled_ask() {
    in_app(async {
        let (ranks, probes) = (config().start_local(2).await?, [Probe::new(), Probe::new()]);
        ranks.iter().zip(&probes).try_for_each(|(rank, probe)| Worker::start(rank, probe))?;
        let own = ranks[1].pool::<Worker>("worker");
        let leaving = own.members(2).await?[1].clone();
        let wanted = leaving.ask(&SquareLater(1));
        probes[1].until_waiting(1).await;
        let unwanted = leaving.cancellable().ask(&SquareLater(2));
        probes[1].until_waiting(2).await;
        drop(unwanted);
        let meanwhile = async {
            let client = config().connect(&ranks[0].address().unwrap()).await?;
            for pool in [own, client.pool("worker")] {
                for key in 0..20 {
                    assert_eq!(pool.by_key(key).ask(&Square(3)).await?, (0, 9));
                }
                assert_eq!(pool.members(0).await?.len(), 1);
            }
            probes[1].gate.add_permits(1);
            assert_eq!(wanted.await?, (1, 1));
            client.shutdown().await
        };
        futures::try_join!(ranks[1].drain(), meanwhile)?;
        shut_down(&ranks).await
    });
}
