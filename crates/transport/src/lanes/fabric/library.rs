//! Loads libfabric, which then stays for the life of the process.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::mem::{transmute_copy, zeroed};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use super::abi::Symbols;

static LIBRARY: LazyLock<Result<Symbols, String>> = LazyLock::new(|| keeping_signal_actions(load));

pub fn library() -> Result<&'static Symbols, String> {
    LIBRARY.as_ref().map_err(Clone::clone)
}

fn load() -> Result<Symbols, String> {
    /// # Safety
    /// `F` must be the type of the library's function of that name.
    unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Result<F, String> {
        // SAFETY: the library is open, and the caller's promise.
        unsafe {
            let symbol = libc::dlsym(library, name.as_ptr());
            if symbol.is_null() { Err(text(libc::dlerror())) } else { Ok(transmute_copy(&symbol)) }
        }
    }
    let file = CString::new(conga_sys::libraries::file_name("fabric", 1)).map_err(|error| error.to_string())?;
    // SAFETY: a library of this name is libfabric, whose functions have these types in every version.
    unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if library.is_null() {
            return Err(text(libc::dlerror()));
        }
        Ok(Symbols {
            version: find(library, c"fi_version")?,
            getinfo: find(library, c"fi_getinfo")?,
            dupinfo: find(library, c"fi_dupinfo")?,
            freeinfo: find(library, c"fi_freeinfo")?,
            fabric: find(library, c"fi_fabric")?,
            strerror: find(library, c"fi_strerror")?,
        })
    }
}

/// The libraries of the PSM providers take over SIGINT, SIGTERM and others as soon as they are loaded.
pub fn keeping_signal_actions<R>(load: impl FnOnce() -> R) -> R {
    // SAFETY: it only reads the action, into a structure of plain numbers.
    let action = |signal| unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    };
    let before: Vec<_> = (1..32).map(|signal| (signal, action(signal))).collect();
    let loaded = load();
    for (signal, old) in before {
        // SAFETY: `dladdr` fills in a structure of pointers, and the action that is set was the process's own.
        unsafe {
            let mut owner: libc::Dl_info = zeroed();
            libc::dladdr(std::ptr::without_provenance(action(signal).sa_sigaction), &mut owner);
            // Another thread of the app may have set one meanwhile, which stays.
            let file = text(owner.dli_fname);
            if ["libpsm", "libinfinipath", "libfabric"].iter().any(|name| file.contains(name)) {
                libc::sigaction(signal, &old, null_mut());
            }
        }
    }
    loaded
}

/// # Safety
/// It is null, or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into() }
}

#[cold]
pub fn failure(call: &str, code: c_int) -> io::Error {
    // SAFETY: it gives a static string for any number.
    let cause = library().map(|library| unsafe { text((library.strerror)(code.abs())) });
    let hint = if code.abs() == libc::ENOMEM { "; see `ulimit -l`" } else { "" };
    io::Error::other(format!("{call}: {}{hint}", cause.unwrap_or_default()))
}

#[inline]
pub fn check(call: &str, status: c_int) -> io::Result<()> {
    if status < 0 { Err(failure(call, status)) } else { Ok(()) }
}
