//! Finds the driver.
//!
//! Its name is `libcuda.so.1`. cudarc asks for `libcuda.so` first, which may be a toolkit's stub that is only meant for
//! linking.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, IntoRawFd};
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
        load_alias();
    }
    true
}

/// The loader prefers a loaded library of a name to any file, and looks symbols up in what that library needs.
fn load_alias() -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(FOR_LINKING.as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: it was just opened.
    let mut file = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })?;
    file.write_all(bytemuck::cast_slice(&alias())).ok()?;
    // It stays open, since the loader would take a later file with its number for this one.
    open(&CString::new(format!("/proc/self/fd/{}", file.into_raw_fd())).ok()?)
}

/// An empty little-endian ELF library that is named `libcuda.so` and needs the driver.
fn alias() -> Vec<u64> {
    let machine = u64::from(if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 });
    let (dynamic, symbols, strings, end) = (232, 344, 368, 400);
    let segment = |kind: u32, start, len| [u64::from(kind) | 6 << 32, start, start, start, len, len, 1 << 16];
    let (magic, shared_object) = (u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"), u64::from(libc::ET_DYN));
    let mut words = vec![magic, 0, shared_object | machine << 16 | 1 << 32, 0, 64, 0, 64 << 32 | 56 << 48, 3];
    words.extend(segment(libc::PT_LOAD, 0, end));
    words.extend(segment(libc::PT_DYNAMIC, dynamic, symbols - dynamic));
    words.extend(segment(libc::PT_GNU_STACK, 0, 0));
    // NEEDED, SONAME, STRTAB, STRSZ, SYMTAB, SYMENT and the end; then the null symbol.
    words.extend([1, 1, 14, 14, 5, strings, 10, end - strings, 6, symbols, 11, 24, 0, 0, 0, 0, 0]);
    let mut names = [&[0], DRIVER.to_bytes_with_nul(), FOR_LINKING.to_bytes_with_nul()].concat();
    names.resize((end - strings) as usize, 0);
    words.extend(bytemuck::pod_collect_to_vec::<u8, u64>(&names));
    words
}
