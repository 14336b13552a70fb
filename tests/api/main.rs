//! The public API, with several ranks in this process.

mod actors;
mod collective_failures;
mod collectives;
mod embedding;
mod flow;
mod message_failures;
mod messages;

use conga::{Config, Lane, Rank, Result};

/// Runs `body` once over each lane.
fn on_each_lane<F>(ranks: usize, body: F)
where
    F: AsyncFn(Rank) -> Result<()> + Clone + Send + Sync + 'static,
{
    for lane in [Lane::Shm, Lane::Quic] {
        Config::new().lanes([lane]).local(ranks, body.clone()).unwrap_or_else(|error| panic!("over {lane}: {error}"));
    }
}

#[track_caller]
fn assert_says(error: impl std::fmt::Display, parts: &[&str]) {
    let text = error.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
