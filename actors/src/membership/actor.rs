//! The membership actor. It feeds messages and ticks to the [`Roster`], and carries out the roster's effects on a
//! [`MembershipNetwork`].
//!
//! An agreement may *outvote* ranks, by going on without them. If this rank then dies, the proof of its death must name
//! those ranks. Otherwise they would leave its vote out of their count, and might find a majority of their own. So no
//! message or outcome of an agreement leaves this actor until the outvoted ranks are recorded.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use conga_core::agreement::{Agreements, Outcome, Topic};
use conga_core::membership::{Effect, Roster, Ticker};
use conga_core::wire::{Admission, Directory, Loss, Member, Membership as Wire};
use conga_core::{Departure, NodeId};
use conga_transport::Settings;
use conga_transport::waits::now;
use futures::future::LocalBoxFuture;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::channel::Channel;
use super::clients::Clients;
use super::inquiry::{ANSWER_TIME, Findings};
use super::reporting::Reporter;
use super::{Command, Event, Inquiry, Joined, Locator};
use crate::trace::Timeline;

/// How long to wait, after a connection has ended, for a neighbour's proof of death or for a goodbye that took another
/// route. The higher of the two ranks waits twice as long, so that after a reset the other ranks hear of one loss, and
/// not of two.
const CHECK_TIME: Duration = Duration::from_millis(500);
/// Replaces `CHECK_TIME` under a launcher, whose proof has further to go: from the rank's host to the launcher's, and
/// from there to this one.
const WITNESSED_CHECK_TIME: Duration = Duration::from_millis(1500);

/// The connections to other ranks' membership actors, real or simulated. What arrives is sent to this actor as
/// [`Received`], and the end of a connection as [`Command::Lost`] or [`Command::Check`].
pub(crate) trait MembershipNetwork {
    fn send(&self, to: NodeId, message: Wire);

    fn route(&self, to: NodeId, answer: oneshot::Sender<IpAddr>);

    /// Watches the process of a rank on this host, and reports its end with the proof.
    fn watch_exit(&self, id: NodeId);

    /// Makes sure that any proof of this rank's end names the `outvoted`. If it cannot yet, it returns `false`, and
    /// sends [`Command::Retry`] later.
    fn record(&self, outvoted: &BTreeSet<NodeId>) -> bool;

    /// Adds the next member.
    fn admit(&self, member: Arc<Member>);

    /// Lets a new member in, if this is the rank that it asked.
    fn welcome(&self, id: NodeId, exit_watch: u128, welcome: &dyn Fn() -> Wire);

    /// Tells a rank that it is given up on, now and whenever it calls.
    fn dismiss(&self, id: NodeId, how: &Departure);

    /// Says goodbye and closes every connection. `culprit` is the first rank that this one lost.
    fn close(&self, how: Departure, culprit: Option<Loss>, outvoted: Vec<NodeId>) -> LocalBoxFuture<'static, ()>;
}

pub(crate) struct MembershipActor {
    pub(super) me: NodeId,
    pub(super) roster: Roster,
    /// `None` in a world of one that nothing can join.
    network: Option<Box<dyn MembershipNetwork>>,
    silence: Option<Duration>,
    check_time: Duration,
    events: UnboundedSender<Event>,
    locator: Option<Locator>,
    /// Ranks that refused a dial, each with the timer that declares it lost unless it is heard from.
    suspects: HashMap<NodeId, SpawnHandle>,
    inquiries: HashMap<u64, Findings>,
    /// How many outvoted ranks are recorded, and how many members there were then.
    recorded: (usize, usize),
    /// The agreements' messages and outcomes that wait until the outvoted ranks are recorded.
    held: Vec<Effect>,
    pub(super) voters: HashMap<Topic, oneshot::Sender<Outcome>>,
    pub(super) reporter: Option<Reporter>,
    clients: Clients,
}

pub(crate) struct Received(pub NodeId, pub Wire);

