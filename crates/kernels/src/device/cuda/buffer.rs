//! Users' buffers on a GPU.

use std::fmt;
use std::sync::Arc;

use conga_core::{Element, Error, Result};
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtrMut, result, sys};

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

impl Cuda {
    /// Another library's memory as it is once the work queued on `stream` so far has run.
    ///
    /// # Safety
    /// `stream` is a live stream of this device's primary context, and the memory outlives every use of the span.
    pub unsafe fn external(&self, address: u64, bytes: usize, stream: sys::CUstream) -> Result<DeviceMemory> {
        let ordinal = self.context.ordinal();
        let record = || {
            // The CUDA runtime takes its current device from the thread's context, so that is put back.
            let before = result::ctx::get_current()?;
            let recorded = self.context.new_event(None).and_then(|event| {
                // SAFETY: both are alive, and of the context that making the event bound.
                unsafe { result::event::record(event.cu_event(), stream) }.map(|()| event)
            });
            // SAFETY: it was current a moment ago.
            before.map_or(Ok(()), |before| unsafe { result::ctx::set_current(before) }).and(recorded)
        };
        let event = record().map_err(|error| failure(ordinal, "record an event", error))?;
        Ok(DeviceMemory { ordinal, span: Span::new(Arc::new(Unowned(address)), bytes), ready: Arc::new(event) })
    }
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
            unsafe { result::memset_d8_async(address, 0, span.len(), stream.cu_stream()) }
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

    /// Overwrites the elements with as many `values`, and waits for the copy.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len() {
            return Err(Error::invalid(format!("{} values do not fill a buffer of {}", values.len(), self.len())));
        }
        let slice = self.slice.as_mut().expect("taken only on drop");
        let (stream, ordinal) = (slice.stream().clone(), slice.ordinal());
        // SAFETY: elements are plain bytes.
        let mut bytes = unsafe { slice.transmute_mut::<u8>(size_of_val(values)) }.expect("the lengths are equal");
        let copied = stream.memcpy_htod(bytemuck::cast_slice::<_, u8>(values), &mut bytes);
        copied.and_then(|()| stream.synchronize()).map_err(|error| failure(ordinal, "copy to the device", error))
    }

    /// A copy of the elements. It waits for the work that is queued for them.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let (slice, mut values) = (self.slice.as_ref().expect("taken only on drop"), bytemuck::zeroed_vec(self.len()));
        // SAFETY: elements are plain bytes.
        let bytes = unsafe { slice.transmute::<u8>(self.span.len()) }.expect("the lengths are equal");
        let copied = slice.stream().memcpy_dtoh(&bytes, bytemuck::cast_slice_mut::<T, u8>(&mut values));
        let finished = copied.and_then(|()| slice.stream().synchronize());
        finished.map(|()| values).map_err(|error| failure(slice.ordinal(), "copy from the device", error))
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
