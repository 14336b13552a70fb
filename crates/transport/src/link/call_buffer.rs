//! A call's buffer, which links send from without copying it in case they must send it again, and which a network
//! card may read or write.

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
use crate::lane::CardAccess;

/// A shorter body is cheaper to copy than to hold.
const LEAST_HELD: usize = 16 << 10;

enum BufferHold {
    Sent(Hold),
    /// A card writes to these addresses.
    Landing(Range<usize>, Box<dyn CardAccess>),
}

/// The holds on a buffer, oldest first. The list is boxed because small calls have none, and are moved often.
#[derive(Default)]
#[expect(clippy::box_collection)]
struct Holds(Cell<Option<Box<VecDeque<BufferHold>>>>);

impl Holds {
    fn add(&self, held: BufferHold) {
        let has_ended = |held: &mut BufferHold| match held {
            BufferHold::Sent(hold) => hold.is_acknowledged(),
            BufferHold::Landing(_, access) => access.has_ended(),
        };
        let mut holds = self.0.take().unwrap_or_default();
        while holds.pop_front_if(has_ended).is_some() {}
        holds.push_back(held);
        self.0.set(Some(holds));
    }
}

/// Where in a call's buffer a frame's body belongs.
pub struct Place<'a> {
    pub bytes: &'a mut [u8],
    holds: &'a Holds,
}

impl Place<'_> {
    /// The bytes stay where they are, and nothing else writes to them, until `access` has been dropped.
    pub(crate) fn hold(self, access: Box<dyn CardAccess>) {
        let start = self.bytes.as_ptr().addr();
        self.holds.add(BufferHold::Landing(start..start + self.bytes.len(), access));
    }
}

/// Every method that changes or frees the bytes first ends the holds on them. `holds` is declared first so that it is
/// dropped first.
pub struct CallBuffer {
    holds: Holds,
    buffer: Anchored,
}

impl From<Anchored> for CallBuffer {
    #[inline]
    fn from(buffer: Anchored) -> Self {
        Self { holds: Holds::default(), buffer }
    }
}

impl CallBuffer {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.bytes()
    }

    /// What lies before `range`, in it and after it.
    #[inline(always)]
    pub fn split_mut(&mut self, range: Range<usize>) -> (&[u8], &mut [u8], &[u8]) {
        if self.holds.0.get_mut().is_some() {
            self.recall(&self.bytes()[range.clone()]);
        }
        let (before, rest) = self.buffer.bytes_mut().split_at_mut(range.start);
        let (middle, after) = rest.split_at_mut(range.len());
        (before, middle, after)
    }

    pub fn place(&mut self, range: Range<usize>) -> Place<'_> {
        self.recall(&self.bytes()[range.clone()]);
        Place { bytes: &mut self.buffer.bytes_mut()[range], holds: &self.holds }
    }

    #[inline]
    pub fn into_inner(self) -> Anchored {
        self.buffer
    }

    /// Sends `part` by `route`. If it lies in this buffer, a network lane may take it with no copy.
    pub fn send(&self, to: &Arc<Link>, header: Header, part: &[u8], route: Option<Route>) {
        let (whole, at) = (self.bytes().as_ptr_range(), part.as_ptr_range());
        let is_worth_holding = part.len() >= LEAST_HELD && whole.start <= at.start && at.end <= whole.end;
        let Some(route) = route.filter(|route| is_worth_holding && route.lane.capabilities().crosses_hosts) else {
            return to.send_via(header, Body::Borrowed(part), route.into());
        };
        // SAFETY: anchored bytes never move, and the hold is dropped before they are changed or freed.
        if let Some(hold) = unsafe { to.send_held(header, part, route) } {
            self.holds.add(BufferHold::Sent(hold));
        }
    }

    /// Ends the holds on `part`. Call it before a neighbour may write there.
    pub fn recall(&self, part: &[u8]) {
        let (mut holds, start) = (self.holds.0.take(), part.as_ptr().addr());
        if let Some(holds) = &mut holds {
            holds.retain(|(BufferHold::Sent(Hold { at, .. }) | BufferHold::Landing(at, _))| {
                at.end <= start || start + part.len() <= at.start
            });
        }
        self.holds.0.set(holds);
    }

    /// The peer has said that it has all that was sent, which therefore need not be copied.
    #[inline]
    pub fn acknowledge(&mut self) {
        for held in self.holds.0.get_mut().iter().flat_map(|holds| holds.iter()) {
            if let BufferHold::Sent(hold) = held {
                hold.acknowledge();
            }
        }
    }
}
