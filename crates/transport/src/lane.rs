//! The two halves of an open lane. Each delivers frames in order within a priority, until it fails.

use std::sync::Arc;
use std::time::Duration;

use conga_core::selection::{Abilities, Protocol};
use conga_core::wire::{Header, Kind, Priority, encode};
use conga_core::{Departure, Error, Result};

use crate::Body;
use crate::loan::Neighbour;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wrote {
    /// The frame is taken, and its body spent. The lane may keep an owned body until its write completes.
    All,
    /// A slice of the body was copied. The same frame must come next at its priority.
    Part,
    /// There is no room. Only a lane with a [`Reader`] may say so, since the worker tries again when it polls that.
    Nothing,
}

/// Any thread calls it, under its link's lock. Dropping it closes the lane.
pub trait Writer: Send {
    /// `protocol` is inline, eager or streamed.
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote;

    /// Whether it hands a borrowed body to the system as a rule, and so keeps no copy of it.
    fn writes_at_once(&self) -> bool {
        false
    }

    /// The least that it has measured lately.
    fn round_trip(&self) -> Option<Duration> {
        None
    }

    /// Comes every second or so. The link `is_settled` if the peer has acknowledged all of its bulk.
    fn tick(&mut self, _is_settled: bool) {}

    /// Tells the peer why the lane is about to close, as far as that can be done at once.
    fn say_goodbye(&mut self, how: &Departure) {
        let (header, body) = goodbye(how);
        self.write(&header, &mut Body::Borrowed(&body), Protocol::Inline);
    }
}

pub fn goodbye(how: &Departure) -> (Header, Vec<u8>) {
    let body = encode(how);
    (Header { len: body.len() as u32, ..Header::new(Kind::Goodbye, Priority::Critical, 0, 0, 0) }, body)
}

/// The receiving half of a lane that is polled in memory. A lane of sockets has tasks on the worker in its place.
pub trait Reader: Send {
    fn is_ready(&self) -> bool;

    /// Hands over a burst of frames of each priority but `spared`, most urgent first. Returns how many.
    fn read(&mut self, spared: Option<Priority>) -> Result<usize>;

    /// Until it is disarmed, the next frame or room that comes must wake the worker.
    fn arm(&self) {}

    fn disarm(&self) {}

    /// A hint that several frames have gathered.
    fn prefetch(&self) {}

    /// The next frame of one priority, if it can be used where it lies. Its body may be missing.
    fn peek(&self, _: Priority) -> Option<&[u8]> {
        None
    }

    /// Removes the frame that `peek` gave.
    fn skip(&mut self, _: Priority) {}
}

pub struct Opened {
    pub abilities: Abilities,
    pub writer: Box<dyn Writer>,
    pub reader: Option<Box<dyn Reader>>,
    pub neighbour: Option<Neighbour>,
}

#[derive(Debug)]
pub enum Ending {
    /// The connection ended or stalled, which proves nothing of the peer.
    Failed(String),
    /// The peer has closed the link, or cannot be dialled again. It may have said more in a frame.
    Goodbye(Departure),
    /// The peer broke the protocol.
    Malformed(Error),
    /// The peer can no longer touch this rank's memory. It may come long after the lane has closed.
    Released,
}

/// How a lane tells its link's owner of its end.
pub type Report = Arc<dyn Fn(Ending) + Send + Sync>;
