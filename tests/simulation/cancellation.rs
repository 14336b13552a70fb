//! Futures that are dropped at a seeded point.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub enum LookupWait {
    Endless,
    /// It is dropped in place of the next poll, which may be when its result has just come.
    Polls(u32),
    Millis(u64),
}

impl LookupWait {
    /// It ends one time in `odds`.
    pub fn new(random: &mut Rng, odds: u32) -> Self {
        match random.u32(..2 * odds) {
            0 => Self::Polls(random.u32(..4)),
            1 => Self::Millis(random.u64(..8)),
            _ => Self::Endless,
        }
    }

    pub fn ends(self) -> bool {
        !matches!(self, Self::Endless)
    }

    /// `None` if the future was dropped.
    pub async fn await_for<F: Future>(self, future: F) -> Option<F::Output> {
        match self {
            Self::Endless => Some(future.await),
            Self::Millis(time) => tokio::time::timeout(Duration::from_millis(time), future).await.ok(),
            Self::Polls(mut left) => {
                let mut future = pin!(future);
                poll_fn(|context| {
                    let Some(fewer) = left.checked_sub(1) else { return Poll::Ready(None) };
                    left = fewer;
                    future.as_mut().poll(context).map(Some)
                })
                .await
            }
        }
    }
}
