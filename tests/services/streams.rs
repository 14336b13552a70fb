//! Streamed replies, and asks that are cancelled.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use conga::prelude::*;
use conga::{Config, Error, Result};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use crate::worker::*;
use crate::{assert_says, count, eventually, in_app, lanes, shut_down};

/// Rank 0 asks a worker on rank 1. Nothing may be left of its calls, and no shutdown may fail.
fn on_each_lane(test: impl AsyncFn(&[Rank], Remote<Worker>, Arc<Probe>) -> Result<()>) {
    for config in lanes() {
        println!("with {config:?}");
        in_app(async {
            let (ranks, probe) = (config.start_local(2).await?, Probe::new());
            Worker::start(&ranks[1], &probe)?;
            test(&ranks, ranks[0].lookup(1, "worker").await?, probe.clone()).await?;
            let left = || ["cancellable asks", "async handlers"].map(|table| count(&ranks[1], table));
            eventually("the streams end", async || probe.live_streams.load(SeqCst) == 0 && left() == [0, 0]).await;
            assert_eq!(count(&ranks[0], "requests"), 0);
            shut_down(&ranks).await
        });
    }
}

#[test]
fn items_come_whole_and_in_order_beside_other_streams() {
    on_each_lane(async |_, worker, _| {
        let shapes = [(0, 0), (1, 0), (3001, 5), (301, 1003), (41, 70_001), (7, (1 << 20) + 3)];
        let streams = shapes.map(async |(count, bytes)| {
            let items: Vec<_> = worker.ask_stream(&Items { count, bytes, ..Items::ENDLESS }).try_collect().await?;
            assert!(items == (0..count).map(|number| (number, pattern(number, bytes))).collect::<Vec<_>>());
            Ok(())
        });
        futures::future::try_join_all(streams).await.map(drop)
    });
}

#[test]
fn a_reader_that_pauses_holds_back_only_its_own_stream_and_dropping_it_ends_that() {
    on_each_lane(async |_, worker, probe| {
        for (bytes, ahead) in [(3, 512), (100_000, 4)] {
            probe.produced.store(0, SeqCst);
            let mut items = worker.ask_stream(&Items { bytes, ..Items::ENDLESS });
            for taken in 0..1000 * ahead / 512 {
                assert_eq!(items.next().await.unwrap()?.0, taken);
                assert_eq!(worker.ask(&Square(taken)).await?, (1, taken * taken));
                assert!(probe.produced.load(SeqCst) <= taken + 1 + ahead);
            }
            drop(items);
            eventually("it is dropped", async || probe.live_streams.load(SeqCst) == 0).await;
        }
        Ok(())
    });
}

async fn fails_after(mut items: impl Stream<Item = Result<(u64, Attachment)>> + Unpin, count: u64) -> Error {
    for number in 0..count {
        assert_eq!(items.next().await.unwrap().unwrap().0, number);
    }
    let error = items.next().await.unwrap().unwrap_err();
    assert!(items.next().await.is_none() && items.next().await.is_none());
    error
}

#[test]
fn a_stream_whose_actor_stops_or_panics_gives_its_items_and_then_the_cause() {
    on_each_lane(async |ranks, worker, probe| {
        let items = worker.ask_stream(&Items { stall: 5, ..Items::ENDLESS });
        probe.until_waiting(1).await;
        worker.ask(&Stop).await?;
        assert_eq!(fails_after(items, 5).await, Error::ActorStopped { rank: 1, actor: "worker".into() });
        assert!(matches!(fails_after(worker.ask_stream(&Items::ENDLESS), 0).await, Error::ActorStopped { .. }));

        worker.monitor().await;
        Worker::start(&ranks[1], &probe)?;
        let worker: Remote<Worker> = ranks[0].lookup(1, "worker").await?;
        let error = fails_after(worker.ask_stream(&Items { panic: 700, ..Items::ENDLESS }), 700).await;
        assert_says(error, &["rank 1", "panicked", "as asked"]);
        Ok(())
    });
}

#[test]
fn a_stream_fails_if_the_workers_rank_dies_and_is_dropped_if_the_askers_does() {
    for (config, victim) in lanes().flat_map(|config| [(config.clone(), 0), (config, 1)]) {
        in_app(async {
            let (ranks, probe) = (config.start_local(2).await?, Probe::new());
            Worker::start(&ranks[1], &probe)?;
            let worker: Remote<Worker> = ranks[0].lookup(1, "worker").await?;
            let mut items = worker.ask_stream(&Items { stall: 1, ..Items::ENDLESS });
            items.next().await.unwrap()?;
            conga::testing::kill(&ranks[0], victim).await?;
            let error = fails_after(items, 0).await;
            assert!(victim == 0 || matches!(error, Error::RankLost { rank: 1, .. }), "{error}");
            eventually("it is dropped", async || probe.live_streams.load(SeqCst) == 0).await;
            shut_down(&ranks).await
        });
    }
}

