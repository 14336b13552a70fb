//! The membership actor, which drives the [`Roster`] over its connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Weak;
use std::time::{Duration, Instant};

use actix::prelude::*;
use conga_core::agreement::{Agreements, Outcome, Topic};
use conga_core::wire::{Directory, Membership as Wire};
use conga_core::{Departure, NodeId};
use quinn::{Connection, Endpoint};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::channel::Channel;
use super::inquiry::{ANSWER_TIME, Findings};
use super::pauses::Pauses;
use super::roster::{Roster, Verdict};
use super::{Command, Event, Inquiry, join};
use crate::Node;
use crate::lanes::quic::endpoint;

pub(super) struct MembershipActor {
    pub me: NodeId,
    pub directory: Directory,
    /// `None` in a world of one.
    pub endpoint: Option<Endpoint>,
    pub silence: Option<Duration>,
    pub events: UnboundedSender<Event>,
    pub roster: Roster,
    pub outboxes: HashMap<NodeId, UnboundedSender<Wire>>,
    pub connections: Vec<(NodeId, Connection)>,
    /// Repeated to each new coordinator.
    pub last_report: Option<Wire>,
    /// Those before there was a rank to tell.
    pub losses: Vec<(NodeId, Departure)>,
    pub node: Weak<Node>,
    pub inquiries: HashMap<u64, Findings>,
    pub agreements: Agreements,
    pub voters: HashMap<Topic, oneshot::Sender<Outcome>>,
    pub pauses: Pauses,
}

/// A connection is ready. One that this rank dialled comes with the messages that waited for it.
pub(super) struct Opened(pub NodeId, pub Channel, pub Option<UnboundedReceiver<Wire>>);
struct Received(NodeId, Wire);

messages!(Command, Opened, Received);

impl Actor for MembershipActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        if let Some(endpoint) = self.endpoint.clone() {
            actix::spawn(listen(endpoint, context.address()));
        }
        if let Some(silence) = self.silence.filter(|_| self.endpoint.is_some()) {
            context.run_interval(silence / 8, move |actor, _| _ = actor.pauses.just_resumed(Instant::now(), silence));
        }
    }
}

async fn listen(endpoint: Endpoint, actor: Addr<MembershipActor>) {
    while let Some(incoming) = endpoint.accept().await {
        let actor = actor.clone();
        actix::spawn(async move {
            match join::greet(incoming).await {
                Ok((Wire::Watch(id), channel)) => actor.do_send(Opened(id, channel, None)),
                Ok((Wire::Join(id, _), channel)) => {
                    dismiss(&channel.connection, format!("its job has formed, and already has a rank {}", id.0));
                }
                _ => tracing::debug!("turned a caller away"),
            }
        });
    }
}

fn dismiss(connection: &Connection, why: String) {
    let how = Departure::Unreachable(why);
    let (code, reason) = endpoint::goodbye(&how);
    connection.close(code, reason);
}

impl MembershipActor {
    /// Makes sure of a connection to `id`, whose silence then means death.
    fn watch(&mut self, id: NodeId, context: &mut Context<Self>) {
        let Some(endpoint) = self.endpoint.clone() else { return };
        if id == self.me || !self.roster.is_living(id) || self.outboxes.contains_key(&id) {
            return;
        }
        let (outbox, queued) = unbounded_channel();
        let _ = outbox.send(Wire::Watch(self.me));
        self.outboxes.insert(id, outbox);
        let member = &self.directory.members[id.index()];
        let (address, actor, silence) =
            (SocketAddr::new(member.ip, member.membership_port), context.address(), self.silence);
        actix::spawn(async move {
            match async { Channel::open(endpoint::connect(&endpoint, address).await?, true).await }.await {
                Ok(channel) => actor.do_send(Opened(id, channel, Some(queued))),
                Err(error) => actor.do_send(Command::Lost(id, endpoint::departure_by(&error, silence))),
            }
        });
    }

    pub(super) fn send(&mut self, id: NodeId, message: Wire, context: &mut Context<Self>) {
        self.watch(id, context);
        match self.outboxes.get(&id) {
            Some(outbox) => drop(outbox.send(message)),
            None if id == self.me => context.notify(Received(id, message)),
            None => {}
        }
    }

    fn announce(&mut self, message: &Wire, context: &mut Context<Self>) {
        for id in self.roster.living().collect::<Vec<_>>() {
            self.send(id, message.clone(), context);
        }
    }

    fn lose(&mut self, id: NodeId, how: Departure, context: &mut Context<Self>) {
        if id == self.me || !self.roster.is_living(id) {
            return;
        }
        // A rank says goodbye only once the coordinator has ended the job.
        if how == Departure::Left {
            return drop(self.events.send(Event::Done));
        }
        let former = self.roster.coordinator();
        self.roster.lose(id);
        self.outboxes.remove(&id);
        for (_, connection) in self.connections.extract_if(.., |(peer, _)| *peer == id) {
            dismiss(&connection, format!("it gave up on this rank, which {how}"));
        }
        let _ = self.events.send(Event::Lost(id, how.clone()));
        self.losses.push((id, how.clone()));
        self.tell_windows();
        // A rank that gave up on this one while it was stopped has closed its links, just as a dead one has.
        let just_resumed = self.silence.is_some_and(|silence| self.pauses.just_resumed(Instant::now(), silence));
        self.agree(context, |agreements| agreements.lose(id, how.is_proven() && !just_resumed));
        let coordinator = self.roster.coordinator();
        if coordinator == self.me {
            self.announce(&Wire::Lost(id, how), context);
        } else {
            self.send(coordinator, Wire::Lost(id, how), context);
        }
        if let Some(report) = self.last_report.clone().filter(|_| coordinator != former) {
            self.send(coordinator, report, context);
        }
        self.coordinate(context);
    }

