//! A handler's view of whether its asker still waits.

use std::fmt;
use std::sync::Arc;

use conga_actors::messages::Demand;

/// Tells a handler that nobody waits for its reply any more, from [`Incoming::cancellation`](super::Incoming). It is
/// cheap to clone and works from any thread.
///
/// Only a stream, or an ask through a [`cancellable`](crate::Remote::cancellable) handle, is ever cancelled. That
/// happens when the asker drops it, misses its deadline, or is lost.
#[derive(Clone)]
pub struct Cancellation(pub(super) Option<Arc<Demand>>);

impl Cancellation {
    /// Whether the ask has been cancelled. It works even while the handler blocks its thread, so a long computation can
    /// check it now and then.
    pub fn is_cancelled(&self) -> bool {
        self.0.as_ref().is_some_and(|demand| demand.is_cancelled())
    }

    /// Resolves once the ask is cancelled, which may be never.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn cancelled(&self) {
        match &self.0 {
            Some(demand) => demand.cancelled().await,
            None => std::future::pending().await,
        }
    }
}

impl fmt::Debug for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancellation").field("is_cancelled", &self.is_cancelled()).finish()
    }
}
