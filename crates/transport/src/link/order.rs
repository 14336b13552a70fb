//! Puts a peer's frames back in order, since those of one priority may take different lanes, or be sent again.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use conga_core::memory::Reservation;
use conga_core::wire::{Header, Priority};
use conga_core::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::Body;
use crate::memory::RankMemory;

/// Credits keep a sender far closer than this.
const MOST_AHEAD: u32 = 1 << 22;

type Early = (Header, Body<'static>, Option<Reservation>);

/// Sequence numbers wrap.
#[inline]
pub(crate) fn is_before(one: u32, other: u32) -> bool {
    (one.wrapping_sub(other) as i32) < 0
}

/// Only the thread that holds the worker admits frames.
#[derive(Default)]
pub(super) struct Order {
    expected: [AtomicU32; 3],
    early: Mutex<FxHashMap<(Priority, u32), Box<Early>>>,
    has_early: AtomicBool,
}

impl Order {
    #[inline]
    pub fn expected(&self, priority: Priority) -> u32 {
        self.expected[priority as usize].load(Relaxed)
    }

    #[inline]
    pub fn has_early(&self) -> bool {
        self.has_early.load(Relaxed)
    }

    /// Counts the next frame. One is read in place only while none is early, so it needs no `release`.
    #[inline]
    pub fn pass(&self, priority: Priority) {
        self.expected[priority as usize].store(self.expected(priority).wrapping_add(1), Relaxed);
    }

    /// Whether this frame is the next. If so, `release` gives any that waited for it; if not, `hold` it.
    #[inline]
    pub fn admit(&self, header: &Header) -> bool {
        let is_next = header.sequence == self.expected(header.priority);
        if is_next {
            self.pass(header.priority);
        }
        is_next
    }

    /// Keeps a frame that is early, and drops one that is a duplicate.
    #[cold]
    pub fn hold(&self, header: &Header, body: &mut Body<'_>, memory: &RankMemory) -> Result<(), Box<Error>> {
        let expected = self.expected(header.priority);
        if is_before(header.sequence, expected) {
            return Ok(());
        } else if header.sequence.wrapping_sub(expected) > MOST_AHEAD {
            return Err(
                Error::malformed(format!("frame {} arrived in place of frame {expected}", header.sequence)).into()
            );
        }
        let (body, charge) = body.take().keep(&memory.queues);
        self.has_early.store(true, Relaxed);
        self.early.lock().insert((header.priority, header.sequence), Box::new((*header, body, charge)));
        Ok(())
    }

    #[inline]
    pub fn release(&self, priority: Priority) -> Option<Box<Early>> {
        if !self.has_early() {
            return None;
        }
        let mut early = self.early.lock();
        let next = early.remove(&(priority, self.expected(priority)))?;
        self.has_early.store(!early.is_empty(), Relaxed);
        self.pass(priority);
        Some(next)
    }

    pub fn clear(&self) {
        self.early.lock().clear();
    }
}
