//! A transfer's buffers, seen as one run of bytes.

use std::ops::Range;

use conga_core::{Error, Result};
use smallvec::SmallVec;

use crate::{Buffer, Operand};

/// Each buffer, and where in the run it ends.
#[derive(Default)]
pub struct Parts(SmallVec<[(Operand, usize); 1]>);

impl Parts {
    #[inline]
    pub fn new<B: Buffer>(buffers: impl IntoIterator<Item = B>) -> Result<Self> {
        let mut parts = Self::default();
        for buffer in buffers {
            let operand = Operand::new(buffer)?;
            if operand.ordinal().is_some() {
                return Err(Error::invalid("tagged sends and receives take host memory only"));
            }
            let end = parts.len() + operand.bytes();
            parts.0.push((operand, end));
        }
        Ok(parts)
    }

    #[inline]
    pub fn into_buffers<B: Buffer>(self) -> impl Iterator<Item = B> {
        self.0.into_iter().map(|(mut operand, _)| operand.take())
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.last().map_or(0, |(_, end)| *end)
    }

    pub(super) fn is_borrowed(&self) -> bool {
        self.0.iter().any(|(operand, _)| operand.borrowed)
    }

    /// The buffers that `range` touches, and the part of each.
    #[inline]
    fn within(&mut self, range: Range<usize>) -> impl Iterator<Item = (&mut Operand, Range<usize>)> {
        let first = self.0.partition_point(|(_, end)| *end <= range.start);
        self.0[first..].iter_mut().map_while(move |(operand, end)| {
            let start = *end - operand.bytes();
            (start < range.end).then(|| (operand, range.start.saturating_sub(start)..range.end.min(*end) - start))
        })
    }

    #[inline]
    pub(super) fn read(&mut self, range: Range<usize>) -> SmallVec<[&[u8]; 2]> {
        self.within(range).map(|(operand, part)| &operand.read()[part]).filter(|part| !part.is_empty()).collect()
    }

    /// Lets `fill` write each stretch of `range`, given its distance from the range's start.
    #[inline]
    pub(super) fn write(
        &mut self,
        range: Range<usize>,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        for (operand, part) in self.within(range).filter(|(_, part)| !part.is_empty()) {
            fill(done, &mut operand.host()[part.clone()])?;
            done += part.len();
        }
        Ok(())
    }
}
