//! One direction of the stream between an origin and a target. It is sent in numbered parts, which travel at their own
//! priorities and are put back in order where they arrive.

use std::collections::BTreeMap;

use conga_core::memory::{MemoryFailure, Reservation};
use conga_core::wire::window::PACKED_BYTES;
use conga_core::wire::{Header, Kind, Priority};
use conga_core::{Error, Result};
use conga_transport::{Body, Link, Payload, Via};

#[derive(Default)]
pub(super) struct Writer {
    sent: u64,
}

impl Writer {
    pub fn send_packed(&mut self, link: &Link, kind: Kind, priority: Priority, cost: usize, part: &[u8]) {
        link.send_via(self.header(kind, priority, cost), Body::Borrowed(part), Via::Inline);
    }

    /// Sends a long body as a part of its own. It goes as `Bulk` unless it is critical, so that it does not hold up
    /// small messages.
    pub fn send_body(&mut self, link: &Link, kind: Kind, priority: Priority, cost: usize, body: Body<'_>) {
        let priority = if priority == Priority::Critical { priority } else { Priority::Bulk };
        link.send(self.header(kind, priority, cost), body);
    }

    fn header(&mut self, kind: Kind, priority: Priority, cost: usize) -> Header {
        self.sent += 1;
        Header::new(kind, priority, 0, cost as u64, self.sent)
    }
}

pub(super) struct Arrived {
    pub priority: Priority,
    pub cost: usize,
    pub bytes: Result<Payload, Box<MemoryFailure>>,
    _charge: Option<Reservation>,
}

impl Arrived {
    pub fn packed(&self) -> Result<&[u8]> {
        self.bytes.as_deref().map_err(|failure| (**failure).into())
    }

    /// The outer error means that the peer broke the protocol, and the inner one that there was no memory for the body.
    pub fn body(&self, len: usize) -> Result<Result<&[u8]>> {
        match self.packed() {
            Ok(body) if body.len() != len => Err(Error::malformed("a window's frame has the wrong length")),
            body => Ok(body),
        }
    }
}

#[derive(Default)]
pub(super) struct Reader {
    taken: u64,
    arrived: BTreeMap<u64, Arrived>,
}

impl Reader {
    pub fn push(&mut self, link: &Link, header: &Header, body: Body<'_>) -> Result<()> {
        let payload = Payload::of(&mut { body });
        let held = payload.as_ref().ok().filter(|(payload, _)| payload.len() > PACKED_BYTES);
        let _charge = held.map(|(payload, kind)| link.memory.queues.charge(*kind, payload.len()));
        let (priority, cost, bytes) =
            (header.priority, header.tag as u32 as usize, payload.map(|(payload, _)| payload));
        match header.token > self.taken
            && self.arrived.insert(header.token, Arrived { priority, cost, bytes, _charge }).is_none()
        {
            true => Ok(()),
            false => Err(Error::malformed("a window's frame came twice")),
        }
    }

    pub fn has_next(&self) -> bool {
        self.arrived.first_key_value().is_some_and(|(number, _)| *number == self.taken + 1)
    }

    pub fn pop(&mut self) -> Option<Arrived> {
        let next = self.arrived.remove(&(self.taken + 1))?;
        self.taken += 1;
        Some(next)
    }
}
