//! Jobs that go on after ranks are killed or stopped.

use std::time::Duration;

use conga::prelude::*;
use rustix::process::Signal;

use crate::support::*;

/// Ranks that take checked steps until they are `until` many, and then say who is left.
async fn steps(rank: Rank) -> conga::Result<()> {
    let (mut group, until) = (rank.world().clone(), std::env::var("UNTIL").unwrap().parse().unwrap());
    let mut announced = 0;
    while group.size() > until {
        let sums = group.commit(async |group| group.all_reduce(vec![1 << rank.id(); 300_001], Sum).await).await?;
        let expected: u32 = group.ids().map(|id| 1 << id).sum();
        assert!(sums.iter().all(|sum| *sum == expected));
        if std::mem::replace(&mut announced, group.size()) != group.size() {
            println!("with {} {:?}", group.size(), group.ids().collect::<Vec<_>>());
        }
    }
    Ok(())
}

fn start(
    job: &ByHand,
    rank: impl Fn() -> std::process::Command,
    lane: &str,
    size: usize,
    until: usize,
) -> Vec<Running> {
    let start = |id| {
        let mut rank = job.rank(rank(), id, size);
        Running::start(rank.env("CONGA_LANES", lane).env("CONGA_TIMEOUT", "2").env("UNTIL", until.to_string()))
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    ranks.iter_mut().for_each(|rank| drop(rank.line("with ")));
    ranks
}

#[test]
fn shrinking_twice_leaves_out_exactly_the_dead() {
    let rank = as_rank(steps);
    for (lane, [first, second], left) in
        [("shm", [0, 1], "[2, 3, 4]"), ("tcp", [2, 0], "[1, 3, 4]"), ("quic", [3, 0], "[1, 2, 4]")]
    {
        let job = ByHand::new();
        let mut ranks = start(&job, &rank, lane, 5, 3);
        ranks[first].signal(Signal::KILL);
        ranks[4].line("with 4");
        ranks[second].signal(Signal::KILL);
        for (_, rank) in ranks.into_iter().enumerate().filter(|(id, _)| ![first, second].contains(id)) {
            let out = rank.finish().succeeded();
            assert!(out.contains(&format!("with 3 {left}")), "over {lane}: {out}");
        }
    }
}

#[test]
fn one_survivor_goes_on_although_the_others_die_during_its_recovery() {
    let (rank, mut random) = (as_rank(steps), fastrand::Rng::with_seed(4));
    for _ in 0..5 {
        let job = ByHand::new();
        let mut ranks = start(&job, &rank, "shm", 4, 1);
        let last = ranks.pop().unwrap();
        for rank in &ranks {
            rank.signal(Signal::KILL);
            std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        }
        assert!(last.finish().succeeded().contains("with 1 [3]"));
    }
}

#[test]
fn a_put_to_a_rank_that_commit_leaves_out_fails_no_shutdown() {
    let rank = as_rank(async |rank: Rank| {
        let mut group = rank.world().clone();
        let step = async |group: &Group| {
            if group.size() == 2 {
                return Ok(());
            }
            let window = group.window::<u32>("step", 1).open()?;
            let part = window.part(2).await?;
            group.barrier().await?;
            if rank.id() == 2 {
                tokio::time::sleep(Duration::from_millis(100)).await;
                stop_this_process();
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
            // It is still waiting when the step is dropped.
            let _put = window.put(part, &[1]);
            println!("has put");
            std::future::pending().await
        };
        group.commit(step).await
    });
    let job = ByHand::new();
    let mut ranks = [0, 1, 2].map(|id| Running::start(job.rank(rank(), id, 3).env("CONGA_LANES", "quic")));
    ranks[..2].iter_mut().for_each(|rank| drop(rank.line("has put")));
    ranks[2].signal(Signal::KILL);
    ranks.into_iter().take(2).for_each(|rank| drop(rank.finish().succeeded()));
}

#[test]
fn a_stopped_rank_is_left_out_and_is_told_when_it_resumes() {
    let rank = as_rank(async |rank: Rank| {
        steps(rank).await?;
        std::future::pending().await
    });
    for lane in ["shm", "quic"] {
        let job = ByHand::new();
        let mut ranks = start(&job, &rank, lane, 3, 2);
        let stopped = ranks.remove(0);
        stopped.signal(Signal::STOP);
        ranks.iter_mut().for_each(|rank| assert_eq!(rank.line("with 2 "), "[1, 2]"));
        stopped.signal(Signal::CONT);
        stopped.finish().failed_with(&["no quorum", "only 1 of 3"]);
    }
}

#[test]
fn of_two_ranks_only_the_lower_goes_on_through_silence() {
    let rank = as_rank(steps);
    for (lane, stopped) in [("quic", 0), ("quic", 1), ("shm", 1), ("tcp", 1)] {
        let job = ByHand::new();
        let mut ranks = start(&job, &rank, lane, 2, 1);
        ranks[stopped].signal(Signal::STOP);
        let first = ranks.remove(1 - stopped).finish();
        ranks[0].signal(Signal::CONT);
        let resumed = ranks.remove(0).finish();
        let (lower, higher) = if stopped == 0 { (resumed, first) } else { (first, resumed) };
        assert!(lower.succeeded().contains("with 1 [0]"));
        higher.failed_with(&["no quorum"]);
    }
}

#[test]
fn the_survive_example_resumes_and_the_benchmark_prints_its_row() {
    let mut job = launched(3, "shm", command(example("survive")));
    let mut job = Running::start(job.args(["--steps", "100"]).env("CONGA_KEEP_GOING", "1"));
    let pid = rustix::process::Pid::from_raw(job.line("rank 0 pid ").parse().unwrap()).unwrap();
    rustix::process::kill_process(pid, Signal::KILL).unwrap();
    let out = job.finish().out;
    assert_eq!((out.matches("resumed with 2 ranks\n").count(), out.matches("done\n").count()), (2, 2), "{out}");
    assert!(run(&mut conga(&["bench", "recovery", "--csv"])).succeeded().starts_with("recovery,4096,"));
}

#[test]
fn survivors_succeed_although_a_step_that_was_given_up_had_sent_to_them() {
    let rank = as_rank(async |rank: Rank| {
        let mut group = rank.world().clone();
        let step = async |group: &Group| {
            let (next, previous) =
                ((group.rank() + 1) % group.size(), (group.rank() + group.size() - 1) % group.size());
            group.send([group.size() as u8], next, 0).await?;
            if group.size() == 3 {
                println!("with 3");
                std::future::pending::<()>().await;
            }
            group.recv([0u8], previous, 0).await
        };
        assert_eq!(group.commit(step).await?.0, [2]);
        Ok(())
    });
    for lane in ["shm", "quic"] {
        let job = ByHand::new();
        let mut ranks = start(&job, &rank, lane, 3, 2);
        ranks.pop().unwrap().signal(Signal::KILL);
        ranks.into_iter().for_each(|rank| drop(rank.finish().succeeded()));
    }
}
