//! The engine takes a group's calls from their start to their results.
//!
//! A call is *queued*, then *started* once it has channels and scratch memory, and then *resolved*, when its result
//! waits for its future. The oldest call in the queue *leads*. Between hosts, later ones may be
//! [pipelined](super::pipelining) behind it.
//!
//! - Calls succeed in the order in which they were made.
//! - A failure [revokes](super::revoking) the group, which fails that call and all later ones.
//! - A started call that fails keeps its memory until no GPU or peer can write to it.
//!
//! The engine lies behind its group's lock, which is taken before any link's.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use conga_core::ledger::Ledger;
use conga_core::pending::{Closed, Pending};
use conga_core::revoking::RevocationState;
use conga_core::roll_call::EntryProbes;
use conga_core::{Error, Result, Revocation, Signature};
use conga_transport::clock;

use super::attempt::Replays;
use super::channel::Channels;
use super::exchange::Exchange;
use super::on_device::Finished;
use super::pipelining::Allowance;
use super::planner::Planner;
use super::run::{Backend, Extras, Progress, Run};
use super::watching::Countdown;
use super::{FollowUp, Group, Members, Options, Request};
use crate::services::Services;
use crate::trace::What;

/// The run is boxed because it is moved several times in a call that takes under a microsecond.
pub(super) type Outcome = Result<Box<Run>, Box<Error>>;

pub(super) struct Engine {
    pub members: Arc<Members>,
    pub exchange: Exchange,
    pub planner: Planner,
    /// The number of the latest call.
    pub calls: u64,
    /// The number of the call that leads, or led last.
    pub current: u64,
    pub queue: VecDeque<Box<Run>>,
    pub spare_channels: Channels,
    /// The calls whose futures exist, by number. The flag is set if the call has a [`FollowUp`], which takes the next
    /// number.
    pending: Pending<Outcome, bool>,
    /// What the calls' timers wake.
    pub alarm: Waker,
    pub ledger: Ledger,
    pub replays: Replays,
    pub ending: RevocationState,
    /// Failed calls, kept while the device uses their memory or a living peer may write to it.
    pub failed_runs: VecDeque<Box<Run>>,
    /// For how many ticks the leading call has run.
    pub ticks: u32,
    pub roll_call: EntryProbes,
}

impl Engine {
    pub fn new(services: Arc<Services>, group: Weak<Group>, members: Arc<Members>, alarm: Waker) -> Self {
        let (exchange, planner) = (Exchange::new(services, members.clone()), Planner::new(group, members.clone()));
        let (queue, spare_channels, pending, ledger, ending, failed_runs, roll_call) = Default::default();
        Self {
            members,
            exchange,
            planner,
            calls: 0,
            current: 0,
            queue,
            spare_channels,
            pending,
            alarm,
            ledger,
            replays: Replays::default(),
            ending,
            failed_runs,
            ticks: 0,
            roll_call,
        }
    }

    /// Queues a call, and returns its number.
    pub fn call(
        &mut self,
        services: &Services,
        call: Signature,
        request: Result<Request>,
        options: &Options,
        follow_up: Option<FollowUp>,
    ) -> Result<u64> {
        let first = self.calls + 1;
        self.calls = first + u64::from(follow_up.is_some());
        if let Some(error) = self.failure(first, &call) {
            return Err(error);
        }
        if self.roll_call.owes_answers() {
            self.answer_entry_probes();
        }
        // If the user chose an algorithm, it applies only to the follow-up, which moves the user's data.
        let plain = follow_up.is_some().then(|| Options { algorithm: None, ..options.clone() });
        let run = request
            .and_then(|request| self.planner.run(services, first, call, request, plain.as_ref().unwrap_or(options)));
        let mut run = run.inspect_err(|error| self.fail(first, error.clone()))?;
        self.pending.open(first, follow_up.is_some());
        if follow_up.is_some() || options.deadline.is_some() {
            let countdown = options.deadline.map(|deadline| Countdown::start(&services.waits, deadline, &self.alarm));
            run.extras = Some(Box::new(Extras { follow_up, options: options.clone(), countdown }));
        }
        self.queue.push_back(run);
        Ok(first)
    }

