//! One rank's part of a choreography: a queue of sends, a queue of folds, and the edges between them.
//!
//! Each queue runs in order, so pieces between two ranks need no tags, and credit is only ever held
//! by a piece that its receiver can use without waiting for a later one.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::goal::Goal;
use super::script::{Step, Viewpoint, transfers};
use super::{Buffer, Choreography, Chunk, Script, Shape, Slot, input, output, scratch};
use crate::selection::Operation;
use crate::{Collective, Result};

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
    /// Whether it divides an average by the number of ranks, if it writes to the output.
    pub divides: bool,
    /// Whether it reads a chunk that this rank has sent.
    pub reads_sent: bool,
    /// These sends read what this fold overwrites, and must have let go of it.
    pub after_sends: Vec<usize>,
    /// Pairs the index of a source with that of the send which copies the result back to that source's chunk.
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

/// Where a call's data is, if not where its choreography has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    AsWritten,
    /// A collective that works in place has an input apart from its output.
    Apart,
    /// A collective that has two buffers has them in one, which is passed as the output.
    InPlace,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// How many chunks each block has.
    pub chunks: usize,
    pub scratch_chunks: usize,
    /// How much of the choreography was recorded to make it. Tests check that this stays small in large groups.
    pub(crate) considered: usize,
    pub sends: Vec<Send>,
    pub folds: Vec<Fold>,
}

impl Plan {
    /// One rank reduces its input into its output, which no collective does.
    pub fn accumulate() -> Self {
        let (into, sources) = (output(0, 0).slot, [output, input].map(|side| Source::Local(side(0, 0).slot)).into());
        let (after_sends, returns) = Default::default();
        let fold = Fold { sources, into, reduces: true, divides: true, reads_sent: false, after_sends, returns };
        Self { chunks: 1, folds: vec![fold], ..Self::default() }
    }

    /// Takes rank `me`'s part of a choreography, which must be verified. With `divide_last`, an average is divided in a
    /// final round of its own. That is needed if the choreography writes partial results to the output.
    pub fn project(
        choreography: &dyn Choreography,
        shape: &Shape,
        me: usize,
        placement: Placement,
        divide_last: bool,
    ) -> Result<Self> {
        let goal = Goal::of(choreography, shape)?;
        let Script { mut rounds, size: considered, .. } = Script::record(choreography, shape, Viewpoint::Rank(me));
        rounds.retain(|round| !round.is_empty());
        let results =
            (0..goal.blocks[1] * goal.chunks).filter(|index| !goal.expects(me, index / goal.chunks).is_empty());
        let results: Vec<_> = results.map(|index| output(me, index)).collect();
        match placement {
            Placement::AsWritten => {}
            Placement::Apart => read_the_input_until_written(&mut rounds, &goal, me),
            Placement::InPlace => lay_the_input_in_the_output(&mut rounds, &goal, me),
        }
        let mut builder = PlanBuilder::new(&goal, me);
        rounds.into_iter().for_each(|round| builder.add(round, !divide_last));
        if divide_last {
            let place =
                |chunk: Chunk| if placement == Placement::InPlace { in_one_buffer(chunk, &goal, me) } else { chunk };
            builder.add(results.into_iter().map(place).map(|chunk| local(chunk, chunk, true)).collect(), true);
        }
        Ok(Plan { considered, ..builder.plan })
    }
}

fn local(source: Chunk, into: Chunk, reduces: bool) -> Step {
    Step { sources: smallvec![source], into, reduces, part: 0, turn: 0, misdeclared: None }
}

fn read_the_input_until_written(rounds: &mut Vec<Vec<Step>>, goal: &Goal, me: usize) {
    let mut written = FxHashSet::default();
    for round in &mut *rounds {
        for source in round.iter_mut().flat_map(|step| &mut step.sources) {
            if source.rank() == me && source.slot.buffer == Buffer::Output && !written.contains(source) {
                source.slot.buffer = Buffer::Input;
            }
        }
        written.extend(round.iter().map(|step| step.into));
    }
    if goal.collective != Collective::Reduce || !goal.expects(me, 0).is_empty() {
        let untouched = (0..goal.chunks).filter(|index| !written.contains(&output(me, *index)));
        rounds.push(untouched.map(|index| local(input(me, index), output(me, index), false)).collect());
    }
}

/// The smaller of the two buffers is this rank's block of the larger.
fn in_one_buffer(chunk: Chunk, goal: &Goal, me: usize) -> Chunk {
    match chunk.slot.buffer {
        Buffer::Scratch => chunk,
        side if goal.blocks[side as usize] == 1 => output(me, me * goal.chunks + chunk.index()),
        _ => output(me, chunk.index()),
    }
}

