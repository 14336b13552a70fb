//! The memory that collectives and tagged transfers work on.

use std::ops::Range;

use conga_core::{Bool, Element, Located, Result, e4m3, e5m2};
use conga_kernels::device::{DeviceMemory, ThreadStateGuard};
use conga_shm::{Anchored, View};
use conga_transport::CallBuffer;
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

/// Elements that a call owns while it runs: on the heap, in shared memory, on a GPU, or your own. One number
/// is a buffer too, and so with the feature `ndarray` is an `Array`.
///
/// A buffer is dropped only once no other rank or device reads it, even if its call was cancelled.
/// That can happen inside Conga, so its `Drop` must not call Conga.
///
/// Implement it for a type of your own in host memory by returning `self.elements.as_mut_slice().into()`.
pub trait Buffer: Send + 'static {
    /// What it holds.
    type Element: Element;

    #[doc(hidden)]
    const BORROWED: bool = false;

    /// Where the elements are. It must give the same elements every time.
    fn memory(&mut self) -> Memory<'_, Self::Element>;
}

/// Where a [`Buffer`]'s elements are. Make one from a `&mut [T]` with `into()`.
pub struct Memory<'a, T>(Place<'a, T>);

enum Place<'a, T> {
    Host(&'a mut [T]),
    /// A call never writes it, so it can only be an input.
    ReadOnly(&'a [T]),
    Device(Box<Result<DeviceMemory>>),
}

impl<'a, T> From<&'a mut [T]> for Memory<'a, T> {
    #[inline]
    fn from(elements: &'a mut [T]) -> Self {
        Self(Place::Host(elements))
    }
}

#[doc(hidden)]
impl<'a, T> Memory<'a, T> {
    /// For an input, which a call never writes.
    #[inline]
    pub fn read_only(elements: &'a [T]) -> Self {
        Self(Place::ReadOnly(elements))
    }

    pub fn on_device(memory: Result<DeviceMemory>) -> Self {
        Self(Place::Device(Box::new(memory)))
    }
}

impl<T> std::fmt::Debug for Memory<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Memory").field("on_device", &matches!(self.0, Place::Device(_))).finish_non_exhaustive()
    }
}

macro_rules! host_buffers {
    ($([$($generics:tt)*] $buffer:ty),*) => {$(
        impl<T: Element, $($generics)*> Buffer for $buffer {
            type Element = T;

            #[inline]
            fn memory(&mut self) -> Memory<'_, T> {
                AsMut::<[T]>::as_mut(self).into()
            }
        }
    )*};
}

host_buffers!([] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);

macro_rules! single_elements {
    ($($element:ty $(where $number:ident)?),*) => {$(
        impl$(<$number: Element + PartialOrd>)? Buffer for $element {
            type Element = Self;

            #[inline]
            fn memory(&mut self) -> Memory<'_, Self> {
                std::slice::from_mut(self).into()
            }
        }
    )*};
}

single_elements!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, Bool, Located<T> where T);
single_elements!(e4m3, e5m2, f16, bf16, f32, f64, Complex32, Complex64);

/// Its elements go in the order of their indices, and only their number is compared between ranks. One that has another
/// order in memory is copied into the standard one first, and comes back so.
#[cfg(feature = "ndarray")]
impl<T: Element, D: ndarray::Dimension + 'static> Buffer for ndarray::Array<T, D> {
    type Element = T;

    fn memory(&mut self) -> Memory<'_, T> {
        if !self.is_standard_layout() {
            *self = self.as_standard_layout().into_owned();
        }
        self.as_slice_mut().expect("it has the standard layout").into()
    }
}

#[doc(hidden)]
impl<T: Element> Buffer for conga_shm::Lent<T> {
    type Element = T;
    const BORROWED: bool = true;

    fn memory(&mut self) -> Memory<'_, T> {
        if self.is_writable() { self.get_mut().unwrap_or_default().into() } else { Memory(Place::ReadOnly(self.get())) }
    }
}

#[cfg(feature = "cuda")]
impl<T: Element> Buffer for conga_kernels::device::DeviceBuffer<T> {
    type Element = T;

    fn memory(&mut self) -> Memory<'_, T> {
        Memory(Place::Device(Box::new(self.device_memory())))
    }
}

#[cfg(feature = "cuda")]
impl<T: Element> Buffer for cudarc::driver::CudaSlice<T> {
    type Element = T;

    fn memory(&mut self) -> Memory<'_, T> {
        Memory(Place::Device(Box::new(conga_kernels::device::foreign(self))))
    }
}

