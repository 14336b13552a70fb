//! Clients and workers as real processes.

use conga::prelude::*;
use conga::{Config, Departure, Error};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use rustix::process::Signal;

use crate::flow::kibibytes;
use crate::support::*;

#[conga::message(reply = Streamed<u64>)]
struct Count(u64);

/// The rank's clients, its running handlers, and its memory in KiB.
#[conga::message(reply = [usize; 3])]
struct Load;

#[conga::message]
struct Leave;

struct Counter(Rank);

#[conga::actor]
impl Counter {
    fn count(&mut self, Count(end): Count) -> impl Stream<Item = u64> {
        stream::iter(0..end)
    }

    fn load(&mut self, _: Load) -> [usize; 3] {
        let census = conga::__private::node(&self.0).census();
        let count = |table| census.iter().find(|(name, _)| *name == table).unwrap().1;
        [count("clients"), count("async handlers"), kibibytes("VmRSS:")]
    }

    fn leave(&mut self, _: Leave) {
        drop(self.0.drain());
    }
}

const KEY: &str = "a key of sixteen or more";

#[test]
fn a_client_that_is_killed_or_stopped_is_forgotten_and_harms_nobody() {
    if let Ok(address) = std::env::var("CLIENT_OF") {
        return futures::executor::block_on(async {
            let client = Config::new().key(KEY).connect(&address).await.unwrap();
            let mut numbers = client.lookup::<Counter>(0, "counter").await.unwrap().ask_stream(&Count(u64::MAX));
            numbers.next().await.unwrap().unwrap();
            println!("streaming");
            std::future::pending().await
        });
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let job = Config::new().key(KEY).timeout(Some(std::time::Duration::from_secs(2))).local(1, async move |rank| {
        rank.spawn("counter", Counter(rank.clone()))?;
        let counter: Remote<Counter> = rank.lookup(0, "counter").await?;
        for signal in [Signal::KILL, Signal::STOP] {
            let mut client = command(std::env::current_exe().unwrap());
            client.args([&test, "--exact", "--nocapture", "--quiet"]).env("CLIENT_OF", rank.address().unwrap());
            let mut client = Running::start(&mut client);
            let streaming = tokio::task::spawn_blocking(move || (client.line("streaming"), client).1);
            let client = streaming.await.unwrap();
            assert_eq!(counter.ask(&Load).await?[1], 1);
            client.signal(signal);
            while counter.ask(&Load).await?[..2] != [0, 0] {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        }
        Ok(())
    });
    job.unwrap();
}

#[test]
fn a_launched_job_goes_on_and_succeeds_when_a_rank_drains() {
    let rank = as_rank(async |rank: Rank| {
        rank.spawn("counter", Counter(rank.clone()))?;
        if rank.id() < 2 {
            return Ok(());
        }
        let counters = rank.pool::<Counter>("counter").members(3).await?;
        counters[0].ask(&Leave).await?;
        assert_eq!(counters[0].monitor().await, conga::Exit::RankLeft);
        assert_eq!(counters[0].ask(&Load).await, Err(Error::RankLost { rank: 0, how: Departure::Drained }));
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        counters[1].ask(&Load).await.map(drop)
    });
    for lane in LANES {
        run(&mut launched(3, lane, rank())).succeeded();
    }
}

#[test]
#[ignore = "takes half a minute"]
fn a_million_streamed_requests_leave_memory_level() {
    let rank = as_rank(async |rank: Rank| {
        if rank.id() == 1 {
            return rank.spawn("counter", Counter(rank.clone())).map(drop);
        }
        let pool = rank.pool::<Counter>("counter");
        // A third are dropped before their ends.
        let request = async |number: u64| {
            let numbers = pool.ask_stream(&Count(3)).await?.take(2 + number as usize % 3);
            assert!([0, 1, 2].starts_with(&numbers.try_collect::<Vec<_>>().await?));
            Ok::<_, Error>(())
        };
        let mut used = Vec::new();
        for requests in [100_000, 900_000] {
            stream::iter(0..requests).map(&request).buffer_unordered(32).try_collect::<()>().await?;
            used.push([kibibytes("VmRSS:"), pool.ask(&Load).await?[2]]);
        }
        assert!((0..2).all(|side| used[1][side] < used[0][side] + 4096), "{used:?}");
        Ok(())
    });
    run(&mut launched(2, "shm", rank())).succeeded();
}

#[test]
fn a_rank_that_is_dropped_logs_what_it_has_lost() {
    #[conga::message]
    struct Quit;

    struct Quitter;

    #[conga::actor]
    impl Quitter {
        fn quit(&mut self, _: Quit, context: &mut Context<Self>) {
            context.stop();
        }
    }

    if std::env::var_os("DROPS_ITS_RANK").is_some() {
        tracing_subscriber::fmt().without_time().with_level(false).with_target(false).init();
        return futures::executor::block_on(async {
            let rank = Config::new().start_local(1).await.unwrap().remove(0);
            rank.spawn("quitter", Quitter).unwrap();
            let quitter: Remote<Quitter> = rank.lookup(0, "quitter").await.unwrap();
            // The second is lost, or is refused with nobody to hear that.
            drop([quitter.tell(&Quit), quitter.tell(&Quit)]);
            drop(rank);
            std::future::pending().await
        });
    }
    let mut program = command(std::env::current_exe().unwrap());
    program.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"]);
    let said = Running::start(program.env("DROPS_ITS_RANK", "1")).line("a rank or client was dropped");
    assert!(said.contains("\"quitter\""), "{said}");
}
