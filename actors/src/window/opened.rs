//! A window as its origin uses it: each access goes straight to mapped memory, or else over a link.

use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use conga_core::closing::Closing;
use conga_core::limits::{LONGEST_PIECE, SLICE_BYTES};
use conga_core::operations::Batch;
use conga_core::wire::window::{Description, Request, Verb, WindowId};
use conga_core::wire::{Priority, decode};
use conga_core::{DataType, Error, NodeId, ReduceOp, Result};
use conga_shm::window::{Extent, WindowMemory};
use futures::future::{BoxFuture, FutureExt, Shared, TryFutureExt, join_all};
use parking_lot::Mutex;

use super::exposing::Key;
use super::queue::{InTurn, OperationQueue, RdmaSlice};
use super::{Action, Part, PartSpec, Piece, Ticket, Windows};

/// What a rank has said of its part.
pub struct Attached {
    pub description: Description,
    /// Set if it is on this host.
    pub(super) memory: Option<Arc<WindowMemory>>,
}

type Attaching = Shared<BoxFuture<'static, Result<Arc<Attached>>>>;

pub(super) struct Target {
    pub queue: Arc<OperationQueue>,
    attaching: Mutex<Option<Attaching>>,
    pub attached: Arc<OnceLock<Arc<Attached>>>,
    pub key: Arc<Mutex<Key>>,
    /// Its queue is in `Opened::linked`, and so flushes wait for it.
    is_linked: AtomicBool,
}

pub struct Opened {
    pub(super) windows: Arc<Windows>,
    pub part: Arc<Part>,
    /// By their numbers in the job.
    targets: Box<[OnceLock<Box<Target>>]>,
    /// The queues that this window has used.
    linked: Mutex<Vec<Arc<OperationQueue>>>,
    has_linked: AtomicBool,
}

impl Opened {
    pub fn open(windows: &Arc<Windows>, spec: PartSpec) -> Result<Arc<Self>> {
        Self::new(windows, windows.begin(&spec)?.publish(spec, Ok(None)))
    }

    pub(super) fn new(windows: &Arc<Windows>, part: Result<Arc<Part>>) -> Result<Arc<Self>> {
        let (targets, (linked, has_linked)) =
            ((0..windows.services.size()).map(|_| OnceLock::new()).collect(), Default::default());
        Ok(Arc::new(Self { windows: windows.clone(), part: part?, targets, linked, has_linked }))
    }

    /// This rank's number in the job.
    pub fn me(&self) -> NodeId {
        self.windows.me
    }

    pub fn problem(&self, problem: impl ToString) -> Error {
        Error::Window { window: self.part.name.clone(), problem: problem.to_string() }
    }

    #[inline]
    pub(super) fn target(&self, rank: usize) -> Result<&Target> {
        match self.targets.get(rank).and_then(OnceLock::get) {
            Some(target) if !self.part.closed.load(Relaxed) => Ok(target),
            _ => self.add_target(rank),
        }
    }

    #[cold]
    fn add_target(&self, rank: usize) -> Result<&Target> {
        let Part { members, memory, .. } = &*self.part;
        self.part.check_open()?;
        let member = members.iter().find(|id| id.index() == rank);
        let member = *member.ok_or_else(|| self.problem(format!("rank {rank} is not one of its ranks")))?;
        Ok(self.targets[rank].get_or_init(|| {
            let (attaching, attached, key, is_linked) = Default::default();
            let target = Target { queue: self.windows.queue(member), attaching, attached, key, is_linked };
            if member == self.windows.me {
                let own = Attached { description: self.part.describe(member), memory: Some(memory.clone()) };
                target.attached.get_or_init(|| Arc::new(own));
            }
            Box::new(target)
        }))
    }

    /// Asks the target about its part, and maps that if it is a neighbour's. The worker finishes this even if the
    /// future is dropped.
    fn attaching(&self, target: &Target) -> Attaching {
        let begin = || {
            let (queue, part, slot) = (target.queue.clone(), self.part.clone(), target.attached.clone());
            let asked = queue.ask(&part, part.request(Verb::Describe, 0, part.group_at(queue.to)), &[]);
            let rank = queue.to.0;
            let attach = async move {
                let description: Description = decode(&asked?.await?)?;
                if description.kind != part.kind {
                    let problem = format!("it is {} on rank {rank}, but {} here", description.kind, part.kind);
                    return Err(Error::Window { window: part.name.clone(), problem });
                }
                let Description { start, lock_slots, bytes, on_device, .. } = description;
                let extent = Extent { start, lock_slots, bytes: if on_device { 0 } else { bytes } };
                let mapped =
                    queue.link.neighbour().map(|neighbour| WindowMemory::map(neighbour.window_file.as_fd(), extent));
                let memory = mapped.transpose().map_err(|error| Error::system("map a neighbour's window", error))?;
                Ok(slot.get_or_init(|| Arc::new(Attached { description, memory: memory.map(Arc::new) })).clone())
            };
            let attaching = attach.boxed().shared();
            self.windows.spawn(attaching.clone().map(drop));
            attaching
        };
        let mut attaching = target.attaching.lock();
        // If mapping failed, try again, since descriptors or address space may have been freed since.
        attaching.take_if(|attaching| matches!(attaching.peek(), Some(Err(Error::System { .. }))));
        attaching.get_or_insert_with(begin).clone()
    }

