//! The membership actor's connections. Dialling one also finds the address at which a host can be reached.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use conga_core::membership::{TICKS, forming};
use conga_core::timers::LONG_WAIT;
use conga_core::wire::{Loss, Member, Membership as Wire};
use conga_core::{Departure, NodeId};
use conga_transport::lanes::quic::endpoint;
use conga_transport::net::HandshakeLimiter;
use conga_transport::waits;
use futures::future::{LocalBoxFuture, join_all, select_ok};
use futures::{FutureExt, StreamExt};
use quinn::{Connection, Endpoint};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::actor::Visited;
use super::channel::{Channel, close, receive, send, send_encoded};
use super::{
    Command, Joined, Lobby, MembershipActor, MembershipNetwork, MembershipSockets, Received, exit_watch, lobby,
};

/// How often the notes in which neighbours name outvoted ranks are read, so that they never fill the socket's backlog.
pub(super) const COLLECT_TIME: Duration = Duration::from_secs(1);
/// The pause between attempts to leave such a note.
const RETRY_TIME: Duration = Duration::from_millis(20);
/// How long a rank that has asked for the directory may take to read it.
const FETCH_TIME: Duration = Duration::from_secs(60);

struct Link {
    outbox: UnboundedSender<Wire>,
    /// The messages to send, until the first connection takes them. If both sides dialled there are two connections,
    /// and both are read.
    queued: Option<UnboundedReceiver<Wire>>,
    connections: Vec<Connection>,
    dialling: Option<JoinHandle<()>>,
    /// The address at which this rank's own dial got through. An incoming connection does not show that a dial for data
    /// would work.
    route: Option<IpAddr>,
    askers: Vec<oneshot::Sender<IpAddr>>,
}

impl Default for Link {
    fn default() -> Self {
        let (outbox, queued) = unbounded_channel();
        Self { outbox, queued: Some(queued), connections: Vec::new(), dialling: None, route: None, askers: Vec::new() }
    }
}

#[derive(Default)]
struct State {
    members: Vec<Arc<Member>>,
    links: HashMap<NodeId, Link>,
    /// What each lost rank is told if it calls again.
    dismissed: HashMap<NodeId, Departure>,
    /// For each host, the address at which it was last reached.
    routes: HashMap<u32, IpAddr>,
    /// How far the neighbours have been told of the outvoted ranks.
    recording: Recording,
    is_retrying: bool,
    /// The encoded directory, which the ranks that are fetching it share.
    welcome: Weak<Vec<u8>>,
}

#[derive(Default)]
struct Recording {
    /// How many outvoted ranks the notes name.
    outvoted: usize,
    /// The next member to be told.
    next: usize,
    tries: u32,
}

struct Shared {
    me: NodeId,
    own: Arc<Member>,
    /// How many members there were when this rank started.
    first_size: usize,
    is_traced: bool,
    sockets: MembershipSockets<Endpoint>,
    silence: Option<Duration>,
    lobby: Arc<Lobby>,
    actor: Addr<MembershipActor>,
    state: RefCell<State>,
}

#[derive(Clone)]
pub(super) struct Network(Rc<Shared>);

impl Network {
    pub fn start(
        Joined { me, members, tracer, .. }: &Joined,
        sockets: MembershipSockets<Endpoint>,
        silence: Option<Duration>,
        channels: Vec<Channel>,
        lobby: Arc<Lobby>,
        actor: Addr<MembershipActor>,
    ) -> Self {
        let (own, state) = (members[me.index()].clone(), State { members: members.clone(), ..State::default() }.into());
        let (first_size, is_traced) = (members.len(), tracer.is_some());
        let network =
            Self(Rc::new(Shared { me: *me, own, first_size, is_traced, sockets, silence, lobby, actor, state }));
        channels.into_iter().for_each(|channel| network.adopt(channel));
        network.endpoints().for_each(|endpoint| drop(actix::spawn(network.clone().listen(endpoint))));
        let shared = Rc::downgrade(&network.0);
        actix::spawn(async move {
            while shared.upgrade().map(|shared| shared.sockets.exit_watch.notes.lock().collect()).is_some() {
                tokio::time::sleep(COLLECT_TIME).await;
            }
        });
        network
    }

    fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.0.sockets.root.iter().chain([&self.0.sockets.own]).cloned()
    }

    async fn listen(self, endpoint: Endpoint) {
        let me = self.0.me;
        let mut greetings =
            pin!(HandshakeLimiter::of_membership().greet_all(&endpoint, |caller| Channel::answer(caller, me)));
        let refuse = |channel: Channel, why| close(&channel.connection, &Departure::Unreachable(why));
        while let Some(greeting) = greetings.next().await {
            match greeting {
                Ok((Wire::Watch(callee), channel)) if callee == self.0.own.exit_watch => self.adopt(channel),
                Ok((Wire::Fetch(job), channel)) if job == self.0.state.borrow().members[0].exit_watch => {
                    self.send_directory(channel);
                }
                Ok((Wire::Visit { client, known, callee }, channel))
                    if callee.is_none_or(|callee| callee == self.0.own.exit_watch) =>
                {
                    match lobby::objection(&self.0.own, &client) {
                        None => self.0.actor.do_send(Visited { channel, known: known as usize }),
                        Some(why) => refuse(channel, why),
                    }
                }
                Ok((Wire::Watch(_) | Wire::Fetch(_) | Wire::Visit { .. }, channel)) => {
                    refuse(channel, "a rank of another job answers at its address".into())
                }
                Ok((Wire::Apply(profile), channel)) => match lobby::objection(&self.0.own, &profile.member) {
                    None => self.0.lobby.enter(*profile, channel),
                    Some(why) => refuse(channel, why),
                },
                Ok((Wire::Join(_), channel)) => {
                    let rank = channel.peer.0;
                    refuse(channel, format!("its job has formed, and already has a rank {rank}; see CONGA_JOIN"));
                }
                _ => tracing::debug!("turned a caller away"),
            }
        }
    }

    fn send_directory(&self, mut channel: Channel) {
        let State { members, welcome, .. } = &mut *self.0.state.borrow_mut();
        let encode = || Rc::new(forming::welcome(&members[..self.0.first_size], self.0.is_traced));
        let bytes = welcome.upgrade().unwrap_or_else(encode);
        *welcome = Rc::downgrade(&bytes);
        actix::spawn(tokio::time::timeout(FETCH_TIME, async move {
            let _ = send_encoded(&mut channel.sender, &bytes).await;
            // The caller closes, since closing here could discard what it has yet to read.
            channel.connection.closed().await;
        }));
    }

    async fn dial(self, id: NodeId) {
        let (addresses, port, exit_watch) = {
            let State { members, routes, .. } = &*self.0.state.borrow();
            let member = &members[id.index()];
            (
                member.addresses_for(&self.0.own, routes.get(&member.host).copied()),
                member.membership_port,
                member.exit_watch,
            )
        };
        let dialled = async {
            let addresses = addresses.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
            let (mut channel, _) =
                select_ok(Channel::dial(&self.0.sockets.own, self.0.me, addresses, Some(id)).map(Box::pin)).await?;
            send(&mut channel.sender, &Wire::Watch(exit_watch)).await.map(|()| channel)
        };
        let news = tokio::select! {
            biased;
            dialled = dialled => match dialled {
                Ok(channel) => return self.adopt_own(channel),
                Err(error) => Command::Check(id, endpoint::departure_by(&error)),
            },
            // A little longer than the roster waits.
            () = waits::ticks(self.0.silence, TICKS + 2) => {
                Command::Lost(Loss::unproven(id, Departure::unanswered(self.0.me, port)))
            }
        };
        let mut state = self.0.state.borrow_mut();
        match state.links.get_mut(&id) {
            // The other rank has dialled meanwhile. That connection is enough, since nobody needs an address.
            Some(link) if !link.connections.is_empty() && link.askers.is_empty() => link.dialling = None,
            _ => self.0.actor.do_send(news),
        }
    }

    /// Does nothing if the rank is lost. It dials if there is no connection, or if `act` asks for a route.
    fn with_link(&self, id: NodeId, act: impl FnOnce(&mut Link)) {
        let State { members, links, dismissed, .. } = &mut *self.0.state.borrow_mut();
        if dismissed.contains_key(&id) {
            return;
        }
        let link = links.entry(id).or_default();
        act(link);
        if link.dialling.is_none()
            && (link.connections.is_empty() || !link.askers.is_empty())
            && id.index() < members.len()
        {
            link.dialling = Some(actix::spawn(self.clone().dial(id)));
        }
    }

    /// Tells the neighbours and the launcher which ranks are outvoted. A retry goes on from the neighbour that failed,
    /// so that no backlog fills with repeats.
    fn tell_neighbours(&self, outvoted: Vec<NodeId>) -> std::io::Result<()> {
        let State { members, recording, .. } = &mut *self.0.state.borrow_mut();
        if recording.outvoted != outvoted.len() {
            *recording = Recording { outvoted: outvoted.len(), ..Recording::default() };
        }
        while let Some(member) = members.get(recording.next) {
            if member.host == self.0.own.host && recording.next != self.0.me.index() {
                self.0.sockets.exit_watch.notes.lock().leave(member.exit_watch, self.0.me, &outvoted)?;
            }
            recording.next += 1;
        }
        self.0.sockets.exit_watch.tell_witness(self.0.me, &outvoted)
    }

    fn adopt_own(&self, channel: Channel) {
        let (id, address) = (channel.peer, channel.address());
        self.adopt(channel);
        self.with_link(id, |link| {
            link.route = Some(address);
            link.askers.drain(..).for_each(|asker| _ = asker.send(address));
        });
        let State { members, routes, .. } = &mut *self.0.state.borrow_mut();
        let member = &members[id.index()];
        if member.machine != self.0.own.machine && routes.insert(member.host, address) != Some(address) {
            tracing::info!("rank {} reaches the host of rank {} at {address}", self.0.me.0, id.0);
        }
    }

    fn adopt(&self, channel: Channel) {
        let Channel { peer, connection, mut sender, mut receiver } = channel;
        let State { links, dismissed, .. } = &mut *self.0.state.borrow_mut();
        if let Some(how) = dismissed.get(&peer) {
            return close(&connection, how);
        }
        let link = links.entry(peer).or_default();
        link.connections.push(connection.clone());
        let (mut queued, actor) = (link.queued.take(), self.0.actor.clone());
        let write = async move {
            while let Some(message) = async { queued.as_mut()?.recv().await }.await {
                let _ = send(&mut sender, &message).await;
            }
            // Ending the stream would look like a failure.
            std::future::pending().await
        };
        let read = async move {
            let error = loop {
                match receive(&mut receiver).await {
                    Ok(message) => actor.do_send(Received(peer, message)),
                    Err(error) => break error,
                }
            };
            let proof = connection.close_reason().as_ref().and_then(endpoint::proof);
            let how = connection.close_reason().map_or(Departure::Unreachable(error.to_string()), endpoint::departure);
            actor.do_send(match proof {
                Some(_) => Command::Lost(Loss { id: peer, how, proof }),
                None => Command::Check(peer, how),
            });
        };
        actix::spawn(async move {
            tokio::select! { () = write => {}, () = read => {} }
        });
    }
}

