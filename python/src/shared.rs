//! What a job's groups, steps and tensors all hold.

use std::collections::HashMap;
use std::mem::ManuallyDrop;

use conga::{Device, Rank};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::driver::Driver;
use crate::waiting::block_on;

pub struct Shared {
    pub rank: Rank,
    pub driver: Driver,
    pub devices: Mutex<HashMap<usize, Device>>,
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
