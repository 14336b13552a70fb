//! A call that has started.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{AbortHandle, abortable};
use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::completions::Completions;
use crate::driver::Driver;
use crate::waiting::{interruptibly, seconds};

/// A short call ends sooner than a thread falls asleep and wakes. A long one is better off with the core.
const POLL_TIME: Duration = Duration::from_micros(30);

/// The sender's rank if it was a receive, or the text of the failure.
pub type Outcome = Result<Option<usize>, String>;

type Listener = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    outcome: OnceLock<Outcome>,
    listeners: Mutex<Vec<Listener>>,
    ended: Condvar,
}

impl State {
    fn end(&self, outcome: Outcome) {
        let _ = self.outcome.set(outcome);
        let listeners = std::mem::take(&mut *self.listeners.lock());
        self.ended.notify_all();
        listeners.into_iter().for_each(|listener| listener());
    }

    fn wait(&self, time: Duration) -> Option<&Outcome> {
        let start = Instant::now();
        while self.outcome.get().is_none() && start.elapsed() < time.min(POLL_TIME) {
            std::thread::yield_now();
        }
        if self.outcome.get().is_none() {
            self.ended.wait_while_for(&mut self.listeners.lock(), |_| self.outcome.get().is_none(), time);
        }
        self.outcome.get()
    }
}

/// Ends a call whose task the rank drops.
struct Unfinished(Arc<State>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if self.0.outcome.get().is_none() {
            self.0.end(Err("the process group was destroyed before the call finished".into()));
        }
    }
}

/// The call goes on if this is dropped.
#[pyclass(frozen, module = "conga._native")]
pub struct Call {
    state: Arc<State>,
    abort: AbortHandle,
}

impl Call {
    pub fn drive(driver: &Driver, future: impl Future<Output = Outcome> + Send + 'static) -> Self {
        let (state, (future, abort)) = (Arc::<State>::default(), abortable(future));
        let unfinished = Unfinished(state.clone());
        // `map` drops the future first, so that a cancelled receive writes nothing after its call has ended.
        let task = future.map(move |outcome| {
            unfinished.0.end(outcome.unwrap_or_else(|_| Err("the call was cancelled on this rank".into())));
        });
        // A short send, or a call that this rank entered last, is over already and need not wait for another thread.
        let mut task = task.boxed();
        let is_over = task.as_mut().now_or_never().is_some();
        driver.spawn((!is_over).then_some(task));
        Self { state, abort }
    }
}

#[pymethods]
impl Call {
    /// Returns whether it ended within `timeout` seconds, and raises its failure.
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let outcome = match self.state.outcome.get() {
            None => {
                interruptibly(py, seconds(timeout), |time| self.state.wait(time)).inspect_err(|_| self.cancel(py))?
            }
            ended => ended,
        };
        outcome.map_or(Ok(false), |outcome| outcome.as_ref().map(|_| true).map_err(crate::raised))
    }

    fn has_ended(&self) -> bool {
        self.state.outcome.get().is_some()
    }

    /// The rank in the group that a finished receive came from.
    fn source(&self) -> Option<usize> {
        *self.state.outcome.get()?.as_ref().ok()?
    }

    /// Takes a send or a receive back, or revokes a collective's group.
    fn cancel(&self, py: Python<'_>) {
        /// The rank's thread takes a turn far sooner than this.
        const PATIENCE: Duration = Duration::from_secs(1);
        self.abort.abort();
        py.detach(|| self.state.wait(PATIENCE));
    }

    /// Puts `token` in `completions` once the call has ended.
    fn announce(&self, completions: &Completions, token: Py<PyAny>) {
        let (announce, mut listeners) = (completions.expect(token, self.abort.clone()), self.state.listeners.lock());
        if self.has_ended() { announce() } else { listeners.push(Box::new(announce)) }
    }
}