/// Where a buffer lies on a GPU, if it is on one. Asking a buffer records a CUDA event, so the answer is kept.
pub struct Gpu(Option<Box<Result<DeviceMemory>>>);

impl Gpu {
    #[inline]
    pub fn bytes(&self) -> Option<usize> {
        Some(self.0.as_deref()?.as_ref().map_or(0, |memory| memory.span.len()))
    }
}

/// Gives a buffer's bytes in host memory, or else an empty view and its place on a GPU.
#[inline]
pub fn locate_buffer<B: Buffer>(buffer: &mut B) -> (View<'_>, Gpu) {
    match buffer.memory().0 {
        Place::Host(elements) => (View::Writable(bytemuck::cast_slice_mut(elements)), Gpu(None)),
        Place::ReadOnly(elements) => (View::ReadOnly(bytemuck::cast_slice(elements)), Gpu(None)),
        Place::Device(memory) => (View::ReadOnly(&[]), Gpu(Some(memory))),
    }
}

/// One of a call's buffers, with its type erased.
#[derive(Default)]
pub struct Operand {
    pub(crate) buffer: Option<CallBuffer>,
    pub(crate) device: Option<Box<DeviceMemory>>,
    pub(crate) bytes: usize,
    /// Its owner, a thread or a CUDA stream, waits to get it back, so it must never be leaked.
    pub(crate) borrowed: bool,
    /// Stays set after `set_aside`, since dropping the buffer still calls the driver.
    is_on_gpu: bool,
}

impl Drop for Operand {
    #[inline]
    fn drop(&mut self) {
        if self.is_on_gpu && self.buffer.is_some() {
            self.drop_on_gpu();
        }
    }
}

impl Operand {
    #[inline]
    pub fn new<B: Buffer>(buffer: B) -> Result<Self> {
        Self::seen(buffer, Gpu(None))
    }

    /// As `new`, for a buffer whose place [`locate_buffer`] has already found.
    #[inline]
    pub fn seen<B: Buffer>(buffer: B, gpu: Gpu) -> Result<Self> {
        let (buffer, gpu) =
            Anchored::new(
                buffer,
                |buffer| if gpu.0.is_some() { (View::ReadOnly(&[]), gpu) } else { locate_buffer(buffer) },
            );
        let bytes = gpu.bytes().unwrap_or(buffer.bytes().len());
        let is_on_gpu = gpu.0.is_some();
        let mut operand = Self { buffer: Some(buffer.into()), device: None, bytes, borrowed: B::BORROWED, is_on_gpu };
        operand.device = gpu.0.map(|memory| memory.map(Box::new)).transpose()?;
        Ok(operand)
    }

    /// As `new`, for a buffer that is known to be in host memory.
    #[inline(always)]
    pub(crate) fn on_host<B: Buffer>(buffer: B) -> Self {
        let (buffer, _) = Anchored::new(buffer, locate_buffer);
        Self {
            bytes: buffer.bytes().len(),
            buffer: Some(buffer.into()),
            device: None,
            borrowed: B::BORROWED,
            is_on_gpu: false,
        }
    }

    /// Any thread may end a failed call, so this leaves that thread's CUDA context and capture mode as they were.
    #[cold]
    fn drop_on_gpu(&mut self) {
        let _guard = ThreadStateGuard::begin();
        self.buffer = None;
    }

    #[inline(always)]
    pub fn take<B: Buffer>(&mut self) -> B {
        self.buffer.take().expect("the operand has a buffer").into_inner().take()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Marks a buffer that the call only hands back, so that its GPU does not decide where the call runs.
    #[inline]
    pub fn set_aside(&mut self) {
        self.device = None;
    }

    /// The GPU that holds it.
    pub fn ordinal(&self) -> Option<usize> {
        self.device.as_ref().map(|memory| memory.ordinal)
    }

    /// The buffer's bytes, which are empty unless it is in host memory.
    #[inline]
    pub fn read(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], CallBuffer::bytes)
    }

    /// The bytes before `range`, those in it, and those after it.
    #[inline(always)]
    pub(crate) fn split_mut(&mut self, range: Range<usize>) -> (&[u8], &mut [u8], &[u8]) {
        match &mut self.buffer {
            Some(buffer) => buffer.split_mut(range),
            None => (&[], &mut [], &[]),
        }
    }

    #[inline(always)]
    pub fn write(&mut self, range: Range<usize>) -> &mut [u8] {
        self.split_mut(range).1
    }

    #[inline]
    pub fn host(&mut self) -> &mut [u8] {
        self.write(0..self.read().len())
    }
}
