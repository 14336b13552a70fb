//! The connection actor: one peer's lanes, from handshake to goodbye. It starts on first use.
//!
//! A connection that ends proves nothing of its rank. Unless the peer has said why, the membership actor checks on it,
//! and what waits for the peer fails with that one's verdict.

mod open;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use conga_core::wire::{Loss, Priority};
use conga_core::{Departure, Error, NodeId};
use open::Caller;
pub(crate) use open::{Link, listen_quic, listen_shm, listen_tcp};
use quinn::Endpoint;
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use crate::lanes::descriptors;
use crate::lanes::quic::{self, QuicWriter, endpoint};
use crate::lanes::shm::LINK_END;
use crate::lanes::tcp::handshake::Role;
use crate::lanes::tcp::{self, Socket};
use crate::membership::Command;
use crate::poller::Poller;
use crate::{Lane, Node, Peer};

/// A rank's connection actors, and what they share.
pub(crate) struct Connections {
    pub node: Arc<Node>,
    pub endpoint: Option<Endpoint>,
    poller: Rc<Poller>,
    actors: RefCell<HashMap<NodeId, Addr<Connection>>>,
}

impl Connections {
    pub fn new(node: Arc<Node>, endpoint: Option<Endpoint>, poller: Rc<Poller>) -> Rc<Self> {
        Rc::new(Self { node, endpoint, poller, actors: RefCell::default() })
    }

