//! The tables of actors, flows, look-ups and monitors follow what is alive.

use std::time::Duration;

use conga::Error;
use conga::prelude::*;
use futures::FutureExt;

use crate::actors::{Log, Push, Read, Stop};
use crate::assert_says;

const MANY: usize = 3001;

pub fn count(rank: &Rank, table: &str) -> usize {
    conga::__private::node(rank).census().into_iter().find(|(name, _)| *name == table).unwrap().1
}

/// Some entries go only when a frame arrives, or at the next sweep.
async fn until(rank: &Rank, expected: &[(&str, usize)]) {
    let counts = || expected.iter().map(|(table, _)| (*table, count(rank, table))).collect::<Vec<_>>();
    for _ in 0..6000 {
        if counts() == expected {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(counts(), expected, "on rank {}", rank.id());
}

async fn churn(rank: &Rank, actors: usize) -> conga::Result<()> {
    for number in 0..actors {
        let log = rank.spawn_on::<Log>(1, &format!("log {number}"), &()).await?;
        log.with_priority(Priority::Bulk).ask(&Push(1)).await?;
        assert_eq!(log.ask(&Read).await?, [1]);
        log.tell(&Stop).await?;
    }
    Ok(())
}

#[test]
fn actors_that_have_stopped_leave_nothing_behind() {
    let job = conga::local(2, async |rank| {
        rank.enroll::<Log>()?;
        if rank.id() == 0 {
            churn(&rank, MANY).await?;
            // The one flow that is left is to the actor that spawns.
            until(&rank, &[("outgoing flows", 1), ("requests", 0)]).await;
        }
        rank.world().barrier().await?;
        until(&rank, &[("incoming flows", rank.id()), ("actors", 2), ("names", 1), ("async handlers", 0)]).await;
        rank.world().barrier().await
    });
    job.unwrap();
}

#[test]
fn a_loss_and_a_stop_are_remembered_however_many_actors_follow() {
    let job = conga::local(2, async |rank| {
        rank.enroll::<Log>()?;
        if rank.id() == 0 {
            for (name, is_flushed) in [("flushed", true), ("forgotten", false)] {
                let log = rank.spawn_on::<Log>(1, name, &()).await?;
                let (stopped, lost) = (log.tell(&Stop), log.tell(&Push(1)));
                stopped.await.and(lost.await)?;
                let log = is_flushed.then_some(log);
                churn(&rank, 300).await?;
                if let Some(log) = log {
                    assert!(matches!(log.flush().await, Err(Error::ActorStopped { .. })));
                    assert!(matches!(log.tell(&Push(2)).await, Err(Error::ActorStopped { .. })));
                }
            }
        }
        rank.world().barrier().await
    });
    assert_eq!(job, Err(Error::ActorStopped { rank: 1, actor: "forgotten".into() }));
}

#[test]
fn dropped_look_ups_and_monitors_leave_nothing_behind() {
    let job = conga::local(2, async |rank| {
        rank.spawn("log", Log::default())?;
        let (other, log) = (1 - rank.id(), rank.lookup::<Log>(1 - rank.id(), "log").await?);
        for number in 0..MANY {
            assert!(rank.lookup::<Log>(other, &format!("absent {}", number % 7)).now_or_never().is_none());
            drop(log.monitor());
        }
        // It goes the same way as they did.
        rank.lookup::<Log>(other, "log").await?;
        rank.world().barrier().await?;
        assert_eq!(["look-ups", "monitors", "requests"].map(|table| count(&rank, table)), [0; 3]);
        rank.world().barrier().await
    });
    job.unwrap();
}

#[test]
fn a_lost_rank_leaves_nothing_behind() {
    let (passed, passes) = std::sync::mpsc::channel();
    let job = conga::local(2, async move |rank| {
        rank.spawn("log", Log::default())?;
        let log = rank.lookup::<Log>(1 - rank.id(), "log").await?;
        log.ask(&Push(1)).await?;
        if rank.id() == 1 {
            let mut absent = Box::pin(rank.lookup::<Log>(0, "absent"));
            assert!((&mut absent).now_or_never().is_none());
            std::mem::forget((absent, log.monitor()));
            rank.lookup::<Log>(0, "go").await?;
            return Err(Error::Invalid { problem: "gave up".into() });
        }
        until(&rank, &[("look-ups", 2), ("monitors", 1), ("incoming flows", 1), ("outgoing flows", 1)]).await;
        rank.spawn("go", Log::default())?;
        until(&rank, &["look-ups", "monitors", "incoming flows", "outgoing flows"].map(|table| (table, 0))).await;
        assert!(matches!(log.tell(&Push(2)).await, Err(Error::RankLost { .. })));
        passed.send(count(&rank, "outgoing flows")).unwrap();
        Ok(())
    });
    assert_says(job.unwrap_err(), &["gave up"]);
    assert_eq!(passes.try_recv(), Ok(0));
}
