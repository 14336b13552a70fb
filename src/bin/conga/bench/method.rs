//! How a figure is taken: the median of seven rounds, each the slowest rank's mean over back-to-back calls.

use std::time::Instant;

use conga::prelude::*;

use crate::case::Fallible;

const ROUNDS: usize = 7;
const ROUND_SECONDS: f64 = 0.02;

pub async fn round(world: &Group, calls: usize, call: &mut impl AsyncFnMut() -> Fallible<()>) -> Fallible<f64> {
    world.barrier().await?;
    let start = Instant::now();
    for _ in 0..calls {
        call().await?;
    }
    Ok(world.all_reduce([start.elapsed().as_secs_f64() / calls as f64], Max).await?[0])
}

pub async fn microseconds(world: &Group, mut call: impl AsyncFnMut() -> Fallible<()>) -> Fallible<f64> {
    round(world, 2, &mut call).await?;
    let calls = ((ROUND_SECONDS / round(world, 3, &mut call).await?) as usize).clamp(2, 20_000);
    let mut rounds = [0.0; ROUNDS];
    for seconds in &mut rounds {
        *seconds = round(world, calls, &mut call).await?;
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2] * 1e6)
}
