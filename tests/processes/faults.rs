//! Ranks that return at once, die, stop or compute.

use std::time::Duration;

use conga::prelude::*;
use rustix::process::Signal;

use crate::support::*;

#[conga::message]
struct Next(u64, Attachment);

/// Prints how many messages came in order.
struct Sequence(u64);

impl Actor for Sequence {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        println!("handled {}", self.0);
    }
}

impl Handler<Incoming<Next>> for Sequence {
    type Result = ();

    fn handle(&mut self, next: Incoming<Next>, _: &mut Context<Self>) {
        assert_eq!(next.0, self.0);
        self.0 += 1;
    }
}

conga::remote!(Sequence: Next);

/// Rank 1's actor. That rank says so, and then blocks its thread.
async fn blocked_actor(rank: &Rank) -> conga::Result<Remote<Sequence>> {
    rank.spawn("sequence", Sequence(0))?;
    let actor = rank.lookup(1, "sequence").await?;
    rank.world().barrier().await?;
    println!("past the barrier");
    if rank.id() == 1 {
        println!("blocked");
        std::thread::sleep(Duration::from_secs(600));
    }
    Ok(actor)
}

#[test]
fn a_hundred_thousand_messages_are_handled_although_main_returns_at_once() {
    let rank = as_rank(async |rank: Rank| {
        rank.spawn("sequence", Sequence(0))?;
        let next: Remote<Sequence> = rank.lookup((rank.id() + 1) % rank.size(), "sequence").await?;
        for number in 0..100_000 {
            next.tell(&Next(number, Attachment::default())).await?;
        }
        Ok(())
    });
    for lane in LANES {
        assert_eq!(run(&mut launched(3, lane, rank())).succeeded().matches("handled 100000\n").count(), 3);
    }
}

#[test]
fn survivors_name_the_rank_that_was_killed_or_stopped_and_exit() {
    let rank = as_rank(async |rank: Rank| {
        let mut buffer = vec![1u8; 3_000_000];
        let error = loop {
            match rank.world().all_reduce(buffer, Max).await {
                Ok(result) => buffer = result,
                Err(error) => break error,
            }
            assert!(buffer.iter().all(|byte| *byte == 1));
            println!("under way");
        };
        println!("saw {error}");
        Ok(())
    });
    let faults = [(2, Signal::KILL), (0, Signal::KILL), (1, Signal::STOP)];
    for (lane, (victim, signal)) in LANES.into_iter().flat_map(|lane| faults.map(|fault| (lane, fault))) {
        let job = ByHand::new();
        let start = |id| Running::start(job.rank(rank(), id, 4).env("CONGA_LANES", lane).env("CONGA_TIMEOUT", "2s"));
        let mut ranks: Vec<_> = (0..4).map(start).collect();
        let mut doomed = ranks.remove(victim);
        doomed.line("under way");
        doomed.signal(signal);
        for survivor in ranks {
            let out = survivor.finish().succeeded();
            assert!(out.contains(&format!("\"world\": rank {victim} died")), "{lane}, {signal:?}: {out}");
        }
    }
}

#[test]
fn a_dead_rank_fails_whatever_waits_on_it_and_leaves_nothing_held() {
    let rank = as_rank(async |rank: Rank| {
        let other = blocked_actor(&rank).await?;
        let flood = async {
            loop {
                other.tell(&Next(0, vec![0; 1 << 20].into())).await?;
            }
        };
        let (world, large) = (rank.world(), vec![1u8; 5 << 20]);
        let (lookup, flood, sent, received, reduced): (_, conga::Result<()>, _, _, _) = futures::join!(
            rank.lookup::<Sequence>(1, "never"),
            flood,
            world.send(large.clone(), 1, 0),
            world.recv([0u8], None, None),
            world.all_reduce(large, Sum),
        );
        for error in [lookup.err(), flood.err(), sent.err(), received.err(), reduced.err()] {
            assert!(error.unwrap().to_string().contains("rank 1 died"));
        }
        while rank.memory().usage().iter().any(|usage| usage.total() > 0) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    });
    for lane in LANES {
        let job = ByHand::new();
        let start = |id| Running::start(job.rank(rank(), id, 2).env("CONGA_LANES", lane).env("CONGA_TIMEOUT", "2s"));
        let (mut survivor, mut doomed) = (start(0), start(1));
        survivor.line("past the barrier");
        doomed.line("blocked");
        doomed.signal(Signal::KILL);
        survivor.finish().succeeded();
    }
}

#[test]
fn a_rank_that_computes_past_the_timeout_is_not_dead() {
    let rank = as_rank(async |rank: Rank| {
        if rank.id() == 1 {
            std::thread::sleep(Duration::from_secs(3));
        }
        assert_eq!(rank.world().all_reduce([1u8], Sum).await?, [3]);
        Ok(())
    });
    let jobs = LANES.map(|lane| Running::start(launched(3, lane, rank()).env("CONGA_TIMEOUT", "2s")));
    jobs.into_iter().for_each(|job| drop(job.finish().succeeded()));
}

