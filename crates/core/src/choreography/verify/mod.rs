//! Proves a choreography right by running it on symbols.

mod deadlock;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;
use std::hash::Hasher;

use rustc_hash::{FxHashMap, FxHashSet};
use values::{SymbolicValues, ValueId};

use super::goal::Goal;
use super::script::{Misdeclared, Step};
use super::{Buffer, Choreography, Chunk, Script, Shape, output};
use crate::limits::{self, CHOREOGRAPHY_STEPS};
use crate::{Collective, Error, Result};

/// In what order a reduction takes the ranks' contributions. Each promises more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Order {
    /// Any, so the operation must commute.
    Any,
    /// Rank order, with any brackets, so the operation need only be associative.
    ByRank,
    /// One after another in rank order, and rounded once: the bits of a serial loop.
    Serial,
}

/// What holds of a choreography beyond its being right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Proof {
    /// Ranks that must get the same value get the same bits, even of a floating-point sum.
    pub same_bits: bool,
    /// Partial results stay in scratch, so `f16` and `bf16` are rounded once.
    pub rounds_once: bool,
    /// It is still right when the output is this rank's block of the input.
    pub runs_in_place: bool,
    /// The order of its reductions.
    pub order: Order,
    /// Rounds that have steps.
    pub rounds: usize,
    /// Copies and reductions, on all ranks.
    pub steps: usize,
    /// The most chunks that one rank sends.
    pub most_sent: usize,
    #[doc(hidden)]
    pub digest: u64,
    #[doc(hidden)]
    pub blocks: [usize; 2],
}

/// Why a choreography was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flaw {
    /// The rank where it shows.
    pub rank: usize,
    /// The round, and the step among that rank's in that round, both from 1. `None` if no step wrote the chunk.
    pub step: Option<(usize, usize)>,
    /// The chunk concerned.
    pub chunk: Chunk,
    /// What is wrong with it.
    pub problem: String,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some((round, step)) => write!(f, "rank {}, round {round}, step {step}", self.rank)?,
            None => write!(f, "rank {}, after the last step", self.rank)?,
        }
        write!(f, ": {} {}", self.chunk, self.problem)
    }
}

impl std::error::Error for Flaw {}

/// Proves, for this shape, that every output gets each contribution once and in its place, that nothing unwritten
/// is read, that no two steps race, and that no rank waits for ever even if a link holds only one chunk.
pub fn verify(choreography: &dyn Choreography, shape: &Shape) -> Result<Proof> {
    let goal = Goal::of(choreography, shape)?;
    let cells = goal.blocks.iter().max().unwrap_or(&1).saturating_mul(goal.chunks).saturating_mul(goal.ranks);
    limits::check("chunks in a choreography", CHOREOGRAPHY_STEPS, cells)?;
    let script = Script::whole(choreography, shape)?;
    let refusal =
        |flaw| Error::Unverified { name: choreography.name().into(), ranks: goal.ranks, flaw: Box::new(flaw) };
    let mut run = SymbolicRun::new(&goal);
    for (number, round) in script.rounds.into_iter().enumerate() {
        run.round(number, &round).map_err(|(index, chunk, problem)| {
            let rank = round[index].into.rank();
            let step = round[..=index].iter().filter(|step| step.into.rank() == rank).count();
            refusal(Flaw { rank, step: Some((number + 1, step)), chunk, problem })
        })?;
    }
    run.conclude().map_err(refusal)
}

/// A step's index in its round, a chunk, and what is wrong.
type StepError = (usize, Chunk, String);

#[derive(Clone, Copy)]
struct WrittenChunk {
    value: ValueId,
    /// The round and the step that wrote it, both counted from 1.
    round: u32,
    step: u32,
}

struct SymbolicRun<'a> {
    goal: &'a Goal,
    values: SymbolicValues,
    /// Only what has been written.
    cells: FxHashMap<Chunk, WrittenChunk>,
    sent: Vec<usize>,
    digest: fnv::FnvHasher,
    proof: Proof,
}

impl<'a> SymbolicRun<'a> {
    fn new(goal: &'a Goal) -> Self {
        let proof = Proof {
            same_bits: true,
            rounds_once: true,
            runs_in_place: true,
            order: Order::Serial,
            rounds: 0,
            steps: 0,
            most_sent: 0,
            digest: 0,
            blocks: goal.blocks,
        };
        let (cells, digest) = Default::default();
        Self { goal, values: SymbolicValues::new(goal), cells, sent: vec![0; goal.ranks], digest, proof }
    }

    fn exists(&self, chunk: Chunk) -> Result<(), String> {
        let Goal { ranks, blocks, chunks, .. } = *self.goal;
        match blocks.get(chunk.slot.buffer as usize).map(|blocks| blocks * chunks) {
            _ if chunk.rank() >= ranks => Err(format!("does not exist: there are {ranks} ranks")),
            Some(count) if chunk.index() >= count => Err(format!("does not exist: that buffer has {count} chunks")),
            _ => Ok(()),
        }
    }

    fn read(&self, chunk: Chunk) -> Option<ValueId> {
        let given = if self.goal.collective.is_in_place() { Buffer::Output } else { Buffer::Input };
        let leaf =
            || (chunk.slot.buffer == given && self.goal.has_input(chunk.rank())).then(|| self.values.leaf(chunk));
        self.cells.get(&chunk).map(|cell| cell.value).or_else(leaf)
    }

