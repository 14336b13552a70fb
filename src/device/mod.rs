//! A rank's GPU.

mod queue;

use std::fmt;
use std::sync::Arc;

use conga_actors::Node;
use conga_kernels::device::{Cuda, Gates, Span, count};
use cudarc::driver::CudaStream;
use futures::channel::oneshot;
pub use queue::{QueuedBuffer, StreamQueue};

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
            None => node.local_rank() % on_new_thread(|| count(0)).await?.max(1),
        };
        let actor = node.devices.get(ordinal)?;
        Ok(Self { cuda: actor.cuda().await?, actor, domain: node.memory.user.clone() })
    }

    /// Its number among the GPUs that this process sees.
    pub fn ordinal(&self) -> usize {
        self.cuda.ordinal()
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

    /// Makes a queue for calls on `stream`, which is any of this GPU's. The first takes a while, since it loads every
    /// kernel.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn queue(&self, stream: &Arc<CudaStream>) -> Result<StreamQueue> {
        let (cuda, stream) = (self.cuda.clone(), stream.clone());
        let gates = on_new_thread(move || cuda.load_builtin_kernels().and_then(|()| Gates::new(cuda, stream))).await?;
        Ok(StreamQueue { device: self.actor.clone(), queue: self.actor.add_queue(gates) })
    }

    /// Lets neighbours read another library's memory in place, as they do a [`DeviceBuffer`]: any buffer within these
    /// `bytes` is then lent with no copy. Memory that the driver does not export, such as a stream's pool, is still
    /// copied.
    ///
    /// CUDA forbids freeing what a neighbour has mapped. So `owner` is kept until the registration is dropped and all
    /// neighbours have unmapped the memory. Dropping it happens on a thread of Conga's.
    ///
    /// # Safety
    /// The memory belongs to this GPU's primary context, and is valid for as long as `owner` lives.
    pub unsafe fn register(&self, address: u64, bytes: usize, owner: impl Send + 'static) -> Registration {
        // SAFETY: the caller's promise.
        let span = unsafe { self.cuda.register(address, bytes, owner) };
        self.actor.register(&span);
        Registration(span)
    }
}

/// From [`Device::register`]. Dropping it ends the registration.
#[must_use = "dropping it ends the registration"]
pub struct Registration(Span);

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_in_place = self.0.handle().is_some();
        f.debug_struct("Registration").field("bytes", &self.0.len()).field("is_in_place", &is_in_place).finish()
    }
}

/// Runs one of the driver's slow calls, which must not block a rank's thread.
async fn on_new_thread<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, result) = oneshot::channel();
    std::thread::Builder::new()
        .spawn(|| drop(sender.send(call())))
        .map_err(|error| Error::system("start a thread", error))?;
    result.await.map_err(|error| Error::system("call the GPU's driver", error))?
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.ordinal()).finish()
    }
}
