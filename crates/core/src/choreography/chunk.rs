//! The names of chunks.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Buffer {
    /// Read only.
    Input,
    /// Also the input of a collective that works in place.
    Output,
    /// Holds partial results, in the accumulator type.
    Scratch,
}

/// A chunk of one of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub buffer: Buffer,
    /// Keeps the scratch of a choreography's parts apart.
    pub(super) scope: u16,
    pub index: u32,
}

/// A piece of one rank's memory. Make one with [`input`], [`output`] or [`scratch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Chunk {
    rank: u32,
    pub(super) slot: Slot,
}

/// A number that does not fit stays out of range, for the verifier to find.
fn narrow(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Chunk {
    pub(super) fn new(rank: usize, buffer: Buffer, index: usize) -> Self {
        Self { rank: narrow(rank), slot: Slot { buffer, scope: 0, index: narrow(index) } }
    }

    /// The rank that holds it.
    pub fn rank(self) -> usize {
        self.rank as usize
    }

    pub(super) fn index(self) -> usize {
        self.slot.index as usize
    }

    pub(super) fn on(self, rank: usize) -> Self {
        Self { rank: narrow(rank), ..self }
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({}, {})", self.slot.buffer, self.rank, self.slot.index)
    }
}

/// A chunk of a rank's input, which is never written.
pub fn input(rank: usize, index: usize) -> Chunk {
    Chunk::new(rank, Buffer::Input, index)
}

/// A chunk of a rank's output. It may hold only its final value, or a part of that.
pub fn output(rank: usize, index: usize) -> Chunk {
    Chunk::new(rank, Buffer::Output, index)
}

/// A chunk of a rank's scratch memory, under any number. It holds anything, and keeps `f16` and `bf16` as `f32`.
pub fn scratch(rank: usize, index: usize) -> Chunk {
    Chunk::new(rank, Buffer::Scratch, index)
}
