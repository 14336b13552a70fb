//! Users' buffers on a GPU.

use std::fmt;
use std::sync::Arc;

use conga_core::{Element, Result};
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtrMut};

use super::memory::Unowned;
use super::{Cuda, failure};
use crate::device::{DeviceMemory, Span};

/// A cudarc slice as it is once the work queued for it so far has run.
pub fn foreign<T>(slice: &mut CudaSlice<T>) -> Result<DeviceMemory> {
    let (stream, ordinal, bytes) = (slice.stream().clone(), slice.ordinal(), slice.num_bytes());
    // This makes the slice's own stream wait for its uses on other streams.
    let (address, _) = slice.device_ptr_mut(&stream);
    let event = stream.record_event(None).map_err(|error| failure(ordinal, "record an event", error))?;
    Ok(DeviceMemory { ordinal, span: Span::new(Arc::new(Unowned(address)), bytes), ready: Arc::new(event) })
}

/// GPU memory that ranks on one host read in place, over CUDA IPC.
///
/// Use it with cudarc through [`view`](Self::view) and [`view_mut`](Self::view_mut). Allocating and first use
/// take milliseconds, so keep a buffer across calls.
pub struct DeviceBuffer<T> {
    /// Never dropped: `span` owns the memory.
    slice: Option<CudaSlice<T>>,
    span: Span,
}

impl<T: Element> DeviceBuffer<T> {
    #[doc(hidden)]
    pub fn zeroed(cuda: &Cuda, span: Span) -> Result<Self> {
        let stream = &cuda.user_stream;
        // SAFETY: the span is a live allocation of this length, which `Drop` keeps cudarc from freeing.
        let mut slice = unsafe { stream.upgrade_device_ptr::<T>(span.address(), span.len() / size_of::<T>()) };
        let cleared = cuda.attempt("clear memory", || {
            let (address, _written) = slice.device_ptr_mut(stream);
            // SAFETY: as above.
            unsafe { cudarc::driver::result::memset_d8_async(address, 0, span.len(), stream.cu_stream()) }
        });
        let buffer = Self { slice: Some(slice), span };
        cleared.map(|()| buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.len() / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// The elements, for copies and kernels that read them.
    pub fn view(&self) -> CudaView<'_, T> {
        self.slice.as_ref().expect("taken only on drop").as_view()
    }

    /// The elements, for copies and kernels that write them. A later collective waits for that work.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_mut().expect("taken only on drop").as_view_mut()
    }

    #[doc(hidden)]
    pub fn device_memory(&mut self) -> Result<DeviceMemory> {
        let slice = self.slice.as_mut().expect("taken only on drop");
        // cudarc does not track writes from a context value that has only its default stream.
        let joined = slice.stream().join(&slice.context().default_stream());
        joined.map_err(|error| failure(slice.ordinal(), "wait for the default stream", error))?;
        Ok(DeviceMemory { span: self.span.clone(), ..foreign(slice)? })
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        self.slice.take().map(CudaSlice::leak);
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer").field("bytes", &self.span.len()).finish_non_exhaustive()
    }
}
