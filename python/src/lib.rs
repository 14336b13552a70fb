//! The native half of the `conga` Python package: ranks, groups and calls on tensors' memory.
//!
//! A call starts on a Python thread, which fixes its order and drives it for a moment. One that takes longer is
//! finished on the rank's thread. No thread of Conga's ever takes the GIL.

mod call;
mod completions;
mod driver;
mod exchange;
mod group;
mod job;
mod sealing;
mod shared;
mod step;
mod tensor;
mod waiting;

use pyo3::prelude::*;

pyo3::import_exception!(torch.distributed, DistBackendError);

fn raised<E: ToString>(error: E) -> PyErr {
    DistBackendError::new_err(error.to_string())
}

#[pymodule]
mod _native {
    use conga::{Collective, DataType, ReduceOp};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{call::Call, completions::Completions, group::Group, job::Job, sealing::KeyExchange};

    /// Calls name a collective, a type or an operation by its place in these lists.
    #[pymodule_init]
    fn list_names(module: &Bound<'_, PyModule>) -> PyResult<()> {
        fn names(all: &[impl ToString]) -> Vec<String> {
            all.iter().map(ToString::to_string).collect()
        }
        module.add("COLLECTIVES", names(Collective::ALL))?;
        module.add("DATA_TYPES", names(DataType::ALL))?;
        module.add("OPERATIONS", names(ReduceOp::ALL))
    }
}
