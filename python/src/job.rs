//! This process's rank in a job.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use conga::{Config, Device, Rank};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::driver::Driver;
use crate::group::Group;
use crate::raised;
use crate::waiting::{block_on, block_on_for, seconds};

/// What the job's groups share.
pub struct Shared {
    rank: Rank,
    pub driver: Driver,
    devices: Mutex<HashMap<usize, Device>>,
}

impl Shared {
    pub fn device(&self, py: Python<'_>, ordinal: usize) -> PyResult<Device> {
        if let Some(device) = self.devices.lock().get(&ordinal) {
            return Ok(device.clone());
        }
        let device = block_on(py, self.rank.device_at(ordinal))?;
        self.devices.lock().insert(ordinal, device.clone());
        Ok(device)
    }
}

/// Dropping a rank or a group tells the peers, which a forked child must never do in its parent's name.
pub struct Unshared<T> {
    value: ManuallyDrop<T>,
    process: u32,
}

impl<T> Unshared<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: std::process::id() }
    }
}

impl<T> std::ops::Deref for Unshared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Unshared<T> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

#[pyclass(frozen, module = "conga._native")]
pub struct Job(Arc<Unshared<Shared>>);

#[pymethods]
impl Job {
    /// Returns once the job has formed. With no `key`, it is the one that `CONGA_KEY` or `CONGA_KEY_FILE` gives.
    #[new]
    fn new(py: Python<'_>, rank: usize, size: usize, root: &str, key: Option<&str>) -> PyResult<Self> {
        let config = Config::from_env().map_err(raised)?.rank(rank, size).root(root);
        let rank = block_on(py, key.into_iter().fold(config, Config::key).start())?;
        let driver = Driver::start(&rank).map_err(raised)?;
        Ok(Self(Arc::new(Unshared::new(Shared { rank, driver, devices: Mutex::default() }))))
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
