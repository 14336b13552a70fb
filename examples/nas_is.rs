//! The NAS Parallel Benchmarks' integer sort, class S. Each rank makes a share of the keys, and ranks the keys of
//! a share of the values.
//!
//!     CONGA_LAUNCH=4 cargo run --release --example nas_is

use conga::prelude::*;

const KEYS: usize = 1 << 16;
const MAX: u32 = 1 << 11;
const ITERATIONS: u32 = 10;
/// A key's index, its published rank, and whether that rises or falls with each iteration.
const PROBES: [(usize, i64, i64); 5] =
    [(48427, 0, 1), (17148, 18, 1), (23627, 346, 1), (62548, 64917, -1), (4431, 65463, -1)];

/// x ← 5¹³·x mod 2⁴⁶.
struct Random(u64);

impl Random {
    const MULTIPLIER: u64 = 5u64.pow(13);
    const MODULUS: u64 = 1 << 46;

    fn after(draws: u32) -> Self {
        Self(Self::MULTIPLIER.wrapping_pow(draws).wrapping_mul(314_159_265) % Self::MODULUS)
    }

    fn draw(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(Self::MULTIPLIER) % Self::MODULUS;
        self.0 as f64 / Self::MODULUS as f64
    }
}

/// Sends every key to the rank that owns its value. Returns this rank's, sorted.
async fn distribute(world: &Group, mut keys: Vec<u32>) -> conga::Result<Vec<u32>> {
    keys.sort_unstable();
    let mut counts = vec![0; world.size()];
    for key in &keys {
        counts[*key as usize * world.size() / MAX as usize] += 1;
    }
    let mut owned = conga::Ragged::all_to_all(world, keys, &counts).await?.elements;
    owned.sort_unstable();
    Ok(owned)
}

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn std::error::Error>> {
    let world = rank.world();
    let share = KEYS * rank.id() / rank.size()..KEYS * (rank.id() + 1) / rank.size();
    let mut random = Random::after(4 * share.start as u32);
    let key = |_| (f64::from(MAX / 4) * (0..4).map(|_| random.draw()).sum::<f64>()) as u32;
    let mut keys: Vec<_> = share.clone().map(key).collect();
    let place = |index: usize| share.contains(&index).then(|| index - share.start);

    let (mut passed, mut owned) = (0, Vec::new());
    for iteration in 1..=ITERATIONS {
        for (index, key) in [(iteration, iteration), (iteration + ITERATIONS, MAX - iteration)] {
            if let Some(place) = place(index as usize) {
                keys[place] = key;
            }
        }
        let probed =
            world.all_reduce(PROBES.map(|(index, ..)| place(index).map_or(0, |place| keys[place])), Max).await?;
        owned = distribute(world, keys.clone()).await?;
        let below = world.all_reduce(probed.map(|probe| owned.partition_point(|key| *key < probe) as i64), Sum).await?;
        passed += PROBES
            .iter()
            .zip(below)
            .filter(|((_, rank, slope), below)| *below == rank + slope * i64::from(iteration))
            .count();
    }

    // The whole is sorted if no rank's keys begin below an earlier rank's greatest.
    let [greatest_before] = world.exclusive_scan([owned.last().copied().unwrap_or(0)], Max).await?;
    let in_order = rank.id() == 0 || owned.first().is_none_or(|least| greatest_before <= *least);
    let [count, out_of_order] = world.all_reduce([owned.len() as u64, u64::from(!in_order)], Sum).await?;
    let probes = PROBES.len() * ITERATIONS as usize;
    if rank.id() == 0 {
        println!("{passed} of {probes} probes passed");
    }
    if passed < probes || count != KEYS as u64 || out_of_order > 0 {
        return Err("the keys were ranked wrongly".into());
    }
    if rank.id() == 0 {
        println!("{count} keys are sorted");
    }
    Ok(())
}