    /// Runs the queued calls as far as they can go. Returns whether it paused with more to do.
    ///
    /// `in_lane` is the body of a piece that has just arrived, and has not been copied out of its lane.
    #[inline(never)]
    pub fn advance(&mut self, in_lane: &[u8]) -> bool {
        while let Some(number) = self.queue.front().map(|run| run.number) {
            if self.current != number && !self.begin() {
                continue;
            }
            match self.queue[0].advance(Allowance::ALL, &mut self.exchange, in_lane) {
                Ok(Progress::Waiting) => return self.queue.len() > 1 && self.advance_followers(in_lane),
                Ok(Progress::Paused) => return true,
                Ok(Progress::Finished) => {
                    let mut run = self.queue.pop_front().expect("it is at the front");
                    self.trace_end(&run, None);
                    self.spare_channels = std::mem::take(&mut run.channels);
                    match run.extras.as_mut().and_then(|extras| extras.follow_up.take()) {
                        Some(follow_up) => self.queue_sequel(*run, follow_up),
                        None => self.resolve(number, Ok(run)),
                    }
                }
                Err(error) => self.fail(number, error),
            }
        }
        self.clean_up();
        false
    }

    /// Lets the call at the front lead. Returns `false` if that failed it.
    #[inline]
    pub fn begin(&mut self) -> bool {
        let run = &mut self.queue[0];
        let number = run.number;
        (self.current, self.ticks) = (number, 0);
        if let Some(tracer) = &run.tracer {
            let (group, Signature { collective, count, .. }) = (self.members.title(), run.call);
            tracer.record(clock(), What::Began { group, collective, number, count });
        }
        run.has_started() || self.start(0)
    }

    /// Starts the call at that place in the queue. Returns `false` if that failed it.
    #[inline]
    pub fn start(&mut self, place: usize) -> bool {
        let run = &mut self.queue[place];
        let number = run.number;
        self.ledger.advance(number);
        if let Err(cause) = self.ledger.observe(number, self.members.my_node(), run.call) {
            self.revoke(number, cause);
            return false;
        }
        run.start(&mut self.spare_channels).map_err(|error| self.fail(number, error)).is_ok()
    }

    #[inline]
    pub fn trace_end(&self, run: &Run, failure: Option<&Error>) {
        if let Some(tracer) = &run.tracer {
            tracer.record(clock(), What::Ended { group: self.members.title(), failure: failure.map(Error::to_string) });
        }
    }

    #[cold]
    fn queue_sequel(&mut self, mut first: Run, follow_up: FollowUp) {
        let (number, (call, request)) = (first.number + 1, follow_up(&mut first.operands));
        if let Some(error) = self.failure(number, &call) {
            return self.resolve(number, Err(error.into()));
        }
        let (services, extras) = (self.exchange.services.clone(), first.extras.expect("it held the follow-up"));
        match request.and_then(|request| self.planner.run(&services, number, call, request, &extras.options)) {
            Ok(run) => self.queue.push_front(Box::new(Run { extras: Some(extras), ..*run })),
            Err(error) => self.fail(number, error),
        }
    }

    #[inline]
    pub fn resolve(&mut self, number: u64, outcome: Outcome) {
        let is_sequel = self.pending.waiting(number.wrapping_sub(1)).is_some_and(|has_sequel| *has_sequel);
        self.pending.resolve(number - u64::from(is_sequel), outcome);
    }

    #[inline]
    pub fn has_ended(&self, number: u64) -> bool {
        self.pending.outcome(number).is_some()
    }

    #[inline]
    pub fn poll(&mut self, number: u64, waker: &Waker) -> Poll<Outcome> {
        self.pending.poll(number, waker)
    }

    /// The call's future was dropped.
    pub fn cancel(&mut self, number: u64) {
        if let Some(Closed::Waiting(_)) = self.pending.close(number) {
            self.revoke(number, Revocation::Cancelled { rank: self.members.my_node(), number });
        }
    }

    /// Revokes the group if `rank` made a different call under this number than the other ranks did.
    #[inline]
    pub fn compare_call(&mut self, rank: usize, number: u64, call: Signature) {
        if let Err(cause) = self.ledger.observe(number, self.members.nodes[rank].index(), call) {
            self.revoke(number, cause);
        }
        self.warn(rank);
    }

    pub fn task_finished(&mut self, index: usize, is_fold: bool, result: Result<Finished>) {
        // Calls on a GPU are never pipelined, so the task belongs to the failed call if there is one, and else to the
        // leader.
        let has_failed = !self.failed_runs.is_empty();
        let Some(run) = self.failed_runs.front_mut().or(self.queue.front_mut()) else { return };
        let Run { backend: Backend::Device(device), channels, .. } = &mut **run else { return };
        device.tasks -= 1;
        if is_fold {
            channels[index].folded(&mut self.exchange);
        }
        match result {
            _ if has_failed => {}
            Ok(Finished::Scratch(scratch)) => device.scratch = scratch,
            Ok(Finished::Staging(staging)) => device.prepared(staging),
            Ok(Finished::Exported(export)) => run.exported(index, &mut self.exchange, export),
            Ok(Finished::Folded) => {}
            Ok(Finished::Revoked) => run.has_read_revoked_loan = true,
            Err(error) => self.fail(self.current, error),
        }
    }
}
