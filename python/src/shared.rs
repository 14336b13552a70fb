//! What a job's groups, steps and tensors all hold.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use conga::cudarc::driver::CudaStream;
use conga::{Buffer, Device, Rank, StreamQueue};
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;

use crate::driver::Driver;
use crate::raised;
use crate::waiting::block_on;

pub struct JobState {
    pub rank: Rank,
    pub driver: Driver,
    pub devices: Mutex<HashMap<usize, Device>>,
    /// By GPU and stream.
    pub queues: Mutex<HashMap<(usize, usize), GpuQueue>>,
}

type GpuQueue = (StreamQueue, Arc<CudaStream>);

/// The address of torch's current stream on a GPU.
pub fn current_stream(py: Python<'_>, ordinal: usize) -> PyResult<usize> {
    let stream = py.import(intern!(py, "torch.cuda"))?.call_method1(intern!(py, "current_stream"), (ordinal,))?;
    stream.getattr(intern!(py, "cuda_stream"))?.extract()
}

impl JobState {
    pub fn device(&self, py: Python<'_>, ordinal: usize) -> PyResult<Device> {
        if let Some(device) = self.devices.lock().get(&ordinal) {
            return Ok(device.clone());
        }
        let device = block_on(py, self.rank.device_at(ordinal))?;
        self.devices.lock().insert(ordinal, device.clone());
        Ok(device)
    }

    fn queue(&self, py: Python<'_>, ordinal: usize) -> PyResult<GpuQueue> {
        let key = (ordinal, current_stream(py, ordinal)?);
        if let Some(queue) = self.queues.lock().get(&key) {
            return Ok(queue.clone());
        }
        let device = self.device(py, ordinal)?;
        // SAFETY: torch's streams belong to the GPU's primary context, and it never destroys them.
        let stream = unsafe { device.stream().context().wrap_borrowed_stream(with_exposed_provenance_mut(key.1)) };
        let queue = (block_on(py, device.queue(&stream))?, stream);
        Ok(self.queues.lock().entry(key).or_insert(queue).clone())
    }

    pub fn hold_current_stream(
        &self,
        py: Python<'_>,
        ordinal: usize,
        until: impl Future<Output = conga::Result<()>> + Send + 'static,
    ) -> PyResult<()> {
        let (queue, stream) = self.queue(py, ordinal)?;
        // The stream waits for as long as a call holds a buffer, even an empty one.
        py.detach(|| {
            let mut nothing = stream.null::<u8>().map_err(|error| raised(error.to_string()))?;
            queue
                .enqueue([&mut nothing], |[mut held]| {
                    held.memory();
                    async move { until.await.map(|()| held) }
                })
                .map(drop)
                .map_err(raised)
        })
    }
}

/// Drops its value only in the process that made it. Dropping a rank or a group tells the peers, which a forked child
/// must never do in its parent's name.
pub struct ForkGuard<T> {
    value: ManuallyDrop<T>,
    process: u32,
}

impl<T> ForkGuard<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: std::process::id() }
    }
}

impl<T> std::ops::Deref for ForkGuard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
