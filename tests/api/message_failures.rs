use conga::prelude::*;
use conga::{Config, Departure, Error, Message};

use crate::actors::*;
use crate::{assert_says, on_each_lane};

/// One build's idea of a message and its actor.
macro_rules! build {
    ($module:ident, $($fields:tt)*) => {
        mod $module {
            use super::*;

            #[conga::message]
            #[derive(Default)]
            pub struct Transfer { $($fields)* }

            pub struct Bank(pub u64);

            impl Actor for Bank {
                type Context = Context<Self>;
            }

            handler!(Bank, Transfer => (), |bank, _, _| bank.0 += 1);
            handler!(Bank, Release => u64, |bank, _, _| bank.0);
            conga::remote!(Bank: Transfer, Release);
        }
    };
}

build!(old, from: u32, to: u32);
build!(same, from: u32, to: u32);
build!(swapped, to: u32, from: u32);

#[test]
fn builds_that_disagree_on_fields_get_an_error_that_names_the_type() {
    on_each_lane(2, async |rank| {
        rank.spawn("bank", old::Bank(0))?;
        let other = 1 - rank.id();
        let bank: Remote<swapped::Bank> = rank.lookup(other, "bank").await?;
        let refused = Error::MessageType { rank: other, actor: "bank".into(), message: "Transfer" };
        assert_eq!(bank.ask(&swapped::Transfer::default()).await, Err(refused.clone()));
        bank.tell(&swapped::Transfer::default()).await?;
        assert_eq!(bank.flush().await, Err(refused));
        assert_eq!(bank.ask(&Release).await?, 0);

        rank.lookup::<same::Bank>(other, "bank").await?.ask(&same::Transfer::default()).await?;
        assert_eq!(bank.ask(&Release).await?, 1);
        Ok(())
    });
    let _ = (same::Bank(0), swapped::Bank(0));
}

#[test]
fn a_fingerprint_follows_the_layout_and_not_the_build() {
    #[conga::message(name = "Transfer")]
    struct Renamed {
        from: u32,
        to: u32,
    }
    #[conga::message(name = "Transfer", reply = u8)]
    struct Answered {
        from: u32,
        to: u32,
    }
    assert_eq!(Renamed::fingerprint(), old::Transfer::fingerprint());
    assert_ne!(Answered::fingerprint(), old::Transfer::fingerprint());
    // FNV-1a of the words Transfer from u32 ) to #1 ) tuple ), each followed by 0xff.
    assert_eq!(Renamed::fingerprint(), 0x3318_3665_6dc2_4c6f);
}

#[conga::message(reply = u64)]
struct Direct;
#[conga::message(reply = u64)]
struct InFuture;
#[conga::message(reply = u64)]
struct InActorFuture;

/// Panics on its third ask.
struct Fragile(u64);

impl Actor for Fragile {
    type Context = Context<Self>;
}

fn third_time(count: u64) -> u64 {
    assert!(count < 3, "ask number {count}");
    count
}

impl Fragile {
    fn count(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}

handler!(Fragile, Direct => u64, |actor, _, _| third_time(actor.count()));
handler!(Fragile, InFuture => ResponseFuture<u64>, |actor, _, _| {
    let count = actor.count();
    Box::pin(async move { third_time(count) })
});
handler!(Fragile, InActorFuture => ResponseActFuture<Self, u64>, |actor, _, _| {
    Box::pin(async {}.into_actor(actor).map(|(), actor, _| third_time(actor.count())))
});
conga::remote!(Fragile: Direct, InFuture, InActorFuture);

async fn third_ask_panics<M: Message<Reply = u64>>(rank: &Rank, message: M) -> conga::Result<()>
where
    Fragile: conga::Accepts<M>,
{
    rank.spawn(M::NAME, Fragile(0))?;
    let fragile: Remote<Fragile> = rank.lookup(1 - rank.id(), M::NAME).await?;
    assert_eq!((fragile.ask(&message).await?, fragile.ask(&message).await?), (1, 2));
    let panicked = Error::ActorPanicked { rank: fragile.rank(), actor: M::NAME.into(), text: "ask number 3".into() };
    assert_eq!(fragile.ask(&message).await, Err(panicked.clone()));
    assert_eq!(fragile.ask(&message).await, Err(panicked));
    Ok(())
}

#[test]
fn a_panic_reaches_the_caller_and_spares_other_actors() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        third_ask_panics(&rank, Direct).await?;
        third_ask_panics(&rank, InFuture).await?;
        third_ask_panics(&rank, InActorFuture).await?;
        log.ask(&Push(1)).await
    });
}

