//! Numbers that remember where they are from.

use std::marker::PhantomData;

use super::{ByteFold, DataType, Element, Sealed};

/// A number and where it is from. [`Min`](crate::ReduceOp::Min) and [`Max`](crate::ReduceOp::Max) keep the
/// winner's location, or the lowest of equal numbers'. A NaN always wins, and −0 is below +0.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Located<T>([u64; 2], PhantomData<T>);

impl<T: Element + PartialOrd> Located<T> {
    /// `location` is any number, such as a rank or an index.
    pub fn new(value: T, location: u64) -> Self {
        const {
            let is_single = size_of::<T>() == T::DATA_TYPE.size() && !matches!(T::DATA_TYPE, DataType::Struct);
            assert!(is_single, "only a single number has a location");
        }
        let mut words = [0, location];
        bytemuck::bytes_of_mut(&mut words)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self(words, PhantomData)
    }

    /// The number.
    pub fn value(self) -> T {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&self.0)[..size_of::<T>()])
    }

    /// Where it is from.
    pub fn location(self) -> u64 {
        self.0[1]
    }

    fn fold<const MAX: bool>(totals: &mut [u8], next: &[u8]) {
        for (total, next) in
            bytemuck::cast_slice_mut::<_, Self>(totals).iter_mut().zip(bytemuck::cast_slice::<_, Self>(next))
        {
            let is_nan = |each: &Self| each.value().partial_cmp(&each.value()).is_none();
            // Equal numbers differ in their bits only as zeros, of which −0 has a bit set.
            let by_value = next.value().partial_cmp(&total.value()).map(|order| order.then(total.0[0].cmp(&next.0[0])));
            let order = by_value
                .map_or_else(|| is_nan(total).cmp(&is_nan(next)), |order| if MAX { order.reverse() } else { order });
            if order.then((next.0[1], next.0[0]).cmp(&(total.0[1], total.0[0]))).is_lt() {
                *total = *next;
            }
        }
    }
}

impl<T: Element + PartialOrd> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value(), self.location()) == (other.value(), other.location())
    }
}

impl<T: Element + PartialOrd> std::fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.location())
    }
}

impl<T> Sealed for Located<T> {}

impl<T: Element + PartialOrd> Element for Located<T> {
    const DATA_TYPE: DataType = T::DATA_TYPE;
    const LOCATED: Option<[ByteFold; 2]> = Some([Self::fold::<false>, Self::fold::<true>]);
}
