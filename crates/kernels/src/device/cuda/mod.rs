//! CUDA through its driver alone, which is loaded when a device is first opened.

mod buffer;
mod launch;
mod memory;
mod stream;

use std::collections::HashMap;
use std::sync::Arc;

pub use buffer::{DeviceBuffer, foreign};
use conga_core::{Error, Result};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DriverError, sys};
use parking_lot::Mutex;

use super::{Driver, Handle, Pinned, Span, Stream};

pub struct Cuda {
    context: Arc<CudaContext>,
    /// The stream that users' work on Conga's buffers goes to.
    user_stream: Arc<CudaStream>,
    /// Those that have been loaded.
    kernels: Mutex<HashMap<launch::Entry, CudaFunction>>,
}

fn failure(ordinal: usize, doing: &str, error: DriverError) -> Error {
    let reason = error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into());
    Error::Device { ordinal, problem: format!("cannot {doing}: {reason}") }
}

/// How many GPUs this process sees. `ordinal` is for the error.
pub fn count(ordinal: usize) -> Result<usize> {
    // SAFETY: it only tries to load the library, without which every other call panics.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device { ordinal, problem: "no NVIDIA driver (libcuda) is installed on this host".into() });
    }
    Ok(CudaContext::device_count().map_err(|error| failure(ordinal, "start CUDA", error))? as usize)
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let count = count(ordinal)?;
        if ordinal >= count {
            return Err(Error::Device { ordinal, problem: format!("no such device: this process sees {count}") });
        }
        let open = || {
            let context = CudaContext::new(ordinal)?;
            Ok(Arc::new(Self { user_stream: context.new_stream()?, context, kernels: Default::default() }))
        };
        open().map_err(|error| failure(ordinal, "open the device", error))
    }

    pub fn user_stream(&self) -> &Arc<CudaStream> {
        &self.user_stream
    }

    /// Runs `call` with the context bound to this thread.
    fn attempt<T>(&self, doing: &str, call: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        self.context
            .bind_to_thread()
            .and_then(|()| call())
            .map_err(|error| failure(self.context.ordinal(), doing, error))
    }
}

impl Driver for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Span> {
        memory::allocate(self, bytes)
    }

    fn map(&self, handle: &Handle) -> Result<Span> {
        memory::map(self, handle)
    }

    fn pin(&self, bytes: usize) -> Result<Pinned> {
        memory::pin(self, bytes)
    }

    fn stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::Queue::new(self)?))
    }
}
