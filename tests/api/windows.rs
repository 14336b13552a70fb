//! Atomic windows: opening, pointers and operations.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use conga::memory::{DomainKind, Shortage};
use conga::prelude::*;
use conga::window::Notice;
use conga::{Config, Element, Error, Lane, ReduceOp, Result, bf16};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};

use crate::memory::drains;
use crate::{assert_says, on_each, on_each_lane};

fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 7 + rank * 1_000_003) as u32).collect()
}

fn next(rank: &Rank) -> usize {
    (rank.id() + 1) % rank.size()
}

fn previous(rank: &Rank) -> usize {
    (rank.id() + rank.size() - 1) % rank.size()
}

#[test]
fn puts_and_gets_of_any_length_reach_parts_of_different_sizes() {
    on_each_lane(3, async |rank| {
        let len = |rank: usize| 200_003 + rank;
        let window = rank.world().window::<u32>("data", len(rank.id())).open()?;
        let theirs = window.part(next(&rank)).await?;
        assert_eq!((theirs.len(), theirs.rank(), theirs.is_local()), (len(next(&rank)), next(&rank), false));
        let mut expected = vec![0; len(rank.id())];
        for (start, count) in [(5, 200_001 - 5), (0, 0), (1, 1), (77, 1001)] {
            window.put(theirs.slice(start..)?, &values(rank.id() + count, count)).issue().await?;
            assert!(window.get(theirs.slice(start..start + count)?).await? == values(rank.id() + count, count));
            expected[start..][..count].copy_from_slice(&values(previous(&rank) + count, count));
        }
        window.put_vectored(&[(theirs.slice(9..)?, &[1, 2]), (theirs, &[]), (theirs.slice(3..)?, &[3])]).await?;
        assert_eq!(window.get_vectored(&[theirs.at(3)?, theirs.slice(9..11)?]).await?, [3, 1, 2]);
        (expected[9], expected[10], expected[3]) = (1, 2, 3);
        window.put_from(theirs.slice(20..)?, window.get_into(theirs.slice(9..)?, [0; 2]).await?).await?;
        window.accumulate_from(theirs.slice(20..)?, vec![10, 20], Sum).await?;
        (expected[20], expected[21]) = (11, 22);
        window.fence().await?;
        assert!(window.get(window.local()).await? == expected);
        window.close().await?;
        drains(&rank).await;
        Ok(())
    });
}

#[test]
fn regions_are_acquired_from_any_thread_and_found_by_their_peers() {
    on_each_lane(3, async |rank| {
        let (builder, me) = (rank.world().window::<[u8; 3]>("regions", 1), rank.id() as u8);
        let offsets = std::thread::scope(|scope| {
            let acquire =
                |peer: u8| [1, 50].map(|len| builder.acquire(peer.into(), &vec![[me, peer, len]; len.into()]));
            [0, 1, 2].map(|peer| scope.spawn(move || acquire(peer))).map(|thread| thread.join().unwrap())
        });
        builder.acquire(0, &[])?;
        assert_says(builder.acquire(3, &[]).unwrap_err(), &["\"regions\"", "rank 3 is not"]);
        let window = builder.open()?;
        for (peer, offsets) in offsets.into_iter().enumerate() {
            for (region, offset) in window.regions_for(peer).into_iter().zip(offsets) {
                assert_eq!((Ok(region.offset()), region.offset() * 3 % 64), (offset, 0));
            }
            let regions = window.regions_at(peer).await?;
            let expected = [vec![[peer as u8, me, 1]], vec![[peer as u8, me, 50]; 50]];
            assert_eq!(try_join_all(regions[..2].iter().map(|region| window.get(*region))).await?, expected);
        }
        assert_says(window.describe(), &["an atomic window of [u8; 3] on ranks 0, 1, 2", "region 64..65 for rank"]);
        Ok(())
    });
}

#[test]
fn windows_open_and_close_in_any_order_and_are_then_freed() {
    on_each_lane(3, async |rank| {
        let (mut order, mut random) = ((0..40).collect::<Vec<u64>>(), fastrand::Rng::with_seed(rank.id() as u64));
        random.shuffle(&mut order);
        let open = |number: &u64| Ok((*number, rank.world().window::<u64>(&format!("w{number}"), 1).open()?));
        let mut windows = order.iter().map(open).collect::<Result<Vec<_>>>()?;
        random.shuffle(&mut windows);
        // A rank that has closed its part still serves it.
        for (number, window) in windows {
            let theirs = window.part(next(&rank)).await?;
            assert_eq!((window.swap(theirs, number).await?, window.get(theirs).await?), (0, vec![number]));
            window.close().await?;
        }
        drains(&rank).await;
        Ok(())
    });
}

