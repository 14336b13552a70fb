//! What the tests of the API share.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod ring;
pub mod skipping;

use conga::{Config, Lane, Rank, Result};

/// Each lane alone, and two that share the sizes between them.
pub fn lanes() -> impl Iterator<Item = Config> {
    let split = Config::new().lanes([Lane::Quic, Lane::Tls]).costs("quic=1us+1GB/s, tls=3us+2GB/s");
    let here = Lane::ALL.iter().filter(|lane| **lane != Lane::Fabric || skipping::has_libfabric());
    here.map(|lane| Config::new().lanes([*lane]).fabric("tcp").measure(false)).chain([split])
}

/// Shared memory, with each protocol in turn used wherever it can be.
pub fn protocols() -> impl Iterator<Item = Config> {
    let rules = ["inline=first, single-copy=off, in-place=off", "eager=first", "single-copy=first, in-place=first"];
    rules.into_iter().map(|rule| Config::new().measure(false).costs(rule))
}

pub fn on_each<F>(configs: impl IntoIterator<Item = Config>, ranks: usize, body: F)
where
    F: AsyncFn(Rank) -> Result<()> + Clone + Send + Sync + 'static,
{
    for config in configs {
        // A failing test shows its output, whose last line then names the lanes.
        println!("with {config:?}");
        config.local(ranks, body.clone()).unwrap_or_else(|error| panic!("{error}"));
    }
}

/// The conformance suite: every test that uses this holds on all lanes.
pub fn on_each_lane<F>(ranks: usize, body: F)
where
    F: AsyncFn(Rank) -> Result<()> + Clone + Send + Sync + 'static,
{
    on_each(lanes(), ranks, body);
}

#[track_caller]
pub fn assert_says(error: impl std::fmt::Display, parts: &[&str]) {
    let text = error.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
