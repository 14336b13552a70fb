//! Kernels that combine two buffers element by element, for operations that `fold` does not know.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use conga_core::{DataType, digest};
use parking_lot::Mutex;

/// Every user's kernel, so that all can be loaded before a stream is held back. Loading one later could wait for that
/// stream.
static USERS_KERNELS: Mutex<Vec<Weak<UserKernel>>> = Mutex::new(Vec::new());

#[derive(Clone, Debug)]
pub enum Kernel {
    /// Min, or else max, of located numbers.
    Located {
        data_type: DataType,
        max: bool,
    },
    Users(Arc<UserKernel>),
}

#[derive(Debug)]
pub struct UserKernel {
    pub(super) ptx: String,
    pub(super) entry: String,
    /// Tells it from other kernels that a device has loaded.
    pub(super) digest: u64,
    element_bytes: usize,
    is_wanted: AtomicBool,
}

impl Kernel {
    /// # Safety
    /// `entry` takes `(T *totals, const T *next, u64 len)` for a `T` of `element_bytes`, and stays within those.
    pub unsafe fn users(ptx: &str, entry: &str, element_bytes: usize) -> Self {
        // NVRTC's output ends in a NUL.
        let (ptx, digest) = (ptx.trim_end_matches('\0').into(), digest([ptx, entry]));
        let kernel = Arc::new(UserKernel { ptx, entry: entry.into(), digest, element_bytes, is_wanted: false.into() });
        let mut all = USERS_KERNELS.lock();
        all.retain(|kernel| kernel.strong_count() > 0);
        all.push(Arc::downgrade(&kernel));
        Self::Users(kernel)
    }

    /// Records that a call on a GPU uses this kernel.
    pub fn want(&self) {
        if let Self::Users(kernel) = self {
            kernel.is_wanted.store(true, SeqCst);
        }
    }

    pub(super) fn all_users(only_wanted: bool) -> Vec<Self> {
        let all = USERS_KERNELS.lock();
        all.iter()
            .filter_map(Weak::upgrade)
            .filter(|each| !only_wanted || each.is_wanted.load(SeqCst))
            .map(Self::Users)
            .collect()
    }

    pub fn element_bytes(&self) -> usize {
        match self {
            Self::Located { .. } => size_of::<conga_core::Located<u8>>(),
            Self::Users(kernel) => kernel.element_bytes,
        }
    }
}
