//! Where chunks lie in a buffer, and how they are sliced for pipelining.

use std::ops::Range;
use std::sync::Arc;

/// The lengths of a buffer's blocks, in elements.
#[derive(Clone, Debug)]
pub enum Blocks {
    Even(usize),
    /// Where each begins, and where the last ends.
    Varied(Arc<[usize]>),
}

impl Blocks {
    /// `None` if the total overflows.
    pub fn varied(counts: &[usize]) -> Option<Self> {
        let mut starts = vec![0usize];
        for count in counts {
            starts.push(starts[starts.len() - 1].checked_add(*count)?);
        }
        Some(Self::Varied(starts.into()))
    }

    #[inline]
    pub fn range(&self, block: usize) -> Range<usize> {
        match self {
            Self::Even(len) => block * len..(block + 1) * len,
            Self::Varied(starts) => starts[block]..starts[block + 1],
        }
    }
}

/// The choreography runs once per slice, on the same part of every chunk. All lengths are in elements.
#[derive(Clone, Debug)]
pub struct Geometry {
    /// The blocks of the input and of the output.
    blocks: [Blocks; 2],
    chunks: usize,
    piece: usize,
    slices: usize,
}

impl Geometry {
    /// `longest` is the length of the longest block on any rank.
    #[inline]
    pub fn new(blocks: [Blocks; 2], longest: usize, chunks: usize, most_per_piece: usize) -> Self {
        let longest = if chunks == 1 { longest } else { longest.div_ceil(chunks) };
        let slices = if longest <= most_per_piece { 1 } else { longest.div_ceil(most_per_piece) };
        Self { blocks, chunks, piece: longest.min(most_per_piece), slices }
    }

    #[inline]
    pub fn slices(&self) -> usize {
        self.slices
    }

    /// The length of the longest piece.
    #[inline]
    pub fn piece(&self) -> usize {
        self.piece
    }

    /// `side` is 0 for the input and 1 for the output.
    #[inline]
    pub fn block_len(&self, side: usize, block: usize) -> usize {
        self.blocks[side].range(block).len()
    }

    #[inline]
    pub fn range(&self, side: usize, chunk: usize, slice: usize) -> Range<usize> {
        let Range { start, end } = if self.chunks == 1 {
            self.blocks[side].range(chunk)
        } else {
            let (block, part) = (self.blocks[side].range(chunk / self.chunks), chunk % self.chunks);
            let (len, longer) = (block.len() / self.chunks, block.len() % self.chunks);
            let start = block.start + part * len + part.min(longer);
            start..start + len + usize::from(part < longer)
        };
        end.min(start + slice * self.piece)..end.min(start + (slice + 1) * self.piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_tile_the_buffer() {
        for (len, chunks, most) in (0..70).flat_map(|len| (1..9).flat_map(move |n| (1..12).map(move |m| (len, n, m)))) {
            let varied = Blocks::varied(&[len / 3, 0, len]).unwrap();
            let geometry = &Geometry::new([Blocks::Even(len), varied], len, chunks, most);
            for (side, total) in [(0, 3 * len), (1, len + len / 3)] {
                let pieces = (0..3 * chunks)
                    .flat_map(|chunk| (0..geometry.slices()).map(move |s| geometry.range(side, chunk, s)));
                assert!(pieces.clone().all(|piece| piece.len() <= geometry.piece().min(most)));
                assert!(pieces.flatten().eq(0..total));
            }
        }
    }
}
