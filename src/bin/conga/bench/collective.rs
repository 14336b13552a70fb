//! One collective over a range of sizes, with the flags and columns of nccl-tests.

use conga::prelude::*;
use conga::{Collective, DataType, ReduceOp};

use super::size;
use crate::verify::{Buffers, Calls, Case, Fallible, Report};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Processor {
    Cpu,
    Cuda,
}

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(1))]
    pub ranks: usize,
    /// The smallest size, such as 8 or 4K.
    #[arg(short = 'b', long, default_value = "8", value_parser = size)]
    minbytes: usize,
    /// The largest size.
    #[arg(short = 'e', long, default_value = "64M", value_parser = size)]
    maxbytes: usize,
    /// The factor from one size to the next.
    #[arg(short = 'f', long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: u32,
    /// The element type.
    #[arg(short = 'd', long, default_value = "f32")]
    datatype: DataType,
    /// The reduction.
    #[arg(short = 'o', long, default_value = "sum")]
    op: ReduceOp,
    /// With cuda, short for `--buffers device`.
    #[arg(long, value_enum, conflicts_with = "buffers")]
    device: Option<Processor>,
    /// Where the buffers come from.
    #[arg(long, value_enum, default_value_t = Buffers::Heap)]
    buffers: Buffers,
}

pub async fn run(rank: Rank, collective: Collective, options: Options) -> Fallible<()> {
    let Options { minbytes, maxbytes, datatype, op, .. } = options;
    if minbytes > maxbytes {
        return Err(format!("the smallest size, {minbytes}, is above the largest, {maxbytes}").into());
    }
    let buffers = if options.device == Some(Processor::Cuda) { Buffers::Device } else { options.buffers };
    let ranks = rank.size() as f64;
    // The share of the buffer that crosses the busiest link.
    let bus_factor = match collective {
        Collective::AllReduce => 2.0 * (ranks - 1.0) / ranks,
        Collective::AllGather => (ranks - 1.0) / ranks,
        _ => 1.0,
    };
    if rank.id() == 0 {
        println!(
            "#{:>11}{:>12}{:>6}{:>12}{:>9}{:>9}{:>8}",
            "size", "count", "type", "time", "algbw", "busbw", "#wrong"
        );
        println!("#{:>11}{:>12}{:>6}{:>12}{:>9}{:>9}", "(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)");
    }
    let sizes = std::iter::successors(Some(minbytes), |bytes| bytes.max(&1).checked_mul(options.stepfactor as usize));
    let mut all_wrong = 0;
    for bytes in sizes.take_while(|bytes| *bytes <= maxbytes) {
        let case = Case::sized(collective, datatype, op, bytes, rank.size());
        let Report { microseconds: time, wrong } = case.run(&rank, buffers, Calls::Timed).await?;
        let (bytes, count) = (case.output_len(rank.size()) * datatype.size(), case.count);
        let algbw = bytes as f64 / time / 1e3;
        if rank.id() == 0 {
            println!(
                "{bytes:>12}{count:>12}{datatype:>6}{time:>12.2}{algbw:>9.2}{:>9.2}{wrong:>8}",
                algbw * bus_factor
            );
        }
        all_wrong += wrong;
    }
    if all_wrong == 0 { Ok(()) } else { Err(format!("{all_wrong} elements were wrong").into()) }
}
