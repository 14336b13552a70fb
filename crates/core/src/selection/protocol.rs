//! The protocols, and what each needs of a lane and of the memory.

use std::ops::RangeInclusive;

use strum::{Display, EnumString, FromRepr, VariantArray};

use super::{Capabilities, Lane};
use crate::limits::{BUFFERED_SEND_BYTES, SLICE_BYTES};
use crate::memory::MemoryKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Operation {
    /// A typed message or reply, or any frame whose memory cannot be lent.
    Message,
    /// A tagged send.
    Send,
    /// A piece of a collective that its receiver copies.
    Copy,
    /// A piece of a collective that its receiver reduces.
    Reduce,
}

impl Operation {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The kinds of memory that it sends from.
    pub fn memories(self) -> &'static [MemoryKind] {
        match self {
            Self::Message => &[MemoryKind::Host],
            Self::Send | Self::Copy | Self::Reduce => &[MemoryKind::Host, MemoryKind::Shared, MemoryKind::Device],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, FromRepr, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Protocol {
    /// Copied into the lane's ring or batch, and out again.
    Inline,
    /// Sent at once and whole; in shared memory, copied to a block that the receiver reads.
    Eager,
    /// Announced, and then pulled in pieces by the receive that matches it.
    Rendezvous,
    /// Read from the sender's heap with `process_vm_readv`.
    SingleCopy,
    /// Read where it lies, in shared or GPU memory.
    InPlace,
    /// Sent a slice at a time, with other work in between; from a GPU, through pinned memory.
    Streamed,
    /// Registered, and read by the receiver's network card.
    ZeroCopy,
}

/// Below a page, describing a loan costs as much as the bytes.
const LEAST_LOAN: usize = 4 << 10;
/// A shorter body fits one packet, and copying that is faster than a remote read.
const LEAST_ZERO_COPY: usize = (64 << 10) + 1;

impl Protocol {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The sizes that it can carry, or `None` if the lane or the memory lacks something that it needs.
    pub fn sizes(self, operation: Operation, memory: MemoryKind, lane: &Capabilities) -> Option<RangeInclusive<usize>> {
        // Whether a tagged send waits for its receive must not depend on a measurement.
        let waits = BUFFERED_SEND_BYTES + 1..=usize::MAX;
        let lent = match operation {
            Operation::Message => None,
            Operation::Send => Some(waits.clone()),
            Operation::Copy | Operation::Reduce => Some(LEAST_LOAN..=usize::MAX),
        };
        match (self, operation, memory) {
            (Self::InPlace, _, MemoryKind::Device) if lane.maps_memory => Some(0..=usize::MAX),
            (Self::Streamed, _, MemoryKind::Device) if !lane.maps_memory => Some(0..=usize::MAX),
            (_, _, MemoryKind::Device) => None,
            (Self::Inline, ..) => Some(0..=lane.most_inline),
            (Self::Eager, Operation::Message, _) => Some(lane.least_eager..=SLICE_BYTES),
            (Self::Eager, Operation::Send, _) => Some(lane.least_eager..=BUFFERED_SEND_BYTES),
            (Self::Eager, Operation::Copy | Operation::Reduce, _) => Some(lane.least_eager..=usize::MAX),
            (Self::Streamed, Operation::Message, _) => Some(SLICE_BYTES + 1..=usize::MAX),
            (Self::Rendezvous, Operation::Send, _) => Some(waits),
            (Self::SingleCopy, _, MemoryKind::Host) if lane.reads_heap => lent,
            (Self::InPlace, _, MemoryKind::Shared) if lane.maps_memory => lent,
            (Self::ZeroCopy, ..) if lane.has_rdma => Some(LEAST_ZERO_COPY..=usize::MAX),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub protocol: Protocol,
    pub lane: Lane,
}
