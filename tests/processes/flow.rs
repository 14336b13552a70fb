//! Floods, and what they do to a process's memory and to other traffic.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use conga::prelude::*;

use crate::support::*;

/// Each rank has a process of its own.
static HANDLED: AtomicU64 = AtomicU64::new(0);

#[conga::message]
struct Work(Attachment);

/// How much work the rank's actors have handled.
#[conga::message(reply = u64)]
struct Ping;

/// Blocks its thread for this long on each piece of work.
struct Worker(Duration);

impl Actor for Worker {
    type Context = Context<Self>;
}

impl Handler<Incoming<Work>> for Worker {
    type Result = ();

    fn handle(&mut self, work: Incoming<Work>, _: &mut Context<Self>) {
        assert!(work.0.iter().step_by(4096).all(|byte| *byte == 1));
        std::thread::sleep(self.0);
        HANDLED.fetch_add(1, Relaxed);
    }
}

impl Handler<Incoming<Ping>> for Worker {
    type Result = u64;

    fn handle(&mut self, _: Incoming<Ping>, _: &mut Context<Self>) -> u64 {
        HANDLED.load(Relaxed)
    }
}

conga::remote!(Worker: Work, Ping);

pub fn kibibytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_slow_actor_makes_its_sender_wait_and_lets_pings_through() {
    // Under two windows of 52, so the bound also holds if a stalled sender lets the actor run dry and earn more.
    const MESSAGES: u64 = 100;
    let rank = as_rank(async |rank: Rank| {
        rank.spawn("slow", Worker(Duration::from_millis(10)))?;
        rank.spawn("quick", Worker(Duration::ZERO))?;
        if rank.id() == 1 {
            return Ok(());
        }
        let (slow, quick) = (rank.lookup::<Worker>(1, "slow").await?, rank.lookup::<Worker>(1, "quick").await?);
        let flood = async {
            for _ in 0..MESSAGES {
                slow.tell(&Work(vec![1; 20_000].into())).await?;
            }
            assert!(quick.ask(&Ping).await? >= MESSAGES - 55, "the sender did not wait");
            Ok::<_, conga::Error>(())
        };
        let pings = async {
            let mut seen = vec![0];
            while seen.last() < Some(&MESSAGES) {
                seen.push(quick.ask(&Ping).await?);
            }
            seen.dedup();
            assert!(seen.len() >= 15, "pings waited behind the slow actor's backlog: {seen:?}");
            Ok(())
        };
        futures::try_join!(flood, pings).map(drop)
    });
    let jobs = LANES.map(|lane| Running::start(&mut launched(2, lane, rank())));
    jobs.into_iter().for_each(|job| drop(job.finish().succeeded()));
}

#[test]
fn a_rank_whose_many_actors_are_all_flooded_stays_below_256_mib() {
    const ACTORS: usize = 150;
    let rank = as_rank(async |rank: Rank| {
        if rank.id() == 0 {
            (0..ACTORS)
                .try_for_each(|actor| rank.spawn(&actor.to_string(), Worker(Duration::from_millis(1))).map(drop))?;
        } else {
            let payload = conga::bytes::Bytes::from(vec![1; 1 << 20]);
            let floods = (0..ACTORS).map(async |actor| {
                let worker: Remote<Worker> = rank.lookup(0, &actor.to_string()).await?;
                for bytes in [1 << 20, 600_000, 1 << 20] {
                    worker.tell(&Work(payload.slice(..bytes).into())).await?;
                }
                worker.flush().await
            });
            futures::future::try_join_all(floods).await?;
        }
        rank.world().barrier().await?;
        assert!(kibibytes("VmHWM:") < 256 << 10, "{} KiB on rank {}", kibibytes("VmHWM:"), rank.id());
        assert!(rank.id() > 0 || HANDLED.load(Relaxed) == 6 * ACTORS as u64);
        Ok(())
    });
    for lane in ["shm", "quic,tls"] {
        run(&mut launched(3, lane, rank())).succeeded();
    }
}

#[test]
fn many_small_allreduces_leave_memory_and_descriptors_flat() {
    let rank = as_rank(async |rank: Rank| {
        let mut usage = Vec::new();
        for calls in [10_000, 200_000] {
            for _ in 0..calls {
                assert_eq!(rank.world().all_reduce([1u32], Sum).await?, [2]);
            }
            usage.push((kibibytes("VmRSS:"), std::fs::read_dir("/proc/self/fd").unwrap().count()));
            rank.world().barrier().await?;
        }
        assert!(usage[1].0 < usage[0].0 + 1024 && usage[1].1 == usage[0].1, "{usage:?}");
        Ok(())
    });
    run(&mut launched(2, "shm", rank())).succeeded();
}
