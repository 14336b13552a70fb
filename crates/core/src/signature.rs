//! What all ranks must agree on in one collective call.

use std::hash::Hasher;

use strum::Display;

use crate::catalogue::catalogue;
use crate::{DataType, ReduceOp};

/// A kind of collective. It prints and parses as in MPI and NCCL: `allreduce`, `reduce_scatter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum Collective {
    /// No rank finishes before all have begun.
    Barrier,
    /// Every rank gets the root's buffer.
    Broadcast,
    /// Every rank gets every rank's block.
    AllGather,
    /// Every rank gets the reduction of all buffers.
    AllReduce,
    /// The root gets the reduction of all buffers.
    Reduce,
    /// The root gets every rank's block.
    Gather,
    /// Rank r gets the root's block r.
    Scatter,
    /// Rank r gets the reduction of all blocks r.
    #[strum(to_string = "reduce_scatter")]
    ReduceScatter,
    /// Rank r gets every rank's block r.
    AllToAll,
    /// Rank r gets the reduction of the buffers of ranks 0 to r.
    Scan,
    /// Rank r gets the reduction of the buffers of the ranks before it.
    #[strum(to_string = "exclusive_scan")]
    ExclusiveScan,
    /// One whose choreography says what it computes.
    Custom,
}

catalogue!(Collective, "a collective":
    Barrier, Broadcast, AllGather, AllReduce, Reduce, Gather, Scatter, ReduceScatter, AllToAll, Scan, ExclusiveScan,
    Custom
);

#[doc(hidden)]
impl Collective {
    /// Whether it combines elements, and does not only move them.
    pub const fn reduces(self) -> bool {
        !matches!(self, Self::Broadcast | Self::AllGather | Self::Gather | Self::Scatter | Self::AllToAll)
    }

    /// Whether it has a root.
    const fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether its choreographies have one buffer, for both the input and the output.
    pub const fn is_in_place(self) -> bool {
        matches!(
            self,
            Self::Barrier | Self::Broadcast | Self::AllReduce | Self::Reduce | Self::Scan | Self::ExclusiveScan
        )
    }

    /// How many blocks its input and its output have.
    pub const fn blocks(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllGather | Self::Gather => [1, ranks],
            Self::Scatter | Self::ReduceScatter => [ranks, 1],
            Self::AllToAll => [ranks, ranks],
            _ => [1, 1],
        }
    }
}

/// One rank's arguments to a collective, as a [`Revocation::Mismatch`](crate::Revocation::Mismatch) has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[non_exhaustive]
pub struct Signature {
    /// What it called.
    pub collective: Collective,
    /// The type of its numbers, unless it is a barrier.
    pub data_type: DataType,
    /// This and the root have fixed values if the collective does not take them.
    #[doc(hidden)]
    pub op: ReduceOp,
    #[doc(hidden)]
    pub root: u16,
    /// Numbers in each block; or a digest of the counts, if they vary.
    #[doc(hidden)]
    pub count: u64,
    /// Whether the blocks differ in length.
    #[doc(hidden)]
    pub varied: bool,
    /// Whether the buffers are in a GPU's memory.
    pub on_device: bool,
    /// A digest of a user's operation and of the kind of element; 0 for plain numbers and a built-in operation.
    #[doc(hidden)]
    pub operator: u32,
    /// A digest of the algorithm and of the order that was asked for.
    #[doc(hidden)]
    pub algorithm: u32,
}

/// The widths of a signature's fields in a frame.
pub(crate) const COUNT_BITS: u32 = 48;
pub(crate) const DIGEST_BITS: u32 = 22;

/// A hash of the `parts` that is the same in every build.
pub fn digest(parts: impl IntoIterator<Item: AsRef<[u8]>>) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    parts.into_iter().for_each(|part| hasher.write(part.as_ref()));
    hasher.finish()
}

impl Signature {
    /// How many numbers each block has, unless the blocks differ in length.
    pub fn count(&self) -> Option<usize> {
        (!self.varied).then_some(self.count as usize)
    }

    /// The root's rank in the group, if the collective has one.
    pub fn root(&self) -> Option<usize> {
        self.collective.is_rooted().then_some(self.root.into())
    }
}

#[doc(hidden)]
impl Signature {
    #[inline]
    pub fn new(collective: Collective, data_type: DataType, count: usize) -> Self {
        let (op, count) = (ReduceOp::Sum, count as u64);
        Self { collective, data_type, op, root: 0, count, varied: false, on_device: false, operator: 0, algorithm: 0 }
    }

    pub fn vary(&mut self, counts: &[usize]) {
        let digest = digest(counts.iter().map(|count| (*count as u64).to_le_bytes()));
        (self.count, self.varied) = (digest >> (64 - COUNT_BITS), true);
    }

    /// What all ranks have in common. The pieces of a varied all-to-all each carry the count of their own pair.
    #[inline]
    pub fn common(self) -> Self {
        if self.varied && self.collective == Collective::AllToAll { Self { count: 0, ..self } } else { self }
    }

    /// Undoes `common`.
    #[inline]
    pub fn plus(self, pair_count: u64) -> Self {
        Self { count: self.count + pair_count, ..self }
    }

    /// Shortens a digest to fit a frame's header. The result is never 0, which stands for no digest.
    pub fn shorten(digest: u64) -> u32 {
        ((digest ^ digest >> 32) % ((1 << DIGEST_BITS) - 1)) as u32 + 1
    }
}