#[test]
fn a_pair_or_a_subgroup_has_a_window_without_the_others() {
    on_each_lane(3, async |rank| {
        let Some(group) = rank.world().subgroup(&[2, 0]).await? else { return Ok(()) };
        let other = 2 - rank.id();
        for window in [rank.window_with::<i64>(other, "w", 1)?.open()?, group.window("w", 1).open()?] {
            assert_says(window.part(1).await.unwrap_err(), &["rank 1 is not one of its ranks"]);
            for round in 0..5 {
                window.put(window.part(other).await?, &[10 * round + rank.id() as i64]).issue().await?;
                window.fence().await?;
                assert_eq!(window.get(window.local()).await?, [10 * round + other as i64]);
                window.fence().await?;
            }
        }
        let abandoned = rank.window_with::<u8>(other, "abandoned", 1)?.open()?;
        if rank.id() == 0 {
            assert_says(abandoned.fence().await.unwrap_err(), &["on rank 2", "before fence #1"]);
        }
        Ok(())
    });
}

#[test]
fn a_bad_access_is_an_error_at_the_caller_and_touches_nothing() {
    on_each_lane(2, async |rank| {
        let open = |name| rank.world().window::<f32>(name, 4).open();
        let (earlier, window, another) = (open("w")?, open("w")?, open("another")?);
        let (stale, theirs, kept) =
            (earlier.part(next(&rank)).await?, window.part(next(&rank)).await?, earlier.clone());
        earlier.close().await?;
        let closed = Error::WindowClosed { window: "w".into(), generation: 1 };
        assert_eq!(
            (kept.put(stale, &[1.0]).await, window.put(stale, &[1.0]).await),
            (Err(closed.clone()), Err(closed))
        );
        assert_says(another.put(theirs, &[1.0]).await.unwrap_err(), &["\"another\"", "not the window that has 0..4"]);
        assert_eq!(theirs.slice(2..5), Err(Error::OutOfBounds { start: 2, end: 5, len: 4 }));
        assert!(matches!(window.put(theirs, &[1.0; 5]).await, Err(Error::OutOfBounds { .. })));
        assert!(window.swap(theirs.slice(4..)?, 1.0).await.is_err());
        assert!(window.put_vectored(&[(theirs, &[1.0]), (theirs.at(3)?, &[1.0; 2])]).await.is_err());
        assert_says(window.put_vectored(&[(theirs, &[1.0]), (window.local(), &[1.0])]).await.unwrap_err(), &["both"]);
        assert_says(window.accumulate(theirs, &[1.0], ReduceOp::BitOr).await.unwrap_err(), &["f32 by bitor"]);
        drop(window.put(theirs, &[1.0; 9]));
        assert!(matches!(window.flush().await, Err(Error::OutOfBounds { end: 9, .. })));
        window.fence().await?;
        assert_eq!(window.get(window.local()).await?, [0.0; 4]);

        let world = rank.world();
        if rank.id() == 0 {
            let error = world.window::<u64>("type", 1).open()?.part(1).await.unwrap_err();
            assert_says(error, &["atomic window of i64 on rank 1, but an atomic window of u64 here"]);
            assert_says(world.window::<u8>("kind", 1).open()?.part(1).await.unwrap_err(), &["a locked window of u8"]);
            assert_says(open("never")?.part(1).await.unwrap_err(), &["\"never\"", "rank 1", "without opening"]);
        } else {
            drop((world.window::<i64>("type", 1).open()?, world.window::<u8>("kind", 1).locked().open()?));
        }
        Ok(())
    });
}

#[test]
fn a_failure_that_nobody_waited_for_fails_shutdown() {
    let outcome = conga::local(1, async |rank| {
        let window = rank.world().window::<u8>("w", 1).open()?;
        drop(window.put(window.local(), &[1, 2]));
        Ok(())
    });
    assert_eq!(outcome, Err(Error::OutOfBounds { start: 0, end: 2, len: 1 }));
}

#[test]
fn a_window_is_charged_to_its_domain() {
    on_each([Config::new().memory("windows = 1 MiB")], 1, async |rank| {
        let open = |len| rank.world().window::<u8>("w", len).open();
        let held = open(600_000)?;
        for len in [600_000, usize::MAX] {
            let Err(Error::OutOfMemory { failure }) = open(len) else { panic!("it is over the limit") };
            assert_eq!((failure.source, failure.domain.kind), (Shortage::ReservationLimit, DomainKind::Windows));
        }
        drop(held);
        drains(&rank).await;
        assert_eq!(open(600_000)?.local().generation(), 4);
        Ok(())
    });
}

