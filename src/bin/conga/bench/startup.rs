//! `conga bench startup`: what it costs to have a job at all.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use conga::__private::Launch;
use conga::prelude::*;
use rustix::time::{ClockId, clock_gettime};

use crate::case::Fallible;
use crate::job;

const RUNS: usize = 5;
/// Time for the first pings to open their connections, and then for measuring.
const SETTLING: Duration = Duration::from_secs(3);
const IDLING: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 64, value_parser = job::ranks(1))]
    ranks: usize,
    #[arg(long, hide = true)]
    idle: bool,
}

impl Options {
    pub fn run(self) -> conga::Result<ExitCode> {
        if job::is_rank() {
            return Ok(conga::__private::main(move |rank| measure_rank(rank, self.idle)));
        }
        let (mut launch, mut times) = (Launch::this_program(self.ranks)?, [Duration::ZERO; RUNS]);
        for time in &mut times {
            let start = Instant::now();
            if let code @ 1.. = launch.run()? {
                return Ok(code.into());
            }
            *time = start.elapsed();
        }
        times.sort();
        say!("start, allreduce and exit {:>10.1} ms", times[RUNS / 2].as_secs_f64() * 1e3);
        launch.arguments.push("--idle".into());
        launch.run().map(ExitCode::from)
    }
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

async fn measure_rank(rank: Rank, idles: bool) -> Fallible<()> {
    if rank.world().all_reduce([1u32; 1024], Sum).await? != [rank.size() as u32; 1024] {
        return Err("an allreduce gave a wrong sum".into());
    } else if !idles {
        return Ok(());
    }
    let peers: std::collections::BTreeSet<_> = rank.traffic().iter().map(|way| way.peer).collect();
    tokio::time::sleep(SETTLING).await;
    let before = cpu_seconds();
    tokio::time::sleep(IDLING).await;
    let cpu = 100.0 * (cpu_seconds() - before) / IDLING.as_secs_f64();
    let mebibytes = conga_sys::process::private_bytes().map_or(f64::NAN, |bytes| bytes as f64 / (1 << 20) as f64);
    let own = [mebibytes, cpu, peers.len() as f64, std::fs::read_dir("/dev/fd")?.count() as f64];
    let (most, sums) = (rank.world().all_reduce(own, Max).await?, rank.world().all_reduce(own, Sum).await?);
    let names = ["memory of its own, MiB", "CPU while idle, %", "data links", "open files"];
    for ((name, most), sum) in names.iter().zip(most).zip(sums).filter(|_| rank.id() == 0) {
        say!("{name:<25} {:>10.2} per rank, at most {most:.2}", sum / rank.size() as f64);
    }
    Ok(())
}
