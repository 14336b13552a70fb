//! MSCCL's XML schedules.
//!
//! A schedule is checked by its own rules, for races and deadlock. What flows where is then laid out in rounds,
//! with every partial result in scratch, and verified as any other choreography is.

mod export;
mod flow;
mod parse;
mod races;
mod rounds;
#[cfg(test)]
mod tests;

pub use export::to_msccl;

use super::{Choreography, Chunk, Script, Shape, verify};
use crate::limits::{self, SCHEDULE_BYTES};
use crate::{Collective, Error, Result};

/// The collectives that the format has, by its names for them.
const COLLECTIVES: [(&str, Collective); 8] = [
    ("allreduce", Collective::AllReduce),
    ("allgather", Collective::AllGather),
    ("reducescatter", Collective::ReduceScatter),
    ("alltoall", Collective::AllToAll),
    ("broadcast", Collective::Broadcast),
    ("reduce", Collective::Reduce),
    ("gather", Collective::Gather),
    ("scatter", Collective::Scatter),
];

/// A byte offset in the file, and what is wrong there.
type FileError = (usize, String);

/// The number of one of a rank's thread blocks, and of a step in that block.
type StepId = (usize, usize);

#[derive(Clone, Debug)]
struct Move {
    first: Chunk,
    second: Option<Chunk>,
    into: Chunk,
    /// The offset of the step that it is from.
    at: usize,
}

/// A verified MSCCL schedule, as a choreography for its one number of ranks.
#[derive(Clone, Debug)]
pub struct Msccl {
    name: String,
    collective: Collective,
    shape: Shape,
    chunks: usize,
    /// The moves of each round, sorted by the rank that they write to.
    rounds: Vec<Vec<Move>>,
}

impl Msccl {
    /// Reads and verifies a file of at most 64 MiB. A refusal names the file and the line.
    pub fn read(path: impl AsRef<std::path::Path>) -> Result<Self> {
        use std::io::Read;
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let unreadable = |error| Error::system(&format!("read {}", path.display()), error);
        let file = std::fs::File::open(path).map_err(unreadable)?;
        check_size(file.metadata().map_err(unreadable)?.len() as usize)?;
        file.take(SCHEDULE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        Self::parse(&bytes).map_err(|error| match error {
            Error::Schedule { line, problem, .. } => {
                Error::Schedule { file: path.display().to_string(), line, problem }
            }
            other => other,
        })
    }

    /// As [`read`](Self::read), from a file's contents.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        check_size(bytes.len())?;
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        Self::build(&text).map_err(|(at, problem)| {
            let line = 1 + text.as_bytes()[..at.min(text.len())].iter().filter(|byte| **byte == b'\n').count();
            Error::Schedule { file: "the schedule".into(), line, problem }
        })
    }

    /// The ranks and the root that it is for.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    fn build(text: &str) -> Result<Self, FileError> {
        let file = parse::file(text)?;
        let (flow, order) = flow::trace(&file)?;
        (0..file.gpus.len()).try_for_each(|rank| races::check(&file, rank, &order[rank]))?;
        let (shape, rounds) = (Shape::new(file.gpus.len()).with_root(file.root), rounds::lay_out(&file, flow));
        let schedule =
            Self { name: file.name.clone(), collective: file.collective, shape, chunks: file.chunks, rounds };
        match verify(&schedule, &schedule.shape) {
            Ok(_) => Ok(schedule),
            Err(Error::Unverified { flaw, .. }) => {
                let step = flaw.step.and_then(|(round, step)| schedule.moves(round - 1, flaw.rank).get(step - 1));
                // Scratch is numbered anew, so its names would mean nothing in the file.
                let chunk = if flaw.chunk.slot.buffer == super::Buffer::Scratch {
                    "a chunk".into()
                } else {
                    flaw.chunk.to_string()
                };
                Err((
                    step.map_or(file.gpus[flaw.rank].at, |step| step.at),
                    format!("on rank {}, {chunk} {}", flaw.rank, flaw.problem),
                ))
            }
            Err(other) => Err((file.at, other.to_string())),
        }
    }

    fn moves(&self, round: usize, rank: usize) -> &[Move] {
        let (moves, before) = (&self.rounds[round], |rank| move |each: &Move| each.into.rank() < rank);
        &moves[moves.partition_point(before(rank))..moves.partition_point(before(rank + 1))]
    }
}

fn check_size(bytes: usize) -> Result<()> {
    limits::check("bytes in a schedule, which may have 64 MiB", SCHEDULE_BYTES, bytes)
}

impl Choreography for Msccl {
    fn name(&self) -> &str {
        &self.name
    }

    fn collective(&self) -> Collective {
        self.collective
    }

    fn chunks(&self, _: &Shape) -> usize {
        self.chunks
    }

    fn describe(&self, script: &mut Script) {
        for round in 0..self.rounds.len() {
            script.round(|steps, rank| {
                for &Move { first, second, into, .. } in self.moves(round, rank) {
                    match second {
                        Some(second) => steps.reduce([first, second], into),
                        None => steps.copy(first, into),
                    }
                }
            });
        }
    }

    fn fixed_ranks(&self) -> Option<usize> {
        Some(self.shape.ranks())
    }
}
