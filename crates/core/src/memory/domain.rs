//! One domain: its limits, what it holds, and who waits for room.

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::{Accounts, DomainId, EventKind, MemoryFailure, MemoryKind, Shortage};
use crate::{Error, Result};

/// The bounds of a domain, in aligned bytes over all kinds of memory. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct DomainLimits {
    total: Option<usize>,
    each: Option<usize>,
}

impl DomainLimits {
    /// The reservation limit: the most that the domain holds at once.
    pub fn total(bytes: usize) -> Self {
        Self { total: Some(bytes), each: None }
    }

    /// The allocation limit: the most that one request may ask for.
    pub fn each(self, bytes: usize) -> Self {
        Self { each: Some(bytes), ..self }
    }
}

/// What a domain holds, in aligned bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The domain.
    pub domain: DomainId,
    /// Its reservation limit.
    pub limit: Option<usize>,
    /// The most that it has held.
    pub peak: usize,
    bytes: [usize; KINDS],
}

impl Usage {
    /// Of all kinds of memory.
    pub fn total(&self) -> usize {
        self.bytes.iter().sum()
    }

    /// Of one kind of memory.
    pub fn of(&self, memory: MemoryKind) -> usize {
        self.bytes[slot(memory)]
    }
}

/// How many kinds of memory are counted apart. The last count is for all unknown kinds.
const KINDS: usize = 5;

#[inline]
fn slot(memory: MemoryKind) -> usize {
    usize::from(u8::from(memory)).min(KINDS - 1)
}

#[derive(Default)]
struct WaitQueue {
    tickets: u64,
    waiting: BTreeMap<u64, Option<Waker>>,
}

impl WaitQueue {
    fn wake_first(&self) {
        if let Some(Some(waker)) = self.waiting.values().next() {
            waker.wake_by_ref();
        }
    }
}

pub(super) struct DomainState {
    id: DomainId,
    limits: DomainLimits,
    accounts: Accounts,
    bytes: [AtomicUsize; KINDS],
    peak: AtomicUsize,
    /// Locked to reserve bytes within the limit. Giving bytes back locks it only if there are `waiters`.
    queue: Mutex<WaitQueue>,
    waiters: AtomicUsize,
}

impl DomainState {
    pub fn new(id: DomainId, limits: DomainLimits, accounts: &Accounts) -> Self {
        let (bytes, peak, queue, waiters) = Default::default();
        Self { id, limits, accounts: accounts.clone(), bytes, peak, queue, waiters }
    }

    pub fn usage(&self) -> Usage {
        let bytes = self.bytes.each_ref().map(|bytes| bytes.load(SeqCst));
        Usage { domain: self.id, limit: self.limits.total, peak: self.peak.load(Relaxed), bytes }
    }

    #[inline]
    fn total(&self) -> usize {
        self.bytes.iter().map(|bytes| bytes.load(SeqCst)).sum()
    }

    fn has_room(&self, held: usize, bytes: usize) -> bool {
        held.checked_add(bytes).is_some_and(|total| total <= self.limits.total.unwrap_or(isize::MAX as usize))
    }
}

/// A budget of memory with a name. It is cheap to clone and works from any thread.
#[derive(Clone)]
pub struct Domain(pub(super) Arc<DomainState>);

impl Domain {
    /// Its name in failures and events.
    pub fn id(&self) -> DomainId {
        self.0.id
    }

    /// What it holds now.
    pub fn usage(&self) -> Usage {
        self.0.usage()
    }

    /// Reserves `bytes` if there is room now and nobody waits for it. It allocates nothing.
    pub fn try_reserve(&self, memory: MemoryKind, bytes: usize) -> Result<Reservation> {
        let reservation = self.0.accounts.retry_by_policy(|| self.admit(memory, bytes, None))?;
        Ok(reservation.recorded(None))
    }

    /// Waits until there is room for `bytes`. Waiters are served in the order of their calls. A request that
    /// could never fit fails at once.
    ///
    /// # Cancel safety
    /// Dropping the future gives up its place, and reserves nothing.
    pub fn reserve(
        &self,
        memory: MemoryKind,
        bytes: usize,
    ) -> impl Future<Output = Result<Reservation>> + Send + use<> {
        let entry =
            self.0.accounts.retry_by_policy(|| self.check(memory, bytes, None)).map(|()| QueueEntry::take(self));
        async move {
            let entry = entry?;
            Ok(poll_fn(|context| entry.poll(memory, bytes, context.waker())).await.recorded(None))
        }
    }

    fn failure(&self, source: Shortage, memory: MemoryKind, bytes: usize, device: Option<usize>) -> MemoryFailure {
        MemoryFailure { source, domain: self.id(), ..MemoryFailure::physical(memory, bytes, device) }
    }

    /// Whether the request could ever be granted.
    fn check(&self, memory: MemoryKind, bytes: usize, device: Option<usize>) -> Result<(), MemoryFailure> {
        let aligned = memory.aligned(bytes);
        let source = match self.0.limits {
            DomainLimits { each: Some(each), .. } if aligned > each => Shortage::AllocationLimit,
            _ if self.0.has_room(0, aligned) => return Ok(()),
            DomainLimits { total: Some(_), .. } => Shortage::ReservationLimit,
            _ => Shortage::Physical,
        };
        Err(self.failure(source, memory, bytes, device))
    }

