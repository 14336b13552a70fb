//! `conga bench kernels`: the GPU's reductions beside its plain copy, timed with events.

use conga::cudarc::driver::DriverError;
use conga::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use conga::{DataType, Error, ReduceOp, Result};
use conga_kernels::device::{Cuda, Op, Span};
use conga_kernels::samples::Values;
use conga_kernels::{Reduction, Stage};

const ROUNDS: usize = 9;
const CALLS: usize = 10;
const MOST_SOURCES: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// The size of each buffer.
    #[arg(short = 'b', long, default_value = "256M", value_parser = super::size)]
    bytes: usize,
    /// The reduction.
    #[arg(short = 'o', long, default_value = "sum")]
    op: ReduceOp,
}

fn microseconds(cuda: &Cuda, mut op: Op) -> Result<f64> {
    let failed = |error: DriverError| Error::Device { ordinal: 0, problem: error.to_string() };
    let stream = cuda.user_stream();
    let mut rounds = [0.0; ROUNDS];
    for time in &mut rounds {
        let start = stream.record_event(Some(CU_EVENT_DEFAULT)).map_err(failed)?;
        // SAFETY: it uses only device memory, and the driver waits for the stream before it frees that.
        (0..CALLS).try_for_each(|_| unsafe { cuda.enqueue(stream, &mut op) })?;
        let end = stream.record_event(Some(CU_EVENT_DEFAULT)).map_err(failed)?;
        *time = f64::from(start.elapsed_ms(&end).map_err(failed)?) * 1e3 / CALLS as f64;
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

pub fn run(&Options { bytes, op }: &Options) -> Result<()> {
    let (cuda, bytes) = (Cuda::open(0)?, bytes.next_multiple_of(16).max(16));
    let buffers = (0..MOST_SOURCES).map(|_| cuda.allocate(bytes)).collect::<Result<Vec<Span>>>()?;
    let mut noise = cuda.pin(bytes)?;
    noise.copy_from_slice(Values::random(&mut fastrand::Rng::with_seed(1), DataType::U64, bytes / 8).bytes());
    cuda.run(vec![Op::Upload { from: noise, into: buffers[0].clone() }])?;
    cuda.run(buffers[1..].iter().map(|into| Op::Copy { from: buffers[0].clone(), into: into.clone() }).collect())?;

    say!("{:<8}{:>6}{:>9}{:>12}{:>10}{:>9}{:>10}", "test", "type", "sources", "bytes", "us", "GB/s", "% of copy");
    let copy = microseconds(&cuda, Op::Copy { from: buffers[0].clone(), into: buffers[1].clone() })?;
    // Bytes read and bytes written both count.
    let rate = |sources: usize, time: f64| ((sources + 1) * bytes) as f64 / time / 1e3;
    let print = |test: &str, data_type: &str, sources, time| {
        let (speed, share) = (rate(sources, time), 100.0 * rate(sources, time) / rate(1, copy));
        say!("{test:<8}{data_type:>6}{sources:>9}{bytes:>12}{time:>10.1}{speed:>9.0}{share:>10.1}");
    };
    print("copy", "-", 1, copy);
    for &data_type in DataType::ALL.iter().filter(|data_type| op.supports(**data_type)) {
        for count in [2, MOST_SOURCES] {
            let sources = buffers[..count].iter().map(|span| (span.clone(), Stage::Final)).collect();
            let reduction = Reduction { data_type, op, ranks: count as u32 };
            let fold = Op::Fold { reduction, sources, into: buffers[0].clone(), stage: Stage::Final, write_back: 0 };
            print(&op.to_string(), &data_type.to_string(), count, microseconds(&cuda, fold)?);
        }
    }
    Ok(())
}
