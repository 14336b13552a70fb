//! HPC Challenge's RandomAccess: the ranks share a table of 2^BITS words, and XOR a stream of values into it at
//! random places.
//!
//!     CONGA_LAUNCH=4 cargo run --release --example gups -- --bits 22

use std::time::Instant;

use clap::Parser;
use conga::ReduceOp::BitXor;
use conga::prelude::*;
use futures::future::try_join_all;

/// The benchmark's limit on each rank's updates that are not yet applied.
const PENDING: usize = 1024;

#[derive(Parser)]
struct Arguments {
    /// The table has 2^BITS words.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=40))]
    bits: u32,
}

/// Multiplies by x, modulo x⁶⁴ + x² + x + 1.
fn step(value: u64) -> u64 {
    value << 1 ^ if value >> 63 == 1 { 7 } else { 0 }
}

/// The values that follow the first `skip`.
fn stream(skip: usize) -> impl Iterator<Item = u64> {
    let times = |a: u64, b: u64| (0..64).rev().fold(0, |product, bit| step(product) ^ (a * (b >> bit & 1)));
    let bits = (0..usize::BITS).rev().map(|bit| skip >> bit & 1);
    let start = bits.fold(1, |power, bit| times(times(power, power), 1 << bit));
    std::iter::successors(Some(step(start)), |value| Some(step(*value)))
}

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn std::error::Error>> {
    let (words, world) = (1usize << Arguments::parse().bits, rank.world());
    let (each, updates) = (words.div_ceil(rank.size()), 4 * words);
    let owned = words.min(each * rank.id())..words.min(each * (rank.id() + 1));
    let table = world.window::<u64>("table", owned.len()).open()?.with_priority(Priority::Bulk);
    let mut expected: Vec<_> = owned.clone().map(|index| index as u64).collect();
    table.put(table.local(), &expected).await?;
    let parts = try_join_all((0..rank.size()).map(|owner| table.part(owner))).await?;
    table.fence().await?;

    let (share, start) = (updates * rank.id() / rank.size()..updates * (rank.id() + 1) / rank.size(), Instant::now());
    for (done, value) in (1..=share.len()).zip(stream(share.start)) {
        let index = value as usize % words;
        table.accumulate(parts[index / each].at(index % each)?, &[value], BitXor).issue().await?;
        if done % PENDING == 0 {
            table.flush().await?;
        }
    }
    table.fence().await?;
    let seconds = start.elapsed().as_secs_f64();

    for value in stream(0).take(updates).filter(|value| owned.contains(&(*value as usize % words))) {
        expected[value as usize % words - owned.start] ^= value;
    }
    let wrong = table.get(table.local()).await?.iter().zip(&expected).filter(|(found, word)| found != word).count();
    let [errors] = world.all_reduce([wrong as u64], Sum).await?;
    if rank.id() == 0 {
        println!("{updates} updates in {seconds:.3} s: {:.4} GUPS\nerrors = {errors}", updates as f64 / seconds / 1e9);
    }
    if errors == 0 { Ok(()) } else { Err("the table differs from a serial run's".into()) }
}
