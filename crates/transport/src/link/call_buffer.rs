//! A call's buffer, which links send from without copying it in case they must send it again.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use conga_core::selection::Route;
use conga_core::wire::Header;
use conga_shm::Anchored;

use super::Link;
use super::unacknowledged::Hold;
use crate::Body;

/// A shorter body is cheaper to copy than to hold.
const LEAST_HELD: usize = 16 << 10;

/// Every way to change or free its bytes first ends the holds on them.
pub struct CallBuffer {
    /// Oldest first. It is boxed since small calls have none, and are moved about.
    #[expect(clippy::box_collection)]
    holds: Cell<Option<Box<VecDeque<Hold>>>>,
    buffer: Anchored,
}

impl From<Anchored> for CallBuffer {
    #[inline]
    fn from(buffer: Anchored) -> Self {
        Self { holds: Cell::new(None), buffer }
    }
}

impl CallBuffer {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.bytes()
    }

    /// What lies before `range`, in it and after it.
    #[inline]
    pub fn split_mut(&mut self, range: Range<usize>) -> (&[u8], &mut [u8], &[u8]) {
        if self.holds.get_mut().is_some() {
            self.recall(&self.bytes()[range.clone()]);
        }
        let (before, rest) = self.buffer.bytes_mut().split_at_mut(range.start);
        let (middle, after) = rest.split_at_mut(range.len());
        (before, middle, after)
    }

    #[inline]
    pub fn into_inner(self) -> Anchored {
        self.buffer
    }

    /// Sends `part` by `route`. If it lies in this buffer, a network lane may take it with no copy.
    pub fn send(&self, to: &Arc<Link>, header: Header, part: &[u8], route: Option<Route>) {
        let (whole, at) = (self.bytes().as_ptr_range(), part.as_ptr_range());
        let is_worth_holding = part.len() >= LEAST_HELD && whole.start <= at.start && at.end <= whole.end;
        let Some(route) = route.filter(|route| is_worth_holding && route.lane.abilities().crosses_hosts) else {
            return to.send_via(header, Body::Borrowed(part), route.into());
        };
        let mut holds = self.holds.take().unwrap_or_default();
        while holds.pop_front_if(|hold| hold.is_acknowledged()).is_some() {}
        // SAFETY: anchored bytes never move, and the hold is dropped before they are changed or freed.
        holds.extend(unsafe { to.send_held(header, part, route) });
        self.holds.set(Some(holds));
    }

    /// Ends the holds on `part`. Call it before a neighbour may write there.
    pub fn recall(&self, part: &[u8]) {
        let (mut holds, start) = (self.holds.take(), part.as_ptr().addr());
        if let Some(holds) = &mut holds {
            holds.retain(|hold| hold.at.end <= start || start + part.len() <= hold.at.start);
        }
        self.holds.set(holds);
    }

    /// The peer has said that it has all that was sent, which therefore need not be copied.
    #[inline]
    pub fn acknowledge(&mut self) {
        self.holds.get_mut().iter().flat_map(|holds| holds.iter()).for_each(Hold::acknowledge);
    }
}
