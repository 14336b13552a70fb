//! Finds an address for rank 0 that no other job gets.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use conga_transport::Key;
use conga_transport::Settings;
use conga_transport::net::interfaces;

use crate::{Error, Result};

/// Below those that the kernel gives out, so that no socket gets the port before rank 0 does.
const ROOT_PORTS: RangeInclusive<u16> = 20_000..=29_499;

/// A fresh key and a root address, which is kept for the job until this is dropped.
pub(crate) struct Rendezvous {
    pub root: String,
    pub key: String,
    _claim: OwnedFd,
}

impl Rendezvous {
    /// On loopback. Holding the port on 127.0.0.1 keeps it free for rank 0 on 127.0.0.2.
    pub fn new() -> Result<Self> {
        let unheard = |error| Error::system("listen on loopback", error);
        // Ports that are passed over stay held, so that none comes twice.
        let mut passed_over = Vec::new();
        loop {
            let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).map_err(unheard)?;
            let root = format!("127.0.0.2:{}", socket.local_addr().map_err(unheard)?.port());
            // A job that is running may have it there alone.
            if !UdpSocket::bind(&root).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse) {
                return Ok(Self { root, key: Key::random_secret(), _claim: socket.into() });
            }
            passed_over.push(socket);
        }
    }

    /// At every address of this host that `settings` allow, since only a dialler can tell which of them it reaches.
    pub(crate) fn for_other_hosts(settings: &Settings) -> Result<Self> {
        let addresses: Vec<IpAddr> = match settings.address {
            Some(chosen) => vec![chosen],
            None => interfaces().into_iter().map(|(_, address)| address).collect(),
        };
        if addresses.is_empty() {
            return Err(Error::startup("rank 0's host has no address beyond loopback"));
        }
        let range = settings.ports.clone().unwrap_or(ROOT_PORTS);
        let mut ports = range.clone().cycle().skip(fastrand::usize(..range.len())).take(range.len());
        let full =
            || Error::setting("CONGA_PORTS", format!("no UDP port is free in {}-{}", range.start(), range.end()));
        let (port, claim) = ports.find_map(|port| Some((port, claim(port)?))).ok_or_else(full)?;
        let all: Vec<_> = addresses.into_iter().map(|address| SocketAddr::new(address, port).to_string()).collect();
        Ok(Self { root: all.join(","), key: Key::random_secret(), _claim: claim })
    }
}

/// The port itself must stay free for rank 0, so launchers that start together claim a name for it.
fn claim(port: u16) -> Option<OwnedFd> {
    let name = net::SocketAddr::from_abstract_name(format!("conga-root-{port}")).ok()?;
    let claim = UnixDatagram::bind_addr(&name).ok()?;
    UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok().then(|| claim.into())
}

/// Equal for processes that share a loopback interface. Clones of one virtual machine differ in their addresses.
pub(crate) fn machine() -> String {
    match (std::fs::read_to_string("/proc/sys/kernel/random/boot_id"), std::fs::read_link("/proc/self/ns/net")) {
        (Ok(boot), Ok(namespace)) => format!("{boot} {namespace:?} {:?}", interfaces()),
        _ => Key::random_secret(),
    }
}
