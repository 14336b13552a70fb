//! The connection actor: one peer's link, from handshake to goodbye. It starts on first use.

mod open;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use conga_core::wire::{Control, Priority};
use conga_core::{Departure, Error, NodeId};
use open::{Caller, Link};
pub(crate) use open::{listen_quic, listen_shm};
use quinn::Endpoint;
use tokio::net::UnixStream;

use crate::lanes::quic::{self, QuicWriter, endpoint};
use crate::membership::{Command, Membership};
use crate::poller::Poller;
use crate::{Node, Peer};

/// A rank's connection actors, and what they share.
pub(crate) struct Connections {
    pub node: Arc<Node>,
    pub endpoint: Option<Endpoint>,
    pub membership: Membership,
    poller: Rc<Poller>,
    actors: RefCell<HashMap<NodeId, Addr<Connection>>>,
}

impl Connections {
    pub fn new(node: Arc<Node>, endpoint: Option<Endpoint>, membership: Membership, poller: Rc<Poller>) -> Rc<Self> {
        Rc::new(Self { node, endpoint, membership, poller, actors: RefCell::default() })
    }

    pub fn to(self: &Rc<Self>, id: NodeId) -> Addr<Connection> {
        let start = || {
            let peer = self.node.peer(id.index()).expect("ids are checked where they arrive").clone();
            Connection { connections: self.clone(), peer, state: State::Idle, quic: None }.start()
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
}

impl Actor for Connection {
    type Context = Context<Self>;
}

impl Connection {
    fn open(&mut self, link: Link, context: &mut Context<Self>) {
        self.state = State::Settled;
        if self.peer.lost.get().is_some() {
            return;
        }
        let (node, peer, me) = (self.connections.node.clone(), self.peer.clone(), context.address());
        match link {
            Link::Shm(link) => {
                tracing::debug!(
                    peer = peer.id.0,
                    single_copy = link.neighbour.heap.is_some(),
                    "linked by shared memory"
                );
                peer.attach(Box::new(link.writer), Some(link.neighbour));
                self.connections.poller.watch(peer, link.reader);
                let ended = relay_wake_ups(node, link.socket).into_actor(self);
                context.spawn(ended.map(|(), connection, context| connection.lose(Departure::Died, context)));
            }
            Link::Quic(connection) => {
                tracing::debug!(peer = peer.id.0, address = %connection.remote_address(), "linked by QUIC");
                peer.attach(Box::new(QuicWriter::start(&connection)), None);
                self.connections.poller.watch_sockets();
                self.quic = Some(connection.clone());
                actix::spawn(read_streams(node, peer, connection, me));
            }
        }
        self.connections.node.world.nudge();
    }

    fn lose(&mut self, how: Departure, context: &mut Context<Self>) {
        self.state = State::Settled;
        if self.peer.lost.get().is_some() {
            return;
        }
        self.connections.poller.unwatch(self.peer.id);
        let how = self.peer.farewell.get().cloned().unwrap_or(how);
        // If the peer is alive after all, it must not take the closed link for this rank's death.
        let parting = Departure::Unreachable(format!("it gave up on this rank, which {how}"));
        self.peer.control(Priority::Critical, &Control::Goodbye(parting.clone()));
        if let Some(connection) = self.quic.take() {
            let (code, reason) = endpoint::goodbye(&parting);
            connection.close(code, reason);
        }
        self.connections.node.lose(&self.peer, &how);
        self.connections.membership.command(Command::Lost(self.peer.id, how));
        context.stop();
    }

    fn opened(&mut self, result: io::Result<Option<Link>>, context: &mut Context<Self>) {
        match result {
            Ok(Some(link)) => self.open(link, context),
            Ok(None) => {}
            Err(error) => self.lose(endpoint::departure_by(&error, None), context),
        }
    }
}

/// Returns when the peer's process has closed the socket.
async fn relay_wake_ups(node: Arc<Node>, socket: Arc<UnixStream>) {
    while socket.readable().await.is_ok() {
        match socket.try_read(&mut [0; 64]) {
            Ok(1..) => node.signal.wake(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return,
        }
    }
}

async fn read_streams(node: Arc<Node>, peer: Arc<Peer>, connection: quinn::Connection, actor: Addr<Connection>) {
    loop {
        let stream = match connection.accept_uni().await {
            Ok(stream) => stream,
            Err(error) => return actor.do_send(Lost(endpoint::departure(error, None))),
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

messages!(Dial, Knock, Lost);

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
            if connection.state == State::Dialling {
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
        let accept = self.state == State::Idle || yields;
        if accept {
            self.state = State::Settled;
        }
        let connections = self.connections.clone();
        let answered = async move { caller.answer(&connections, accept).await }.into_actor(self);
        context.spawn(answered.map(move |result, connection, context| {
            if accept {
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