#[test]
fn a_deadline_ends_a_stream_that_stalls_and_one_that_never_does() {
    on_each_lane(async |_, worker, _| {
        for stall in [0, u64::MAX] {
            let items = worker.with_deadline(Duration::from_millis(50)).ask_stream(&Items { stall, ..Items::ENDLESS });
            let error = items.try_for_each(async |_| Ok(())).await.unwrap_err();
            assert_says(error, &["streaming `Items` from actor \"worker\" on rank 1", "50ms"]);
        }
        Ok(())
    });
}

#[test]
fn an_item_that_is_too_large_fails_only_its_stream() {
    in_app(async {
        let (ranks, probe) = (Config::new().max_message_bytes(1000).start_local(2).await?, Probe::new());
        Worker::start(&ranks[1], &probe)?;
        let worker: Remote<Worker> = ranks[0].lookup(1, "worker").await?;
        let error = fails_after(worker.ask_stream(&Items { bytes: 1001, ..Items::ENDLESS }), 0).await;
        assert_says(error, &["CONGA_MAX_MESSAGE"]);
        assert_eq!(worker.ask(&Square(3)).await?, (1, 9));
        shut_down(&ranks).await
    });
}

#[test]
fn expired_asks_are_skipped_only_through_a_handle_that_opts_in() {
    on_each_lane(async |ranks, worker, probe| {
        for (round, handle, handled) in [(1, worker.cancellable(), 0..0), (2, worker.clone(), 0..29)] {
            let blocked = worker.ask(&Block);
            probe.until_waiting(round).await;
            let hurried = handle.with_deadline(Duration::from_millis(5));
            for expired in futures::future::join_all((0..29).map(|number| hurried.ask(&Square(number)))).await {
                assert!(matches!(expired, Err(Error::Deadline { .. })));
            }
            drop(worker.ask_stream(&Items::ENDLESS));
            let last = handle.ask(&Square(29));
            eventually("all has arrived", async || count(&ranks[1], "letters") == 31).await;
            probe.gate.add_permits(1);
            assert_eq!((blocked.await?, last.await?), ((), (1, 841)));
            assert_eq!(std::mem::take(&mut *probe.begun.lock().unwrap()), handled.chain([29]).collect::<Vec<_>>());
        }
        assert_eq!(probe.produced.load(SeqCst), 0);
        Ok(())
    });
}

#[test]
fn a_running_handler_can_tell_even_if_it_blocks_its_thread() {
    on_each_lane(async |_, worker, probe| {
        let blocked = worker.cancellable().ask(&Block);
        probe.until_waiting(1).await;
        drop(blocked);
        let waiting = worker.cancellable().ask(&AwaitCancellation);
        probe.until_waiting(2).await;
        drop(waiting);
        worker.ask(&Square(1)).await?;
        assert_eq!(probe.cancelled.load(SeqCst), 2);
        Ok(())
    });
}

#[conga::message(reply = Streamed<u32>)]
struct Count(u32);

struct ByHand;

impl Actor for ByHand {
    type Context = Context<Self>;
}

impl Handler<Incoming<Count>> for ByHand {
    type Result = ResponseFuture<Streamed<u32>>;

    fn handle(&mut self, count: Incoming<Count>, _: &mut Context<Self>) -> Self::Result {
        Box::pin(async move {
            tokio::task::yield_now().await;
            Streamed::new(stream::iter(0..count.0.to_native()))
        })
    }
}

conga::remote!(ByHand: Count);

#[test]
fn an_async_handler_can_give_a_stream_even_to_its_own_rank() {
    conga::local(1, async |rank| {
        rank.spawn("counter", ByHand)?;
        let counter: Remote<ByHand> = rank.lookup(0, "counter").await?;
        let counted: Vec<_> = counter.ask_stream(&Count(2001)).try_collect().await?;
        assert_eq!((counted, count(&rank, "async handlers")), ((0..2001).collect(), 0));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_stream_that_nobody_polls_is_cancelled_at_its_deadline() {
    in_app(async {
        let (ranks, probe) = (Config::new().measure(false).start_local(2).await?, Probe::new());
        Worker::start(&ranks[1], &probe)?;
        let worker = ranks[0].lookup::<Worker>(1, "worker").await?;
        let items = worker.with_deadline(Duration::from_millis(50)).ask_stream(&Items::ENDLESS);
        // The stream has begun by the time that this is answered, or else never will.
        worker.ask(&Square(1)).await?;
        eventually("it ends", async || probe.live_streams.load(SeqCst) == 0).await;
        assert!(matches!(items.try_collect::<Vec<_>>().await, Err(Error::Deadline { .. })));
        shut_down(&ranks).await
    });
}
