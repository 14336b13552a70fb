//! Where a plan's chunks lie in a call's buffers.

use std::ops::Range;

use conga_core::DataType;
use conga_core::choreography::{Buffer, Geometry, Plan, Slot};
use conga_core::limits::CHANNELS;
use conga_kernels::Stage;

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

#[derive(Clone, Copy)]
pub(super) struct Layout {
    geometry: Geometry,
    /// The logarithm of the element size of each buffer.
    shifts: [u8; 3],
    /// Keeps every scratch chunk aligned.
    scratch_stride: usize,
    scratch_chunks: usize,
}

impl Layout {
    pub fn new(plan: &Plan, data_type: DataType, output_bytes: usize, piece_bytes: usize) -> Self {
        let [narrow, wide] = [data_type, data_type.accumulator()].map(|each| each.size().ilog2() as u8);
        let geometry = Geometry::new(output_bytes >> narrow, plan.chunks, piece_bytes >> narrow);
        let scratch_stride = (geometry.piece() << wide).next_multiple_of(256);
        Self { geometry, shifts: [narrow, narrow, wide], scratch_stride, scratch_chunks: plan.scratch_chunks }
    }

    #[inline]
    pub fn slices(&self) -> usize {
        self.geometry.slices()
    }

    #[inline]
    pub fn channels(&self) -> usize {
        self.slices().min(CHANNELS)
    }

    /// The most elements that a piece has.
    pub fn piece(&self) -> usize {
        self.geometry.piece()
    }

    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.channels() * self.scratch_chunks * self.scratch_stride
    }

    #[inline]
    pub fn shift(&self, buffer: Buffer) -> u8 {
        self.shifts[buffer as usize]
    }

    /// `scratch_lens` says how many elements each scratch chunk of the slice's channel holds.
    #[inline]
    pub fn region(&self, slot: Slot, slice: usize, scratch_lens: &[usize]) -> Region {
        let shift = self.shift(slot.buffer);
        let bytes = if slot.buffer == Buffer::Scratch {
            let start = (slice % CHANNELS * self.scratch_chunks + slot.index) * self.scratch_stride;
            start..start + (scratch_lens[slot.index] << shift)
        } else {
            let elements = self.geometry.range(slot.index, slice);
            elements.start << shift..elements.end << shift
        };
        Region { buffer: slot.buffer, bytes }
    }
}
