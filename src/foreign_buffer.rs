//! Buffers whose memory belongs to another library.

use std::fmt;

#[cfg(feature = "cuda")]
use cudarc::driver::sys::CUstream;

use crate::{Buffer, Element, Memory};
#[cfg(feature = "cuda")]
use crate::{Device, Result};

/// Memory that another library allocated, such as a tensor's, with an `owner` that keeps it alive.
///
/// The owner is dropped with the buffer, which can happen on any thread and after a failed call has returned.
pub struct ForeignBuffer<T, O> {
    place: Place<T>,
    owner: O,
}

enum Place<T> {
    Host(*mut [T]),
    HostInput(*const [T]),
    #[cfg(feature = "cuda")]
    Device(Box<conga_kernels::device::DeviceMemory>),
}

// SAFETY: elements are plain numbers, and the constructors' callers promise that any thread may use them.
unsafe impl<T: Element, O: Send> Send for ForeignBuffer<T, O> {}

impl<T: Element, O> ForeignBuffer<T, O> {
    /// Host memory, for any use.
    ///
    /// # Safety
    /// The elements are aligned and valid for as long as `owner` lives, and nothing else uses them while a call holds
    /// the buffer. One that has failed or was dropped holds it until `owner` is dropped.
    pub unsafe fn new(elements: *mut [T], owner: O) -> Self {
        Self { place: Place::Host(elements), owner }
    }

    /// Host memory that several calls may read at once.
    ///
    /// # Safety
    /// The elements are aligned and valid for as long as `owner` lives, and nothing writes them while a call holds the
    /// buffer. It is only sent, or passed as a collective's `input`.
    pub unsafe fn input(elements: *const [T], owner: O) -> Self {
        Self { place: Place::HostInput(elements), owner }
    }

    /// `len` elements on a GPU. A call starts after the work that is queued on `stream` by now, so make a new buffer
    /// for each call.
    ///
    /// # Safety
    /// The memory and the stream belong to `device`'s primary context. The elements are aligned and valid for as long
    /// as `owner` lives, and while a call holds the buffer, even after failing, nothing else writes them or reads
    /// those that it writes.
    #[cfg(feature = "cuda")]
    pub unsafe fn on_device(device: &Device, address: u64, len: usize, stream: CUstream, owner: O) -> Result<Self> {
        // SAFETY: the caller promises the same, and a call holds the buffer while it uses the span.
        let memory = unsafe { device.cuda().external(address, len * size_of::<T>(), stream) }?;
        Ok(Self { place: Place::Device(Box::new(memory)), owner })
    }

    /// What keeps the memory alive.
    pub fn into_owner(self) -> O {
        self.owner
    }
}

impl<T: Element, O: Send + 'static> Buffer for ForeignBuffer<T, O> {
    type Element = T;

    #[inline]
    fn memory(&mut self) -> Memory<'_, T> {
        match &self.place {
            // SAFETY: as the caller of `new` promised.
            Place::Host(elements) => unsafe { &mut **elements }.into(),
            // SAFETY: as the caller of `input` promised.
            Place::HostInput(elements) => Memory::read_only(unsafe { &**elements }),
            #[cfg(feature = "cuda")]
            Place::Device(memory) => Memory::on_device(Ok((**memory).clone())),
        }
    }
}

impl<T, O> fmt::Debug for ForeignBuffer<T, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForeignBuffer").finish_non_exhaustive()
    }
}
