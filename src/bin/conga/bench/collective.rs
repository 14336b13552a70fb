//! One collective over a range of sizes, with the flags and columns of nccl-tests.

use std::path::PathBuf;
use std::process::ExitCode;

use conga::choreography::{Choreography, Msccl, builtin};
use conga::prelude::*;
use conga::{Algorithm, Collective, DataType, Error, ReduceOp};

use super::size;
use crate::case::{BufferKind, Case, CaseResult, Fallible, Repetition};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Processor {
    Cpu,
    Cuda,
}

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks; by default 2, or as many as the schedule has.
    #[arg(short = 'n', long, value_parser = crate::job::ranks(1))]
    ranks: Option<usize>,
    /// A built-in algorithm, in place of the cost model's choice.
    #[arg(long, value_name = "NAME")]
    algorithm: Option<String>,
    /// An MSCCL schedule to run.
    #[arg(long, value_name = "FILE.xml", conflicts_with = "algorithm")]
    schedule: Option<PathBuf>,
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
    #[arg(short = 'd', long, default_value = "f32", value_parser = data_type)]
    datatype: DataType,
    /// The reduction.
    #[arg(short = 'o', long, default_value = "sum", value_parser = op)]
    op: ReduceOp,
    /// With cuda, short for `--buffers device`.
    #[arg(long, value_enum, conflicts_with = "buffers")]
    device: Option<Processor>,
    /// Where the buffers come from.
    #[arg(long, value_enum, default_value_t = BufferKind::Heap)]
    buffers: BufferKind,
}

/// Accepts Conga's name for a type, or that of nccl-tests.
fn data_type(text: &str) -> conga::Result<DataType> {
    let name = text.trim().to_lowercase();
    match name.as_str() {
        "float" => "f32".into(),
        "double" => "f64".into(),
        "half" => "f16".into(),
        "int" => "i32".into(),
        _ => name.replace("float", "f").replace("uint", "u").replace("int", "i"),
    }
    .parse()
}

fn op(text: &str) -> conga::Result<ReduceOp> {
    match text.trim().to_lowercase().as_str() {
        "prod" => Ok(ReduceOp::Product),
        "avg" => Ok(ReduceOp::Average),
        _ => text.parse(),
    }
}

impl Options {
    /// Checks the algorithm before any rank starts, so that a mistake is reported only once.
    pub fn run(self, collective: Collective) -> conga::Result<ExitCode> {
        let (mut ranks, mut root, mut algorithm) = (self.ranks.unwrap_or(2), 0, None);
        if let Some(name) = &self.algorithm {
            algorithm = Some(Algorithm::named(builtin(collective, name)?.name()));
        } else if let Some(path) = &self.schedule {
            let schedule = Msccl::read(path)?;
            (ranks, root) = (schedule.shape().ranks(), schedule.shape().root());
            if schedule.collective() != collective || self.ranks.is_some_and(|asked| asked != ranks) {
                return Err(Error::invalid(format!(
                    "{} is a schedule for {} on {ranks} ranks",
                    path.display(),
                    schedule.collective()
                )));
            }
            algorithm = Some(Algorithm::new(schedule));
        }
        crate::job::run(ranks, move |rank| sweep(rank, collective, root, algorithm, self))
    }
}

async fn sweep(
    rank: Rank,
    collective: Collective,
    root: usize,
    algorithm: Option<Algorithm>,
    options: Options,
) -> Fallible<()> {
    let group = algorithm.map_or_else(|| rank.world().clone(), |algorithm| rank.world().with_algorithm(&algorithm));
    let Options { datatype, op, .. } = options;
    let (minbytes, maxbytes) =
        if collective == Collective::Barrier { (0, 0) } else { (options.minbytes, options.maxbytes) };
    if minbytes > maxbytes {
        return Err(format!("the smallest size, {minbytes}, is above the largest, {maxbytes}").into());
    }
    let buffers = if options.device == Some(Processor::Cuda) { BufferKind::Device } else { options.buffers };
    let ranks = rank.size() as f64;
    // The share of the buffer that crosses the busiest link.
    let bus_factor = match collective {
        Collective::AllReduce => 2.0 * (ranks - 1.0) / ranks,
        _ if collective.is_in_place() => 1.0,
        _ => (ranks - 1.0) / ranks,
    };
    if rank.id() == 0 {
        say!("#{:>11}{:>12}{:>6}{:>12}{:>9}{:>9}{:>8}", "size", "count", "type", "time", "algbw", "busbw", "#wrong");
        say!("#{:>11}{:>12}{:>6}{:>12}{:>9}{:>9}", "(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)");
    }
    let sizes = std::iter::successors(Some(minbytes), |bytes| bytes.max(&1).checked_mul(options.stepfactor as usize));
    let sizes: Vec<_> = sizes.take_while(|bytes| *bytes <= maxbytes).collect();
    let (progress, mut all_wrong) = (super::progress(&rank, sizes.len()), 0);
    for bytes in sizes {
        let case = Case { root, ..Case::sized(collective, datatype, op, bytes, rank.size()) };
        let CaseResult { microseconds: time, wrong } = case.run(&rank, &group, buffers, Repetition::Timed).await?;
        let (bytes, count) = (case.bytes(rank.size()), case.count);
        let algbw = bytes as f64 / time / 1e3;
        if rank.id() == 0 {
            let busbw = algbw * bus_factor;
            progress
                .suspend(|| say!("{bytes:>12}{count:>12}{datatype:>6}{time:>12.2}{algbw:>9.2}{busbw:>9.2}{wrong:>8}"));
            progress.inc(1);
        }
        all_wrong += wrong;
    }
    if all_wrong == 0 { Ok(()) } else { Err(format!("{all_wrong} elements were wrong").into()) }
}
