//! CUDA through its driver alone, which is loaded when a device is first opened.

mod buffer;
mod gate;
mod launch;
mod library;
mod memory;
mod stream;
mod thread_state;

use std::sync::Arc;

pub use buffer::{DeviceBuffer, foreign};
use conga_core::{Error, Result};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
pub use gate::{AllGatesOpen, Gate, Gates};
pub use library::count;
pub use memory::Pinned;
use parking_lot::Mutex;
pub use stream::{Fence, Stream};
use thread_state::Guarded;
pub use thread_state::ThreadStateGuard;

use super::{DeviceMemory, Handle, Kernel, MOST_SOURCES, Op, Span};

/// One GPU's primary context. Every call may block.
pub struct Cuda {
    kernels: Arc<Guarded<launch::Kernels>>,
    /// The words that streams wait on.
    words: Mutex<Vec<Arc<gate::GateWord>>>,
    /// The stream that users' work on Conga's buffers goes to.
    user_stream: Guarded<Arc<CudaStream>>,
    /// A second handle to the context, apart from the user's stream's, since cudarc stores deferred errors in the
    /// handle.
    context: Context,
}

type Context = Arc<Guarded<Arc<CudaContext>>>;

fn failure(ordinal: usize, doing: &str, error: DriverError) -> Error {
    let reason = error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into());
    Error::Device { ordinal, problem: format!("cannot {doing}: {reason}") }
}

/// Runs `call` with `context` current.
fn within<T>(context: &CudaContext, doing: &str, call: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
    let _guard = ThreadStateGuard::begin();
    // SAFETY: the context is alive.
    let bound = unsafe { result::ctx::set_current(context.cu_ctx()) };
    bound.and_then(|()| call()).map_err(|error| failure(context.ordinal(), doing, error))
}

/// Creates the user's stream. With event tracking on, cudarc would synchronise the context for a handle's first stream,
/// which breaks any graph capture. Skipping that is safe, since the handle has no memory yet.
fn first_stream(ordinal: usize) -> Result<Arc<CudaStream>, DriverError> {
    let context = CudaContext::new(ordinal)?;
    // SAFETY: tracking is on again before any slice is made.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream();
    // SAFETY: as above.
    unsafe { context.enable_event_tracking() };
    stream
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let count = count(ordinal)?;
        if ordinal >= count {
            return Err(Error::Device { ordinal, problem: format!("no such device: this process sees {count}") });
        }
        let open = || {
            let (_guard, context) = (ThreadStateGuard::begin(), CudaContext::new(ordinal)?);
            // SAFETY: no slice is ever made from this value.
            unsafe { context.disable_event_tracking() };
            Ok(Arc::new(Self {
                kernels: launch::Kernels::of(ordinal),
                words: Mutex::default(),
                user_stream: Guarded::new(first_stream(ordinal)?),
                context: Arc::new(Guarded::new(context)),
            }))
        };
        open().map_err(|error| failure(ordinal, "open the device", error))
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    pub fn user_stream(&self) -> &Arc<CudaStream> {
        &self.user_stream
    }

    fn attempt<T>(&self, doing: &str, call: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        within(&self.context, doing, call)
    }
}
