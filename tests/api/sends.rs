//! Tagged sends and receives.

use conga::{DataType, Departure, Error, Priority};
use futures::FutureExt;

use crate::{assert_says, lanes, on_each, on_each_lane, protocols};

fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((rank << 27 | index) as u32).wrapping_mul(0x9e37_79b9)).collect()
}

/// Elements either side of every protocol's bounds.
const LENGTHS: [usize; 12] = [0, 1, 255, 256, 1024, 1025, 4096, 4097, 16_384, 16_385, 65_537, 1_000_003];
const LONG: usize = 100_001;

#[test]
fn every_length_passes_round_a_ring_from_heap_and_shared_memory() {
    for ranks in [1, 3] {
        on_each(lanes().chain(protocols()), ranks, async move |rank| {
            let (world, next, previous) = (rank.world(), (rank.id() + 1) % ranks, (rank.id() + ranks - 1) % ranks);
            for len in LENGTHS {
                let (_, got, status) =
                    world.send_recv(values(rank.id(), len), next, vec![7u32; len + 2], previous, 5).await?;
                assert_eq!((status.from, status.tag, status.len, status.data_type), (previous, 5, len, DataType::U32));
                assert!(got[..len] == values(previous, len) && got[len..] == [7, 7], "{len}");
                let mut shared = rank.alloc(len)?;
                shared.copy_from_slice(&values(rank.id(), len));
                let (_, got, _) = world.send_recv(shared, next, rank.alloc::<u32>(len)?, previous, 6).await?;
                assert!(*got == values(previous, len), "{len}");
            }
            Ok(())
        });
    }
}

#[test]
fn lists_are_gathered_and_scattered_however_they_are_cut() {
    on_each(lanes().chain(protocols()), 2, async |rank| {
        let mut random = fastrand::Rng::with_seed(rank.id() as u64);
        for (len, longest) in [(1000, 10), (300_000, 50), (300_000, 100_000)] {
            let (whole, mut parts) = (values(0, len), Vec::new());
            let mut rest = &whole[..];
            while !rest.is_empty() {
                parts.push(rest.split_off(..random.usize(..longest).min(rest.len())).unwrap().to_vec());
            }
            if rank.id() == 0 {
                assert!(rank.world().send_vectored(parts.clone(), 1, 0).await? == parts);
            } else {
                parts.iter_mut().for_each(|part| part.fill(0));
                assert!(rank.world().recv_vectored(parts, 0, 0).await?.0.concat() == whole);
            }
        }
        Ok(())
    });
}

#[test]
fn tags_select_and_sends_never_overtake() {
    on_each_lane(4, async |rank| {
        let (world, length) = (rank.world(), |turn: usize| [3, LONG, 5000][turn % 3]);
        if rank.id() > 0 {
            let sends = (0..12).map(|turn| world.send(values(rank.id() + turn, length(turn)), 0, turn as u64 % 2));
            return futures::future::try_join_all(sends.collect::<Vec<_>>()).await.map(drop);
        }
        // All of the odd tag first, although the even ones were sent before.
        for tag in [1, 0] {
            let mut turns = [tag; 4];
            for _ in 0..18 {
                let (got, status) = world.recv(vec![0u32; LONG], None, (tag == 1).then_some(1)).await?;
                let turn = turns[status.from];
                assert!(status.tag == tag as u64 && got[..status.len] == values(status.from + turn, length(turn)));
                turns[status.from] += 2;
            }
        }
        Ok(())
    });
}

#[test]
fn short_sends_do_not_wait_for_their_receives_until_the_credit_is_gone() {
    // Credit comes back in batches, so measuring at start-up would leave some of it in use.
    on_each(lanes().map(|config| config.measure(false)), 2, async |rank| {
        let (world, other) = (rank.world(), 1 - rank.id());
        world.send(values(0, 16_384), other, 0).await?;
        assert!(matches!(world.try_send(&values(0, 16_385), other, 9), Err(Error::WouldWait { .. })));
        let buffered =
            (1..100).take_while(|tag| world.try_send(&values(0, 16_384), other, *tag).is_ok()).count() as u64;
        assert_eq!(buffered, 14);
        // It waits, and yet can be received before all the others.
        let last = world.send(values(0, 16_384), other, buffered + 1);
        world.barrier().await?;
        for tag in (0..=buffered + 1).rev() {
            assert!(world.recv(vec![0u32; 16_384], other, tag).await?.0 == values(0, 16_384));
        }
        last.await.map(drop)
    });
}

