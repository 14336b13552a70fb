//! Stopping together, when a user or a scheduler asks the job to end.

use super::Group;
use crate::{ReduceOp, Result};

impl Group {
    /// Whether any member's process has been asked to stop, by SIGTERM, SIGINT, SIGHUP or SIGUSR1. It is an allreduce
    /// of one byte, so all members get the same answer, and can write a checkpoint of the same step.
    ///
    /// The first call catches those signals for the rest of the process's life, except any that the process ignores.
    /// Existing handlers still run. If SIGINT had none, a second SIGINT ends the process. Conga catches no signal
    /// otherwise.
    ///
    /// ```
    /// # conga::local(2, async |rank| {
    /// for _step in 0..100 {
    ///     if rank.world().stop_requested().await? {
    ///         break;
    ///     }
    ///     // … a step …
    /// }
    /// // … write the checkpoint …
    /// # Ok(()) })?;
    /// # Ok::<(), conga::Error>(())
    /// ```
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn stop_requested(&self) -> impl Future<Output = Result<bool>> + Send + use<> {
        let own = crate::signals::stop_requested();
        let any = self.plain().all_reduce([u8::from(own == Ok(true))], ReduceOp::Max);
        async move {
            let [any] = any.await?;
            own.map(|_| any == 1)
        }
    }
}
