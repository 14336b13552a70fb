//! Waits of 10 s: what is logged, and what ends them.

use std::time::Duration;

use conga::actix::AtomicResponse;
use conga::prelude::*;
use conga::{Departure, Interruption, Team};
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::future::join_all;
use futures::{FutureExt, StreamExt};

use crate::support::*;

/// Time enough for a wait of 10 s to be noticed on a busy machine.
const PATIENCE: Duration = Duration::from_secs(14);

#[conga::message(reply = u8)]
struct Ping;

/// Asks the actor of that name on the other rank before it answers.
struct Stubborn(Rank, &'static str);

impl Actor for Stubborn {
    type Context = Context<Self>;
}

impl Handler<Incoming<Ping>> for Stubborn {
    type Result = AtomicResponse<Self, u8>;

    fn handle(&mut self, _: Incoming<Ping>, _: &mut Context<Self>) -> Self::Result {
        let Self(rank, other) = Self(self.0.clone(), self.1);
        let asked = async move { rank.lookup::<Self>(1 - rank.id(), other).await?.ask(&Ping).await };
        AtomicResponse::new(Box::pin(tokio::time::timeout(PATIENCE, asked).map(|_| 0).into_actor(self)))
    }
}

conga::remote!(Stubborn: Ping);

#[test]
fn every_long_wait_is_logged_with_whom_it_waits_for_and_a_crowd_takes_one_line() {
    let rank = as_rank(async |rank: Rank| {
        let (world, [own, other]) = (rank.world(), [["alice", "bob"], ["bob", "alice"]][rank.id()]);
        rank.spawn(own, Stubborn(rank.clone(), other))?;
        let (locked, unopened) = (world.window::<u8>("locked", 1).locked().open()?, world.window::<u8>("unopened", 1));
        let _held = locked.lock(rank.id()).await?;
        world.barrier().await?;
        if rank.id() == 1 {
            return std::future::pending().await;
        }
        let (bob, unopened) = (rank.lookup::<Stubborn>(1, "bob").await?, unopened.open()?);
        let receives = join_all((0..100_000).map(|tag| world.recv([0u8], 1, tag)));
        let all = async {
            let lookup = rank.lookup::<Stubborn>(1, "carol");
            let _ = tokio::join!(bob.ask(&Ping), receives, lookup, locked.lock(1), unopened.part(1), world.agree(true));
        };
        let _ = tokio::time::timeout(PATIENCE + Duration::from_secs(2), all).await;
        Err(conga::Error::Invalid { problem: "that will do".into() })
    });
    let ended = run(&mut launched(2, "shm", rank()));
    let waits = "has waited 10s, and goes on waiting:";
    ended.failed_with(&[
        &format!("actor \"alice\" on rank 0 {waits} asking actor \"bob\" on rank 1 `Ping`"),
        &format!("actor \"bob\" on rank 1 {waits} asking actor \"alice\" on rank 0 `Ping`"),
        &format!("rank 0 {waits} a receive from rank 1 with tag "),
        "more like it",
        &format!("rank 0 {waits} looking up actor \"carol\" on rank 1"),
        &format!("rank 0 {waits} taking the lock of window \"locked\" of rank 1 (rank 1 holds it)"),
        &format!("rank 0 {waits} waiting for rank 1 to open window \"unopened\""),
        &format!("rank 0 {waits} agreeing on group \"world\" with rank 1"),
    ]);
    assert!(ended.err.lines().count() < 20, "{ended:#?}");
}

#[conga::message]
struct Share;

/// Passes on its interruptions. `M` is all that it accepts.
struct Member<M>(UnboundedSender<Interruption>, std::marker::PhantomData<fn(M)>);

impl<M: 'static> Actor for Member<M> {
    type Context = Context<Self>;
}

impl<M: 'static> Handler<Interruption> for Member<M> {
    type Result = ();

    fn handle(&mut self, interruption: Interruption, _: &mut Context<Self>) {
        let _ = self.0.unbounded_send(interruption);
    }
}

impl Handler<Incoming<Share>> for Member<Share> {
    type Result = ();

    fn handle(&mut self, _: Incoming<Share>, _: &mut Context<Self>) {}
}

impl Handler<Incoming<Ping>> for Member<Ping> {
    type Result = u8;

    fn handle(&mut self, _: Incoming<Ping>, _: &mut Context<Self>) -> u8 {
        7
    }
}

conga::remote!(Member<Share>: Share);
conga::remote!(Member<Ping>: Ping);

#[test]
fn a_team_that_waits_for_a_member_that_has_returned_is_interrupted_and_servers_are_not() {
    let rank = as_rank(async |rank: Rank| {
        let ((waiter, mut waiting), (server, mut serving)) = (unbounded(), unbounded());
        let (_, _team): (_, Team<Member<Share>>) =
            rank.world().spawn(|_, _| Member(waiter, Default::default())).await?;
        let (_, servers): (_, Team<Member<Ping>>) =
            rank.world().spawn(|_, _| Member(server, Default::default())).await?;
        if rank.id() == 1 {
            return Ok(());
        }
        let Some(Interruption::RankLost { rank: left, how: Departure::Left }) = waiting.next().await else { panic!() };
        // The other of these two may have been interrupted first, and have returned.
        assert!(left == 1 || waiting.next().await == Some(Interruption::RankLost { rank: 1, how: Departure::Left }));
        assert_eq!(servers.peers()[1].ask(&Ping).await?, 7);
        assert!(serving.next().now_or_never().is_none());
        Ok(())
    });
    run(&mut launched(3, "shm", rank())).succeeded();
}