    /// Starts the peer's actor if need be. A peer that is lost has none.
    pub fn send<M: Message<Result = ()> + Send + 'static>(self: &Rc<Self>, id: NodeId, message: M)
    where
        Connection: Handler<M>,
    {
        let peer = self.node.peer(id.index()).expect("ids are checked where they arrive");
        let start = || {
            let (connections, peer, sockets) = (self.clone(), peer.clone(), HashMap::new());
            Connection { connections, peer, state: State::Idle, quic: None, sockets, closing: None }.start()
        };
        if peer.lost.get().is_none() {
            self.actors.borrow_mut().entry(id).or_insert_with(start).do_send(message);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Dialling,
    /// A link was accepted by either side, or the peer is gone.
    Settled,
}

pub(crate) struct Connection {
    connections: Rc<Connections>,
    peer: Arc<Peer>,
    state: State,
    quic: Option<quinn::Connection>,
    /// Connections of TCP lanes that do not have all three yet.
    sockets: HashMap<Lane, [Option<Socket>; 3]>,
    /// Dropped when a shared-memory link closes.
    closing: Option<oneshot::Sender<()>>,
}

impl Actor for Connection {
    type Context = Context<Self>;
}

impl Connection {
    fn open(&mut self, link: Link, context: &mut Context<Self>) {
        if self.peer.lost.get().is_some() {
            return;
        }
        let (node, peer, me) = (self.connections.node.clone(), self.peer.clone(), context.address());
        match link {
            Link::Shm(link) => {
                tracing::debug!(peer = peer.id.0, reads_heap = link.abilities.reads_heap, "linked by shared memory");
                peer.attach(Box::new(link.writer), link.abilities, Some(link.neighbour));
                self.connections.poller.watch(peer, link.reader);
                let (closing, closed) = oneshot::channel();
                self.closing = Some(closing);
                actix::spawn(read_socket(node, self.peer.clone(), link.socket, me, closed));
            }
            Link::Quic(connection) => {
                tracing::debug!(peer = peer.id.0, address = %connection.remote_address(), "linked by QUIC");
                peer.attach(Box::new(QuicWriter::start(&connection, &node.memory)), Lane::Quic.abilities(), None);
                self.connections.poller.watch_sockets();
                self.quic = Some(connection.clone());
                actix::spawn(read_streams(node, peer, connection, me));
            }
            Link::Tcp(Role { lane, priority, .. }, socket) => {
                let sockets = self.sockets.entry(lane).or_default();
                sockets[priority as usize] = Some(socket);
                if sockets.iter().any(Option::is_none) {
                    return;
                }
                tracing::debug!(peer = peer.id.0, "linked by {lane}");
                let sockets = std::mem::take(sockets).map(|socket| socket.expect("all are there"));
                let writer = tcp::start(&node, &peer, sockets, move |result| match result {
                    Ok(()) => me.do_send(HungUp(Departure::hung_up())),
                    Err(error) => me.do_send(Lost::fault(&error)),
                });
                peer.attach(Box::new(writer), lane.abilities(), None);
                self.connections.poller.watch_sockets();
            }
        }
        self.connections.node.groups.nudge();
    }

    /// The side whose link was kept dials the rest of its TCP connections. The link works without a second lane.
    fn dial_the_rest(&mut self, context: &mut Context<Self>) {
        let node = &self.connections.node;
        for (index, lane) in node.member(node.id()).network_to(node.member(self.peer.id)).enumerate() {
            let is_first = index == 0;
            for priority in Priority::ALL.into_iter().skip(is_first.into()).filter(|_| lane != Lane::Quic) {
                let (connections, peer, role) =
                    (self.connections.clone(), self.peer.id, Role { lane, priority, opens: false });
                let dialled = async move { open::dial_tcp(&connections, peer, role).await }.into_actor(self);
                context.spawn(dialled.map(move |result, connection, context| match result {
                    Err(error) if !is_first => tracing::info!(peer = peer.0, %error, "doing without {lane}"),
                    result => connection.opened(result, context),
                }));
            }
        }
    }

    fn hang_up(&mut self, how: Departure, context: &mut Context<Self>) {
        self.state = State::Settled;
        self.connections.poller.unwatch(self.peer.id);
        let how = self.peer.farewell.get().cloned().unwrap_or(how);
        self.connections.node.membership.command(Command::Check(self.peer.id, how.clone()));
        if matches!(how, Departure::Left | Departure::Failed(_)) || how.is_dismissal() {
            self.close(how, context);
        }
    }

    fn close(&mut self, how: Departure, context: &mut Context<Self>) {
        if self.peer.lost.get().is_some() {
            return;
        }
        self.connections.poller.unwatch(self.peer.id);
        let how = self.peer.farewell.get().cloned().unwrap_or(how);
        // The peer may be alive after all.
        let parting = Departure::dismissal(&how);
        self.peer.say_goodbye(&parting);
        if let Some(connection) = self.quic.take() {
            let (code, reason) = endpoint::goodbye(&parting);
            connection.close(code, reason);
        }
        self.connections.node.lose(&self.peer, &how);
        self.connections.actors.borrow_mut().remove(&self.peer.id);
        (self.state, self.closing) = (State::Settled, None);
        context.stop();
    }

    fn opened(&mut self, result: io::Result<Option<Link>>, context: &mut Context<Self>) {
        match result {
            Ok(Some(link)) => self.open(link, context),
            Ok(None) => {}
            Err(error) => match descriptors::shortage(self.connections.node.id(), &error) {
                // There is nothing to check, and the peer should hear the cause before it guesses at one.
                Some(cause) => self.handle(Lost(Departure::Unreachable(cause)), context),
                None => self.hang_up(endpoint::departure_by(&error), context),
            },
        }
    }
}

/// Follows a shared-memory link's socket to its end, which may come long after that of the link.
async fn read_socket(
    node: Arc<Node>,
    peer: Arc<Peer>,
    socket: Arc<UnixStream>,
    actor: Addr<Connection>,
    closed: oneshot::Receiver<()>,
) {
    let mut bytes = [0; 64];
    while socket.readable().await.is_ok() {
        match socket.try_read(&mut bytes) {
            Ok(len @ 1..) if bytes[..len].contains(&LINK_END) => actor.do_send(HungUp(Departure::hung_up())),
            Ok(1..) => node.signal.wake(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => break,
        }
    }
    actor.do_send(HungUp(Departure::hung_up()));
    let _ = closed.await;
    peer.released();
}

async fn read_streams(node: Arc<Node>, peer: Arc<Peer>, connection: quinn::Connection, actor: Addr<Connection>) {
    loop {
        let stream = match connection.accept_uni().await {
            Ok(stream) => stream,
            Err(error) => return actor.do_send(HungUp(endpoint::departure(error))),
        };
        let (node, peer, actor) = (node.clone(), peer.clone(), actor.clone());
        actix::spawn(async move {
            if let Err(error) = quic::read_stream(&node, &peer, stream).await {
                actor.do_send(Lost::fault(&error));
            }
        });
    }
}

/// This rank has something to send.
pub(crate) struct Dial;

/// The peer has dialled.
struct Knock(Caller);

/// The membership actor has given up on the peer, or the peer has broken the protocol.
pub(crate) struct Lost(pub Departure);

impl Lost {
    pub fn fault(error: &Error) -> Self {
        Self(Departure::Unreachable(error.to_string()))
    }
}

/// One of the link's connections has ended.
pub(crate) struct HungUp(pub Departure);

messages!(Dial, Knock, Lost, HungUp);

impl Handler<Dial> for Connection {
    type Result = ();

    fn handle(&mut self, _: Dial, context: &mut Context<Self>) {
        if self.state != State::Idle {
            return;
        }
        self.state = State::Dialling;
        let (connections, peer) = (self.connections.clone(), self.peer.id);
        let dialled = async move { open::dial(&connections, peer).await }.into_actor(self);
        context.spawn(dialled.map(|result, connection, context| {
            if connection.state == State::Dialling && !matches!(result, Ok(None)) {
                connection.state = State::Settled;
                if matches!(result, Ok(Some(Link::Quic(_) | Link::Tcp(..)))) {
                    connection.dial_the_rest(context);
                }
                connection.opened(result, context);
            }
        }));
    }
}

impl Handler<Knock> for Connection {
    type Result = ();

    fn handle(&mut self, Knock(caller): Knock, context: &mut Context<Self>) {
        // When both dial at once, both keep the lower rank's link.
        let yields = self.state == State::Dialling && self.peer.id < self.connections.node.id();
        let (opens, connections, peer) = (caller.opens(), self.connections.clone(), self.peer.id);
        let accept = self.state == State::Idle || yields || !opens;
        if accept {
            self.state = State::Settled;
        }
        let answered = async move { caller.answer(&connections, peer, accept).await }.into_actor(self);
        context.spawn(answered.map(move |result, connection, context| {
            if accept && (opens || result.is_ok()) {
                connection.opened(result, context);
            }
        }));
    }
}

/// A simulation has dialled or answered in this actor's place.
#[cfg(feature = "simulation")]
pub(crate) struct Opened(pub io::Result<Option<Link>>);

#[cfg(feature = "simulation")]
messages!(Opened);

#[cfg(feature = "simulation")]
impl Handler<Opened> for Connection {
    type Result = ();

    fn handle(&mut self, Opened(result): Opened, context: &mut Context<Self>) {
        self.opened(result, context);
    }
}

impl Handler<Lost> for Connection {
    type Result = ();

    fn handle(&mut self, Lost(how): Lost, context: &mut Context<Self>) {
        self.connections.node.membership.command(Command::Lost(Loss::unproven(self.peer.id, how.clone())));
        self.close(how, context);
    }
}

impl Handler<HungUp> for Connection {
    type Result = ();

    fn handle(&mut self, HungUp(how): HungUp, context: &mut Context<Self>) {
        self.hang_up(how, context);
    }
}
