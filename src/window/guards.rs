//! Locks on one rank's part of a locked window.

use std::fmt;
use std::ops::Deref;

use conga_actors::window::Held;

use super::{Access, GlobalPtr, Operation};
use crate::{Buffer, Element, Result};

/// An exclusive lock on one rank's part. It derefs to the operations, for pointers into that part. If several threads
/// share it, their operations race as in an atomic window.
///
/// Dropping it releases the lock, once its operations have been applied. It is the only way to the elements:
///
/// ```compile_fail
/// # conga::local(1, async |rank| {
/// let window = rank.world().window::<u64>("counts", 8).locked().open()?;
/// window.put(window.local(), &[1]).await
/// # });
/// ```
///
/// And no operation can begin while it lends a slice:
///
/// ```compile_fail
/// # conga::local(1, async |rank| {
/// let window = rank.world().window::<u64>("counts", 8).locked().open()?;
/// let mut guard = window.lock(0).await?;
/// let counts = guard.slice_mut().await?;
/// guard.put(window.local(), &[1]).await?;
/// Ok(counts[0])
/// # });
/// ```
#[must_use = "dropping a guard releases its lock"]
pub struct ExclusiveGuard<T> {
    pub(super) held: Held,
    pub(super) access: Access<T>,
}

/// A lock on one rank's part that other readers share. Dropping it releases the lock, once its gets have been applied.
#[must_use = "dropping a guard releases its lock"]
pub struct SharedGuard<T> {
    pub(super) held: Held,
    pub(super) access: Access<T>,
}

impl<T: Element> ExclusiveGuard<T> {
    /// The rank that died holding this lock, and may have left the elements half changed. Later guards are not told.
    pub fn abandoned_by(&self) -> Option<usize> {
        self.held.abandoned_by
    }

    /// The elements, if they are this rank's and in host memory. It waits for this rank's operations on them.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn slice_mut(&mut self) -> Result<&mut [T]> {
        let elements = self.held.idle_elements().await?;
        // SAFETY: every access to a locked window goes through a guard, and this is the only one for the part. Its own
        // operations have been applied, and none can begin while it is borrowed.
        Ok(bytemuck::cast_slice_mut(unsafe { &mut *elements }))
    }
}

impl<T: Element> SharedGuard<T> {
    /// The rank that died holding this lock, unless an exclusive guard has been told since.
    pub fn abandoned_by(&self) -> Option<usize> {
        self.held.abandoned_by
    }

    /// The elements, if they are this rank's and in host memory.
    pub fn slice(&self) -> Result<&[T]> {
        let elements = self.held.elements()?;
        // SAFETY: only an exclusive guard writes, and it keeps the lock until its operations have been applied.
        Ok(bytemuck::cast_slice(unsafe { &*elements }))
    }

    /// See [`Access::get`].
    pub fn get(&self, from: GlobalPtr<T>) -> Operation<Vec<T>> {
        self.access.get(from)
    }

    /// See [`Access::get_vectored`].
    pub fn get_vectored(&self, from: &[GlobalPtr<T>]) -> Operation<Vec<T>> {
        self.access.get_vectored(from)
    }

    /// See [`Access::get_into`].
    ///
    /// # Cancel safety
    /// As for an [`Operation`](Operation#cancel-safety).
    pub fn get_into<B: Buffer<Element = T>>(
        &self,
        from: GlobalPtr<T>,
        buffer: B,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.access.get_into(from, buffer)
    }
}

impl<T> Deref for ExclusiveGuard<T> {
    type Target = Access<T>;

    fn deref(&self) -> &Access<T> {
        &self.access
    }
}

impl<T> fmt::Debug for ExclusiveGuard<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExclusiveGuard").field("rank", &self.held.rank()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for SharedGuard<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedGuard").field("rank", &self.held.rank()).finish_non_exhaustive()
    }
}
