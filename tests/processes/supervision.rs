//! Meshes and monitors when a rank is killed, and stalls.

use std::time::Duration;

use conga::prelude::*;
use conga::{Error, Exit, Mesh};

use crate::support::*;

#[conga::message]
struct Greet;

#[conga::message]
struct Die;

struct Member(usize);

impl Actor for Member {
    type Context = Context<Self>;
}

impl Handler<Incoming<Greet>> for Member {
    type Result = ();

    fn handle(&mut self, _: Incoming<Greet>, _: &mut Context<Self>) {
        println!("greeted {}", self.0);
    }
}

impl Handler<Incoming<Die>> for Member {
    type Result = ();

    fn handle(&mut self, _: Incoming<Die>, _: &mut Context<Self>) {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    }
}

conga::remote!(Member: Greet, Die);

#[test]
fn with_keep_going_a_monitor_names_the_dead_and_a_mesh_reaches_the_rest() {
    let rank = as_rank(async |rank: Rank| {
        rank.spawn("member", Member(rank.id()))?;
        if rank.id() > 0 {
            return Ok(());
        }
        let mesh: Mesh<Member> = rank.world().lookup_all("member").await?;
        let (exit, _) = tokio::join!(mesh[2].monitor(), mesh[2].ask(&Die));
        assert!(matches!(exit, Exit::RankLost(_)), "{exit:?}");
        // Longer than the launcher would otherwise let the survivors live.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        // Rank 2 would have relayed for rank 3.
        assert!(matches!(mesh.tell_all(&Greet).await, Err(Error::Undelivered { ranks, .. }) if ranks == [2]));
        Ok(())
    });
    for lane in ["shm", "quic"] {
        let (rank, mut job) = (rank(), conga(&["run", "-n", "7", "--keep-going", "--"]));
        let ended =
            run(job.arg(rank.get_program()).args(rank.get_args()).env("CONGA_LANES", lane).env("CONGA_TIMEOUT", "2"));
        ended.failed_with(&["rank 2 failed first"]);
        assert!(ended.out.matches("greeted ").count() == 6 && !ended.err.contains("panicked"), "{ended:#?}");
    }
}

#[test]
fn a_stall_names_who_is_missing_and_what_they_did_and_then_ends() {
    let rank = as_rank(async |rank: Rank| {
        let world = rank.world();
        world.all_reduce([1u8], Sum).await?;
        match rank.id() {
            1 => drop(world.recv([0u8], 2, 0).await?),
            2 => {
                world.send([1u8], 1, 0).await?;
                std::thread::sleep(Duration::from_secs(13));
            }
            _ => {}
        }
        world.barrier().await
    });
    let ended = run(&mut launched(4, "shm", rank()));
    let missing = "in barrier #2 on group \"world\" for 10 s, and goes on waiting\n  rank 2 has not entered it; it last \
        sent a buffer to rank 1; before that it called allreduce #1 on group \"world\"\n";
    assert!(ended.code == Some(0) && ended.err.contains(missing), "{ended:#?}");
    assert_eq!(ended.err.matches("has not entered").count(), ended.err.matches("rank 2 has not").count(), "{ended:#?}");
}
