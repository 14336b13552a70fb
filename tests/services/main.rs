//! What services use: their own types, streams, pools, clients, and workers that come and go.

mod actors;
mod clients;
#[path = "../common/mod.rs"]
mod common;
mod elastic;
mod pools;
mod rounds;
mod streams;
mod types;
mod worker;

use std::time::{Duration, Instant};

use common::*;

async fn eventually(what: &str, holds: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds().await {
        assert!(Instant::now() < deadline, "never: {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// How many entries one of a rank's tables has.
fn count(rank: &conga::Rank, table: &str) -> usize {
    conga::__private::node(rank).census().into_iter().find(|(name, _)| *name == table).unwrap().1
}

/// Runs a test as an app would, on a runtime of its own.
fn in_app(test: impl Future<Output = conga::Result<()>>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(120), test).await }).unwrap().unwrap();
}

async fn shut_down(ranks: &[conga::Rank]) -> conga::Result<()> {
    futures::future::try_join_all(ranks.iter().map(conga::Rank::shutdown).collect::<Vec<_>>()).await.map(drop)
}

const KEY: &str = "a key of sixteen or more";
