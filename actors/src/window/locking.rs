//! Takes and gives up locks. A lock lies in its part, where neighbours use it directly; the owner's worker does so
//! for ranks beyond the host.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use conga_core::wire::window::{Verb, WindowId};
use conga_core::{Departure, Error, NodeId, Result};
use conga_shm::window::LockWords;
use conga_shm::window::lock::{self, LockStatus};
use conga_transport::Wait;
use conga_transport::loan::Neighbour;

use super::part::request;
use super::queue::OperationQueue;
use super::{Opened, Part, Windows};

type Lock = lock::Lock<LockWords>;
/// A lock's window and owner, and a slot in it.
type Place = (WindowId, NodeId, usize);

impl Windows {
    pub(super) fn wake(&self, place: Place) {
        let waker = self.sleepers.lock().remove(&place);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Wakes every waiter for a lock, after a change that may end any wait.
    pub(super) fn wake_all(&self) {
        let sleepers = std::mem::take(&mut *self.sleepers.lock());
        sleepers.into_values().for_each(std::task::Waker::wake);
    }

    fn wake_next(&self, lock: &Lock, window: WindowId, owner: NodeId) {
        for (slot, waiter) in lock.sleepers() {
            match if waiter.is_relayed() { owner } else { NodeId(waiter.rank().into()) } {
                rank if rank == self.me => self.wake((window, owner, slot)),
                rank => self.queue(rank).tell(request(Verb::Wake, window, slot as u64, owner.0.into())),
            }
        }
    }

    fn repair(&self, change: impl Fn(&Lock)) {
        for part in self.parts() {
            change(&part.lock());
            self.wake_next(&part.lock(), part.id, self.me);
        }
    }

    /// Releases the locks of a rank that can never touch this rank's parts again.
    pub(super) fn reap(&self, rank: NodeId) {
        self.repair(|lock| lock.reap(rank.0 as u16));
    }

    /// Fails the waiters behind a rank that is lost, but may still touch this rank's parts.
    pub(super) fn mark_stuck(&self, rank: NodeId) {
        self.repair(|lock| lock.mark_stuck(rank.0 as u16));
    }
}

/// Queues `rank`'s request for a lock, and returns its slot.
pub(super) fn enqueue(
    windows: &Windows,
    lock: &Lock,
    window: WindowId,
    owner: NodeId,
    (rank, exclusive): (NodeId, bool),
) -> Result<usize> {
    let slot = lock.enqueue(lock::Request::new(rank.0 as u16, exclusive, rank != windows.me));
    windows.wake_next(lock, window, owner);
    slot.ok_or(Error::Limit {
        limit: "holders and waiters of one lock",
        most: lock.capacity(),
        asked: lock.capacity() + 1,
    })
}

pub(super) fn release(windows: &Windows, lock: &Lock, place @ (window, owner, slot): Place) {
    if lock.is_marked_asleep(slot) {
        windows.sleepers.lock().remove(&place);
    }
    lock.release(slot);
    windows.wake_next(lock, window, owner);
}

/// Waits until the slot holds the lock. Returns the rank that abandoned the lock, if one did.
///
/// A rank that waits for itself passes as `origin` its queue to the owner and its own part, so that the wait fails if
/// the owner is lost or the window closed. An owner that waits for a remote rank passes `None`.
pub(super) async fn turn(
    windows: &Windows,
    lock: &Lock,
    place @ (.., slot): Place,
    origin: Option<(&OperationQueue, &Part)>,
) -> Result<Option<u16>> {
    let mut wait = Wait::Fresh;
    let turn = poll_fn(|context| {
        if origin.is_some() {
            ready!(wait.poll(&windows.services.worker, context, || lock.poll(slot) != LockStatus::Waiting));
        }
        let mut turn = lock.poll(slot);
        if turn == LockStatus::Waiting {
            windows.sleepers.lock().insert(place, context.waker().clone());
            lock.mark_asleep(slot);
            turn = lock.poll(slot);
        }
        origin.map_or(Ok(()), |(queue, part)| queue.check().and_then(|()| part.check_open()))?;
        if turn == LockStatus::Waiting { Poll::Pending } else { Poll::Ready(Ok::<_, Error>(turn)) }
    });
    match turn.await? {
        LockStatus::Stuck(rank) => {
            let known = windows.table.lock().lost.get(&NodeId(rank.into())).cloned();
            let how = known.unwrap_or(Departure::Unreachable("it is silent, and may still hold the lock".into()));
            Err(Error::RankLost { rank: rank.into(), how })
        }
        LockStatus::Held(abandoned) => Ok(abandoned),
        LockStatus::Waiting => unreachable!("the wait has ended"),
    }
}

/// A slot that this rank has taken itself.
struct Claim {
    windows: Arc<Windows>,
    lock: Lock,
    place: Place,
    /// The owner takes the release of its memory as proof that this rank's locks are abandoned.
    _alive: Option<Neighbour>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        release(&self.windows, &self.lock, self.place);
    }
}

