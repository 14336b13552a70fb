//! `conga doctor`: exits with 0 only if every check ran and passed. A warning is about speed or scale.

mod collectives;
mod host;
mod kernels;
mod links;
mod rdma;
mod settings;
mod transfers;
mod watchdog;

use std::process::ExitCode;

use conga::__private::Launch;
use conga::{Config, Result};
use watchdog::{STEP_TIME, Watchdog};

use crate::case::{BufferKind, Fallible};
use crate::job;

#[derive(clap::Args)]
pub struct Checks {
    /// Checks the GPU: every kernel against the CPU's, then collectives, sends and windows on device buffers.
    #[arg(long)]
    gpu: bool,
    /// For the jobs that it starts itself.
    #[arg(long, hide = true)]
    links_only: bool,
}

impl Checks {
    pub fn run(self) -> Result<ExitCode> {
        let buffers =
            if self.gpu { [BufferKind::Device, BufferKind::Cudarc] } else { [BufferKind::Heap, BufferKind::Shared] };
        if job::is_rank() {
            // The checks measure every link themselves, and can then name one that stalls.
            // SAFETY: the process has no other thread yet.
            unsafe { std::env::set_var("CONGA_MEASURE", "off") };
            let watching = Watchdog::start()?;
            let watchdog = watching.clone();
            return Ok(conga::__private::main(async move |rank| -> Fallible<()> {
                if !self.links_only {
                    watchdog.step("gathering the hosts' reports on rank 0", 2 * STEP_TIME);
                    links::hosts(&rank).await?;
                }
                links::check(&rank, &watchdog).await?;
                collectives::check(&rank, buffers, &watchdog).await?;
                if self.gpu {
                    watchdog.step("the transfers between GPUs", 20 * STEP_TIME);
                    transfers::check(&rank).await?;
                }
                watchdog.step("ending the job", 4 * STEP_TIME);
                Ok(())
            }));
        }
        let settings = conga::__private::settings(Config::from_env()?)?;
        say!("{}", host::report(conga_sys::cpus::allowed().len(), &settings));
        if self.gpu {
            kernels::check()?;
        }
        let ways =
            if self.gpu { &["CUDA IPC", "pinned staging and QUIC"][..] } else { &["shared memory", "QUIC", "TLS"] };
        for (lane, way) in ["shm", "quic", "tls"].into_iter().zip(ways) {
            for ranks in [2, 3] {
                say!("collectives between {ranks} processes over {way}:");
                let mut launch =
                    Launch { variables: vec![("CONGA_LANES", lane.into())], ..Launch::this_program(ranks)? };
                launch.arguments.push("--links-only".into());
                if launch.run()? != 0 {
                    return Ok(ExitCode::FAILURE);
                }
            }
        }
        say!("all checks passed");
        Ok(ExitCode::SUCCESS)
    }
}
