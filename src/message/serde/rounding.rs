//! Finds numbers that serde has rounded out of Conga's sight.
//!
//! For a flattened field or an untagged or internally tagged enum, serde first reads the data into a buffer of its own,
//! and later casts each number to the field's type. So the reader notes which numbers could be rounded, and then looks
//! at the decoded value. One that is no longer there, while its rounded form is, was rounded.

use std::collections::{HashMap, HashSet};

/// Equal for an integer and a float of the same value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Number {
    Whole(i128),
    /// The bits of any other `f64`.
    Other(u64),
}

impl Number {
    pub fn float(value: f64) -> Self {
        let is_whole = value.fract() == 0.0 && value.abs() < i128::MAX as f64;
        if is_whole { Self::Whole(value as i128) } else { Self::Other(value.to_bits()) }
    }

    /// As an `f32` and as an `f64`.
    fn rounded(self) -> [Self; 2] {
        match self {
            Self::Whole(value) => [f64::from(value as f32), value as f64],
            Self::Other(bits) => [f64::from(f64::from_bits(bits) as f32), f64::from_bits(bits)],
        }
        .map(Self::float)
    }
}

#[derive(Default)]
pub(super) struct Rounding {
    /// How often each number that an `f32` does not hold was read, and has not been found in the value.
    missing: HashMap<Number, usize>,
    floats: HashSet<Number>,
}

impl Rounding {
    /// The number was read before its type was known.
    pub fn read(&mut self, number: Number) {
        if number.rounded()[0] != number {
            *self.missing.entry(number).or_default() += 1;
        }
    }

    pub fn is_possible(&self) -> bool {
        !self.missing.is_empty()
    }

    /// The decoded value has this number.
    pub fn find(&mut self, number: Number, is_float: bool) {
        if let Some(count @ 1..) = self.missing.get_mut(&number) {
            *count -= 1;
        } else if is_float {
            self.floats.insert(number);
        }
    }

    /// Call it once all of the value's numbers have been found.
    pub fn has_happened(&self) -> bool {
        let is_rounded = |number: &Number| number.rounded().iter().any(|rounded| self.floats.contains(rounded));
        self.missing.iter().any(|(number, count)| *count > 0 && is_rounded(number))
    }
}
