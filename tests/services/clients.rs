//! Processes that use a job without being in it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use conga::prelude::*;
use conga::{Client, Config, Departure, Error, Lane, Mesh, Result};
use futures::{StreamExt, TryStreamExt};

use crate::worker::*;
use crate::{KEY, assert_says, count, eventually, in_app, shut_down};

fn config() -> Config {
    Config::new().key(KEY).measure(false).start_timeout(Duration::from_secs(30))
}

async fn connect(config: Config, rank: &Rank) -> Result<Client> {
    config.connect(&rank.address().unwrap()).await
}

#[test]
fn clients_use_every_rank_and_leave_no_trace() {
    for lanes in [&[Lane::Shm, Lane::Quic, Lane::Tls][..], &[Lane::Quic], &[Lane::Tls], &[Lane::Tcp]] {
        in_app(async {
            let config = config().lanes(lanes.iter().copied());
            let (ranks, probe) = (config.clone().start_local(3).await?, Probe::new());
            ranks.iter().try_for_each(|rank| Worker::start(rank, &probe))?;
            let visits = ranks.iter().map(async |through| {
                let client = connect(config.clone(), through).await?;
                let workers: Mesh<Worker> = client.pool("worker").members(3).await?;
                assert_eq!(workers.ask_all(&Square(5)).await?, [(0, 25), (1, 25), (2, 25)]);
                workers.tell_all(&Note(6)).await?;
                let worker: Remote<Worker> = client.lookup(2, "worker").await?;
                let large = Items { count: 5, bytes: (1 << 20) + 1, ..Items::ENDLESS };
                let items: Vec<_> = worker.ask_stream(&large).try_collect().await?;
                assert!(items == (0..5).map(|number| (number, pattern(number, large.bytes))).collect::<Vec<_>>());
                worker.tell(&Note(7)).await?;
                client.shutdown().await?;
                assert_says(worker.ask(&Square(1)).await.unwrap_err(), &["the client has shut down"]);
                Ok::<_, Error>(())
            });
            futures::future::try_join_all(visits).await?;
            assert_eq!([5, 6, 7].map(|each| probe.begun().iter().filter(|seen| **seen == each).count()), [9, 9, 3]);
            for rank in &ranks {
                let left = || ["clients", "look-ups", "monitors"].map(|table| count(rank, table));
                eventually("the clients are forgotten", async || left() == [0; 3]).await;
                assert_eq!(rank.size(), 3);
            }
            let sums = futures::future::try_join_all(ranks.iter().map(|rank| rank.world().all_reduce([1u8], Sum)));
            assert_eq!(sums.await?, [[3]; 3]);
            shut_down(&ranks).await
        });
    }
}

#[test]
fn a_client_outlives_the_rank_that_it_came_through_and_hears_of_the_jobs_end() {
    in_app(async {
        let (ranks, probe) = (config().start_local(3).await?, Probe::new());
        ranks.iter().try_for_each(|rank| Worker::start(rank, &probe))?;
        let pool = connect(config(), &ranks[0]).await?;
        let (client, pool) = (pool.clone(), pool.pool::<Worker>("worker"));
        let workers = pool.members(3).await?;
        conga::testing::kill(&ranks[1], 0).await?;
        assert!(matches!(workers[0].ask(&Square(1)).await, Err(Error::RankLost { rank: 0, .. })));
        for number in 0..10 {
            assert!(pool.ask(&Square(number)).await?.0 > 0);
        }
        // One that comes later does not wait for the dead.
        let later = connect(config().timeout(None), &ranks[2]).await?;
        assert_eq!(later.pool::<Worker>("worker").members(0).await?.len(), 2);

        let mut items = workers[1].ask_stream(&Items { stall: 1, ..Items::ENDLESS });
        items.next().await.unwrap()?;
        shut_down(&ranks).await?;
        assert_eq!(items.next().await, Some(Err(Error::RankLost { rank: 1, how: Departure::Left })));
        client.shutdown().await.and(later.shutdown().await)
    });
}

#[test]
fn a_client_that_leaves_has_its_streams_dropped_and_hears_of_its_lost_tells() {
    in_app(async {
        let (ranks, probe) = (config().start_local(1).await?, Probe::new());
        Worker::start(&ranks[0], &probe)?;
        let client = connect(config(), &ranks[0]).await?;
        let worker: Remote<Worker> = client.lookup(0, "worker").await?;
        let mut items = worker.ask_stream(&Items::ENDLESS);
        items.next().await.unwrap()?;
        drop(client);
        eventually("it is dropped", async || probe.live_streams.load(SeqCst) == 0).await;

        let client = connect(config(), &ranks[0]).await?;
        let worker: Remote<Worker> = client.lookup(0, "worker").await?;
        worker.tell(&Block).await?;
        worker.tell(&Stop).await?;
        worker.tell(&Note(1)).await?;
        probe.gate.add_permits(1);
        assert!(matches!(client.shutdown().await, Err(Error::ActorStopped { .. })));
        shut_down(&ranks).await
    });
}

#[test]
fn a_client_that_cannot_be_served_is_told_why() {
    in_app(async {
        let ranks = config().start_local(2).await?;
        for (config, cause) in [
            (config().key("another key, as long as it must be"), "holds a different key"),
            (Config::new(), "CONGA_KEY"),
            (config().max_message_bytes(99), "CONGA_MAX_MESSAGE"),
            (config().lanes([Lane::Shm]), "CONGA_LANES"),
        ] {
            assert_says(connect(config, &ranks[1]).await.unwrap_err(), &[cause]);
        }
        assert_says(config().connect("nowhere").await.unwrap_err(), &["host:port"]);
        let client = connect(config().lanes([Lane::Tcp]), &ranks[0]).await?;
        assert_says(client.lookup::<Worker>(0, "worker").await.unwrap_err(), &["CONGA_LANES"]);
        for rank in [2, 65_536, 65_537] {
            assert!(matches!(client.lookup::<Worker>(rank, "worker").await, Err(Error::NoSuchRank { .. })));
            assert!(matches!(ranks[0].lookup::<Worker>(rank, "worker").await, Err(Error::NoSuchRank { .. })));
        }
        client.shutdown().await?;
        shut_down(&ranks).await
    });
}
