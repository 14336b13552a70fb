//! No kind of handler or call lets a sender fill the receiver's memory.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use conga::actix::AtomicResponse;
use conga::memory::DomainLimits;
use conga::prelude::*;
use conga::{Config, Error, Mesh};
use futures::FutureExt;
use tokio::sync::Semaphore;

use crate::actors::{Hold, Log, Push, Read, Release, Stop, handler, next_log};
use crate::flow::fill;
use crate::message_growth::count;
use crate::{assert_says, lanes, on_each, on_each_lane};

const MIB: usize = 1 << 20;
/// A sender that has waited this long is taken to be held back. If it was only slow, a test proves less.
const PATIENCE: Duration = Duration::from_millis(300);

#[conga::message]
struct Decoded(Attachment);

#[conga::message]
struct Kept(Attachment);

#[conga::message]
struct OneByOne(Attachment);

/// Its handlers wait until the gate is closed, which lets all through.
#[derive(Clone)]
struct Gated {
    gate: Arc<Semaphore>,
    begun: Arc<AtomicUsize>,
    domain: Option<conga::memory::Domain>,
}

impl Gated {
    fn new() -> Self {
        Self { gate: Arc::new(Semaphore::new(0)), begun: Arc::default(), domain: None }
    }

    fn wait_with<T>(&self, held: T) -> impl Future<Output = ()> + use<T> {
        self.begun.fetch_add(1, Relaxed);
        self.gate.clone().acquire_owned().map(|_| drop(held))
    }
}

impl Actor for Gated {
    type Context = Context<Self>;
}

handler!(Gated, Decoded => ResponseFuture<()>, |gated, message, _| Box::pin(gated.wait_with(message.decode())));
handler!(Gated, Kept => ResponseFuture<()>, |gated, message, _| {
    let mut message = message;
    message.keep(gated.domain.as_ref().unwrap()).unwrap();
    Box::pin(gated.wait_with(message))
});
handler!(Gated, OneByOne => AtomicResponse<Self, ()>, |gated, _, _| {
    AtomicResponse::new(Box::pin(gated.wait_with(()).into_actor(gated)))
});
conga::remote!(Gated: Decoded, Kept, OneByOne);

#[test]
fn an_async_handler_that_drops_its_message_still_holds_the_sender_back() {
    for (bytes, most) in [(MIB, 9), (0, 17_000)] {
        let gated = Gated::new();
        on_each([Config::new().memory("queues=6MiB")], 2, async move |rank| {
            if rank.id() == 1 {
                return rank.spawn("gated", gated.clone()).map(drop);
            }
            let (remote, message) = (rank.lookup::<Gated>(1, "gated").await?, Decoded(vec![1; bytes].into()));
            let mut sent = 0;
            while remote.with_deadline(PATIENCE).tell(&message).await.is_ok() {
                sent += 1;
                assert!(sent <= most);
            }
            gated.gate.close();
            remote.flush().await?;
            assert_eq!(gated.begun.load(Relaxed), sent);
            Ok(())
        });
    }
}

#[test]
fn flushes_of_an_actor_that_is_stuck_do_not_pile_up() {
    on_each(lanes().take(1), 1, async |rank| {
        let gated = Gated::new();
        rank.spawn("gated", gated.clone())?;
        let remote = rank.lookup::<Gated>(0, "gated").await?;
        remote.tell(&Decoded(Attachment::default())).await?;
        (0..1000).for_each(|_| drop(remote.flush()));
        let mut flushes = futures::future::try_join(remote.flush(), remote.flush()).boxed();
        remote.tell(&Decoded(Attachment::default())).await?;
        while gated.begun.load(Relaxed) < 2 {
            tokio::task::yield_now().await;
        }
        assert!(count(&rank, "letters") == 1 && (&mut flushes).now_or_never().is_none());
        gated.gate.close();
        flushes.await.map(drop)
    });
}

#[test]
fn a_message_that_is_kept_in_a_domain_holds_nobody_back() {
    on_each([Config::new().memory("queues=6MiB")], 1, async |rank| {
        let gated = Gated { domain: Some(rank.memory().domain(1, DomainLimits::total(64 * MIB))), ..Gated::new() };
        rank.spawn("gated", gated.clone())?;
        let remote = rank.lookup::<Gated>(0, "gated").await?;
        for _ in 0..30 {
            remote.tell(&Kept(vec![1; MIB].into())).await?;
        }
        gated.gate.close();
        remote.flush().await
    });
}

#[test]
fn tell_all_with_a_deadline_is_bounded_by_a_slow_actor_at_any_depth() {
    // Of nine ranks, rank 3 heads a branch, and relays for ranks 4 and 5.
    for slow in [3, 5] {
        let (gated, quick) = (Gated::new(), Gated::new());
        quick.gate.close();
        on_each(lanes().take(1), 9, async move |rank| {
            rank.spawn("gated", if rank.id() == slow { gated.clone() } else { quick.clone() })?;
            if rank.id() > 0 {
                return Ok(());
            }
            let mesh: Mesh<Gated> = rank.world().lookup_all("gated").await?;
            let (hasty, message) = (mesh.with_deadline(Duration::from_millis(20)), OneByOne(vec![1; MIB].into()));
            for _ in 0..20 {
                assert!(matches!(hasty.tell_all(&message).await, Err(Error::Undelivered { .. })));
            }
            gated.gate.close();
            mesh.tell_all(&message).await?;
            let handled = gated.begun.load(Relaxed);
            assert!(handled <= 10, "{handled} were on their way to rank {slow}");
            Ok(())
        });
    }
}

