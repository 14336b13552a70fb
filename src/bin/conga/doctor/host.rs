//! What a host has and lacks.

use conga_transport::Settings;
use conga_transport::net::descriptors;
use rustix::process::{Resource, getrlimit};

/// What Conga asks for, per UDP socket.
const SOCKET_BYTES: u64 = 8 << 20;

/// A line of the report. One with a fix is a warning.
pub fn finding(subject: &str, fact: impl std::fmt::Display, fix: Option<String>) -> String {
    match fix {
        None => format!("  ok       {subject}: {fact}"),
        Some(fix) => format!("  warning  {subject}: {fact}\n           fix: {fix}"),
    }
}

fn socket_buffer(name: &str) -> String {
    let text = std::fs::read_to_string(format!("/proc/sys/net/core/{name}"));
    let fix = format!("`sysctl -w net.core.{name}={SOCKET_BYTES}`, or QUIC drops packets under load");
    match text.ok().and_then(|text| text.trim().parse::<u64>().ok()) {
        Some(bytes) => finding(name, format!("{bytes} bytes"), (bytes < SOCKET_BYTES).then_some(fix)),
        None => finding(name, "only the host itself can read it", None),
    }
}

fn files(ranks: usize) -> String {
    let (hard, needed) = (getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX), descriptors::needed(ranks));
    let fix = (hard < needed).then(|| format!("a hard limit (`ulimit -Hn`) of {needed}, to link all of {ranks} ranks"));
    finding("open files", format!("at most {}, and the hard limit is {hard}", descriptors::limit()), fix)
}

/// A warning for each resource limit that is set and may hinder a job.
fn limits(ranks: usize) -> impl Iterator<Item = String> {
    /// How many threads Conga starts in each rank.
    const THREADS: u64 = 5;
    let bytes = |resource, subject, fix: &str| {
        getrlimit(resource).current.map(|most| finding(subject, format!("at most {most} bytes"), Some(fix.into())))
    };
    let threads = getrlimit(Resource::Nproc).current.filter(|most| *most < 2 * THREADS * ranks as u64).map(|most| {
        finding("threads", format!("at most {most}"), Some(format!("raise `ulimit -u`: each rank has up to {THREADS}")))
    });
    let (cpus, usable) =
        (conga_sys::cpus::allowed().len(), std::thread::available_parallelism().map_or(usize::MAX, Into::into));
    let quota = (usable < cpus).then(|| {
        let fix = format!("start no more than {usable} ranks in this cgroup, or raise its quota");
        finding("CPU quota", format!("{usable} of {cpus} CPUs"), Some(fix))
    });
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok();
    let yama = scope.filter(|scope| scope.trim() != "0").map(|scope| {
        let fix = "`sysctl -w kernel.yama.ptrace_scope=0`, or large heap buffers are copied twice";
        finding("Yama", format!("ptrace_scope is {}", scope.trim()), Some(fix.into()))
    });
    let space =
        bytes(Resource::As, "address space", "`ulimit -v unlimited`: a rank maps 64 MiB or more of each neighbour's");
    let size = bytes(Resource::Fsize, "file size", "`ulimit -f unlimited`: it also bounds shared memory and windows");
    [space, size, threads, quota, yama].into_iter().flatten()
}

fn interfaces() -> String {
    let names: Vec<_> = conga_transport::net::interfaces().iter().map(|(name, ip)| format!("{name} {ip}")).collect();
    finding("interfaces", if names.is_empty() { "loopback alone".into() } else { names.join(", ") }, None)
}

fn gpu() -> String {
    match conga_kernels::device::count(0) {
        Ok(count) => finding("GPUs", format!("{count}; `conga doctor --gpu` checks them"), None),
        Err(error) if std::path::Path::new("/dev/nvidiactl").exists() => {
            let fix = "put the NVIDIA driver's libcuda.so on the library path, and check CUDA_VISIBLE_DEVICES";
            finding("GPUs", error, Some(fix.into()))
        }
        Err(_) => finding("GPUs", "none", None),
    }
}

pub fn report(ranks: usize, settings: &Settings) -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let buffers = ["rmem_max", "wmem_max"].into_iter().filter(|_| cfg!(target_os = "linux")).map(socket_buffer);
    let all = [interfaces()]
        .into_iter()
        .chain(buffers)
        .chain([files(ranks), gpu()])
        .chain(super::rdma::findings(settings))
        .chain(limits(ranks));
    let findings: Vec<_> = all.chain(super::settings::findings()).collect();
    format!("host {name}:\n{}", findings.join("\n"))
}
