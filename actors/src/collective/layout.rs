//! Where a plan's chunks lie in a call's buffers.

use std::ops::Range;

use conga_core::DataType;
use conga_core::choreography::{Buffer, Fold, Geometry, Plan, Slot, Source};
use conga_core::limits::{CHANNELS, FAR_CHANNELS, LEAST_FAR_SLICES};
use conga_kernels::Stage;

use super::Request;

/// Bytes in one of the call's buffers.
#[derive(Clone, Debug)]
pub(super) struct Region {
    pub buffer: Buffer,
    pub bytes: Range<usize>,
}

#[inline]
pub(super) fn stage(buffer: Buffer) -> Stage {
    if buffer == Buffer::Scratch { Stage::Partial } else { Stage::Final }
}

pub(super) struct Layout {
    geometry: Geometry,
    /// The element size of each buffer.
    sizes: [usize; 3],
    /// The distance between scratch chunks, which is rounded up to keep them aligned.
    scratch_stride: usize,
    scratch_chunks: usize,
    is_by_pair: bool,
    /// Slice `n` and slice `n + stride` use the same channel. It is the same on every rank.
    pub stride: usize,
    /// The most slices that this rank may have under way, which is as many as it has scratch for.
    pub width: usize,
    /// The channel of the first slice. It is set only if the call may be pipelined with others.
    pub first_channel: Option<usize>,
}

impl Layout {
    /// `reduced` is the element type if a built-in kernel reduces it. Scratch then holds that type's accumulator, such
    /// as f32 for f16.
    #[inline]
    pub fn new(plan: &Plan, request: &Request, reduced: Option<DataType>, piece_bytes: usize) -> Self {
        let narrow = request.element_bytes;
        let wide = reduced.map_or(narrow, |each| narrow / each.size() * each.accumulator().size());
        // A piece of partial results has at most twice the bytes of any other.
        let counted = narrow.max(wide / 2);
        let most = if request.longest * counted <= piece_bytes { usize::MAX } else { (piece_bytes / counted).max(1) };
        let geometry = Geometry::new(request.blocks.clone(), request.longest, plan.chunks, most);
        let scratch_stride = (geometry.piece() * wide).next_multiple_of(64);
        let (sizes, is_by_pair) = ([narrow, narrow, wide], request.is_by_pair);
        Self {
            geometry,
            sizes,
            scratch_stride,
            scratch_chunks: plan.scratch_chunks,
            is_by_pair,
            stride: CHANNELS,
            width: CHANNELS,
            first_channel: None,
        }
    }

    /// Lets a call between hosts have more slices under way, as many as `bytes` allow. Each slice counts for its
    /// scratch or for the pieces that it sends at once, whichever is larger.
    pub fn widen(&mut self, plan: &Plan, bytes: usize) {
        let first_sends = plan.sends.iter().take_while(|send| send.after_folds == 0).count();
        let slices = bytes / (self.scratch_stride * first_sends.max(self.scratch_chunks)).max(1);
        (self.stride, self.width) = (FAR_CHANNELS, 1 << slices.clamp(LEAST_FAR_SLICES, FAR_CHANNELS).ilog2());
    }

    /// Starts call `number` on the channel after the last that an equal call before it would have used.
    ///
    /// That depends on this call alone. So ranks that disagreed on an earlier call still agree on this one's channels,
    /// and cannot take one slice for another.
    pub fn stagger(&mut self, number: u64) {
        self.first_channel = Some((number % FAR_CHANNELS as u64) as usize * self.channels() % FAR_CHANNELS);
    }

    /// What a piece for this slot adds to the count in its signature. In an all-to-all by pairs it is the block's
    /// length, which the receiver checks.
    #[inline]
    pub fn pair_count(&self, slot: Slot) -> u64 {
        if self.is_by_pair { self.geometry.block_len(slot.buffer as usize, slot.index as usize) as u64 } else { 0 }
    }

    /// Whether this slice has no piece for the slot. In an all-to-all by pairs, the other rank may not run that slice
    /// at all.
    #[inline]
    pub fn skips(&self, slot: Slot, slice: usize) -> bool {
        self.is_by_pair && slice > 0 && self.len(slot, slice, &[]) == 0
    }

    #[inline]
    pub fn slices(&self) -> usize {
        self.geometry.slices()
    }

    #[inline]
    pub fn channels(&self) -> usize {
        self.slices().min(self.stride)
    }

    /// The most elements that a piece has.
    pub fn piece(&self) -> usize {
        self.geometry.piece()
    }

    /// The size of a chunk of memory that holds any piece, and leaves the next chunk aligned.
    pub fn chunk_bytes(&self) -> usize {
        self.scratch_stride
    }

    pub fn piece_bytes(&self) -> usize {
        self.piece() * self.sizes[0]
    }

    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.slices().min(self.width) * self.scratch_chunks * self.scratch_stride
    }

    #[inline]
    pub fn element_bytes(&self, buffer: Buffer) -> usize {
        self.sizes[buffer as usize]
    }

    /// `scratch_lens` says how many elements each scratch chunk of the slice's channel holds.
    #[inline]
    pub fn len(&self, slot: Slot, slice: usize, scratch_lens: &[usize]) -> usize {
        match slot.buffer {
            Buffer::Scratch => scratch_lens[slot.index as usize],
            side => self.geometry.range(side as usize, slot.index as usize, slice).len(),
        }
    }

    /// The length of a fold in the first slice, if it follows from this rank's own chunks. If the fold writes a scratch
    /// chunk, that is noted in `scratch_lens`.
    pub fn fold_len(&self, fold: &Fold, scratch_lens: &mut [usize]) -> Option<usize> {
        let sources = fold.sources.iter().filter_map(|source| match source {
            Source::Local(slot) => Some(*slot),
            Source::Peer { .. } => None,
        });
        let fixed = Some(fold.into).filter(|into| into.buffer != Buffer::Scratch);
        let mut lens = sources.chain(fixed).map(|slot| self.len(slot, 0, scratch_lens));
        let len = lens.next().filter(|first| lens.all(|len| len == *first))?;
        if fixed.is_none() {
            scratch_lens[fold.into.index as usize] = len;
        }
        Some(len)
    }

    #[inline]
    pub fn region(&self, slot: Slot, slice: usize, scratch_lens: &[usize]) -> Region {
        let (size, index) = (self.element_bytes(slot.buffer), slot.index as usize);
        let bytes = if slot.buffer == Buffer::Scratch {
            let start = ((slice & (self.width - 1)) * self.scratch_chunks + index) * self.scratch_stride;
            start..start + scratch_lens[index] * size
        } else {
            let elements = self.geometry.range(slot.buffer as usize, index, slice);
            elements.start * size..elements.end * size
        };
        Region { buffer: slot.buffer, bytes }
    }
}
