//! Users' buffers on a GPU.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use conga_core::memory::zeroed_vec;
use conga_core::{Element, Error, Result};
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, sys,
};
use parking_lot::Mutex;

use super::thread_state::check_uncaptured;
use super::{Cuda, DeviceMemory, Fence, Span, ThreadStateGuard, within};

/// The slices of dropped buffers. Letting go of one uses its stream, which has to wait for the end of a capture.
static DROPPED: Mutex<Vec<CudaSlice<u8>>> = Mutex::new(Vec::new());

fn check_stream(stream: &CudaStream) -> Result<()> {
    // SAFETY: a stream is its own context's.
    unsafe { check_uncaptured(stream.context(), stream.cu_stream()) }
}

/// Makes `stream` wait for the default stream. cudarc does not track a `DeviceBuffer`'s uses through a context handle
/// that has only its default stream.
pub(super) fn follow_default_stream(stream: &CudaStream) -> Result<()> {
    let default = stream.context().default_stream();
    check_stream(stream).and(check_stream(&default))?;
    within(stream.context(), "wait for the default stream", || stream.join(&default))
}

/// A cudarc slice as it is once the work queued for it so far has run.
pub fn foreign<T>(slice: &mut CudaSlice<T>) -> Result<DeviceMemory> {
    let (_guard, stream, bytes) = (ThreadStateGuard::begin(), slice.stream().clone(), slice.num_bytes());
    check_stream(&stream)?;
    // This makes the slice's own stream wait for its uses on other streams.
    let (address, _) = slice.device_ptr_mut(&stream);
    // SAFETY: a stream is its own context's.
    let ready = unsafe { Fence::record(stream.context(), stream.cu_stream()) }?;
    Ok(DeviceMemory { ordinal: stream.context().ordinal(), span: Span::at(address, bytes), ready })
}

impl Cuda {
    /// Another library's memory as it is once the work queued on `stream` so far has run.
    ///
    /// # Safety
    /// `stream` is a live stream of this device's primary context, and the memory outlives every use of the span.
    pub unsafe fn external(&self, address: u64, bytes: usize, stream: sys::CUstream) -> Result<DeviceMemory> {
        // SAFETY: the caller's promise.
        let ready = unsafe { Fence::record(&self.context, stream) }?;
        Ok(DeviceMemory { ordinal: self.ordinal(), span: Span::at(address, bytes), ready })
    }
}

/// GPU memory that ranks on one host read in place, over CUDA IPC.
///
/// cudarc takes it as it is, or through [`view`](Self::view) and [`view_mut`](Self::view_mut). Allocating and first use
/// take milliseconds, so keep a buffer across calls.
pub struct DeviceBuffer<T> {
    /// Never dropped: `span` owns the memory.
    slice: Option<CudaSlice<u8>>,
    span: Span,
    _elements: PhantomData<fn() -> T>,
}

impl<T> DeviceBuffer<T> {
    fn bytes(&self) -> &CudaSlice<u8> {
        self.slice.as_ref().expect("taken only on drop")
    }

    fn bytes_mut(&mut self) -> &mut CudaSlice<u8> {
        self.slice.as_mut().expect("taken only on drop")
    }
}

impl<T: Element> DeviceBuffer<T> {
    #[doc(hidden)]
    pub fn zeroed(cuda: &Cuda, span: Span) -> Result<Self> {
        let stream = cuda.user_stream();
        // The memory may be that of a buffer that was dropped with work still queued.
        follow_default_stream(stream)?;
        cuda.attempt("clear memory", || {
            // SAFETY: the span is a live allocation of this length, which `Drop` keeps cudarc from freeing.
            let slice = Some(unsafe { stream.upgrade_device_ptr(span.address(), span.len()) });
            let mut buffer = Self { slice, span, _elements: PhantomData };
            stream.memset_zeros(buffer.bytes_mut()).map(|()| buffer)
        })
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
        // SAFETY: elements are plain bytes.
        unsafe { self.bytes().transmute(self.len()) }.expect("the lengths are equal")
    }

    /// The elements, for copies and kernels that write them. A later collective waits for that work.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        let len = self.len();
        // SAFETY: elements are plain bytes.
        unsafe { self.bytes_mut().transmute_mut(len) }.expect("the lengths are equal")
    }

    /// Overwrites the elements with as many `values`, and waits for the copy.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len() {
            return Err(Error::invalid(format!("{} values do not fill a buffer of {}", values.len(), self.len())));
        }
        let stream = self.bytes().stream().clone();
        check_stream(&stream)?;
        within(stream.context(), "copy to the device", || {
            stream.memcpy_htod(bytemuck::cast_slice::<_, u8>(values), self.bytes_mut())?;
            stream.synchronize()
        })
    }

    /// A copy of the elements. It waits for the work that is queued for them.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let (stream, mut values) = (self.bytes().stream(), zeroed_vec::<T>(self.len())?);
        check_stream(stream)?;
        within(stream.context(), "copy from the device", || {
            stream.memcpy_dtoh(self.bytes(), bytemuck::cast_slice_mut::<T, u8>(&mut values))?;
            stream.synchronize()
        })?;
        Ok(values)
    }

    #[doc(hidden)]
    pub fn device_memory(&mut self) -> Result<DeviceMemory> {
        follow_default_stream(self.bytes().stream())?;
        Ok(DeviceMemory { span: self.span.clone(), ..foreign(self.bytes_mut())? })
    }
}

impl<T> DeviceSlice<T> for DeviceBuffer<T> {
    fn len(&self) -> usize {
        self.span.len() / size_of::<T>()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.bytes().stream()
    }
}

impl<T> DevicePtr<T> for DeviceBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.bytes().device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for DeviceBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.bytes_mut().device_ptr_mut(stream)
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        let _guard = ThreadStateGuard::begin();
        let mut dropped = DROPPED.lock();
        dropped.extend(self.slice.take());
        let free = Vec::from_iter(dropped.extract_if(.., |slice| check_stream(slice.stream()).is_ok()));
        drop(dropped);
        free.into_iter().for_each(|slice| _ = slice.leak());
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer").field("bytes", &self.span.len()).finish_non_exhaustive()
    }
}