enum Way {
    Direct(Option<Claim>),
    /// The owner takes the lock for this rank. `asked` is the number of the operation that asked for it.
    Relayed {
        asked: u64,
        exclusive: bool,
    },
}

/// A request for a lock, and then the lock. Dropping it gives up either.
pub struct Held {
    way: Way,
    queue: Arc<OperationQueue>,
    /// It owns the memory that slices borrow.
    part: Arc<Part>,
    pub abandoned_by: Option<usize>,
}

impl Opened {
    pub async fn lock(&self, rank: usize, exclusive: bool) -> Result<Held> {
        let (attached, windows, part) = (self.attach(rank).await?, &self.windows, self.part.clone());
        let queue = self.target(rank)?.queue.clone();
        let Some(memory) = attached.memory.clone() else {
            let ticket = queue.ask(&part, part.request(Verb::Lock, exclusive.into(), 0), &[])?;
            let mut held =
                Held { way: Way::Relayed { asked: ticket.number, exclusive }, queue, part, abandoned_by: None };
            held.abandoned_by = ticket.await?.try_into().ok().map(|rank| u16::from_le_bytes(rank).into());
            return Ok(held);
        };
        let (lock, _alive) = (lock::Lock(LockWords(memory)), queue.link.neighbour());
        queue.check()?;
        let slot = enqueue(windows, &lock, part.id, queue.to, (windows.me, exclusive))?;
        let place = (part.id, queue.to, slot);
        let claim = Claim { windows: windows.clone(), lock, place, _alive };
        let abandoned = match claim.lock.poll(slot) {
            LockStatus::Held(abandoned) => abandoned,
            _ => {
                let describe = || {
                    let holder = claim.lock.queue().into_iter().find(|request| request.is_held());
                    let holder =
                        holder.map_or_else(String::new, |holder| format!(" (rank {} holds it)", holder.rank()));
                    format!("taking the lock of window {:?} of rank {rank}{holder}", part.name)
                };
                part.waits
                    .watch(part.deadline, turn(windows, &claim.lock, place, Some((&queue, &part))), describe)
                    .await?
            }
        };
        if exclusive && abandoned.is_some() {
            claim.lock.clear_abandoned();
        }
        Ok(Held { way: Way::Direct(Some(claim)), queue, part, abandoned_by: abandoned.map(usize::from) })
    }

    /// The holders of this rank's lock and then its waiters: each one's rank, whether it is exclusive, and whether
    /// it holds.
    pub fn lock_queue(&self) -> impl Iterator<Item = (usize, bool, bool)> {
        self.part.lock().queue().into_iter().map(|each| (each.rank().into(), each.is_exclusive(), each.is_held()))
    }
}

impl Held {
    pub fn rank(&self) -> usize {
        self.queue.to.index()
    }

    /// This rank's own elements in host memory, which stay mapped while `self` lives.
    pub fn elements(&self) -> Result<*mut [u8]> {
        let problem = match &self.way {
            Way::Direct(Some(claim)) if claim.windows.me == self.queue.to && !self.part.is_on_device() => {
                return Ok(self.part.memory.elements());
            }
            _ => format!(
                "only a rank's own elements in host memory are lent as a slice, and this lock is rank {}'s",
                self.rank()
            ),
        };
        Err(Error::Window { window: self.part.name.clone(), problem })
    }

    /// As `elements`, once the worker is no longer applying this rank's own operations to them.
    pub async fn idle_elements(&self) -> Result<*mut [u8]> {
        self.elements()?;
        if self.queue.is_busy() {
            self.queue.flush(&self.part).await?;
        }
        self.elements()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        match &mut self.way {
            Way::Direct(claim) => self.queue.outlive_accesses(claim.take()),
            Way::Relayed { asked, exclusive } => {
                let was_told = *exclusive && self.abandoned_by.is_some();
                self.queue.tell(self.part.request(Verb::Unlock, *asked, was_told.into()));
            }
        }
    }
}
