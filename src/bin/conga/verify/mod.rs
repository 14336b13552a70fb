//! Runs a collective through the public API and counts its wrong elements, for the benchmarks and the doctor.

mod sample;
mod storage;

use std::fmt;

use conga::prelude::*;
use conga::{Collective, DataType, ReduceOp, bf16, f16};
use sample::Sample;
pub use storage::Storage;

pub type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Buffers {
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
pub enum Calls {
    /// The second call finds cached plans, pools and handles.
    Twice,
    Timed,
}

pub struct Report {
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
    /// Elements that each rank passes.
    pub count: usize,
}

impl Case {
    /// The case whose output has about `bytes`.
    pub fn sized(collective: Collective, data_type: DataType, op: ReduceOp, bytes: usize, ranks: usize) -> Self {
        let count = bytes / data_type.size() / if collective == Collective::AllGather { ranks } else { 1 };
        Self { collective, data_type, op, root: 0, count }
    }

    pub fn output_len(&self, ranks: usize) -> usize {
        self.count * if self.collective == Collective::AllGather { ranks } else { 1 }
    }

    pub async fn run(self, rank: &Rank, buffers: Buffers, calls: Calls) -> Fallible<Report> {
        macro_rules! by_type {
            ($($variant:ident $type:ty),*) => {
                match self.data_type {
                    $(DataType::$variant => Box::pin(self.run_as::<$type>(rank, buffers, calls)).await,)*
                    other => Err(format!("there is no benchmark for {other}").into()),
                }
            };
        }
        by_type!(F32 f32, F64 f64, F16 f16, Bf16 bf16, I8 i8, I32 i32, I64 i64, U8 u8, U32 u32, U64 u64)
    }

    async fn run_as<T: Sample>(self, rank: &Rank, buffers: Buffers, calls: Calls) -> Fallible<Report> {
        let (world, Self { collective, op, root, count, .. }) = (rank.world(), self);
        let given = |rank, index| T::given(op, rank, index);
        let values: Vec<_> = (0..count).map(|index| given(rank.id(), index)).collect();
        let source = Storage::filled(rank, buffers, &values).await?;
        let mut input = Some(Storage::filled(rank, buffers, &values).await?);
        let gathered = if collective == Collective::AllGather { self.output_len(rank.size()) } else { 0 };
        let mut output = Some(Storage::filled(rank, buffers, &vec![T::zeroed(); gathered]).await?);
        let mut call = async || {
            let mut buffer = input.take().ok_or("the buffer was lost")?;
            if collective != Collective::Broadcast || rank.id() == root {
                buffer.rewrite(&source)?;
            }
            input = Some(match collective {
                Collective::AllReduce => world.all_reduce(buffer, op).await?,
                Collective::Broadcast => world.broadcast(buffer, root).await?,
                _ => {
                    let (buffer, gathered) =
                        world.all_gather_into(buffer, output.take().ok_or("the buffer was lost")?).await?;
                    output = Some(gathered);
                    buffer
                }
            });
            Ok(())
        };
        let microseconds = match calls {
            Calls::Twice => call().await.and(call().await).map(|()| 0.0)?,
            Calls::Timed => crate::bench::method::microseconds(world, call).await?,
        };

        let result = if collective == Collective::AllGather { output } else { input }.ok_or("the buffer was lost")?;
        let expected = |index| match collective {
            Collective::AllReduce => T::reduced(op, (0..rank.size()).map(|rank| given(rank, index))),
            Collective::Broadcast => given(root, index),
            _ => given(index / count, index % count),
        };
        let wrong = result.read()?.iter().enumerate().filter(|(index, found)| **found != expected(*index)).count();
        Ok(Report { microseconds, wrong: world.all_reduce([wrong as u64], Sum).await?[0] })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, root {}) of {} × {}", self.collective, self.op, self.root, self.count, self.data_type)
    }
}
