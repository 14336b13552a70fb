//! A collective, send or receive that Python has started, and waiting for it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{AbortHandle, Abortable, BoxFuture};
use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::completions::Completions;
use crate::shared::{ForkGuard, JobState};
use crate::waiting::{interruptibly, seconds};

/// How long a wait polls before it sleeps. A short call ends sooner than a thread can fall asleep and wake, while a
/// long one needs the core for itself.
const POLL_TIME: Duration = Duration::from_micros(30);

/// The sender's rank if it was a receive, or the text of the failure.
pub type CallResult = Result<Option<usize>, String>;

type Listener = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct CallState {
    outcome: OnceLock<CallResult>,
    listeners: Mutex<Vec<Listener>>,
    ended: Condvar,
}

impl CallState {
    fn end(&self, outcome: CallResult) {
        let _ = self.outcome.set(outcome);
        let listeners = std::mem::take(&mut *self.listeners.lock());
        self.ended.notify_all();
        for listener in listeners {
            listener();
        }
    }

    fn wait(&self, time: Duration) -> Option<&CallResult> {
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

/// Fails the call if the rank drops its task, as it does when it shuts down.
struct Unfinished(Arc<CallState>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if self.0.outcome.get().is_none() {
            self.0.end(Err("the process group was destroyed before the call finished".into()));
        }
    }
}

type DeferredStart = Box<dyn FnOnce() + Send>;

/// The call goes on if this is dropped.
#[pyclass(frozen, module = "conga._native")]
pub struct Call {
    state: Arc<CallState>,
    abort: AbortHandle,
    job: Arc<ForkGuard<JobState>>,
    /// What starts the call, if it was held back and has not started yet.
    start: Mutex<Option<DeferredStart>>,
}

impl Call {
    /// `begin` issues the call, which fixes its order among the group's calls. It runs now, or else in `start`.
    pub fn new(
        py: Python<'_>,
        job: &Arc<ForkGuard<JobState>>,
        starts_now: bool,
        begin: impl FnOnce() -> conga::Result<BoxFuture<'static, CallResult>> + Send + 'static,
    ) -> Self {
        let (state, (abort, registration), owner) = (Arc::<CallState>::default(), AbortHandle::new_pair(), job.clone());
        let unfinished = Unfinished(state.clone());
        let start = move || {
            let future = match begin() {
                Ok(future) => future,
                Err(error) => return unfinished.0.end(Err(error.to_string())),
            };
            // `map` drops the future first, so that a cancelled receive writes nothing after its call has ended.
            let task = Abortable::new(future, registration).map(move |outcome| {
                unfinished.0.end(outcome.unwrap_or_else(|_| Err("the call was cancelled on this rank".into())));
            });
            // The first poll drives the rank, so a short call ends with no other thread's help.
            let mut task = task.boxed();
            if task.as_mut().now_or_never().is_none() {
                owner.driver.spawn(task);
            }
        };
        let start = if starts_now {
            py.detach(start);
            None
        } else {
            Some(Box::new(start) as DeferredStart)
        };
        Self { state, abort, job: job.clone(), start: start.into() }
    }

    fn listen(&self, listener: impl FnOnce() + Send + 'static) {
        let mut listeners = self.state.listeners.lock();
        if self.has_ended() { listener() } else { listeners.push(Box::new(listener)) }
    }
}

#[pymethods]
impl Call {
    fn start(&self, py: Python<'_>) {
        let start = self.start.lock().take();
        if let Some(start) = start {
            py.detach(start);
        }
    }

    /// Returns whether it ended within `timeout` seconds.
    fn settle(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let wait =
            || interruptibly(py, seconds(timeout), |time| self.state.wait(time)).inspect_err(|_| self.cancel(py));
        Ok(self.has_ended() || wait()?.is_some())
    }

    /// As `settle`, and raises its failure.
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        match (self.settle(py, timeout)?, self.state.outcome.get()) {
            (true, Some(Err(failure))) => Err(crate::raised(failure)),
            (has_ended, _) => Ok(has_ended),
        }
    }

    /// Has torch's current stream on that GPU wait for the call. A later failure is raised by the next call.
    fn hold_current_stream(&self, py: Python<'_>, ordinal: usize) -> PyResult<()> {
        if self.has_ended() {
            return self.wait(py, 0.0).map(drop);
        }
        let ((ended, has_ended), state) = (oneshot::channel(), self.state.clone());
        self.listen(move || _ = ended.send(()));
        self.job.hold_current_stream(py, ordinal, async move {
            let _ = has_ended.await;
            let failure = state.outcome.get().cloned().and_then(Result::err);
            failure.map_or(Ok(()), |problem| Err(conga::Error::Device { ordinal, problem }))
        })
    }

    fn has_failed(&self) -> bool {
        self.state.outcome.get().is_some_and(Result::is_err)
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
        /// A bound on the wait for the rank's thread to drop the call, which normally takes far less.
        const CANCEL_TIME: Duration = Duration::from_secs(1);
        self.abort.abort();
        py.detach(|| self.state.wait(CANCEL_TIME));
    }

    /// Puts `token` in `completions` once the call has ended.
    fn announce(&self, completions: &Completions, token: Py<PyAny>) {
        self.listen(completions.expect(token, self.abort.clone()));
    }
}
