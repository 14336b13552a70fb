//! Affinity, topology and cgroups' quotas.

use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

const ALL: std::ops::Range<u32> = 0..CpuSet::MAX_CPU as u32;

pub fn allowed() -> Vec<u32> {
    let set = sched_getaffinity(None).unwrap_or_default();
    ALL.filter(|cpu| set.is_set(*cpu as usize)).collect()
}

pub fn bind(cpus: impl IntoIterator<Item = u32>) -> io::Result<()> {
    let mut set = CpuSet::new();
    for cpu in cpus {
        set.set(cpu as usize);
    }
    Ok(sched_setaffinity(None, &set)?)
}

pub fn current() -> Option<u32> {
    Some(sched_getcpu() as u32)
}

pub fn place(cpu: u32) -> Option<(u32, u32)> {
    let read = |file| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}"));
        text.ok()?.trim().parse().ok()
    };
    // A machine that does not number its sockets says -1.
    Some((read("physical_package_id").unwrap_or(0), read("core_id")?))
}

pub fn quota() -> Option<(u32, Vec<u8>)> {
    // The standard library gives the lesser of the quota and the thread's CPUs, so it is asked on an unbound thread.
    let ask = || {
        let _ = bind(ALL);
        Some(std::thread::available_parallelism().ok()?.get()).filter(|most| *most < allowed().len())
    };
    let cpus = std::thread::Builder::new().spawn(ask).ok()?.join().ok()?? as u32;
    // Containers all call their own cgroup `/`.
    let namespace = std::fs::metadata("/proc/self/ns/cgroup").map_or(0, |namespace| namespace.ino());
    Some((cpus, [&std::fs::read("/proc/self/cgroup").ok()?[..], &namespace.to_le_bytes()].concat()))
}