impl MembershipNetwork for Network {
    fn send(&self, to: NodeId, message: Wire) {
        self.with_link(to, |link| drop(link.outbox.send(message)));
    }

    fn route(&self, to: NodeId, answer: oneshot::Sender<IpAddr>) {
        let member = self.0.state.borrow().members.get(to.index()).cloned();
        match member.filter(|member| member.machine == self.0.own.machine) {
            Some(member) => drop(answer.send(member.addresses_for(&self.0.own, None)[0])),
            None => self.with_link(to, |link| match link.route {
                Some(address) => drop(answer.send(address)),
                None => link.askers.push(answer),
            }),
        }
    }

    fn watch_exit(&self, id: NodeId) {
        let (name, Self(shared)) = (self.0.state.borrow().members[id.index()].exit_watch, self.clone());
        actix::spawn(async move {
            let (how, culprit) = exit_watch::follow(name).await;
            if let Some(culprit) = culprit {
                shared.actor.do_send(Received(id, Wire::Lost(culprit)));
            }
            let proof = shared.sockets.exit_watch.notes.lock().proof(id);
            shared.actor.do_send(Command::Lost(Loss { id, how, proof }));
        });
    }

    fn record(&self, outvoted: &BTreeSet<NodeId>) -> bool {
        let Err(error) = self.tell_neighbours(outvoted.iter().copied().collect()) else { return true };
        let State { recording: Recording { next, tries, .. }, is_retrying, .. } = &mut *self.0.state.borrow_mut();
        if !std::mem::replace(is_retrying, true) {
            *tries += 1;
            if RETRY_TIME * *tries == LONG_WAIT {
                alert!("rank {} cannot agree until it can leave a note for rank {next}: {error}", self.0.me.0);
            }
            let Self(shared) = self.clone();
            actix::spawn(async move {
                tokio::time::sleep(RETRY_TIME).await;
                shared.state.borrow_mut().is_retrying = false;
                shared.actor.do_send(Command::Retry);
            });
        }
        false
    }

    fn admit(&self, member: Arc<Member>) {
        self.0.state.borrow_mut().members.push(member);
    }

    fn welcome(&self, id: NodeId, exit_watch: u128, welcome: &dyn Fn() -> Wire) {
        let Some(mut channel) = self.0.lobby.take(exit_watch) else { return };
        let (network, welcome) = (self.clone(), welcome());
        actix::spawn(async move {
            let _ = send(&mut channel.sender, &welcome).await;
            network.adopt(Channel { peer: id, ..channel });
        });
    }

    fn dismiss(&self, id: NodeId, how: &Departure) {
        let (parting, mut state) = (Departure::dismissal(how), self.0.state.borrow_mut());
        if let Some(link) = state.links.remove(&id) {
            link.connections.iter().for_each(|connection| close(connection, &parting));
            if let Some(dialling) = &link.dialling {
                dialling.abort();
            }
        }
        state.dismissed.insert(id, parting);
    }

    fn close(&self, how: Departure, culprit: Option<Loss>, outvoted: Vec<NodeId>) -> LocalBoxFuture<'static, ()> {
        self.0.sockets.exit_watch.say(&(how.clone(), culprit));
        let endpoints: Vec<_> = self.endpoints().collect();
        let closing = async move {
            join_all(endpoints.iter().map(|each| endpoint::close_with_proof(each, &how, &outvoted))).await;
        };
        closing.boxed_local()
    }
}
