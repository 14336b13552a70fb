//! Where chunks lie in a buffer, and how they are sliced for pipelining.

use std::ops::Range;

/// The choreography runs once per slice, on the same part of every chunk. All lengths are in elements.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    chunk: usize,
    /// This many chunks at the front have one element more.
    longer: usize,
    piece: usize,
    slices: usize,
}

impl Geometry {
    #[inline]
    pub fn new(output_len: usize, chunks: usize, most_per_piece: usize) -> Self {
        let (chunk, longer) = if chunks == 1 { (output_len, 0) } else { (output_len / chunks, output_len % chunks) };
        let longest = chunk + usize::from(longer > 0);
        let slices = if longest <= most_per_piece { 1 } else { longest.div_ceil(most_per_piece) };
        Self { chunk, longer, piece: longest.min(most_per_piece), slices }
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

    #[inline]
    pub fn range(&self, chunk: usize, slice: usize) -> Range<usize> {
        let start = chunk * self.chunk + chunk.min(self.longer);
        let len = self.chunk + usize::from(chunk < self.longer);
        start + (slice * self.piece).min(len)..start + ((slice + 1) * self.piece).min(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_tile_the_buffer() {
        for (len, chunks, most) in (0..70).flat_map(|len| (1..9).flat_map(move |n| (1..12).map(move |m| (len, n, m)))) {
            let geometry = Geometry::new(len, chunks, most);
            let pieces = (0..chunks).flat_map(|chunk| (0..geometry.slices()).map(move |s| geometry.range(chunk, s)));
            assert!(pieces.clone().all(|piece| piece.len() <= geometry.piece().min(most)));
            assert!(pieces.flatten().eq(0..len));
        }
    }
}
