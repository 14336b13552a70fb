//! Leaves a thread's CUDA state as it was found.
//!
//! The CUDA runtime takes its current device from the thread's context, which cudarc changes at will. And while any
//! thread captures a graph, another's allocation or query spoils the capture unless that thread's mode is relaxed.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use conga_core::{Error, Result};
use cudarc::driver::sys::{self, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, DriverError, result};

use super::within;

/// While it lives, the thread's capture mode is relaxed. Dropping it puts back that and the thread's context.
pub struct ThreadStateGuard {
    context: Option<sys::CUcontext>,
    mode: CUstreamCaptureMode,
    _on_one_thread: PhantomData<*const ()>,
}

impl ThreadStateGuard {
    /// The driver must have been loaded.
    pub fn begin() -> Self {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps the value with the thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Self { context: result::ctx::get_current().ok().flatten(), mode, _on_one_thread: PhantomData }
    }
}

impl Drop for ThreadStateGuard {
    fn drop(&mut self) {
        // SAFETY: both were the thread's a moment ago. A null context unbinds the one that was bound since.
        unsafe {
            if result::ctx::get_current().is_ok_and(|now| now != self.context) {
                sys::cuCtxSetCurrent(self.context.unwrap_or_default());
            }
            sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
        }
    }
}

/// A value that is dropped under a [`ThreadStateGuard`], since cudarc's destructors change the thread's context.
pub(super) struct Guarded<T>(ManuallyDrop<T>);

impl<T> Guarded<T> {
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _guard = ThreadStateGuard::begin();
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// Fails if work on `stream` would be captured and not run.
///
/// # Safety
/// `stream` is a live stream of `context`.
pub(super) unsafe fn check_uncaptured(context: &CudaContext, stream: sys::CUstream) -> Result<()> {
    // SAFETY: the caller's promise.
    let is_captured = within(context, "look at a stream", || match unsafe { result::stream::is_capturing(stream) } {
        // The default stream cannot be used while one that it synchronises with is captured.
        Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) => Ok(true),
        status => status.map(|status| status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
    })?;
    let problem = "the stream is being captured into a CUDA graph, which cannot hold Conga's calls";
    if is_captured { Err(Error::Device { ordinal: context.ordinal(), problem: problem.into() }) } else { Ok(()) }
}