#[test]
fn with_the_timeout_off_a_job_resumes_with_its_stopped_rank() {
    let rank = as_rank(async |rank: Rank| {
        rank.world().barrier().await?;
        if rank.id() == 1 {
            println!("stopping");
            stop_this_process();
        }
        assert_eq!(rank.world().all_reduce([1 << rank.id()], Sum).await?, [7u8]);
        Ok(())
    });
    let mut jobs = LANES.map(|lane| {
        let job = ByHand::new();
        let start = |id| Running::start(job.rank(rank(), id, 3).env("CONGA_LANES", lane).env("CONGA_TIMEOUT", "off"));
        ([0, 1, 2].map(start), job)
    });
    jobs.iter_mut().for_each(|(ranks, _)| drop(ranks[1].line("stopping")));
    // Longer than the default timeout.
    std::thread::sleep(Duration::from_secs(7));
    for (ranks, _job) in jobs {
        ranks[1].signal(Signal::CONT);
        ranks.into_iter().for_each(|rank| drop(rank.finish().succeeded()));
    }
}

#[test]
fn a_tell_that_its_rank_died_before_handling_fails_the_senders_shutdown() {
    let rank = as_rank(async |rank: Rank| {
        let other = blocked_actor(&rank).await?;
        std::io::stdin().read_line(&mut String::new()).unwrap();
        other.tell(&Next(0, Attachment::default())).await?;
        println!("returning");
        Ok(())
    });
    let (job, (go, wait)) = (ByHand::new(), std::io::pipe().map(|(reader, writer)| (writer, reader)).unwrap());
    let mut sender = Running::start(job.rank(rank(), 0, 2).stdin(wait));
    let mut doomed = Running::start(&mut job.rank(rank(), 1, 2));
    doomed.line("blocked");
    drop(go);
    sender.line("returning");
    doomed.signal(Signal::KILL);
    sender.finish().failed_with(&["rank 0: rank 1 died"]);
}

#[test]
fn a_killed_neighbour_is_missed_with_no_link_to_it_and_no_timeout() {
    let rank = as_rank(async |rank: Rank| {
        println!("idle");
        let lost = rank
            .world()
            .clone()
            .commit(async |group| match group.size() {
                5 => std::future::pending().await,
                _ => Ok(group.ids().collect::<Vec<_>>()),
            })
            .await?;
        println!("left with {lost:?}");
        Ok(())
    });
    let job = ByHand::new();
    let start = |id| Running::start(job.rank(rank(), id, 5).env("CONGA_LANES", "quic").env("CONGA_TIMEOUT", "off"));
    let mut ranks: Vec<_> = (0..5).map(start).collect();
    ranks.iter_mut().for_each(|rank| drop(rank.line("idle")));
    ranks.remove(3).signal(Signal::KILL);
    ranks.into_iter().for_each(|rank| assert!(rank.finish().succeeded().contains("left with [0, 1, 2, 4]")));
}

#[test]
#[ignore = "takes half a minute"]
fn for_thirty_seconds_a_handler_may_compute_but_a_process_may_stop_only_with_the_timeout_off() {
    const LONG: Duration = Duration::from_secs(30);
    let rank = as_rank(async |rank: Rank| {
        rank.world().barrier().await?;
        println!("under way");
        if rank.id() == 1 && std::env::var("PAUSE").unwrap() == "compute" {
            std::thread::sleep(LONG);
        } else if rank.id() == 1 {
            stop_this_process();
        }
        assert_eq!(rank.world().all_reduce([1 << rank.id()], Sum).await?, [7u8]);
        Ok(())
    });
    let mut jobs = [("compute", ""), ("stop", "off"), ("stop", "")].map(|(pause, timeout)| {
        let job = ByHand::new();
        (
            [0, 1, 2]
                .map(|id| Running::start(job.rank(rank(), id, 3).env("PAUSE", pause).env("CONGA_TIMEOUT", timeout))),
            job,
        )
    });
    jobs.iter_mut().for_each(|(ranks, _)| drop(ranks[1].line("under way")));
    std::thread::sleep(LONG);
    jobs.iter().for_each(|(ranks, _)| ranks[1].signal(Signal::CONT));
    let [(computed, _), (resumed, _), ([first, _, last], _)] = jobs;
    computed.into_iter().chain(resumed).for_each(|rank| drop(rank.finish().succeeded()));
    [first, last]
        .into_iter()
        .for_each(|rank| rank.finish().failed_with(&["rank 1 died or is cut off: it was silent for 5s"]));
}