    /// The output chunk that would overwrite this input chunk in a call with one buffer.
    fn alias(&self, chunk: Chunk) -> Option<Chunk> {
        let Goal { collective, chunks, .. } = *self.goal;
        let own_input = chunk.slot.buffer == Buffer::Input && chunk.index() / chunks == chunk.rank();
        (collective == Collective::ReduceScatter && own_input).then(|| output(chunk.rank(), chunk.index() % chunks))
    }

    fn round(&mut self, number: usize, round: &[Step]) -> Result<(), StepError> {
        let (mut written, mut turns, mut results) = (FxHashSet::default(), FxHashMap::<_, u32>::default(), Vec::new());
        for (index, step) in round.iter().enumerate() {
            let value = self.evaluate(step, &written).map_err(|(chunk, problem)| (index, chunk, problem))?;
            if !written.insert(step.into) {
                return Err((index, step.into, "is written twice in one round: a race".into()));
            }
            let turn = turns.entry(step.into.rank()).and_modify(|turn| *turn += 1).or_insert(1);
            results.push((step.into, WrittenChunk { value, round: number as u32 + 1, step: *turn }));
            for chunk in step.sources.iter().chain([&step.into]) {
                self.sent[chunk.rank()] += usize::from(chunk.rank() != step.into.rank());
                let words = [chunk.rank() as u32, chunk.slot.index, chunk.slot.buffer as u32 | (number as u32) << 2];
                words.iter().for_each(|word| self.digest.write(&word.to_le_bytes()));
            }
        }
        deadlock::check(round, self.goal.ranks, &written)?;
        self.cells.extend(results);
        self.proof.rounds += usize::from(!round.is_empty());
        self.proof.steps += round.len();
        Ok(())
    }

    fn evaluate(&mut self, step: &Step, written: &FxHashSet<Chunk>) -> Result<ValueId, (Chunk, String)> {
        let (into, collective) = (step.into, self.goal.collective);
        let reject = |chunk, problem: &str| Err((chunk, problem.into()));
        step.sources
            .iter()
            .chain([&into])
            .try_for_each(|chunk| self.exists(*chunk).map_err(|problem| (*chunk, problem)))?;
        match step.misdeclared {
            Some(Misdeclared::Writer) => {
                return reject(into, "is written in another rank's turn, or by a part that strays from its ranks");
            }
            Some(Misdeclared::Reader) => {
                return reject(into, "is made from a rank that does not list this one among its readers");
            }
            None if into.slot.buffer == Buffer::Input => return reject(into, "is written, but the input is read only"),
            None if step.reduces && !collective.reduces() => {
                return reject(into, &format!("is reduced, but {collective} only copies"));
            }
            None => {}
        }
        let (mut total, mut senders) = (None, FxHashSet::default());
        for &source in &step.sources {
            if source.rank() == into.rank() && written.contains(&source) {
                return reject(source, "is read after an earlier step of the same round overwrote it: a race");
            } else if source.rank() != into.rank() && step.sources.len() > 1 && !senders.insert(source.rank()) {
                return reject(source, "is a second source from one rank: reduce the two there first");
            }
            if let Some(alias) = self.alias(source) {
                let just_written = source.rank() == into.rank() && written.contains(&alias);
                self.proof.runs_in_place &= !just_written && !self.cells.contains_key(&alias);
            }
            let value = self.read(source).ok_or((source, "is read before it is written".into()))?;
            self.proof.rounds_once &= !(step.reduces && self.values.is_rounded(value));
            total = Some(match total {
                None => value,
                Some(total) => self.values.reduce(total, value).map_err(|problem| (source, problem))?,
            });
        }
        let value = total.ok_or((into, "is reduced from no source".into()))?;
        if into.slot.buffer == Buffer::Scratch {
            return Ok(value);
        }
        let expected = self.goal.expects(into.rank(), into.index() / self.goal.chunks);
        if let Some(stray) = self.values.stray(value, &expected, into.index() % self.goal.chunks) {
            return reject(into, &format!("gets {stray}, which does not belong there"));
        }
        self.proof.rounds_once &= step.reduces || self.values.is_rounded(value) || self.values.is_leaf(value);
        Ok(if step.reduces || !self.values.is_leaf(value) { self.values.round(value) } else { value })
    }

    fn conclude(mut self) -> Result<Proof, Flaw> {
        let (goal, mut bits) = (self.goal, FxHashMap::default());
        for (rank, block) in (0..goal.ranks).flat_map(|rank| (0..goal.blocks[1]).map(move |block| (rank, block))) {
            let expected = goal.expects(rank, block);
            for part in (0..goal.chunks).filter(|_| !expected.is_empty()) {
                let chunk = output(rank, block * goal.chunks + part);
                let step = self.cells.get(&chunk).map(|cell| (cell.round as usize, cell.step as usize));
                let flaw = |problem| Flaw { rank, step, chunk, problem };
                let value = self.read(chunk).ok_or_else(|| flaw("is never written".into()))?;
                if let Some(missing) = self.values.missing(value, &expected) {
                    return Err(flaw(format!("lacks {missing} in the end")));
                }
                self.proof.order = self.proof.order.min(self.values.order(value));
                if !self.values.is_leaf(value) {
                    let mine = self.values.bits(value);
                    self.proof.same_bits &= *bits.entry((expected.clone(), part)).or_insert(mine) == mine;
                }
            }
        }
        let mut proof =
            Proof { most_sent: self.sent.into_iter().max().unwrap_or(0), digest: self.digest.finish(), ..self.proof };
        if goal.collective == Collective::Barrier {
            (proof.same_bits, proof.rounds_once, proof.order) = (true, true, Order::Serial);
        } else if !proof.rounds_once {
            proof.order = proof.order.min(Order::ByRank);
        }
        Ok(proof)
    }
}
