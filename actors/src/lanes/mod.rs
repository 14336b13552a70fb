//! The ways between two ranks. Each delivers frames once, in order within a priority.

mod body;
pub(crate) mod local;
pub(crate) mod quic;
pub(crate) mod shm;

pub use body::Body;
use conga_core::Result;
use conga_core::wire::Header;
pub use shm::INLINE_BYTES;

/// The sending half of a lane. The receiving half hands frames to `Node::receive`.
pub(crate) trait LaneWriter: Send {
    /// Takes the frame, leaving `body` spent; or returns `false` and touches nothing if there is no room.
    fn write(&mut self, header: &Header, body: &mut Body<'_>) -> Result<bool>;
}
