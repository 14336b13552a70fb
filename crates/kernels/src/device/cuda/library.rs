//! Finds the driver.
//!
//! Its name is `libcuda.so.1`. cudarc asks for `libcuda.so` first, which may be a toolkit's stub that is only meant for
//! linking.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;

use conga_core::{Error, Result};
use cudarc::driver::CudaContext;

use super::failure;

const DRIVER: &CStr = c"libcuda.so.1";
const FOR_LINKING: &CStr = c"libcuda.so";

/// How many GPUs this process sees. `ordinal` is for the error.
pub fn count(ordinal: usize) -> Result<usize> {
    static IS_LOADED: LazyLock<bool> = LazyLock::new(load);
    // Without the library, every call of cudarc's panics.
    if !*IS_LOADED {
        return Err(Error::Device { ordinal, problem: "no NVIDIA driver (libcuda) is installed on this host".into() });
    }
    Ok(CudaContext::device_count().map_err(|error| failure(ordinal, "start CUDA", error))? as usize)
}

fn open(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string, and these libraries do nothing as they load that needs care.
    NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) })
}

fn load() -> bool {
    let Some(driver) = open(DRIVER) else { return false };
    if let Some(stub) = open(FOR_LINKING).filter(|found| *found != driver) {
        // SAFETY: nothing was taken from this handle.
        unsafe { libc::dlclose(stub.as_ptr()) };
        let _ = conga_sys::libraries::alias(FOR_LINKING, DRIVER);
    }
    true
}
