//! A client's membership actor.
//!
//! A client has no vote, and takes no part in the ranks' detection of failures. It connects to each rank that it uses,
//! and counts that rank as lost when the connection ends. All of those ranks tell it of newcomers and losses.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use conga_core::membership::{PING_TICKS, TICKS};
use conga_core::wire::{Admission, Loss, Member, Membership as Wire, Profile};
use conga_core::{Departure, NodeId, Result};
use conga_transport::lanes::quic::endpoint;
use conga_transport::{Settings, waits};
use futures::future::{join_all, select_ok};
use parking_lot::Mutex;
use quinn::{Connection, Endpoint};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::channel::{Channel, NOBODY, close};
use super::join::{Welcomed, join};
use super::{Command, Event, Joined, Membership, Received};

enum Visit {
    /// Holds the tasks that wait for the rank's address.
    Dialling(Vec<oneshot::Sender<IpAddr>>),
    Open {
        address: IpAddr,
        connection: Connection,
        outbox: UnboundedSender<Wire>,
        quiet_ticks: Rc<Cell<u32>>,
    },
}

struct ClientActor {
    own: Member,
    members: Vec<Arc<Member>>,
    lost: HashSet<NodeId>,
    visits: HashMap<NodeId, Visit>,
    aliases: Arc<Mutex<HashMap<NodeId, NodeId>>>,
    /// The first is for dialling.
    endpoints: Vec<Endpoint>,
    silence: Option<Duration>,
    events: UnboundedSender<Event>,
}

impl Actor for ClientActor {
    type Context = Context<Self>;
}

pub(super) async fn connect(
    settings: &Settings,
    endpoint: &Endpoint,
    profile: Profile,
    events: UnboundedSender<Event>,
) -> Result<(Membership, Joined)> {
    let spare_cpus = profile.cpus.len().saturating_sub(1) as u32;
    let own = Member { host: u32::MAX, crowding: 1, spare_cpus, ..profile.member.clone() };
    let Welcomed { directory, admission, channel, dialler } = join(settings, endpoint, profile).await?;
    let admission = *admission.expect("a client's welcome has one");
    let (mut context, members) = (Context::new(), directory.members.into_iter().map(Arc::new).collect::<Vec<_>>());
    let membership = Membership::new(NodeId::CLIENT, context.address().recipient(), Arc::default());
    let mut actor = ClientActor {
        own: own.clone(),
        members: members.clone(),
        lost: HashSet::new(),
        visits: HashMap::new(),
        aliases: membership.aliases.clone(),
        endpoints: [endpoint.clone()].into_iter().chain(dialler).collect(),
        silence: settings.silence,
        events,
    };
    actor.open(channel, &admission, &mut context);
    context.run(actor);
    let admission = Some(Box::new(Admission { group: ("client".into(), vec![(NodeId::CLIENT, 0)]), ..admission }));
    Ok((membership, Joined { me: NodeId::CLIENT, members, admission, tracer: None, client: Some(own) }))
}

impl ClientActor {
    fn route(&mut self, id: NodeId, answer: oneshot::Sender<IpAddr>, context: &mut Context<Self>) {
        match self.visits.get_mut(&id) {
            Some(Visit::Open { address, .. }) => drop(answer.send(*address)),
            Some(Visit::Dialling(askers)) => askers.push(answer),
            None if self.lost.contains(&id) => {}
            None => {
                self.visits.insert(id, Visit::Dialling(vec![answer]));
                self.dial(id, context);
            }
        }
    }

    fn dial(&self, id: NodeId, context: &mut Context<Self>) {
        let (member, known) = (self.members[id.index()].clone(), self.members.len() as u32);
        let addresses = member.addresses_for(&self.own, None).into_iter();
        let addresses = addresses.map(|ip| SocketAddr::new(ip, member.membership_port)).collect();
        let visit = Wire::Visit { client: self.own.clone().into(), known, callee: Some(member.exit_watch) };
        let (endpoint, silence) = (self.endpoints[0].clone(), self.silence);
        let dialling = async move {
            let dialled = async {
                let (mut channel, _) =
                    select_ok(Channel::dial(&endpoint, NOBODY, addresses, Some(id)).map(Box::pin)).await?;
                std::io::Result::Ok((channel.request(&visit).await?, channel))
            };
            tokio::select! {
                dialled = dialled => dialled.map_err(|error| endpoint::departure_by(&error)),
                () = waits::ticks(silence, TICKS) => {
                    let port = member.membership_port;
                    Err(Departure::Unreachable(format!("it never answered this client on UDP port {port}")))
                }
            }
        };
        context.spawn(dialling.into_actor(self).map(move |outcome, actor, context| match outcome {
            Ok((Wire::Welcome(directory, Some(admission)), channel)) => {
                actor.admit(NodeId(known), directory.members);
                actor.open(channel, &admission, context);
            }
            Ok(_) => actor.lose(id, Departure::Unreachable("it sent no welcome".into())),
            Err(how) => actor.lose(id, how),
        }));
    }

