//! Where a rank listens: on loopback alone if the root's address is there, else on the chosen interface, else on all.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use conga_core::{Error, Result, digest};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::Settings;
use crate::settings::random;

/// Every rank may dial the same listener at once, with three connections each. Linux caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub struct Scope {
    loopback: Option<IpAddr>,
    chosen: Option<IpAddr>,
    ports: Option<RangeInclusive<u16>>,
    root_port: u16,
}

/// The addresses at which other hosts might reach this one, IPv4 first, each with its interface's name.
pub fn interfaces() -> Vec<(String, IpAddr)> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    // A link-local address of IPv6 means nothing without the dialler's own interface.
    let usable = all.filter(|each| !(each.is_loopback() || (each.is_link_local() && each.ip().is_ipv6())));
    let mut found: Vec<_> = usable.map(|each| (each.name.clone(), each.ip())).collect();
    found.sort_by_key(|(_, ip)| ip.is_ipv6());
    found
}

/// A number that is equal for processes that share a loopback interface and can reach each other's Unix sockets. Clones
/// of a running virtual machine seldom have the same addresses, and joining detects those that do.
pub fn machine() -> u64 {
    let Some(host) = conga_sys::net::host_identity() else { return random() as u64 };
    let addresses: BTreeSet<_> = interfaces().into_iter().map(|(_, ip)| ip).collect();
    digest([&host[..], format!("{addresses:?}").as_bytes()])
}

