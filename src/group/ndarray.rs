//! ndarray's views as parts of arrays.

use conga_core::memory::zeroed_vec;
use futures::FutureExt;
use futures::future::BoxFuture;
use ndarray::{ArrayRef, ArrayView, ArrayViewMut, Dimension};

use super::{Group, Section, Status, Unpacking};
use crate::{Element, Error, Result};

/// Sends and receives for ndarray's arrays and views, with the feature `ndarray`. Elements travel in the order of their
/// indices. As with a [`Section`], the program has the whole array while they do.
///
/// An owned `Array` is also a buffer for any call. Ranks then compare only how many elements there are, and the array
/// comes back in the standard layout.
///
/// ```
/// use conga::ArrayExt;
///
/// conga::local(2, async |rank| {
///     let (world, other) = (rank.world(), 1 - rank.id());
///     let mut matrix = ndarray::Array2::from_elem([4, 3], rank.id());
///     let incoming = matrix.column(0).recv(world, other, 7);
///     let sent = matrix.column(2).send(world, other, 7);
///     matrix.column_mut(0).finish(incoming).await?;
///     assert_eq!(matrix[[3, 0]], other);
///     sent.await
/// })
/// .unwrap();
/// ```
pub trait ArrayExt<T: Element> {
    /// Packs the elements now, and [sends](Group::send) them.
    ///
    /// # Cancel safety
    /// As for [`Group::send`].
    fn send(&self, group: &Group, to: usize, tag: u64) -> BoxFuture<'static, Result<()>>;

    /// Begins to [receive](Group::recv) as many elements as this has.
    fn recv(&self, group: &Group, from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Unpacking<T>;

    /// Waits for a receive that was begun for as many elements, and writes them here. Those beyond a shorter send stay
    /// as they were.
    ///
    /// # Cancel safety
    /// As for [`Unpacking::finish`].
    fn finish(&mut self, receive: Unpacking<T>) -> impl Future<Output = Result<Status>> + Send;
}

impl<T: Element, D: Dimension> ArrayExt<T> for ArrayRef<T, D> {
    fn send(&self, group: &Group, to: usize, tag: u64) -> BoxFuture<'static, Result<()>> {
        let sent = pack(self).map(|packed| group.send(packed, to, tag));
        async { sent?.await.map(drop) }.boxed()
    }

    fn recv(&self, group: &Group, from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Unpacking<T> {
        Section::from(0..self.len()).recv(group, from, tag)
    }

    async fn finish(&mut self, receive: Unpacking<T>) -> Result<Status> {
        let (room, len) = (receive.section.len(), self.len());
        if room != len {
            return Err(Error::invalid(format!("a receive of {room} elements cannot finish in a view of {len}")));
        }
        let (mut packed, status) = receive.received?.await?;
        if status.len * status.data_type.size() < size_of_val(&packed[..]) {
            packed = status.overlay(&packed, pack(self)?);
        }
        self.assign(&ArrayView::from_shape(self.raw_dim(), &packed).expect("they are as many"));
        Ok(status)
    }
}

fn pack<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Vec<T>> {
    let mut packed = zeroed_vec(array.len())?;
    ArrayViewMut::from_shape(array.raw_dim(), &mut packed).expect("they are as many").assign(array);
    Ok(packed)
}
