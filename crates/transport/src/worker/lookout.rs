//! Lets a call that knows which frame comes next wait briefly for it, and use it where it lies in its ring.

use std::cell::RefCell;

use conga_core::wire::{HEADER_BYTES, Header};

use super::poller::HAS_REPLAYED;
use super::{Held, Worker};
use crate::Link;
use crate::spinning::{Spin, Spinner};
use crate::turns::Turn;

/// It sees nothing and never waits until it has begun, nor if another thread is driving.
pub struct Lookout<'a> {
    worker: &'a Worker,
    state: Option<Held<'a>>,
    /// For all its waits together.
    spin: RefCell<Spin>,
    /// Set once it has begun, to whether the thread's runtime is due a turn.
    is_overdue: Option<bool>,
}

impl Worker {
    #[inline(always)]
    pub fn lookout(&self) -> Lookout<'_> {
        Lookout {
            worker: self,
            state: None,
            spin: Spin::new(Spinner::Replay, self.is_crowded).into(),
            is_overdue: None,
        }
    }
}

impl Lookout<'_> {
    /// Call it after the first sends, so that it takes none of the peers' time.
    #[inline(always)]
    pub fn begin(&mut self) {
        let worker = self.worker;
        if self.is_overdue.is_some() {
            return;
        } else if worker.is_at_home() {
            HAS_REPLAYED.set(true)
        } else {
            worker.come_as_guest()
        }
        self.state = if worker.polls { worker.attend() } else { None };
        self.is_overdue = Some(worker.is_runtime_due());
    }

    /// Who should run before the caller goes on. It `is_long` since the rank's other tasks have.
    #[inline(always)]
    pub fn end(mut self, is_long: bool) -> Turn {
        self.begin();
        match self.is_overdue {
            Some(true) => Turn::Runtime,
            _ if is_long && (self.worker.is_at_home() || !self.worker.polls) => Turn::Tasks,
            _ => Turn::Nobody,
        }
    }

    /// `None` once it has waited long enough.
    #[inline]
    pub fn wait(&self) -> Option<()> {
        (self.state.is_some() && self.spin.borrow_mut().again()).then_some(())
    }

    /// The body of the neighbour's next frame at the header's priority, if that comes soon and has this header.
    #[inline(always)]
    pub fn watch_for(&self, link: &Link, header: Header) -> Option<&[u8]> {
        let (reader, wanted) = (&self.state.as_ref()?.rings.of(link)?.reader, link.as_next(header).to_bytes());
        loop {
            if let Some(record) = reader.peek(header.priority) {
                let (found, body) = record.split_first_chunk::<HEADER_BYTES>()?;
                return (*found == wanted && body.len() == header.len as usize).then_some(body);
            }
            self.wait()?;
        }
    }

    /// Removes the frame that `watch_for` gave.
    #[inline(always)]
    pub fn take(&mut self, link: &Link, header: &Header) {
        let polled = self.state.as_mut().and_then(|state| state.rings.of_mut(link)).expect("it was watched");
        polled.reader.skip(header.priority);
        polled.replayed = Some(header.priority);
        link.pass(polled.lane, header);
    }
}
