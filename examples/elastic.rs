//! A job that goes on when ranks are killed, and takes in new ones.
//!
//!     export CONGA_KEY=$(conga keygen)
//!     CONGA_ROOT=localhost:29500 cargo run --example elastic &
//!     CONGA_JOIN=localhost:29500 cargo run --example elastic

use std::time::Duration;

use conga::prelude::*;

const STEPS: u64 = 2000;

#[conga::main]
async fn main(rank: Rank) -> conga::Result<()> {
    let (mut group, mut step, mut announced) = (rank.world().clone(), 0, Vec::new());
    let mut has_grown = rank.is_newcomer();
    while step < STEPS {
        // A newcomer starts where the others return from `grow`.
        if std::mem::take(&mut has_grown) || group.grow().await? > 0 {
            [step] = group.commit(async |group| group.all_reduce([step], Max).await).await?;
        }
        let [ranks] = group.commit(async |group| group.all_reduce([1u32], Sum).await).await?;
        if !group.ids().eq(announced.clone()) {
            announced = group.ids().collect();
            println!(
                "rank {} at {}: step {step} has {ranks} ranks, {announced:?}",
                rank.id(),
                rank.address().unwrap_or_default()
            );
        }
        step += 1;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}
