//! Runs a schedule as MSCCL would, and notes what each chunk is made from.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::parse::{LocalChunk, ParsedFile, ParsedStep};
use super::{FileError, StepId};
use crate::choreography::Buffer;

/// Messages that a connection holds before its sender waits, as in NCCL.
const SLOTS: usize = 8;

/// A chunk's contents on one rank.
#[derive(Clone, Copy)]
pub(super) struct FlowNode {
    pub rank: usize,
    pub derivation: Derivation,
    pub at: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Derivation {
    Input(usize),
    /// A copy of one earlier node, or the reduction of two.
    From(usize, Option<usize>),
}

#[derive(Default)]
pub(super) struct Dataflow {
    pub nodes: Vec<FlowNode>,
    /// What each rank's chunks hold.
    cells: FxHashMap<(usize, LocalChunk), usize>,
    /// The node of each input chunk that was read.
    pub inputs: FxHashMap<(usize, usize), usize>,
}

impl Dataflow {
    pub fn add(&mut self, rank: usize, derivation: Derivation, at: usize) -> usize {
        self.nodes.push(FlowNode { rank, derivation, at });
        self.nodes.len() - 1
    }

    pub fn read(&mut self, file: &ParsedFile, rank: usize, cell: LocalChunk) -> Option<usize> {
        self.cells.get(&(rank, cell)).copied().or_else(|| {
            let ((buffer, position), (input, first)) = (cell, file.cell(rank, Buffer::Input, 0));
            let index =
                position.checked_sub(first).filter(|index| buffer == input && *index < file.chunk_counts()[0])?;
            let node = self.add(rank, Derivation::Input(index), file.gpus[rank].at);
            self.inputs.insert((rank, index), node);
            self.cells.insert((rank, cell), node);
            Some(node)
        })
    }

    /// Returns the step's result.
    fn apply(
        &mut self,
        file: &ParsedFile,
        rank: usize,
        step: &ParsedStep,
        received: Option<Vec<usize>>,
    ) -> Result<Vec<usize>, FileError> {
        if let Some(sent) = received.as_ref().map(Vec::len).filter(|sent| *sent != step.count) {
            return Err((step.at, format!("rank {rank} receives {} chunks here, but {sent} are sent", step.count)));
        }
        let mut result = Vec::new();
        for offset in 0..step.count {
            let mut sources: smallvec::SmallVec<[_; 2]> = received.iter().map(|nodes| nodes[offset]).collect();
            for &(buffer, index) in &step.reads {
                let unwritten =
                    || (step.at, format!("rank {rank} reads {buffer} chunk {} before it is written", index + offset));
                sources.push(self.read(file, rank, (buffer, index + offset)).ok_or_else(unwritten)?);
            }
            result.push(match sources[..] {
                [local] if received.is_none() => local,
                _ => self.add(rank, Derivation::From(sources[0], sources.get(1).copied()), step.at),
            });
        }
        if let Some((buffer, first)) = step.writes {
            self.cells.extend(result.iter().zip(first..).map(|(node, index)| ((rank, (buffer, index)), *node)));
        }
        Ok(result)
    }
}

/// A rank and one of its thread blocks.
type BlockId = (usize, usize);

#[derive(Default)]
struct Fifo {
    messages: VecDeque<(Vec<usize>, usize)>,
    /// The blocks that send and receive on it.
    ends: [Option<BlockId>; 2],
}

#[derive(Clone, Default)]
struct BlockProgress {
    done: usize,
    /// The result of a step that only waits for room to send it.
    unsent: Option<Vec<usize>>,
}

/// For each rank, its blocks and steps in the order in which they ran.
type ExecutionOrder = Vec<Vec<StepId>>;

pub(super) fn trace(file: &ParsedFile) -> Result<(Dataflow, ExecutionOrder), FileError> {
    let places =
        || file.gpus.iter().enumerate().flat_map(|(rank, gpu)| (0..gpu.blocks.len()).map(move |block| (rank, block)));
    let links = |(rank, block): BlockId| {
        let block = &file.gpus[rank].blocks[block];
        [block.send.map(|to| (rank, to, block.channel)), block.receive.map(|from| (from, rank, block.channel))]
    };
    let mut connections = FxHashMap::<_, Fifo>::default();
    for (place @ (rank, block), (end, link)) in
        places().flat_map(|place| links(place).into_iter().enumerate().map(move |end| (place, end)))
    {
        if link.is_some_and(|link| connections.entry(link).or_default().ends[end].replace(place).is_some()) {
            return Err((file.gpus[rank].at, format!("`tb` {block} shares a peer and a channel with an earlier one")));
        }
    }

    let (mut flow, mut order) = (Dataflow::default(), vec![Vec::new(); file.gpus.len()]);
    let mut progress: Vec<_> = file.gpus.iter().map(|gpu| vec![BlockProgress::default(); gpu.blocks.len()]).collect();
    let (mut runnable, mut waiting) = (places().collect::<VecDeque<_>>(), FxHashMap::<_, Vec<BlockId>>::default());
    while let Some(place @ (rank, block)) = runnable.pop_front() {
        let (blocks, [outgoing, incoming]) = (&file.gpus[rank].blocks, links(place));
        while let Some(step) = blocks[block].steps.get(progress[rank][block].done) {
            if let Some((other, its)) = step.after {
                if blocks.get(other).is_none_or(|other| its >= other.steps.len()) {
                    return Err((step.at, format!("there is no step {its} of `tb` {other} to wait for")));
                } else if progress[rank][other].done <= its {
                    waiting.entry((rank, other, its)).or_default().push(place);
                    break;
                }
            }
            let own = &mut progress[rank][block];
            let result = match (
                own.unsent.take(),
                incoming.filter(|_| step.receives).and_then(|link| connections.get_mut(&link)),
            ) {
                (Some(result), _) => result,
                (None, None) => flow.apply(file, rank, step, None)?,
                (None, Some(connection)) => {
                    let Some((message, _)) = connection.messages.pop_front() else { break };
                    runnable.extend(connection.ends[0]);
                    flow.apply(file, rank, step, Some(message))?
                }
            };
            if let Some(connection) = outgoing.filter(|_| step.sends).and_then(|link| connections.get_mut(&link)) {
                if connection.messages.len() == SLOTS {
                    own.unsent = Some(result);
                    break;
                }
                connection.messages.push_back((result, step.at));
                runnable.extend(connection.ends[1]);
            }
            order[rank].push((block, own.done));
            runnable.extend(waiting.remove(&(rank, block, own.done)).into_iter().flatten());
            own.done += 1;
        }
    }

    let stuck = places().filter_map(|(rank, block)| {
        Some((rank, block, file.gpus[rank].blocks[block].steps.get(progress[rank][block].done)?))
    });
    // A step that waits for another of its own rank is not the cause.
    if let Some((rank, block, step)) =
        stuck.min_by_key(|(rank, _, step)| step.after.is_some_and(|(other, its)| progress[*rank][other].done <= its))
    {
        return Err((
            step.at,
            format!("rank {rank}, `tb` {block}, step {} waits for ever: a deadlock", progress[rank][block].done),
        ));
    }
    match connections.values().filter_map(|connection| connection.messages.front()).map(|(_, at)| *at).min() {
        Some(at) => Err((at, "what this step sends is never received".into())),
        None => Ok((flow, order)),
    }
}
