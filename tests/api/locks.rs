//! Locked windows.

use std::pin::pin;
use std::time::Duration;

use conga::prelude::*;
use conga::window::Locked;
use conga::{Config, Error, Result};
use futures::future::try_join_all;
use futures::{FutureExt, poll};

use crate::{assert_says, on_each, on_each_lane};

/// Waits until rank 0's lock has this many holders and waiters.
async fn queued(rank: &Rank, window: &Window<u64, Locked>, count: usize) -> Result<()> {
    while rank.id() == 0 && window.describe().matches(" lock ").count() != count {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    rank.world().barrier().await
}

#[test]
fn writers_exclude_everyone_and_readers_see_whole_updates() {
    const LEN: usize = 2001;
    on_each_lane(3, async |rank| {
        let window = rank.world().window::<u64>("counts", LEN).locked().open()?;
        let cells = window.part(0).await?;
        let task = async |_| {
            for _ in 0..25 {
                let mut guard = window.lock(0).await?;
                if cells.is_local() {
                    guard.slice_mut().await?.iter_mut().for_each(|cell| *cell += 1);
                } else {
                    let more: Vec<_> = guard.get(cells).await?.iter().map(|cell| cell + 1).collect();
                    guard.put(cells, &more).issue().await?;
                }
                assert_eq!(guard.abandoned_by(), None);
                drop(guard);
                let guard = window.lock_shared(0).await?;
                let seen = if cells.is_local() { guard.slice()?.to_vec() } else { guard.get(cells).await? };
                assert!(seen.iter().all(|cell| *cell == seen[0]));
            }
            Ok::<_, Error>(())
        };
        try_join_all((0..4).map(task)).await?;
        window.fence().await?;
        assert!(window.lock_shared(0).await?.get(cells).await? == [300; LEN]);
        Ok(())
    });
}

#[test]
fn requests_are_served_in_order_and_a_cancelled_one_holds_up_nobody() {
    on_each_lane(4, async |rank| {
        let window = rank.world().window::<u64>("turns", 1).locked().open()?;
        let (cell, me) = (window.part(0).await?, rank.id());
        // Rank 0 reads, then rank 1 wants to write, rank 2 too, and rank 3 to read.
        let (mut reading, mut writing) = (Box::pin(window.lock_shared(0)), Box::pin(window.lock(0)));
        let mut first = None;
        for turn in 0..4 {
            match me {
                _ if me != turn => {}
                0 => first = Some((&mut reading).await?),
                3 => assert!(poll!(&mut reading).is_pending()),
                _ => assert!(poll!(&mut writing).is_pending()),
            }
            queued(&rank, &window, turn + 1).await?;
        }
        if me == 0 {
            let order =
                "shared lock held by rank 0\nexclusive lock awaited by rank 1\nexclusive lock awaited by rank 2";
            assert_says(window.describe(), &[order]);
        }
        rank.world().barrier().await?;
        let writing = Some(writing).filter(|_| me == 2);
        queued(&rank, &window, 3).await?;
        drop(first);
        if let Some(writing) = writing {
            writing.await?.put(cell, &[9]).issue().await?;
        } else if me == 3 {
            assert_eq!(reading.await?.get(cell).await?, [9]);
        }
        Ok(())
    });
}

#[test]
fn readers_hold_it_together_and_a_guard_is_for_one_part() {
    on_each_lane(3, async |rank| {
        let window = rank.world().window::<u64>("shared", 1).locked().open()?;
        let guard = window.lock_shared(0).await?;
        queued(&rank, &window, 3).await?;
        assert_says(guard.get(window.part(1).await?).await.unwrap_err(), &["the guard is for rank 0"]);
        assert_eq!(guard.slice().is_ok(), rank.id() == 0);
        Ok(())
    });
}

#[test]
fn a_lock_refuses_more_requests_than_it_has_room_for() {
    on_each([Config::new()], 1, async |rank| {
        let window = rank.world().window::<u64>("crowded", 1).locked().open()?;
        let guards = try_join_all((0..1025).map(|_| window.lock_shared(0))).await?;
        assert!(matches!(window.lock(0).await, Err(Error::Limit { most: 1025, .. })));
        drop(guards);
        assert!(pin!(window.lock(0)).now_or_never().is_some_and(|guard| guard.is_ok()));
        Ok(())
    });
}

#[test]
fn closing_a_window_ends_this_ranks_waits_for_a_neighbours_lock() {
    on_each([Config::new()], 2, async |rank| {
        let window = rank.world().window::<u64>("closing", 1).locked().open()?;
        if rank.id() == 1 {
            let (_held, other) = (window.lock(0).await?, window.clone());
            let close = tokio::time::sleep(Duration::from_millis(20)).then(|()| other.close());
            assert!(matches!(futures::join!(window.lock(0), close), (Err(Error::WindowClosed { .. }), Ok(()))));
        }
        Ok(())
    });
}
