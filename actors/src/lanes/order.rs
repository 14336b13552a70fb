//! Puts a peer's frames back in order, since those of one priority may take different lanes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use conga_core::memory::Reservation;
use conga_core::wire::{Header, Priority};
use conga_core::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Body;
use crate::memory::Memories;

/// Credits keep a sender far closer than this.
const MOST_AHEAD: u32 = 1 << 22;

type Early = (Header, Body<'static>, Option<Reservation>);

/// Only the rank's thread admits frames.
#[derive(Default)]
pub(crate) struct Order {
    expected: [AtomicU32; 3],
    early: Mutex<FxHashMap<(Priority, u32), Early>>,
    has_early: AtomicBool,
}

impl Order {
    #[inline]
    pub fn expected(&self, priority: Priority) -> u32 {
        self.expected[priority as usize].load(Relaxed)
    }

    /// The next frame was used elsewhere. It came by the link's only lane, so none has waited for it.
    #[inline]
    pub fn pass(&self, priority: Priority) {
        self.expected[priority as usize].store(self.expected(priority).wrapping_add(1), Relaxed);
    }

    /// Hands this frame to `receive` if it is the next, and then any that waited for it.
    #[inline]
    pub fn admit(
        &self,
        header: &Header,
        body: Body<'_>,
        memory: &Memories,
        mut receive: impl FnMut(&Header, Body<'_>) -> Result<()>,
    ) -> Result<()> {
        let expected = &self.expected[header.priority as usize];
        if header.sequence != expected.load(Relaxed) {
            return self.hold(header, body, memory);
        }
        expected.store(header.sequence.wrapping_add(1), Relaxed);
        receive(header, body)?;
        while self.has_early.load(Relaxed)
            && let Some((header, body, _charge)) = self.release(header.priority)
        {
            expected.store(header.sequence.wrapping_add(1), Relaxed);
            receive(&header, body)?;
        }
        Ok(())
    }

    #[cold]
    fn hold(&self, header: &Header, body: Body<'_>, memory: &Memories) -> Result<()> {
        let (expected, (body, charge)) =
            (self.expected[header.priority as usize].load(Relaxed), body.keep(&memory.queues));
        self.has_early.store(true, Relaxed);
        if header.sequence.wrapping_sub(expected) > MOST_AHEAD
            || self.early.lock().insert((header.priority, header.sequence), (*header, body, charge)).is_some()
        {
            return Err(Error::malformed(format!("frame {} arrived in place of frame {expected}", header.sequence)));
        }
        Ok(())
    }

    fn release(&self, priority: Priority) -> Option<Early> {
        let mut early = self.early.lock();
        let next = early.remove(&(priority, self.expected[priority as usize].load(Relaxed)));
        self.has_early.store(!early.is_empty(), Relaxed);
        next
    }

    pub fn clear(&self) {
        self.early.lock().clear();
    }
}
