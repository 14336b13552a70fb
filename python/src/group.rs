//! A group, and the calls that start on it.

use std::sync::Arc;

use conga::{Collective, DataType};
use futures::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::call::Call;
use crate::exchange::Exchange;
use crate::shared::{ForkGuard, JobState};
use crate::step::{Step, StepTuple};
use crate::tensor::{Tensor, with_element};
use crate::waiting::{block_on, seconds};

type Tensors<'py> = Vec<Option<Bound<'py, PyAny>>>;

#[pyclass(frozen, module = "conga._native")]
pub struct Group {
    job: Arc<ForkGuard<JobState>>,
    group: ForkGuard<conga::Group>,
    /// The latest exchange's tag. These begin above 32 bits, so that they never match a script's tags. Its lock is also
    /// held while a call issues its steps, so that another thread's call cannot come between them.
    tag: Arc<Mutex<u64>>,
}

impl Group {
    pub fn new(job: Arc<ForkGuard<JobState>>, group: conga::Group) -> Self {
        Self { job, group: ForkGuard::new(group), tag: Arc::new(Mutex::new(u32::MAX.into())) }
    }

    fn within(&self, timeout: f64) -> conga::Group {
        self.group.with_deadline(seconds(timeout))
    }

    fn tensors(&self, tensors: Tensors<'_>) -> PyResult<Vec<Option<Tensor>>> {
        tensors.iter().map(|tensor| tensor.as_ref().map(|tensor| Tensor::new(&self.job, tensor)).transpose()).collect()
    }
}

#[pymethods]
impl Group {
    /// Only the ranks in `ranks` call it.
    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>, name: &str, timeout: f64) -> PyResult<Self> {
        let group = block_on(py, self.within(timeout).subgroup_among(&ranks, name))?;
        // The timeout is only for forming it: sends and receives have none.
        Ok(Self::new(self.job.clone(), group.with_deadline(None)))
    }

    /// Whether all survivors passed `true`, and whether any rank is lost.
    fn agree(&self, py: Python<'_>, flag: bool, timeout: f64) -> PyResult<(bool, bool)> {
        let agreement = block_on(py, self.within(timeout).agree(flag))?;
        Ok((agreement.all, !agreement.lost.is_empty()))
    }

    /// A group of the survivors, and the ranks that it lacks.
    fn shrink(&self, py: Python<'_>, timeout: f64) -> PyResult<(Self, Vec<usize>)> {
        let group = block_on(py, self.within(timeout).shrink())?.with_deadline(None);
        let lost = self.group.ids().enumerate().filter(|(_, id)| group.rank_of(*id).is_none()).map(|(rank, _)| rank);
        let lost = lost.collect();
        Ok((Self::new(self.job.clone(), group), lost))
    }

    /// Collectives one after another, as one call.
    fn run(&self, py: Python<'_>, steps: Vec<StepTuple<'_>>, timeout: f64, starts_now: bool) -> PyResult<Call> {
        let steps = steps.into_iter().map(|step| Step::new(&self.job, step)).collect::<PyResult<Vec<_>>>()?;
        let (group, order) = (self.within(timeout), self.tag.clone());
        Ok(Call::new(py, &self.job, starts_now, move || {
            let _order = order.lock();
            let started = steps.into_iter().map(|step| step.start(&group)).collect::<conga::Result<Vec<_>>>()?;
            Ok(Box::pin(async {
                for step in started {
                    step.await.map_err(|error| error.to_string())?;
                }
                Ok(None)
            }))
        }))
    }

    /// Sends `inputs[r]` to rank r, and receives `outputs[r]` from it.
    fn exchange(
        &self,
        py: Python<'_>,
        collective_type_and_root: (usize, usize, usize),
        inputs: Tensors<'_>,
        outputs: Tensors<'_>,
        timeout: f64,
        starts_now: bool,
    ) -> PyResult<Call> {
        let (collective, data_type, root) = collective_type_and_root;
        let (collective, inputs, outputs) =
            (Collective::ALL[collective], self.tensors(inputs)?, self.tensors(outputs)?);
        let (group, tag) = (self.within(timeout), self.tag.clone());
        Ok(Call::new(py, &self.job, starts_now, move || {
            let mut tag = tag.lock();
            *tag += 1;
            let exchange = Exchange { collective, root, tag: *tag, inputs, outputs };
            with_element!(DataType::ALL[data_type], T => exchange.start::<T>(group))
        }))
    }

    fn send(&self, py: Python<'_>, tensor: &Bound<'_, PyAny>, data_type: usize, to: usize, tag: u32) -> PyResult<Call> {
        let (tensor, group) = (Tensor::new(&self.job, tensor)?, self.group.clone());
        Ok(Call::new(py, &self.job, true, move || {
            let sent = with_element!(DataType::ALL[data_type], T => {
                group.send(tensor.input::<T>()?, to, tag.into()).map_ok(|_| None).boxed()
            });
            Ok(sent.map_err(|error| error.to_string()).boxed())
        }))
    }

    fn recv(
        &self,
        py: Python<'_>,
        tensor: &Bound<'_, PyAny>,
        data_type: usize,
        source: Option<usize>,
        tag: u32,
    ) -> PyResult<Call> {
        let (tensor, group) = (Tensor::new(&self.job, tensor)?, self.group.clone());
        Ok(Call::new(py, &self.job, true, move || {
            let received = with_element!(DataType::ALL[data_type], T => {
                group.recv(tensor.output::<T>()?, source, u64::from(tag)).map_ok(|(_, status)| Some(status.from)).boxed()
            });
            Ok(received.map_err(|error| error.to_string()).boxed())
        }))
    }

    /// A member's number in the job, by which errors name it.
    fn id_of(&self, rank: usize) -> Option<usize> {
        self.group.ids().nth(rank)
    }

    /// Fails the running and later collectives on every member.
    fn revoke(&self, py: Python<'_>) {
        py.detach(|| self.group.revoke());
    }
}
