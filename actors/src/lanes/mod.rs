//! The ways between two ranks. Each delivers frames once, in order within a priority.

mod batch;
mod body;
mod crypto;
pub mod descriptors;
mod listeners;
pub(crate) mod local;
mod order;
mod parcel;
pub(crate) mod proof;
pub(crate) mod quic;
mod scope;
pub(crate) mod shm;
pub(crate) mod strangers;
pub(crate) mod tcp;

use std::sync::Arc;

pub use body::Body;
use conga_core::Result;
use conga_core::selection::Protocol;
use conga_core::wire::{Decoded, Decoder, Header};
pub(crate) use listeners::{Listeners, accept_each, greet_unix};
pub(crate) use order::Order;
pub use parcel::Parcel;
pub(crate) use parcel::TINY_BYTES;
pub(crate) use scope::Scope;
pub use scope::interfaces;
pub(crate) use strangers::{Stranger, Strangers};

use crate::memory::Pooled;
use crate::{Lane, Node, Peer};

/// A network lane sends up to this much at once, whatever its congestion window.
pub(crate) const FIRE_AND_FORGET_BYTES: usize = 8 << 10;
/// Turns that a call gives the rank's thread after a frame for a network: one for the stream's writer and one
/// for quinn's driver. Otherwise the user's next computation would hold back what other ranks wait for.
pub(crate) const NETWORK_TURNS: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wrote {
    /// The frame is taken, and its body spent.
    All,
    /// A slice of the body was copied. The same frame must come next at its priority.
    Part,
    /// There is no room.
    Nothing,
}

/// The sending half of a lane. The receiving half hands frames to `Node::receive`.
pub(crate) trait LaneWriter: Send {
    /// `protocol` is inline, eager or streamed.
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote;

    /// Sends what it can without the rank's thread, which is about to drop the lane.
    fn flush(&mut self) {}
}

/// Hands a network lane's bytes to the rank. Fails only if the peer breaks the protocol.
pub(crate) fn take_in(
    node: &Arc<Node>,
    peer: &Arc<Peer>,
    lane: Lane,
    decoder: &mut Decoder<Pooled>,
    bytes: &[u8],
) -> Result<()> {
    node.signal.stir();
    decoder.feed(
        bytes,
        |len| node.memory.landing(len),
        |header, body| {
            let body = match body {
                Decoded::Small(bytes) => Body::Borrowed(bytes),
                Decoded::Large(block) => Body::Block(block),
                Decoded::Lost(failure) => Body::Lost(failure.into()),
            };
            node.receive(peer, lane, header, body)
        },
    )
}
