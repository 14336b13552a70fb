//! One rank's part of a choreography: a queue of sends, a queue of folds, and the edges between them.
//!
//! Each queue runs in order, so pieces between two ranks need no tags, and credit is only ever held
//! by a piece that its receiver can use without waiting for a later one.

use std::collections::HashMap;

use super::{Buffer, Choreography, Script, Slot, Step};
use crate::selection::Operation;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Send {
    pub to: usize,
    pub from: Slot,
    /// What its receiver does with it.
    pub operation: Operation,
    /// This many folds must have finished.
    pub after_folds: usize,
    /// The chunk is overwritten in the same round, so lending it could deadlock: send a copy.
    pub snapshot: bool,
    /// Nothing else uses the chunk until it is replaced by a copy from the same rank, so that rank may write to it.
    pub writable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Local(Slot),
    /// The next piece from `rank`, taken from this buffer of its.
    Peer {
        rank: usize,
        buffer: Buffer,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fold {
    pub sources: Vec<Source>,
    pub into: Slot,
    pub reduces: bool,
    /// These sends read what this fold overwrites, and must have let go of it.
    pub after_sends: Vec<usize>,
    /// A source, and the send that takes the result back to the chunk that it came from.
    pub returns: Vec<(usize, usize)>,
}

impl Fold {
    /// The ranks that it takes a piece from, each once.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.sources.iter().filter_map(|source| match source {
            Source::Peer { rank, .. } => Some(*rank),
            Source::Local(_) => None,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub chunks: usize,
    pub scratch_chunks: usize,
    pub sends: Vec<Send>,
    pub folds: Vec<Fold>,
}

impl Plan {
    pub fn project(choreography: &dyn Choreography, ranks: usize, me: usize) -> Self {
        let mut plan = Self { chunks: choreography.chunks(ranks), ..Self::default() };
        let mut written_by = HashMap::<Slot, usize>::new();
        let mut read_by = HashMap::<Slot, Vec<usize>>::new();
        let (mut last_round, mut last_sends) = (Vec::<Step>::new(), 0);
        for round in Script::record(choreography, ranks, Some(me)) {
            let (first_send, last_folds) = (plan.sends.len(), plan.folds.len() - last_round.len());
            let (mine, theirs): (Vec<_>, Vec<_>) = round.into_iter().partition(|step| step.into.rank == me);
            for step in theirs {
                for from in step.sources.iter().filter(|source| source.rank == me).map(|source| source.slot) {
                    read_by.entry(from).or_default().push(plan.sends.len());
                    let after_folds = written_by.get(&from).map_or(0, |fold| fold + 1);
                    let fold = after_folds.checked_sub(last_folds + 1).filter(|_| !step.reduces);
                    if let Some(source) =
                        fold.and_then(|fold| last_round[fold].sources.iter().position(|at| *at == step.into))
                    {
                        plan.folds[after_folds - 1].returns.push((source, plan.sends.len()));
                    }
                    let operation = if step.reduces { Operation::Reduce } else { Operation::Copy };
                    plan.sends.push(Send {
                        to: step.into.rank,
                        from,
                        operation,
                        after_folds,
                        snapshot: false,
                        writable: false,
                    });
                }
            }
            for step in &mine {
                let into = step.into.slot;
                let after_sends = read_by.remove(&into).unwrap_or_default();
                for &send in after_sends.iter().filter(|send| **send >= first_send) {
                    plan.sends[send].snapshot = true;
                }
                if let ([send], [source], false) = (&after_sends[..], &step.sources[..], step.reduces) {
                    let read_here =
                        mine.iter().chain(&last_round).flat_map(|other| &other.sources).any(|at| *at == step.into);
                    let in_last_round = (last_sends..first_send).contains(send);
                    plan.sends[*send].writable = in_last_round && plan.sends[*send].to == source.rank && !read_here;
                }
                if into.buffer == Buffer::Scratch {
                    plan.scratch_chunks = plan.scratch_chunks.max(into.index + 1);
                }
                written_by.insert(into, plan.folds.len());
                let sources = step.sources.iter().map(|source| match source.rank {
                    rank if rank == me => Source::Local(source.slot),
                    rank => Source::Peer { rank, buffer: source.slot.buffer },
                });
                plan.folds.push(Fold {
                    sources: sources.collect(),
                    into,
                    reduces: step.reduces,
                    after_sends,
                    returns: Vec::new(),
                });
            }
            (last_round, last_sends) = (mine, first_send);
        }
        plan
    }
}
