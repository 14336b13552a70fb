//! What each collective must leave in its output.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::{Choreography, Shape};
use crate::{Collective, Error, Result};

/// A collective of your own: which input blocks each output block reduces. All blocks are of one length.
#[derive(Clone, Debug)]
#[must_use]
pub struct Custom {
    blocks: [usize; 2],
    /// Each pairs an output block with an input block that goes into it. A block is given as (rank, block).
    promises: Vec<[(usize, usize); 2]>,
}

impl Custom {
    /// With this many blocks in each rank's input and output. An output block with no promise is left alone.
    pub fn new(input_blocks: usize, output_blocks: usize) -> Self {
        Self { blocks: [input_blocks, output_blocks], promises: Vec::new() }
    }

    /// Promises that `output`, a rank and a block, is the reduction of `inputs`, or a copy if there is one.
    pub fn promise(mut self, output: (usize, usize), inputs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        self.promises.extend(inputs.into_iter().map(|input| [output, input]));
        self
    }
}

/// Input blocks as sorted runs of `block × ranks + rank`.
pub(super) type Origins = SmallVec<[Range<u32>; 2]>;

pub(super) struct Goal {
    pub collective: Collective,
    pub ranks: usize,
    root: usize,
    /// How many blocks the input and the output have.
    pub blocks: [usize; 2],
    pub chunks: usize,
    promises: Vec<[(usize, usize); 2]>,
}

impl Goal {
    pub fn of(choreography: &dyn Choreography, shape: &Shape) -> Result<Self> {
        let (collective, ranks, root) = (choreography.collective(), shape.ranks(), shape.root());
        crate::limits::check("ranks in a job", crate::limits::RANKS, ranks)?;
        if root >= ranks {
            return Err(Error::NoSuchRank { rank: root, size: ranks });
        }
        let invalid = |problem: &str| Error::invalid(format!("choreography {:?} {problem}", choreography.name()));
        if let Some(fixed) = choreography.fixed_ranks().filter(|fixed| *fixed != ranks) {
            return Err(invalid(&format!("is for {fixed} ranks, not {ranks}")));
        }
        let Custom { blocks, mut promises } = match collective {
            Collective::Custom => choreography.custom(shape).ok_or_else(|| invalid("does not say what it computes"))?,
            _ => Custom { blocks: collective.blocks(ranks), promises: Vec::new() },
        };
        let outside = |(rank, block): (usize, usize), side: usize| rank >= ranks || block >= blocks[side];
        let chunks = choreography.chunks(shape);
        if chunks == 0 || blocks.contains(&0) {
            return Err(invalid("has no chunks"));
        } else if promises.iter().any(|[output, input]| outside(*output, 1) || outside(*input, 0)) {
            return Err(invalid("makes a promise about a rank or block that does not exist"));
        }
        promises.sort_by_key(|[output, (rank, block)]| (*output, *block, *rank));
        promises.dedup();
        Ok(Self { collective, ranks, root, blocks, chunks, promises })
    }

    /// Whether `rank` has an input to read.
    pub fn has_input(&self, rank: usize) -> bool {
        rank == self.root || !matches!(self.collective, Collective::Broadcast | Collective::Scatter)
    }

    /// What an output block must hold in the end. If that is nothing, it must not be written.
    pub fn expects(&self, rank: usize, block: usize) -> Origins {
        let (all, root) = (0..self.ranks, self.root);
        let (from, block) = match self.collective {
            Collective::Barrier | Collective::AllReduce => (all, 0),
            Collective::Broadcast => (root..root + 1, 0),
            Collective::Reduce | Collective::Gather if rank != root => return Origins::new(),
            Collective::Reduce => (all, 0),
            Collective::Gather | Collective::AllGather => (block..block + 1, 0),
            Collective::Scatter => (root..root + 1, rank),
            Collective::ReduceScatter => (all, rank),
            Collective::AllToAll => (block..block + 1, rank),
            Collective::Scan => (0..rank + 1, 0),
            Collective::ExclusiveScan if rank == 0 => return Origins::new(),
            Collective::ExclusiveScan => (0..rank, 0),
            Collective::Custom => {
                let first = self.promises.partition_point(|[output, _]| *output < (rank, block));
                let inputs = self.promises[first..].iter().take_while(|[output, _]| *output == (rank, block));
                return coalesce(inputs.map(|[_, (rank, block)]| self.origin(*rank, *block)).map(|id| id..id + 1));
            }
        };
        smallvec![self.origin(from.start, block)..self.origin(from.end, block)]
    }

    pub fn origin(&self, rank: usize, block: usize) -> u32 {
        (block * self.ranks + rank) as u32
    }
}

/// Joins sorted runs that touch or overlap.
pub(super) fn coalesce(runs: impl IntoIterator<Item = Range<u32>>) -> Origins {
    let mut joined = Origins::new();
    for run in runs {
        match joined.last_mut() {
            Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
            _ => joined.push(run),
        }
    }
    joined
}
