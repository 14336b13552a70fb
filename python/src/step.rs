//! One of Conga's collectives on one or two tensors.

use conga::{Collective, DataType, Element, Group, ReduceOp, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use pyo3::prelude::*;

use crate::shared::JobState;
use crate::tensor::{Tensor, with_element};

/// The collective, type and operation; the root; the input and the output; and an alltoall's counts for those two.
#[derive(FromPyObject)]
pub struct StepTuple<'py>(
    usize,
    usize,
    usize,
    usize,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    Option<[Vec<usize>; 2]>,
);

pub type StepFuture = BoxFuture<'static, Result<()>>;

pub struct Step {
    collective: Collective,
    data_type: DataType,
    op: ReduceOp,
    root: usize,
    /// `None` for a call in place.
    input: Option<Tensor>,
    /// `None` for a barrier, or where only the root has one.
    output: Option<Tensor>,
    counts: Option<[Vec<usize>; 2]>,
}

impl Step {
    pub fn new(job: &JobState, description: StepTuple<'_>) -> PyResult<Self> {
        let StepTuple(collective, data_type, op, root, input, output, counts) = description;
        let tensor = |tensor: Option<Bound<'_, PyAny>>| tensor.map(|tensor| Tensor::new(job, &tensor)).transpose();
        Ok(Self {
            collective: Collective::ALL[collective],
            data_type: DataType::ALL[data_type],
            op: ReduceOp::ALL[op],
            root,
            input: tensor(input)?,
            output: tensor(output)?,
            counts,
        })
    }

    pub fn start(self, group: &Group) -> Result<StepFuture> {
        with_element!(self.data_type, T => self.start_as::<T>(group))
    }

    fn start_as<T: Element>(self, group: &Group) -> Result<StepFuture> {
        use Collective::*;
        fn boxed<T>(call: impl Future<Output = Result<T>> + Send + 'static) -> StepFuture {
            call.map_ok(|_| ()).boxed()
        }
        let Self { collective, op, root, input, output, counts, .. } = self;
        let (input, output) =
            (input.map(Tensor::input::<T>).transpose()?, output.map(Tensor::output::<T>).transpose()?);
        Ok(match (collective, input, output) {
            (Barrier, None, None) => boxed(group.barrier()),
            (AllReduce, None, Some(buffer)) => boxed(group.all_reduce(buffer, op)),
            (Broadcast, None, Some(buffer)) => boxed(group.broadcast(buffer, root)),
            (Broadcast, Some(input), Some(output)) => boxed(group.broadcast_into(input, output, root)),
            (Reduce, None, Some(buffer)) => boxed(group.reduce(buffer, op, root)),
            (Reduce, Some(input), Some(output)) => boxed(group.reduce_into(input, output, op, root)),
            (Reduce, Some(input), None) => boxed(group.reduce_into(input, Vec::new(), op, root)),
            (AllGather, None, Some(buffer)) => boxed(group.all_gather_in_place(buffer)),
            (AllGather, Some(input), Some(output)) => boxed(group.all_gather_into(input, output)),
            (Gather, None, Some(buffer)) => boxed(group.gather_in_place(buffer, root)),
            (Gather, Some(input), Some(output)) => boxed(group.gather_into(input, output, root)),
            (ReduceScatter, None, Some(buffer)) => boxed(group.reduce_scatter_in_place(buffer, op)),
            (ReduceScatter, Some(input), Some(output)) => boxed(group.reduce_scatter_into(input, output, op)),
            (AllToAll, Some(input), Some(output)) => match counts {
                Some([sent, received]) => boxed(group.all_to_all_varied(input, output, &sent, &received)),
                None => boxed(group.all_to_all_into(input, output)),
            },
            _ => unreachable!("the package asks for no such {collective}"),
        })
    }
}
