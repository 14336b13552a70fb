//! Tagged sends and windows between every kind of memory.

use conga::Result;
use conga::prelude::*;

use crate::buffers::*;
use crate::stand_in::{self, *};

/// Two buffers, cut at `cut`.
async fn parts(rank: &Rank, kind: Kind, contents: &[u32], cut: usize) -> Result<Vec<Numbers>> {
    Ok(vec![kind.holding(rank, &contents[..cut]).await?, kind.holding(rank, &contents[cut..]).await?])
}

fn joined(parts: &[Numbers]) -> Vec<u32> {
    parts.iter().flat_map(Numbers::read).collect()
}

pub async fn exchange(rank: &Rank, step: usize, [from, into]: [Kind; 2], len: usize) -> Result<()> {
    let (world, me, size) = (rank.world(), rank.id(), rank.size());
    let (sent, room) =
        (parts(rank, from, &values(me, len), len / 5).await?, parts(rank, into, &vec![9; len], len / 3).await?);
    let source = (me + size - step) % size;
    let (_, (room, _)) =
        futures::try_join!(world.send_vectored(sent, (me + step) % size, 0), world.recv_vectored(room, source, 0))?;
    assert!(joined(&room) == values(source, len), "{len} elements from {from:?} to {into:?}");
    Ok(())
}

async fn open(rank: &Rank, on_device: bool, len: usize) -> Result<Window<u32>> {
    let builder = rank.world().window::<u32>("numbers", len);
    if on_device { builder.open_on(&rank.device().await?).await } else { builder.open() }
}

pub async fn use_window(rank: &Rank, on_device: bool, kind: Kind, len: usize) -> Result<()> {
    let (window, me, size) = (open(rank, on_device, len).await?, rank.id(), rank.size());
    let (first, next) = (window.part(0).await?, window.part((me + 1) % size).await?);
    assert_eq!(window.compare_swap(next.slice(..1)?, 0, 8).await?, 0);
    assert_eq!(window.fetch_op(next.slice(..1)?, 1, Sum).await?, 8);
    // The get is not held back for the put, and must see it all the same.
    let put = window.put_from(next, kind.holding(rank, &values(me, len)).await?);
    assert!(window.get_into(next, kind.holding(rank, &vec![9; len]).await?).await?.read() == values(me, len));
    put.await?;
    window.fence().await?;
    window.accumulate_from(first, kind.holding(rank, &values(me, len)).await?, Sum).await?;
    window.fence().await?;
    assert!(window.get(first).await? == sums((0..size).chain([size - 1]), len));
    window.fence().await
}

#[test]
fn tagged_sends_go_between_every_kind_of_memory() {
    job!(3, [MAPPED, APART, NETWORK], async |rank: Rank| {
        for kinds in KINDS.into_iter().flat_map(|from| KINDS.map(|into| [from, into])) {
            for (step, len) in [(1, 0), (1, 1001), (0, 70_003), (1, 700_001)] {
                exchange(&rank, step, kinds, len).await?;
            }
        }
        Ok(())
    });
}

#[test]
fn windows_take_every_kind_of_memory_at_both_ends() {
    job!(3, [MAPPED, APART, NETWORK], async |rank: Rank| {
        for (on_device, kind) in [true, false].into_iter().flat_map(|on_device| KINDS.map(|kind| (on_device, kind))) {
            use_window(&rank, on_device, kind, 150_001).await?;
        }
        Ok(())
    });
}

#[test]
fn a_long_foreign_buffer_passes_through_a_staging_area_that_is_shorter() {
    const LEN: usize = (70 << 20) / 4 + 1;
    job!(2, ["GPUS=2 CONGA_MEMORY=staging=64MiB"], async |rank: Rank| {
        let (window, other) = (open(&rank, true, LEN).await?, 1 - rank.id());
        let mine = Kind::Foreign.holding(&rank, &values(rank.id(), LEN)).await?;
        let mine = window.put_from(window.part(other).await?, mine).await?;
        window.fence().await?;
        let theirs = window.get_into(window.part(rank.id()).await?, mine).await?;
        assert!(theirs.read() == values(other, LEN));
        let (_, mine, _) =
            rank.world().send_recv(theirs, other, Kind::Own.holding(&rank, &vec![0; LEN]).await?, other, 0).await?;
        assert!(mine.read() == values(rank.id(), LEN));
        assert_eq!(stand_in::get(c"PINS"), 0);
        window.fence().await
    });
}

#[test]
fn a_receive_that_is_dropped_at_any_point_leaves_its_send_for_the_next() {
    job!(2, [MAPPED, APART, NETWORK], async |rank: Rank| {
        let world = rank.world();
        for (pause, kind) in [0, 1, 3, 10, 100].into_iter().zip(KINDS.into_iter().cycle()) {
            let contents = values(pause, 600_001);
            if rank.id() == 0 {
                world.send_vectored(parts(&rank, ON_GPU[pause % 2], &contents, 7).await?, 1, 0).await?;
                continue;
            }
            let dropped = world.recv_vectored(parts(&rank, Kind::Foreign, &vec![0; 600_005], 9).await?, 0, 0);
            tokio::time::sleep(std::time::Duration::from_millis(pause as u64)).await;
            drop(dropped);
            let (room, _) = world.recv_vectored(parts(&rank, kind, &vec![0; 600_001], 11).await?, 0, 0).await?;
            assert!(joined(&room) == contents);
        }
        Ok(())
    });
}
