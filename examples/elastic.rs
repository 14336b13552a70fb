//! A job that goes on when ranks are killed, takes in new ones, and stops at one step when it is asked to.
//!
//!     cargo build --example elastic
//!     conga run -n 4 --restart 3 -- target/debug/examples/elastic
//!
//! Kill a process that it names, or press Ctrl-C. A newcomer can also be started by hand, with the job's key and
//! `CONGA_JOIN` set to any rank's address.

use std::time::Duration;

use conga::prelude::*;

const STEPS: u64 = 2000;

#[conga::main]
async fn main(rank: Rank) -> conga::Result<()> {
    let (mut group, mut step, mut announced) = (rank.world().clone(), 0, Vec::new());
    let mut has_just_joined = rank.is_newcomer();
    while step < STEPS {
        // A newcomer starts where the others return from `grow`.
        if std::mem::take(&mut has_just_joined) || group.grow().await? > 0 {
            [step] = group.commit(async |group| group.all_reduce([step], Max).await).await?;
        }
        if group.commit(async |group| group.stop_requested().await).await? {
            break;
        }
        let [ranks] = group.commit(async |group| group.all_reduce([1u32], Sum).await).await?;
        if announced.is_empty() {
            println!("rank {} is process {}", rank.id(), std::process::id());
        }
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
    println!("rank {} ends at step {step} with {} ranks", rank.id(), group.size());
    Ok(())
}
