//! Operations that reductions apply.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use conga_actors::collective::OwnOp;
use conga_core::choreography::Order;
use conga_core::digest;
use conga_kernels::device::Kernel;

use crate::{DataType, Element, Error, ReduceOp, Result};

/// An operation as a call needs it.
pub struct Reducer {
    pub(crate) op: ReduceOp,
    /// A function to use in place of the built-in kernels, with a digest by which ranks compare it.
    pub(crate) own: Option<(Arc<OwnOp>, u64)>,
    pub(crate) order: Order,
    /// Whether the result is the same in any order.
    pub(crate) exact: bool,
}

/// Not exported, so that no other crate implements [`Operator`].
pub trait Sealed {}

/// What reduces elements of type `T`: a [`ReduceOp`] or a [`UserOp`]. It is sealed.
pub trait Operator<T: Element>: Sealed + Send + 'static {
    #[doc(hidden)]
    fn reducer(self) -> Result<Reducer>;
}

impl Sealed for ReduceOp {}

impl<T> Sealed for UserOp<T> {}

impl<T: Element> Operator<T> for ReduceOp {
    #[inline]
    fn reducer(self) -> Result<Reducer> {
        let picks = matches!(self, Self::Min | Self::Max);
        let own = match T::LOCATED {
            Some(folds) if picks => {
                let (data_type, max) = (T::DATA_TYPE, self == Self::Max);
                let kernel = Some(Kernel::Located { data_type, max });
                Some((Arc::new(OwnOp { on_host: Arc::new(folds[usize::from(max)]), kernel }), 0))
            }
            Some(_) => {
                return Err(Error::invalid(format!("{self} is not defined on located numbers; min and max are")));
            }
            None if self.supports(T::DATA_TYPE) => None,
            None if T::DATA_TYPE == DataType::Struct => {
                return Err(Error::invalid(format!("{self} is not defined on structs; a `UserOp` can combine them")));
            }
            None => return Err(Error::invalid(format!("{self} is not defined on {}", T::DATA_TYPE))),
        };
        Ok(Reducer { op: self, own, order: Order::Any, exact: picks || !T::DATA_TYPE.is_float() })
    }
}

/// An operation of your own. It must be associative, and is applied in rank order unless it is
/// declared [`commutative`](Self::commutative).
///
/// ```
/// // Composes the maps x ↦ a·x + b.
/// let compose = conga::UserOp::new("compose", |[a, b]: &mut [i64; 2], &[c, d]| (*a, *b) = (*a * c, *b * c + d));
/// let maps = conga::local(3, async move |rank| {
///     rank.world().all_reduce(vec![[2, rank.id() as i64]], compose.clone()).await
/// })?;
/// assert_eq!(maps[0], [[8, 4]]);
/// # Ok::<(), conga::Error>(())
/// ```
pub struct UserOp<T> {
    name: Arc<str>,
    fold: Arc<OwnOp>,
    order: Order,
    element: PhantomData<fn(T)>,
}

impl<T: Element> UserOp<T> {
    /// `combine` replaces the total of lower ranks with that total and the next value. Ranks tell by `name` that
    /// they mean the same operation.
    ///
    /// It runs inside Conga, so it must not call Conga. If it panics, the call fails on every rank.
    pub fn new(name: &str, combine: impl Fn(&mut T, &T) + Send + Sync + 'static) -> Self {
        let fold = move |totals: &mut [u8], next: &[u8]| {
            let pairs = bytemuck::cast_slice_mut(totals).iter_mut().zip(bytemuck::cast_slice(next));
            pairs.for_each(|(total, next)| combine(total, next));
        };
        let fold = Arc::new(OwnOp { on_host: Arc::new(fold), kernel: None });
        Self { name: name.into(), fold, order: Order::ByRank, element: PhantomData }
    }

    /// Lets it take GPU memory, which is otherwise refused. `entry` names a kernel in `ptx` that does what `combine`
    /// does, and is launched with a thread for each element, in one dimension:
    ///
    /// ```c
    /// extern "C" __global__ void entry(T *totals, const T *next, unsigned long long len) {
    ///     unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    ///     if (i < len) totals[i] = combine(totals[i], next[i]);
    /// }
    /// ```
    ///
    /// If the driver cannot load it, the call fails on every rank.
    ///
    /// # Safety
    /// The kernel takes those three arguments, writes only `totals[..len]`, and reads only that and `next[..len]`.
    #[must_use]
    pub unsafe fn with_kernel(self, ptx: &str, entry: &str) -> Self {
        // SAFETY: the caller promises the same.
        let kernel = Some(unsafe { Kernel::users(ptx, entry, size_of::<T>()) });
        Self { fold: Arc::new(OwnOp { kernel, on_host: self.fold.on_host.clone() }), ..self }
    }

    /// Promises that the order of the operands does not matter, which allows every algorithm.
    #[must_use]
    pub fn commutative(self) -> Self {
        Self { order: Order::Any, ..self }
    }
}

impl<T: Element> Operator<T> for UserOp<T> {
    fn reducer(self) -> Result<Reducer> {
        let digest = digest([self.name.as_bytes(), &[self.order as u8]]);
        Ok(Reducer { op: ReduceOp::Sum, own: Some((self.fold, digest)), order: self.order, exact: false })
    }
}

impl<T> Clone for UserOp<T> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), fold: self.fold.clone(), ..*self }
    }
}

impl<T> fmt::Debug for UserOp<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UserOp").field(&self.name).finish()
    }
}
