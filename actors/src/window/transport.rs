//! The byte stream under a link: a Unix socket on one host, and otherwise the first network lane that both allow.

use std::cell::OnceCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use actix::Addr;
use conga_core::NodeId;
use conga_core::wire::Priority;
use quinn::Endpoint;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};

use super::actor::{Accepted, Vigil, WindowActor};
use super::courier::Courier;
use crate::dialling::{Callee, QuicCall};
use crate::lanes::quic::endpoint::{self, Purpose};
use crate::lanes::shm::handshake::{receive_file, send_file};
use crate::lanes::tcp::handshake::{self as tcp, Role};
use crate::lanes::{Listeners, Scope, Stranger, accept_each, greet_unix};
use crate::{Lane, Node};

pub(super) type Reading = Box<dyn AsyncRead + Unpin + Send>;
pub(super) type Writing = Box<dyn AsyncWrite + Unpin + Send>;

pub(crate) struct Pipe {
    pub(super) read: Reading,
    pub(super) write: Writing,
    /// Whether both ends can map each other's memory.
    pub(super) is_near: bool,
    pub(super) neighbour: Option<Neighbour>,
    /// Set if its tasks belong to no thread.
    pub(super) courier: Option<Arc<Courier>>,
}

/// What an origin has of a target on its host.
pub(super) struct Neighbour {
    pub file: OwnedFd,
    /// The target takes this socket's end as proof that the origin's locks are abandoned, so every lock holds it.
    _life: OwnedFd,
}

impl Pipe {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static, is_near: bool) -> Self {
        let (read, write) = tokio::io::split(stream);
        Self { read: Box::new(read), write: Box::new(write), is_near, neighbour: None, courier: None }
    }

    fn quic(call: QuicCall) -> Self {
        let (read, write) = (Box::new(call.receive), Box::new(call.send));
        Self { read, write, is_near: false, neighbour: None, courier: None }
    }
}

pub(super) struct Dialler {
    node: Arc<Node>,
    /// For dialling over QUIC, once that is needed.
    endpoint: OnceCell<(Endpoint, Arc<Courier>)>,
    vigil: Arc<Vigil>,
    actor: Addr<WindowActor>,
}

impl Dialler {
    pub fn listen(node: Arc<Node>, listeners: Listeners, actor: Addr<WindowActor>, vigil: Arc<Vigil>) -> Self {
        let Listeners { quic, tcp, unix } = listeners;
        let endpoint = quic.map(|socket| endpoint::open(socket, &node.settings.key, &Purpose::Data));
        let dialler = Self { node, endpoint: OnceCell::new(), vigil, actor };
        if let Some(endpoint) = endpoint.and_then(|opened| dialler.heard(opened)) {
            let accept =
                async move || endpoint.accept().await.ok_or_else(|| io::Error::other("its endpoint is closed"));
            dialler.answer(accept, async |_, incoming: quinn::Incoming, stranger| {
                QuicCall::greet(incoming, stranger).await.map(|(origin, call)| (origin, Pipe::quic(call)))
            });
        }
        if let Some(listener) = tcp.and_then(|listener| dialler.heard(TcpListener::from_std(listener))) {
            dialler.answer(
                async move || Ok(listener.accept().await?.0),
                async |node, stream, stranger| {
                    let (origin, _, proven) = tcp::greet(node, stream, stranger).await?;
                    Ok((origin, Pipe::new(proven.answer(true).await?.into_duplex(), false)))
                },
            );
        }
        if let Some(listener) = unix.and_then(|(_, listener)| dialler.heard(UnixListener::from_std(listener))) {
            dialler.answer(
                async move || Ok(listener.accept().await?.0),
                async |node, mut socket, stranger| {
                    let origin = greet_unix(&node.settings, &mut socket, stranger).await?;
                    send_file(&socket, node.windows.file.file()).await?;
                    Ok((origin, Pipe::new(socket, true)))
                },
            );
        }
        dialler
    }

    fn heard<L>(&self, listener: io::Result<L>) -> Option<L> {
        listener.inspect_err(|error| alert!("rank {} cannot serve its windows: {error}", self.node.id().0)).ok()
    }

    fn endpoint(&self) -> io::Result<&(Endpoint, Arc<Courier>)> {
        if let Some(endpoint) = self.endpoint.get() {
            return Ok(endpoint);
        }
        let scope = Scope::of(&self.node.settings).expect("a rank that has peers listens");
        let (courier, socket) = (Courier::new(), scope.udp().map_err(io::Error::other)?);
        let endpoint = endpoint::open_on(courier.clone(), socket, &self.node.settings.key, &Purpose::Data)?;
        actix::spawn(courier.clone().run(self.vigil.clone()));
        Ok(self.endpoint.get_or_init(|| (endpoint, courier)))
    }

    fn answer<S: 'static>(
        &self,
        accept: impl AsyncFn() -> io::Result<S> + 'static,
        greet: impl AsyncFn(&Node, S, Stranger) -> io::Result<(NodeId, Pipe)> + Copy + 'static,
    ) {
        let (node, actor) = (self.node.clone(), self.actor.clone());
        actix::spawn(accept_each(node.id(), accept, async move |caller, stranger| {
            match greet(&node, caller, stranger).await {
                Ok((origin, pipe)) => {
                    node.seats.until_taken(origin).await;
                    actor.do_send(Accepted(origin, pipe));
                }
                Err(error) => tracing::debug!(%error, "turned a caller away"),
            }
        }));
    }

    pub async fn dial(&self, to: NodeId) -> io::Result<Pipe> {
        let node = &*self.node;
        let callee = Callee::new(node, to, |member| &member.windows);
        if let Some(socket) = callee.shm(|| !node.member(node.id()).shares_memory_with(node.member(to))).await? {
            let neighbour =
                Neighbour { file: receive_file(&socket).await?, _life: socket.as_fd().try_clone_to_owned()? };
            return Ok(Pipe { neighbour: Some(neighbour), ..Pipe::new(socket, true) });
        }
        match callee.lane()? {
            Lane::Quic => {
                let (endpoint, courier) = self.endpoint()?;
                Ok(Pipe { courier: Some(courier.clone()), ..Pipe::quic(callee.quic(endpoint).await?) })
            }
            lane => {
                let proven = callee.tcp(Role { lane, priority: Priority::Realtime, opens: true }).await?;
                Ok(Pipe::new(proven.ok_or_else(|| io::Error::other("it refused the link"))?.into_duplex(), false))
            }
        }
    }
}
