//! Names in the abstract namespace, which leaves no file behind. Any user can reach them.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::RecvFlags;
use socket2::{SockAddr, Socket, Type};

use crate::unix::{connect_to, socket};

pub(crate) const RECEIVING_FILES: RecvFlags = RecvFlags::CMSG_CLOEXEC;

fn address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

#[derive(Debug)]
pub struct Claim {
    _socket: Socket,
}

impl Claim {
    pub fn new(name: &str) -> io::Result<Self> {
        let socket = socket(Type::DGRAM)?;
        socket.bind(&address(name)?)?;
        Ok(Self { _socket: socket })
    }
}

/// A listener holds its name by being bound, so it needs no claim.
pub(crate) fn reserve(name: &str) -> io::Result<(SockAddr, Option<Claim>)> {
    Ok((address(name)?, None))
}

pub fn connect(name: &str) -> io::Result<UnixStream> {
    connect_to(&address(name)?)
}

pub fn is_same_user(socket: impl AsFd) -> bool {
    /// How a user namespace shows all the users that it does not map.
    const UNMAPPED: u32 = 65_534;
    let maps_all =
        || std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains(&u32::MAX.to_string()));
    let own = rustix::process::geteuid();
    rustix::net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == own)
        && (own.as_raw() != UNMAPPED || maps_all())
}
