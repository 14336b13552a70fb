//! Runs a collective through the public API and counts its wrong elements, for the benchmarks and the doctor.

pub mod method;
mod sample;
mod storage;

use std::fmt;

use conga::prelude::*;
use conga::{Collective, DataType, ReduceOp, bf16, f16};
use method::Timing;
pub use sample::Sample;
pub use storage::Storage;

pub type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum BufferKind {
    /// `Vec`s.
    Heap,
    /// From `Rank::alloc`.
    Shared,
    /// From `Device::alloc`.
    Device,
    /// cudarc's own `CudaSlice`s.
    Cudarc,
}

/// How often a call is made.
#[derive(Clone, Copy)]
pub enum Repetition {
    /// The second call finds cached plans, pools and handles.
    Twice,
    Timed,
}

pub struct CaseResult {
    /// A call's time, with its input rewritten each time; 0 unless it was timed.
    pub microseconds: f64,
    /// The wrong elements that the last call left on all ranks.
    pub wrong: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: ReduceOp,
    pub root: usize,
    /// Elements in each block.
    pub count: usize,
}

impl Case {
    /// The element types that a case can have.
    pub const TYPES: [DataType; 10] = {
        use DataType::*;
        [F32, F64, F16, Bf16, I8, I32, I64, U8, U32, U64]
    };

    /// The case whose larger buffer has about `bytes`.
    pub fn sized(collective: Collective, data_type: DataType, op: ReduceOp, bytes: usize, ranks: usize) -> Self {
        let blocks = collective.blocks(ranks);
        Self { collective, data_type, op, root: 0, count: bytes / data_type.size() / blocks[0].max(blocks[1]) }
    }

    /// The size of the larger buffer.
    pub fn bytes(&self, ranks: usize) -> usize {
        let blocks = self.collective.blocks(ranks);
        self.count * self.data_type.size() * blocks[0].max(blocks[1])
    }

    /// `group` is the world, with whatever algorithm is to run it.
    pub async fn run(self, rank: &Rank, group: &Group, buffers: BufferKind, calls: Repetition) -> Fallible<CaseResult> {
        macro_rules! by_type {
            ($($variant:ident $type:ty),*) => {
                match self.data_type {
                    $(DataType::$variant => Box::pin(self.run_as::<$type>(rank, group, buffers, calls)).await,)*
                    other => Err(format!("there is no benchmark for {other}").into()),
                }
            };
        }
        by_type!(F32 f32, F64 f64, F16 f16, Bf16 bf16, I8 i8, I32 i32, I64 i64, U8 u8, U32 u32, U64 u64)
    }

    async fn run_as<T: Sample>(
        self,
        rank: &Rank,
        group: &Group,
        buffers: BufferKind,
        calls: Repetition,
    ) -> Fallible<CaseResult> {
        let Self { collective, op, root, .. } = self;
        let [source, mut input, mut output] = self.buffers::<T>(rank, buffers).await?;
        let (mut timing, mut untimed) = (matches!(calls, Repetition::Timed).then(|| Timing::new(rank.world())), 0..2);
        let has_input = self.has_input(rank);
        while if let Some(timing) = &mut timing { timing.again().await? } else { untimed.next().is_some() } {
            if has_input {
                input.rewrite(&source)?;
            }
            match collective {
                Collective::Barrier => group.barrier().await?,
                Collective::AllReduce => input = group.all_reduce(input, op).await?,
                Collective::Broadcast => input = group.broadcast(input, root).await?,
                Collective::Reduce => input = group.reduce(input, op, root).await?,
                Collective::Scan => input = group.scan(input, op).await?,
                Collective::ExclusiveScan => input = group.exclusive_scan(input, op).await?,
                Collective::AllGather => (input, output) = group.all_gather_into(input, output).await?,
                Collective::Gather => (input, output) = group.gather_into(input, output, root).await?,
                Collective::Scatter => (input, output) = group.scatter_into(input, output, root).await?,
                Collective::ReduceScatter => (input, output) = group.reduce_scatter_into(input, output, op).await?,
                Collective::AllToAll => (input, output) = group.all_to_all_into(input, output).await?,
                other => return Err(format!("there is no benchmark for {other}").into()),
            }
        }
        Ok(CaseResult {
            microseconds: timing.map_or(0.0, Timing::microseconds),
            wrong: self.count_wrong(rank, input, output).await?,
        })
    }

    /// What the input is rewritten from, the input, and the output. That is empty if the call works in place.
    pub async fn buffers<T: Sample>(&self, rank: &Rank, kind: BufferKind) -> Fallible<[Storage<T>; 3]> {
        let [inputs, outputs] = self.collective.blocks(rank.size()).map(|blocks| blocks * self.count);
        let values: Vec<_> = (0..inputs).map(|index| T::given(self.op, rank.id(), index)).collect();
        let apart = vec![T::zeroed(); if self.collective.is_in_place() { 0 } else { outputs }];
        let filled = |values| Storage::filled(rank, kind, values);
        Ok([filled(&values).await?, filled(&values).await?, filled(&apart).await?])
    }

    /// Whether the call reads this rank's input, which must then be rewritten each time.
    pub fn has_input(&self, rank: &Rank) -> bool {
        !matches!(self.collective, Collective::Broadcast | Collective::Scatter) || rank.id() == self.root
    }

    /// The wrong elements that a call has left on all ranks.
    pub async fn count_wrong<T: Sample>(&self, rank: &Rank, input: Storage<T>, output: Storage<T>) -> Fallible<u64> {
        let result = if self.collective.is_in_place() { input } else { output }.read()?;
        let wrong = result.iter().enumerate().filter(|(index, found)| **found != self.expected(rank, *index)).count();
        Ok(rank.world().all_reduce([wrong as u64], Sum).await?[0])
    }

    /// The serial answer.
    fn expected<T: Sample>(&self, rank: &Rank, index: usize) -> T {
        let (Self { op, root, count, .. }, me) = (*self, rank.id());
        let given = |rank, index| T::given(op, rank, index);
        let reduced = |ranks: usize, index| T::reduced(op, (0..ranks).map(|rank| given(rank, index)));
        match self.collective {
            Collective::Reduce if me != root => given(me, index),
            Collective::AllReduce | Collective::Reduce => reduced(rank.size(), index),
            Collective::ReduceScatter => reduced(rank.size(), me * count + index),
            Collective::Scan => reduced(me + 1, index),
            Collective::ExclusiveScan if me > 0 => reduced(me, index),
            Collective::Broadcast => given(root, index),
            Collective::Scatter => given(root, me * count + index),
            Collective::Gather if me != root => T::zeroed(),
            Collective::AllGather | Collective::Gather => given(index / count, index % count),
            Collective::AllToAll => given(index / count, me * count + index % count),
            _ => given(me, index),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, root {}) of {} × {}", self.collective, self.op, self.root, self.count, self.data_type)
    }
}
