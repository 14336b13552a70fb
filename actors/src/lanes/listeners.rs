//! The sockets on which one of a rank's threads is dialled.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use conga_core::wire::Doors;
use conga_core::{Error, NodeId, Result};

use super::{shm, tcp};
use crate::{Lane, Settings};

/// They belong to no runtime yet.
pub(crate) struct Listeners {
    pub quic: Option<UdpSocket>,
    pub tcp: Option<TcpListener>,
    pub unix: Option<(u128, UnixListener)>,
}

impl Listeners {
    /// For the lanes that are allowed. A world of one has no root, and needs none.
    pub fn open(settings: &Settings, root: Option<SocketAddr>) -> Result<Self> {
        let if_allowed = |lanes: &[Lane]| root.filter(|_| lanes.iter().any(|lane| settings.lanes.contains(lane)));
        let quic = if_allowed(&[Lane::Quic]).map(|root| bind(root, settings.rank, 0)).transpose()?;
        let tcp = if_allowed(&[Lane::Tls, Lane::Tcp])
            .map(|root| tcp::handshake::listen(own_address(root, settings.rank, 0))?.into_std());
        let unix = if_allowed(&[Lane::Shm])
            .map(|_| shm::handshake::listen().and_then(|(name, listener)| Ok((name, listener.into_std()?))));
        Ok(Self {
            quic,
            tcp: tcp.transpose().map_err(|error| Error::system("listen on TCP", error))?,
            unix: unix.transpose().map_err(|error| Error::system("listen on a Unix socket", error))?,
        })
    }

    pub fn doors(&self) -> Doors {
        Doors {
            quic_port: self.quic.as_ref().and_then(|socket| Some(socket.local_addr().ok()?.port())),
            tcp_port: self.tcp.as_ref().and_then(|listener| Some(listener.local_addr().ok()?.port())),
            socket: self.unix.as_ref().map(|(name, _)| *name),
        }
    }
}

/// Greets each caller in a task of its own.
pub(crate) async fn accept_each<S: 'static>(
    me: NodeId,
    accept: impl AsyncFn() -> io::Result<S>,
    greet: impl AsyncFn(S) + Clone + 'static,
) {
    loop {
        match accept().await {
            Ok(caller) => {
                let greet = greet.clone();
                actix::spawn(async move { greet(caller).await });
            }
            Err(error) => {
                alert!("rank {} cannot accept a link: {error}", me.0);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// A job whose root is on loopback listens nowhere else. Only rank 0 takes `port`.
fn own_address(root: SocketAddr, rank: usize, port: u16) -> SocketAddr {
    let ip: IpAddr = match (root.ip(), root.ip().is_loopback()) {
        (ip, true) if rank == 0 => ip,
        (IpAddr::V4(_), true) => Ipv4Addr::LOCALHOST.into(),
        (IpAddr::V6(_), true) => Ipv6Addr::LOCALHOST.into(),
        (IpAddr::V4(_), false) => Ipv4Addr::UNSPECIFIED.into(),
        (IpAddr::V6(_), false) => Ipv6Addr::UNSPECIFIED.into(),
    };
    SocketAddr::new(ip, if rank == 0 { port } else { 0 })
}

pub(crate) fn bind(root: SocketAddr, rank: usize, port: u16) -> Result<UdpSocket> {
    let address = own_address(root, rank, port);
    UdpSocket::bind(address).map_err(|error| Error::startup(format!("cannot listen on UDP {address}: {error}")))
}