#[test]
fn a_rank_that_fails_to_open_a_window_fails_the_others_and_all_free_it() {
    for failing in [0, 1] {
        on_each([Config::new().memory("windows=1MiB")], 3, async move |rank| {
            let opened = rank.world().window::<u8>("w", if rank.id() == failing { 2 << 20 } else { 1 }).open();
            let outcome = async { opened?.part(failing).await }.await;
            assert!(matches!(outcome, Err(Error::OutOfMemory { failure }) if failure.domain.rank == failing));
            rank.world().barrier().await?;
            drains(&rank).await;
            Ok(())
        });
    }
}

#[conga::message]
struct Here(GlobalPtr<u64>);

#[test]
fn a_pointer_travels_and_works_where_it_arrives() {
    on_each_lane(3, async |rank| {
        let window = rank.world().window::<u64>("w", 9).open()?;
        let mine = window.local().slice(4..7)?;
        let all = rank.world().all_gather_messages(&Here(mine)).await?;
        for (owner, Here(pointer)) in all.iter().enumerate() {
            let is_mine = owner == rank.id();
            assert_eq!((pointer.rank(), pointer.is_local(), *pointer == mine), (owner, is_mine, is_mine));
            // The first go over the link, and later ones are direct if they can be.
            for count in 1..=300 {
                window.put(pointer.at(rank.id())?, &[count * (1 + rank.id() as u64)]).issue().await?;
            }
        }
        window.fence().await?;
        assert_eq!((window.get(mine).await?, size_of_val(&mine)), (vec![300, 600, 900], 32));
        assert_says(mine, &["4..7 of window ", &format!(".1 on rank {}", rank.id())]);
        Ok(())
    });
}

/// Every rank accumulates into rank 0 at once.
async fn accumulates<T: Element>(
    rank: &Rank,
    op: ReduceOp,
    given: fn(usize) -> T,
    serial: fn(T, T) -> T,
) -> Result<()> {
    const LEN: usize = 1003;
    let operands = |turn: usize| (0..LEN).map(|index| given(index * 31 + turn * 17)).collect::<Vec<_>>();
    let builder = rank.world().window::<T>("sums", 0);
    builder.acquire(0, &operands(0))?;
    let window = builder.open()?;
    let total = window.part(0).await?;
    for turn in 0..4 {
        window.accumulate(total, &operands(1 + 4 * rank.id() + turn), op).issue().await?;
    }
    window.fence().await?;
    let fold = |totals: Vec<T>, next: Vec<T>| totals.into_iter().zip(next).map(|(a, b)| serial(a, b)).collect();
    assert!(Some(window.get(total).await?) == (0..=4 * rank.size()).map(operands).reduce(fold), "{op}");
    Ok(())
}

#[test]
fn concurrent_accumulates_lose_no_update() {
    on_each_lane(3, async |rank| {
        accumulates(&rank, Sum, |n| n as f64, |a, b| a + b).await?;
        accumulates(&rank, Sum, |n| bf16::from_f32((n % 13) as f32), |a, b| a + b).await?;
        accumulates(&rank, Sum, |n| n as u8, u8::wrapping_add).await?;
        accumulates(&rank, Product, |n| 2 * n as i32 + 1, i32::wrapping_mul).await?;
        accumulates(&rank, Min, |n| n as i8, i8::min).await?;
        accumulates(&rank, Max, |n| [(n % 101) as f32, -(n as f32)], |a, b| [a[0].max(b[0]), a[1].max(b[1])]).await?;
        accumulates(&rank, ReduceOp::BitAnd, |n| !(1u64 << (n % 64)), |a, b| a & b).await?;
        accumulates(&rank, ReduceOp::BitOr, |n| 1u32 << (n % 32), |a, b| a | b).await?;
        accumulates(&rank, ReduceOp::BitXor, |n| n as i64, |a, b| a ^ b).await?;
        let window = rank.world().window::<f32>("mean", 2).open()?;
        let theirs = window.part(next(&rank)).await?;
        window.put(theirs, &[1.0, 5.0]).issue().await?;
        assert_eq!(window.get_accumulate(theirs, &[2.0, 1.0], ReduceOp::Average).await?, [1.0, 5.0]);
        assert_eq!(window.get(theirs).await?, [1.5, 3.0]);
        Ok(())
    });
}

