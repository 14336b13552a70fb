//! The connection actor: one peer's lanes, from the first handshake to the goodbye. It starts on first use.
//!
//! Its [`Dialler`] says which lanes to dial. A network lane that fails is dialled again, and proves nothing of its
//! rank. Unless the peer has said why it goes, the membership actor gives the verdict that closes the link.

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use conga_core::dialling::{Dialler, Effect};
use conga_core::membership::TICKS;
use conga_core::selection::Lane;
use conga_core::{Departure, NodeId};
use conga_transport::lane::{LaneEnd, Report};
use conga_transport::lanes::quic::endpoint::{departure_by, goodbye_in};
use conga_transport::lanes::{self, Call, Calls, Connecting, Dial, Endpoints};
use conga_transport::net::descriptors::shortage;
use conga_transport::waits::{now, ticks};
use conga_transport::{Link, Receiver};
use futures::FutureExt;

use crate::membership::Command;
use crate::services::{News, PeerEvent, Services};

/// A rank's connection actors, and what they share.
pub(crate) struct Connections {
    services: Arc<Services>,
    receiver: Arc<dyn Receiver>,
    listeners: Vec<Recipient<News>>,
    pub endpoints: OnceCell<Endpoints>,
    actors: RefCell<HashMap<NodeId, Addr<Connection>>>,
    /// Peers that are proven dead, but whose actors have not yet closed their links. An actor stops handling events
    /// once it has, so it looks here when it closes.
    proven: RefCell<HashSet<NodeId>>,
}

impl Connections {
    pub fn new(services: Arc<Services>, receiver: Arc<dyn Receiver>, listeners: Vec<Recipient<News>>) -> Rc<Self> {
        let (endpoints, actors, proven) = Default::default();
        Rc::new(Self { services, receiver, listeners, endpoints, actors, proven })
    }

    /// The callbacks by which the lanes' endpoints hand over incoming calls and find peers' addresses.
    pub fn calls(self: &Rc<Self>) -> Calls {
        let this = Rc::downgrade(self);
        let take = move |call: Call| {
            if let Some(this) = this.upgrade() {
                this.send(call.from, Event::Called(call));
            }
        };
        let membership = self.services.membership.clone();
        let route = move |to| {
            let membership = membership.clone();
            async move { membership.route(to).await }.boxed()
        };
        Calls { transport: self.services.transport.clone(), take: Rc::new(take), route: Arc::new(route) }
    }

    /// Starts the peer's actor if need be. A peer that is lost gets none, so its calls are dropped.
    pub fn send(self: &Rc<Self>, id: NodeId, event: Event) {
        if let Some(link) = self.services.find_link(id).filter(|link| link.lost.get().is_none()) {
            let start = || Connection::new(self.clone(), link.clone()).start();
            self.actors.borrow_mut().entry(id).or_insert_with(start).do_send(event);
        }
    }

    /// A peer that was given up on has since been seen to end.
    pub fn prove(&self, id: NodeId) {
        let link = self.services.link(id.index()).expect("ids are checked where they arrive");
        if link.lost.get().is_some() {
            self.announce(link, PeerEvent::Ended);
        } else {
            self.proven.borrow_mut().insert(id);
        }
    }

    fn announce(&self, link: &Arc<Link>, event: PeerEvent) {
        let listeners = if link.id.is_client() { &self.listeners[..1] } else { &self.listeners[..] };
        listeners.iter().for_each(|listener| listener.do_send(News(link.clone(), event.clone())));
    }
}

pub(crate) enum Event {
    /// This rank has something to send.
    Wanted,
    Called(Call),
    /// The lane with this serial number has ended.
    Ended(u64, LaneEnd),
    /// The membership actor has given up on the peer.
    Lost(Departure),
}

messages!(Event);

pub(crate) struct Connection {
    connections: Rc<Connections>,
    link: Arc<Link>,
    dialler: Dialler,
    /// For each lane, the dial, answer or pause that is under way.
    steps: [Option<SpawnHandle>; Lane::ALL.len()],
    /// The timer that gives the peer up if no lane opens in time.
    patience: Option<SpawnHandle>,
    /// Why a lane last failed.
    failure: Option<io::Error>,
    is_open: bool,
    /// No lane is dialled any more. The link closes when the membership actor gives its verdict.
    has_hung_up: bool,
    is_released: bool,
}

impl Actor for Connection {
    type Context = Context<Self>;
}

