//! The sockets on which one of a rank's threads is dialled.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use conga_core::wire::Doors;
use conga_core::{Error, NodeId, Result};

use super::{Scope, shm};
use crate::{Lane, Settings};

/// They belong to no runtime yet.
pub(crate) struct Listeners {
    pub quic: Option<UdpSocket>,
    pub tcp: Option<TcpListener>,
    pub unix: Option<(u128, UnixListener)>,
}

impl Listeners {
    /// For the lanes that are allowed.
    pub fn open(settings: &Settings, scope: Option<&Scope>) -> Result<Self> {
        let if_allowed = |lanes: &[Lane]| scope.filter(|_| lanes.iter().any(|lane| settings.lanes.contains(lane)));
        let quic = if_allowed(&[Lane::Quic]).map(Scope::udp).transpose()?;
        let tcp = if_allowed(&[Lane::Tls, Lane::Tcp]).map(Scope::tcp).transpose()?;
        let unix = if_allowed(&[Lane::Shm])
            .map(|_| shm::handshake::listen().and_then(|(name, listener)| Ok((name, listener.into_std()?))));
        Ok(Self { quic, tcp, unix: unix.transpose().map_err(|error| Error::system("listen on a Unix socket", error))? })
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
