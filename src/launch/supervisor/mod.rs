//! What the launcher decides: when to start, signal, replace and kill ranks, and what the job's exit code is.
//!
//! A state machine with no I/O and no clock. The caller empties `effects` after each call, and keeps one timer.

mod outcome;
mod replacing;
mod stopping;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use libc::SIGTERM;
use outcome::Ending;
pub(super) use outcome::Outcome;

use super::protocol::{Note, Order, Report};
use crate::{Error, Result};

/// After a kill, how long the hosts get to confirm it, and then the last output gets to be read.
const CONFIRMING: Duration = Duration::from_secs(5);

pub(super) struct Plan {
    /// Each one's name and number of ranks.
    pub hosts: Vec<(String, usize)>,
    /// Whether messages name the hosts.
    pub has_hosts: bool,
    pub key: String,
    pub keep_going: bool,
    pub restarts: usize,
    pub grace: Duration,
    pub doomed: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Effect {
    Order(usize, Order),
    Say(String),
    /// Call [`Supervisor::wake`] after this long, and not when the last such effect asked.
    Wake(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Stage {
    Connecting,
    Running,
    /// A rank has failed, and the others may be about to.
    Failing,
    /// The ranks have been asked to stop, and the grace period runs.
    Stopping,
    Killed,
    /// Nothing more is waited for but output.
    Overdue,
    Abandoned,
}

struct Host {
    machine: Option<u64>,
    /// It has finished, or is lost.
    is_done: bool,
}

#[derive(Default)]
struct Process {
    host: usize,
    place: u32,
    /// The first rank whose place it has.
    seat: u32,
    /// Its number in the job. A newcomer gets one when it joins.
    id: Option<u32>,
    has_joined: bool,
    /// Where it lets newcomers in, for as long as it may.
    address: Option<String>,
    has_ended: bool,
    has_succeeded: bool,
    /// The ranks that it gave up on, by their numbers in the job.
    left_out: Vec<u32>,
    /// Set for a newcomer until it has joined.
    application: Option<Application>,
    /// The launcher killed it because it could no longer join.
    is_withdrawn: bool,
}

#[derive(Clone, Copy)]
struct Application {
    /// The process that it replaces, and the one that it asks.
    dead: u32,
    sponsor: u32,
}

pub(super) struct Supervisor {
    plan: Plan,
    stage: Stage,
    hosts: Vec<Host>,
    root: String,
    processes: Vec<Process>,
    /// By process, in order. One that a newcomer has made good is taken out.
    failures: Vec<(u32, Ending)>,
    /// Processes that wait to be replaced.
    vacancies: VecDeque<u32>,
    restarts: usize,
    /// Each process that failed, with the number in the job of the rank that it said had failed first.
    blamed: Vec<(u32, u32)>,
    /// By number in the job: those that ranks had given up on, and those that newcomers have replaced.
    left_out: BTreeSet<u32>,
    replaced: BTreeSet<u32>,
    /// The first signal by which the user asked the job to stop.
    stop: Option<i32>,
    relayed: BTreeSet<i32>,
    /// Once the agents are told to finish: whether they wait for what handles a signal.
    finishing: Option<bool>,
    /// The exit code, if the program could not be run.
    unstarted: Option<u8>,
    error: Option<Error>,
    pub outcome: Option<Result<Outcome>>,
    pub effects: Vec<Effect>,
}

impl Supervisor {
    pub fn new(plan: Plan) -> Self {
        Self {
            stage: Stage::Connecting,
            hosts: plan.hosts.iter().map(|_| Host { machine: None, is_done: false }).collect(),
            root: String::new(),
            processes: Vec::new(),
            failures: Vec::new(),
            vacancies: VecDeque::new(),
            restarts: 0,
            blamed: Vec::new(),
            left_out: BTreeSet::new(),
            replaced: BTreeSet::new(),
            stop: None,
            relayed: BTreeSet::new(),
            finishing: None,
            unstarted: None,
            error: None,
            outcome: None,
            effects: Vec::new(),
            plan,
        }
    }

    /// The number that the process has in the job, if it has one yet.
    pub fn id(&self, process: u32) -> Option<u32> {
        self.processes.get(process as usize)?.id
    }

    /// Even output is no longer worth waiting for.
    pub fn is_abandoned(&self) -> bool {
        self.stage == Stage::Abandoned
    }

    /// The hosts that have yet to answer before ranks can start.
    pub fn awaited(&self) -> Vec<usize> {
        let is_awaited = |host: &usize| self.stage == Stage::Connecting && self.hosts[*host].machine.is_none();
        (0..self.hosts.len()).filter(is_awaited).collect()
    }

    /// The hosts that may have ranks running.
    pub fn active(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(|host| self.stage != Stage::Connecting && !self.hosts[*host].is_done)
    }

    fn running(&self) -> impl Iterator<Item = (u32, &Process)> {
        (0..).zip(&self.processes).filter(|(_, process)| !process.has_ended)
    }

    /// Those that run, but for newcomers that have yet to join.
    fn members(&self) -> impl Iterator<Item = (u32, &Process)> {
        self.running().filter(|(_, process)| process.application.is_none())
    }

    fn say(&mut self, line: String) {
        self.effects.push(Effect::Say(line));
    }

    fn order_all(&mut self, order: &Order) {
        let orders: Vec<_> = self.active().map(|host| Effect::Order(host, order.clone())).collect();
        self.effects.extend(orders);
    }

    fn enter(&mut self, stage: Stage, time: Duration) {
        self.stage = stage;
        self.effects.push(Effect::Wake(time));
    }

    fn on(&self, host: usize) -> String {
        if self.plan.has_hosts { format!(" on {}", self.plan.hosts[host].0) } else { String::new() }
    }

    fn who(&self, process: u32) -> String {
        let Process { id, host, .. } = self.processes[process as usize];
        format!("{}{}", id.map_or("a newcomer".into(), |id| format!("rank {id}")), self.on(host))
    }

    pub fn hear(&mut self, host: usize, report: Report) {
        let is_there = |process: &u32| self.processes.get(*process as usize).is_some_and(|each| each.host == host);
        match report {
            _ if self.hosts[host].is_done => return,
            Report::Ready { machine } => {
                self.hosts[host].machine = Some(machine);
                if self.awaited().is_empty() {
                    let on_loopback = self.hosts.iter().all(|each| each.machine == self.hosts[0].machine);
                    self.effects.push(Effect::Order(0, Order::FindRoot { on_loopback }));
                }
            }
            Report::Root(root) if self.stage == Stage::Connecting => self.start(root),
            Report::Failed(why) => self.lose(host, &why),
            Report::Unstarted(process, code, why) if is_there(&process) => self.unstarted(process, code, &why),
            Report::Noted(process, note) if is_there(&process) => return self.note(process, note),
            Report::WasStopped(process) if is_there(&process) => {
                self.say(format!("{} was left out of the job and is still stopped; killing it", self.who(process)));
            }
            Report::Ended(process, status) if is_there(&process) => {
                self.end(process, Ending::Status(ExitStatus::from_raw(status)));
            }
            Report::Witnessed(testimony) => self.order_all(&Order::Announce(testimony)),
            Report::Terminated if self.stop.is_none() => {
                self.say(format!("the agent{} got SIGTERM; stopping the job", self.on(host)));
                self.signal(SIGTERM);
            }
            Report::Finished => self.hosts[host].is_done = true,
            _ => {}
        }
        self.advance();
    }

    fn start(&mut self, root: String) {
        (self.root, self.stage) = (root, Stage::Running);
        let places = self.plan.hosts.iter().enumerate();
        let places: Vec<_> =
            places.flat_map(|(host, (_, ranks))| (0..*ranks as u32).map(move |at| (host, at))).collect();
        for (seat, (host, place)) in (0..).zip(places) {
            self.spawn(Process { host, place, seat, id: Some(seat), ..Process::default() }, None);
        }
    }

    fn size(&self) -> usize {
        self.plan.hosts.iter().map(|(_, ranks)| ranks).sum()
    }

    fn spawn(&mut self, new: Process, join: Option<String>) {
        let variables = [
            ("CONGA_RANK", new.seat.to_string()),
            ("CONGA_WORLD_SIZE", self.size().to_string()),
            ("CONGA_ROOT", self.root.clone()),
            ("CONGA_KEY", self.plan.key.clone()),
        ];
        let variables = variables.into_iter().chain(join.map(|address| ("CONGA_JOIN", address)));
        let variables = variables.map(|(name, value)| (name.into(), value)).collect();
        let start = Order::Start { process: self.processes.len() as u32, place: new.place, variables };
        self.effects.push(Effect::Order(new.host, start));
        self.processes.push(new);
    }

    fn unstarted(&mut self, process: u32, code: u8, why: &str) {
        let Process { host, application, .. } = self.processes[process as usize];
        let problem = if self.plan.has_hosts { format!("{}: {why}", self.plan.hosts[host].0) } else { why.into() };
        if application.is_some() {
            self.say(problem);
        } else if self.unstarted.is_none() {
            self.unstarted = Some(code);
            self.say(problem);
            self.kill();
        }
        self.end(process, Ending::Status(ExitStatus::from_raw(i32::from(code) << 8)));
    }

    fn note(&mut self, process: u32, note: Note) {
        let noted = &mut self.processes[process as usize];
        match note {
            Note::Hello(_) => {}
            Note::Joined { id, address, .. } => {
                (noted.id, noted.address, noted.has_joined) = (Some(id), address, true);
                let can_serve = !noted.is_withdrawn && !noted.has_ended;
                if let Some(Application { dead, .. }) = noted.application.take_if(|_| can_serve) {
                    self.failures.retain(|(failed, _)| *failed != dead);
                    self.replaced.extend(self.id(dead));
                    self.say(format!("rank {id} has joined in place of {}", self.who(dead)));
                }
            }
            Note::Returned { blamed } => {
                noted.address = None;
                self.blamed.extend(blamed.map(|id| (process, id)));
            }
            Note::Left { lost } => {
                self.left_out.extend(&lost);
                noted.left_out = lost;
            }
        }
        self.replace();
    }

    /// The host's agent has failed, or cannot be reached. That says nothing of whether its ranks still run.
    pub fn lose(&mut self, host: usize, why: &str) {
        if std::mem::replace(&mut self.hosts[host].is_done, true) {
            return;
        }
        let name = &self.plan.hosts[host].0;
        let problem = if self.plan.has_hosts { format!("{name}: {why}") } else { why.into() };
        if self.stage == Stage::Connecting {
            self.outcome.get_or_insert(Err(Error::System { problem }));
            return self.enter(Stage::Overdue, CONFIRMING);
        }
        let there: Vec<_> = self.running().filter(|(_, each)| each.host == host).map(|(number, _)| number).collect();
        if there.is_empty() {
            // Its last output may be missing.
            self.error.get_or_insert(Error::System { problem });
        } else {
            self.say(problem);
        }
        for process in there {
            self.end(process, Ending::HostLost);
        }
        self.advance();
    }

    fn end(&mut self, process: u32, ending: Ending) {
        let ended = &mut self.processes[process as usize];
        (ended.has_ended, ended.address) = (true, None);
        let Process { host, has_joined, application, is_withdrawn, .. } = *ended;
        if let Some(Application { dead, .. }) = application {
            if is_withdrawn {
                self.vacancies.push_back(dead);
            } else if self.stage == Stage::Running && self.members().any(|(_, member)| member.address.is_some()) {
                let what = format!("the newcomer for {} ended with {ending} before it had joined", self.who(dead));
                self.recover(dead, what, true);
            }
        } else if matches!(ending, Ending::Status(status) if status.success()) {
            self.processes[process as usize].has_succeeded = true;
        } else if self.plan.doomed != Some(process as usize) {
            // One that the launcher ends because another has failed is no news.
            if self.stage <= Stage::Failing || self.stop.is_some() {
                self.failures.push((process, ending));
            }
            if self.stage == Stage::Running {
                self.recover(process, format!("{} ended with {ending}", self.who(process)), has_joined);
            }
        }
        if self.vacancies.contains(&process) || application.is_some() {
            // It may have been only a wrapper that ended.
            self.effects.push(Effect::Order(host, Order::Kill(process)));
        }
        self.kill_stopped();
    }

    fn advance(&mut self) {
        if self.stage == Stage::Connecting || self.outcome.is_some() {
            return;
        }
        self.replace();
        if self.finishing.is_none() && self.running().next().is_none() {
            // If a signal ended a rank's first process, that may have been a wrapper.
            let is_passed_on = |number: &i32| self.relayed.contains(number);
            let fatal = self.failures.iter().filter_map(|(_, ending)| ending.signal()).find(is_passed_on);
            let after = if self.stage == Stage::Stopping { self.stop.or(Some(SIGTERM)) } else { fatal };
            self.finishing = Some(after.is_some());
            self.order_all(&Order::Finish { after });
            if after.is_some() && self.stage < Stage::Stopping {
                self.enter(Stage::Stopping, self.plan.grace);
            }
        }
        if self.active().next().is_none() {
            self.outcome = Some(self.conclude());
        }
    }
}