impl Connection {
    fn new(connections: Rc<Connections>, link: Arc<Link>) -> Self {
        let services = &connections.services;
        let (ours, theirs) = (services.member(services.id()), services.member(link.id));
        // Containers that share a network may be neighbours although they seem to be hosts of their own.
        let shm = ours.data.socket.and(theirs.data.socket).map(|_| Lane::Shm);
        let yields = link.id < services.id() || link.id.is_client();
        let dialler = Dialler::new(yields, shm.into_iter().chain(ours.network_to(theirs)));
        let (steps, patience, failure, is_open, has_hung_up, is_released) = Default::default();
        Self { connections, link, dialler, steps, patience, failure, is_open, has_hung_up, is_released }
    }

    fn services(&self) -> &Arc<Services> {
        &self.connections.services
    }

    /// Does what the dialler asks for.
    fn act(&mut self, context: &mut Context<Self>) {
        if self.has_hung_up || self.services().check_running().is_err() {
            return self.dialler.effects.clear();
        }
        for effect in std::mem::take(&mut self.dialler.effects) {
            match effect {
                // A client is never dialled. It may not be reachable, and it dials again by itself.
                Effect::Dial { .. } if self.link.id.is_client() => {}
                Effect::Dial { lane, serial, epoch, is_cautious } => {
                    let mut endpoints = self.connections.endpoints.get().into_iter().flatten();
                    let (_, endpoint) = endpoints.find(|(of, _)| *of == lane).expect("a rank listens on its lanes");
                    let dialling = endpoint.dial(Dial { to: self.link.id, lane, epoch, is_cautious });
                    self.follow(lane, serial, dialling, context);
                }
                Effect::Pause { lane, serial, time } => {
                    let pause = context.run_later(time, move |connection, context| {
                        connection.dialler.resume(serial);
                        connection.act(context);
                    });
                    self.replace_step(lane, Some(pause), context);
                }
                Effect::Abandon(lane) => {
                    self.replace_step(lane, None, context);
                    self.services().detach(&self.link, lane);
                }
                Effect::GiveUp => self.give_up(context),
            }
        }
        if !self.dialler.is_cut_off() {
            if let Some(patience) = self.patience.take() {
                context.cancel_future(patience);
            }
        } else if self.patience.is_none() {
            let patience = ticks(self.services().settings.silence, 2 * TICKS).into_actor(self);
            self.patience = Some(context.spawn(patience.map(|(), connection, context| connection.give_up(context))));
        }
    }

    fn replace_step(&mut self, lane: Lane, step: Option<SpawnHandle>, context: &mut Context<Self>) {
        if let Some(old) = std::mem::replace(&mut self.steps[lane as usize], step) {
            context.cancel_future(old);
        }
    }

    fn follow(&mut self, lane: Lane, serial: u64, connecting: Connecting, context: &mut Context<Self>) {
        let followed = connecting.into_actor(self).map(move |outcome, connection, context| {
            connection.steps[lane as usize] = None;
            match outcome {
                _ if connection.has_hung_up => {}
                Ok(Some(opened)) => connection.open(lane, serial, opened, context),
                Ok(None) => connection.dialler.declined(serial),
                Err(error) => connection.fail(lane, serial, error, context),
            }
            connection.act(context);
        });
        let step = context.spawn(followed);
        self.replace_step(lane, Some(step), context);
    }

    fn open(&mut self, lane: Lane, serial: u64, connection: lanes::Connection, context: &mut Context<Self>) {
        if !self.dialler.opened(serial, now()) {
            return;
        }
        let (actor, services) = (context.address(), self.services().clone());
        let report: Report = Arc::new(move |ending| actor.do_send(Event::Ended(serial, ending)));
        match connection(services.inlet(&self.link, lane, self.connections.receiver.clone()), report.clone()) {
            Ok(opened) => services.attach(&self.link, opened, report),
            Err(error) => return report(LaneEnd::Failed(error.to_string())),
        }
        tracing::debug!(peer = self.link.id.0, "linked by {lane}");
        if !std::mem::replace(&mut self.is_open, true) {
            self.connections.announce(&self.link, PeerEvent::Opened);
        }
    }

    fn fail(&mut self, lane: Lane, serial: u64, error: io::Error, context: &mut Context<Self>) {
        use ErrorKind::*;
        tracing::debug!(peer = self.link.id.0, %error, "no {lane} lane");
        if let Some(how) = goodbye_in(&error) {
            return self.hang_up(how, context);
        }
        // Nothing listens there any more, or a router says so.
        if error.kind() == ConnectionRefused && lane.capabilities().crosses_hosts {
            self.services().membership.command(Command::Suspect(self.link.id));
        }
        let is_passing = matches!(
            error.kind(),
            ConnectionRefused
                | ConnectionReset
                | ConnectionAborted
                | BrokenPipe
                | UnexpectedEof
                | TimedOut
                | HostUnreachable
                | NetworkUnreachable
        );
        let is_short = shortage(self.services().id(), &error).is_some();
        // A shortage of descriptors here makes the peer drop later calls. Keep the shortage as the cause, and not those
        // later errors.
        if self.is_open || self.failure.as_ref().is_none_or(|old| shortage(self.services().id(), old).is_none()) {
            self.failure = Some(error);
        }
        self.dialler.failed(serial, !is_passing);
        // Give up at once and say why, or the peer that called would conclude that this rank has died.
        if is_short && self.dialler.effects.is_empty() && !self.is_open {
            self.give_up(context);
        }
    }

