//! A client of the PMIx server in Open MPI's `mpirun` and PRRTE's `prterun`, through their own library.
//!
//! Only calls and types of the PMIx standard are used, whose layout has been the same since version 2.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute_copy;
use std::os::unix::ffi::OsStringExt;
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use super::ancestry;
use crate::{Error, Result};

const ROOT: &CStr = c"conga.root";

const SUCCESS: c_int = 0;
/// The scope of a value that every host can get.
const GLOBAL: u8 = 3;
/// The rank that stands for the job as a whole.
const WILDCARD: u32 = u32::MAX - 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

/// `pmix_proc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct PmixProc {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct PmixValue {
    kind: u16,
    data: PmixData,
}

#[repr(C)]
union PmixData {
    string: *const c_char,
    uint32: u32,
    largest: [u64; 3],
}

/// Where a pointer and a count stand for optional arguments, none are passed.
struct PmixFunctions {
    init: unsafe extern "C" fn(*mut PmixProc, *const c_void, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut PmixValue) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    get: unsafe extern "C" fn(*const PmixProc, *const c_char, *const c_void, usize, *mut *mut PmixValue) -> c_int,
    finalize: unsafe extern "C" fn(*const c_void, usize) -> c_int,
}

/// A session, which ends when this is dropped. The library counts them, so MPI may have one too.
pub(crate) struct Pmix {
    calls: PmixFunctions,
    me: PmixProc,
}

fn failed(problem: impl std::fmt::Display) -> Error {
    let advice = "with `mpirun -x CONGA_ROOT=HOST:PORT`, which names rank 0's host and a free port, it is not needed";
    Error::startup(format!("the launcher's PMIx failed: {problem}; {advice}"))
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == SUCCESS { Ok(()) } else { Err(failed(format!("{call} returned {status}"))) }
}

/// # Safety
/// `library` is open, and stays so. `F` is the function's type.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: as the caller promises.
    unsafe {
        let found = libc::dlsym(library, name.as_ptr());
        if found.is_null() { Err(failed(format!("its library has no {name:?}"))) } else { Ok(transmute_copy(&found)) }
    }
}

fn load() -> Result<PmixFunctions> {
    let name = conga_sys::libraries::file_name("pmix", 2);
    // The launcher's own copy is sure to fit its server, and is seldom on the library path.
    let file = ancestry::library(&name).unwrap_or_else(|| name.into());
    let file = CString::new(file.into_os_string().into_vec()).map_err(failed)?;
    // SAFETY: the library is never closed, and the types are those of pmix.h. A failure leaves its text in `dlerror`.
    unsafe {
        // Its plug-ins may look its symbols up globally.
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        if library.is_null() {
            return Err(failed(CStr::from_ptr(libc::dlerror()).to_string_lossy()));
        }
        Ok(PmixFunctions {
            init: function(library, c"PMIx_Init")?,
            put: function(library, c"PMIx_Put")?,
            commit: function(library, c"PMIx_Commit")?,
            get: function(library, c"PMIx_Get")?,
            finalize: function(library, c"PMIx_Finalize")?,
        })
    }
}

impl Pmix {
    pub(super) fn open() -> Result<Self> {
        let calls = load()?;
        let mut me = PmixProc { namespace: [0; 256], rank: 0 };
        // SAFETY: it writes only `me`.
        check("PMIx_Init", unsafe { (calls.init)(&raw mut me, null(), 0) })?;
        Ok(Self { calls, me })
    }

    pub(super) fn job_size(&self) -> Result<usize> {
        self.count(c"pmix.job.size")
    }

    /// How many of the job's ranks are on this host.
    pub(super) fn local_size(&self) -> Result<usize> {
        self.count(c"pmix.local.size")
    }

    /// Every rank gets the text that rank 0 gives, whose session must last until they have.
    ///
    /// There is no fence, since the server loses track of one if a script runs a second program in the same rank.
    pub(super) fn share(&self, text: Option<String>, timeout: Duration) -> Result<String> {
        if let Some(text) = text {
            let copy = CString::new(text.clone()).map_err(failed)?;
            let mut value = PmixValue { kind: STRING, data: PmixData { largest: [0; 3] } };
            value.data.string = copy.as_ptr();
            // SAFETY: it copies the key and the value, which are valid.
            check("PMIx_Put", unsafe { (self.calls.put)(GLOBAL, ROOT.as_ptr(), &raw mut value) })?;
            // SAFETY: the session is open.
            return check("PMIx_Commit", unsafe { (self.calls.commit)() }).map(|()| text);
        }
        let began = Instant::now();
        loop {
            match self.get(0, ROOT, STRING) {
                // SAFETY: a value of this kind holds a C string.
                Ok(data) => return Ok(unsafe { CStr::from_ptr(data.string) }.to_string_lossy().into_owned()),
                // The server waits for a late rank 0, but only for a while.
                Err(_) if began.elapsed() < timeout => std::thread::sleep(Duration::from_millis(100)),
                Err(error) => return Err(error),
            }
        }
    }

    fn count(&self, key: &CStr) -> Result<usize> {
        // SAFETY: a value of this kind holds that field.
        Ok(unsafe { self.get(WILDCARD, key, UINT32)?.uint32 } as usize)
    }

    /// The value's few bytes are never freed, since older versions have only a macro for that.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<&PmixData> {
        let (process, mut value) = (PmixProc { rank, ..self.me }, null_mut());
        // SAFETY: it reads the process and the key, and writes a pointer.
        check("PMIx_Get", unsafe { (self.calls.get)(&raw const process, key.as_ptr(), null(), 0, &raw mut value) })?;
        // SAFETY: it is null, or a value that now belongs to the caller.
        let value = unsafe { value.as_ref() }.filter(|value| value.kind == kind);
        value.map(|value| &value.data).ok_or_else(|| failed(format!("{key:?} has an unexpected type")))
    }
}

impl Drop for Pmix {
    /// A launcher takes a process that exits in the middle of a session for one that failed.
    fn drop(&mut self) {
        // SAFETY: it ends the session that `open` began.
        unsafe { (self.calls.finalize)(null(), 0) };
    }
}
