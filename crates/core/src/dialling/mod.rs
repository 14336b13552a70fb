//! Which of a link's lanes to dial, and which of the peer's calls to take. A state machine.
//!
//! A link opens with shared memory if it can, and otherwise with network lanes, but never with both. A network lane
//! that fails is dialled again, by either side. If both dial at once, both keep the lower rank's call.
//!
//! Each lane is *idle*, *dialling*, *answering* the peer's call, *open*, *paused* before the next attempt, or
//! *hopeless*, when it is not dialled again.
//!
//! Every dial, answer and pause has a serial number, and news of one that was abandoned is ignored. A call carries an
//! *epoch*, by which the callee tells a peer that has seen the lane fail from one that merely lost the race to dial.

use std::time::{Duration, Instant};

use crate::selection::Lane;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// The longest pause between attempts while the link has no open lane, and while it has one.
const LONGEST_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// A connection that fails sooner may have met a fault that the next will meet too.
const SHORT_LIFE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Answer with `opened`, `declined` or `failed`. If it `is_cautious`, the path may be dropping long packets.
    Dial { lane: Lane, serial: u64, epoch: u32, is_cautious: bool },
    /// Call `resume` after this time.
    Pause { lane: Lane, serial: u64, time: Duration },
    /// Drop the lane's dial, answer or connection.
    Abandon(Lane),
    /// No lane will ever open.
    GiveUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Idle,
    Paused,
    Dialling,
    Answering,
    Open(Instant),
    Hopeless,
}

#[derive(Debug)]
struct LaneState {
    lane: Lane,
    phase: Phase,
    serial: u64,
    epoch: u32,
    /// How many dials in a row have failed.
    failures: u32,
    /// How many connections in a row have ended within `SHORT_LIFE`.
    short_lives: u32,
}

impl LaneState {
    fn is_near(&self) -> bool {
        !self.lane.capabilities().crosses_hosts
    }
}

#[derive(Debug)]
pub struct Dialler {
    /// The peer is the lower rank, so its call wins if both dial at once.
    yields: bool,
    slots: Vec<LaneState>,
    /// Whether the link is by shared memory, once a call has been taken by either side.
    is_near: Option<bool>,
    is_wanted: bool,
    has_opened: bool,
    has_failed: bool,
    serials: u64,
    pub effects: Vec<Effect>,
}

impl Dialler {
    /// `lanes` are those that both ranks allow, in the order in which to try them.
    pub fn new(yields: bool, lanes: impl IntoIterator<Item = Lane>) -> Self {
        let slot = |lane| LaneState { lane, phase: Phase::Idle, serial: 0, epoch: 0, failures: 0, short_lives: 0 };
        let (slots, (is_wanted, has_opened, has_failed)) = (lanes.into_iter().map(slot).collect(), Default::default());
        Self { yields, slots, is_near: None, is_wanted, has_opened, has_failed, serials: 0, effects: Vec::new() }
    }

    /// This rank has something to send.
    pub fn want(&mut self) {
        self.is_wanted = true;
        if self.slots.iter().all(|slot| matches!(slot.phase, Phase::Idle | Phase::Hopeless)) {
            self.dial_next();
        }
    }

    /// Whether no lane is open, and a network lane has failed or ended.
    pub fn is_cut_off(&self) -> bool {
        self.has_failed && !self.has_lane()
    }

    /// The peer has called. If its call is to be taken, gives the serial number for `opened` or `failed`.
    pub fn called(&mut self, lane: Lane, epoch: u32) -> Option<u64> {
        let index = self.slots.iter().position(|slot| slot.lane == lane)?;
        let (slot, is_first) = (&self.slots[index], self.is_near.is_none());
        let is_rival = |other: &LaneState| other.phase == Phase::Dialling && (is_first || other.lane == lane);
        let is_stale = matches!(slot.phase, Phase::Answering | Phase::Open(_)) && epoch <= slot.epoch;
        if is_stale
            || self.is_near.is_some_and(|is_near| is_near || slot.is_near())
            || (!self.yields && self.slots.iter().any(is_rival))
        {
            return None;
        }
        self.is_near = Some(slot.is_near());
        for other in (0..self.slots.len()).filter(|other| is_first || *other == index) {
            if !matches!(self.slots[other].phase, Phase::Idle | Phase::Hopeless) {
                self.effects.push(Effect::Abandon(self.slots[other].lane));
                self.enter(other, Phase::Idle);
            }
        }
        self.slots[index].epoch = epoch;
        Some(self.enter(index, Phase::Answering))
    }

