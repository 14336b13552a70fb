//! Tells a Python thread which calls have ended, so that it can complete torch's futures.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::future::AbortHandle;
use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::waiting::SIGNAL_TIME;

#[derive(Default)]
struct CompletionQueue {
    last_id: u64,
    running: HashMap<u64, AbortHandle>,
    ended: VecDeque<Py<PyAny>>,
    closed: bool,
}

#[derive(Default)]
struct SharedQueue {
    queue: Mutex<CompletionQueue>,
    changed: Condvar,
}

#[pyclass(frozen, module = "conga._native")]
#[derive(Default)]
pub struct Completions {
    shared: Arc<SharedQueue>,
    interrupted: Arc<AtomicBool>,
}

impl Completions {
    fn cancel_if_interrupted(&self, queue: &CompletionQueue) {
        if self.interrupted.swap(false, Relaxed) {
            queue.running.values().for_each(AbortHandle::abort);
        }
    }

    /// Returns what to run when the call ends.
    pub fn expect(&self, token: Py<PyAny>, abort: AbortHandle) -> impl FnOnce() + Send + use<> {
        let (shared, mut queue) = (self.shared.clone(), self.shared.queue.lock());
        // An earlier interrupt must not cancel this call.
        self.cancel_if_interrupted(&queue);
        queue.last_id += 1;
        let id = queue.last_id;
        queue.running.insert(id, abort);
        move || {
            let mut queue = shared.queue.lock();
            queue.running.remove(&id);
            queue.ended.push_back(token);
            drop(queue);
            shared.changed.notify_one();
        }
    }
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The token of the next call to end, or `None` once closed.
    fn next(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        py.detach(|| {
            let mut queue = self.shared.queue.lock();
            while queue.ended.is_empty() && !queue.closed {
                self.shared.changed.wait_for(&mut queue, SIGNAL_TIME);
                self.cancel_if_interrupted(&queue);
            }
            queue.ended.pop_front()
        })
    }

    /// From now on SIGINT also cancels the calls that are expected. torch waits for a future in C++, where Python
    /// cannot raise `KeyboardInterrupt` until that future has ended.
    fn cancel_on_interrupt(&self) -> PyResult<()> {
        signal_hook::flag::register(signal_hook::consts::SIGINT, self.interrupted.clone())?;
        Ok(())
    }

    fn close(&self) {
        self.shared.queue.lock().closed = true;
        self.shared.changed.notify_all();
    }
}
