//! A tensor's memory as a buffer.

use std::ptr::{NonNull, slice_from_raw_parts_mut, with_exposed_provenance_mut};

use conga::{Device, Element, ForeignBuffer};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::shared::{JobState, current_stream};

/// A reference that is dropped without the GIL is released when Python next calls this module.
pub type TensorBuffer<T> = ForeignBuffer<T, Py<PyAny>>;

/// The memory of a contiguous tensor.
pub struct Tensor {
    owner: Py<PyAny>,
    address: usize,
    bytes: usize,
    /// The GPU that holds it, and the address of torch's current stream there.
    gpu: Option<(Device, usize)>,
}

impl Tensor {
    pub fn new(job: &JobState, tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let gpu = if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            None
        } else if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            let ordinal: usize = tensor.call_method0(intern!(py, "get_device"))?.extract()?;
            Some((job.device(py, ordinal)?, current_stream(py, ordinal)?))
        } else {
            let device = tensor.getattr("device")?;
            return Err(PyValueError::new_err(format!("conga takes tensors on cpu or cuda, not on {device}")));
        };
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let bytes = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        if address == 0 && bytes > 0 {
            return Err(PyValueError::new_err(format!("this {} has no memory of its own", tensor.get_type().name()?)));
        }
        Ok(Self { owner: tensor.clone().unbind(), address, bytes, gpu })
    }

    pub fn len<T>(&self) -> usize {
        self.bytes / size_of::<T>()
    }

    pub fn input<T: Element>(self) -> conga::Result<TensorBuffer<T>> {
        self.buffer(false)
    }

    pub fn output<T: Element>(self) -> conga::Result<TensorBuffer<T>> {
        self.buffer(true)
    }

    fn buffer<T: Element>(self, writes: bool) -> conga::Result<TensorBuffer<T>> {
        let (len, Self { owner, address, gpu, .. }) = (self.len::<T>(), self);
        let start: *mut T = if len == 0 { NonNull::dangling().as_ptr() } else { with_exposed_provenance_mut(address) };
        assert!(start.is_aligned(), "the package copies a tensor that is not aligned");
        // SAFETY: the owner keeps the memory alive, and the package passes only contiguous tensors whose inputs and
        // outputs lie apart. As with any backend, the script must leave a tensor alone until its call has finished.
        unsafe {
            match gpu {
                Some((device, stream)) => {
                    TensorBuffer::on_device(&device, address as u64, len, with_exposed_provenance_mut(stream), owner)
                }
                None if writes => Ok(TensorBuffer::new(slice_from_raw_parts_mut(start, len), owner)),
                None => Ok(TensorBuffer::input(slice_from_raw_parts_mut(start, len), owner)),
            }
        }
    }
}

/// Evaluates `$body` with `$T` as the Rust type of a `DataType`.
macro_rules! with_element {
    ($data_type:expr, $T:ident => $body:expr) => {
        with_element!($data_type, $T, $body; F32 f32, F64 f64, F16 conga::f16, Bf16 conga::bf16, I8 i8, I32 i32,
            I64 i64, U8 u8, U32 u32, U64 u64)
    };
    ($data_type:expr, $T:ident, $body:expr; $($variant:ident $rust:ty),*) => {
        match $data_type {
            $(conga::DataType::$variant => {
                type $T = $rust;
                $body
            })*
            other => unreachable!("no dtype stands for {other}"),
        }
    };
}

pub(crate) use with_element;
