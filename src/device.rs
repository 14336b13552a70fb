//! A rank's GPU.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use conga_actors::Node;
use conga_kernels::device::cuda::{self, Cuda};
use cudarc::driver::CudaStream;
use futures::channel::oneshot;

use crate::memory::Domain;
use crate::{DeviceBuffer, Element, Error, Result};

/// A GPU, from [`Rank::device`](crate::Rank::device).
///
/// Collectives take its [`DeviceBuffer`]s, and any cudarc `CudaSlice`. They start after the work already
/// queued for the buffer, and their future resolves once the GPU has finished.
#[derive(Clone)]
pub struct Device {
    actor: Arc<conga_actors::device::Device>,
    cuda: Arc<Cuda>,
    domain: Domain,
}

impl Device {
    pub(crate) async fn open(node: &Node, ordinal: Option<usize>) -> Result<Self> {
        let ordinal = match ordinal.or(node.settings.gpu) {
            Some(ordinal) => ordinal,
            None => node.local_rank() % count().await?.max(1),
        };
        let actor = node.devices.get(ordinal)?;
        let driver: Arc<dyn Any + Send + Sync> = actor.driver().await?;
        Ok(Self {
            actor,
            cuda: driver.downcast().expect("users' devices are CUDA's"),
            domain: node.memory.user.clone(),
        })
    }

    /// Its number among the GPUs that this process sees.
    pub fn ordinal(&self) -> usize {
        self.stream().context().ordinal()
    }

    /// The stream for your own copies and kernels on its buffers.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.cuda.user_stream()
    }

    pub(crate) fn cuda(&self) -> &Cuda {
        &self.cuda
    }

    /// A buffer of `len` zeros.
    ///
    /// # Cancel safety
    /// Dropping the future frees the memory.
    pub async fn alloc<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.alloc_in(&self.domain, len).await
    }

    /// As [`alloc`](Self::alloc), at the charge of `domain`.
    ///
    /// # Cancel safety
    /// Dropping the future frees the memory.
    pub async fn alloc_in<T: Element>(&self, domain: &Domain, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::zeroed(&self.cuda, self.actor.allocate(domain, len.saturating_mul(size_of::<T>())).await?)
    }
}

/// Starting CUDA takes long, and must not block a rank's thread.
async fn count() -> Result<usize> {
    let (sender, counted) = oneshot::channel();
    std::thread::Builder::new()
        .spawn(|| sender.send(cuda::count(0)))
        .map_err(|error| Error::system("start a thread", error))?;
    counted.await.map_err(|error| Error::system("count the GPUs", error))?
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.ordinal()).finish()
    }
}