/// A client has connected. It already knows of the first `known` members.
pub(super) struct Visited {
    pub channel: Channel,
    pub known: usize,
}

messages!(Command, Received, Visited);

impl Actor for MembershipActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        if let Some(silence) = self.silence.filter(|_| self.network.is_some()) {
            Self::keep_time(Ticker::new(silence, now()), context);
        }
        self.begin_reports(context);
        self.drive(|_| ());
    }
}

impl MembershipActor {
    pub fn new(
        settings: &Settings,
        Joined { me, members, admission, tracer, .. }: &Joined,
        network: Option<Box<dyn MembershipNetwork>>,
        timeline: Option<Timeline>,
        events: UnboundedSender<Event>,
    ) -> Self {
        let (founders, losses) = match admission {
            Some(admission) => (admission.founders as usize, admission.losses.clone()),
            None => (members.len(), Vec::new()),
        };
        let shares_clock = members[me.index()].host == 0;
        Self {
            me: *me,
            roster: Roster::new(*me, (members.clone(), founders), losses, settings.silence)
                .with_linger(settings.linger),
            network,
            silence: settings.silence,
            check_time: if settings.witness.is_some() { WITNESSED_CHECK_TIME } else { CHECK_TIME },
            events,
            locator: None,
            suspects: HashMap::new(),
            inquiries: HashMap::new(),
            recorded: (0, 0),
            held: Vec::new(),
            voters: HashMap::new(),
            reporter: tracer.clone().map(|tracer| Reporter::new(*me, tracer, timeline, shares_clock)),
            clients: Clients::default(),
        }
    }

    /// Changes the roster, and does what it then asks for.
    pub(super) fn drive<R>(&mut self, change: impl FnOnce(&mut Roster) -> R) -> R {
        let result = change(&mut self.roster);
        // Newcomers are added before `record` runs, because one that is a neighbour needs the record too.
        for effect in &self.roster.effects {
            match (effect, &self.network) {
                (Effect::Admitted(id, member), Some(network)) => {
                    network.admit(member.clone());
                    self.clients.inform(|| Wire::Newcomers(*id, vec![Member::clone(member)]));
                }
                (Effect::Lost(id, _) | Effect::Proven(id, _), _) => {
                    let loss = || self.roster.losses().iter().rfind(|loss| loss.id == *id).cloned();
                    self.clients.inform(|| Wire::Lost(loss().expect("the roster has struck it")));
                }
                _ => {}
            }
        }
        let is_recorded = self.record();
        for effect in std::mem::take(&mut self.held).into_iter().chain(std::mem::take(&mut self.roster.effects)) {
            let event = match (effect, &self.network) {
                (effect @ (Effect::Send(_, Wire::Agree(..)) | Effect::Agreed(..)), _) if !is_recorded => {
                    self.held.push(effect);
                    continue;
                }
                (Effect::Send(to, message), Some(network)) => {
                    network.send(to, message);
                    continue;
                }
                (Effect::WatchExit(id), Some(network)) => {
                    network.watch_exit(id);
                    continue;
                }
                (Effect::Agreed(topic, outcome), _) => {
                    if let Some(voter) = self.voters.remove(&topic) {
                        let _ = voter.send(outcome);
                    }
                    continue;
                }
                (Effect::Admitted(id, member), _) => Event::Admitted(id, member),
                (Effect::Lost(id, how), Some(network)) => {
                    network.dismiss(id, &how);
                    Event::Lost(id, how)
                }
                (Effect::Proven(id, _), _) => Event::Proven(id),
                (Effect::AdmissionBegun(round), _) => Event::AdmissionBegun(round),
                (Effect::Drain(wave), _) => Event::Drain(wave),
                (Effect::Done, _) => Event::Done,
                (_, None) => continue,
            };
            let _ = self.events.send(event);
        }
        result
    }

