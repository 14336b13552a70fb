//! The two halves of an open lane. Each delivers frames in order within a priority, until it fails.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use conga_core::selection::{Capabilities, Protocol};
use conga_core::wire::window::RemoteKey;
use conga_core::wire::{Header, Kind, Priority, encode};
use conga_core::{Departure, Error, Result};
use conga_shm::window::WindowMemory;
use futures::channel::oneshot;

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
    /// `protocol` is inline, eager, streamed or zero-copy.
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote;

    /// Whether it usually writes a borrowed body straight to the socket or card, without a copy.
    fn writes_at_once(&self) -> bool {
        false
    }

    /// As `write`, for a lane that `writes_at_once`. If the card goes on reading `bytes` afterwards, it returns that
    /// access.
    ///
    /// # Safety
    /// They must stay as they are until the result is dropped, and that must not be forgotten.
    unsafe fn write_held(&mut self, header: &Header, bytes: &[u8], protocol: Protocol) -> Option<Box<dyn CardAccess>> {
        self.write(header, &mut Body::Borrowed(bytes), protocol);
        None
    }

    fn remote_memory(&self) -> Option<Arc<dyn RemoteMemory>> {
        None
    }

    /// The shortest round trip that it has measured lately.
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

/// A network card's use of a call's buffer. Dropping it returns once the card has let go, whatever the peer does.
pub trait CardAccess: Send {
    fn has_ended(&self) -> bool;
}

/// A lane's RDMA, for as long as that lane is open. Its keys are good for that peer alone, and end with it.
pub trait RemoteMemory: Send + Sync {
    /// A number that is the same at both ends, and differs each time that the lane opens.
    fn id(&self) -> u64;

    /// Lets the peer read and write the elements. `None` if they cannot be registered.
    fn expose(self: Arc<Self>, memory: Arc<WindowMemory>) -> Option<Exposure>;

    /// Whether several writes, or several reads, act in the order in which they were started.
    fn keeps_order(&self, of_writes: bool) -> bool;

    /// `None` if it has not begun, and never will. Otherwise the result gives the bytes once they are in place, and
    /// fails if the lane has closed before that was known.
    fn start(&self, key: RemoteKey, access: RemoteAccess<'_>) -> Option<oneshot::Receiver<Bytes>>;

    /// Fails the lane. Once this returns, the peer touches no memory through it.
    fn close(&self);
}

pub enum RemoteAccess<'a> {
    Write(&'a Bytes),
    /// Reads this many bytes.
    Read(usize),
}

/// Dropping it closes the key.
pub struct Exposure {
    pub key: RemoteKey,
    pub(crate) _registration: Box<dyn Send + Sync>,
}

pub fn goodbye(how: &Departure) -> (Header, Vec<u8>) {
    let body = encode(how);
    (Header { len: body.len() as u32, ..Header::new(Kind::Goodbye, Priority::Critical, 0, 0, 0) }, body)
}

/// The receiving half of a lane that is polled. A lane of sockets has tasks on the worker in its place.
pub trait Reader: Send {
    fn is_ready(&self) -> bool;

    /// Hands over a burst of frames of each priority but `spared`, most urgent first. Returns how many. Unless the
    /// worker `expects_more`, it may stop after the first of each.
    fn read(&mut self, spared: Option<Priority>, expects_more: bool) -> Result<usize>;

    /// Until it is disarmed, the next frame or room that comes must wake the worker.
    fn arm(&self) {}

    fn disarm(&self) {}

    /// A hint that several frames have gathered.
    fn look_ahead(&self) {}

    /// The next bytes of one priority, where they lie. They can be used there if they are exactly one whole frame.
    fn peek(&self, _: Priority) -> Option<&[u8]> {
        None
    }

    /// Removes the frame that `peek` gave.
    fn skip(&mut self, _: Priority) {}
}

pub struct Opened {
    pub capabilities: Capabilities,
    pub writer: Box<dyn Writer>,
    pub reader: Option<Box<dyn Reader>>,
    pub neighbour: Option<Neighbour>,
}

#[derive(Debug)]
pub enum LaneEnd {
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
pub type Report = Arc<dyn Fn(LaneEnd) + Send + Sync>;
