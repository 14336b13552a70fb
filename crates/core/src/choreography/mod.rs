//! A collective as data: one description of all ranks, in rounds of chunks that are copied and reduced.
//!
//! Within a round, every source is read before any destination is written.

mod geometry;
mod plan;
mod script;

pub use geometry::Geometry;
pub use plan::{Fold, Plan, Send, Source};
pub use script::{Script, Step, Steps};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    pub index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chunk {
    pub rank: usize,
    pub slot: Slot,
}

pub fn input(rank: usize, index: usize) -> Chunk {
    Chunk { rank, slot: Slot { buffer: Buffer::Input, index } }
}

pub fn output(rank: usize, index: usize) -> Chunk {
    Chunk { rank, slot: Slot { buffer: Buffer::Output, index } }
}

pub fn scratch(rank: usize, index: usize) -> Chunk {
    Chunk { rank, slot: Slot { buffer: Buffer::Scratch, index } }
}

pub trait Choreography {
    /// Into how many chunks the output is cut. The input is one chunk.
    fn chunks(&self, _ranks: usize) -> usize {
        1
    }

    fn describe(&self, script: &mut Script);
}
