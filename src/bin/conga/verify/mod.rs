//! Runs a collective through the public API and counts its wrong elements, for the benchmarks and the doctor.

mod sample;
mod storage;

use std::fmt;

use conga::prelude::*;
use conga::{Collective, DataType, ReduceOp, bf16, f16};
use sample::Sample;
use storage::Storage;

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

/// Decides how often a call is made.
pub trait Driver {
    async fn drive(&mut self, world: &Group, call: impl AsyncFnMut() -> Fallible<()>) -> Fallible<()>;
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

    /// Returns the wrong elements that the last call left on all ranks.
    pub async fn run(self, rank: &Rank, buffers: Buffers, driver: &mut impl Driver) -> Fallible<u64> {
        macro_rules! by_type {
            ($($variant:ident $type:ty),*) => {
                match (self.data_type, buffers) {
                    $(
                        (DataType::$variant, Buffers::Heap) => Box::pin(self.run_in::<Vec<$type>>(rank, buffers, driver)).await,
                        (DataType::$variant, Buffers::Shared) => Box::pin(self.run_in::<conga::SharedBuffer<$type>>(rank, buffers, driver)).await,
                        (DataType::$variant, _) => Box::pin(self.run_in::<storage::OnGpu<$type>>(rank, buffers, driver)).await,
                    )*
                    (other, _) => Err(format!("there is no benchmark for {other}").into()),
                }
            };
        }
        by_type!(F32 f32, F64 f64, F16 f16, Bf16 bf16, I8 i8, I32 i32, I64 i64, U8 u8, U32 u32, U64 u64)
    }

    async fn run_in<S: Storage<Element: Sample>>(
        self,
        rank: &Rank,
        buffers: Buffers,
        driver: &mut impl Driver,
    ) -> Fallible<u64> {
        let (world, Self { collective, op, root, count, .. }) = (rank.world(), self);
        let given = |rank, index| S::Element::given(op, rank, index);
        let values: Vec<_> = (0..count).map(|index| given(rank.id(), index)).collect();
        let source = S::filled(rank, buffers, &values).await?;
        let mut input = Some(S::filled(rank, buffers, &values).await?);
        let gathered = if collective == Collective::AllGather { self.output_len(rank.size()) } else { 0 };
        let mut output = Some(S::filled(rank, buffers, &vec![bytemuck::Zeroable::zeroed(); gathered]).await?);
        let call = async || {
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
        driver.drive(world, call).await?;

        let result = if collective == Collective::AllGather { output } else { input }.ok_or("the buffer was lost")?;
        let expected = |index| match collective {
            Collective::AllReduce => S::Element::reduced(op, (0..rank.size()).map(|rank| given(rank, index))),
            Collective::Broadcast => given(root, index),
            _ => given(index / count, index % count),
        };
        let wrong = result.read()?.iter().enumerate().filter(|(index, found)| **found != expected(*index)).count();
        Ok(world.all_reduce([wrong as u64], Sum).await?[0])
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, root {}) of {} × {}", self.collective, self.op, self.root, self.count, self.data_type)
    }
}