    fn give_up(&mut self, context: &mut Context<Self>) {
        let services = self.services().clone();
        let has_no_network = services.member(services.id()).network_to(services.member(self.link.id)).count() == 0;
        let error = self.failure.take().filter(|_| !has_no_network || services.is_on_one_host());
        let error = error.unwrap_or_else(|| io::Error::other("CONGA_LANES leaves no lane between the two ranks"));
        match shortage(services.id(), &error) {
            // The fault is this rank's own, so there is no verdict to wait for. The peer should hear the cause before
            // it guesses at one.
            Some(cause) => self.lose(Departure::Unreachable(cause), context),
            None => self.hang_up(departure_by(&error), context),
        }
    }

    fn end_lane(&mut self, serial: u64, why: String, context: &mut Context<Self>) {
        if let Some(how) = self.link.farewell.get() {
            return self.hang_up(how.clone(), context);
        }
        self.dialler.ended(serial, now());
        if !self.dialler.effects.is_empty() {
            tracing::info!(peer = self.link.id.0, why, "a lane has failed, and is dialled again");
            self.failure = Some(io::Error::other(format!("its lanes failed, and none opened again: {why}")));
        }
    }

    fn hang_up(&mut self, how: Departure, context: &mut Context<Self>) {
        self.has_hung_up = true;
        self.services().drain(&self.link);
        let how = self.link.farewell.get().cloned().unwrap_or(how);
        self.services().membership.command(Command::Check(self.link.id, how.clone()));
        if matches!(how, Departure::Failed(_)) || how.is_orderly() || how.is_dismissal() {
            self.close(how, context);
        }
    }

    fn lose(&mut self, how: Departure, context: &mut Context<Self>) {
        self.services().give_up_on(self.link.id, how.clone());
        self.close(how, context);
    }

    fn close(&mut self, how: Departure, context: &mut Context<Self>) {
        if self.link.lost.get().is_some() {
            return;
        }
        self.has_hung_up = true;
        for step in std::mem::take(&mut self.steps).into_iter().chain([self.patience.take()]).flatten() {
            context.cancel_future(step);
        }
        let how = self.services().lose(&self.link, how);
        if how != Departure::Left {
            tracing::info!(rank = self.services().id().0, "{} {how}", self.link.id.title());
        }
        // The peer may be alive after all.
        self.link.say_goodbye(&Departure::dismissal(&how));
        self.link.close();
        self.connections.announce(&self.link, PeerEvent::Lost(how));
        if self.connections.proven.borrow_mut().remove(&self.link.id) {
            self.connections.announce(&self.link, PeerEvent::Ended);
        }
        self.connections.actors.borrow_mut().remove(&self.link.id);
        self.services().peers.remove_client(self.link.id);
        self.stop_once_released(context);
    }

    #[expect(unsafe_code)]
    fn stop_once_released(&mut self, context: &mut Context<Self>) {
        if self.link.lost.get().is_some() && (self.is_released || !self.link.maps_our_memory()) {
            // SAFETY: the lane has seen the peer release the memory, or the link has closed without mapping it.
            unsafe { self.link.released() };
            self.connections.announce(&self.link, PeerEvent::Released);
            context.stop();
        }
    }
}

impl Handler<Event> for Connection {
    type Result = ();

    fn handle(&mut self, event: Event, context: &mut Context<Self>) {
        match event {
            Event::Ended(_, LaneEnd::Released) => {
                self.is_released = true;
                self.stop_once_released(context);
            }
            _ if self.link.lost.get().is_some() => {}
            Event::Lost(how) => self.lose(how, context),
            Event::Ended(_, LaneEnd::Malformed(error)) => self.lose(Departure::Unreachable(error.to_string()), context),
            Event::Ended(_, LaneEnd::Goodbye(how)) => self.hang_up(how, context),
            Event::Ended(serial, LaneEnd::Failed(why)) => self.end_lane(serial, why, context),
            _ if self.has_hung_up => {}
            Event::Wanted => self.dialler.want(),
            Event::Called(Call { lane, epoch, answer, .. }) => match self.dialler.called(lane, epoch) {
                Some(serial) => {
                    self.act(context);
                    self.follow(lane, serial, answer(true), context);
                }
                None => drop(actix::spawn(answer(false))),
            },
        }
        self.act(context);
    }
}
