//! Limits the callers that have yet to prove the key, in number and in time, so that they cannot use up a rank's
//! descriptors or memory.
//!
//! When there is no room for the next caller, the one that has taken longest is dropped, once it has had a minimum
//! time. That may be a rank on an overloaded host, so ranks dial again when they are dropped.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use quinn::{Endpoint, Incoming};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};

use super::descriptors;

const MOST: usize = 1024;
/// A caller that opens a link is given at least this long.
const LEAST_TIME: Duration = Duration::from_millis(500);

/// Limits the unfinished handshakes of one listener.
#[derive(Clone)]
pub struct HandshakeLimiter {
    room: Arc<Semaphore>,
    crowded: Arc<Notify>,
    /// How long a caller is kept at least.
    least: Duration,
}

/// The right to one unfinished handshake.
pub struct HandshakePermit {
    _permit: OwnedSemaphorePermit,
    limiter: HandshakeLimiter,
}

impl HandshakePermit {
    /// Runs `proof`, unless that takes too long.
    pub async fn limit<T>(self, proof: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let HandshakeLimiter { crowded, least, .. } = &self.limiter;
        let pushed_out = async {
            sleep(*least).await;
            crowded.notified().await;
        };
        // The time is counted in steps, so that a long pause of this thread uses up only one.
        let too_late = async {
            for _ in 0..20 {
                sleep(*least).await;
            }
        };
        tokio::select! {
            biased;
            proven = proof => return proven,
            () = pushed_out => {}
            () = too_late => {}
        }
        Err(io::Error::new(ErrorKind::TimedOut, "it did not prove the job's key in time"))
    }
}

impl HandshakeLimiter {
    fn new(most: usize, least: Duration) -> Self {
        Self { room: Arc::new(Semaphore::new(most)), crowded: Arc::default(), least }
    }

    /// A rank has two listeners whose callers take descriptors. Together they may use an eighth of its limit.
    pub fn of_links() -> Self {
        Self::new((descriptors::limit() / 16).clamp(1, MOST as u64) as usize, LEAST_TIME)
    }

    /// Membership's callers use QUIC, so they take no descriptors. Every rank of a job may call at once.
    pub fn of_membership() -> Self {
        Self::new(MOST, Duration::from_secs(3))
    }

    /// Waits for room.
    pub async fn admit(&self) -> HandshakePermit {
        if self.room.available_permits() == 0 {
            self.crowded.notify_one();
        }
        let permit = self.room.clone().acquire_owned().await.expect("it is never closed");
        HandshakePermit { _permit: permit, limiter: self.clone() }
    }

    /// Runs `greet` for each caller under the limit, and yields the results as they finish.
    pub fn greet_all<T, F: Future<Output = io::Result<T>>>(
        self,
        endpoint: &Endpoint,
        greet: impl Fn(Incoming) -> F + Copy,
    ) -> impl Stream<Item = io::Result<T>> {
        let next = move |limiter: Self| async move {
            let caller = endpoint.accept().await?;
            Some((limiter.admit().await.limit(greet(caller)), limiter))
        };
        futures::stream::unfold(self, next).buffer_unordered(usize::MAX)
    }
}

/// The caller's side: makes attempts until one gets through. The inner error is that of an attempt that the callee may
/// have dropped, and the outer one is final.
///
/// An attempt that fails at once was refused, and a few refusals are an error. One that fails slowly shows only that a
/// rank was busy.
pub async fn persist<T, F>(attempt: impl Fn() -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<io::Result<T>>>,
{
    /// Slow failures are limited too, since a path that drops every handshake looks like a busy rank.
    const PATIENCE: Duration = Duration::from_secs(60);
    const REFUSALS: usize = 10;
    const PAUSE: Duration = Duration::from_millis(100);
    let (first, mut refused) = (Instant::now(), 0);
    loop {
        let began = Instant::now();
        let error = match attempt().await? {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        refused += usize::from(began.elapsed() < LEAST_TIME);
        if refused == REFUSALS {
            let guess = "it may have run out of file descriptors (`ulimit -n`)";
            return Err(io::Error::other(format!("it drops every call ({error}); {guess}")));
        } else if first.elapsed() > PATIENCE {
            return Err(io::Error::new(ErrorKind::TimedOut, format!("no handshake finished in {PATIENCE:?}: {error}")));
        }
        tracing::debug!(%error, "dialling again");
        sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::future::pending;

    use super::*;

    #[tokio::test]
    async fn the_slowest_makes_room_and_nobody_stays_for_ever() {
        let limiter = HandshakeLimiter::new(2, Duration::from_millis(20));
        let idle = async || tokio::spawn(limiter.admit().await.limit(pending::<io::Result<()>>()));
        let (oldest, other) = (idle().await, idle().await);
        assert_eq!(limiter.admit().await.limit(async { Ok(7) }).await.unwrap(), 7);
        assert!(oldest.is_finished());
        assert_eq!(other.await.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