#[test]
fn fetch_and_adds_are_distinct_and_do_not_wait_for_a_target_that_computes() {
    for config in crate::lanes() {
        let finished = Arc::new(AtomicUsize::new(0));
        on_each([config], 5, async move |rank| {
            let window = rank.world().window::<u64>("counter", 1).open()?;
            let mut drawn = vec![0; 8000];
            if rank.id() == 0 {
                while finished.load(SeqCst) < 4 {
                    std::thread::sleep(Duration::from_millis(1));
                }
            } else {
                let counter = window.part(0).await?;
                let tasks = drawn.chunks_mut(1000).map(async |drawn| {
                    for number in drawn {
                        *number = window.fetch_op(counter, 1, Sum).await.unwrap();
                    }
                });
                join_all(tasks).await;
                finished.fetch_add(1, SeqCst);
            }
            let mut all = rank.world().all_gather(drawn).await?.split_off(8000);
            all.sort_unstable();
            assert!(all.into_iter().eq(0..32_000));
            Ok(())
        });
    }
}

#[test]
fn direct_and_served_atomics_on_one_part_do_not_lose_each_other() {
    on_each([Lane::Quic, Lane::Shm].map(|lane| Config::new().lanes([lane])), 3, async |rank| {
        let window = rank.world().window::<f64>("mixed", 2).open()?;
        let (cells, mut seen) = (window.part(0).await?, 0.0);
        for _ in 0..500 {
            window.accumulate(cells, &[0.5], Sum).issue().await?;
            loop {
                let found = window.compare_swap(cells.at(1)?, seen, seen + 1.0).await?;
                if std::mem::replace(&mut seen, found) == found {
                    break;
                }
            }
        }
        window.fence().await?;
        assert_eq!(window.get(cells).await?, [750.0, 1500.0]);
        Ok(())
    });
}

#[test]
fn whoever_sees_an_urgent_flag_sees_the_bulk_data_before_it() {
    const LEN: usize = 300_001;
    on_each_lane(2, async |rank| {
        let data = rank.world().window::<u32>("data", LEN).open()?.with_priority(Priority::Bulk);
        let flag = rank.world().window::<u8>("flag", 1).open()?.with_priority(Priority::Critical);
        let (place, raised) = (data.part(1).await?, flag.part(1).await?);
        for (round, len) in (1..).zip([LEN, 3, LEN, 1000]) {
            if rank.id() == 0 {
                drop((data.put(place, &values(round, len)), flag.put(raised, &[round as u8])));
            } else {
                while flag.get(raised).wait()? != [round as u8] {
                    std::thread::yield_now();
                }
                assert!(data.get(place.slice(..len)?).await? == values(round, len));
            }
            rank.world().barrier().await?;
        }
        // With nothing to hurry it, a bulk put still goes.
        drop(data.put(data.part(next(&rank)).await?.at(LEN - 1)?, &[5]));
        while data.get(data.local().at(LEN - 1)?).await? != [5] {
            std::thread::yield_now();
        }
        Ok(())
    });
}

/// Passes on each notice's sender and tag, with what it then finds.
struct Watchman(Window<u32>, futures::channel::mpsc::UnboundedSender<(usize, u64, Vec<u32>)>);

impl Actor for Watchman {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.add_stream(self.0.notices());
    }
}

impl StreamHandler<Notice<u32>> for Watchman {
    fn handle(&mut self, notice: Notice<u32>, _: &mut Context<Self>) {
        self.1.unbounded_send((notice.from, notice.tag, self.0.get(notice.elements).wait().unwrap())).unwrap();
    }
}

#[test]
fn a_put_with_notice_wakes_an_actor_that_finds_the_data() {
    on_each_lane(3, async |rank| {
        let (window, (sender, found)) = (rank.world().window("w", 90_000).open()?, futures::channel::mpsc::unbounded());
        Watchman(window.clone(), sender).start();
        let puts = [(7, 0, 80_001), (8, 80_001, 5), (9, 90_000, 0)];
        for (tag, start, len) in puts {
            let place = window.part(next(&rank)).await?.slice(start..)?;
            window.put_notify(place, &values(rank.id(), len), tag).issue().await?;
        }
        let expected = puts.map(|(tag, _, len)| (previous(&rank), tag, values(previous(&rank), len)));
        assert!(found.take(3).collect::<Vec<_>>().await == expected);
        Ok(())
    });
}

#[test]
fn unread_notices_are_bounded() {
    on_each([Config::new()], 1, async |rank| {
        let window = rank.world().window::<u8>("w", 1).open()?;
        for tag in 0..=65_536 {
            window.put_notify(window.local(), &[1], tag).issue().await?;
        }
        assert_says(window.flush().await.unwrap_err(), &["65537 is over the limit", "notices"]);
        let notices = window.notices();
        drop(window);
        assert!(notices.map(|notice| notice.tag).collect::<Vec<_>>().await.into_iter().eq(0..65_536));
        Ok(())
    });
}

