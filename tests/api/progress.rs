//! Calls go on while the threads that made them do something else, and any thread can make them.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use conga::blocking;
use conga::prelude::*;
use futures::executor::block_on;
use futures::future::try_join_all;

use crate::{lanes, on_each_lane};

const LEN: usize = 1_500_007;

fn given(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 7 + rank) as u32).collect()
}

fn sums(ranks: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (0..ranks).map(|rank| (index * 7 + rank) as u32).sum()).collect()
}

#[track_caller]
fn block_until(count: &AtomicUsize, least: usize) {
    let start = Instant::now();
    while count.load(SeqCst) < least {
        assert!(start.elapsed() < Duration::from_secs(60), "nothing moved while this thread was blocked");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn large_calls_end_on_one_rank_while_the_others_threads_are_blocked() {
    for config in lanes() {
        let ended = Arc::new(AtomicUsize::new(0));
        let job = config.local(3, async move |rank| {
            let (world, me) = (rank.world(), rank.id());
            let sum = world.all_reduce(given(me, LEN), Sum);
            let exchange = world.send_recv(given(me, LEN), (me + 1) % 3, vec![0u32; LEN], (me + 2) % 3, 0);
            if me > 0 {
                block_until(&ended, 1);
            }
            assert!(sum.await? == sums(3, LEN) && exchange.await?.1 == given((me + 2) % 3, LEN));
            ended.fetch_add(1, SeqCst);
            Ok(())
        });
        job.unwrap();
    }
}

#[conga::message]
struct Count(Vec<u8>);

struct Counter(Arc<AtomicUsize>);

impl Actor for Counter {
    type Context = Context<Self>;
}

impl Handler<Incoming<Count>> for Counter {
    type Result = ();

    fn handle(&mut self, _: Incoming<Count>, _: &mut Context<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

conga::remote!(Counter: Count, Tensor);

#[test]
fn tells_arrive_while_their_senders_thread_is_blocked() {
    for config in lanes() {
        let handled = Arc::new(AtomicUsize::new(0));
        let job = config.local(2, async move |rank| {
            if rank.id() == 1 {
                return rank.spawn("counter", Counter(handled.clone())).map(drop);
            }
            let counter = rank.lookup::<Counter>(1, "counter").await?;
            for len in [8, 8, 8, 700_001] {
                counter.tell(&Count(vec![1; len])).await?;
            }
            block_until(&handled, 4);
            Ok(())
        });
        job.unwrap();
    }
}

#[test]
fn an_apps_threads_call_at_once_while_the_ranks_own_threads_are_blocked() {
    const THREADS: usize = 3;
    for config in lanes() {
        let ranks = block_on(config.start_local(3)).unwrap();
        let duplicates = || block_on(try_join_all(ranks.iter().map(|rank| rank.world().split(0, 0)))).unwrap();
        let groups: Vec<_> = std::iter::repeat_with(duplicates).take(THREADS).flatten().collect();
        let released = Arc::new(Barrier::new(ranks.len() + 1));
        for rank in &ranks {
            let released = released.clone();
            conga::__private::node(rank).messenger.arbiter.spawn_fn(move || _ = released.wait());
        }
        let calls = |group: blocking::Group| {
            let me = group.rank();
            for len in [1, 1001, 1, 70_001, 1].repeat(8) {
                let (mut sum, mut received) = (given(me, len), vec![0u32; len]);
                group.all_reduce(&mut sum, Sum).unwrap();
                group.send_recv(&given(me, len), (me + 1) % 3, &mut received, (me + 2) % 3, 5).unwrap();
                assert!(sum == sums(3, len) && received == given((me + 2) % 3, len));
            }
        };
        std::thread::scope(|scope| groups.into_iter().for_each(|group| drop(scope.spawn(move || calls(group.into())))));
        released.wait();
        block_on(try_join_all(ranks.iter().map(Rank::shutdown))).unwrap();
    }
}

#[test]
fn a_task_whose_calls_never_wait_lets_its_runtime_fire_timers() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let rank = conga::Config::new().start().await.unwrap();
        let endless = async {
            loop {
                assert_eq!(rank.world().all_reduce([3u32], Sum).await.unwrap(), [3]);
            }
        };
        assert!(tokio::time::timeout(Duration::from_millis(20), endless).await.is_err());
        rank.shutdown().await.unwrap();
    });
}

#[test]
fn window_operations_count_as_traffic_at_their_priority() {
    on_each_lane(2, async |rank| {
        let window = rank.world().window::<u8>("counted", 100).open()?;
        if rank.id() == 0 {
            let bulk = || rank.traffic().into_iter().filter(|way| way.priority == conga::Priority::Bulk);
            let (part, before) = (window.part(1).await?, bulk().map(|way| way.bytes_sent).sum::<u64>());
            window.with_priority(conga::Priority::Bulk).put(part, &[7; 100]).await?;
            let is_mapped = rank.traffic().iter().all(|way| way.lane == conga::Lane::Shm);
            assert_eq!(bulk().map(|way| way.bytes_sent).sum::<u64>() >= before + 100, !is_mapped);
        }
        rank.world().barrier().await
    });
}

#[conga::message]
struct Tensor(conga::Attachment);

impl Handler<Incoming<Tensor>> for Counter {
    type Result = ();

    fn handle(&mut self, _: Incoming<Tensor>, _: &mut Context<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn the_owner_of_an_attachment_may_send_when_it_is_dropped() {
    struct Owner(Vec<u8>, conga::Remote<Counter>);

    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.try_tell(&Tensor(conga::Attachment::default())).unwrap();
        }
    }

    for config in lanes() {
        let handled = Arc::new(AtomicUsize::new(0));
        let job = config.local(2, async move |rank| {
            if rank.id() == 1 {
                return rank.spawn("sink", Counter(handled.clone())).map(drop);
            }
            let sink = rank.lookup::<Counter>(1, "sink").await?;
            let told = sink.tell(&Tensor(bytes::Bytes::from_owner(Owner(vec![7; 1_200_001], sink.clone())).into()));
            told.await?;
            block_until(&handled, 2);
            Ok(())
        });
        job.unwrap();
    }
}
