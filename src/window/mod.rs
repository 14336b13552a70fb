//! One-sided access to other ranks' memory, and ducts. The manual's page *Windows* says what races give.
//!
//! Windows name ranks by their numbers in the job, as errors do, even if a smaller group made them.

mod access;
mod builder;
mod ducts;
mod guards;
mod operation;
mod pointer;
mod topology;

use std::fmt::{self, Write};
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

pub use access::Access;
pub use builder::WindowBuilder;
use conga_actors::window::{Opened, Region};
pub use ducts::{DuctKind, Ducts, Inlet, Outlet};
use futures::Stream;
use futures::future::BoxFuture;
pub use guards::{ExclusiveGuard, SharedGuard};
pub use operation::Operation;
pub use pointer::GlobalPtr;
pub use topology::Topology;

use crate::cancelling::OnDrop;
use crate::{Element, Error, Group, Priority, Result};

/// The kind of [`Window`] that takes copies and atomics at any time, and lends no slices.
#[derive(Debug)]
pub enum Atomic {}

/// The kind of [`Window`] in which every access goes through a guard.
#[derive(Debug)]
pub enum Locked {}

/// Memory of `T`s, with a part on each of its ranks, that they all reach without the owner's help. It is cheap to
/// clone and works from any thread.
///
/// An atomic window derefs to its operations, in [`Access`]. A rank closes a window by dropping its last handle or
/// guard. Its part is served until every rank has done so.
///
/// ```
/// use conga::prelude::*;
///
/// let totals = conga::local(3, async |rank| {
///     let window = rank.world().window::<u64>("total", 1).open()?;
///     let total = window.part(0).await?;
///     window.accumulate(total, &[10], Sum).await?;
///     window.fence().await?;
///     window.get(total).await
/// })?;
/// assert_eq!(totals, [[30]; 3]);
/// # Ok::<(), conga::Error>(())
/// ```
pub struct Window<T, K = Atomic> {
    access: Access<T>,
    /// `None` for a pair.
    group: Option<Group>,
    kind: PhantomData<fn() -> K>,
}

/// Says that a [`put_notify`](Access::put_notify) has been applied to this rank's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice<T> {
    /// The rank that put.
    pub from: usize,
    /// The put's tag.
    pub tag: u64,
    /// What it wrote.
    pub elements: GlobalPtr<T>,
}

/// Who takes part in a fence. A pair has no group, so it numbers its fences itself.
enum Participants<'a> {
    Group(&'a Group),
    Pair { fence: u64 },
}

/// The element's name, such as `f64` or `[u8; 3]`. Ranks compare it, so it must be the same in every build.
fn element_name<T: Element>() -> String {
    match (T::LOCATED, size_of::<T>() / T::DATA_TYPE.size()) {
        (Some(_), _) => format!("{} bytes of located {}", size_of::<T>(), T::DATA_TYPE),
        (None, bytes) if T::DATA_TYPE == crate::DataType::Struct => {
            format!("{bytes}-byte structs with layout {:x}", T::CODE.bits())
        }
        (None, 1) => T::DATA_TYPE.to_string(),
        (None, numbers) => format!("[{}; {numbers}]", T::DATA_TYPE),
    }
}

fn fence<'a>(window: &'a Opened, group: Option<&'a Group>) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        window.check_open()?;
        let participants =
            group.map_or_else(|| Participants::Pair { fence: window.begin_fence() }, Participants::Group);
        // If this ends during the flush, the others must neither wait for ever, nor pass before the flush is done.
        let unentered = OnDrop::new(participants, |participants| match participants {
            Participants::Group(group) => group.inner().cancel_next(),
            Participants::Pair { fence } => window.enter_fence_later(fence),
        });
        let flushed = match window.flush().await {
            Err(late @ Error::Deadline { .. }) => return Err(late),
            flushed => OnDrop::new(flushed, |flushed| flushed.unwrap_or_else(|loss| window.part.record_loss(loss))),
        };
        let met = match unentered.disarm() {
            Participants::Group(group) => group.barrier().await,
            Participants::Pair { fence } => window.meet_at_fence(fence).await,
        };
        flushed.disarm().and(met)
    })
}

impl<T: Element, K> Window<T, K> {
    fn new(window: Arc<Opened>, group: Option<Group>) -> Self {
        let access = Access { window, priority: Priority::Realtime, only: None, element: PhantomData };
        Self { access, group, kind: PhantomData }
    }

    /// The name that its ranks gave it.
    pub fn name(&self) -> &str {
        &self.access.window.part.name
    }

    /// All of this rank's part.
    pub fn local(&self) -> GlobalPtr<T> {
        self.own(0, self.access.window.part.bytes)
    }

    fn own(&self, offset: u64, bytes: u64) -> GlobalPtr<T> {
        let window = &self.access.window;
        GlobalPtr::within(window, window.me().index(), window.part.is_on_device(), [offset, bytes])
    }

    /// The regions that this rank acquired for `peer`, in the order in which it did.
    pub fn regions_for(&self, peer: usize) -> Vec<GlobalPtr<T>> {
        let regions = self.access.window.part.regions.iter().filter(|region| region.peer.index() == peer);
        regions.map(|region| self.own(region.offset, region.bytes)).collect()
    }

