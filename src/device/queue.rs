//! Calls in the order of a CUDA stream.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use conga_actors::device::{self, Queue};
use conga_kernels::device::{DeviceMemory, Gate};
use cudarc::driver::DevicePtrMut;
use futures::{FutureExt, TryFutureExt};

use crate::{Buffer, Element, Memory, Result};

/// Puts calls into a CUDA stream, as NCCL does: the host goes on at once, and the stream's later kernels see the result.
/// [`Device::queue`](crate::Device::queue) makes one.
///
/// ```no_run
/// # use conga::prelude::*;
/// # async fn step(rank: Rank) -> conga::Result<()> {
/// let device = rank.device().await?;
/// let queue = device.queue(device.stream()).await?;
/// let mut gradients = device.alloc::<f32>(1 << 20).await?;
/// // … launch the kernels that write the gradients …
/// let reduced = queue.enqueue([&mut gradients], |[gradients]| rank.world().all_reduce(gradients, Sum))?;
/// // … launch those that read them …
/// reduced.await?; // Only now is it known that they read the sums.
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct StreamQueue {
    pub(super) device: Arc<device::Device>,
    pub(super) queue: Arc<Queue>,
}

impl StreamQueue {
    /// Has `call` begin any collective, send, receive or window operation on `buffers`. That starts on the GPU after the
    /// stream's work so far, and the stream's later work waits for it. The buffers are any of cudarc's slices and views,
    /// or [`DeviceBuffer`](crate::DeviceBuffer)s.
    ///
    /// The future only reports the outcome. A call that fails lets the stream go on too, with anything in its buffers. If
    /// no future has reported that, the next `enqueue` fails with it and begins nothing, or else the rank's shutdown does.
    ///
    /// A send and a receive that depend on each other go in one call, such as [`send_recv`](crate::Group::send_recv).
    ///
    /// # Cancel safety
    /// Dropping the future has no effect: the call goes on.
    pub fn enqueue<T: Element, const N: usize, C, F, R>(
        &self,
        mut buffers: [&mut dyn DevicePtrMut<T>; N],
        call: C,
    ) -> Result<impl Future<Output = Result<()>> + Send + use<T, N, C, F, R>>
    where
        C: FnOnce([QueuedBuffer<T>; N]) -> F,
        F: Future<Output = Result<R>> + Send + 'static,
        R: 'static,
    {
        self.queue.check()?;
        self.queue.gates.around(&mut buffers, |memories, gate| {
            let queued = |index: usize| QueuedBuffer {
                memory: memories[index].clone(),
                _gate: gate.clone(),
                _elements: PhantomData,
            };
            self.device.follow(&self.queue, gate, call(std::array::from_fn(queued)).map_ok(drop).boxed())
        })
    }
}

/// What [`StreamQueue::enqueue`] gives a call in place of a buffer. The stream waits until it is dropped.
pub struct QueuedBuffer<T> {
    memory: DeviceMemory,
    _gate: Arc<Gate>,
    _elements: PhantomData<fn() -> T>,
}

impl<T: Element> Buffer for QueuedBuffer<T> {
    type Element = T;
    const BORROWED: bool = true;

    fn memory(&mut self) -> Memory<'_, T> {
        Memory::on_device(self.memory.clone())
    }
}

impl fmt::Debug for StreamQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamQueue").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for QueuedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuedBuffer").field("bytes", &self.memory.span.len()).finish_non_exhaustive()
    }
}