#[test]
fn a_window_fails_once_its_rank_has_shut_down() {
    for window in conga::local(2, async |rank| rank.world().window::<u8>("w", 1).open()).unwrap() {
        assert!(matches!(window.put(window.local(), &[1]).wait(), Err(Error::ShutDown { .. })));
    }
}

#[test]
fn windows_and_ducts_of_one_name_on_groups_of_one_name_are_kept_apart() {
    on_each_lane(3, async |rank| {
        let first = rank.world().subgroup_among(&[0, 1, 2], "twin").await?;
        let second = rank.world().subgroup_among(&[0, 1, 2], "twin").await?;
        let mut groups = [(1u8, first), (2, second)];
        groups.rotate_left(rank.id() % 2);
        let mut opened = Vec::new();
        for (mark, group) in &groups {
            let ring = conga::window::Topology::ring();
            let ducts = group.ducts::<u8>("d", conga::window::DuctKind::Latest, &ring);
            opened.push((*mark, group.window::<u8>("w", usize::from(*mark)).open()?, ducts));
        }
        let mut outlets = Vec::new();
        for (mark, window, ducts) in opened {
            assert_eq!(window.part(next(&rank)).await?.len(), usize::from(mark));
            let mut ducts = ducts.await?;
            for inlet in &mut ducts.inlets {
                inlet.put(&mark)?;
                inlet.flush().await?;
            }
            outlets.extend(ducts.outlets.into_iter().map(|outlet| (mark, outlet)));
        }
        rank.world().barrier().await?;
        assert!(outlets.iter_mut().all(|(mark, outlet)| outlet.take() == Some(*mark)));
        Ok(())
    });
}

#[test]
fn a_window_that_a_rank_drops_its_group_without_opening_fails_there_and_is_freed() {
    on_each_lane(3, async |rank| {
        for absent in 0..3 {
            let (group, rest) = (rank.world().split(0, 0).await?, rank.world().split((rank.id() == absent).into(), 0));
            let (rest, other) = (rest.await?, (3 - absent).wrapping_sub(rank.id()));
            if rank.id() == absent {
                continue;
            }
            let window = group.window::<u8>("w", 1).open()?;
            assert_says(window.part(absent).await.unwrap_err(), &["its group has been dropped"]);
            // The first to close goes on serving the other.
            if rank.id() < other {
                window.close().await?;
                rest.barrier().await?;
            } else {
                rest.barrier().await?;
                assert_eq!(window.swap(window.part(other).await?, 1).await?, 0);
            }
        }
        drains(&rank).await;
        Ok(())
    });
}

#[test]
fn operations_past_the_backlog_are_refused_and_the_rest_are_applied() {
    on_each([Config::new().lanes([Lane::Tcp]).measure(false)], 2, async |rank| {
        let window = rank.world().window::<u8>("w", 4 << 20).open()?;
        if rank.id() == 0 {
            let (place, mut last) = (window.part(1).await?, 0);
            let puts: Vec<_> = (1..=100).map(|mark| (mark, window.put(place, &vec![mark; 4 << 20]))).collect();
            for (mark, put) in puts {
                match put.await {
                    Ok(()) => last = mark,
                    Err(error) => assert!(matches!(error, Error::Limit { .. }) && mark > 64, "{error}"),
                }
            }
            assert_eq!(window.get(place.slice(..3)?).await?, [last; 3]);
        }
        window.fence().await
    });
}

#[test]
fn no_flag_follows_a_put_that_was_lost_for_lack_of_memory() {
    on_each([Config::new().memory("staging=64KiB").measure(false)], 2, async |rank| {
        let window = rank.world().window::<u32>("w", 50_001).open()?;
        // A part that this rank has not asked about is not mapped yet, so the put needs a block.
        let theirs = rank.world().all_gather_messages(&window.local()).await?[1];
        if rank.id() == 0 {
            let (data, flag) = (window.put(theirs, &values(0, 50_000)), window.put(theirs.at(50_000)?, &[1]));
            assert_says(flag.await.unwrap_err(), &["an earlier write"]);
            assert_says(window.put(theirs.at(50_000)?, &[2]).await.unwrap_err(), &["an earlier write"]);
            assert!(matches!(data.await, Err(Error::OutOfMemory { .. })));
            assert_eq!(window.get(theirs.at(50_000)?).await?, [0]);
            window.put(theirs.at(50_000)?, &[3]).await?;
        }
        window.fence().await?;
        assert_eq!(window.get(theirs.at(50_000)?).await?, [3]);
        Ok(())
    });
}
