//! Symbolic values: which inputs went into a chunk, and how.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::Order;
use crate::Collective;
use crate::choreography::goal::{Goal, Origins, coalesce};
use crate::choreography::{Chunk, input};

/// Bounds the verifier's memory. A partial result of every second rank needs a run for each of those ranks, so a few
/// steps could otherwise take a great deal.
const MOST_RUNS: usize = 4 * crate::limits::CHOREOGRAPHY_STEPS;

/// Names a value. The lowest numbers are the inputs, which are computed from their numbers and not stored.
pub(super) type ValueId = u32;

#[derive(Clone)]
struct SymbolicValue {
    origins: Origins,
    /// The chunk's index within each of the blocks in `origins`.
    part: u32,
    /// Stands for the value's bits: it is equal for values that the same operations made.
    bits: u32,
    order: Order,
    rounded: bool,
}

pub(super) struct SymbolicValues {
    collective: Collective,
    ranks: u32,
    chunks: u32,
    leaves: ValueId,
    made: Vec<SymbolicValue>,
    /// The total number of runs in the origins of `made`.
    runs: usize,
    /// Maps the `bits` of two operands to those of their result. Rounding counts as an operation on one operand twice.
    operations: FxHashMap<[u32; 2], u32>,
}

/// The first origin in `some` that `others` lacks.
fn first_outside(some: &Origins, others: &Origins) -> Option<u32> {
    some.iter().find_map(|run| match others.get(others.partition_point(|other| other.end <= run.start)) {
        Some(other) if other.start <= run.start => (other.end < run.end).then_some(other.end),
        _ => Some(run.start),
    })
}

impl SymbolicValues {
    pub fn new(goal: &Goal) -> Self {
        let (ranks, chunks) = (goal.ranks as u32, goal.chunks as u32);
        let leaves = ranks * chunks * goal.blocks[0] as u32;
        let (made, operations) = Default::default();
        Self { collective: goal.collective, ranks, chunks, leaves, made, runs: 0, operations }
    }

    pub fn leaf(&self, chunk: Chunk) -> ValueId {
        let (block, part) = (chunk.slot.index / self.chunks, chunk.slot.index % self.chunks);
        (block * self.ranks + chunk.rank() as u32) * self.chunks + part
    }

    fn get(&self, id: ValueId) -> Cow<'_, SymbolicValue> {
        let (origin, part) = (id / self.chunks, id % self.chunks);
        match id.checked_sub(self.leaves) {
            Some(index) => Cow::Borrowed(&self.made[index as usize]),
            None => Cow::Owned(SymbolicValue {
                origins: smallvec![origin..origin + 1],
                part,
                bits: id,
                order: Order::Serial,
                rounded: false,
            }),
        }
    }

    fn name(&self, origin: u32, part: u32) -> Chunk {
        input((origin % self.ranks) as usize, (origin / self.ranks * self.chunks + part) as usize)
    }

    pub fn is_leaf(&self, id: ValueId) -> bool {
        matches!(&self.get(id).origins[..], [only] if only.len() == 1)
    }

    pub fn is_rounded(&self, id: ValueId) -> bool {
        self.get(id).rounded
    }

    pub fn order(&self, id: ValueId) -> Order {
        self.get(id).order
    }

    pub fn bits(&self, id: ValueId) -> u32 {
        self.get(id).bits
    }

    fn make(&mut self, mut operands: [u32; 2], value: SymbolicValue) -> ValueId {
        // Built-in operations commute bit for bit.
        operands.sort_unstable();
        let id = self.leaves + self.made.len() as ValueId;
        self.runs += value.origins.len();
        self.made.push(SymbolicValue { bits: *self.operations.entry(operands).or_insert(id), ..value });
        id
    }

    pub fn round(&mut self, id: ValueId) -> ValueId {
        let value = self.get(id).into_owned();
        if value.rounded { id } else { self.make([value.bits; 2], SymbolicValue { rounded: true, ..value }) }
    }

    /// The error says what is wrong with the right operand.
    pub fn reduce(&mut self, left: ValueId, right: ValueId) -> Result<ValueId, String> {
        if self.runs > MOST_RUNS {
            return Err("cannot be checked: the partial results so far are of too many scattered ranks".into());
        }
        let (a, b) = (self.get(left), self.get(right));
        let (a_first, b_first) = (a.origins[0].start, b.origins[0].start);
        // Only a custom collective's blocks are sure to be of one length.
        let same_block = a_first / self.ranks == b_first / self.ranks || self.collective == Collective::Custom;
        if a.part != b.part || !same_block {
            return Err(format!(
                "holds {}, which is reduced with {} of another place",
                self.name(b_first, b.part),
                self.name(a_first, a.part)
            ));
        }
        let mut runs: Origins = a.origins.iter().chain(&b.origins).cloned().collect();
        runs.sort_by_key(|run| run.start);
        if let Some(twice) =
            runs.windows(2).find(|pair| pair[1].start < pair[0].end).filter(|_| self.collective != Collective::Barrier)
        {
            return Err(format!("brings {} a second time", self.name(twice[1].start, a.part)));
        }
        let ascending = a.origins.last().is_some_and(|last| last.end <= b_first);
        let bracket = if self.is_leaf(right) { Order::Serial } else { Order::ByRank };
        let order = if ascending { a.order.min(b.order).min(bracket) } else { Order::Any };
        let (operands, value) =
            ([a.bits, b.bits], SymbolicValue { origins: coalesce(runs), part: a.part, bits: 0, order, rounded: false });
        Ok(self.make(operands, value))
    }

    /// An input in the value that is not among those expected.
    pub fn stray(&self, id: ValueId, expected: &Origins, part: usize) -> Option<Chunk> {
        let value = self.get(id);
        let stray =
            if value.part as usize == part { first_outside(&value.origins, expected)? } else { value.origins[0].start };
        Some(self.name(stray, value.part))
    }

    pub fn missing(&self, id: ValueId, expected: &Origins) -> Option<Chunk> {
        let value = self.get(id);
        Some(self.name(first_outside(expected, &value.origins)?, value.part))
    }
}
