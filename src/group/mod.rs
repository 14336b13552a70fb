//! Groups of ranks.

mod call;
mod grid;
mod growing;
mod moving;
#[cfg(feature = "ndarray")]
mod ndarray;
mod neighbours;
mod ragged;
mod recovery;
mod reducing;
mod section;
mod splitting;
mod stopping;
mod tagged;
mod typed;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[cfg(feature = "ndarray")]
pub use self::ndarray::ArrayExt;
use conga_actors::Node;
use conga_actors::collective::{self, Members, Options};
use conga_core::NodeId;
pub use grid::{Grid, Stencil};
pub use neighbours::Neighbours;
pub use ragged::Ragged;
pub use recovery::Agreement;
use recovery::Vote;
pub use section::{Section, Unpacking};
pub use tagged::Status;

use crate::{Algorithm, Error, Priority, Result};

/// Ranks that make collective calls together. All must make the same calls in the same order.
///
/// A call takes its place in that order when it is made, not when its future is first polled, so any number
/// can be outstanding. If ranks disagree on a call, or one has died, left or dropped the group, the call fails and
/// names them by their numbers in the job; so does every later call on the group.
///
/// A buffer with a *block* for each rank holds them one after another in rank order. A call's buffers are all in
/// host memory or all on one GPU, but for those that only a root uses.
///
/// It is cheap to clone and works from any thread. Clones, and the handles from the `with_…` methods, share one order.
///
/// ```
/// use conga::prelude::*;
///
/// conga::local(3, async |rank| {
///     let world = rank.world();
///     let ids = world.all_gather([rank.id() as u32]); // both have begun
///     let most = world.all_reduce([rank.id() as f32], Max);
///     assert_eq!((ids.await?, most.await?), (vec![0, 1, 2], [2.0]));
///     Ok(())
/// })?;
/// # Ok::<(), conga::Error>(())
/// ```
///
/// # Cancel safety
/// Dropping the future of a collective that this rank has not finished revokes the group: that call and all later ones
/// fail on every rank, though one that has all that it needs for its result may learn of it on a later call. Earlier
/// calls, tagged sends and other groups go on, and [`shrink`](Self::shrink) makes a fresh group. To bound a wait, use
/// [`with_deadline`](Self::with_deadline), whose error names the late ranks.
#[derive(Clone)]
pub struct Group {
    shared: Arc<Shared>,
    options: Options,
}

struct Shared {
    node: Arc<Node>,
    group: Arc<collective::Group>,
    /// The agreements of `shrink` and `commit` that were dropped or whose deadlines passed, oldest first.
    unfinished: Mutex<VecDeque<Vote>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // The world lasts until its rank leaves.
        if !Arc::ptr_eq(&self.group, &self.node.groups.world) {
            self.group.release();
        }
    }
}

impl Group {
    fn new(node: Arc<Node>, group: Arc<collective::Group>) -> Self {
        Self { shared: Arc::new(Shared { node, group, unfinished: Mutex::default() }), options: Options::default() }
    }

    /// A handle to `group` with this one's settings.
    fn child(&self, group: Arc<collective::Group>) -> Self {
        Self { options: self.options.clone(), ..Self::new(self.node().clone(), group) }
    }

    pub(crate) fn world(node: Arc<Node>) -> Self {
        let world = node.groups.world.clone();
        Self::new(node, world)
    }

    #[inline]
    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.shared.node
    }

    #[inline]
    pub(crate) fn inner(&self) -> &Arc<collective::Group> {
        &self.shared.group
    }

    #[inline]
    pub(crate) fn members(&self) -> &Arc<Members> {
        &self.inner().members
    }

    #[inline]
    fn node_of(&self, rank: usize) -> Result<NodeId> {
        self.members().nodes.get(rank).copied().ok_or_else(|| Error::NoSuchRank { rank, size: self.size() })
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.members().me
    }

    /// How many ranks it has.
    #[inline]
    pub fn size(&self) -> usize {
        self.members().nodes.len()
    }

    /// Its name in errors: `world`, or its parent's with the number of the call that made it and its colour.
    pub fn name(&self) -> &str {
        &self.members().name
    }

    /// Each member's number in the job, in the group's order.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = usize> {
        self.members().nodes.iter().map(|node| node.index())
    }

    /// The number in the group of the rank that has `id` in the job.
    pub fn rank_of(&self, id: usize) -> Option<usize> {
        self.members().rank_of(NodeId(id.try_into().ok()?))
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.options.deadline
    }

    fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut group = self.clone();
        change(&mut group.options);
        group
    }

    /// The same group, with the calls made through this handle sent at `priority`. By default a barrier is
    /// `Critical`, up to 64 KiB is `Realtime`, and more is `Bulk`. Calls on one group still end in order.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_priority(&self, priority: Priority) -> Self {
        self.with(|options| options.priority = Some(priority))
    }

    /// The same group, on which each call made through this handle fails if it takes longer than `deadline`, give
    /// or take 0.2 s. A collective then revokes the group, and names the ranks that had not entered it; any other call
    /// fails with [`Error::Deadline`]. It holds for the windows, ducts and groups that the handle makes, too. In
    /// [`commit`](Self::commit) it bounds each call of the step, and the agreement. `None` lifts a deadline.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_deadline(&self, deadline: impl Into<Option<Duration>>) -> Self {
        self.with(|options| options.deadline = deadline.into())
    }

    /// The same group, with the collectives made through this handle run by `algorithm`. All ranks must agree on it.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_algorithm(&self, algorithm: &Algorithm) -> Self {
        self.with(|options| options.algorithm = Some(algorithm.clone()))
    }

    /// The same group, on which a reduction made through this handle has the bits of a serial loop over the ranks,
    /// at any size and on any lane or device. All ranks must agree on it.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn reproducible(&self) -> Self {
        self.with(|options| options.reproducible = true)
    }

    /// The same group without the user's algorithm, which may be for another collective than Conga's own calls make.
    pub(crate) fn plain(&self) -> Self {
        self.with(|options| options.algorithm = None)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("name", &self.name())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
