//! How a figure is taken: the median of seven rounds, each the slowest rank's mean over back-to-back calls.

use std::time::Instant;

use conga::prelude::*;

use crate::case::Fallible;

const ROUNDS: usize = 7;
const ROUND_SECONDS: f64 = 0.02;

/// The slowest rank's mean time for a call, in seconds.
async fn slowest(world: &Group, start: Instant, calls: usize) -> Fallible<f64> {
    Ok(world.all_reduce([start.elapsed().as_secs_f64() / calls as f64], Max).await?[0])
}

pub async fn round(world: &Group, calls: usize, call: &mut impl AsyncFnMut() -> Fallible<()>) -> Fallible<f64> {
    world.barrier().await?;
    let start = Instant::now();
    for _ in 0..calls {
        call().await?;
    }
    slowest(world, start, calls).await
}

/// Times the body of a `while timing.again().await?` loop. It takes no async closure, since rustc cannot prove that a
/// future which calls one is `Send`.
pub struct Timing<'a> {
    world: &'a Group,
    /// The first round warms up, and the second finds how many calls fill the others.
    rounds: Vec<f64>,
    start: Option<Instant>,
    calls: usize,
    left: usize,
}

impl<'a> Timing<'a> {
    pub fn new(world: &'a Group) -> Self {
        Self { world, rounds: Vec::new(), start: None, calls: 2, left: 0 }
    }

    #[inline]
    pub async fn again(&mut self) -> Fallible<bool> {
        if self.left == 0 && !Box::pin(self.next_round()).await? {
            return Ok(false);
        }
        self.left -= 1;
        Ok(true)
    }

    async fn next_round(&mut self) -> Fallible<bool> {
        if let Some(start) = self.start {
            self.rounds.push(slowest(self.world, start, self.calls).await?);
        }
        match self.rounds[..] {
            [_] => self.calls = 3,
            [_, seconds] => self.calls = ((ROUND_SECONDS / seconds) as usize).clamp(2, 20_000),
            _ if self.rounds.len() == 2 + ROUNDS => return Ok(false),
            _ => {}
        }
        self.world.barrier().await?;
        (self.start, self.left) = (Some(Instant::now()), self.calls);
        Ok(true)
    }

    pub fn microseconds(mut self) -> f64 {
        let rounds = &mut self.rounds[2..];
        rounds.sort_by(f64::total_cmp);
        rounds[ROUNDS / 2] * 1e6
    }
}
