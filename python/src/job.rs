//! This process's rank in a job.

use std::sync::Arc;

use conga::Config;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::driver::Driver;
use crate::group::Group;
use crate::raised;
use crate::shared::{ForkGuard, JobState};
use crate::waiting::{block_on, block_on_for, seconds};

#[pyclass(frozen, module = "conga._native")]
pub struct Job(Arc<ForkGuard<JobState>>);

#[pymethods]
impl Job {
    /// Returns once the job has formed. With no `key`, it is the one that `CONGA_KEY` or `CONGA_KEY_FILE` gives.
    #[new]
    fn new(py: Python<'_>, rank: usize, size: usize, root: &str, key: Option<&str>) -> PyResult<Self> {
        let config = Config::from_env().map_err(raised)?.rank(rank, size).root(root);
        let rank = block_on(py, key.into_iter().fold(config, Config::key).start())?;
        let driver = Driver::start(&rank).map_err(raised)?;
        Ok(Self(Arc::new(ForkGuard::new(JobState {
            rank,
            driver,
            devices: Mutex::default(),
            queues: Mutex::default(),
        }))))
    }

    fn world(&self) -> Group {
        Group::new(self.0.clone(), self.0.rank.world().clone())
    }

    /// Leaves every group. Returns whether the job ended within `timeout` seconds, and raises if a send was lost.
    fn leave(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let ended = block_on_for(py, seconds(timeout), self.0.rank.shutdown())?;
        ended.transpose().map(|ended| ended.is_some()).map_err(raised)
    }
}
