//! Seeded folds with awkward lengths and special values, for checking one kernel against another.

use std::fmt;

use conga_core::{DataType, ReduceOp};
use fastrand::Rng;

use crate::{Reduction, Stage, cpu};

/// Bytes that are aligned for any element.
#[derive(Clone, Debug)]
pub struct Values {
    words: Vec<u64>,
    len: usize,
}

impl Values {
    /// A third each of any bits, numbers of like size, and zeros, infinities, NaNs, subnormals and extremes.
    pub fn random(random: &mut Rng, data_type: DataType, count: usize) -> Self {
        let (len, data_type) = (count * data_type.size(), data_type.component());
        let size = data_type.size();
        let sign = 1u64 << (8 * size - 1);
        let (one, infinity): (u64, u64) = match data_type {
            DataType::E4m3 => (0x38, 0x7e),
            DataType::E5m2 => (0x3c, 0x7c),
            DataType::F16 => (0x3c00, 0x7c00),
            DataType::Bf16 => (0x3f80, 0x7f80),
            DataType::F32 => (0x3f80 << 16, 0x7f80 << 16),
            DataType::F64 => (0x3ff0 << 48, 0x7ff0 << 48),
            _ => (1, sign - 2),
        };
        let special = [0, 1, one, infinity - 1, infinity, infinity + 1, sign - 1];
        let mut values = Self { words: vec![0; len.div_ceil(8)], len };
        for element in values.bytes_mut().chunks_mut(size) {
            let bits = match random.u8(..3) {
                0 => random.u64(..),
                1 => one + random.u64(..sign >> 5),
                _ => special[random.usize(..special.len())],
            };
            element.copy_from_slice(&(bits ^ if random.bool() { sign } else { 0 }).to_le_bytes()[..size]);
        }
        values
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}

#[derive(Debug)]
pub struct Case {
    pub reduction: Reduction,
    pub len: usize,
    /// `None` stands for the destination.
    pub sources: Vec<Option<(Values, Stage)>>,
    /// The destination before the fold.
    pub before: Values,
    pub stage: Stage,
}

impl Case {
    /// `each` cases for every type and every operation on it.
    pub fn all(seed: u64, each: usize) -> impl Iterator<Item = Self> {
        let mut random = Rng::with_seed(seed);
        let pairs = DataType::ALL.iter().flat_map(|data_type| ReduceOp::ALL.iter().map(|op| (*data_type, *op)));
        let pairs = pairs.filter(|(data_type, op)| op.supports(*data_type));
        pairs.flat_map(move |pair| std::iter::repeat_n(pair, each)).map(move |(t, op)| Self::random(&mut random, t, op))
    }

    fn random(random: &mut Rng, data_type: DataType, op: ReduceOp) -> Self {
        let most = [20, 100, 3000][random.usize(..3)];
        let len = random.usize(1..most);
        let operand = |random: &mut Rng| match random.bool() {
            true => (Values::random(random, data_type, len), Stage::Final),
            false => (Values::random(random, data_type.accumulator(), len), Stage::Partial),
        };
        let count = [1, 2, 2, 2, 3, 4, 7, 16][random.usize(..8)];
        let in_place = random.usize(..2 * count);
        let sources = (0..count).map(|index| (index != in_place).then(|| operand(random))).collect();
        let (before, stage) = operand(random);
        Self { reduction: Reduction { data_type, op, ranks: random.u32(1..300) }, len, sources, before, stage }
    }

    pub fn cpu_sources(&self) -> Vec<cpu::Source<'_>> {
        let sources = self.sources.iter().map(|source| match source {
            Some((values, stage)) => cpu::Source::Bytes(values.bytes(), *stage),
            None => cpu::Source::Destination,
        });
        sources.collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Reduction { data_type, op, .. } = self.reduction;
        write!(f, "{op} of {} sources of {} × {data_type}", self.sources.len(), self.len)
    }
}