fn lay_the_input_in_the_output(rounds: &mut Vec<Vec<Step>>, goal: &Goal, me: usize) {
    // An all-to-all overwrites blocks that it has yet to send, so they are put aside first.
    let aside = |index: usize| {
        let mut chunk = scratch(me, index);
        chunk.slot.scope = u16::MAX;
        chunk
    };
    let swaps = goal.collective == Collective::AllToAll;
    for chunk in rounds.iter_mut().flatten().flat_map(Step::chunks_mut).filter(|chunk| chunk.rank() == me) {
        *chunk = if swaps && chunk.slot.buffer == Buffer::Input {
            aside(chunk.index())
        } else {
            in_one_buffer(*chunk, goal, me)
        };
    }
    rounds.iter_mut().for_each(|round| round.retain(|step| step.reduces || step.sources[0] != step.into));
    if swaps {
        rounds.insert(
            0,
            (0..goal.ranks * goal.chunks).map(|index| local(output(me, index), aside(index), false)).collect(),
        );
    }
}

struct PlanBuilder {
    plan: Plan,
    me: usize,
    ranks: usize,
    /// Scratch chunks are numbered as they turn up.
    scratch: FxHashMap<Slot, u32>,
    written_by: FxHashMap<Slot, usize>,
    /// Sends of a chunk since it was last written.
    read_by: FxHashMap<Slot, Vec<usize>>,
    /// Chunks that a fold has read since they were last written. That fold may be late, so no peer may write them.
    read_here: FxHashSet<Chunk>,
    /// This rank's steps in the round before, and that round's first send.
    last_round: Vec<Step>,
    last_sends: usize,
}

impl PlanBuilder {
    fn new(goal: &Goal, me: usize) -> Self {
        let plan = Plan { chunks: goal.chunks, ..Plan::default() };
        let (scratch, written_by, read_by, read_here, last_round) = Default::default();
        Self { plan, me, ranks: goal.ranks, scratch, written_by, read_by, read_here, last_round, last_sends: 0 }
    }

    fn add(&mut self, mut round: Vec<Step>, divides: bool) {
        let (me, first_send) = (self.me, self.plan.sends.len());
        for chunk in round.iter_mut().flat_map(Step::chunks_mut) {
            if chunk.rank() == me && chunk.slot.buffer == Buffer::Scratch {
                let next = self.scratch.len() as u32;
                chunk.slot = Slot { scope: 0, index: *self.scratch.entry(chunk.slot).or_insert(next), ..chunk.slot };
            }
        }
        self.plan.scratch_chunks = self.scratch.len();
        for (index, from) in transfers(&round, self.ranks).into_iter().filter(|(_, from)| from.rank() == me) {
            self.send(&round[index], from.slot);
        }
        round.retain(|step| step.into.rank() == me);
        self.read_here.extend(round.iter().flat_map(|step| &step.sources).filter(|source| source.rank() == me));
        for step in &round {
            let (into, sends) = (step.into.slot, &mut self.plan.sends);
            let was_read = self.read_here.remove(&step.into);
            let after_sends = self.read_by.remove(&into).unwrap_or_default();
            after_sends.iter().filter(|send| **send >= first_send).for_each(|send| sends[*send].snapshot = true);
            if let ([send], [source], false) = (&after_sends[..], &step.sources[..], step.reduces) {
                let in_last_round = (self.last_sends..first_send).contains(send);
                sends[*send].writable = in_last_round && sends[*send].to == source.rank() && !was_read;
            }
            self.written_by.insert(into, self.plan.folds.len());
            let sources = step.sources.iter().map(|source| match source.rank() {
                rank if rank == me => Source::Local(source.slot),
                rank => Source::Peer { rank, buffer: source.slot.buffer },
            });
            let (sources, reduces) = (sources.collect(), step.reduces);
            self.plan.folds.push(Fold {
                sources,
                into,
                reduces,
                divides: reduces && divides,
                reads_sent: step.sources.iter().any(|each| each.rank() == me && self.read_by.contains_key(&each.slot)),
                after_sends,
                returns: Vec::new(),
            });
        }
        (self.last_round, self.last_sends) = (round, first_send);
    }

    fn send(&mut self, step: &Step, from: Slot) {
        let (plan, writer) = (&mut self.plan, self.written_by.get(&from).copied());
        self.read_by.entry(from).or_default().push(plan.sends.len());
        let last_folds = plan.folds.len() - self.last_round.len();
        if let Some(writer) = writer.filter(|writer| *writer >= last_folds && !step.reduces)
            && let Some(source) =
                self.last_round[writer - last_folds].sources.iter().position(|source| *source == step.into)
        {
            plan.folds[writer].returns.push((source, plan.sends.len()));
        }
        let (to, operation) = (step.into.rank(), if step.reduces { Operation::Reduce } else { Operation::Copy });
        let after_folds = writer.map_or(0, |fold| fold + 1);
        plan.sends.push(Send { to, from, operation, after_folds, snapshot: false, writable: false });
    }
}
