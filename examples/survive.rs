//! Goes on with checked allreduces when ranks are killed.
//!
//!     CONGA_KEEP_GOING=1 CONGA_LAUNCH=4 cargo run --release --example survive -- --steps 3000
//!     kill -9 PID

use std::time::Duration;

use clap::Parser;
use conga::prelude::*;

const LEN: u64 = 100_003;

#[derive(Parser)]
struct Arguments {
    /// How many allreduces, about 10 ms apart.
    #[arg(long, default_value_t = 1000)]
    steps: u64,
}

/// What a rank contributes, so that every rank can work out the right sum for any set of survivors.
fn value(step: u64, rank: usize, index: u64) -> u64 {
    step * 1_000_003 + rank as u64 * 7919 + index
}

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn std::error::Error>> {
    let (steps, mut group) = (Arguments::parse().steps, rank.world().clone());
    println!("rank {} pid {}", rank.id(), std::process::id());
    for step in 0..steps {
        let (before, mine) = (group.size(), (0..LEN).map(|index| value(step, rank.id(), index)).collect::<Vec<_>>());
        let sums = group.commit(async |group| group.all_reduce(mine.clone(), Sum).await).await?;
        if group.size() < before {
            println!("resumed with {} ranks", group.size());
        }
        if !sums.into_iter().eq((0..LEN).map(|index| group.ids().map(|id| value(step, id, index)).sum::<u64>())) {
            return Err(format!("step {step} gave a wrong sum").into());
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    println!("done");
    Ok(())
}
