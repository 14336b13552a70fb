//! Whether a host has RDMA cards, and what keeps Conga from using them.

use conga::Lane;
use conga_transport::Settings;
use conga_transport::lanes::fabric::Cards;
use rustix::process::{Resource, getrlimit};

use super::host::finding;

/// The names of the kernel's devices. Slingshot's have a class of their own.
fn devices() -> Vec<String> {
    let classes = ["infiniband", "cxi"].map(|class| std::fs::read_dir(format!("/sys/class/{class}")));
    let devices = classes.into_iter().flatten().flatten().flatten();
    devices.map(|device| device.file_name().to_string_lossy().into_owned()).collect()
}

fn locked_memory() -> Option<String> {
    let most = getrlimit(Resource::Memlock).current.filter(|_| !rustix::process::geteuid().is_root())?;
    let fix = "`ulimit -l unlimited`, or the fabric lane copies large buffers and may not open at all";
    Some(finding("locked memory", format!("at most {most} bytes"), Some(fix.into())))
}

pub fn findings(settings: &Settings) -> Vec<String> {
    let (devices, is_on) = (devices(), settings.lanes.contains(&Lane::Fabric));
    if devices.is_empty() && !is_on {
        return vec![finding("RDMA", "no device", None)];
    }
    let cards = match Cards::find(&settings.fabric) {
        Ok(cards) if is_on => finding("RDMA", cards.describe(), None),
        Ok(cards) => {
            let fix = "`CONGA_LANES=shm,quic,tls,fabric`, if the network is trusted: that lane is not encrypted";
            finding("RDMA", format!("{}, unused", cards.describe()), Some(fix.into()))
        }
        Err(error) if is_on => finding("RDMA", "unusable", Some(error.to_string())),
        Err(_) => {
            let fix = "install libfabric with this card's provider, and set `CONGA_LANES=shm,quic,tls,fabric`";
            finding("RDMA", format!("{}, which libfabric does not offer", devices.join(", ")), Some(fix.into()))
        }
    };
    std::iter::once(cards).chain(locked_memory()).collect()
}
