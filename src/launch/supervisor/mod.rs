//! What the launcher decides: when to start, signal, replace and kill ranks, and what the job's exit code is.
//!
//! It is a state machine with no I/O and no clock. The caller empties `effects` after each call, and keeps one timer.
//!
//! A job only moves forward through the [`JobStage`]s, and may skip some. A failure leads to `Failing`, and the user's
//! signal straight to `Stopping`. From there on, each expiry of the timer moves it to the next stage, so the launcher
//! ends even if a host never answers. `outcome` is set once every host has finished or is lost.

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
pub(super) use outcome::JobOutcome;
use outcome::ProcessExit;

use super::protocol::{FromAgent, FromRank, ToAgent};
use crate::{Error, Result};

/// After a kill, the hosts get this long to confirm it. The last output then gets as long again to be written.
const CONFIRM_TIME: Duration = Duration::from_secs(5);

pub(super) struct JobPlan {
    /// Each host's name and number of ranks.
    pub hosts: Vec<(String, usize)>,
    /// Whether messages name the hosts.
    pub has_hosts: bool,
    pub key: String,
    pub keep_going: bool,
    pub restarts: usize,
    pub grace: Duration,
    pub expected_to_die: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Effect {
    Send(usize, ToAgent),
    Log(String),
    /// Call [`Supervisor::wake`] after this long. It replaces any earlier timer.
    Wake(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum JobStage {
    /// No rank starts until every agent is ready.
    Connecting,
    Running,
    /// A rank has failed, and the others may be about to.
    Failing,
    /// The ranks have been asked to stop, and the grace period runs.
    Stopping,
    /// The agents have been told to send SIGKILL.
    Killed,
    /// The launcher waits only for its output to be written.
    Overdue,
    /// The launcher exits without waiting for its output.
    Abandoned,
}

struct HostState {
    machine: Option<u64>,
    /// It has finished, or is lost.
    is_done: bool,
}

#[derive(Default)]
struct ProcessState {
    host: usize,
    local_rank: u32,
    /// The rank that it was launched as, or for a newcomer, that of the process that it replaces.
    original_rank: u32,
    /// Its number in the job. A newcomer gets one when it joins.
    id: Option<u32>,
    has_joined: bool,
    /// The address at which it admits newcomers, until its main returns.
    address: Option<String>,
    has_ended: bool,
    has_succeeded: bool,
    /// The ranks that it gave up on, by their numbers in the job.
    left_out: Vec<u32>,
    /// Set for a newcomer until it has joined.
    join_request: Option<JoinRequest>,
    /// The launcher killed it because it could no longer join.
    is_withdrawn: bool,
}

#[derive(Clone, Copy)]
struct JoinRequest {
    /// The process that the newcomer replaces.
    dead: u32,
    /// The process that the newcomer asks to admit it.
    sponsor: u32,
}

pub(super) struct Supervisor {
    plan: JobPlan,
    stage: JobStage,
    hosts: Vec<HostState>,
    root: String,
    processes: Vec<ProcessState>,
    /// The processes that failed, in the order in which they ended. One is removed when its replacement has joined.
    failures: Vec<(u32, ProcessExit)>,
    awaiting_replacement: VecDeque<u32>,
    restarts: usize,
    /// Each process that failed, with the number in the job of the rank that it said had failed first.
    blamed: Vec<(u32, u32)>,
    /// The ranks that others had given up on, by their numbers in the job.
    left_out: BTreeSet<u32>,
    /// The ranks that newcomers have replaced, by their numbers in the job.
    replaced: BTreeSet<u32>,
    /// The first signal by which the user asked the job to stop.
    stop: Option<i32>,
    relayed: BTreeSet<i32>,
    /// Set once the agents are told to finish: whether they first wait for processes that are handling a signal.
    finishing: Option<bool>,
    /// The exit code, if the program could not be run.
    unstarted: Option<u8>,
    error: Option<Error>,
    pub outcome: Option<Result<JobOutcome>>,
    pub effects: Vec<Effect>,
}

impl Supervisor {
    pub fn new(plan: JobPlan) -> Self {
        Self {
            stage: JobStage::Connecting,
            hosts: plan.hosts.iter().map(|_| HostState { machine: None, is_done: false }).collect(),
            root: String::new(),
            processes: Vec::new(),
            failures: Vec::new(),
            awaiting_replacement: VecDeque::new(),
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

    /// Whether the launcher should exit even if output is still unwritten.
    pub fn is_abandoned(&self) -> bool {
        self.stage == JobStage::Abandoned
    }

    /// The hosts that have yet to answer before ranks can start.
    pub fn awaited(&self) -> Vec<usize> {
        let is_awaited = |host: &usize| self.stage == JobStage::Connecting && self.hosts[*host].machine.is_none();
        (0..self.hosts.len()).filter(is_awaited).collect()
    }

    /// The hosts that may have ranks running.
    pub fn active(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(|host| self.stage != JobStage::Connecting && !self.hosts[*host].is_done)
    }

    fn running(&self) -> impl Iterator<Item = (u32, &ProcessState)> {
        (0..).zip(&self.processes).filter(|(_, process)| !process.has_ended)
    }

    /// The running processes, except newcomers that have yet to join.
    fn members(&self) -> impl Iterator<Item = (u32, &ProcessState)> {
        self.running().filter(|(_, process)| process.join_request.is_none())
    }

    fn say(&mut self, line: String) {
        self.effects.push(Effect::Log(line));
    }

    fn order_all(&mut self, order: &ToAgent) {
        let orders: Vec<_> = self.active().map(|host| Effect::Send(host, order.clone())).collect();
        self.effects.extend(orders);
    }

    fn enter(&mut self, stage: JobStage, time: Duration) {
        self.stage = stage;
        self.effects.push(Effect::Wake(time));
    }

    fn on(&self, host: usize) -> String {
        if self.plan.has_hosts { format!(" on {}", self.plan.hosts[host].0) } else { String::new() }
    }

    fn who(&self, process: u32) -> String {
        let ProcessState { id, host, .. } = self.processes[process as usize];
        format!("{}{}", id.map_or("a newcomer".into(), |id| format!("rank {id}")), self.on(host))
    }

    pub fn hear(&mut self, host: usize, report: FromAgent) {
        let is_there = |process: &u32| self.processes.get(*process as usize).is_some_and(|each| each.host == host);
        match report {
            _ if self.hosts[host].is_done => return,
            FromAgent::Ready { machine } => {
                self.hosts[host].machine = Some(machine);
                if self.awaited().is_empty() {
                    let on_loopback = self.hosts.iter().all(|each| each.machine == self.hosts[0].machine);
                    self.effects.push(Effect::Send(0, ToAgent::FindRoot { on_loopback }));
                }
            }
            FromAgent::Root(root) if self.stage == JobStage::Connecting => self.start(root),
            FromAgent::Failed(why) => self.lose(host, &why),
            FromAgent::Unstarted(process, code, why) if is_there(&process) => self.unstarted(process, code, &why),
            FromAgent::Noted(process, note) if is_there(&process) => return self.note(process, note),
            FromAgent::WasStopped(process) if is_there(&process) => {
                self.say(format!("{} was left out of the job and is still stopped; killing it", self.who(process)));
            }
            FromAgent::Ended(process, status) if is_there(&process) => {
                self.end(process, ProcessExit::Status(ExitStatus::from_raw(status)));
            }
            FromAgent::Witnessed(death) => self.order_all(&ToAgent::Announce(death)),
            FromAgent::Terminated if self.stop.is_none() => {
                self.say(format!("the agent{} got SIGTERM; stopping the job", self.on(host)));
                self.signal(SIGTERM);
            }
            FromAgent::Finished => self.hosts[host].is_done = true,
            _ => {}
        }
        self.advance();
    }

    fn start(&mut self, root: String) {
        (self.root, self.stage) = (root, JobStage::Running);
        let local_ranks = self.plan.hosts.iter().enumerate();
        let local_ranks: Vec<_> =
            local_ranks.flat_map(|(host, (_, ranks))| (0..*ranks as u32).map(move |at| (host, at))).collect();
        for (original_rank, (host, local_rank)) in (0..).zip(local_ranks) {
            self.spawn(
                ProcessState { host, local_rank, original_rank, id: Some(original_rank), ..ProcessState::default() },
                None,
            );
        }
    }

    fn size(&self) -> usize {
        self.plan.hosts.iter().map(|(_, ranks)| ranks).sum()
    }

    fn spawn(&mut self, new: ProcessState, join: Option<String>) {
        let variables = [
            ("CONGA_RANK", new.original_rank.to_string()),
            ("CONGA_WORLD_SIZE", self.size().to_string()),
            ("CONGA_ROOT", self.root.clone()),
            ("CONGA_KEY", self.plan.key.clone()),
        ];
        let variables = variables.into_iter().chain(join.map(|address| ("CONGA_JOIN", address)));
        let variables = variables.map(|(name, value)| (name.into(), value)).collect();
        let start = ToAgent::Start { process: self.processes.len() as u32, local_rank: new.local_rank, variables };
        self.effects.push(Effect::Send(new.host, start));
        self.processes.push(new);
    }

    fn unstarted(&mut self, process: u32, code: u8, why: &str) {
        let ProcessState { host, join_request, .. } = self.processes[process as usize];
        let problem = if self.plan.has_hosts { format!("{}: {why}", self.plan.hosts[host].0) } else { why.into() };
        if join_request.is_some() {
            self.say(problem);
        } else if self.unstarted.is_none() {
            self.unstarted = Some(code);
            self.say(problem);
            self.kill();
        }
        self.end(process, ProcessExit::Status(ExitStatus::from_raw(i32::from(code) << 8)));
    }

    fn note(&mut self, process: u32, note: FromRank) {
        let noted = &mut self.processes[process as usize];
        match note {
            FromRank::Hello(_) => {}
            FromRank::Joined { id, address, .. } => {
                (noted.id, noted.address, noted.has_joined) = (Some(id), address, true);
                let can_serve = !noted.is_withdrawn && !noted.has_ended;
                if let Some(JoinRequest { dead, .. }) = noted.join_request.take_if(|_| can_serve) {
                    self.failures.retain(|(failed, _)| *failed != dead);
                    self.replaced.extend(self.id(dead));
                    self.say(format!("rank {id} has joined in place of {}", self.who(dead)));
                }
            }
            FromRank::Returned { blamed } => {
                noted.address = None;
                self.blamed.extend(blamed.map(|id| (process, id)));
            }
            FromRank::Left { lost } => {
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
        if self.stage == JobStage::Connecting {
            self.outcome.get_or_insert(Err(Error::System { problem }));
            return self.enter(JobStage::Overdue, CONFIRM_TIME);
        }
        let there: Vec<_> = self.running().filter(|(_, each)| each.host == host).map(|(number, _)| number).collect();
        if there.is_empty() {
            // Its last output may be missing.
            self.error.get_or_insert(Error::System { problem });
        } else {
            self.say(problem);
        }
        for process in there {
            self.end(process, ProcessExit::HostLost);
        }
        self.advance();
    }

    fn end(&mut self, process: u32, ending: ProcessExit) {
        let ended = &mut self.processes[process as usize];
        (ended.has_ended, ended.address) = (true, None);
        let ProcessState { host, has_joined, join_request, is_withdrawn, .. } = *ended;
        if let Some(JoinRequest { dead, .. }) = join_request {
            if is_withdrawn {
                self.awaiting_replacement.push_back(dead);
            } else if self.stage == JobStage::Running && self.members().any(|(_, member)| member.address.is_some()) {
                let what = format!("the newcomer for {} ended with {ending} before it had joined", self.who(dead));
                self.recover(dead, what, true);
            }
        } else if matches!(ending, ProcessExit::Status(status) if status.success()) {
            self.processes[process as usize].has_succeeded = true;
        } else if self.plan.expected_to_die != Some(process as usize) {
            // A rank that the launcher stopped because another had failed does not count as a failure.
            if self.stage <= JobStage::Failing || self.stop.is_some() {
                self.failures.push((process, ending));
            }
            if self.stage == JobStage::Running {
                self.recover(process, format!("{} ended with {ending}", self.who(process)), has_joined);
            }
        }
        if self.awaiting_replacement.contains(&process) || join_request.is_some() {
            // If only a wrapper ended, the rank under it is still running.
            self.effects.push(Effect::Send(host, ToAgent::Kill(process)));
        }
        self.kill_stopped();
    }

    fn advance(&mut self) {
        if self.stage == JobStage::Connecting || self.outcome.is_some() {
            return;
        }
        self.replace();
        if self.finishing.is_none() && self.running().next().is_none() {
            // A relayed signal may have ended only a wrapper, while the program under it is still handling the signal.
            let is_passed_on = |number: &i32| self.relayed.contains(number);
            let fatal = self.failures.iter().filter_map(|(_, ending)| ending.signal()).find(is_passed_on);
            let after = if self.stage == JobStage::Stopping { self.stop.or(Some(SIGTERM)) } else { fatal };
            self.finishing = Some(after.is_some());
            self.order_all(&ToAgent::Finish { after });
            if after.is_some() && self.stage < JobStage::Stopping {
                self.enter(JobStage::Stopping, self.plan.grace);
            }
        }
        if self.active().next().is_none() {
            self.outcome = Some(self.conclude());
        }
    }
}
