//! Buffers of every kind, whose contents are still on their way down the user's stream.

use std::time::Duration;

use conga::cudarc::driver::CudaSlice;
use conga::prelude::*;
use conga::{Buffer, DeviceBuffer, Memory, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Host,
    Own,
    Foreign,
}

pub const ON_GPU: [Kind; 2] = [Kind::Own, Kind::Foreign];
pub const KINDS: [Kind; 3] = [Kind::Host, Kind::Own, Kind::Foreign];

#[derive(Debug)]
pub enum Numbers {
    Host(Vec<u32>),
    Own(DeviceBuffer<u32>),
    Foreign(CudaSlice<u32>),
}

impl Buffer for Numbers {
    type Element = u32;

    fn memory(&mut self) -> Memory<'_, u32> {
        match self {
            Self::Host(numbers) => numbers.memory(),
            Self::Own(numbers) => numbers.memory(),
            Self::Foreign(numbers) => numbers.memory(),
        }
    }
}

impl Kind {
    pub async fn holding(self, rank: &Rank, values: &[u32]) -> Result<Numbers> {
        let device = rank.device().await?;
        Ok(match self {
            Self::Host => Numbers::Host(values.to_vec()),
            Self::Own => {
                let mut buffer = device.alloc(values.len()).await?;
                device.stream().memcpy_htod(values, &mut buffer).unwrap();
                Numbers::Own(buffer)
            }
            Self::Foreign => Numbers::Foreign(device.stream().clone_htod(values).unwrap()),
        })
    }
}

impl Numbers {
    pub fn read(&self) -> Vec<u32> {
        match self {
            Self::Host(numbers) => numbers.clone(),
            Self::Own(numbers) => numbers.to_vec().unwrap(),
            Self::Foreign(numbers) => numbers.stream().clone_dtoh(numbers).unwrap(),
        }
    }
}

pub fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 31 + rank * 1_000_003) as u32).collect()
}

pub fn sums(ranks: impl IntoIterator<Item = usize>, len: usize) -> Vec<u32> {
    let add = |total: Vec<u32>, rank| total.iter().zip(values(rank, len)).map(|(a, b)| a.wrapping_add(b)).collect();
    ranks.into_iter().fold(vec![0; len], add)
}

pub async fn checked_sum(rank: &Rank, group: &Group, kind: Kind, len: usize) -> Result<()> {
    let sum = group.all_reduce(kind.holding(rank, &values(rank.id(), len)).await?, Sum).await?;
    assert!(sum.read() == sums(group.ids(), len), "{len} elements in {kind:?} memory");
    Ok(())
}

pub async fn until(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..12_000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("never: {what}");
}

/// For a kernel that the stand-in knows by name.
pub fn shift_and_add() -> conga::UserOp<u32> {
    let on_host = |total: &mut u32, next: &u32| *total = total.wrapping_mul(3).wrapping_add(*next);
    // SAFETY: the stand-in's kernel of that name does the same.
    unsafe { conga::UserOp::new("shift and add", on_host).with_kernel("// shift_and_add", "shift_and_add") }
}

pub fn shifted_sums(ranks: usize, len: usize) -> Vec<u32> {
    let combine = |total: Vec<u32>, rank| {
        total.iter().zip(values(rank, len)).map(|(a, b)| a.wrapping_mul(3).wrapping_add(b)).collect()
    };
    (1..ranks).fold(values(0, len), combine)
}