    fn keep_time(mut ticker: Ticker, context: &mut Context<Self>) {
        context.run_later(ticker.interval(), move |actor, context| {
            if ticker.advance(now()) {
                actor.drive(|roster| roster.tick(now()));
            }
            Self::keep_time(ticker, context);
        });
    }

    fn record(&mut self) -> bool {
        let outvoted = self.roster.agreements().outvoted();
        let wanted = (outvoted.len(), self.roster.members().0.len());
        if outvoted.is_empty() || self.recorded == wanted {
            return true;
        }
        let Some(network) = &self.network else { return false };
        let is_recorded = network.record(outvoted);
        if is_recorded {
            self.recorded = wanted;
        }
        is_recorded
    }

    fn check(&mut self, id: NodeId, how: Departure, context: &mut Context<Self>) {
        let is_certain = how == Departure::Left || how.is_dismissal();
        let lose = move |actor: &mut Self| actor.drive(|roster| roster.lose(Loss::unproven(id, how), now()));
        if is_certain {
            return lose(self);
        }
        self.drive(|roster| roster.check(id));
        context.run_later(self.check_time(id), |actor, _| lose(actor));
    }

    fn suspect(&mut self, id: NodeId, context: &mut Context<Self>) {
        if self.suspects.contains_key(&id) {
            return;
        }
        self.drive(|roster| roster.check(id));
        let timer = context.run_later(self.check_time(id), move |actor, _| {
            actor.suspects.remove(&id);
            actor.drive(|roster| roster.lose(Loss::unproven(id, Departure::hung_up()), now()));
        });
        self.suspects.insert(id, timer);
    }

    fn check_time(&self, id: NodeId) -> Duration {
        let time = self.silence.map_or(self.check_time, |silence| self.check_time.min(silence / 2));
        if self.me < id { time } else { 2 * time }
    }

    fn inquire(&mut self, Inquiry { stall, call, members }: Inquiry, context: &mut Context<Self>) {
        let (inquiry, answers) =
            (conga_transport::random() as u64, members.iter().map(|(id, _)| (*id, None)).collect());
        self.inquiries.insert(inquiry, Findings { stall, answers });
        for (id, group) in members {
            self.drive(|roster| roster.send(id, Wire::Inquire { inquiry, group, call }));
        }
        context.run_later(ANSWER_TIME, move |actor, _| {
            if let Some(findings) = actor.inquiries.remove(&inquiry) {
                alert!("{}", findings.report());
            }
        });
    }

    fn admit(&mut self, newcomers: Vec<Member>, admission: Admission) {
        let (Some(network), (known, founders)) = (&self.network, self.roster.members()) else { return };
        let first = admission.id;
        for id in (first.0..).take(newcomers.len()).map(NodeId) {
            network.welcome(id, newcomers[id.index() - first.index()].exit_watch, &|| {
                let old = known[..first.index()].iter().map(|member| Member::clone(member));
                let directory =
                    Directory { members: old.chain(newcomers.clone()).collect(), is_traced: self.reporter.is_some() };
                let losses = self.roster.losses().to_vec();
                Wire::Welcome(
                    directory,
                    Some(Box::new(Admission { id, founders: founders as u32, losses, ..admission.clone() })),
                )
            });
        }
        self.drive(|roster| roster.admit(first, newcomers, now()));
    }

    fn leave(&mut self, how: Departure, gone: oneshot::Sender<()>, context: &mut Context<Self>) {
        let (last_report, network) = (self.end_reports(&how), self.network.take());
        let culprit = self.roster.losses().first().filter(|loss| !loss.how.is_dismissal()).cloned();
        let outvoted = self.roster.agreements().outvoted().iter().copied().collect();
        let close = async move {
            last_report.await;
            if let Some(network) = network {
                network.close(how, culprit, outvoted).await;
            }
            drop(gone);
        };
        context.wait(close.into_actor(self).map(|(), _, context| context.stop()));
    }
}

