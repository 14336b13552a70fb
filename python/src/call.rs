//! A call that has been made.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{AbortHandle, Abortable, BoxFuture};
use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::completions::Completions;
use crate::shared::{Shared, Unshared};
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

type Start = Box<dyn FnOnce() + Send>;

/// The call goes on if this is dropped.
#[pyclass(frozen, module = "conga._native")]
pub struct Call {
    state: Arc<State>,
    abort: AbortHandle,
    job: Arc<Unshared<Shared>>,
    /// Until it has started.
    start: Mutex<Option<Start>>,
}

impl Call {
    /// `begin` gives the call its place among the group's, now or at `start`.
    pub fn new(
        py: Python<'_>,
        job: &Arc<Unshared<Shared>>,
        starts_now: bool,
        begin: impl FnOnce() -> conga::Result<BoxFuture<'static, Outcome>> + Send + 'static,
    ) -> Self {
        let (state, (abort, registration), owner) = (Arc::<State>::default(), AbortHandle::new_pair(), job.clone());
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
            Some(Box::new(start) as Start)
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
        py.detach(|| start.into_iter().for_each(|start| start()));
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

    /// Has torch's current stream on that GPU wait for the call. A failure that comes later is raised by the next.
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
        /// The rank's thread takes a turn far sooner than this.
        const PATIENCE: Duration = Duration::from_secs(1);
        self.abort.abort();
        py.detach(|| self.state.wait(PATIENCE));
    }

    /// Puts `token` in `completions` once the call has ended.
    fn announce(&self, completions: &Completions, token: Py<PyAny>) {
        self.listen(completions.expect(token, self.abort.clone()));
    }
}
