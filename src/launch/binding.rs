//! Shares this process's CPUs out among ranks.

use rustix::thread::CpuSet;

/// Sockets, then cores, so that a rank's share holds whole cores that lie together.
fn place(cpu: u32) -> [Option<u32>; 2] {
    let read = |file| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}"));
    ["physical_package_id", "core_id"].map(|file| read(file).ok()?.trim().parse().ok())
}

/// With more ranks than CPUs, neighbours share one.
pub(super) fn shares(ranks: usize) -> Vec<CpuSet> {
    let mut cpus = conga_actors::cpus();
    cpus.sort_by_cached_key(|cpu| place(*cpu));
    let share = |rank: usize| {
        let (first, end, mut set) = (rank * cpus.len() / ranks, (rank + 1) * cpus.len() / ranks, CpuSet::new());
        cpus.iter().take(end.max(first + 1)).skip(first).for_each(|cpu| set.set(*cpu as usize));
        set
    };
    (0..ranks).map(share).collect()
}