    fn open(&mut self, channel: Channel, admission: &Admission, context: &mut Context<Self>) {
        let (id, address, connection) = (channel.peer, channel.address(), channel.connection.clone());
        if self.lost.contains(&id) {
            return;
        }
        self.aliases.lock().insert(id, admission.id);
        let ((outbox, queued), quiet_ticks) = (unbounded_channel(), Rc::new(Cell::new(0)));
        let visit = Visit::Open { address, connection, outbox: outbox.clone(), quiet_ticks: quiet_ticks.clone() };
        if let Some(Visit::Dialling(askers)) = self.visits.insert(id, visit) {
            askers.into_iter().for_each(|asker| _ = asker.send(address));
        }
        admission.losses.iter().for_each(|loss| self.hear_of(loss.clone()));
        let (actor, silence) = (context.address(), self.silence);
        actix::spawn(async move {
            let hear = |news| actor.do_send(Received(id, news));
            let how = channel.converse((outbox, queued), (silence, &quiet_ticks), hear).await;
            actor.do_send(Command::Lost(Loss::unproven(id, how)));
        });
    }

    fn admit(&mut self, first: NodeId, members: Vec<Member>) {
        let Some(repeated) = self.members.len().checked_sub(first.index()) else { return };
        for member in members.into_iter().skip(repeated).map(Arc::new) {
            let _ = self.events.send(Event::Admitted(NodeId(self.members.len() as u32), member.clone()));
            self.members.push(member);
        }
    }

    /// The rank that tells of a loss may be the one that is cut off, so without a proof it counts only for a rank that
    /// this client has no connection to.
    fn hear_of(&mut self, Loss { id, how, proof }: Loss) {
        let is_connected = matches!(self.visits.get(&id), Some(Visit::Open { .. }));
        if id.index() < self.members.len() && (proof.is_some() || !(is_connected || how.is_dismissal())) {
            self.lose(id, how);
        }
    }

    fn lose(&mut self, id: NodeId, how: Departure) {
        if let Some(Visit::Open { connection, .. }) = self.visits.remove(&id) {
            close(&connection, &Departure::dismissal(&how));
        }
        if self.lost.insert(id) {
            let _ = self.events.send(Event::Lost(id, how));
        }
    }
}

impl Handler<Command> for ClientActor {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Route(id, answer) => self.route(id, answer, context),
            Command::Lost(Loss { id, how, .. }) | Command::Check(id, how) => self.lose(id, how),
            // The rank is lost unless it answers one more ping.
            Command::Suspect(id) => {
                if let Some(Visit::Open { outbox, quiet_ticks, .. }) = self.visits.get(&id) {
                    quiet_ticks.update(|ticks| ticks.max(TICKS - PING_TICKS));
                    let _ = outbox.send(Wire::Ping);
                }
            }
            Command::Leave(how, gone) => {
                let endpoints = std::mem::take(&mut self.endpoints);
                let closing = async move {
                    join_all(endpoints.iter().map(|each| endpoint::close(each, &how))).await;
                    drop(gone);
                };
                context.wait(closing.into_actor(self).map(|(), _, context| context.stop()));
            }
            // The rest concern the job's own ranks.
            _ => {}
        }
    }
}

impl Handler<Received> for ClientActor {
    type Result = ();

    fn handle(&mut self, Received(_, news): Received, _: &mut Context<Self>) {
        match news {
            Wire::Newcomers(first, members) => self.admit(first, members),
            Wire::Lost(loss) => self.hear_of(loss),
            _ => {}
        }
    }
}
