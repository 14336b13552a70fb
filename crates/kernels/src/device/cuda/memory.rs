//! Device memory that neighbours can map, and pinned host memory.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use conga_core::Result;
use conga_core::memory::{MemoryFailure, MemoryKind};
use cudarc::driver::{CudaContext, DriverError, result, sys};
use parking_lot::Mutex;

use super::Cuda;
use crate::device::{Handle, Memory, Pinned, Span};

/// CUDA refuses to open a process's own handles, so ranks that share a process find addresses here.
static OWN_ALLOCATIONS: Mutex<BTreeMap<u64, (u64, Arc<CudaContext>)>> = Mutex::new(BTreeMap::new());

/// Memory that somebody else keeps alive.
pub(super) struct Unowned(pub u64);

impl Memory for Unowned {
    fn address(&self) -> u64 {
        self.0
    }
}

struct Allocation {
    context: Arc<CudaContext>,
    address: u64,
    handle: Option<Handle>,
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn handle(&self) -> Option<&Handle> {
        self.handle.as_ref()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.handle.map(|handle| OWN_ALLOCATIONS.lock().remove(&handle.allocation));
        // SAFETY: no span of it is left, and the driver waits for work that is still queued.
        let _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_sync(self.address) });
    }
}

fn unless_exhausted<T>(allocated: Result<T, DriverError>) -> Result<Option<T>, DriverError> {
    match allocated {
        Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn allocate(cuda: &Cuda, bytes: usize) -> Result<Span> {
    // SAFETY: device memory is only ever read as plain numbers. The stream's pool would give no IPC handle.
    let address = cuda.attempt("allocate", || unless_exhausted(unsafe { result::malloc_sync(bytes.max(1)) }))?;
    let address = address.ok_or(MemoryFailure::physical(MemoryKind::Device, bytes, Some(cuda.context.ordinal())))?;
    let mut allocation = Allocation { context: cuda.context.clone(), address, handle: None };
    let mut ipc = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the address is the start of a live allocation.
    cuda.attempt("export memory over CUDA IPC", || unsafe { sys::cuIpcGetMemHandle(&mut ipc, address) }.result())?;
    let id = RandomState::new().hash_one(address);
    allocation.handle = Some(Handle { allocation: id, len: bytes as u64, ipc: bytemuck::cast(ipc.reserved) });
    OWN_ALLOCATIONS.lock().insert(id, (address, cuda.context.clone()));
    Ok(Span::new(Arc::new(allocation), bytes))
}

struct Mapped {
    context: Arc<CudaContext>,
    address: u64,
}

impl Memory for Mapped {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: no span of it is left, and a stream holds the spans of the operations that it has queued.
        let _ = self.context.bind_to_thread().map(|()| unsafe { sys::cuIpcCloseMemHandle(self.address) });
    }
}

pub(super) fn map(cuda: &Cuda, handle: &Handle) -> Result<Span> {
    let own = OWN_ALLOCATIONS.lock().get(&handle.allocation).cloned();
    if let Some((address, owner)) = own {
        if owner.ordinal() != cuda.context.ordinal() {
            // SAFETY: both contexts are alive.
            let enable = || match unsafe { sys::cuCtxEnablePeerAccess(owner.cu_ctx(), 0) } {
                sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
                other => other.result(),
            };
            cuda.attempt("read another GPU's memory (the QUIC lane stages through the host instead)", enable)?;
        }
        return Ok(Span::new(Arc::new(Unowned(address)), handle.len as usize));
    }
    let (mut address, ipc) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(handle.ipc) });
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    let doing = "map a neighbour's memory over CUDA IPC (CONGA_LANES=quic stages through the host instead)";
    // SAFETY: the driver checks the handle.
    cuda.attempt(doing, || unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, ipc, flags) }.result())?;
    Ok(Span::new(Arc::new(Mapped { context: cuda.context.clone(), address }), handle.len as usize))
}

struct PinnedBytes {
    context: Arc<CudaContext>,
    bytes: *mut [u8],
}

// SAFETY: it owns its bytes, like a `Box<[u8]>`.
unsafe impl Send for PinnedBytes {}

impl Deref for PinnedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and a stream holds `self` while the device uses them.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for PinnedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.bytes }
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        // SAFETY: it came from `malloc_host`, and nothing borrows it.
        let _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_host(self.bytes.cast()) });
    }
}

pub(super) fn pin(cuda: &Cuda, bytes: usize) -> Result<Pinned> {
    // SAFETY: the memory is initialised below. Without flags it is cached, so the CPU reads it at full speed.
    let start = cuda.attempt("pin memory", || unless_exhausted(unsafe { result::malloc_host(bytes.max(1), 0) }))?;
    let start = start.ok_or(MemoryFailure::physical(MemoryKind::Pinned, bytes, None))?.cast::<u8>();
    // SAFETY: that many bytes were just allocated.
    unsafe { start.write_bytes(0, bytes) };
    Ok(Box::new(PinnedBytes { context: cuda.context.clone(), bytes: std::ptr::slice_from_raw_parts_mut(start, bytes) }))
}
