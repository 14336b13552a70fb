//! Runs one of this program's own commands as a job.

use std::process::ExitCode;

use clap::builder::RangedU64ValueParser;
use conga::__private::{Launch, Outcome};
use conga::{Rank, Result};
use conga_core::limits::RANKS;

pub fn ranks(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=RANKS as u64)
}

pub fn is_rank() -> bool {
    // A bad variable counts as yes, so that starting the rank reports it.
    conga::__private::is_rank() != Ok(false)
}

/// Runs `body` if this process is a rank already, and otherwise starts `ranks` copies of it.
pub fn run<F: Future<Output: Outcome> + 'static>(ranks: usize, body: impl FnOnce(Rank) -> F) -> Result<ExitCode> {
    if is_rank() { Ok(conga::__private::main(body)) } else { Launch::this_program(ranks)?.run().map(ExitCode::from) }
}
