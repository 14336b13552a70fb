//! This rank's part of a window. It is served until every rank has closed the window.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use conga_core::closing::Closing;
use conga_core::limits::{self, LOCK_REQUESTS, WINDOW_NOTICES};
use conga_core::memory::{MemoryFailure, MemoryKind, Reservation};
use conga_core::wire::window::{Description, Request, Verb, WindowId};
use conga_core::{DataType, Error, NodeId, ReduceOp, Result, digest};
use conga_shm::window::lock::Lock;
use conga_shm::window::{Extent, LockWords, WindowFile, WindowMemory};
use conga_transport::lane::Exposure;
use conga_transport::waits::{Timer, Waits};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::ducts::Feeds;
use super::on_device::DevicePart;
use super::{DuctShape, Unreported, Windows};
use crate::collective::Members;

/// The bytes of a part that its owner has set aside for one peer.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub peer: NodeId,
    pub offset: u64,
    pub bytes: u64,
}

/// All that a part is made from.
pub struct PartSpec {
    pub name: String,
    /// `None` for a window between two ranks, which needs no group.
    pub group: Option<Arc<Members>>,
    /// The deadline of every call on the window.
    pub deadline: Option<Duration>,
    pub members: Arc<[NodeId]>,
    /// What the ranks must agree on, such as `an atomic window of f64`.
    pub kind: String,
    pub is_locked: bool,
    pub bytes: u64,
    pub regions: Vec<(Region, Vec<u8>)>,
    pub ducts: Option<DuctShape>,
}

/// What a put with a notice leaves at its target.
#[derive(Clone, Copy, Debug)]
pub struct Notice {
    pub from: NodeId,
    pub tag: u64,
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Default)]
struct Notices {
    unread: VecDeque<Notice>,
    /// No more can come.
    ended: bool,
}

pub struct Part {
    pub id: WindowId,
    pub name: String,
    pub kind: String,
    pub members: Arc<[NodeId]>,
    pub bytes: u64,
    pub regions: Vec<Region>,
    group: Option<Arc<Members>>,
    pub(super) deadline: Option<Duration>,
    pub(super) waits: Arc<Waits>,
    pub(super) shape: u32,
    /// The lock and the elements, or only the lock if the elements are on a GPU.
    pub(super) memory: Arc<WindowMemory>,
    pub(super) on_device: Option<DevicePart>,
    /// The keys that origins have been given for RDMA.
    pub(super) exposures: Mutex<FxHashMap<NodeId, Exposure>>,
    pub(super) feeds: Option<Feeds>,
    /// This rank makes no more calls on it.
    pub(super) closed: AtomicBool,
    /// It is locked before the table.
    pub(super) closing: Mutex<Closing>,
    /// In a window of two ranks, the latest fence that this rank has called.
    pub(super) fences_begun: AtomicU64,
    /// The latest fence whose earlier operations have all been applied.
    fences_entered: AtomicU64,
    notices: Mutex<Notices>,
    noticed: Notify,
    loss: Mutex<Option<Error>>,
    has_loss: AtomicBool,
    unreported: Arc<Mutex<Unreported>>,
    file: Arc<WindowFile>,
    _charge: Reservation,
}

impl Part {
    pub(super) fn new(windows: &Windows, id: WindowId, spec: PartSpec, on_device: Option<DevicePart>) -> Result<Self> {
        let PartSpec { name, group, deadline, members, kind, is_locked, bytes, regions, ducts } = spec;
        let lock_slots = if is_locked { LOCK_REQUESTS + members.len() } else { 0 } as u32;
        let extent = Extent { start: 0, lock_slots, bytes: if on_device.is_some() { 0 } else { bytes } };
        let exhausted = |_| MemoryFailure::physical(MemoryKind::Shared, extent.total(), None).into();
        let allocate = || windows.services.memory.window_file.allocate(lock_slots, extent.bytes).map_err(exhausted);
        let (memory, _charge) =
            windows.services.memory.windows.allocate(MemoryKind::Shared, extent.total(), None, allocate)?;
        for (region, contents) in regions.iter().filter(|_| on_device.is_none()) {
            memory.write(region.offset as usize, 1, contents);
        }
        let (closed, fences_begun, fences_entered, notices, noticed, loss, has_loss) = Default::default();
        Ok(Self {
            shape: digest([&kind]) as u32,
            regions: regions.into_iter().map(|(region, _)| region).collect(),
            memory: Arc::new(memory),
            closing: Mutex::new(Closing::new(windows.me, members.clone())),
            exposures: Mutex::default(),
            feeds: ducts.map(Feeds::new),
            file: windows.services.memory.window_file.clone(),
            unreported: windows.unreported.clone(),
            waits: windows.services.waits.clone(),
            id,
            group,
            deadline,
            name,
            kind,
            members,
            bytes,
            on_device,
            closed,
            fences_begun,
            fences_entered,
            notices,
            noticed,
            loss,
            has_loss,
            _charge,
        })
    }

