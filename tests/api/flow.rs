//! Credits.

use conga::Error;
use conga::prelude::*;
use futures::FutureExt;

use crate::actors::*;
use crate::on_each_lane;

/// Sends until the credit is gone for good, and returns how many went.
pub async fn fill(log: &Remote<Log>, bytes: usize) -> conga::Result<u64> {
    let (hold, mut sent) = (Hold(vec![1; bytes].into()), 0);
    loop {
        let before = sent;
        while log.try_tell(&hold).is_ok() {
            sent += 1;
        }
        log.flush().await?;
        if sent == before {
            return Ok(sent);
        }
    }
}

#[test]
fn an_actor_that_keeps_its_messages_stalls_only_its_own_senders() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        let own: Remote<Log> = rank.lookup(rank.id(), "log").await?;
        rank.spawn("other", Log::default())?;
        if rank.id() == 1 {
            rank.world().barrier().await?;
            assert!(own.ask(&Release).await? > 4);
            return Ok(());
        }
        assert_eq!(fill(&log, 1 << 20).await?, 4);
        fill(&log, 0).await?;
        assert!(matches!(log.try_tell(&Push(1)), Err(Error::Full { rank: 1, .. })));
        let mut waiting = Box::pin(log.tell(&Push(2)));
        rank.lookup::<Log>(1, "other").await?.ask(&Push(3)).await?;
        assert!((&mut waiting).now_or_never().is_none());
        rank.world().barrier().await?;
        waiting.await?;
        assert_eq!(log.ask(&Read).await?, [2]);
        Ok(())
    });
}

#[test]
fn five_thousand_unread_messages_do_not_block_a_barrier() {
    on_each_lane(3, async |rank| {
        let log = next_log(&rank).await?;
        for _ in 0..5000 {
            log.tell(&Hold(vec![1; 8].into())).await?;
        }
        rank.world().barrier().await?;
        assert_eq!(log.ask(&Release).await?, 5000);
        Ok(())
    });
}

#[test]
fn a_message_larger_than_any_credit_travels_alone() {
    on_each_lane(2, async |rank| {
        assert_eq!(fill(&next_log(&rank).await?, 20 << 20).await?, 1);
        Ok(())
    });
}

#[test]
fn a_tell_that_is_dropped_while_waiting_is_taken_back_and_reported() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        fill(&log, 100_000).await?;
        fill(&log, 0).await?;
        drop(log.tell(&Push(1)));
        assert!(matches!(log.flush().await, Err(Error::Withdrawn { .. })));
        rank.world().barrier().await?;
        rank.lookup::<Log>(rank.id(), "log").await?.ask(&Release).await?;
        assert_eq!(log.ask(&Read).await?, [0u64; 0]);
        Ok(())
    });
}

#[test]
fn a_tell_that_is_taken_back_and_never_flushed_fails_the_shutdown() {
    let job = conga::local(2, async |rank| {
        let log = next_log(&rank).await?;
        if rank.id() == 0 {
            fill(&log, 100_000).await?;
            fill(&log, 0).await?;
            drop(log.tell(&Push(1)));
        }
        Ok(())
    });
    assert_eq!(job, Err(Error::Withdrawn { rank: 1, actor: "log".into() }));
}

#[test]
fn replies_to_a_blocked_rank_are_bounded_and_hold_up_nobody_else() {
    let unblock = std::sync::Arc::new(std::sync::Barrier::new(2));
    on_each_lane(3, async move |rank| {
        rank.spawn("log", Log::default())?;
        let log: Remote<Log> = rank.lookup(0, "log").await?;
        if rank.id() == 1 {
            let asks: Vec<_> = (0..100).map(|_| log.ask(&Produce(1 << 20))).collect();
            for _ in 0..4 {
                tokio::task::yield_now().await;
            }
            unblock.wait();
            assert!(futures::future::try_join_all(asks).await?.iter().all(|reply| reply.len() == 1 << 20));
        } else if rank.id() == 2 {
            while log.ask(&Read).await?.len() < 16 {}
            let handled = log.ask(&Read).await?.len();
            unblock.wait();
            assert!(handled < 100, "{handled}");
        }
        Ok(())
    });
}

/// Sends four large messages for each that it gets.
struct Amplifier(Remote<Log>, u64);

impl Actor for Amplifier {
    type Context = Context<Self>;
}

handler!(Amplifier, Push => (), |amplifier, _, context| {
    amplifier.1 += 1;
    (0..4).for_each(|_| amplifier.0.tell_from(&Hold(vec![0; 1 << 20].into()), context).unwrap());
});
handler!(Amplifier, Release => u64, |amplifier, _, _| amplifier.1);
conga::remote!(Amplifier: Push, Release);

#[test]
fn a_sync_handler_cannot_send_past_its_credit() {
    on_each_lane(2, async |rank| {
        let own: Remote<Log> = next_log(&rank).then(|_| rank.lookup(rank.id(), "log")).await?;
        if rank.id() == 0 {
            rank.spawn("amplifier", Amplifier(rank.lookup(1, "log").await?, 0))?;
            return Ok(());
        }
        let amplifier: Remote<Amplifier> = rank.lookup(0, "amplifier").await?;
        for value in 0..20 {
            amplifier.tell(&Push(value)).await?;
        }
        let (mut handled, mut released) = (Box::pin(amplifier.ask(&Release)), 0);
        while released < 80 {
            // The last push is handled only once all but its own four messages have their credit.
            assert!(released >= 76 - 9 || (&mut handled).now_or_never().is_none());
            released += own.ask(&Release).await?;
        }
        assert_eq!(handled.await?, 20);
        Ok(())
    });
}

#[test]
fn keeping_most_of_the_credit_does_not_strand_the_rest() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        log.tell(&Hold(vec![0; 7 << 20].into())).await?;
        for value in 0..20_000 {
            log.tell(&Push(value)).await?;
        }
        assert_eq!(log.ask(&Read).await?.len(), 20_000);
        Ok(())
    });
}

#[conga::message]
struct FloodSelf(Remote<Soliloquist>);

struct Soliloquist(u64);

impl Actor for Soliloquist {
    type Context = Context<Self>;
}

handler!(Soliloquist, FloodSelf => (), |_, flood, context| {
    let me: Remote<Self> = flood.decode_field(&flood.0).unwrap();
    (0..20_000).for_each(|value| me.tell_from(&Push(value), context).unwrap());
});
handler!(Soliloquist, Push => (), |actor, _, _| actor.0 += 1);
handler!(Soliloquist, Release => u64, |actor, _, _| actor.0);
conga::remote!(Soliloquist: FloodSelf, Push, Release);

#[test]
fn an_actor_that_floods_itself_is_not_paused() {
    on_each_lane(1, async |rank| {
        rank.spawn("actor", Soliloquist(0))?;
        let actor: Remote<Soliloquist> = rank.lookup(0, "actor").await?;
        actor.ask(&FloodSelf(actor.clone())).await?;
        assert_eq!(actor.ask(&Release).await?, 20_000);
        Ok(())
    });
}
