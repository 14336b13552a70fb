//! Reductions on the CPU and the GPU, with the same bits on both. Internal: depend on `conga` instead.

pub mod cpu;
pub mod device;
pub mod samples;

use conga_core::{DataType, ReduceOp};

/// What a fold computes.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub data_type: DataType,
    pub op: ReduceOp,
    /// What an average is divided by when it is written as a final result.
    pub ranks: u32,
}

impl Reduction {
    fn divisor(&self, into: Stage) -> u32 {
        if self.op == ReduceOp::Average && into == Stage::Final { self.ranks } else { 1 }
    }

    pub fn element_bytes(&self, stage: Stage) -> usize {
        match stage {
            Stage::Final => self.data_type.size(),
            Stage::Partial => self.data_type.accumulator().size(),
        }
    }
}

/// What a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Inputs or results, in the element type.
    Final,
    /// Partial results, in the accumulator type.
    Partial,
}
