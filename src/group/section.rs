//! Parts of arrays.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use conga_core::memory::zeroed_vec;
use futures::FutureExt;
use futures::future::BoxFuture;
use smallvec::SmallVec;

use super::{Group, Status};
use crate::{Element, Error, Result};

/// Some of an array's places, in an order: a column, a face of a grid, or blocks at displacements. It borrows nothing,
/// so the program goes on using the array while the section travels.
///
/// A range converts into a section, and sections or ranges collect into one.
///
/// ```
/// use conga::Section;
///
/// let matrix = [0, 1, 2, 10, 11, 12];
/// assert_eq!(Section::subarray([2, 3], [0..2, 1..2])?.pack(&matrix)?, [1, 11]);
/// assert_eq!(Section::from_iter([4..6, 0..1]).pack(&matrix)?, [11, 12, 0]);
/// # Ok::<(), conga::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Section {
    patterns: Arc<[Pattern]>,
    len: usize,
    /// One past its last place.
    extent: usize,
}

/// Runs of `run` consecutive places, repeated along each axis from `start`. It is never empty.
#[derive(Clone, Debug)]
struct Pattern {
    start: usize,
    run: usize,
    /// Outermost first.
    axes: SmallVec<[Axis; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    count: usize,
    stride: usize,
}

impl Pattern {
    fn len(&self) -> usize {
        self.axes.iter().fold(self.run, |len, axis| axis.count.saturating_mul(len))
    }

    /// Whether the other's runs lie between its own, as those of opposite faces do.
    fn interleaves(&self, other: &Self) -> bool {
        let apart = self.start.abs_diff(other.start);
        (self.run, &self.axes) == (other.run, &other.axes)
            && self.axes.last().is_some_and(|axis| (self.run..=axis.stride.saturating_sub(self.run)).contains(&apart))
    }

    /// Calls `visit` with the start of each line along the innermost axis, and that axis.
    fn each_line(start: usize, axes: &[Axis], visit: &mut impl FnMut(usize, Axis)) {
        match axes {
            [] => visit(start, Axis { count: 1, stride: 0 }),
            [innermost] => visit(start, *innermost),
            [outer, inner @ ..] => {
                for index in 0..outer.count {
                    Self::each_line(start + index * outer.stride, inner, visit);
                }
            }
        }
    }
}

impl Section {
    /// `count` runs of `len` places. The first begins at `start`, and each other `stride` after the one before.
    pub fn strided(start: usize, len: usize, stride: usize, count: usize) -> Self {
        Self::of(start, [Axis { count, stride }, Axis { count: len, stride: 1 }])
    }

    /// The box `ranges` of an array of `shape`, whose last index varies fastest.
    pub fn subarray<const N: usize>(shape: [usize; N], ranges: [Range<usize>; N]) -> Result<Self> {
        if ranges.iter().zip(shape).any(|(range, len)| range.start > range.end || range.end > len) {
            return Err(Error::invalid(format!("an array of shape {shape:?} has no subarray {ranges:?}")));
        }
        let (mut axes, mut start, mut stride) = ([Axis { count: 0, stride: 0 }; N], 0usize, 1usize);
        for ((axis, range), len) in axes.iter_mut().zip(ranges).zip(shape).rev() {
            (*axis, start) =
                (Axis { count: range.len(), stride }, start.saturating_add(range.start.saturating_mul(stride)));
            stride = stride.saturating_mul(len);
        }
        Ok(Self::of(start, axes))
    }

    /// Sizes that overflow saturate, so `check` refuses the section for any array.
    fn of(start: usize, axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut axes: SmallVec<[Axis; 2]> = axes.into_iter().filter(|axis| axis.count != 1).collect();
        let len = axes.iter().fold(1, |len, axis| axis.count.saturating_mul(len));
        if len == 0 {
            return Self::default();
        }
        let last =
            axes.iter().fold(start, |last, axis| last.saturating_add(axis.stride.saturating_mul(axis.count - 1)));
        let mut run = 1;
        while let Some(&Axis { count, .. }) = axes.last().filter(|axis| axis.stride == run) {
            run = count.saturating_mul(run);
            axes.pop();
        }
        Self { patterns: [Pattern { start, run, axes }].into(), len, extent: last.saturating_add(1) }
    }

