//! The kinds of buffer that a case can run on.

use std::sync::Arc;

use conga::cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use conga::{Buffer, DeviceBuffer, Memory, Rank, SharedBuffer};

use super::sample::Sample;
use super::{Buffers, Fallible};

pub trait Storage: Buffer + Sized {
    async fn filled(rank: &Rank, buffers: Buffers, values: &[Self::Element]) -> Fallible<Self>;
    fn rewrite(&mut self, from: &Self) -> Fallible<()>;
    fn read(&self) -> Fallible<Vec<Self::Element>>;
}

macro_rules! on_host {
    ($($buffer:ident: $allocate:expr),*) => {$(
        impl<T: Sample> Storage for $buffer<T> {
            async fn filled(rank: &Rank, _: Buffers, values: &[T]) -> Fallible<Self> {
                let allocate: fn(&Rank, usize) -> conga::Result<Self> = $allocate;
                let mut buffer = allocate(rank, values.len())?;
                buffer.copy_from_slice(values);
                Ok(buffer)
            }

            fn rewrite(&mut self, from: &Self) -> Fallible<()> {
                self.copy_from_slice(from);
                Ok(())
            }

            fn read(&self) -> Fallible<Vec<T>> {
                Ok(self.to_vec())
            }
        }
    )*};
}

on_host!(Vec: |_, len| Ok(vec![T::zeroed(); len]), SharedBuffer: Rank::alloc);

pub struct OnGpu<T>(Arc<CudaStream>, Allocation<T>);

enum Allocation<T> {
    Conga(DeviceBuffer<T>),
    Cudarc(CudaSlice<T>),
}

impl<T: Sample> Allocation<T> {
    fn view(&self) -> CudaView<'_, T> {
        match self {
            Self::Conga(buffer) => buffer.view(),
            Self::Cudarc(slice) => slice.as_view(),
        }
    }

    fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        match self {
            Self::Conga(buffer) => buffer.view_mut(),
            Self::Cudarc(slice) => slice.as_view_mut(),
        }
    }
}

impl<T: Sample> Buffer for OnGpu<T> {
    type Element = T;

    fn memory(&mut self) -> Memory<'_, T> {
        match &mut self.1 {
            Allocation::Conga(buffer) => buffer.memory(),
            Allocation::Cudarc(slice) => slice.memory(),
        }
    }
}

impl<T: Sample> Storage for OnGpu<T> {
    async fn filled(rank: &Rank, buffers: Buffers, values: &[T]) -> Fallible<Self> {
        let device = rank.device().await?;
        let stream = device.stream().clone();
        let allocation = if matches!(buffers, Buffers::Cudarc) {
            Allocation::Cudarc(stream.clone_htod(values)?)
        } else {
            let mut buffer = device.alloc(values.len()).await?;
            stream.memcpy_htod(values, &mut buffer.view_mut())?;
            Allocation::Conga(buffer)
        };
        stream.synchronize()?;
        Ok(Self(stream, allocation))
    }

    /// Only queues the copy: the collective must wait for it.
    fn rewrite(&mut self, from: &Self) -> Fallible<()> {
        Ok(self.0.memcpy_dtod(&from.1.view(), &mut self.1.view_mut())?)
    }

    fn read(&self) -> Fallible<Vec<T>> {
        let values = self.0.clone_dtoh(&self.1.view())?;
        self.0.synchronize()?;
        Ok(values)
    }
}
