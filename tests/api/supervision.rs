//! Actors across ranks: spawning, meshes, monitors, restarts and deadlines.

use std::time::Duration;

use conga::prelude::*;
use conga::{Config, Error, Exit, Mesh, Restart, Spawn};
use futures::StreamExt;
use futures::future::try_join_all;

use crate::actors::{Log, Stop, handler};
use crate::{assert_says, lanes, on_each, on_each_lane};

#[conga::message]
struct Note(u64);

#[conga::message(reply = (u64, Vec<(u64, u64)>))]
struct Report;

#[conga::message]
struct Crash;

#[conga::message(reply = u64)]
struct Dawdle(u64);

#[conga::message]
#[derive(Debug, PartialEq)]
enum Overdrawn {
    By(u64),
}

#[conga::message(reply = Result<u64, Overdrawn>)]
struct Withdraw(u64);

/// Its number, and who sent it which notes.
struct Clerk(u64, Vec<(u64, u64)>);

impl Actor for Clerk {
    type Context = Context<Self>;
}

impl Spawn for Clerk {
    type Arguments = (u64, String);
    const RESTART: Restart = Restart::ON_PANIC.at_most(1, Duration::from_secs(600));

    fn build((number, text): (u64, String), rank: &Rank, _: &mut Context<Self>) -> Self {
        Self(number + (text.len() + rank.id()) as u64, Vec::new())
    }
}

handler!(Clerk, Note => (), |clerk, note, _| clerk.1.push((note.sender() as u64, note.0.into())));
handler!(Clerk, Report => MessageResult<Incoming<Report>>, |clerk, _, _| MessageResult((clerk.0, clerk.1.clone())));
handler!(Clerk, Crash => (), |_, _, _| panic!("the ledger is on fire"));
handler!(Clerk, Stop => (), |_, _, context| context.stop());
handler!(Clerk, Withdraw => Result<u64, Overdrawn>, |clerk, asked, _| {
    clerk.0.checked_sub(asked.0.into()).ok_or_else(|| Overdrawn::By(asked.0 - clerk.0))
});
handler!(Clerk, Dawdle => ResponseFuture<u64>, |clerk, dawdle, _| {
    let (number, is_slow) = (clerk.0, dawdle.0 == clerk.0);
    Box::pin(async move { if is_slow { std::future::pending().await } else { number } })
});

conga::remote!(Clerk: Note, Report, Crash, Stop, Withdraw, Dawdle);

#[test]
fn an_actor_is_spawned_elsewhere_and_racing_callers_share_one() {
    on_each_lane(3, async |rank| {
        let (arguments, me) = ((100 * rank.id() as u64, "four".to_string()), rank.id());
        if me == 1 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        rank.enroll::<Clerk>()?;
        let own = rank.spawn_on::<Clerk>((me + 1) % 3, "own", &arguments).await?;
        assert_eq!(own.ask(&Report).await?.0, arguments.0 + 4 + own.rank() as u64);
        let again = rank.spawn_on::<Clerk>(own.rank(), "own", &arguments).await;
        assert_eq!(again, Err(Error::NameTaken { rank: own.rank(), actor: "own".into() }));

        let racing = try_join_all((0..5).map(|_| rank.lookup_or_spawn::<Clerk>(1, "shared", &arguments))).await?;
        let all = rank.world().all_gather_messages(&racing).await?.concat();
        assert!(all.len() == 15 && all.iter().all(|clerk| *clerk == all[0]));

        rank.spawn("log", Log::default())?;
        assert_says(rank.lookup_or_spawn::<Clerk>(me, "log", &arguments).await.unwrap_err(), &["a Log, not a Clerk"]);
        Ok(())
    });
}

#[test]
fn a_rank_that_never_enrolls_the_type_is_named() {
    on_each([Config::new()], 2, async |rank| {
        if rank.id() == 0 {
            let refused = rank.spawn_on::<Clerk>(1, "clerk", &Default::default()).await.unwrap_err();
            assert_says(refused, &["rank 1 returned from main without enrolling Clerk"]);
        }
        Ok(())
    });
}

#[test]
fn a_mesh_tells_all_in_order_over_a_tree_and_asks_all_some_or_one() {
    on_each(lanes().take(2), 11, async |rank| {
        rank.enroll::<Clerk>()?;
        if rank.id() != 3 {
            return Ok(());
        }
        let mesh: Mesh<Clerk> = rank.world().spawn_on_all("clerk", &(1000, String::new())).await?;
        try_join_all((0..50).map(|number| mesh.tell_all(&Note(number)))).await?;
        mesh.subset([9, 2, 9])?.tell_all(&Note(77)).await?;
        mesh.subset([])?.tell_all(&Note(0)).await?;
        for (place, (number, notes)) in
            rank.world().lookup_all::<Clerk>("clerk").await?.ask_all(&Report).await?.into_iter().enumerate()
        {
            let extra = [9, 2, 9].iter().filter(|each| **each == place).map(|_| 77);
            assert_eq!((number, notes), (1000 + place as u64, (0..50).chain(extra).map(|note| (3, note)).collect()));
        }
        assert_says(mesh.subset([11]).unwrap_err(), &["no actor 11"]);

        // Actor 4 never replies, which holds up none of the others.
        let mut replies: Vec<_> = mesh.ask_each(&Dawdle(1004)).take(10).collect().await;
        replies.sort_by_key(|(place, _)| *place);
        assert!(
            replies.into_iter().eq((0..11).filter(|place| *place != 4).map(|place| (place, Ok(1000 + place as u64))))
        );

        // Rank 6 relays for ranks 7 and 8, although its own actor is gone.
        mesh.subset([6, 8])?.tell_all(&Stop).await?;
        let Err(Error::Undelivered { ranks, cause, .. }) = mesh.tell_all(&Note(5)).await else {
            panic!("two are gone")
        };
        assert_eq!((ranks, cause.as_str()), (vec![6, 8], "actor \"clerk\" on rank 6 has stopped"));
        assert_eq!(mesh[7].ask(&Report).await?.1.last(), Some(&(3, 5)));
        Ok(())
    });
}