    /// How many places it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn check<T>(&self, array: &[T]) -> Result<()> {
        match self.extent <= array.len() {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "a section needs an array of {} elements, but this one holds {}",
                self.extent,
                array.len()
            ))),
        }
    }

    /// Copies its elements out of `array`, as the input of any call.
    pub fn pack<T: Element>(&self, array: &[T]) -> Result<Vec<T>> {
        self.check(array)?;
        let mut packed = zeroed_vec(self.len)?;
        self.pack_into(array, &mut packed);
        Ok(packed)
    }

    /// Calls `visit` for each line of runs, with its packed range, its start in the array, and its runs' length and
    /// stride. Two patterns that interleave are walked together, so that their pages and cache lines are fetched once.
    fn each_line(&self, mut visit: impl FnMut(Range<usize>, usize, usize, usize)) {
        let mut done = 0usize;
        for patterns in self.patterns.chunk_by(Pattern::interleaves).flat_map(|alike| alike.chunks(2)) {
            let (Pattern { run, axes, .. }, len) = (&patterns[0], patterns[0].len());
            Pattern::each_line(0, axes, &mut |offset, Axis { count, stride }| {
                let line = run.saturating_mul(count);
                for (pattern, at) in patterns.iter().zip([done, done.saturating_add(len)]) {
                    visit(at..at.saturating_add(line), pattern.start + offset, *run, stride);
                }
                done = done.saturating_add(line);
            });
            done = done.saturating_add(len * (patterns.len() - 1));
        }
    }

    pub(super) fn pack_into<T: Copy>(&self, array: &[T], packed: &mut [T]) {
        self.each_line(|line, start, run, stride| {
            let (line, array) = (&mut packed[line], &array[start..]);
            if run == 1 {
                return line.iter_mut().enumerate().for_each(|(index, into)| *into = array[index * stride]);
            }
            for (index, into) in line.chunks_exact_mut(run).enumerate() {
                into.copy_from_slice(&array[index * stride..][..run]);
            }
        });
    }

    /// Copies `packed` to its first places in `array`. If this fails, the array is as it was.
    pub fn unpack<T: Element>(&self, packed: &[T], array: &mut [T]) -> Result<()> {
        self.check(array)?;
        if packed.len() > self.len {
            return Err(Error::invalid(format!("{} elements do not fit a section of {}", packed.len(), self.len)));
        }
        self.each_line(|line, start, run, stride| {
            let line = &packed[line.start.min(packed.len())..line.end.min(packed.len())];
            let array = &mut array[start..];
            if run == 1 {
                return line.iter().enumerate().for_each(|(index, from)| array[index * stride] = *from);
            }
            for (index, from) in line.chunks(run).enumerate() {
                array[index * stride..][..from.len()].copy_from_slice(from);
            }
        });
        Ok(())
    }

    /// Packs its part of `array` now, and [sends](Group::send) that.
    ///
    /// # Cancel safety
    /// As for [`Group::send`].
    pub fn send<T: Element>(
        &self,
        group: &Group,
        array: &[T],
        to: usize,
        tag: u64,
    ) -> impl Future<Output = Result<()>> + Send + use<T> {
        let sent = self.pack(array).map(|packed| group.send(packed, to, tag));
        async { sent?.await.map(drop) }
    }

    /// Begins to [receive](Group::recv) into its places of an array that is named later.
    pub fn recv<T: Element>(
        &self,
        group: &Group,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
    ) -> Unpacking<T> {
        let received = zeroed_vec(self.len).map(|room| group.recv(room, from.into(), tag.into()).boxed());
        Unpacking { section: self.clone(), received }
    }
}

impl From<Range<usize>> for Section {
    fn from(range: Range<usize>) -> Self {
        Self::strided(range.start, range.len(), 0, 1)
    }
}

impl<S: Into<Section>> FromIterator<S> for Section {
    fn from_iter<I: IntoIterator<Item = S>>(sections: I) -> Self {
        let (mut patterns, mut len, mut extent) = (Vec::new(), 0, 0);
        for section in sections.into_iter().map(S::into) {
            patterns.extend_from_slice(&section.patterns);
            (len, extent) = (section.len.saturating_add(len), section.extent.max(extent));
        }
        Self { patterns: patterns.into(), len, extent }
    }
}

/// A receive into a [`Section`] that has begun. Dropping it leaves the send for a later receive.
#[must_use = "dropping it cancels the receive"]
pub struct Unpacking<T> {
    pub(super) section: Section,
    pub(super) received: Result<Received<T>>,
}

type Received<T> = BoxFuture<'static, Result<(Vec<T>, Status)>>;

impl<T: Element> Unpacking<T> {
    /// Waits for the send, and unpacks it into `array`. Places beyond a shorter send stay as they were.
    ///
    /// # Cancel safety
    /// Dropping the future leaves the array as it was, and the send for a later receive.
    pub async fn finish(self, array: &mut [T]) -> Result<Status> {
        self.section.check(array)?;
        let (packed, status) = self.received?.await?;
        if !(status.len * status.data_type.size()).is_multiple_of(size_of::<T>()) {
            // The send ended inside an element, whose other numbers stay.
            return self.section.unpack(&status.overlay(&packed, self.section.pack(array)?), array).map(|()| status);
        }
        self.section.unpack(&packed[..status.count::<T>()], array).map(|()| status)
    }
}

impl Status {
    /// Writes as much of `received` over `old` as was sent.
    pub(super) fn overlay<T: Element>(&self, received: &[T], mut old: Vec<T>) -> Vec<T> {
        let bytes = self.len * self.data_type.size();
        bytemuck::cast_slice_mut::<_, u8>(&mut old)[..bytes].copy_from_slice(&bytemuck::cast_slice(received)[..bytes]);
        old
    }
}

impl<T> fmt::Debug for Unpacking<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Unpacking").field(&self.section).finish()
    }
}
