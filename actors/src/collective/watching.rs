//! Watches calls that take long. It probes for a mismatch between ranks, reports stalls, and fails calls at their
//! deadlines.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use conga_core::Revocation;
use conga_core::roll_call::{self, Due, EntryProbes, Stall};
use conga_core::wire::Control;
use conga_transport::waits::{Timer, Waits};

use super::engine::Engine;
use super::groups::Turns;
use super::run::Extras;
use super::{Group, Members};
use crate::membership::{Command, Inquiry};

/// The steps that are left until a call's deadline, and the timer for the next one.
pub(super) struct Countdown {
    steps: roll_call::Countdown,
    timer: Timer,
}

impl Countdown {
    pub fn start(waits: &Arc<Waits>, deadline: Duration, alarm: &Waker) -> Self {
        let (steps, time) = roll_call::Countdown::start(deadline);
        Self { steps, timer: ring_after(waits, time, alarm) }
    }
}

fn ring_after(waits: &Arc<Waits>, time: Duration, alarm: &Waker) -> Timer {
    let mut timer = waits.quiet_timer(Some(time));
    if timer.has_expired(waits, alarm) {
        alarm.wake_by_ref();
    }
    timer
}

/// The waker of a group's timers. It has the worker check the deadlines, since nobody may be polling the call's future.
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
        self.drive(|engine| {
            if is_ringing {
                engine.keep_deadlines(&self.services.waits);
            }
        });
    }
}

impl Engine {
    /// `explained` is the latest call whose stall another rank is reporting.
    pub fn tick(&mut self, explained: u64) {
        let Some(run) = self.queue.front() else { return };
        self.ticks += 1;
        let (number, call, stall) = (run.number, run.call, Stall::after(self.ticks, self.members.me));
        if stall == Some(Stall::Probe) {
            for rank in run.partners() {
                self.exchange.pair(rank).control(|group| Control::Probe { group, number, call });
            }
        } else if stall == Some(Stall::Inquire) && explained < number {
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
        let (mut to_probe, mut expired) = (Vec::new(), None);
        for run in &mut self.queue {
            let Some(Extras { countdown: Some(countdown), .. }) = run.extras.as_deref_mut() else { continue };
            if !countdown.timer.has_expired(waits, &self.alarm) {
                continue;
            }
            match countdown.steps.ring() {
                Due::Ask(time) => {
                    countdown.timer = ring_after(waits, time, &self.alarm);
                    to_probe.push(run.number);
                }
                Due::Expire(deadline) => expired = expired.or(Some((run.number, deadline))),
            }
        }
        let me = self.members.me;
        let others = (0..self.members.nodes.len()).filter(|rank| *rank != me);
        for number in EntryProbes::questions(&to_probe) {
            for rank in others.clone() {
                self.exchange.pair(rank).control(|group| Control::EntryProbe { group, number });
            }
        }
        if let Some((number, deadline)) = expired {
            let absent = others.filter(|rank| self.roll_call.is_absent(*rank, number));
            let absent = absent.map(|rank| self.members.nodes[rank].index()).collect();
            self.revoke(number, Revocation::Deadline { deadline, absent });
        }
    }

    pub fn hear_entry_probe(&mut self, from: usize, number: u64) {
        self.exchange.pair(from);
        self.roll_call.asked(from, number);
        self.answer_entry_probes();
        self.warn(from);
    }

    pub fn answer_entry_probes(&mut self) {
        let number = self.calls;
        for rank in self.roll_call.answer(number) {
            self.exchange.pair(rank).control(|group| Control::Present { group, number });
        }
    }
}
