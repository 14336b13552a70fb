//! Shares this process's CPUs out among ranks.

use conga_sys::cpus;

/// The CPUs of each rank. With more ranks than CPUs, consecutive ranks share one.
pub(super) fn shares(ranks: usize) -> Vec<Vec<u32>> {
    let mut all = cpus::allowed();
    // By socket and then by core, so that a rank's share holds whole cores that lie together.
    all.sort_by_cached_key(|cpu| cpus::place(*cpu));
    let share = |rank: usize| {
        let (first, end) = (rank * all.len() / ranks, (rank + 1) * all.len() / ranks);
        all.iter().copied().take(end.max(first + 1)).skip(first).collect()
    };
    (0..ranks).map(share).collect()
}
