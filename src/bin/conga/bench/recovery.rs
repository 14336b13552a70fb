//! `conga bench recovery`: the time from a rank's SIGKILL to the survivors' next finished allreduce.

use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use conga::__private::Launch;
use conga::prelude::*;
use rustix::process::{Signal, getpid, kill_process};

use crate::case::Fallible;
use crate::job;

/// Time for the links to open.
const WARM_UP: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 4, value_parser = job::ranks(2))]
    ranks: usize,
    /// The rank to kill.
    #[arg(long, default_value_t = 0)]
    kill: usize,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
}

impl Options {
    pub fn run(self) -> conga::Result<ExitCode> {
        if job::is_rank() {
            return Ok(conga::__private::main(|rank| measure(rank, self)));
        } else if self.kill >= self.ranks {
            return Err(conga::Error::NoSuchRank { rank: self.kill, size: self.ranks });
        }
        Launch { expected_to_die: Some(self.kill), ..Launch::this_program(self.ranks)? }.run().map(ExitCode::from)
    }
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

async fn measure(rank: Rank, options: Options) -> Fallible<()> {
    let mut group = rank.world().clone();
    let death = Duration::from_micros(group.all_reduce([(now() + WARM_UP).as_micros() as u64], Max).await?[0]);
    if rank.id() == options.kill {
        std::thread::spawn(move || {
            std::thread::sleep(death.saturating_sub(now()));
            kill_process(getpid(), Signal::KILL)
        });
    }
    while group.size() == rank.size() {
        let counts = group.commit(async |group| group.all_reduce([1u32; 1024], Sum).await).await?;
        if counts != [group.size() as u32; 1024] {
            return Err("an allreduce gave a wrong sum".into());
        }
    }
    let [slowest] = group.all_reduce([now().saturating_sub(death).as_secs_f64()], Max).await?;
    if group.rank() == 0 {
        super::print_row(options.csv, "recovery", 4096, slowest * 1e6);
    }
    Ok(())
}
