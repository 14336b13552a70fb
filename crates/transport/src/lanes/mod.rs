//! The ways between two ranks. A new one is a folder here, and a line in [`listen`].
//!
//! Endpoints listen and dial on the helper thread. Once a lane is open, any thread writes to it and the worker reads
//! it.

mod batch;
#[cfg(feature = "fabric")]
pub mod fabric;
#[cfg(not(feature = "fabric"))]
#[path = "fabric/absent.rs"]
pub mod fabric;
pub mod local;
pub mod quic;
pub mod shm;
mod tcp;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use conga_core::selection::Lane;
use conga_core::{Departure, NodeId};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};

use crate::lane::{Opened, Report};
use crate::net::Listeners;
use crate::{Inlet, Transport};

/// A lane that both sides have agreed to use. Calling it starts to read.
pub type Connection = Box<dyn FnOnce(Inlet, Report) -> io::Result<Opened>>;
/// `None` if the call was declined.
pub type Connecting = LocalBoxFuture<'static, io::Result<Option<Connection>>>;

/// Finds a peer's network address, and the number by which that peer knows this process. The number differs from this
/// process's own only if this is a client.
pub type Router = Arc<dyn Fn(NodeId) -> BoxFuture<'static, (IpAddr, NodeId)> + Send + Sync>;

pub struct Dial {
    pub to: NodeId,
    pub lane: Lane,
    /// See [`conga_core::dialling`].
    pub epoch: u32,
    /// The path may be dropping long packets, so the lane should send short ones.
    pub is_cautious: bool,
}

impl Dial {
    async fn address(&self, route: &Router, port: Option<u16>, protocol: &str) -> io::Result<(SocketAddr, NodeId)> {
        let port = port.ok_or_else(|| io::Error::other(format!("it does not listen on {protocol}")))?;
        let (address, from) = route(self.to).await;
        Ok((SocketAddr::new(address, port), from))
    }
}

/// A rank's own end of a lane.
pub trait Endpoint {
    fn dial(&self, dial: Dial) -> Connecting;

    /// Gives goodbyes that have yet to leave a moment to do so.
    fn close(&self, _: &Departure) -> LocalBoxFuture<'static, ()> {
        std::future::ready(()).boxed_local()
    }
}

/// A peer that has proved the key, and waits to hear whether its call is taken.
pub struct Call {
    pub from: NodeId,
    pub lane: Lane,
    pub epoch: u32,
    pub answer: Box<dyn FnOnce(bool) -> Connecting + Send>,
}

impl Call {
    pub fn new(
        from: NodeId,
        lane: Lane,
        epoch: u32,
        answer: impl AsyncFnOnce(bool) -> io::Result<Option<Connection>> + Send + 'static,
    ) -> Self {
        Self { from, lane, epoch, answer: Box::new(|is_taken| answer(is_taken).boxed_local()) }
    }
}

/// What an endpoint needs from its rank: where to pass incoming calls, and how to find the address of a peer.
#[derive(Clone)]
pub struct Calls {
    pub transport: Arc<Transport>,
    pub take: Rc<dyn Fn(Call)>,
    pub route: Router,
}

impl Calls {
    pub async fn announce(&self, call: io::Result<Call>) {
        match call {
            Ok(call) if call.from != self.transport.id() => {
                self.transport.peers.until_known(call.from).await;
                (self.take)(call);
            }
            Ok(call) => tracing::warn!("a caller claims to be rank {}", call.from.0),
            Err(error) => tracing::debug!(%error, "turned a caller away"),
        }
    }
}

pub type Endpoints = Vec<(Lane, Rc<dyn Endpoint>)>;

/// Call it on the helper thread.
pub fn listen(listeners: Listeners, cards: Option<fabric::Cards>, calls: &Calls) -> io::Result<Endpoints> {
    let Listeners { quic, tcp, fabric, unix } = listeners;
    let (transport, mut endpoints) = (&calls.transport, Endpoints::new());
    if let Some((_, listener)) = unix {
        endpoints
            .push((Lane::Shm, Rc::new(shm::ShmEndpoint::listen(transport, listener.into_tokio()?, calls.clone()))));
    }
    if let Some(socket) = quic {
        endpoints.push((Lane::Quic, Rc::new(quic::QuicEndpoint::listen(transport, socket, calls.clone())?)));
    }
    if let Some(listener) = tcp {
        let endpoint: Rc<dyn Endpoint> =
            Rc::new(tcp::TcpEndpoint::listen(transport, listener.try_into()?, calls.clone()));
        endpoints.extend([(Lane::Tls, endpoint.clone()), (Lane::Tcp, endpoint)]);
    }
    if let Some((listener, cards)) = fabric.zip(cards) {
        endpoints.push((Lane::Fabric, fabric::listen(listener.try_into()?, cards, calls.clone())));
    }
    Ok(endpoints)
}
