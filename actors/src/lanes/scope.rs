//! Where a rank listens: on loopback alone if the root's address is there, and otherwise on every interface.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use conga_core::{Error, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::Settings;
use crate::settings::random;

/// Every rank may dial one at once, three times. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub(crate) struct Scope {
    loopback: Option<IpAddr>,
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
        Some(Self { loopback: loopback.filter(|_| !settings.is_spread), ports: settings.ports.clone(), root_port })
    }

    pub fn is_loopback(&self) -> bool {
        self.loopback.is_some()
    }

    /// What others should dial, and whether nothing else will do.
    pub fn addresses(&self, chosen: Option<IpAddr>) -> (Vec<IpAddr>, bool) {
        match self.loopback.or(chosen) {
            Some(only) => (vec![only], true),
            None => (interfaces().into_iter().map(|(_, ip)| ip).collect(), false),
        }
    }

    fn bind(&self, kind: SocketType, port: u16) -> io::Result<OwnedFd> {
        let open = |ip: IpAddr| {
            let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
            if ip == Ipv6Addr::UNSPECIFIED {
                sockopt::set_ipv6_v6only(&socket, false)?;
            }
            if kind == SocketType::STREAM {
                // The last job's connections may still be winding down.
                sockopt::set_socket_reuseaddr(&socket, true)?;
            }
            net::bind(&socket, &SocketAddr::new(ip, port))?;
            if kind == SocketType::STREAM {
                net::listen(&socket, BACKLOG)?;
            }
            Ok(socket)
        };
        Ok(match open(self.loopback.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
            Err(rustix::io::Errno::AFNOSUPPORT) if !self.is_loopback() => open(Ipv4Addr::UNSPECIFIED.into()),
            opened => opened,
        }?)
    }

    fn bind_any(&self, kind: SocketType, name: &str) -> Result<OwnedFd> {
        let failed = |error| Error::system(&format!("listen on {name}"), error);
        let Some(range) = &self.ports else { return self.bind(kind, 0).map_err(failed) };
        // Ranks that start together would otherwise all try the same ports.
        let ports = range.clone().cycle().skip(random() as usize % range.len()).take(range.len());
        let mut tries = ports.filter(|port| *port != self.root_port).map(|port| self.bind(kind, port));
        let found = tries.find(|tried| !tried.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse));
        let full = || {
            let (first, last) = (range.start(), range.end());
            Error::setting("CONGA_PORTS", format!("no {name} port is free in {first}-{last}; each rank takes up to 4"))
        };
        found.ok_or_else(full)?.map_err(failed)
    }

    pub fn udp(&self) -> Result<UdpSocket> {
        self.bind_any(SocketType::DGRAM, "UDP").map(Into::into)
    }

    pub fn tcp(&self) -> Result<TcpListener> {
        self.bind_any(SocketType::STREAM, "TCP").map(Into::into)
    }

    pub fn root_udp(&self) -> io::Result<UdpSocket> {
        self.bind(SocketType::DGRAM, self.root_port).map(Into::into)
    }

    pub fn root_tcp(&self) -> io::Result<TcpListener> {
        self.bind(SocketType::STREAM, self.root_port).map(Into::into)
    }
}
