//! A collective as data: one description of all ranks, in rounds of chunks that are copied and reduced.

mod chunk;
mod draw;
mod geometry;
mod goal;
mod msccl;
mod plan;
mod script;
mod shape;
mod verify;
mod xml;

pub use chunk::{Buffer, Chunk, Slot, input, output, scratch};
pub use draw::draw;
pub use geometry::{Blocks, Geometry};
pub use goal::Custom;
pub use msccl::{Msccl, to_msccl};
pub use plan::{Fold, Placement, Plan, Send, Source};
pub use script::{Part, Script, Steps};
pub use shape::Shape;
pub use verify::{Flaw, Order, Proof, verify};

use crate::Collective;

/// An algorithm for a collective, described once for any number of ranks.
///
/// A buffer holds one block, or one per rank, as the collective has it. Each block is cut into
/// [`chunks`](Self::chunks) parts, and chunks are numbered through the buffer. Allreduce, broadcast, reduce, the
/// scans and barrier work on one buffer, which [`input`] and [`output`] both name.
pub trait Choreography: std::marker::Send + Sync + 'static {
    /// Its name in errors and drawings.
    fn name(&self) -> &str;

    /// What it computes, which is what the verifier proves.
    fn collective(&self) -> Collective;

    /// Into how many chunks each block is cut.
    fn chunks(&self, _shape: &Shape) -> usize {
        1
    }

    /// Writes the rounds. It must write the same ones whenever the shape is the same.
    fn describe(&self, script: &mut Script);

    /// The number of ranks, if it is written for only one.
    fn fixed_ranks(&self) -> Option<usize> {
        None
    }

    /// What a [`Collective::Custom`] computes.
    fn custom(&self, _shape: &Shape) -> Option<Custom> {
        None
    }
}
