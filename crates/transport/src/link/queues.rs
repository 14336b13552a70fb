//! A link's sending side: its lanes, and the frames that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use conga_core::Departure;
use conga_core::memory::{MemoryKind, Reservation};
use conga_core::selection::{Capabilities, Costs, Lane, Operation, Protocol, Route, Table};
use conga_core::wire::{Header, Kind, Priority};

use super::Link;
use super::unacknowledged::{Hold, Unacknowledged};
use crate::Body;
use crate::lane::{RemoteMemory, Writer, Wrote};

/// How a frame is to go.
#[derive(Clone, Copy, Debug)]
pub enum Via {
    /// The cheapest way for its length.
    Table(Operation),
    /// In a way that takes no memory at either end, so that its body is never lost.
    Inline,
    /// By this route, or as an ordinary message if its lane has failed.
    Route(Route),
}

impl Via {
    pub const MESSAGE: Self = Self::Table(Operation::Message);
    /// The longest body that can go `Inline`.
    pub const MOST_INLINE: usize = Lane::Shm.capabilities().most_inline;
}

impl From<Option<Route>> for Via {
    #[inline]
    fn from(route: Option<Route>) -> Self {
        route.map_or(Self::MESSAGE, Self::Route)
    }
}

struct Queued {
    header: Header,
    body: Body<'static>,
    via: Via,
    _charge: Option<Reservation>,
}

/// The frames of one priority.
#[derive(Default)]
struct PriorityClass {
    waiting: VecDeque<Queued>,
    /// A lane has copied part of the first waiting frame.
    is_streaming: bool,
    next_sequence: u32,
    sent: Unacknowledged,
}

#[derive(Default)]
pub(super) struct Queues {
    lanes: [Option<(Box<dyn Writer>, Capabilities)>; Lane::ALL.len()],
    /// `None` while there is no lane.
    table: Option<Arc<Table>>,
    classes: [PriorityClass; 3],
    is_closed: bool,
}

impl Queues {
    pub fn closed() -> Self {
        Self { is_closed: true, ..Self::default() }
    }

    /// Returns `false` if the link is closed. Follow with `select`.
    pub fn attach(&mut self, lane: Capabilities, writer: Box<dyn Writer>) -> bool {
        if !self.is_closed {
            self.lanes[lane.lane as usize] = Some((writer, lane));
        }
        !self.is_closed
    }

    /// Follow with `select`.
    pub fn detach(&mut self, link: &Link, lane: Lane) {
        if self.lanes[lane as usize].take().is_none() {
            return;
        }
        self.forget_acknowledged(link);
        for class in &mut self.classes {
            for (header, body) in class.sent.take_all(link).into_iter().rev() {
                class.waiting.push_front(Queued { header, body, via: Via::MESSAGE, _charge: None });
            }
        }
    }

    pub fn select(&mut self, costs: &Costs) -> Option<Arc<Table>> {
        let lanes: Vec<_> = self.lanes.iter().flatten().map(|(_, lane)| *lane).collect();
        self.table = (!lanes.is_empty()).then(|| Arc::new(Table::new(lanes, costs)));
        self.table.clone()
    }

    /// Writes straight to a lane if nothing of this priority is ahead.
    ///
    /// If it fails, an owned body must be passed to `enqueue` next, since its lane may have begun on it.
    #[inline(always)]
    pub fn try_write(&mut self, link: &Link, header: &mut Header, body: &mut Body<'_>, via: Via) -> bool {
        let index = header.priority as usize;
        let class = &self.classes[index];
        (header.len, header.sequence) = (body.len() as u32, class.next_sequence);
        let is_clear = class.waiting.is_empty() || (!class.is_streaming && self.drain(link, index));
        let is_written = is_clear && self.write(link, header, body, via);
        self.classes[index].next_sequence = header.sequence.wrapping_add(is_written.into());
        is_written
    }

    /// As `try_write`, but only to a lane that needs no copy of `bytes`.
    ///
    /// # Safety
    /// As for [`Unacknowledged::write_held`].
    pub unsafe fn try_write_held(
        &mut self,
        link: &Arc<Link>,
        header: Header,
        bytes: &[u8],
        route: Route,
    ) -> Option<Hold> {
        let class = Some(&mut self.classes[header.priority as usize]).filter(|class| class.waiting.is_empty())?;
        let (writer, _) = self.lanes[route.lane as usize].as_mut().filter(|(writer, _)| writer.writes_at_once())?;
        let header = Header { len: bytes.len() as u32, sequence: class.next_sequence, ..header };
        let start = link.meter.start();
        // SAFETY: the caller's promise.
        let hold = unsafe { class.sent.write_held(link, &mut **writer, &header, bytes, route.protocol) };
        class.next_sequence = header.sequence.wrapping_add(1);
        link.meter.count(true, route.lane, &header, start);
        Some(hold)
    }

