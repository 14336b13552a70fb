//! The sockets on which a rank is dialled.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use conga_core::selection::Lane;
use conga_core::timers::LONG_WAIT;
use conga_core::wire::ListenAddresses;
use conga_core::{Error, NodeId, Result};
use conga_sys::net::unix::Listener;
use futures::FutureExt;

use super::handshakes::HandshakePermit;
use super::{HandshakeLimiter, Scope, unix};
use crate::Settings;

/// Sockets that are bound, but not yet registered with a runtime.
pub struct Listeners {
    pub quic: Option<UdpSocket>,
    pub tcp: Option<TcpListener>,
    /// For the fabric lane's handshake.
    pub fabric: Option<TcpListener>,
    pub unix: Option<(u128, Listener)>,
}

impl Listeners {
    /// Binds a socket for each lane that is allowed.
    pub fn open(settings: &Settings, scope: Option<&Scope>) -> Result<Self> {
        let if_allowed = |lanes: &[Lane]| scope.filter(|_| lanes.iter().any(|lane| settings.lanes.contains(lane)));
        let quic = if_allowed(&[Lane::Quic]).map(Scope::udp).transpose()?;
        let tcp = if_allowed(&[Lane::Tls, Lane::Tcp]).map(Scope::tcp).transpose()?;
        let fabric = if_allowed(&[Lane::Fabric]).map(Scope::tcp).transpose()?;
        let unix = if_allowed(&[Lane::Shm]).map(|_| unix::listen());
        Ok(Self {
            quic,
            tcp,
            fabric,
            unix: unix.transpose().map_err(|error| Error::system("listen on a Unix socket", error))?,
        })
    }

    pub fn addresses(&self) -> ListenAddresses {
        let port = |listener: &TcpListener| Some(listener.local_addr().ok()?.port());
        ListenAddresses {
            quic_port: self.quic.as_ref().and_then(|socket| Some(socket.local_addr().ok()?.port())),
            tcp_port: self.tcp.as_ref().and_then(port),
            fabric_port: self.fabric.as_ref().and_then(port),
            socket: self.unix.as_ref().map(|(name, _)| *name),
        }
    }
}

/// Runs `greet` for each caller in a task of its own. It must run the proof of the key under the permit's `limit`.
pub(crate) async fn accept_each<S: 'static>(
    me: NodeId,
    accept: impl AsyncFn() -> io::Result<S>,
    greet: impl AsyncFn(S, HandshakePermit) + Clone + 'static,
) {
    const PAUSE: Duration = Duration::from_millis(50);
    let reserve = || UnixDatagram::unbound().ok();
    let (limiter, mut spare, mut alerted) = (HandshakeLimiter::of_links(), reserve(), None::<Instant>);
    loop {
        match accept().await {
            Ok(caller) => {
                let (greet, permit) = (greet.clone(), limiter.admit().await);
                tokio::task::spawn_local(async move { greet(caller, permit).await });
                spare = spare.or_else(reserve);
            }
            Err(error) => {
                if alerted.is_none_or(|at| at.elapsed() > LONG_WAIT) {
                    alert!("rank {} cannot accept a link: {error}", me.0);
                    alerted = Some(Instant::now());
                }
                // With no descriptor left, the caller would wait for ever. So the spare one is used to accept and drop
                // it. The caller tries again, and then takes another lane or fails.
                drop(spare);
                drop(accept().now_or_never());
                spare = reserve();
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}