    /// Returns whether the connection is to be used. Its end is then reported to `ended` under the same number.
    pub fn opened(&mut self, serial: u64, now: Instant) -> bool {
        let Some(index) = self.find(serial) else { return false };
        let slot = &mut self.slots[index];
        let was_dialled = std::mem::replace(&mut slot.phase, Phase::Open(now)) == Phase::Dialling;
        (slot.failures, self.is_near, self.has_opened) = (0, Some(slot.is_near()), true);
        if was_dialled {
            self.dial_all(|phase| phase == Phase::Idle);
        }
        true
    }

    /// The peer prefers its own call.
    pub fn declined(&mut self, serial: u64) {
        if let Some(index) = self.find(serial) {
            self.pause(index, LONGEST_PAUSES[0]);
        }
    }

    /// A failure `is_final` if another attempt would most likely meet it too.
    pub fn failed(&mut self, serial: u64, is_final: bool) {
        let Some(index) = self.find(serial) else { return };
        if self.slots[index].phase == Phase::Answering && !self.has_opened {
            self.enter(index, Phase::Idle);
            self.is_near.take_if(|_| self.slots.iter().all(|slot| slot.phase != Phase::Answering));
            return if self.is_wanted {
                self.want()
            };
        }
        // Shared memory is tried with every peer, so its failure does not show that the peer is cut off.
        self.has_failed |= !self.slots[index].is_near();
        self.slots[index].failures += 1;
        if self.slots[index].is_near() || (is_final && !self.has_opened) {
            self.enter(index, Phase::Hopeless);
        } else {
            self.back_off(index);
        }
        if !self.has_lane() {
            self.dial_next();
        }
    }

    /// A network lane's connection has ended or stalled.
    pub fn ended(&mut self, serial: u64, now: Instant) {
        let Some((index, Phase::Open(since))) = self.find(serial).map(|index| (index, self.slots[index].phase)) else {
            return;
        };
        let slot = &mut self.slots[index];
        slot.short_lives = if now - since < SHORT_LIFE { slot.short_lives + 1 } else { 0 };
        self.effects.push(Effect::Abandon(slot.lane));
        self.has_failed = true;
        self.enter(index, Phase::Hopeless);
        if !self.has_lane() {
            self.dial_all(|phase| matches!(phase, Phase::Idle | Phase::Paused));
        }
        self.back_off(index);
    }

    pub fn resume(&mut self, serial: u64) {
        if let Some(index) = self.find(serial).filter(|index| self.may_use(*index)) {
            self.dial(index);
        }
    }

    fn has_lane(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot.phase, Phase::Open(_)))
    }

    fn find(&self, serial: u64) -> Option<usize> {
        self.slots.iter().position(|slot| slot.serial == serial)
    }

    fn may_use(&self, index: usize) -> bool {
        self.is_near.is_none_or(|is_near| is_near == self.slots[index].is_near())
    }

    fn enter(&mut self, index: usize, phase: Phase) -> u64 {
        self.serials += 1;
        (self.slots[index].phase, self.slots[index].serial) = (phase, self.serials);
        self.serials
    }

    fn dial_next(&mut self) {
        match (0..self.slots.len()).find(|index| self.slots[*index].phase == Phase::Idle && self.may_use(*index)) {
            Some(index) => self.dial(index),
            None if self.slots.iter().all(|slot| slot.phase == Phase::Hopeless) => self.effects.push(Effect::GiveUp),
            None => {}
        }
    }

    fn dial_all(&mut self, is_due: impl Fn(Phase) -> bool) {
        for index in 0..self.slots.len() {
            if is_due(self.slots[index].phase) && self.may_use(index) {
                self.dial(index);
            }
        }
    }

    fn dial(&mut self, index: usize) {
        let serial = self.enter(index, Phase::Dialling);
        let LaneState { lane, epoch, short_lives, .. } = &mut self.slots[index];
        *epoch = epoch.saturating_add(1);
        self.effects.push(Effect::Dial { lane: *lane, serial, epoch: *epoch, is_cautious: *short_lives > 1 });
    }

    /// The higher rank waits longer, so that the two seldom dial at once.
    fn back_off(&mut self, index: usize) {
        let LaneState { failures, short_lives, .. } = self.slots[index];
        let growing = FIRST_PAUSE * ((1 << (failures + short_lives.saturating_sub(1)).min(16)) - 1);
        let time = growing.min(LONGEST_PAUSES[usize::from(self.has_lane())]);
        self.pause(index, if self.yields { time + FIRST_PAUSE } else { time });
    }

    fn pause(&mut self, index: usize, time: Duration) {
        let serial = self.enter(index, Phase::Paused);
        self.effects.push(Effect::Pause { lane: self.slots[index].lane, serial, time });
    }
}

#[cfg(test)]
mod tests;