#[test]
fn a_monitor_tells_why_even_afterwards() {
    on_each_lane(2, async |rank| {
        let other = 1 - rank.id();
        ["stops", "panics"].into_iter().try_for_each(|name| rank.spawn(name, Clerk(0, Vec::new())).map(drop))?;
        let (stops, panics) =
            (rank.lookup::<Clerk>(other, "stops").await?, rank.lookup::<Clerk>(other, "panics").await?);
        drop(stops.monitor());
        let exits = futures::future::join3(stops.monitor(), stops.monitor(), panics.monitor());
        stops.tell(&Stop).await?;
        assert!(panics.ask(&Crash).await.is_err());
        let panicked = Exit::Panicked("the ledger is on fire".into());
        assert_eq!(exits.await, (Exit::Stopped, Exit::Stopped, panicked.clone()));
        assert_eq!((stops.monitor().await, panics.monitor().await), (Exit::Stopped, panicked));
        Ok(())
    });
}

#[test]
fn a_monitor_fires_when_the_job_ends() {
    let monitors = conga::local(2, async |rank| {
        rank.spawn("clerk", Clerk(0, Vec::new()))?;
        Ok(rank.lookup::<Clerk>(1, "clerk").await?.monitor())
    });
    monitors.unwrap().into_iter().for_each(|monitor| assert_eq!(futures::executor::block_on(monitor), Exit::RankLeft));
}

#[test]
fn a_supervised_actor_restarts_by_policy_and_its_name_leads_to_the_new_one() {
    on_each_lane(2, async |rank| {
        // Rank 1 has returned by the time that they restart, so a look-up would not wait for a gap to end.
        if rank.id() == 1 {
            let patient = Restart::ALWAYS.at_most(2, Duration::from_secs(600)).after(Duration::from_millis(20));
            rank.supervise("always", patient, |_| Clerk(7, Vec::new()))?;
            rank.supervise("on panic", Restart::ON_PANIC, |_| Clerk(7, Vec::new()))?;
            return rank.enroll::<Clerk>();
        }
        rank.spawn_on::<Clerk>(1, "spawned", &(6, String::new())).await?;
        for (name, endings) in [("always", "PSP"), ("on panic", "PPS"), ("spawned", "PP")] {
            for ending in endings.chars() {
                let clerk = rank.lookup::<Clerk>(1, name).await?;
                assert_eq!(clerk.ask(&Report).await?, (7, vec![]));
                clerk.tell(&Note(1)).await?;
                let asked = if ending == 'P' { clerk.ask(&Crash).await } else { clerk.ask(&Stop).await };
                assert_eq!((asked.is_ok(), clerk.monitor().await == Exit::Stopped), (ending == 'S', ending == 'S'));
                assert!(clerk.ask(&Report).await.is_err());
            }
            assert!(matches!(rank.lookup::<Clerk>(1, name).await, Err(Error::NoSuchActor { .. })), "{name}");
        }
        Ok(())
    });
}

#[test]
fn an_ask_has_a_deadline_and_a_handlers_error_keeps_its_type() {
    on_each_lane(2, async |rank| {
        rank.spawn("clerk", Clerk(10, Vec::new()))?;
        let clerk = rank.lookup::<Clerk>(1 - rank.id(), "clerk").await?;
        let late = clerk.with_deadline(Duration::from_millis(30)).ask(&Dawdle(10)).await.unwrap_err();
        assert_says(late, &["`Dawdle`", "actor \"clerk\" on rank", "within 30ms"]);
        let clerk = clerk.with_deadline(Duration::MAX);
        assert_eq!((clerk.ask(&Withdraw(3)).await?, clerk.ask(&Withdraw(14)).await?), (Ok(7), Err(Overdrawn::By(4))));
        Ok(())
    });
}

#[test]
fn a_large_mesh_reports_an_error_past_a_slow_actor_and_every_lost_tell() {
    on_each([Config::new()], 1, async |rank| {
        let mut clerks = Vec::new();
        for (number, name) in (0..40).map(|number| (number, format!("clerk {number}"))) {
            rank.spawn(&name, Clerk(number, Vec::new()))?;
            clerks.push(rank.lookup::<Clerk>(0, &name).await?);
        }
        let mesh = Mesh::from_iter(clerks);
        let last = mesh.subset([39])?;
        let (crash, note) = futures::join!(last.tell_all(&Crash), last.tell_all(&Note(1)));
        assert!(matches!((crash, note), (Err(Error::Undelivered { .. }), Err(Error::Undelivered { .. }))));
        assert_says(mesh.ask_all(&Dawdle(0)).await.unwrap_err(), &["clerk 39"]);
        Ok(())
    });
}
