//! `conga bench suite`: the rows that are compared with MPI and Gloo.

use conga::prelude::*;
use conga::{Collective, DataType};

use super::method::microseconds;
use super::{messages, windows};
use crate::case::{Buffers, Calls, Case, Fallible, Report};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const MESSAGE_SIZES: [usize; 4] = [8, 4 * KIB, 64 * KIB, MIB];
const ALLREDUCE_SIZES: &[usize] = &[8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB];
const COPY_SIZES: &[usize] = &[4 * KIB, MIB, 16 * MIB];

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(2))]
    pub ranks: usize,
    /// Where the collectives' buffers come from.
    #[arg(long, value_enum, default_value_t = Buffers::Heap)]
    buffers: Buffers,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
    /// Runs only the tests with these names.
    #[arg(value_parser = ["pingpong", "stream", "barrier", "allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "put"])]
    tests: Vec<String>,
}

pub async fn run(rank: Rank, options: Options) -> Fallible<()> {
    let world = rank.world();
    let wanted = |test: &str| options.tests.is_empty() || options.tests.iter().any(|wanted| wanted == test);
    let collectives = [
        (Collective::AllReduce, ALLREDUCE_SIZES),
        (Collective::Broadcast, COPY_SIZES),
        (Collective::AllGather, COPY_SIZES),
        (Collective::ReduceScatter, COPY_SIZES),
        (Collective::AllToAll, COPY_SIZES),
    ];
    let rows = ["pingpong", "stream", "put"].map(|test| (test.into(), MESSAGE_SIZES.len())).into_iter();
    let rows =
        rows.chain(collectives.map(|(each, sizes)| (each.to_string(), sizes.len()))).chain([("barrier".into(), 1)]);
    let progress = super::progress(&rank, rows.filter(|(test, _)| wanted(test)).map(|(_, rows)| rows).sum());
    let print = |test: &str, bytes: usize, time: f64| {
        if rank.id() == 0 {
            progress.suspend(|| super::print_row(options.csv, test, bytes, time));
            progress.inc(1);
        }
    };

    let echo = messages::connect(&rank, MIB).await?;
    for bytes in MESSAGE_SIZES.into_iter().filter(|_| wanted("pingpong")) {
        print("pingpong", bytes, messages::pingpong(world, echo.as_ref(), bytes).await?);
    }
    for bytes in MESSAGE_SIZES.into_iter().filter(|_| wanted("stream")) {
        print("stream", bytes, messages::stream(world, echo.as_ref(), bytes).await?);
    }
    if wanted("barrier") {
        print("barrier", 0, microseconds(world, async || Ok(world.barrier().await?)).await?);
    }
    for (collective, sizes) in collectives {
        for &bytes in sizes.iter().filter(|_| wanted(&collective.to_string())) {
            let case = Case::sized(collective, DataType::F32, Sum, bytes, rank.size());
            match case.run(&rank, world, options.buffers, Calls::Timed).await? {
                Report { microseconds: time, wrong: 0 } => print(&collective.to_string(), bytes, time),
                Report { wrong, .. } => return Err(format!("{case} gave {wrong} wrong elements").into()),
            }
        }
    }
    for bytes in MESSAGE_SIZES.into_iter().filter(|_| wanted("put")) {
        print("put", bytes, windows::put(world, bytes).await?);
    }
    Ok(())
}
