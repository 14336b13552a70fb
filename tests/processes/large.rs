//! Transfers of gigabytes.

use std::time::Duration;

use conga::prelude::*;

use crate::support::*;

/// Rank 0 sends `len` different words to rank 1, which first does `meanwhile`. The sender's words are mostly
/// untouched zeros, which take no memory.
async fn transfer(rank: Rank, len: usize, meanwhile: impl AsyncFnOnce()) -> conga::Result<()> {
    let marked = |index: usize| index.is_multiple_of(10_007) || index + 1 == len;
    let word = |index: usize| if marked(index) { !(index as u64) } else { 0 };
    let mut words = vec![0u64; len];
    if rank.id() == 0 {
        (0..len).step_by(10_007).chain([len - 1]).for_each(|index| words[index] = word(index));
        return rank.world().send(words, 1, 0).await.map(drop);
    }
    rank.world().probe(0, 0).await?;
    let received = rank.world().recv(words, 0, 0);
    meanwhile().await;
    let (words, status) = received.await?;
    assert!(status.len == len && words.iter().enumerate().all(|(index, found)| *found == word(index)));
    Ok(())
}

#[test]
#[ignore = "needs 2 GiB of memory"]
fn a_reader_may_stall_for_two_seconds_inside_a_gibibyte() {
    let stall = async || {
        tokio::time::sleep(Duration::from_millis(20)).await;
        std::thread::sleep(Duration::from_secs(2));
    };
    let rank = as_rank(async move |rank| transfer(rank, 1 << 27, stall).await);
    for lane in LANES {
        run(launched(2, lane, rank()).env("CONGA_TIMEOUT", "1500ms")).succeeded();
    }
}

#[test]
#[ignore = "needs 6 GiB of memory"]
fn a_transfer_may_exceed_four_gibibytes() {
    let rank = as_rank(async |rank| transfer(rank, (1 << 29) + 12_345, async || ()).await);
    for (lane, costs) in [("shm", "rendezvous=first"), ("shm", "single-copy=first"), ("tcp", "")] {
        run(launched(2, lane, rank()).env("CONGA_COSTS", costs)).succeeded();
    }
}
