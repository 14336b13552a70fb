//! Device memory that neighbours can map, and pinned host memory.
//!
//! Freeing or unmapping either waits for all of the GPU's streams. See [`AllGatesOpen`](super::AllGatesOpen).

use std::hash::{BuildHasher, RandomState};
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use conga_core::Result;
use conga_core::memory::{MemoryFailure, MemoryKind, Reservation};
use cudarc::driver::{CudaContext, DriverError, result, sys};
use parking_lot::Mutex;

use super::{Context, Cuda, Handle, Span, ThreadStateGuard, within};

static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// Frees or unmaps memory when it is dropped.
struct Deallocation {
    context: Context,
    address: u64,
    call: unsafe fn(u64) -> sys::CUresult,
}

impl Drop for Deallocation {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the memory any more, and the driver waits for work that is still queued.
        let _ = within(&self.context, "free memory", || unsafe { (self.call)(self.address) }.result());
    }
}

/// A user's value that owns registered memory. A panic in its `Drop` is caught, so that it cannot end the device's
/// thread.
struct Owner(Mutex<Option<Box<dyn Send>>>);

impl Drop for Owner {
    fn drop(&mut self) {
        let (_guard, owner) = (ThreadStateGuard::begin(), self.0.get_mut().take());
        let _ = catch_unwind(AssertUnwindSafe(|| drop(owner)));
    }
}

fn unless_exhausted<T>(allocated: Result<T, DriverError>) -> Result<Option<T>, DriverError> {
    match allocated {
        Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
        other => other.map(Some),
    }
}

impl Cuda {
    fn deallocation(&self, address: u64, call: unsafe fn(u64) -> sys::CUresult) -> Deallocation {
        Deallocation { context: self.context.clone(), address, call }
    }

    /// The result has no IPC handle if the system or the kind of memory offers none.
    fn export(&self, address: u64, len: usize) -> Handle {
        let (mut ipc, mut base, mut size) = (sys::CUipcMemHandle { reserved: [0; 64] }, address, 0);
        // SAFETY: the driver checks the address.
        let exported = self.attempt("export memory", || unsafe {
            sys::cuMemGetAddressRange_v2(&mut base, &mut size, address).result()?;
            sys::cuIpcGetMemHandle(&mut ipc, base).result()
        });
        let is_whole = exported.is_ok() && address.saturating_add(len as u64) <= base + size as u64;
        Handle {
            allocation: RandomState::new().hash_one(address),
            len: len as u64,
            process: *PROCESS,
            ordinal: self.ordinal() as u64,
            address,
            offset: address - base,
            ipc: if is_whole { bytemuck::cast(ipc.reserved) } else { [0; 64] },
        }
    }

    pub fn allocate(&self, bytes: usize) -> Result<Span> {
        // SAFETY: device memory is only ever read as plain numbers. The stream's pool would give no IPC handle.
        let address = self.attempt("allocate", || unless_exhausted(unsafe { result::malloc_sync(bytes.max(1)) }))?;
        let address = address.ok_or(MemoryFailure::physical(MemoryKind::Device, bytes, Some(self.ordinal())))?;
        Ok(Span::new(address, bytes, Some(self.export(address, bytes)), self.deallocation(address, sys::cuMemFree_v2)))
    }

    /// Another library's memory, which can be lent if the driver exports it.
    ///
    /// # Safety
    /// It belongs to this context, and is valid for as long as `owner` lives.
    pub unsafe fn register(&self, address: u64, bytes: usize, owner: impl Send + 'static) -> Span {
        let handle = Some(self.export(address, bytes)).filter(|handle| handle.ipc != [0; 64]);
        Span::new(address, bytes, handle, Owner(Mutex::new(Some(Box::new(owner)))))
    }

    /// It fails if this GPU cannot reach the other's memory.
    pub fn map(&self, handle: &Handle) -> Result<Span> {
        if handle.process == *PROCESS {
            if handle.ordinal != self.ordinal() as u64 {
                self.attempt("reach another GPU", || {
                    let owner = CudaContext::new(handle.ordinal as usize)?;
                    self.context.bind_to_thread()?;
                    // SAFETY: both contexts are alive.
                    match unsafe { sys::cuCtxEnablePeerAccess(owner.cu_ctx(), 0) } {
                        sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
                        other => other.result(),
                    }
                })?;
            }
            return Ok(Span::new(handle.address, handle.len as usize, None, ()));
        }
        let (mut base, ipc) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(handle.ipc) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        self.attempt("map a neighbour's memory", || match handle.ipc == [0; 64] {
            true => Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED)),
            // SAFETY: the driver checks the handle.
            false => unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, ipc, flags) }.result(),
        })?;
        Ok(Span::new(
            base + handle.offset,
            handle.len as usize,
            None,
            self.deallocation(base, sys::cuIpcCloseMemHandle),
        ))
    }

    pub fn pin(&self, bytes: usize) -> Result<Pinned> {
        // SAFETY: the memory is initialised below. It is not write-combined, so the CPU reads it at full speed.
        let allocate = || unsafe { result::malloc_host(bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP) };
        let start = self.attempt("pin memory", || unless_exhausted(allocate()))?;
        let start = start.ok_or(MemoryFailure::physical(MemoryKind::Pinned, bytes, None))?.cast::<u8>();
        // SAFETY: that many bytes were just allocated.
        unsafe { start.write_bytes(0, bytes) };
        // SAFETY: the caller gives it an address that came from `malloc_host`.
        let free = |address| unsafe { sys::cuMemFreeHost(std::ptr::with_exposed_provenance_mut(address as usize)) };
        let _deallocation = self.deallocation(start.expose_provenance() as u64, free);
        Ok(Pinned { bytes: std::ptr::slice_from_raw_parts_mut(start, bytes), _deallocation, charge: None })
    }
}

/// Host memory that the device can copy to and from without blocking.
pub struct Pinned {
    pub(super) bytes: *mut [u8],
    _deallocation: Deallocation,
    pub charge: Option<Reservation>,
}

// SAFETY: it owns its bytes, like a `Box<[u8]>`.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and a stream holds `self` while the device uses them.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.bytes }
    }
}
