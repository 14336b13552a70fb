//! `conga bench`.

mod buckets;
pub mod caller;
mod collective;
mod halo;
mod kernels;
pub mod messages;
mod overlap;
mod priority;
mod recovery;
mod sections;
mod sends;
mod startup;
mod suite;
mod windows;

use std::process::ExitCode;

use conga::{Collective, Rank, Result};
use indicatif::{ProgressBar, ProgressFinish};

use crate::job;

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// Times messages, collectives and puts at the sizes that are compared with MPI.
    Suite(suite::Options),
    /// Times what is left of a large call after its thread has slept for twice as long as it takes.
    Overlap(overlap::Options),
    /// Times a 3-D halo exchange, alone and with a stencil's sweep after it or during it.
    Halo(halo::Options),
    /// Times the swap of a cube's face, as a section and packed by hand.
    Sections(sections::Options),
    /// Times many allreduces that are outstanding together.
    Buckets(buckets::Options),
    /// Times urgent asks while bulk messages fill the same link.
    Priority(priority::Options),
    /// Kills a rank, and times how soon the others finish an allreduce.
    Recovery(recovery::Options),
    /// Times a whole short job, and measures the memory, CPU and links of an idle one.
    Startup(startup::Options),
    /// Times and checks allreduce over a range of sizes.
    Allreduce(collective::Options),
    /// Times and checks reduce over a range of sizes.
    Reduce(collective::Options),
    /// Times and checks reduce_scatter over a range of sizes.
    #[command(name = "reduce_scatter", alias = "reduce-scatter")]
    ReduceScatter(collective::Options),
    /// Times and checks scan over a range of sizes.
    Scan(collective::Options),
    /// Times and checks exclusive_scan over a range of sizes.
    #[command(name = "exclusive_scan", alias = "exclusive-scan")]
    ExclusiveScan(collective::Options),
    /// Times and checks broadcast over a range of sizes.
    Broadcast(collective::Options),
    /// Times and checks gather over a range of sizes.
    Gather(collective::Options),
    /// Times and checks allgather over a range of sizes.
    Allgather(collective::Options),
    /// Times and checks scatter over a range of sizes.
    Scatter(collective::Options),
    /// Times and checks alltoall over a range of sizes.
    Alltoall(collective::Options),
    /// Times a barrier.
    Barrier(collective::Options),
    /// Times the GPU's reduction kernels beside a device-to-device copy.
    Kernels(kernels::Options),
}

impl Benchmark {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Suite(options) => options.caller.run(options.ranks, |rank| suite::run(rank, options)),
            Self::Overlap(options) => options.caller.run(options.ranks, |rank| overlap::run(rank, options)),
            Self::Halo(options) => job::run(options.ranks, |rank| halo::run(rank, options)),
            Self::Sections(options) => job::run(2, |rank| sections::run(rank, options)),
            Self::Buckets(options) => job::run(options.ranks, |rank| buckets::run(rank, options)),
            Self::Priority(options) => job::run(options.ranks, |rank| priority::run(rank, options)),
            Self::Recovery(options) => options.run(),
            Self::Startup(options) => options.run(),
            Self::Allreduce(options) => options.run(Collective::AllReduce),
            Self::Reduce(options) => options.run(Collective::Reduce),
            Self::ReduceScatter(options) => options.run(Collective::ReduceScatter),
            Self::Scan(options) => options.run(Collective::Scan),
            Self::ExclusiveScan(options) => options.run(Collective::ExclusiveScan),
            Self::Broadcast(options) => options.run(Collective::Broadcast),
            Self::Gather(options) => options.run(Collective::Gather),
            Self::Allgather(options) => options.run(Collective::AllGather),
            Self::Scatter(options) => options.run(Collective::Scatter),
            Self::Alltoall(options) => options.run(Collective::AllToAll),
            Self::Barrier(options) => options.run(Collective::Barrier),
            Self::Kernels(options) => kernels::run(&options).map(|()| ExitCode::SUCCESS),
        }
    }
}

/// An element of a rank's input.
fn given(rank: usize, index: usize) -> u32 {
    (index as u32).wrapping_mul(31).wrapping_add(rank as u32)
}

/// What an allreduce of those inputs must give.
fn sum_of_given(ranks: usize, index: usize) -> u32 {
    (0..ranks).map(|rank| given(rank, index)).fold(0, u32::wrapping_add)
}

/// A progress bar, which only rank 0 shows, and only on a terminal. It is drawn between rows, so it is never timed.
fn progress(rank: &Rank, rows: usize) -> ProgressBar {
    let bar = if rank.id() == 0 { ProgressBar::new(rows as u64) } else { ProgressBar::hidden() };
    bar.tick();
    bar.with_finish(ProgressFinish::AndClear)
}

fn print_row(csv: bool, test: &str, bytes: usize, microseconds: f64) {
    if csv {
        say!("{test},{bytes},{microseconds:.3}");
    } else {
        say!("{test:<20}{bytes:>10} B{microseconds:>14.3} µs");
    }
}

/// As in nccl-tests, K, M and G are powers of two.
fn size(text: &str) -> Result<usize, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text).map(|bytes| bytes as usize)
}
