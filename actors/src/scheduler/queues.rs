//! Frames that have their credit, and wait only for the link to open or for their lane.

use std::collections::VecDeque;
use std::sync::Arc;

use conga_core::credit::Appeal;
use conga_core::memory::{MemoryKind, Reservation};
use conga_core::selection::{Lane, Operation, Protocol, Route, Table};
use conga_core::wire::{Header, Kind, Priority};

use super::flow::FlowKey;
use crate::lanes::{Body, LaneWriter, Wrote};
use crate::memory::Memories;
use crate::meter::Meter;

struct Queued {
    header: Header,
    body: Body<'static>,
    route: Option<Route>,
    _charge: Option<Reservation>,
}

pub(super) struct Queues {
    pub lanes: [Option<Box<dyn LaneWriter>>; Lane::ALL.len()],
    pub table: Option<Arc<Table>>,
    pub memory: Arc<Memories>,
    pub meter: Arc<Meter>,
    by_priority: [VecDeque<Queued>; 3],
    /// What the lane last did with each class.
    last: [Wrote; 3],
    sequences: [u32; 3],
}

impl Queues {
    pub fn new(memory: Arc<Memories>, meter: Arc<Meter>) -> Self {
        let (lanes, by_priority) = Default::default();
        Self { lanes, table: None, memory, meter, by_priority, last: [Wrote::All; 3], sequences: [0; 3] }
    }

    /// Writes straight to the lane if nothing of this priority is ahead. With no route, it goes as a message would.
    ///
    /// If it fails, an owned body must be passed to `send` next, since its lane may have begun on it.
    #[inline(always)]
    pub fn try_write(&mut self, mut header: Header, body: &mut Body<'_>, route: Option<Route>) -> bool {
        let class = header.priority as usize;
        (header.len, header.sequence) = (body.len() as u32, self.sequences[class]);
        let clear = self.by_priority[class].is_empty() || (self.last[class] != Wrote::Part && self.drain(class));
        let written = clear && self.write(&header, body, route);
        self.sequences[class] = header.sequence.wrapping_add(written.into());
        written
    }

    #[inline(always)]
    pub fn send(&mut self, header: Header, mut body: Body<'_>, route: Option<Route>) {
        if !self.try_write(header, &mut body, route) {
            self.enqueue(header, body, route);
        }
    }

    #[inline(never)]
    fn enqueue(&mut self, mut header: Header, body: Body<'_>, route: Option<Route>) {
        let class = header.priority as usize;
        (header.len, header.sequence) = (body.len() as u32, self.sequences[class]);
        self.sequences[class] = header.sequence.wrapping_add(1);
        let (body, _charge) = body.keep(&self.memory.staging);
        self.by_priority[class].push_back(Queued { header, body, route, _charge });
    }

    pub fn appeal(&mut self, (actor, priority): FlowKey, appeal: Option<Appeal>) {
        if let Some(Appeal { wanted, given_up }) = appeal {
            self.send(Header::new(Kind::Appeal, priority, actor, wanted as u64, given_up as u64), Body::EMPTY, None);
        }
    }

    /// Whichever lane the peer sees end first, it has this to explain it.
    pub fn say_goodbye(&mut self, body: &[u8]) {
        let header = Header { len: body.len() as u32, ..Header::new(Kind::Goodbye, Priority::Critical, 0, 0, 0) };
        for lane in self.lanes.iter_mut().flatten() {
            lane.write(&header, &mut Body::Borrowed(body), Protocol::Inline);
            lane.flush();
        }
    }

    /// Gives each class a turn, most urgent first. Returns whether anything was written.
    pub fn pump(&mut self) -> bool {
        let before = self.len();
        (0..self.by_priority.len()).for_each(|class| _ = self.drain(class));
        self.len() < before || self.last.contains(&Wrote::Part)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.by_priority.iter().map(VecDeque::len).sum()
    }

    /// Gives back the room of a burst.
    pub fn shrink(&mut self) {
        const KEPT_FRAMES: usize = 1024;
        self.by_priority.iter_mut().for_each(|queue| queue.shrink_to(KEPT_FRAMES.max(4 * queue.len())));
    }

    pub fn is_streaming(&self, priority: Priority) -> bool {
        self.last[priority as usize] == Wrote::Part
    }

    /// Writes until the lane is full, or has copied a slice of a large body.
    fn drain(&mut self, class: usize) -> bool {
        while let Some(mut next) = self.by_priority[class].pop_front() {
            if !self.write(&next.header, &mut next.body, next.route) {
                self.by_priority[class].push_front(next);
                return false;
            }
        }
        true
    }

    #[inline(always)]
    fn write(&mut self, header: &Header, body: &mut Body<'_>, route: Option<Route>) -> bool {
        let Some(table) = &self.table else { return false };
        let route = route.unwrap_or_else(|| table.route(Operation::Message, MemoryKind::Host, header.len as usize));
        let Some(lane) = &mut self.lanes[route.lane as usize] else { return false };
        let start = self.meter.start();
        let wrote = lane.write(header, body, route.protocol);
        if wrote == Wrote::All {
            self.meter.count(true, route.lane, header, start);
        }
        self.last[header.priority as usize] = wrote;
        wrote == Wrote::All
    }
}