#[test]
fn a_dropped_tell_all_is_handled_or_reported_by_flush() {
    on_each(lanes().take(2), 5, async |rank| {
        rank.spawn("log", Log::default())?;
        if rank.id() > 0 {
            return Ok(());
        }
        let mesh: Mesh<Log> = rank.world().lookup_all("log").await?;
        drop(mesh.tell_all(&Push(7)));
        for log in &mesh {
            log.flush().await?;
            assert_eq!(log.ask(&Read).await?, [7]);
        }
        (0..1000).for_each(|value| drop(mesh.tell_all(&Push(value))));
        for log in &mesh {
            assert_eq!(log.flush().await, Err(Error::Withdrawn { rank: log.rank(), actor: "log".into() }));
        }
        mesh[3].ask(&Stop).await?;
        drop(mesh.tell_all(&Push(8)));
        assert_says(mesh[3].flush().await.unwrap_err(), &["`Push`", "rank 3 has stopped"]);
        mesh[4].flush().await
    });
}

#[test]
fn a_dropped_send_that_is_lost_and_never_flushed_fails_the_shutdown() {
    let run = |send: fn(&Mesh<Log>)| {
        let job = conga::local(3, async move |rank| {
            rank.spawn("log", Log::default())?;
            if rank.id() == 0 {
                let mesh: Mesh<Log> = rank.world().lookup_all("log").await?;
                mesh[2].ask(&Stop).await?;
                assert!(mesh[2].ask(&Read).await.is_err());
                send(&mesh);
            }
            Ok(())
        });
        job.unwrap_err()
    };
    let withdrawn = run(|mesh| (0..1000).for_each(|value| drop(mesh.subset([0, 1]).unwrap().tell_all(&Push(value)))));
    assert!(matches!(withdrawn, Error::Withdrawn { .. }), "{withdrawn}");
    assert_says(run(|mesh| drop(mesh.tell_all(&Push(1)))), &["rank 2 has stopped"]);
    assert_says(run(|mesh| drop(mesh[2].tell(&Push(1)))), &["rank 2 has stopped"]);
}

/// Answers each push with a large message to itself, and notes how many of those were ever outstanding.
struct Ruminant {
    itself: Option<Remote<Self>>,
    outstanding: u64,
    most: u64,
}

impl Actor for Ruminant {
    type Context = Context<Self>;
}

#[conga::message]
struct Itself(Remote<Ruminant>);

handler!(Ruminant, Itself => (), |actor, itself, _| actor.itself = Some(itself.decode().unwrap().0));
handler!(Ruminant, Push => (), |actor, _, context| {
    actor.itself.as_ref().unwrap().tell_from(&Hold(vec![0; MIB].into()), context).unwrap();
    actor.outstanding += 1;
    actor.most = actor.most.max(actor.outstanding);
});
handler!(Ruminant, Hold => (), |actor, _, _| actor.outstanding -= 1);
handler!(Ruminant, Release => u64, |actor, _, _| actor.most);
conga::remote!(Ruminant: Itself, Push, Hold, Release);

#[test]
fn an_actor_that_sends_to_itself_passes_the_pressure_on() {
    on_each(lanes().take(1), 2, async |rank| {
        if rank.id() == 1 {
            return rank.spawn("actor", Ruminant { itself: None, outstanding: 0, most: 0 }).map(drop);
        }
        let actor: Remote<Ruminant> = rank.lookup(1, "actor").await?;
        actor.tell(&Itself(actor.clone())).await?;
        for value in 0..200 {
            actor.tell(&Push(value)).await?;
        }
        let most = actor.ask(&Release).await?;
        assert!(most <= 21, "{most}");
        Ok(())
    });
}

#[test]
fn try_tell_leaves_one_message_waiting_at_most() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        let hold = Hold(vec![0; MIB].into());
        // The helper thread would otherwise take in the wider window meanwhile.
        let send = || (0..50).filter(|_| log.try_tell(&hold).is_ok()).count();
        assert_eq!(conga::__private::node(&rank).worker.exclusively(send), 1);
        Ok(())
    });
}

#[test]
fn calls_that_are_not_awaited_have_a_limit() {
    on_each([Config::new().max_message_bytes(2 * MIB)], 1, async |rank| {
        let (log, hold) = (next_log(&rank).await?, Hold(vec![0; MIB].into()));
        fill(&log, MIB).await?;
        let asks: Vec<_> = (0..63).map(|_| log.ask(&hold)).collect();
        assert!(matches!(log.ask(&hold).await, Err(Error::Limit { most, .. }) if most == 64 * MIB));
        drop(asks);
        log.ask(&Release).await.map(drop)
    });
}
