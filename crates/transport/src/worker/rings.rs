//! The lanes that the worker polls: shared memory, the fabric, and a rank's lane to itself.

use std::sync::Arc;

use conga_core::selection::Lane;
use conga_core::wire::Priority;

use super::PassKind;
use crate::Link;
use crate::lane::{LaneEnd, Reader, Report};

/// A peer counts as streaming after this many reads with nothing sent back to it.
const STREAK: u8 = 3;
/// After each read, a streaming peer's rings are skipped for this many polls, counted over all links. Polling the cache
/// line that it is about to write would stall it on every frame.
pub(super) const REST: usize = 80;
/// Handling this many frames takes long enough that no polls need be skipped afterwards.
const BATCH: usize = 5;

pub(super) struct Polled {
    pub link: Arc<Link>,
    pub lane: Lane,
    pub reader: Box<dyn Reader>,
    report: Report,
    streak: u8,
    rest: usize,
    /// Its last poll found nothing, so the next frame has probably come alone.
    was_empty: bool,
    /// The ring that a replay has taken a piece from since the last read.
    replayed: Option<Priority>,
}

#[derive(Default)]
pub(super) struct Rings {
    all: Vec<Polled>,
    are_armed: bool,
}

impl Rings {
    pub fn add(&mut self, link: Arc<Link>, lane: Lane, reader: Box<dyn Reader>, report: Report) {
        self.all.push(Polled { link, lane, reader, report, streak: 0, rest: 0, was_empty: false, replayed: None });
    }

    /// Removes one of the link's lanes, or all of them, after reading what is left.
    pub fn remove(&mut self, link: &Link, lane: Option<Lane>) {
        let is_meant = |each: &mut Polled| each.link.id == link.id && lane.is_none_or(|lane| lane == each.lane);
        for Polled { mut reader, .. } in self.all.extract_if(.., is_meant) {
            while reader.is_ready() && reader.read(None, true).is_ok() {}
        }
    }

    /// The link's polled lane. It has at most one.
    #[inline(always)]
    pub fn of(&self, link: &Link) -> Option<&Polled> {
        self.all.iter().find(|each| std::ptr::eq(&*each.link, link))
    }

    #[inline(always)]
    pub fn of_mut(&mut self, link: &Link) -> Option<&mut Polled> {
        self.all.iter_mut().find(|each| std::ptr::eq(&*each.link, link))
    }

    /// Asks the peers to wake this rank for their next frame.
    pub fn arm(&mut self) {
        self.are_armed = true;
        self.all.iter().for_each(|each| each.reader.arm());
    }

    /// Undoes `arm`, which saves the peers a system call.
    #[inline(always)]
    pub fn disarm(&mut self) {
        if self.are_armed {
            self.are_armed = false;
            self.all.iter().for_each(|each| each.reader.disarm());
        }
    }

    /// Reads each lane that is ready, and writes what was waiting for room. Returns whether any work was done.
    #[inline]
    pub fn look(&mut self, kind: PassKind) -> bool {
        let (count, mut has_worked, mut faulty) = (self.all.len(), false, None);
        for (index, each) in self.all.iter_mut().enumerate() {
            if each.link.take_sent_hint() {
                (each.streak, each.rest) = (0, 0);
            }
            if each.rest > 0 && kind == PassKind::Spinning {
                each.rest = each.rest.saturating_sub(count);
            } else if each.reader.is_ready() {
                has_worked = true;
                if !each.serve(kind) {
                    faulty = Some(index);
                    break;
                }
            } else {
                each.was_empty = true;
            }
            has_worked |= each.link.pump();
        }
        if let Some(index) = faulty {
            self.all.remove(index);
        }
        has_worked
    }
}

impl Polled {
    #[inline(always)]
    pub fn is_streaming(&self) -> bool {
        self.streak > STREAK && self.lane == Lane::Shm
    }

    #[inline(always)]
    pub fn note_replayed(&mut self, priority: Priority) {
        self.replayed = Some(priority);
        self.streak = if self.link.take_sent_hint() { 0 } else { self.streak.saturating_add(1) };
    }

    /// Returns `false` if the peer broke the protocol.
    #[inline(never)]
    fn serve(&mut self, kind: PassKind) -> bool {
        if self.streak > STREAK {
            self.reader.look_ahead();
        }
        let expects_more = !std::mem::take(&mut self.was_empty) || self.streak > STREAK;
        match self.reader.read(self.replayed.take().filter(|_| kind == PassKind::BetweenReplays), expects_more) {
            Ok(frames) => {
                self.streak = self.streak.saturating_add(1);
                self.rest = if self.streak > STREAK && frames < BATCH { REST } else { 0 };
                true
            }
            Err(error) => {
                (self.report)(LaneEnd::Malformed(error));
                false
            }
        }
    }
}