#[test]
fn a_lost_tell_is_reported_by_a_later_call_or_by_shutdown() {
    let lose_one = async |rank: &Rank| {
        let log = next_log(rank).await?;
        let _ = futures::join!(log.tell(&Stop), log.tell(&Push(1)));
        Ok(log)
    };
    on_each_lane(2, async move |rank| {
        assert!(matches!(lose_one(&rank).await?.flush().await, Err(Error::ActorStopped { .. })));
        Ok(())
    });
    let unheard = conga::local(2, async move |rank| lose_one(&rank).await.map(drop));
    assert!(matches!(unheard, Err(Error::ActorStopped { .. })), "{unheard:?}");
}

#[test]
fn an_actor_that_handled_everything_may_stop() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        log.tell(&Push(1)).await?;
        log.tell(&Stop).await?;
        assert_eq!(log.flush().await, Ok(()));
        Ok(())
    });
}

#[test]
fn bad_lookups_fail_clearly() {
    on_each_lane(2, async |rank| {
        rank.spawn("log", Log::default())?;
        if rank.id() == 0 {
            assert_says(rank.lookup::<Fragile>(1, "log").await.unwrap_err(), &["is a Log, not a Fragile"]);
            assert_says(rank.lookup::<Log>(1, "lgo").await.unwrap_err(), &["rank 1 returned", "\"lgo\""]);
            assert_eq!(rank.lookup::<Log>(2, "log").await.unwrap_err(), Error::NoSuchRank { rank: 2, size: 2 });
            assert!(matches!(rank.spawn(&"x".repeat(2000), Fragile(0)), Err(Error::Limit { .. })));
        }
        Ok(())
    });
}

#[conga::message]
struct Nest(Option<Box<Nest>>);

handler!(Burrow, Nest => (), |_, _, _| ());
struct Burrow;
impl Actor for Burrow {
    type Context = Context<Self>;
}
conga::remote!(Burrow: Nest);

#[test]
fn limits_are_refused_by_name_and_the_actor_goes_on() {
    let job = Config::new().max_message_bytes(100_000).local(2, async |rank| {
        let log = next_log(&rank).await?;
        let oversized = log.tell(&Hold(vec![0; 100_001].into())).await;
        assert!(matches!(oversized, Err(Error::Limit { limit: "CONGA_MAX_MESSAGE", most: 100_000, .. })));
        assert_says(log.ask(&Produce(200_000)).await.unwrap_err(), &["its reply", "CONGA_MAX_MESSAGE"]);
        assert_eq!(log.ask(&Produce(99_000)).await?.len(), 99_000);

        rank.spawn("nests", Burrow)?;
        let nests: Remote<Burrow> = rank.lookup(1 - rank.id(), "nests").await?;
        let nest = |depth| (1..depth).fold(Nest(None), |inner, _| Nest(Some(Box::new(inner))));
        assert_says(nests.ask(&nest(129)).await.unwrap_err(), &["`Nest`", "CONGA_MAX_NESTING"]);
        nests.ask(&nest(128)).await
    });
    job.unwrap();
}

#[test]
fn a_rank_that_fails_tells_the_others_why() {
    for lane in [conga::Lane::Shm, conga::Lane::Quic] {
        let (sender, seen) = std::sync::mpsc::channel();
        let job = Config::new().lanes([lane]).local(3, async move |rank| {
            rank.spawn("log", Log::default())?;
            let log: Remote<Log> = rank.lookup(1, "log").await?;
            let met = rank.world().barrier().await;
            if rank.id() == 1 {
                return "f128".parse::<conga::DataType>().map(drop);
            }
            sender.send(rank.lookup::<Log>(1, "never").await.unwrap_err()).unwrap();
            sender.send(log.ask(&Read).await.unwrap_err()).unwrap();
            met
        });
        assert_says(job.unwrap_err(), &["\"f128\" is not a data type"]);
        let named =
            |error| matches!(error, Error::RankLost { rank: 1, how: Departure::Failed(why) } if why.contains("f128"));
        assert_eq!(seen.try_iter().map(named).collect::<Vec<_>>(), [true; 4], "over {lane}");
    }
}

#[test]
fn a_flush_reports_an_async_tell_that_its_actor_did_not_live_to_finish() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        let (_, _, flushed) = futures::join!(log.tell(&PushLater(1)), log.tell(&Stop), log.flush());
        assert!(matches!(flushed, Err(Error::ActorStopped { .. })), "{flushed:?}");
        Ok(())
    });
}