    fn tell_windows(&mut self) {
        if let Some(node) = self.node.upgrade() {
            self.losses.drain(..).for_each(|(id, how)| node.windows.lose(id, how));
        }
    }

    fn inquire(&mut self, Inquiry { stall, call, members }: Inquiry, context: &mut Context<Self>) {
        let (inquiry, answers) =
            (crate::settings::random() as u64, members.iter().map(|(id, _)| (*id, None)).collect());
        self.inquiries.insert(inquiry, Findings { stall, answers });
        members.into_iter().for_each(|(id, group)| self.send(id, Wire::Inquire { inquiry, group, call }, context));
        context.run_later(ANSWER_TIME, move |actor, _| {
            actor.inquiries.remove(&inquiry).into_iter().for_each(|findings| alert!("{}", findings.report()));
        });
    }

    fn coordinate(&mut self, context: &mut Context<Self>) {
        if self.roster.coordinator() != self.me {
            return;
        }
        match self.roster.decide(Instant::now()) {
            None => {}
            Some(Verdict::Drain { wave }) => self.announce(&Wire::Drain { wave }, context),
            Some(verdict) => {
                if verdict == Verdict::Restless {
                    alert!(
                        "ending the job although actors still send messages long after every rank returned from main"
                    );
                }
                let _ = self.events.send(Event::Done);
            }
        }
    }
}

impl Handler<Command> for MembershipActor {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Watch(id) => self.watch(id, context),
            Command::Represent(node) => {
                self.node = node;
                self.tell_windows();
            }
            Command::Agree(entry) => self.enter(entry, context),
            Command::Retire => self.agree(context, Agreements::leave),
            Command::Inquire(inquiry) => self.inquire(inquiry, context),
            Command::Publish(costs) => self.announce(&Wire::Costs(costs), context),
            Command::Lost(id, how) => self.lose(id, how, context),
            Command::Drained { wave, quiet } => {
                let report = self.last_report.insert(Wire::Drained { wave, quiet }).clone();
                self.send(self.roster.coordinator(), report, context);
            }
            Command::Leave(how, gone) => {
                let endpoint = self.endpoint.take();
                let close = async move {
                    if let Some(endpoint) = endpoint {
                        endpoint::close(&endpoint, &how).await;
                    }
                    drop(gone);
                };
                context.wait(close.into_actor(self).map(|(), _, context| context.stop()));
            }
        }
    }
}

impl Handler<Opened> for MembershipActor {
    type Result = ();

    fn handle(&mut self, Opened(id, channel, queued): Opened, context: &mut Context<Self>) {
        let Channel { connection, mut sender, mut receiver } = channel;
        if !self.roster.is_living(id) {
            return dismiss(&connection, "it has given up on this rank".into());
        }
        self.connections.push((id, connection.clone()));
        // If both sides dialled, each writes to its own connection and reads both.
        let (spare, unused) = unbounded_channel();
        self.outboxes.entry(id).or_insert(spare);
        let mut queued = queued.unwrap_or(unused);
        actix::spawn(async move {
            while let Some(message) = queued.recv().await {
                let _ = sender.send(&message).await;
            }
            // Ending the stream would look like a failure.
            std::future::pending::<()>().await;
        });
        let (actor, silence) = (context.address(), self.silence);
        actix::spawn(async move {
            let error = loop {
                match receiver.receive().await {
                    Ok(message) => actor.do_send(Received(id, message)),
                    Err(error) => break error,
                }
            };
            let how = connection.close_reason().map(|closed| endpoint::departure(closed, silence));
            actor.do_send(Command::Lost(id, how.unwrap_or_else(|| Departure::Unreachable(error.to_string()))));
        });
    }
}

impl Handler<Received> for MembershipActor {
    type Result = ();

    fn handle(&mut self, Received(from, message): Received, context: &mut Context<Self>) {
        match message {
            _ if !self.roster.is_living(from) => {}
            Wire::Lost(id, how) => self.lose(id, how, context),
            Wire::Drained { wave, quiet } => {
                self.roster.report(from, wave, quiet);
                self.coordinate(context);
            }
            Wire::Inquire { inquiry, group, call } => {
                if let Some(node) = self.node.upgrade() {
                    self.send(
                        from,
                        Wire::Answer(inquiry, node.groups.whereabouts(&node.journal, group, call)),
                        context,
                    );
                }
            }
            Wire::Agree(topic, word) => self.agree(context, |agreements| agreements.hear(from, topic, word)),
            Wire::Answer(inquiry, answer) => {
                self.inquiries.get_mut(&inquiry).map(|findings| findings.answers.insert(from, Some(answer)));
            }
            Wire::Costs(costs) => drop(self.events.send(Event::Costs(costs))),
            Wire::Drain { wave } => drop(self.events.send(Event::Drain(wave))),
            Wire::Join(..) | Wire::Watch(_) | Wire::Welcome(_) => tracing::warn!(from = from.0, "an untimely greeting"),
        }
    }
}
