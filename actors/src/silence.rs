//! Waits that are measured as a rank's silence is, so that this rank's own delays blame nobody.

use std::time::Duration;

use conga_core::membership::Ticker;

use crate::waits::now;

/// Never returns if there is no limit on silence.
pub(crate) async fn ticks(silence: Option<Duration>, mut count: u32) {
    let Some(silence) = silence else { return std::future::pending().await };
    let mut ticker = Ticker::new(silence, now());
    while count > 0 {
        tokio::time::sleep(ticker.interval()).await;
        count -= u32::from(ticker.advance(now()));
    }
}
