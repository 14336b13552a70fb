//! Waits that release the GIL, and that Ctrl-C interrupts.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// How often a wait lets Python run its signal handlers.
pub const SIGNAL_TIME: Duration = Duration::from_millis(50);

/// `None` for a time too long to tell from for ever.
pub fn seconds(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds.max(0.0)).ok()
}

/// Calls `attempt`, with how long it may block, until it gives a value or `limit` has passed.
pub fn interruptibly<T: Send>(
    py: Python<'_>,
    limit: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let end = limit.and_then(|limit| Instant::now().checked_add(limit));
    loop {
        let left = end.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
        let value = py.detach(|| attempt(left.min(SIGNAL_TIME)));
        if value.is_some() || left.is_zero() {
            return Ok(value);
        }
        py.check_signals()?;
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub fn block_on_for<F>(py: Python<'_>, limit: Option<Duration>, future: F) -> PyResult<Option<F::Output>>
where
    F: Future<Output: Send> + Send,
{
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    interruptibly(py, limit, |time| match future.as_mut().poll(&mut Context::from_waker(&waker)) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => {
            thread::park_timeout(time);
            None
        }
    })
}

pub fn block_on<T: Send>(py: Python<'_>, future: impl Future<Output = conga::Result<T>> + Send) -> PyResult<T> {
    block_on_for(py, None, future)?.expect("it has no limit").map_err(crate::raised)
}
