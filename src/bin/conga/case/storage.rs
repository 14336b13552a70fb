//! The kinds of buffer that a case can run on.

use std::sync::Arc;

use conga::cudarc::driver::{CudaSlice, CudaStream};
use conga::{Buffer, DeviceBuffer, Memory, Rank, SharedBuffer};

use super::sample::Sample;
use super::{BufferKind, Fallible};

/// As in the MPI benchmark, every size uses the front of a large allocation. Small ones lie 16 bytes apart
/// modulo a page, where glibc's `memcpy` on AMD Zen 3 would make rewriting the input six times slower.
const HEAP_BYTES: usize = 64 << 20;

pub enum Storage<T> {
    Heap(Vec<T>),
    Shared(SharedBuffer<T>),
    Device(Box<DeviceBuffer<T>>, Arc<CudaStream>),
    Cudarc(Box<CudaSlice<T>>),
}

impl<T: Sample> Buffer for Storage<T> {
    type Element = T;

    #[inline]
    fn memory(&mut self) -> Memory<'_, T> {
        match self {
            Self::Heap(buffer) => buffer.memory(),
            Self::Shared(buffer) => buffer.memory(),
            Self::Device(buffer, _) => buffer.memory(),
            Self::Cudarc(slice) => slice.memory(),
        }
    }
}

impl<T: Sample> Storage<T> {
    pub async fn filled(rank: &Rank, buffers: BufferKind, values: &[T]) -> Fallible<Self> {
        Ok(match buffers {
            BufferKind::Heap => {
                let mut buffer = Vec::with_capacity(values.len().max(HEAP_BYTES / size_of::<T>()));
                buffer.extend_from_slice(values);
                Self::Heap(buffer)
            }
            BufferKind::Shared => {
                let mut buffer = rank.alloc(values.len())?;
                buffer.copy_from_slice(values);
                Self::Shared(buffer)
            }
            BufferKind::Device => {
                let device = rank.device().await?;
                let mut buffer = device.alloc(values.len()).await?;
                device.stream().memcpy_htod(values, &mut buffer.view_mut())?;
                Self::Device(buffer.into(), device.stream().clone())
            }
            BufferKind::Cudarc => Self::Cudarc(rank.device().await?.stream().clone_htod(values)?.into()),
        })
    }

    /// On a GPU this only queues the copy: the collective must wait for it.
    #[inline]
    pub fn rewrite(&mut self, from: &Self) -> Fallible<()> {
        match (self, from) {
            (Self::Heap(into), Self::Heap(from)) => into.copy_from_slice(from),
            (Self::Shared(into), Self::Shared(from)) => into.copy_from_slice(from),
            (Self::Device(into, _), Self::Device(from, stream)) => {
                stream.memcpy_dtod(&from.view(), &mut into.view_mut())?
            }
            (Self::Cudarc(into), Self::Cudarc(from)) => from.stream().memcpy_dtod(&**from, &mut **into)?,
            _ => unreachable!("a case has one kind of buffer"),
        }
        Ok(())
    }

    pub fn on_host(&mut self) -> Fallible<&mut [T]> {
        match self {
            Self::Heap(buffer) => Ok(buffer),
            Self::Shared(buffer) => Ok(buffer),
            _ => Err("blocking calls take host memory".into()),
        }
    }

    pub fn read(self) -> Fallible<Vec<T>> {
        let (view, stream) = match &self {
            Self::Heap(buffer) => return Ok(buffer.to_vec()),
            Self::Shared(buffer) => return Ok(buffer.to_vec()),
            Self::Device(buffer, stream) => (buffer.view(), stream),
            Self::Cudarc(slice) => (slice.as_view(), slice.stream()),
        };
        let values = stream.clone_dtoh(&view)?;
        stream.synchronize()?;
        Ok(values)
    }
}