    /// Waits until the rank has opened the window.
    pub async fn attach(&self, rank: usize) -> Result<Arc<Attached>> {
        let target = self.target(rank)?;
        target.queue.check()?;
        match target.attached.get() {
            Some(attached) => Ok(attached.clone()),
            None => {
                let describe = || format!("waiting for rank {rank} to open window {:?}", self.part.name);
                self.part.waits.watch(self.part.deadline, self.attaching(target), describe).await
            }
        }
    }

    /// Gives the target's queue, and makes later flushes wait for it.
    pub(super) fn queue_to<'a>(&self, target: &'a Target) -> &'a Arc<OperationQueue> {
        if !target.is_linked.load(Acquire) {
            let mut linked = self.linked.lock();
            linked.extend((!target.is_linked.load(Relaxed)).then(|| target.queue.clone()));
            self.has_linked.store(true, Relaxed);
            target.is_linked.store(true, Release);
        }
        if target.attached.get().is_none() {
            drop(self.attaching(target));
        }
        &target.queue
    }

    pub(super) fn request(&self, action: Action, offset: u64, bytes: u64) -> Request {
        Request { op: action.op, data_type: action.data_type, ..self.part.request(action.verb, offset, bytes) }
    }

    /// The fast path of a put to mapped memory. It builds no error, which would take most of its time. If it gives
    /// `None`, call `access`, which makes the put or says why it cannot.
    #[inline(always)]
    pub fn put_directly(&self, rank: usize, offset: u64, data_type: DataType, bytes: &[u8]) -> Option<()> {
        let target = self.targets.get(rank)?.get()?;
        let Attached { description, memory } = &**target.attached.get()?;
        let is_inside = offset.checked_add(bytes.len() as u64)? <= description.bytes;
        let is_direct = !description.on_device && !self.part.closed.load(Relaxed) && target.queue.is_idle();
        let memory = memory.as_ref().filter(|_| is_inside && is_direct)?;
        Action { verb: Verb::Put, op: ReduceOp::Sum, data_type }.apply(memory, offset as usize, bytes, &mut []);
        memory.is_open().then_some(())
    }

    /// Makes an access. If it returns no ticket, the access is complete and `fetched` is filled.
    #[inline(always)]
    pub fn access(
        &self,
        rank: usize,
        action: Action,
        pieces: &[Piece<'_>],
        mut fetched: &mut [u8],
        priority: Priority,
    ) -> Result<Option<Ticket>> {
        let target = self.target(rank)?;
        let Some(Attached { description, memory }) = target.attached.get().map(Arc::as_ref) else {
            return self.access_by_link(target, action, pieces, priority);
        };
        pieces.iter().try_for_each(|piece| action.check(piece.offset, piece.bytes, description.bytes))?;
        let Some(memory) = memory.as_ref().filter(|_| !description.on_device && target.queue.is_idle()) else {
            return self.access_by_link(target, action, pieces, priority);
        };
        for piece in pieces {
            let into =
                fetched.split_off_mut(..fetched.len().min(piece.bytes as usize)).expect("it is within the length");
            action.apply(memory, piece.offset as usize, piece.operands, into);
        }
        if memory.is_open() { Ok(None) } else { Err(self.problem(format!("rank {rank} has shut down"))) }
    }

    #[inline(never)]
    fn access_by_link(
        &self,
        target: &Target,
        action: Action,
        pieces: &[Piece<'_>],
        priority: Priority,
    ) -> Result<Option<Ticket>> {
        let (queue, rdma) = (self.queue_to(target), self.rdma_route(target, (action, pieces), priority));
        let step = if rdma.is_some() { LONGEST_PIECE } else { SLICE_BYTES };
        let slices = pieces.iter().enumerate().flat_map(|(index, Piece { offset, bytes, operands })| {
            (0..*bytes.max(&1)).step_by(step).map(move |start| {
                let (end, times) = (*bytes.min(&(start + step as u64)), action.verb.operands());
                let more = end < *bytes || index + 1 < pieces.len();
                let request = Request { more, ..self.request(action, offset.saturating_add(start), end - start) };
                (request, &operands[(start * times) as usize..(end * times) as usize])
            })
        });
        if let Some((lane, key)) = rdma {
            let by_rdma = |(request, operands)| RdmaSlice {
                request,
                operands: self.copy_operands(operands),
                lane: lane.clone(),
                key,
            };
            let rdma_slices: Vec<_> = slices.map(by_rdma).collect();
            let build = |number, batch: &mut Batch<'_, _>| {
                for slice in rdma_slices {
                    let bytes = slice.bytes();
                    batch.in_turn(number, InTurn::Rdma(slice), bytes);
                }
            };
            return queue.submit(&self.part, action.verb, priority, build).map(Some);
        }
        let build = |batch: &mut Batch<'_, _>| slices.for_each(|(request, operands)| batch.push(&request, operands));
        if pieces.iter().map(|piece| piece.operands.len()).sum::<usize>() <= SLICE_BYTES {
            return queue.submit(&self.part, action.verb, priority, |_, batch| build(batch)).map(Some);
        }
        // A long copy under the queue's lock would hold up the worker.
        let built = Batch::apart(priority, build);
        queue.submit(&self.part, action.verb, priority, |_, batch| batch.append(built)).map(Some)
    }

    /// Leaves a notice for those bytes at the target, after all of this rank's earlier operations there. It is withheld
    /// if `put` fails.
    pub fn notify(&self, rank: usize, offset: u64, bytes: u64, tag: u64, put: Option<&Ticket>) -> Result<Ticket> {
        let body = [tag, put.map_or(0, |put| put.number)].map(u64::to_le);
        self.queue_to(self.target(rank)?).ask(
            &self.part,
            self.part.request(Verb::Notify, offset, bytes),
            bytemuck::bytes_of(&body),
        )
    }

    /// Waits for the operations so far, and fails if one did that nobody waited for.
    #[inline(always)]
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let busy = self.has_linked.load(Relaxed) || self.part.has_loss();
        let mut waiting = if busy { self.flush_links() } else { None };
        poll_fn(move |context| waiting.as_mut().map_or(Poll::Ready(Ok(())), |waiting| waiting.poll_unpin(context)))
    }

    /// `None` if there is nothing to wait for or to report.
    fn flush_links(&self) -> Option<BoxFuture<'static, Result<()>>> {
        let flush = |queue: &Arc<OperationQueue>| {
            let part = self.part.clone();
            // The queue reports its failure only once, and this flush may be dropped while it waits for another queue.
            // So keep the failure in the part.
            queue.flush(&self.part).inspect_err(move |error| {
                if !matches!(error, Error::Deadline { .. }) {
                    part.record_loss(error.clone());
                }
            })
        };
        let flushes: Vec<_> = self.linked.lock().iter().filter(|queue| queue.is_busy()).map(flush).collect();
        let part = (!flushes.is_empty() || self.part.has_loss()).then(|| self.part.clone())?;
        Some(join_all(flushes).map(move |flushed| part.take_loss().map_or(flushed.into_iter().collect(), Err)).boxed())
    }

    /// Numbers the next fence of a window of two ranks.
    pub fn begin_fence(&self) -> u64 {
        self.part.fences_begun.fetch_add(1, SeqCst) + 1
    }

    /// Enters a fence once the earlier operations are applied. It is for a fence whose future was dropped.
    pub fn enter_fence_later(&self, fence: u64) {
        let drains: Vec<_> = self.linked.lock().iter().map(|queue| queue.drain()).collect();
        let (windows, part) = (self.windows.clone(), self.part.clone());
        self.windows.spawn(join_all(drains).map(move |_| part.enter(&windows, fence)));
    }

    /// After a flush: waits until the other rank has come as far.
    pub async fn meet_at_fence(&self, fence: u64) -> Result<()> {
        let other = self.part.members.iter().find(|id| **id != self.windows.me).unwrap_or(&self.part.members[0]);
        let queue = &self.target(other.index())?.queue;
        self.part.enter(&self.windows, fence);
        queue.ask(&self.part, self.part.request(Verb::Fence, fence, 0), &[])?.await.map(drop)
    }

    /// Whether this rank has another opening of the window open.
    pub fn is_open_here(&self, id: WindowId) -> bool {
        self.windows.part(id).is_some_and(|part| !part.closed.load(Relaxed))
    }

    pub fn check_open(&self) -> Result<()> {
        self.target(self.windows.me.index())?.queue.check()
    }

    /// How each rank that has been used is reached.
    pub fn routes(&self) -> impl Iterator<Item = (NodeId, String)> {
        self.targets.iter().filter_map(OnceLock::get).map(|target| {
            let route = match (target.queue.check(), target.attached.get()) {
                (Err(error), _) => error.to_string(),
                (_, None) => "not yet heard from".into(),
                (_, Some(attached)) if attached.memory.is_some() && !attached.description.on_device => "mapped".into(),
                _ if matches!(*target.key.lock(), Key::Given(..)) => "reached by RDMA".into(),
                (_, Some(_)) => "served by its window actor".into(),
            };
            (target.queue.to, route)
        })
    }

    /// Closes the window here. The other ranks are told once this rank's operations have been applied.
    pub fn close(&self) {
        if self.part.closed.swap(true, SeqCst) {
            return;
        }
        let flushes: Vec<_> = self.linked.lock().iter().map(|queue| queue.drain()).collect();
        let (windows, part) = (self.windows.clone(), self.part.clone());
        self.windows.changed.notify_waiters();
        self.windows.wake_all();
        self.windows.spawn(join_all(flushes).map(move |_| windows.drive_closing(&part, Closing::close)));
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.close();
    }
}