    pub fn sent(&mut self, priority: Priority) -> &mut Unacknowledged {
        &mut self.classes[priority as usize].sent
    }

    pub fn remote_memory(&self) -> Option<Arc<dyn RemoteMemory>> {
        self.lanes.iter().flatten().find_map(|(writer, _)| writer.remote_memory())
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.lanes.iter().flatten().filter_map(|(writer, _)| writer.round_trip()).min()
    }

    #[inline(never)]
    pub fn enqueue(&mut self, link: &Link, &(mut header): &Header, body: &mut Body<'_>, via: Via) {
        if self.is_closed {
            return;
        }
        let class = &mut self.classes[header.priority as usize];
        (header.len, header.sequence) = (body.len() as u32, class.next_sequence);
        class.next_sequence = header.sequence.wrapping_add(1);
        let (body, _charge) = body.take().keep(&link.memory.staging);
        class.waiting.push_back(Queued { header, body, via, _charge });
    }

    /// Says it on every lane, so that the peer has the reason whichever one it sees end first.
    pub fn say_goodbye(&mut self, how: &Departure) {
        self.lanes.iter_mut().flatten().for_each(|(writer, _)| writer.say_goodbye(how));
    }

    /// Gives each class a turn, most urgent first. Returns whether anything was written.
    pub fn pump(&mut self, link: &Link) -> bool {
        let mut has_worked = false;
        for index in 0..self.classes.len() {
            let before = self.classes[index].waiting.len();
            self.drain(link, index);
            has_worked |= self.classes[index].waiting.len() < before || self.classes[index].is_streaming;
        }
        has_worked
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.classes.iter().any(|class| !class.waiting.is_empty())
    }

    /// Acknowledges what has arrived, and frees the capacity that a burst left behind.
    pub fn tidy(&mut self, link: &Link) {
        const KEPT_FRAMES: usize = 1024;
        if link.receipts.is_owed() {
            self.acknowledge(link);
        }
        self.forget_acknowledged(link);
        for PriorityClass { waiting, sent, .. } in &mut self.classes {
            waiting.shrink_to(KEPT_FRAMES.max(4 * waiting.len()));
            sent.shrink();
        }
        let is_settled = self.sent(Priority::Bulk).is_empty();
        self.lanes.iter_mut().flatten().for_each(|(writer, _)| writer.tick(is_settled));
    }

    pub fn forget_acknowledged(&mut self, link: &Link) {
        for (priority, class) in Priority::ALL.into_iter().zip(&mut self.classes) {
            class.sent.forget_acknowledged(link, priority);
        }
    }

    /// Sends a frame that only acknowledges. If there is no lane, a later tick sends it.
    pub fn acknowledge(&mut self, link: &Link) {
        let Some(table) = &self.table else { return };
        let lane = table.route(Operation::Message, MemoryKind::Host, 0).lane;
        let (writer, _) = self.lanes[lane as usize].as_mut().expect("the table has only open lanes");
        let [first, second, third] = Priority::ALL.map(|priority| u64::from(link.acknowledgement(priority)));
        let header = Header::new(Kind::Acknowledge, Priority::Critical, first, second, third);
        writer.write(&header, &mut Body::Borrowed(&[]), Protocol::Inline);
    }

    /// Writes until the lane is full, or has copied a slice of a large body.
    fn drain(&mut self, link: &Link, index: usize) -> bool {
        while let Some(mut next) = self.classes[index].waiting.pop_front() {
            if !self.write(link, &next.header, &mut next.body, next.via) {
                self.classes[index].waiting.push_front(next);
                return false;
            }
        }
        true
    }

    #[inline(always)]
    fn write(&mut self, link: &Link, header: &Header, body: &mut Body<'_>, via: Via) -> bool {
        let Some(table) = &self.table else { return false };
        let cheapest = |operation| table.route(operation, MemoryKind::Host, header.len as usize);
        let route = match via {
            Via::Table(operation) => cheapest(operation),
            Via::Route(route) if self.lanes[route.lane as usize].is_some() => route,
            Via::Route(_) => cheapest(Operation::Message),
            Via::Inline => Route { protocol: Protocol::Inline, ..cheapest(Operation::Message) },
        };
        let Some((writer, lane)) = &mut self.lanes[route.lane as usize] else { return false };
        let (class, start) = (&mut self.classes[header.priority as usize], link.meter.start());
        let wrote = if lane.crosses_hosts {
            class.sent.write(link, &mut **writer, header, body.take(), route.protocol);
            Wrote::All
        } else {
            writer.write(header, body, route.protocol)
        };
        if wrote == Wrote::All {
            link.meter.count(true, route.lane, header, start);
        }
        class.is_streaming = wrote == Wrote::Part;
        wrote == Wrote::All
    }
}
