//! Calls in the order of a CUDA stream.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use conga_actors::device::{self, Queue};
use conga_kernels::device::{DeviceMemory, Gate};
use cudarc::driver::DevicePtrMut;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use crate::{Buffer, Element, Error, Memory, Result};

/// Puts calls into a CUDA stream, as NCCL does: the host goes on at once, and the stream's later kernels see the
/// result. [`Device::queue`](crate::Device::queue) makes one.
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
    /// Has `call` begin any collective, send, receive or window operation on `buffers`. That starts on the GPU after
    /// the stream's work so far, and the stream's later work waits for it. The buffers are any of cudarc's slices and
    /// views, or [`DeviceBuffer`](crate::DeviceBuffer)s.
    ///
    /// The future only reports success or failure, and not the call's value. A call that fails lets the stream go on
    /// too, with anything in its buffers. If no future has reported that, the next `enqueue` fails with it and begins
    /// nothing, or else the rank's shutdown does.
    ///
    /// `call` must begin its call at once, so an async block is refused. A send and a receive that depend on each other
    /// go in one call, such as [`send_recv`](crate::Group::send_recv).
    ///
    /// # Cancel safety
    /// Dropping the future has no effect: the call goes on.
    pub fn enqueue<T: Element, const N: usize, F, R: 'static>(
        &self,
        mut buffers: [&mut dyn DevicePtrMut<T>; N],
        call: impl FnOnce([QueuedBuffer<T>; N]) -> F,
    ) -> Result<BoxFuture<'static, Result<()>>>
    where
        F: Future<Output = Result<R>> + Send + 'static,
    {
        self.queue.check()?;
        self.queue.gates.around(&mut buffers, |memories, gate| {
            let (enqueuing, unused) = (Arc::new(()), Arc::new(()));
            let call = call(std::array::from_fn(|index| QueuedBuffer {
                memory: memories[index].clone(),
                enqueuing: Arc::downgrade(&enqueuing),
                unused: Some(unused.clone()),
                _gate: gate.clone(),
                _elements: PhantomData,
            }));
            if Arc::strong_count(&unused) > 1 {
                return Err(too_late());
            }
            Ok(self.device.follow(&self.queue, gate, call.map_ok(drop).boxed()).boxed())
        })?
    }
}

/// A call that began after `enqueue` had returned would have no fixed place in its group's order.
fn too_late() -> Error {
    Error::invalid("a queued call must begin before `enqueue` returns: give it the call itself, not an async block")
}

/// What [`StreamQueue::enqueue`] gives a call in place of a buffer. The stream waits until it is dropped.
pub struct QueuedBuffer<T> {
    memory: DeviceMemory,
    /// Dead once `enqueue` has returned, after which no call may take the buffer.
    enqueuing: Weak<()>,
    /// Cleared when a call takes the buffer. `enqueue` counts the references, to find buffers that none has taken.
    unused: Option<Arc<()>>,
    _gate: Arc<Gate>,
    _elements: PhantomData<fn() -> T>,
}

impl<T: Element> Buffer for QueuedBuffer<T> {
    type Element = T;
    const BORROWED: bool = true;

    fn memory(&mut self) -> Memory<'_, T> {
        self.unused = None;
        Memory::on_device(if self.enqueuing.strong_count() > 0 { Ok(self.memory.clone()) } else { Err(too_late()) })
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
