//! Finds an address for rank 0 that no other job gets.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;

use conga_sys::net::unix::Claim;
use conga_transport::Key;
use conga_transport::Settings;
use conga_transport::net::interfaces;

use crate::{Error, Result};

/// These lie below the kernel's ephemeral ports, so that no socket is given the port before rank 0 binds it.
const ROOT_PORTS: RangeInclusive<u16> = 20_000..=29_499;

/// A fresh key and a root address, which is kept for the job until this is dropped.
pub(crate) struct Rendezvous {
    pub root: String,
    pub key: String,
    _reservation: PortReservation,
}

/// What keeps other jobs from the root's port, which must itself stay free for rank 0.
#[expect(dead_code, reason = "each is only kept open")]
enum PortReservation {
    /// The same port on another address, which also keeps the kernel from giving it out.
    Port(UdpSocket),
    /// A Unix socket that is named after the port. Only Conga's launchers check for it.
    Name(Claim),
}

impl Rendezvous {
    /// For a job on one host. If the system has a second loopback address, rank 0 listens there, and the port is
    /// reserved on 127.0.0.1.
    pub fn new() -> Result<Self> {
        let Some(spare) = conga_sys::net::SPARE_LOOPBACK else {
            return Self::at(&[Ipv4Addr::LOCALHOST.into()], ROOT_PORTS);
        };
        let failed = |error| Error::system("listen on loopback", error);
        // Ports that are passed over stay held, so that none comes twice.
        let mut passed_over = Vec::new();
        loop {
            let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failed)?;
            let root = format!("{spare}:{}", socket.local_addr().map_err(failed)?.port());
            // A running job's rank 0 may still have the port on the second address, after its reservation has ended.
            if !UdpSocket::bind(&root).is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
                return Ok(Self { root, key: Key::random_secret(), _reservation: PortReservation::Port(socket) });
            }
            passed_over.push(socket);
        }
    }

    /// The root lists every address of this host that `settings` allow, since only another host can tell which of them
    /// it reaches.
    pub(crate) fn for_other_hosts(settings: &Settings) -> Result<Self> {
        let addresses: Vec<IpAddr> = match settings.address {
            Some(chosen) => vec![chosen],
            None => interfaces().into_iter().map(|(_, address)| address).collect(),
        };
        if addresses.is_empty() {
            return Err(Error::startup("rank 0's host has no address beyond loopback"));
        }
        Self::at(&addresses, settings.ports.clone().unwrap_or(ROOT_PORTS))
    }

    fn at(addresses: &[IpAddr], range: RangeInclusive<u16>) -> Result<Self> {
        let probed = if addresses[0].is_loopback() { addresses[0] } else { Ipv4Addr::UNSPECIFIED.into() };
        for port in range.clone().cycle().skip(fastrand::usize(..range.len())).take(range.len()) {
            let claim = match Claim::new(&format!("conga-root-{port}")) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => continue,
                claimed => claimed.map_err(|error| Error::system("claim a port", error))?,
            };
            if UdpSocket::bind((probed, port)).is_ok() {
                let all: Vec<_> = addresses.iter().map(|ip| SocketAddr::new(*ip, port).to_string()).collect();
                return Ok(Self {
                    root: all.join(","),
                    key: Key::random_secret(),
                    _reservation: PortReservation::Name(claim),
                });
            }
        }
        Err(Error::setting("CONGA_PORTS", format!("no UDP port is free in {}-{}", range.start(), range.end())))
    }
}