    fn admit(&self, memory: MemoryKind, bytes: usize, device: Option<usize>) -> Result<Reservation, MemoryFailure> {
        self.check(memory, bytes, device)?;
        let queue = self.0.queue.lock();
        let fits = queue.waiting.is_empty() && self.0.has_room(self.0.total(), memory.aligned(bytes));
        fits.then(|| self.charge(memory, bytes))
            .ok_or_else(|| self.failure(Shortage::ReservationLimit, memory, bytes, device))
    }

    fn obtain<T>(
        &self,
        device: Option<usize>,
        reserve: impl Fn() -> Result<Reservation, MemoryFailure>,
        bytes: usize,
        mut allocate: impl FnMut() -> Result<T>,
    ) -> Result<(T, Reservation)> {
        let accounts = &self.0.accounts;
        let (allocated, reservation) = accounts.retry_by_policy(|| {
            let reservation = reserve()?;
            match (!accounts.is_fault_due()).then(&mut allocate) {
                None | Some(Err(Error::OutOfMemory { .. })) => {
                    Err(self.failure(Shortage::Physical, reservation.memory, bytes, device))
                }
                Some(allocated) => Ok((allocated, reservation)),
            }
        })?;
        Ok((allocated?, reservation.recorded(device)))
    }
}

#[doc(hidden)]
impl Domain {
    /// Reserves, and only then allocates.
    pub fn allocate<T>(
        &self,
        memory: MemoryKind,
        bytes: usize,
        device: Option<usize>,
        allocate: impl FnMut() -> Result<T>,
    ) -> Result<(T, Reservation)> {
        self.obtain(device, || self.admit(memory, bytes, device), bytes, allocate)
    }

    /// As `allocate`, for bytes that credit has bounded already.
    pub fn allocate_granted<T>(
        &self,
        memory: MemoryKind,
        bytes: usize,
        allocate: impl FnMut() -> Result<T>,
    ) -> Result<(T, Reservation)> {
        self.obtain(None, || Ok(self.charge(memory, bytes)), bytes, allocate)
    }

    /// Counts memory that exists already, whatever the limits.
    #[inline]
    pub fn charge(&self, memory: MemoryKind, bytes: usize) -> Reservation {
        let bytes = memory.aligned(bytes);
        self.add(memory, bytes);
        Reservation { domain: self.clone(), memory, bytes, recorded: None }
    }

    /// For an owner that keeps the domain alive itself, and calls `subtract` with the same arguments.
    #[inline]
    pub fn add(&self, memory: MemoryKind, aligned: usize) {
        self.0.bytes[slot(memory)].fetch_add(aligned, SeqCst);
        let total = self.0.total();
        if total > self.0.peak.load(Relaxed) {
            self.0.peak.fetch_max(total, Relaxed);
        }
    }

    #[inline]
    pub fn subtract(&self, memory: MemoryKind, aligned: usize) {
        self.0.bytes[slot(memory)].fetch_sub(aligned, SeqCst);
        if self.0.waiters.load(SeqCst) > 0 {
            self.0.queue.lock().wake_first();
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.usage().fmt(f)
    }
}

/// A request's place in a domain's `WaitQueue`. Dropping it leaves the queue.
struct QueueEntry {
    domain: Domain,
    ticket: u64,
}

impl QueueEntry {
    fn take(domain: &Domain) -> Self {
        let mut queue = domain.0.queue.lock();
        queue.tickets += 1;
        let ticket = queue.tickets;
        queue.waiting.insert(ticket, None);
        domain.0.waiters.fetch_add(1, SeqCst);
        Self { domain: domain.clone(), ticket }
    }

    fn poll(&self, memory: MemoryKind, bytes: usize, waker: &Waker) -> Poll<Reservation> {
        let Self { domain, ticket } = self;
        let mut queue = domain.0.queue.lock();
        if queue.waiting.keys().next() == Some(ticket) && domain.0.has_room(domain.0.total(), memory.aligned(bytes)) {
            return Poll::Ready(domain.charge(memory, bytes));
        }
        queue.waiting.insert(*ticket, Some(waker.clone()));
        Poll::Pending
    }
}

impl Drop for QueueEntry {
    fn drop(&mut self) {
        let state = &self.domain.0;
        let mut queue = state.queue.lock();
        queue.waiting.remove(&self.ticket);
        state.waiters.fetch_sub(1, SeqCst);
        queue.wake_first();
    }
}

/// Bytes charged to a domain until this is dropped.
#[derive(Debug)]
#[must_use = "dropping a reservation releases it"]
pub struct Reservation {
    domain: Domain,
    memory: MemoryKind,
    bytes: usize,
    /// `Some` if its reservation and release are recorded as events. It holds the GPU's ordinal, if there is one.
    recorded: Option<Option<u32>>,
}

impl Reservation {
    /// The aligned bytes that it holds.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn recorded(mut self, device: Option<usize>) -> Self {
        self.recorded = Some(device.map(|ordinal| ordinal as u32));
        self.record(EventKind::Reserved);
        self
    }

    #[inline]
    fn record(&self, kind: EventKind) {
        if let Some(device) = self.recorded {
            self.domain.0.accounts.record(
                kind,
                self.domain.id(),
                self.memory,
                self.bytes,
                device.map(|gpu| gpu as usize),
            );
        }
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        self.record(EventKind::Released);
        self.domain.subtract(self.memory, self.bytes);
    }
}
