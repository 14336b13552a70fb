//! Limits the callers that have yet to prove the key, in number and in time, so that they cannot use up a rank's
//! descriptors or memory.
//!
//! When there is no room for the next, the one that has taken longest is dropped, once it has had a fair chance. That may
//! be a rank whose thread is busy, so ranks dial again when they are dropped.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use quinn::{Endpoint, Incoming};
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;

const MOST: usize = 1024;

/// Those of one listener.
#[derive(Clone)]
pub(crate) struct Strangers {
    room: Arc<Semaphore>,
    crowded: Arc<Notify>,
    /// How long a caller is kept at least, and at most.
    times: [Duration; 2],
}

impl Strangers {
    fn new(most: usize, times: [Duration; 2]) -> Self {
        Self { room: Arc::new(Semaphore::new(most)), crowded: Arc::default(), times }
    }

    /// They take no descriptors, and every rank of a job may call at once.
    pub fn of_membership() -> Self {
        Self::new(MOST, [Duration::from_secs(5), Duration::from_secs(60)])
    }

    /// Waits for room, and gives the future that runs `proof` within the limits.
    pub async fn admit<T, F>(&self, proof: F) -> impl Future<Output = io::Result<T>> + use<T, F>
    where
        F: Future<Output = io::Result<T>>,
    {
        if self.room.available_permits() == 0 {
            self.crowded.notify_one();
        }
        let place = self.room.clone().acquire_owned().await;
        let (crowded, [least, most]) = (self.crowded.clone(), self.times);
        async move {
            let _place = place;
            let pushed_out = async {
                sleep(least).await;
                crowded.notified().await;
            };
            tokio::select! {
                biased;
                proven = proof => return proven,
                () = pushed_out => {}
                () = sleep(most) => {}
            }
            Err(io::Error::new(ErrorKind::TimedOut, "it did not prove the job's key in time"))
        }
    }

    /// What `greet` makes of each caller, in the order in which they finish.
    pub fn greet_all<T, F: Future<Output = io::Result<T>>>(
        self,
        endpoint: &Endpoint,
        greet: impl Fn(Incoming) -> F + Copy,
    ) -> impl Stream<Item = io::Result<T>> {
        let next = move |strangers: Self| async move {
            let greeting = strangers.admit(greet(endpoint.accept().await?)).await;
            Some((greeting, strangers))
        };
        futures::stream::unfold(self, next).buffer_unordered(usize::MAX)
    }
}
