//! A window before it opens.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use conga_actors::Node;
use conga_actors::window::{Opened, PartSpec, Region};
use conga_core::NodeId;
use conga_core::limits::{self, NAME_BYTES, WINDOW_REGIONS};

use super::{Atomic, Locked, Window, element_name};
use crate::{Element, Error, Group, Rank, Result};

const CACHE_LINE: u64 = 64;

/// This rank's part of a [`Window`], before it opens. It has no operations:
///
/// ```compile_fail
/// # conga::local(1, async |rank| {
/// let unopened = rank.world().window::<u64>("counts", 8);
/// unopened.flush().await
/// # });
/// ```
///
/// Opening consumes it, so no region is acquired afterwards:
///
/// ```compile_fail
/// # conga::local(1, async |rank| {
/// let builder = rank.world().window::<u64>("counts", 8);
/// let window = builder.open()?;
/// builder.acquire(0, &[1, 2])
/// # });
/// ```
#[must_use = "it does nothing until it is opened"]
pub struct WindowBuilder<T, K = Atomic> {
    node: Arc<Node>,
    group: Option<Group>,
    spec: Mutex<PartSpec>,
    types: PhantomData<fn() -> (T, K)>,
}

impl Group {
    /// Begins a window of this group, in which this rank has `len` zeros and whatever it then acquires. Every rank
    /// opens one of that name, with a length of its own. The nth opening of a name on one rank meets the nth on
    /// the others, and is its *generation*. Each group and each pair has its own names, which its windows share with
    /// its ducts. This handle's [deadline](Self::with_deadline) bounds every call on the window.
    pub fn window<T: Element>(&self, name: &str, len: usize) -> WindowBuilder<T> {
        WindowBuilder::new(self.node(), Some(self.plain()), self.members().nodes.clone(), name, len)
    }
}

impl Rank {
    /// As [`Group::window`], between this rank and `peer` alone, which names this one in turn.
    pub fn window_with<T: Element>(&self, peer: usize, name: &str, len: usize) -> Result<WindowBuilder<T>> {
        let mut pair = vec![self.node().id(), self.node().peer(peer)?.id];
        pair.sort();
        pair.dedup();
        Ok(WindowBuilder::new(self.node(), None, pair.into(), name, len))
    }
}

impl<T: Element> WindowBuilder<T> {
    fn new(node: &Arc<Node>, group: Option<Group>, members: Arc<[NodeId]>, name: &str, len: usize) -> Self {
        let spec = PartSpec {
            name: name.into(),
            group: group.as_ref().map(|group| group.members().clone()),
            deadline: group.as_ref().and_then(Group::deadline),
            members,
            kind: format!("an atomic window of {}", element_name::<T>()),
            is_locked: false,
            bytes: len.saturating_mul(size_of::<T>()) as u64,
            regions: Vec::new(),
            ducts: None,
        };
        Self { node: node.clone(), group, spec: Mutex::new(spec), types: PhantomData }
    }

    /// Makes it a [`Locked`] window. All its ranks must.
    pub fn locked(self) -> WindowBuilder<T, Locked> {
        let (node, group, kind) =
            (self.node.clone(), self.group.clone(), format!("a locked window of {}", element_name::<T>()));
        let spec = Mutex::new(PartSpec { kind, is_locked: true, ..self.spec() });
        WindowBuilder { node, group, spec, types: PhantomData }
    }
}

impl<T: Element, K> WindowBuilder<T, K> {
    /// Adds a region that holds `contents` to this rank's part, for `peer` to find with [`Window::regions_at`].
    /// Returns its offset in elements, which begins a cache line. Any thread may call it.
    pub fn acquire(&self, peer: usize, contents: &[T]) -> Result<usize> {
        let (copy, size) = (bytemuck::cast_slice(contents).to_vec(), size_of::<T>() as u64);
        let mut spec = self.spec.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(&peer) = spec.members.iter().find(|id| id.index() == peer) else {
            let problem = format!("rank {peer} is not one of its ranks");
            return Err(Error::Window { window: spec.name.clone(), problem });
        };
        limits::check("regions in one rank's part of a window", WINDOW_REGIONS, spec.regions.len() + 1)?;
        // The least multiple of both the element's size and a cache line.
        let step = size * (CACHE_LINE >> size.trailing_zeros().min(CACHE_LINE.ilog2()));
        let region = Region { peer, offset: spec.bytes.div_ceil(step).saturating_mul(step), bytes: copy.len() as u64 };
        spec.bytes = region.offset.saturating_add(region.bytes);
        spec.regions.push((region, copy));
        Ok((region.offset / size) as usize)
    }

    pub(super) fn spec(self) -> PartSpec {
        self.spec.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    fn checked(self) -> Result<PartSpec> {
        let spec = self.spec();
        limits::check("bytes in a window's name", NAME_BYTES, spec.name.len()).map(|()| spec)
    }

    /// Opens this rank's part, at the charge of its `windows` domain. It waits for no other rank, so windows can be
    /// opened in any order. If it fails, so do the other ranks' calls that wait for this part.
    pub fn open(self) -> Result<Window<T, K>> {
        let (node, group) = (self.node.clone(), self.group.clone());
        Opened::open(&node.windows, self.checked()?).map(|window| Window::new(window, group))
    }

    /// As [`open`](Self::open), with this rank's elements on a GPU, which applies every operation on them.
    ///
    /// # Cancel safety
    /// Dropping the future makes the opening fail.
    #[cfg(feature = "cuda")]
    pub async fn open_on(self, device: &crate::Device) -> Result<Window<T, K>> {
        let (node, group) = (self.node.clone(), self.group.clone());
        Opened::open_on(&node.windows, self.checked()?, node.devices.get(device.ordinal())?)
            .await
            .map(|window| Window::new(window, group))
    }
}

impl<T, K> fmt::Debug for WindowBuilder<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WindowBuilder").finish_non_exhaustive()
    }
}
