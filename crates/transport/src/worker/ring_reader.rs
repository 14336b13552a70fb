//! Lets a call that knows which frame comes next wait briefly for it, and read it in place: in its ring, or
//! in a packet of the fabric.

use std::cell::RefCell;

use conga_core::selection::Lane;
use conga_core::wire::{HEADER_BYTES, Header, Priority};

use super::poller::HAS_REPLAYED;
use super::rings::REST;
use super::{StateGuard, Worker};
use crate::Link;
use crate::spinning::{Spin, Spinner};

/// Holds the worker's lock. If another thread had the lock, it finds no frame and never waits.
pub struct RingReader<'a> {
    state: Option<StateGuard<'a>>,
    /// One time limit covers all of its waits.
    spin: RefCell<Spin>,
    /// No other rank needs this CPU.
    may_rest: bool,
}

impl Worker {
    #[inline(always)]
    pub fn ring_reader(&self) -> RingReader<'_> {
        if self.is_rank_thread() {
            // `set` is not always inlined.
            HAS_REPLAYED.replace(true);
        } else {
            self.note_other_driver()
        }
        let state = if self.polls { self.attend() } else { None };
        if state.is_some() {
            self.count_progress();
        }
        RingReader { state, spin: Spin::new(Spinner::Replay, self.is_crowded).into(), may_rest: !self.is_crowded }
    }
}

impl RingReader<'_> {
    /// Pauses briefly. Returns `None` once the time limit has passed.
    #[inline]
    pub fn wait(&self) -> Option<()> {
        (self.state.is_some() && self.spin.borrow_mut().again()).then_some(())
    }

    /// The body of the peer's next frame at the header's priority, if that comes soon on a polled lane and has this
    /// header. A call that `only_receives` lets a streaming peer get ahead, as the worker does.
    #[inline(always)]
    pub fn watch_for(&self, link: &Link, header: Header, only_receives: bool) -> Option<&[u8]> {
        let (polled, wanted) = (self.state.as_ref()?.rings.of(link)?, link.as_next(header));
        if polled.lane != Lane::Shm && !link.is_next_on(polled.lane, &header) {
            return None;
        }
        let mut rests = only_receives && polled.is_streaming() && self.may_rest;
        loop {
            if let Some(record) = polled.reader.peek(header.priority) {
                let (found, body) = record.split_first_chunk::<HEADER_BYTES>()?;
                return (wanted.matches(found) && body.len() == header.len as usize).then_some(body);
            }
            if std::mem::take(&mut rests) {
                (0..REST).for_each(|_| std::hint::spin_loop());
            }
            self.wait()?;
        }
    }

    /// Leaves the peer's next frames for the next replay. Call it for a piece that the worker had copied out, or it would
    /// go on copying them all.
    #[inline]
    pub fn expect_more(&mut self, link: &Link, priority: Priority) {
        if let Some(polled) = self.state.as_mut().and_then(|state| state.rings.of_mut(link)) {
            polled.note_replayed(priority);
        }
    }

    /// Removes the frame that `watch_for` gave.
    #[inline(always)]
    pub fn take(&mut self, link: &Link, header: &Header) {
        let polled = self.state.as_mut().and_then(|state| state.rings.of_mut(link)).expect("it was watched");
        // First, since skipping it may send an acknowledgement.
        link.pass(polled.lane, header);
        polled.reader.skip(header.priority);
        polled.note_replayed(header.priority);
    }
}
