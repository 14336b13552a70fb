//! The `conga` program: launches jobs, measures them and checks hosts.
#![warn(clippy::print_stdout, clippy::print_stderr, reason = "they panic on a closed pipe")]

#[macro_use]
mod output;

mod bench;
mod case;
mod choreographies;
mod doctor;
mod explain;
mod job;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use conga::__private::Launch;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a program as a job, on this host or on several.
    Run(run::Options),
    /// Runs one host's ranks for `conga run`, which starts it there.
    #[command(hide = true)]
    Agent,
    /// Measures messages, collectives or kernels.
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Proves an algorithm or an MSCCL schedule right, and exits with 1 if it is not.
    Verify(choreographies::AlgorithmArgs),
    /// Draws who sends what when, as SVG.
    Draw(choreographies::OutputArgs),
    /// Writes an algorithm as an MSCCL schedule.
    Export(choreographies::OutputArgs),
    /// Shows which protocol, lane and algorithm each size gets, and why.
    Explain(explain::Options),
    /// Checks this host or, under a launcher, a job, and says how to fix what is wrong.
    Doctor(doctor::Checks),
    /// Prints a random key for CONGA_KEY or CONGA_KEY_FILE.
    Keygen,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse_from(run::translate_mpirun_flags(std::env::args_os().collect())).command {
        Command::Run(options) => options.run(),
        Command::Agent => Launch::serve().map(|()| ExitCode::SUCCESS),
        Command::Bench(benchmark) => benchmark.run(),
        Command::Explain(options) => job::run(options.ranks, |rank| explain::run(rank, options)),
        Command::Verify(algorithm) => algorithm.verify(),
        Command::Draw(product) => product.write(conga::choreography::draw),
        Command::Export(product) => product.write(conga::choreography::to_msccl),
        Command::Doctor(checks) => checks.run(),
        Command::Keygen => {
            say!("{}", conga_transport::Key::random_secret());
            Ok(ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|error| {
        complain!("{error}");
        ExitCode::FAILURE
    })
}