    /// All of that rank's part. It waits until the rank has opened the window, and fails if it returns from main
    /// or drops the group first, if its opening failed, or if it opened another kind or element.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn part(&self, rank: usize) -> Result<GlobalPtr<T>> {
        let (window, part) = (&self.access.window, &self.access.window.attach(rank).await?.description);
        Ok(GlobalPtr::within(window, rank, part.on_device, [0, part.bytes]))
    }

    /// The regions that `rank` acquired for this one, in the order in which it did. It waits as
    /// [`part`](Self::part) does.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn regions_at(&self, rank: usize) -> Result<Vec<GlobalPtr<T>>> {
        let (window, part) = (&self.access.window, &self.access.window.attach(rank).await?.description);
        Ok(part.regions.iter().map(|region| GlobalPtr::within(window, rank, part.on_device, *region)).collect())
    }

    /// The same window, with the operations made through this handle sent at `priority`. Small `Bulk` ones wait for
    /// a fuller batch while earlier ones are on their way. Nothing is reordered: a more urgent one takes those before
    /// it along.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_priority(&self, priority: Priority) -> Self {
        Self { access: self.access.like(priority, None), ..self.clone() }
    }

    /// Waits until this rank's operations so far have been applied. Fails if one failed that nobody waited for.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    #[inline]
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send + use<T, K> {
        self.access.window.flush()
    }

    /// Waits until all the window's ranks have called it, and their earlier operations have been applied. It is a
    /// flush and then a barrier of the window's group, so await it before that group's next collective.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety). Between a pair, a dropped fence still counts: the other rank
    /// passes it once this one's operations have been applied. A failure that the flush had found is left for the next.
    pub async fn fence(&self) -> Result<()> {
        fence(&self.access.window, self.group.as_ref()).await
    }

    /// The notices for this rank, in order from each origin; each goes to one stream. To wake an actor with them,
    /// give this to its context's `add_stream`. It ends once every rank has closed the window.
    ///
    /// # Cancel safety
    /// Dropping the stream leaves the unread notices for another.
    pub fn notices(&self) -> impl Stream<Item = Notice<T>> + Send + use<T, K> {
        let (part, all) = (self.access.window.part.clone(), self.local());
        futures::stream::unfold(part, move |part| async move {
            let notice = part.next_notice().await?;
            let elements = all.at_bytes([notice.offset, notice.bytes]);
            Some((Notice { from: notice.from.index(), tag: notice.tag, elements }, part))
        })
    }

    /// Closes it for all this rank's handles and guards, and flushes. It never waits for another rank's program.
    ///
    /// # Cancel safety
    /// It is closed by the call, and the operations go on if the future is dropped.
    pub fn close(self) -> impl Future<Output = Result<()>> + Send + use<T, K> {
        self.access.window.close();
        self.flush()
    }

    /// Its ranks and how they are reached, this rank's regions, and who holds and waits for this rank's lock. The
    /// text is for people, and may change.
    pub fn describe(&self) -> String {
        let (window, size) = (&self.access.window, size_of::<T>() as u64);
        let (part, place) = (&window.part, if window.part.is_on_device() { "GPU" } else { "shared" });
        let ranks: Vec<_> = part.members.iter().map(|id| id.0.to_string()).collect();
        let mut text = format!(
            "window {:?} (generation {}): {} on ranks {}\nrank {}'s part: {} elements in {place} memory\n",
            part.name,
            part.id.generation,
            part.kind,
            ranks.join(", "),
            window.me().0,
            part.bytes / size,
        );
        for (rank, route) in window.routes() {
            let _ = writeln!(text, "rank {}: {route}", rank.0);
        }
        for Region { peer, offset, bytes } in &part.regions {
            let _ = writeln!(text, "region {}..{} for rank {}", offset / size, (offset + bytes) / size, peer.0);
        }
        for (rank, exclusive, held) in window.lock_queue() {
            let (mode, state) = (if exclusive { "exclusive" } else { "shared" }, if held { "held" } else { "awaited" });
            let _ = writeln!(text, "{mode} lock {state} by rank {rank}");
        }
        text
    }
}

impl<T: Element> Window<T, Locked> {
    /// Waits until this task alone holds the lock of that rank's part. Requests are served in their order.
    ///
    /// # Cancel safety
    /// Dropping the future gives up its place.
    pub async fn lock(&self, rank: usize) -> Result<ExclusiveGuard<T>> {
        Ok(ExclusiveGuard { held: self.access.window.lock(rank, true).await?, access: self.guarded(rank) })
    }

    /// As [`lock`](Self::lock), beside other readers. It waits behind an exclusive request that came first, so a
    /// task must not take it twice.
    ///
    /// # Cancel safety
    /// Dropping the future gives up its place.
    pub async fn lock_shared(&self, rank: usize) -> Result<SharedGuard<T>> {
        Ok(SharedGuard { held: self.access.window.lock(rank, false).await?, access: self.guarded(rank) })
    }

    fn guarded(&self, rank: usize) -> Access<T> {
        self.access.like(self.access.priority, Some(rank))
    }
}

impl<T> Deref for Window<T, Atomic> {
    type Target = Access<T>;

    #[inline]
    fn deref(&self) -> &Access<T> {
        &self.access
    }
}

impl<T, K> Clone for Window<T, K> {
    fn clone(&self) -> Self {
        Self { access: self.access.like(self.access.priority, None), group: self.group.clone(), kind: PhantomData }
    }
}

impl<T, K> fmt::Debug for Window<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = &self.access.window.part;
        f.debug_struct("Window").field("name", &part.name).field("generation", &part.id.generation).finish()
    }
}