impl Handler<Command> for MembershipActor {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Lost(Loss { id, how, .. }) | Command::Check(id, how) if id.is_client() => {
                if self.clients.dismiss(id, &how) {
                    let _ = self.events.send(Event::Lost(id, how));
                }
            }
            Command::AdmissionRound(round) => self.drive(|roster| roster.knock(round)),
            Command::Crash => drop(Arbiter::current().stop()),
            Command::Route(id, answer) => {
                self.drive(|roster| roster.link(id));
                if let Some(network) = &self.network {
                    network.route(id, answer);
                }
            }
            Command::SetLocator(locator) => self.locator = Some(locator),
            Command::Agree(entry) => self.enter(entry, context),
            Command::Admit(id, newcomers, group, costs) => {
                self.admit(newcomers, Admission { id, founders: 0, losses: Vec::new(), group, costs: *costs });
            }
            Command::Retire => self.drive(|roster| roster.agree(Agreements::leave)),
            Command::Inquire(inquiry) => self.inquire(inquiry, context),
            Command::Publish(costs) => self.drive(|roster| roster.announce(&Wire::Costs(costs))),
            Command::Lost(loss) => self.drive(|roster| roster.lose(loss, now())),
            Command::Witnessed(exit_watch, loss) => {
                if self.roster.members().0.get(loss.id.index()).is_some_and(|member| member.exit_watch == exit_watch) {
                    self.drive(|roster| roster.lose(loss, now()));
                }
            }
            Command::Check(id, how) => self.check(id, how, context),
            Command::Suspect(id) => self.suspect(id, context),
            Command::Retry => self.drive(|_| ()),
            Command::Drained { wave, quiet } => {
                self.report(true);
                self.drive(|roster| roster.drained(wave, quiet, now()));
            }
            Command::Leave(how, gone) => self.leave(how, gone, context),
        }
    }
}

impl Handler<Visited> for MembershipActor {
    type Result = ();

    fn handle(&mut self, Visited { channel, known }: Visited, context: &mut Context<Self>) {
        let (members, founders) = self.roster.members();
        let members = members.iter().skip(known).map(|member| Member::clone(member)).collect();
        let (losses, (group, costs)) = (self.roster.losses().to_vec(), Default::default());
        let welcome = |id| {
            let admission = Admission { id, founders: founders as u32, losses, group, costs };
            Wire::Welcome(Directory { members, is_traced: false }, Some(Box::new(admission)))
        };
        if let Some(id) = self.clients.serve(channel, welcome, (self.silence, context.address().recipient())) {
            let _ = self.events.send(Event::Client(id));
        }
    }
}

impl Handler<Received> for MembershipActor {
    type Result = ();

    fn handle(&mut self, Received(from, message): Received, context: &mut Context<Self>) {
        if let Some(timer) = self.suspects.remove(&from) {
            context.cancel_future(timer);
        }
        match self.drive(|roster| roster.hear(from, message, now())) {
            None => {}
            Some(Wire::Inquire { inquiry, group, call }) => {
                if let Some(whereabouts) = self.locator.as_ref().and_then(|locate| locate(group, call)) {
                    self.drive(|roster| roster.send(from, Wire::Answer(inquiry, whereabouts)));
                }
            }
            Some(Wire::Answer(inquiry, answer)) => {
                if let Some(findings) = self.inquiries.get_mut(&inquiry) {
                    findings.answers.insert(from, Some(answer));
                }
            }
            Some(Wire::Costs(costs)) => drop(self.events.send(Event::Costs(costs))),
            Some(Wire::Clock(asked, answered)) => self.compare_clocks(from, asked, answered),
            Some(Wire::Trace(events)) => {
                if let Some(reporter) = &self.reporter {
                    reporter.write(&events);
                }
            }
            Some(_) => tracing::warn!(from = from.0, "an untimely greeting"),
        }
    }
}
