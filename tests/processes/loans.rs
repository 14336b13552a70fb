//! Neighbours that are stopped, given up for lost, and then resume or die with access to a rank's memory.

use std::time::Duration;

use conga::prelude::*;
use rustix::process::Signal;

use crate::support::*;

const LEN: usize = 131_073;

fn pair(job: &ByHand, rank: impl Fn() -> std::process::Command, case: &str) -> [Running; 2] {
    [0, 1].map(|id| {
        let mut rank = job.rank(rank(), id, 2);
        let lending = "single-copy=first, in-place=first";
        Running::start(rank.env("CONGA_TIMEOUT", "2s").env("CONGA_COSTS", lending).env("CASE", case))
    })
}

async fn lend<B: conga::Buffer<Element = u32>>(world: &Group, buffer: B, case: &str) -> conga::Result<B> {
    if case.ends_with("send") { world.send(buffer, 1, 7).await } else { world.broadcast(buffer, 0).await }
}

#[test]
fn a_reader_that_resumes_after_its_lender_gave_up_gets_an_error_or_the_data() {
    let rank = as_rank(async |rank: Rank| {
        let (world, case) = (rank.world(), std::env::var("CASE").unwrap());
        world.barrier().await?;
        if rank.id() == 0 {
            let values: Vec<_> = (0..LEN as u32).collect();
            let mut shared = rank.alloc(LEN)?;
            shared.copy_from_slice(&values);
            match case.starts_with("shared") {
                true => assert!(lend(world, shared, &case).await.is_err()),
                false => assert!(lend(world, values, &case).await.is_err()),
            }
            let mut reused = (rank.alloc::<u32>(LEN)?, vec![u32::MAX; LEN]);
            reused.0.fill(u32::MAX);
            println!("reused");
            return std::future::pending().await;
        }
        // For the offer to arrive. If it is later than that, the call has all the more reason to fail.
        tokio::time::sleep(Duration::from_millis(300)).await;
        stop_this_process();
        let taken = match case.ends_with("send") {
            true => world.recv(vec![0; LEN], 0, 7).await.map(|(taken, _)| taken),
            false => world.broadcast(vec![0; LEN], 0).await,
        };
        match taken {
            Ok(taken) => assert!(taken.into_iter().eq(0..LEN as u32), "wrong data"),
            Err(error) => assert!(error.to_string().contains("rank 0"), "{error}"),
        }
        Ok(())
    });
    let mut cases = vec!["shared send", "heap send", "shared broadcast"];
    cases.extend(crate::skipping::has_linux_calls("lending a heap").then_some("heap broadcast"));
    let jobs = Vec::from_iter(cases.into_iter().map(|case| {
        let job = ByHand::new();
        (pair(&job, &rank, case), job)
    }));
    for ([mut lender, reader], _job) in jobs {
        lender.line("reused");
        reader.signal(Signal::CONT);
        reader.finish().succeeded();
    }
}

#[conga::message]
struct Keep(Attachment);

struct Keeper(Vec<Incoming<Keep>>);

impl Actor for Keeper {
    type Context = Context<Self>;
}

impl Handler<Incoming<Keep>> for Keeper {
    type Result = ();

    fn handle(&mut self, message: Incoming<Keep>, _: &mut Context<Self>) {
        self.0.push(message);
    }
}

conga::remote!(Keeper: Keep);

#[test]
fn memory_that_a_silent_neighbour_holds_or_may_write_is_freed_when_it_dies_and_not_before() {
    let rank = as_rank(async |rank: Rank| {
        let (world, memory) = (rank.world(), &conga::__private::node(&rank).memory);
        rank.spawn("keeper", Keeper(Vec::new()))?;
        world.barrier().await?;
        if rank.id() == 0 {
            rank.lookup::<Keeper>(1, "keeper").await?.ask(&Keep(vec![7; 3 << 20].into())).await?;
        }
        world.barrier().await?;
        if rank.id() == 1 {
            stop_this_process();
        }
        let all_pairs = world.with_algorithm(&conga::Algorithm::named("all_pairs"));
        assert!(all_pairs.all_reduce(rank.alloc::<u32>(LEN)?, Sum).await.is_err());
        let held = || {
            memory.arena.trim(0);
            memory.arena.resident().unwrap()
        };
        assert!(held() > (3 << 20) + 4 * LEN, "{} bytes", held());
        println!("kept");
        while held() > 64 << 10 || rank.memory().usage().iter().any(|usage| usage.total() > 0) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    });
    let job = ByHand::new();
    let [mut lender, holder] = pair(&job, &rank, "");
    lender.line("kept");
    holder.signal(Signal::KILL);
    lender.finish().succeeded();
}
