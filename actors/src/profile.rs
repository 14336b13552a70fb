//! What a process says of itself when it joins a job.

use conga_core::selection::Lane;
use conga_core::wire::{Member, Profile, Quota};
use conga_core::{Error, Result, digest};
use conga_transport::Settings;
use conga_transport::net::{Listeners, Scope, machine};

use crate::membership::{ExitWatch, MembershipSockets};

/// All that a rank listens on, opened before it joins.
pub(crate) struct Sockets {
    pub membership: Option<MembershipSockets>,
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
            Result::<_>::Ok(MembershipSockets { own, root, exit_watch })
        });
        Ok(Self { membership: membership.transpose()?, data: Listeners::open(settings, scope.as_ref())? })
    }

    pub fn profile(&self, settings: &Settings) -> Profile {
        let (addresses, is_pinned) = Scope::of(settings).map(|scope| scope.addresses()).unwrap_or_default();
        let port = self.membership.as_ref().and_then(|sockets| sockets.own.local_addr().ok());
        let member = Member {
            addresses,
            is_pinned,
            membership_port: port.map_or(0, |address| address.port()),
            exit_watch: self.membership.as_ref().map_or(0, |sockets| sockets.exit_watch.name),
            machine: machine(),
            data: self.data.addresses(),
            lanes: Lane::bits(&settings.lanes),
            admits: settings.admits,
            message_bytes: settings.limits.message_bytes as u32,
            gpus: gpus(),
            ..Member::default()
        };
        let quota = conga_sys::cpus::quota().map(|(cpus, cgroup)| Quota { cgroup: digest([cgroup]), cpus });
        Profile {
            job: settings.job.clone(),
            size: settings.size as u32,
            member,
            cpus: conga_sys::cpus::allowed(),
            quota,
        }
    }
}

/// Counts device files, since starting CUDA would take most of a second. Only the choice of algorithm rests on it.
fn gpus() -> u32 {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let files = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    files.filter(|file| file.file_name().to_str().is_some_and(is_gpu)).count() as u32
}