#[test]
fn a_send_may_begin_anywhere_in_a_page() {
    on_each_lane(2, async |rank| {
        let (world, other) = (rank.world(), 1 - rank.id());
        let ours = values(rank.id(), 4000);
        let page = ours.as_ptr().align_offset(4096);
        let (_, [their_page], _) = world.send_recv([page], other, [0usize], other, 0).await?;
        for offset in 0..24 {
            world.try_send(&ours[page + offset..][..1001], other, 1)?;
            let (got, _) = world.recv(vec![0u32; 1001], other, 1).await?;
            assert!(got == values(other, 4000)[their_page + offset..][..1001], "{offset}");
        }
        Ok(())
    });
}

#[test]
fn a_ping_pong_leaves_the_credit_that_the_manual_promises() {
    on_each(lanes().map(|config| config.measure(false)), 2, async |rank| {
        let (world, other) = (rank.world(), 1 - rank.id());
        for (round, len) in [16_384, 16_383, 5001, 16_384, 3].into_iter().cycle().take(43).enumerate() {
            for from in 0..2 {
                if from == rank.id() {
                    world.send(values(round, len), other, 0).await?;
                } else {
                    assert!(world.recv(vec![0u32; len], other, 0).await?.0 == values(round, len));
                }
            }
        }
        // It follows the refunds.
        world.with_priority(Priority::Critical).send_recv([0u8], other, [0u8], other, 1).await?;
        let buffered = (0..100).take_while(|_| world.try_send(&values(0, 16_384), other, 2).is_ok()).count();
        assert!((11..=15).contains(&buffered), "{buffered}");
        world.barrier().await?;
        let (_, [theirs], _) = world.send_recv([buffered], other, [0usize], other, 3).await?;
        for _ in 0..theirs {
            assert!(world.recv(vec![0u32; 16_384], other, 2).await?.0 == values(0, 16_384));
        }
        Ok(())
    });
}

#[test]
fn a_send_that_does_not_fit_is_named_and_left_for_a_later_receive() {
    on_each_lane(2, async |rank| {
        for len in [10, LONG] {
            if rank.id() == 0 {
                rank.world().send(values(0, len), 1, 3).await?;
                continue;
            }
            let short = rank.world().recv([0u32; 9], 0, 3).await.unwrap_err();
            assert_says(short, &[&format!("rank 0 sent {len} × u32 with tag 3"), "room for 9 × u32"]);
            assert_says(rank.world().recv(vec![0f32; len], None, None).await.unwrap_err(), &["× f32"]);
            let status = rank.world().probe(None, None).await?;
            assert!(rank.world().recv(vec![0u32; status.len], status.from, status.tag).await?.0 == values(0, len));
        }
        assert!(matches!(rank.world().send([1u8], 2, 0).await, Err(Error::NoSuchRank { rank: 2, size: 2 })));
        Ok(())
    });
}

#[test]
fn a_receive_that_is_dropped_at_any_moment_loses_nothing() {
    on_each(lanes().chain(protocols()), 2, async |rank| {
        for (turns, len) in (0..6).flat_map(|turns| [(turns, 10), (turns, 1_000_001)]) {
            if rank.id() == 0 {
                rank.world().send(values(turns, len), 1, 0).await?;
                continue;
            }
            rank.world().probe(0, 0).await?;
            let dropped = rank.world().recv(vec![0u32; len], 0, 0);
            for _ in 0..turns * turns {
                tokio::task::yield_now().await;
            }
            drop(dropped);
            assert!(rank.world().recv(vec![0u32; len], 0, 0).await?.0 == values(turns, len));
        }
        Ok(())
    });
}

#[test]
fn receives_that_are_dropped_after_their_senders_have_finished_leave_the_sends_in_order() {
    on_each(lanes().chain(protocols()), 2, async |rank| {
        let (world, lens) = (rank.world(), [LONG, 3, 25_000]);
        if rank.id() == 0 {
            for (number, len) in lens.into_iter().enumerate() {
                world.send(values(number, len), 1, 0).await?;
            }
            return world.send([0u8], 1, 1).await.map(drop);
        }
        let first = world.recv_vectored(vec![vec![0u32; 77], vec![0; LONG]], 0, 0);
        let second = world.recv(vec![0u32; LONG], 0, None);
        // Its send to this very rank waits for ever.
        let mut third = Box::pin(world.send_recv(values(9, LONG), 1, vec![0u32; LONG], 0, 0));
        world.recv([0u8], 0, 1).await?;
        for _ in 0..5 {
            assert!((&mut third).now_or_never().is_none());
        }
        drop((third, first, second));
        drop(world.recv(vec![0u32; LONG], 0, 0));
        for (number, len) in lens.into_iter().enumerate() {
            let (got, status) = world.recv(vec![0u32; LONG], 0, None).await?;
            assert!(status.len == len && got[..len] == values(number, len));
        }
        Ok(())
    });
}

