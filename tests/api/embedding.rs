//! Ranks inside other programs' threads and runtimes.

use std::rc::Rc;

use conga::prelude::*;
use conga::{Config, Error, Lane, blocking};
use futures::future::try_join_all;

use crate::actors::*;
use crate::assert_says;

#[tokio::test(flavor = "multi_thread")]
async fn tasks_of_a_tokio_app_share_ranks() -> conga::Result<()> {
    for lane in [Lane::Shm, Lane::Quic] {
        let ranks = Config::new().lanes([lane]).start_local(3).await?;
        ranks[2].spawn("log", Log::default())?;
        let tasks = (0..8).map(|task| {
            let rank = ranks[task as usize % 2].clone();
            tokio::spawn(async move {
                let log: Remote<Log> = rank.lookup(2, "log").await?;
                for count in 0..5000 {
                    log.tell(&Push(count * 8 + task)).await?;
                }
                log.flush().await
            })
        });
        try_join_all(tasks).await.unwrap().into_iter().collect::<conga::Result<()>>()?;
        let entries = ranks[0].lookup::<Log>(2, "log").await?.ask(&Read).await?;
        assert!(
            (0..8).all(|task| entries.iter().filter(|entry| *entry % 8 == task).map(|entry| entry / 8).eq(0..5000))
        );
        let sums = try_join_all(ranks.iter().map(|rank| rank.world().all_reduce(vec![1i64; 900_000], Sum))).await?;
        assert!(sums.iter().flatten().all(|sum| *sum == 3));
        try_join_all(ranks.iter().map(Rank::shutdown)).await?;
    }
    Ok(())
}

/// Not `Send`.
struct Local(Rc<std::cell::Cell<u64>>);

impl Actor for Local {
    type Context = Context<Self>;
}

handler!(Local, Push => (), |local, push, _| local.0.set(push.0.into()));
conga::remote!(Local: Push);

#[test]
fn an_actix_app_names_an_actor_that_it_already_runs() -> conga::Result<()> {
    conga::actix::System::new().block_on(async {
        let ranks = Config::new().start_local(2).await?;
        let state = Rc::new(std::cell::Cell::new(0));
        let address = Local(state.clone()).start();
        ranks[0].register("local", &address)?;
        ranks[1].lookup::<Local>(0, "local").await?.ask(&Push(9)).await?;
        try_join_all(ranks.iter().map(Rank::shutdown)).await?;
        assert!(state.get() == 9 && address.connected());
        Ok(())
    })
}

#[test]
fn plain_threads_block_and_lend_their_buffers() {
    let ranks = futures::executor::block_on(Config::new().costs("single-copy=first").start_local(3)).unwrap();
    let work = |rank: blocking::Rank| -> conga::Result<()> {
        rank.spawn("log", Log::default())?;
        let log = rank.lookup::<Log>((rank.id() + 1) % rank.size(), "log")?;
        log.tell(&Push(5))?;
        log.flush()?;
        assert_eq!(log.ask(&Read)?, [5]);
        let mut buffer: Vec<u32> = (0..300_001).map(|index| index + rank.id() as u32).collect();
        rank.world().all_reduce(&mut buffer[1..], Sum)?;
        rank.world().broadcast(&mut buffer[..1], 2)?;
        assert!(buffer.into_iter().eq([2].into_iter().chain((1..300_001).map(|index| 3 * index + 3))));
        assert_eq!(rank.world().all_gather(&[rank.id() as u8])?, [0, 1, 2]);
        rank.world().barrier()?;
        let mismatch = rank.world().all_reduce(&mut vec![0u8; 900_000 + rank.id()], Sum);
        assert_says(mismatch.unwrap_err(), &["passed 90000"]);
        rank.shutdown()
    };
    let threads: Vec<_> = ranks.into_iter().map(|rank| std::thread::spawn(move || work(rank.into()))).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
}

#[test]
fn blocking_on_the_ranks_own_thread_is_an_error() {
    let job = conga::local(1, async |rank| blocking::Rank::from(rank).world().barrier());
    assert_says(job.unwrap_err(), &["own thread"]);
}

#[test]
fn handles_fail_with_a_typed_error_after_shutdown() {
    let handles = conga::local(3, async |rank| Ok((next_log(&rank).await?, rank))).unwrap();
    let (log, rank) = &handles[1];
    let shut_down = Some(Error::ShutDown { rank: 1 });
    futures::executor::block_on(async {
        assert_eq!(rank.world().barrier().await.err(), shut_down);
        assert_eq!(rank.spawn("late", Log::default()).err(), shut_down);
        assert_eq!(rank.device_at(0).await.err(), shut_down);
        assert_eq!(log.tell(&Push(1)).await.err(), shut_down);
        assert_eq!(log.ask(&Read).await.err(), shut_down);
        assert_eq!(log.flush().await.err(), shut_down);
        for id in 0..3 {
            assert_eq!(rank.lookup::<Log>(id, "log").await.err(), shut_down);
        }
    });
}

#[test]
fn a_missing_gpu_is_a_clear_error() {
    let job = conga::local(1, async |rank| rank.device_at(1000).await);
    assert!(matches!(job, Err(Error::Device { ordinal: 1000, .. })), "{job:?}");
}

#[test]
fn ranks_with_no_common_lane_say_so() {
    let port = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let root = format!("127.0.0.2:{}", port.local_addr().unwrap().port());
    let config = |rank, lane| Config::new().rank(rank, 2).root(&root).key("0123456789abcdef").lanes([lane]);
    futures::executor::block_on(async {
        let (first, _second) = futures::try_join!(config(0, Lane::Shm).start(), config(1, Lane::Quic).start()).unwrap();
        assert_says(first.lookup::<Log>(1, "log").await.unwrap_err(), &["rank 1", "CONGA_LANES"]);
    });
}

#[test]
fn foreign_memory_is_used_in_place_and_its_owner_comes_back() {
    use std::sync::Arc;

    use conga::ForeignBuffer;

    crate::on_each(crate::protocols(), 3, async |rank| {
        const LEN: usize = 100_003;
        let input: Arc<[u64]> = (0..LEN).map(|index| (index * 3 + rank.id()) as u64).collect();
        // SAFETY: nothing writes an `Arc`'s elements, and a clone keeps them.
        let lend = || unsafe { ForeignBuffer::input(&raw const *input, input.clone()) };
        let mut sums = vec![0u64; LEN];
        // SAFETY: moving a `Vec` leaves its elements where they are.
        let output = unsafe { ForeignBuffer::new(std::ptr::slice_from_raw_parts_mut(sums.as_mut_ptr(), LEN), sums) };
        let (reduced, gathered) = (rank.world().all_reduce_into(lend(), output, Sum), rank.world().all_gather(lend()));
        let sums = reduced.await?.1.into_owner();
        assert!(sums.into_iter().eq((0..LEN as u64).map(|index| index * 9 + 3)));
        assert_eq!(gathered.await?[rank.id() * LEN..][..LEN], *input);
        assert_eq!(Arc::strong_count(&input), 1);
        Ok(())
    });
}
