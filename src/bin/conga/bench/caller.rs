//! The kinds of thread from which programs make their calls.

use std::process::ExitCode;

use conga::__private::Launch;
use conga::{Rank, Result};

use crate::case::Fallible;
use crate::job;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Caller {
    /// The rank's own thread, as under `#[conga::main]`.
    Rank,
    /// A task of a multi-thread tokio app that called `Rank::start`.
    Tokio,
    /// A plain thread, through `conga::blocking`.
    Thread,
}

impl Caller {
    /// As [`job::run`], with `body` on this kind of thread.
    pub fn run<F>(self, ranks: usize, body: impl FnOnce(Rank) -> F + Send + 'static) -> Result<ExitCode>
    where
        F: Future<Output = Fallible<()>> + Send + 'static,
    {
        if self == Self::Rank {
            return job::run(ranks, body);
        } else if !job::is_rank() {
            return Launch::this_program(ranks)?.run().map(ExitCode::from);
        }
        let app = async move {
            let rank = Rank::start().await?;
            body(rank.clone()).await?;
            Fallible::Ok(rank.shutdown().await?)
        };
        let outcome = match self {
            Self::Tokio => tokio::runtime::Runtime::new().and_then(|tokio| Ok(tokio.block_on(tokio.spawn(app))?)),
            // This runtime runs only the untimed parts. The blocking calls need none.
            _ => tokio::runtime::Builder::new_current_thread().build().map(|tokio| tokio.block_on(app)),
        };
        outcome.map_err(Into::into).flatten().map(|()| ExitCode::SUCCESS).map_err(conga::Error::invalid)
    }

    /// The blocking handle, if calls are made through that.
    pub fn blocking<H: Clone, B: From<H>>(self, handle: &H) -> Option<B> {
        (self == Self::Thread).then(|| handle.clone().into())
    }
}
