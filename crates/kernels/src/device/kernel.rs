//! Kernels that combine two buffers element by element, for operations that `fold` does not know.

use std::sync::Arc;

use conga_core::{DataType, digest};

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
}

impl Kernel {
    /// # Safety
    /// `entry` takes `(T *totals, const T *next, u64 len)` for a `T` of `element_bytes`, and stays within those.
    pub unsafe fn users(ptx: &str, entry: &str, element_bytes: usize) -> Self {
        // NVRTC's output ends in a NUL.
        let (ptx, digest) = (ptx.trim_end_matches('\0').into(), digest([ptx, entry]));
        Self::Users(Arc::new(UserKernel { ptx, entry: entry.into(), digest, element_bytes }))
    }

    pub fn element_bytes(&self) -> usize {
        match self {
            Self::Located { .. } => size_of::<conga_core::Located<u8>>(),
            Self::Users(kernel) => kernel.element_bytes,
        }
    }
}
