//! Calls that take long: they may hide a mismatch, or run into their deadline.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use conga_core::Revocation;
use conga_core::wire::Control;

use super::engine::Engine;
use super::groups::Turns;
use super::run::Rare;
use super::{Group, Members};
use crate::membership::{Command, Inquiry};
use conga_transport::waits::{Timer, Waits};

/// Ticks after which a waiting call shows its signature, and after which it is logged.
const SHORT_WAIT: u32 = 2;
const LONG_WAIT: u32 = 100;
/// Later ranks wait more ticks, so that few ask everyone about one stall.
const STAGGER: u32 = 3;
/// How long before a deadline the members are asked whether they are in the call.
const ROLL_TIME: Duration = Duration::from_millis(300);
/// The least that their answers are waited for.
const ANSWER_TIME: Duration = Duration::from_millis(100);

/// A call's way to its deadline. The members are asked shortly before it, so that the error can say who was absent.
pub(super) struct Countdown {
    timer: Timer,
    /// The time between asking and failing, until the members have been asked.
    after_roll: Option<Duration>,
}

impl Countdown {
    pub fn start(waits: &Arc<Waits>, deadline: Duration, alarm: &Waker) -> Self {
        let after_roll = Some(deadline.clamp(ANSWER_TIME, ROLL_TIME));
        Self { timer: ring_after(waits, deadline.saturating_sub(ROLL_TIME), alarm), after_roll }
    }
}

fn ring_after(waits: &Arc<Waits>, time: Duration, alarm: &Waker) -> Timer {
    let mut timer = waits.quiet_timer(Some(time));
    if timer.has_expired(waits, alarm) {
        alarm.wake_by_ref();
    }
    timer
}

/// What a group's timers wake. The worker then keeps the deadlines, since the call's future may not be polled.
pub(super) struct Alarm {
    group: Weak<Group>,
    turns: Arc<Turns>,
    is_ringing: AtomicBool,
}

impl Alarm {
    pub fn new(group: Weak<Group>, turns: Arc<Turns>) -> Arc<Self> {
        Arc::new(Self { group, turns, is_ringing: false.into() })
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.is_ringing.store(true, SeqCst);
        self.turns.add(&self.group);
    }
}

impl Group {
    pub(super) fn take_turn(&self) {
        let is_ringing = self.alarm.is_ringing.swap(false, SeqCst);
        self.drive(|engine| is_ringing.then(|| engine.keep_deadlines(&self.services.waits)));
    }
}

impl Engine {
    /// `explained` is the latest call whose stall another rank is reporting.
    pub fn tick(&mut self, explained: u64) {
        let Some(run) = self.queue.front() else { return };
        self.ticks += 1;
        let (number, call) = (run.number, run.call);
        if self.ticks == SHORT_WAIT {
            // Ranks that disagree may all sit waiting.
            for rank in run.partners() {
                self.exchange.pair(rank).control(|group| Control::Probe { group, number, call });
            }
        } else if self.ticks == LONG_WAIT + STAGGER * (self.members.me + 1).ilog2() && explained < number {
            let Members { name, me, nodes, .. } = &*self.members;
            let stall =
                format!("rank {} has been in {} #{number} on group {name:?} for 10 s", nodes[*me].0, call.collective);
            let members =
                (0..nodes.len()).filter(|rank| rank != me).map(|rank| (nodes[rank], self.members.id_at(rank)));
            self.exchange.services.membership.command(Command::Inquire(Inquiry {
                stall,
                call: number,
                members: members.collect(),
            }));
        }
    }

    fn keep_deadlines(&mut self, waits: &Arc<Waits>) {
        let (mut rolls, mut expired) = (Vec::new(), None);
        for run in &mut self.queue {
            let Some(Rare { countdown: Some(countdown), options, .. }) = run.rare.as_deref_mut() else { continue };
            if !countdown.timer.has_expired(waits, &self.alarm) {
                continue;
            }
            if let Some(time) = countdown.after_roll.take() {
                countdown.timer = ring_after(waits, time, &self.alarm);
                rolls.push(run.number);
            } else {
                expired = expired.or(options.deadline.map(|deadline| (run.number, deadline)));
            }
        }
        let others = (0..self.members.nodes.len()).filter({
            let me = self.members.me;
            move |rank| *rank != me
        });
        // An answer gives the latest call that was entered, so the first and the last stand for those between.
        for (&number, rank) in rolls
            .first()
            .into_iter()
            .chain(rolls.iter().skip(1).last())
            .flat_map(|each| others.clone().map(move |rank| (each, rank)))
        {
            self.exchange.pair(rank).control(|group| Control::EntryProbe { group, number });
        }
        if let Some((number, deadline)) = expired {
            let absent = others.filter(|rank| self.exchange.known(*rank).is_none_or(|pair| pair.entered < number));
            let absent = absent.map(|rank| self.members.nodes[rank].index()).collect();
            self.revoke(number, Revocation::Deadline { deadline, absent });
        }
    }

    pub fn answer_roll(&mut self, from: usize, number: u64) {
        self.exchange.pair(from);
        self.rolls.push((from, number));
        self.answer_rolls();
        self.warn(from);
    }

    pub fn answer_rolls(&mut self) {
        let number = self.calls;
        for (rank, _) in self.rolls.extract_if(.., |(_, awaited)| *awaited <= number) {
            self.exchange.pair(rank).control(|group| Control::Present { group, number });
        }
    }
}