    pub(super) fn request(&self, verb: Verb, offset: u64, bytes: u64) -> Request {
        Request { shape: self.shape, ..request(verb, self.id, offset, bytes) }
    }

    /// That member's number for the window's group. A pair goes by the world's, which never ends.
    pub(super) fn group_at(&self, member: NodeId) -> u64 {
        self.group.as_ref().and_then(|group| Some(group.id_at(group.rank_of(member)?))).unwrap_or(0).into()
    }

    /// A timer with the window's deadline, for a call that did not complete at once.
    #[inline]
    pub(super) fn timer(&self) -> Timer {
        self.waits.timer(self.deadline)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        match self.closed.load(SeqCst) {
            true => Err(Error::WindowClosed { window: self.name.clone(), generation: self.id.generation }),
            false => Ok(()),
        }
    }

    pub fn is_on_device(&self) -> bool {
        self.on_device.is_some()
    }

    pub(super) fn lock(&self) -> Lock<LockWords> {
        Lock(LockWords(self.memory.clone()))
    }

    pub(super) fn describe(&self, to: NodeId) -> Description {
        let Extent { start, lock_slots, .. } = self.memory.extent;
        let regions =
            self.regions.iter().filter(|region| region.peer == to).map(|region| [region.offset, region.bytes]);
        let (kind, on_device) = (self.kind.clone(), self.is_on_device());
        Description { kind, bytes: self.bytes, on_device, regions: regions.collect(), start, lock_slots }
    }

    pub(super) fn enter(&self, windows: &Windows, fence: u64) {
        self.fences_entered.fetch_max(fence, SeqCst);
        windows.changed.notify_waiters();
    }

    /// Waits until this rank has entered that fence, or never will.
    pub(super) async fn entering(&self, windows: &Windows, fence: u64) -> Result<()> {
        windows
            .until(|| {
                let gone = self.closed.load(SeqCst) || windows.table.lock().left;
                let entered = (self.fences_entered.load(SeqCst) >= fence).then_some(Ok(()));
                entered.or_else(|| {
                    gone.then(|| Err(Error::invalid(format!("it was closed, or main returned, before fence #{fence}"))))
                })
            })
            .await
    }

    pub(super) fn notify(&self, notice: Notice) -> Result<()> {
        let notices = &mut self.notices.lock().unread;
        limits::check("notices that are not yet read", WINDOW_NOTICES, notices.len() + 1)?;
        notices.push_back(notice);
        self.noticed.notify_waiters();
        Ok(())
    }

    /// `None` once the window is freed.
    pub async fn next_notice(&self) -> Option<Notice> {
        loop {
            let noticed = self.noticed.notified();
            let (notice, ended) = {
                let Notices { unread, ended } = &mut *self.notices.lock();
                (unread.pop_front(), *ended)
            };
            if notice.is_some() || ended {
                return notice;
            }
            noticed.await;
        }
    }

    /// Ends the stream of notices, since the part is no longer served.
    pub(super) fn retire(&self) {
        self.notices.lock().ended = true;
        self.noticed.notify_waiters();
    }

    /// Keeps the first failure that nobody waited for.
    pub fn record_loss(&self, error: Error) {
        let mut loss = self.loss.lock();
        loss.get_or_insert(error);
        self.has_loss.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn has_loss(&self) -> bool {
        self.has_loss.load(Relaxed)
    }

    pub(super) fn take_loss(&self) -> Option<Error> {
        let mut loss = self.loss.lock();
        self.has_loss.store(false, Relaxed);
        loss.take()
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        // Close the RDMA keys first, or the network card would go on using the pages that it has pinned.
        self.exposures.get_mut().clear();
        self.file.free(&self.memory);
        if let Some(loss) = self.take_loss() {
            self.unreported.lock().keep(loss);
        }
    }
}

/// Makes a request that touches no element.
pub(super) fn request(verb: Verb, window: WindowId, offset: u64, bytes: u64) -> Request {
    let (op, data_type) = (ReduceOp::Sum, DataType::U8);
    Request { verb, op, data_type, more: false, lent: false, window, shape: 0, offset, bytes }
}
