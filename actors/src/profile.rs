//! What a process says of itself when it joins a job.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use conga_core::selection::Lane;
use conga_core::wire::{Member, Profile, Quota};
use conga_core::{Error, Result, digest};
use conga_transport::Settings;
use conga_transport::net::{Listeners, Scope, interfaces};

use crate::membership::{ExitWatch, Posts};

/// All that a rank listens on, opened before it joins.
pub(crate) struct Sockets {
    pub membership: Option<Posts>,
    pub data: Listeners,
}

impl Sockets {
    pub fn open(settings: &Settings) -> Result<Self> {
        let scope = Scope::of(settings);
        let membership = scope.as_ref().map(|scope| {
            let root = settings.is_root().then(|| scope.root_udp(settings)).transpose()?;
            // That the root's port is open says nothing of those that data will use.
            let (own, root) = match root {
                Some(root) if scope.is_loopback() => (root, None),
                root => (scope.udp()?, root),
            };
            let exit_watch =
                ExitWatch::open(settings).map_err(|error| Error::system("listen on a Unix socket", error))?;
            Result::<_>::Ok(Posts { own, root, exit_watch })
        });
        Ok(Self { membership: membership.transpose()?, data: Listeners::open(settings, scope.as_ref())? })
    }

    pub fn profile(&self, settings: &Settings) -> Profile {
        let (addresses, is_pinned) = Scope::of(settings).map(|scope| scope.addresses()).unwrap_or_default();
        let port = self.membership.as_ref().and_then(|posts| posts.own.local_addr().ok());
        let member = Member {
            addresses,
            is_pinned,
            membership_port: port.map_or(0, |address| address.port()),
            exit_watch: self.membership.as_ref().map_or(0, |posts| posts.exit_watch.name),
            machine: machine(),
            data: self.data.addresses(),
            lanes: Lane::bits(&settings.lanes),
            admits: settings.admits,
            message_bytes: settings.limits.message_bytes as u32,
            gpus: gpus(),
            ..Member::default()
        };
        Profile { job: settings.job.clone(), size: settings.size as u32, member, cpus: cpus(), quota: quota() }
    }
}

/// Equal for ranks that share a kernel and a network namespace, and so can reach each other's Unix sockets. Clones of
/// a running virtual machine agree in both numbers, but seldom in their addresses. Joining finds out the rest.
fn machine() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map(|namespace| namespace.ino());
    match (boot, namespace) {
        (Ok(boot), Ok(namespace)) => {
            let addresses: BTreeSet<_> = interfaces().into_iter().map(|(_, ip)| ip).collect();
            digest([&boot[..], &namespace.to_le_bytes(), format!("{addresses:?}").as_bytes()])
        }
        _ => conga_transport::random() as u64,
    }
}

/// Those that this thread may run on.
pub fn cpus() -> Vec<u32> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).map(|cpu| cpu as u32).collect()
}

/// The limit that a cgroup sets on this process's CPU time, if it is below what its CPUs could give.
fn quota() -> Option<Quota> {
    // The standard library gives the lesser of the quota and the thread's CPUs, so it is asked on an unbound thread.
    let ask = || {
        let mut all = rustix::thread::CpuSet::new();
        (0..rustix::thread::CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        let _ = rustix::thread::sched_setaffinity(None, &all);
        Some(std::thread::available_parallelism().ok()?.get()).filter(|most| *most < cpus().len())
    };
    let cpus = std::thread::Builder::new().spawn(ask).ok()?.join().ok()?? as u32;
    // Containers all call their own cgroup `/`.
    let namespace = std::fs::metadata("/proc/self/ns/cgroup").map_or(0, |namespace| namespace.ino());
    Some(Quota { cgroup: digest([&std::fs::read("/proc/self/cgroup").ok()?[..], &namespace.to_le_bytes()]), cpus })
}

/// Counts device files, since starting CUDA would take most of a second. Only the choice of algorithm rests on it.
fn gpus() -> u32 {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let files = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    files.filter(|file| file.file_name().to_str().is_some_and(is_gpu)).count() as u32
}