#[test]
fn sends_past_the_limit_fail_although_they_are_awaited_in_order() {
    on_each(lanes().take(2), 2, async |rank| {
        let group = rank.world().split(0, 0).await?;
        let mut delivered = 0;
        if rank.id() == 0 {
            let sends: Vec<_> = (0..100_000u32).map(|number| group.send([number], 1, 0)).collect();
            for send in sends {
                match send.await {
                    Ok(_) => delivered += 1,
                    Err(Error::Limit { most: 65_536, .. }) => break,
                    Err(other) => return Err(other),
                }
            }
            assert!(delivered < 100_000);
        }
        let [delivered] = rank.world().broadcast([delivered], 0).await?;
        for number in (0..delivered).filter(|_| rank.id() == 1) {
            assert_eq!(group.recv([0u32], 0, 0).await?.0, [number]);
        }
        rank.world().barrier().await
    });
}

#[test]
fn sends_to_a_group_that_was_dropped_are_freed_and_reported() {
    for config in lanes() {
        let job = config.local(2, async |rank| {
            let group = rank.world().split(0, 0).await?;
            if rank.id() == 0 {
                group.send([1u8; 1000], 1, 0).await?;
                assert_says(group.send(values(0, LONG), 1, 5).await.unwrap_err(), &["rank 1 has dropped the group"]);
                group.send([2u8; 1000], 1, 0).await?;
            } else {
                group.probe(0, 5).await?;
            }
            drop(group);
            rank.world().barrier().await?;
            crate::memory::drains(&rank).await;
            Ok(())
        });
        assert_eq!(job.unwrap_err(), Error::Unreceived { rank: 1, count: 2 });
    }
}

#[test]
fn a_dropped_send_is_taken_back_or_fails_its_receive() {
    on_each(lanes().chain(protocols()), 2, async |rank| {
        if rank.id() == 0 {
            rank.world().barrier().await?;
            drop(rank.world().send(values(1, LONG), 1, 0));
            return rank.world().send(values(2, LONG), 1, 0).await.map(drop);
        }
        rank.world().barrier().await?;
        let mut received = rank.world().recv(vec![0u32; LONG], 0, 0).await;
        // The first may have been read whole before it was dropped.
        if received
            .as_ref()
            .map_or_else(|error| *error == Error::SendCancelled { rank: 0, tag: 0 }, |(got, _)| *got == values(1, LONG))
        {
            received = rank.world().recv(vec![0u32; LONG], 0, 0).await;
        }
        assert!(received?.0 == values(2, LONG));
        Ok(())
    });
}

#[test]
fn nothing_waits_for_a_rank_that_has_left() {
    on_each_lane(3, async |rank| {
        let left = |rank| Error::RankLost { rank, how: Departure::Left };
        match rank.id() {
            0 => {
                assert_eq!(rank.world().recv([0u8], 2, None).await.unwrap_err(), left(2));
                assert_eq!(rank.world().send(values(0, LONG), 1, 0).await.unwrap_err(), left(1));
                assert_eq!(rank.world().recv([0u8], None, None).await?.0, [42]);
                assert_eq!(rank.world().recv([0u8], None, None).await.unwrap_err(), left(1));
            }
            1 => drop(rank.world().send([42u8], 0, 0).await?),
            _ => {}
        }
        Ok(())
    });
}

#[test]
fn a_send_that_is_never_received_fails_its_senders_shutdown() {
    for config in lanes() {
        let job = config.local(2, async |rank| {
            if rank.id() == 0 {
                rank.world().send([1u8], 1, 0).await?;
            }
            rank.world().barrier().await
        });
        assert_eq!(job.unwrap_err(), Error::Unreceived { rank: 1, count: 1 });
    }
}

#[test]
fn plain_threads_send_borrowed_slices() {
    let ranks = futures::executor::block_on(conga::Config::new().costs("single-copy=first").start_local(2)).unwrap();
    std::thread::scope(|scope| {
        for rank in ranks.into_iter().map(conga::blocking::Rank::from) {
            scope.spawn(move || {
                let (world, other, mut got) = (rank.world(), 1 - rank.id(), vec![0; LONG]);
                assert_eq!(world.send_recv(&values(rank.id(), LONG), other, &mut got, other, 1).unwrap().len, LONG);
                assert!(got == values(other, LONG));
                world.send_vectored(&[&[1u8, 2], &[3]], other, 2).unwrap();
                let (mut head, mut tail) = ([0u8], [0u8; 2]);
                world.recv_vectored(&mut [&mut head, &mut tail], None, 2).unwrap();
                assert_eq!((head, tail), ([1], [2, 3]));
                rank.shutdown().unwrap();
            });
        }
    });
}
