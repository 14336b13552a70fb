//! Writes a link's requests, and reads its replies.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use conga_core::wire::decode;
use conga_core::wire::window::{Failure, Outcome, Reply};
use conga_core::{Error, Revocation};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::actor::Vigil;
use super::batch::Outgoing;
use super::link::Link;
use super::transport::{Pipe, Reading, Writing};
use crate::Node;

/// How long unhurried requests wait for others.
const BATCH_TIME: Duration = Duration::from_millis(1);
pub(super) const READ_BYTES: usize = 64 << 10;

pub(super) fn invalid(error: Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

/// `vigil` is for a link that the actor's thread drives.
pub(super) async fn drive(node: &Node, link: &Link, pipe: Pipe, vigil: Option<&Vigil>) -> io::Result<Infallible> {
    pipe.neighbour.map(|neighbour| link.neighbour.set(Arc::new(neighbour)));
    tokio::select! {
        biased;
        ended = read(node, link, pipe.read, vigil) => ended,
        ended = write(link, pipe.write, pipe.is_near, vigil) => ended,
    }
}

async fn write(link: &Link, mut pipe: Writing, is_near: bool, vigil: Option<&Vigil>) -> io::Result<Infallible> {
    pipe.write_u64_le(link.first_unsent()).await?;
    loop {
        if !link.work(false).await {
            let _ = tokio::time::timeout(BATCH_TIME, link.work(true)).await;
        }
        while let Some(outgoing) = link.next() {
            match outgoing {
                Outgoing::Requests(bytes) => {
                    pipe.write_all(&bytes).await?;
                    link.written(bytes.len());
                }
                Outgoing::Export(number, export) => export.send(link, number, is_near, &mut pipe).await?,
            }
            pipe.flush().await?;
            vigil.into_iter().for_each(Vigil::stir);
        }
    }
}

async fn read(node: &Node, link: &Link, pipe: Reading, vigil: Option<&Vigil>) -> io::Result<Infallible> {
    let (mut pipe, mut reply) = (BufReader::with_capacity(READ_BYTES, pipe), Reply::zeroed());
    loop {
        pipe.read_exact(bytemuck::bytes_of_mut(&mut reply)).await?;
        let (number, outcome, len) = reply.parse().map_err(invalid)?;
        let mut body = vec![0; len];
        pipe.read_exact(&mut body).await?;
        vigil.into_iter().for_each(Vigil::stir);
        match outcome {
            Outcome::Applied => link.applied(number).map_err(invalid)?,
            Outcome::Fetched | Outcome::Answered => link.fetched(number, body, outcome == Outcome::Answered),
            Outcome::Failed => {
                let Failure { window, cause, is_loss } = decode(&body).map_err(invalid)?;
                let part = node.windows.part(window);
                let error = match cause {
                    Revocation::RankLost { rank, how } => Error::RankLost { rank, how },
                    Revocation::OutOfMemory { failure } => failure.into(),
                    cause => {
                        let window =
                            part.as_ref().map_or_else(|| format!("{:x}", window.name), |part| part.name.clone());
                        Error::Window { window, problem: cause.to_string() }
                    }
                };
                if let Some(error) = link.fail(number, error).filter(|_| is_loss) {
                    node.windows.record_loss(window, error);
                }
            }
        }
    }
}