impl Scope {
    /// `None` for a world of one that nothing can join. No name is resolved: a host's own often maps to loopback.
    pub fn of(settings: &Settings) -> Option<Self> {
        let (host, port) = settings.root.rsplit_once(':')?;
        let (root_port, is_root) = (port.parse().ok()?, settings.is_root());
        let loopback = match settings.root.parse::<SocketAddr>().map(|root| root.ip()) {
            Ok(ip) if ip.is_loopback() && (is_root || ip.is_ipv6()) => Some(ip),
            Ok(ip) if ip.is_loopback() => Some(Ipv4Addr::LOCALHOST.into()),
            _ => host.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into()),
        };
        let loopback = loopback.filter(|_| !settings.is_spread);
        Some(Self { loopback, chosen: settings.address, ports: settings.ports.clone(), root_port })
    }

    pub fn is_loopback(&self) -> bool {
        self.loopback.is_some()
    }

    /// `None` for every interface.
    fn only(&self) -> Option<IpAddr> {
        self.loopback.or(self.chosen)
    }

    /// What others should dial, and whether nothing else will do.
    pub fn addresses(&self) -> (Vec<IpAddr>, bool) {
        match self.only() {
            Some(only) => (vec![only], true),
            None => (interfaces().into_iter().map(|(_, ip)| ip).collect(), false),
        }
    }

    fn bind(kind: Type, only: Option<IpAddr>, port: u16) -> io::Result<OwnedFd> {
        let open = |ip: IpAddr| -> io::Result<OwnedFd> {
            let address = SocketAddr::new(ip, port);
            let socket = Socket::new(Domain::for_address(address), kind, None)?;
            conga_sys::net::close_on_fork(&socket);
            socket.set_nonblocking(true)?;
            if ip == Ipv6Addr::UNSPECIFIED {
                socket.set_only_v6(false)?;
            }
            if kind == Type::STREAM {
                // The last job's connections may still be winding down.
                socket.set_reuse_address(true)?;
            }
            socket.bind(&address.into())?;
            if kind == Type::STREAM {
                socket.listen(BACKLOG)?;
            }
            Ok(socket.into())
        };
        match open(only.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
            Err(error) if only.is_none() && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) => {
                open(Ipv4Addr::UNSPECIFIED.into())
            }
            opened => opened,
        }
    }

    /// `None` if all of the ports are taken.
    fn bind_first(kind: Type, only: Option<IpAddr>, ports: impl Iterator<Item = u16>) -> Option<io::Result<OwnedFd>> {
        let mut tries = ports.map(|port| Self::bind(kind, only, port));
        tries.find(|tried| !tried.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse))
    }

    fn bind_any(&self, kind: Type, only: Option<IpAddr>, name: &str) -> Result<OwnedFd> {
        let failed = |error| Error::system(&format!("listen on {name}"), error);
        let Some(range) = &self.ports else { return Self::bind(kind, only, 0).map_err(failed) };
        // Ranks that start together would otherwise all try the same ports.
        let ports = range.clone().cycle().skip(random() as usize % range.len()).take(range.len());
        let found = Self::bind_first(kind, only, ports.filter(|port| *port != self.root_port));
        let full = || {
            let (first, last) = (range.start(), range.end());
            Error::setting("CONGA_PORTS", format!("no {name} port is free in {first}-{last}; each rank takes up to 2"))
        };
        found.ok_or_else(full)?.map_err(failed)
    }

    pub fn udp(&self) -> Result<UdpSocket> {
        self.udp_at(self.only())
    }

    pub fn udp_at(&self, only: Option<IpAddr>) -> Result<UdpSocket> {
        self.bind_any(Type::DGRAM, only, "UDP").map(Into::into)
    }

    pub fn tcp(&self) -> Result<TcpListener> {
        self.bind_any(Type::STREAM, self.only(), "TCP").map(Into::into)
    }

    /// This host's address on the way to `root`, if that way is not over the chosen interface. Many hosts drop a packet
    /// that arrives on one network from an address on another.
    pub fn other_source(&self, root: SocketAddr) -> io::Result<Option<IpAddr>> {
        let Some(chosen) = self.chosen.filter(|_| !self.is_loopback()) else { return Ok(None) };
        let any: IpAddr = if root.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // This asks the routing table, and sends nothing.
        let probe = UdpSocket::bind((any, 0))?;
        probe.connect(root)?;
        Ok(Some(probe.local_addr()?.ip()).filter(|source| *source != chosen))
    }

    /// The one address at which the root's port is opened, or `None` for all. If an interface was chosen, this is the
    /// address that the root's name has on this host. It is `None` if the name maps to loopback here, or to no address
    /// of this host.
    fn root_address(&self, root: &str) -> Option<IpAddr> {
        let (None, Some(chosen)) = (self.loopback, self.chosen) else { return self.loopback };
        let own: Vec<_> = interfaces().into_iter().map(|(_, ip)| ip).collect();
        let here = root.split(',').find_map(|name| {
            let all = name.trim().to_socket_addrs().ok()?.map(|address| address.ip());
            all.filter(|ip| ip.is_loopback() || own.contains(ip)).min_by_key(|ip| (ip.is_loopback(), *ip != chosen))
        });
        here.filter(|ip| !ip.is_loopback())
    }

    pub fn root_udp(&self, Settings { root, root_ports, .. }: &Settings) -> Result<UdpSocket> {
        let only = self.root_address(root);
        let bound = match root_ports.first() {
            None => Self::bind(Type::DGRAM, only, self.root_port),
            Some(first) => Self::bind_first(Type::DGRAM, only, root_ports.iter().copied()).ok_or_else(|| {
                let count = root_ports.len();
                Error::setting(
                    "CONGA_PORTS",
                    format!("rank 0 tried {first} and others, {count} UDP ports in all: none is free"),
                )
            })?,
        };
        bound.map(Into::into).map_err(|error| Error::startup(format!("cannot listen on UDP {root}: {error}")))
    }

    /// Listens on TCP at the same address and port as a UDP socket.
    pub fn tcp_beside(address: SocketAddr) -> io::Result<TcpListener> {
        let only = Some(address.ip()).filter(|ip| !ip.is_unspecified());
        Self::bind(Type::STREAM, only, address.port()).map(Into::into)
    }
}
