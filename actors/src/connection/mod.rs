//! The connection actor: one peer's lanes, from handshake to goodbye. It starts on first use.

mod open;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use conga_core::wire::Priority;
use conga_core::{Departure, Error, NodeId};
use open::{Caller, Link};
pub(crate) use open::{listen_quic, listen_shm, listen_tcp};
use quinn::Endpoint;
use tokio::net::UnixStream;

use crate::lanes::quic::{self, QuicWriter, endpoint};
use crate::lanes::shm::LINK_END;
use crate::lanes::tcp::handshake::Role;
use crate::lanes::tcp::{self, Socket};
use crate::membership::Command;
use crate::poller::Poller;
use crate::{Lane, Node, Peer};

/// How long the end of a TCP connection waits for a goodbye that took another way.
const LAST_WORDS: Duration = Duration::from_millis(50);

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

    pub fn to(self: &Rc<Self>, id: NodeId) -> Addr<Connection> {
        let start = || {
            let peer = self.node.peer(id.index()).expect("ids are checked where they arrive").clone();
            Connection { connections: self.clone(), peer, state: State::Idle, quic: None, sockets: HashMap::new() }
                .start()
        };
        self.actors.borrow_mut().entry(id).or_insert_with(start).clone()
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
                actix::spawn(read_socket(node, self.peer.clone(), link.socket, me));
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
                    Ok(()) => me.do_send(HungUp),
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

    fn lose(&mut self, how: Departure, context: &mut Context<Self>) {
        self.state = State::Settled;
        if self.peer.lost.get().is_some() {
            return;
        }
        self.connections.poller.unwatch(self.peer.id);
        let how = self.peer.farewell.get().cloned().unwrap_or(how);
        // If the peer is alive after all, it must not take the closed link for this rank's death.
        let parting = Departure::dismissal(&how);
        self.peer.say_goodbye(&parting);
        if let Some(connection) = self.quic.take() {
            let (code, reason) = endpoint::goodbye(&parting);
            connection.close(code, reason);
        }
        self.connections.node.lose(&self.peer, &how);
        self.connections.node.membership.command(Command::Lost(self.peer.id, how));
        context.stop();
    }

    fn opened(&mut self, result: io::Result<Option<Link>>, context: &mut Context<Self>) {
        match result {
            Ok(Some(link)) => self.open(link, context),
            Ok(None) => {}
            Err(error) => self.lose(endpoint::departure_by(&error), context),
        }
    }
}

/// Follows a shared-memory link's socket to its end, which may come long after that of the link.
async fn read_socket(node: Arc<Node>, peer: Arc<Peer>, socket: Arc<UnixStream>, actor: Addr<Connection>) {
    let mut bytes = [0; 64];
    while socket.readable().await.is_ok() {
        match socket.try_read(&mut bytes) {
            Ok(len @ 1..) if bytes[..len].contains(&LINK_END) => actor.do_send(Lost(Departure::Died)),
            Ok(1..) => node.signal.wake(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => break,
        }
    }
    // It answers, or has stopped, once the link is closed here too.
    let _ = actor.send(Lost(Departure::Died)).await;
    peer.released();
}

async fn read_streams(node: Arc<Node>, peer: Arc<Peer>, connection: quinn::Connection, actor: Addr<Connection>) {
    loop {
        let stream = match connection.accept_uni().await {
            Ok(stream) => stream,
            Err(error) => return actor.do_send(Lost(endpoint::departure(error))),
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

pub(crate) struct Lost(pub Departure);

impl Lost {
    pub fn fault(error: &Error) -> Self {
        Self(Departure::Unreachable(error.to_string()))
    }
}

/// A TCP connection has ended.
struct HungUp;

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

impl Handler<Lost> for Connection {
    type Result = ();

    fn handle(&mut self, Lost(how): Lost, context: &mut Context<Self>) {
        self.lose(how, context);
    }
}

impl Handler<HungUp> for Connection {
    type Result = ();

    fn handle(&mut self, _: HungUp, context: &mut Context<Self>) {
        let patience = if self.peer.farewell.get().is_some() { Duration::ZERO } else { LAST_WORDS };
        context.run_later(patience, |connection, context| connection.lose(Departure::Died, context));
    }
}
