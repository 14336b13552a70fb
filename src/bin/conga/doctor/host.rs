//! What a host has and lacks.

use rustix::process::{Resource, getrlimit};

/// What Conga asks for, per UDP socket.
const SOCKET_BYTES: u64 = 8 << 20;
/// For the links to one other rank: its lanes, and its windows.
const FILES_PER_PEER: u64 = 8;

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
    let (limit, needed) = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX), 64 + FILES_PER_PEER * ranks as u64);
    let fix = (limit < needed).then(|| format!("`ulimit -n {needed}`, for links between all of {ranks} ranks"));
    finding("open files", format!("at most {limit}"), fix)
}

fn interfaces() -> String {
    let names: Vec<_> = conga_actors::lanes::interfaces().iter().map(|(name, ip)| format!("{name} {ip}")).collect();
    finding("interfaces", if names.is_empty() { "loopback alone".into() } else { names.join(", ") }, None)
}

fn gpu() -> String {
    match conga_kernels::device::cuda::count(0) {
        Ok(count) => finding("GPUs", format!("{count}; `conga doctor --gpu` checks them"), None),
        Err(error) if std::path::Path::new("/dev/nvidiactl").exists() => {
            let fix = "put the NVIDIA driver's libcuda.so on the library path, and check CUDA_VISIBLE_DEVICES";
            finding("GPUs", error, Some(fix.into()))
        }
        Err(_) => finding("GPUs", "none", None),
    }
}

pub fn report(ranks: usize) -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let findings = [interfaces(), socket_buffer("rmem_max"), socket_buffer("wmem_max"), files(ranks), gpu()];
    format!("host {name}:\n{}", findings.join("\n"))
}
