//! Processes that join a running job.

use std::process::Command;

use conga::prelude::*;
use rustix::process::Signal;

use crate::support::*;

fn newcomer(job: &ByHand, command: Command, through: &str) -> Command {
    let mut command = job.rank(command, 0, 1);
    command.env("CONGA_JOIN", through);
    command
}

#[conga::message(reply = u32)]
struct Who;

struct Greeter(usize);

impl Actor for Greeter {
    type Context = Context<Self>;
}

impl Handler<Incoming<Who>> for Greeter {
    type Result = u32;

    fn handle(&mut self, _: Incoming<Who>, _: &mut Context<Self>) -> u32 {
        self.0 as u32
    }
}

conga::remote!(Greeter: Who);

#[test]
fn newcomers_take_part_in_everything_and_the_job_ends_with_them() {
    let rank = as_rank(async |rank: Rank| {
        rank.spawn("greeter", Greeter(rank.id()))?;
        let mut group = rank.world().clone();
        // It coordinates the end, and must hear of the newcomers although it is in no group with them.
        if rank.id() == 0 {
            return Ok(());
        }
        println!("at {}", rank.address().unwrap());
        while group.ids().last() < Some(4) {
            group.grow().await?;
        }
        assert_eq!((group.ids().collect::<Vec<_>>(), rank.size()), (vec![1, 2, 3, 4], 5));
        let sums = group.all_reduce((0..70_001).map(|index| index << rank.id()).collect::<Vec<u64>>(), Sum).await?;
        assert!(sums.into_iter().eq((0..70_001).map(|index| index * 0b11110)));
        for id in 0..5 {
            assert_eq!(rank.lookup::<Greeter>(id, "greeter").await?.ask(&Who).await?, id as u32);
        }
        let window = group.window::<u64>("count", 1).open()?;
        window.fetch_op(window.part(4).await?, 1 << rank.id(), Sum).await?;
        window.fence().await?;
        assert_eq!(window.get(window.part(4).await?).await?, [0b11110]);
        let half = group.split(rank.id() as u64 % 2, 0).await?.grow().await;
        assert!(half.unwrap_err().to_string().contains("cannot grow"));
        window.fence().await
    });
    for lane in LANES {
        let (job, start) = (ByHand::new(), |mut command: Command| Running::start(command.env("CONGA_LANES", lane)));
        let mut ranks: Vec<_> = (0..3).map(|id| start(job.rank(rank(), id, 3))).collect();
        for sponsor in [1, 2] {
            let address = ranks[sponsor].line("at ");
            ranks.push(start(newcomer(&job, rank(), &address)));
        }
        ranks.into_iter().for_each(|rank| drop(rank.finish().succeeded()));
    }
}

#[test]
fn a_job_outlives_all_its_founders() {
    let (job, elastic) = (ByHand::new(), || command(example("elastic")));
    let (mut old, mut address) = (Running::start(&mut job.rank(elastic(), 0, 1)), job.root.clone());
    for id in 1..4 {
        let mut new = Running::start(&mut newcomer(&job, elastic(), &address));
        let together = new.line(&format!("rank {id} at "));
        assert!(together.ends_with(&format!("has 2 ranks, [{}, {id}]", id - 1)), "{together}");
        old.signal(Signal::KILL);
        assert!(new.line(&format!("rank {id} at ")).ends_with(&format!("has 1 ranks, [{id}]")));
        (old, address) = (new, together.split_once(": ").unwrap().0.into());
    }
}

#[test]
fn a_process_that_cannot_join_is_told_why() {
    let rank = as_rank(async |_: Rank| {
        println!("running");
        tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await.unwrap();
        Ok(())
    });
    let (job, (input, open)) = (ByHand::new(), std::io::pipe().unwrap());
    let mut founder = Running::start(job.rank(rank(), 0, 1).stdin(input));
    founder.line("running");
    let applicant = || newcomer(&job, rank(), &job.root);
    let patient = Running::start(&mut applicant());
    run(applicant().env("CONGA_KEY", "quite another key")).failed_with(&["different key"]);
    run(applicant().env("CONGA_MAX_MESSAGE", "1000")).failed_with(&["CONGA_MAX_MESSAGE", "1000 here"]);
    run(applicant().env("CONGA_START_TIMEOUT", "2s")).failed_with(&["did not call `Group::grow`"]);
    drop(open);
    founder.finish().succeeded();
    patient.finish().failed_with(&["has ended"]);
}
