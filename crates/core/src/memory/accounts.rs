//! All of a rank's domains, its events, and its policy for failures.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::domain::DomainState;
use super::events::EventRing;
use super::{Domain, DomainId, DomainKind, DomainLimits, Event, EventKind, Events, MemoryFailure, MemoryKind, Usage};
use crate::limits::MEMORY_ATTEMPTS;

/// What a policy wants done about a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// Fail the request.
    Decline,
    /// Try again: the policy has freed something.
    Retry,
    /// Give the pools' idle memory to the system, and try again.
    TrimAndRetry,
}

#[doc(hidden)]
pub trait Pools: Send + Sync {
    fn trim(&self);
    fn bytes(&self) -> Option<usize>;
}

type Policy = Arc<dyn Fn(&MemoryFailure, u32) -> Recovery + Send + Sync>;

struct AccountsState {
    rank: usize,
    pools: Box<dyn Pools>,
    domains: Mutex<Vec<Weak<DomainState>>>,
    generation: AtomicU32,
    events: Mutex<EventRing>,
    policy: Mutex<Option<Policy>>,
    /// Counts down to an allocation that is made to fail; 0 for none.
    fault: AtomicUsize,
}

/// A rank's memory domains. It is cheap to clone and works from any thread.
#[derive(Clone)]
pub struct Accounts(Arc<AccountsState>);

impl Accounts {
    /// Makes a domain of your own. `id` is yours to choose, and shows in failures and events.
    pub fn domain(&self, id: u64, limits: DomainLimits) -> Domain {
        self.open(DomainKind::User, id, self.0.generation.fetch_add(1, Relaxed), limits)
    }

    /// What each domain holds. A domain is listed until its last handle and reservation are dropped.
    pub fn usage(&self) -> Vec<Usage> {
        self.0.domains.lock().iter().filter_map(Weak::upgrade).map(|state| state.usage()).collect()
    }

    /// The events from `sequence` on, as far as the ring of the latest 1,024 still has them.
    ///
    /// Reservations, allocations and failures are events. A frame's stay in a queue only counts towards usage.
    pub fn events(&self, sequence: u64) -> Events {
        self.0.events.lock().since(sequence)
    }

    /// Lets `policy` decide whenever a request fails. It gets the failure and how often the request has been
    /// tried, from 1; the eighth failure is final. Without a policy, the first is.
    ///
    /// It runs inside the failing call, perhaps under Conga's locks. It may drop buffers and reservations, but
    /// must not send, make a collective call or drop a message.
    pub fn set_policy(&self, policy: impl Fn(&MemoryFailure, u32) -> Recovery + Send + Sync + 'static) {
        *self.0.policy.lock() = Some(Arc::new(policy));
    }

    pub(super) fn record(
        &self,
        kind: EventKind,
        domain: DomainId,
        memory: MemoryKind,
        bytes: usize,
        device: Option<usize>,
    ) {
        let sampled = matches!(kind, EventKind::Failed(_) | EventKind::Trimmed);
        let (time, pool_bytes) = if sampled { (Some(SystemTime::now()), self.0.pools.bytes()) } else { (None, None) };
        self.0.events.lock().push(Event { sequence: 0, kind, domain, memory, bytes, device, time, pool_bytes });
    }

    /// Repeats `request` for as long as it fails and the policy says so.
    pub(super) fn retry_by_policy<T>(
        &self,
        mut request: impl FnMut() -> Result<T, MemoryFailure>,
    ) -> Result<T, MemoryFailure> {
        let mut attempts = 0;
        loop {
            let failure = match request() {
                Ok(granted) => return Ok(granted),
                Err(failure) => failure,
            };
            let MemoryFailure { source, domain, memory, bytes, device } = failure;
            let record = |kind| self.record(kind, domain, memory, memory.aligned(bytes), device);
            record(EventKind::Failed(source));
            attempts += 1;
            let policy = self.0.policy.lock().clone().filter(|_| attempts < MEMORY_ATTEMPTS);
            match policy.map_or(Recovery::Decline, |policy| policy(&failure, attempts)) {
                Recovery::Decline => return Err(failure),
                Recovery::Retry => {}
                Recovery::TrimAndRetry => {
                    self.0.pools.trim();
                    record(EventKind::Trimmed);
                }
            }
        }
    }

    pub(super) fn is_fault_due(&self) -> bool {
        self.0.fault.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1)
    }
}

#[doc(hidden)]
impl Accounts {
    pub fn new(rank: usize, pools: impl Pools + 'static) -> Self {
        Self(Arc::new(AccountsState {
            rank,
            pools: Box::new(pools),
            domains: Mutex::default(),
            generation: AtomicU32::new(1),
            events: Mutex::default(),
            policy: Mutex::default(),
            fault: AtomicUsize::new(0),
        }))
    }

    pub fn open(&self, kind: DomainKind, id: u64, generation: u32, limits: DomainLimits) -> Domain {
        let state = Arc::new(DomainState::new(DomainId { kind, id, generation, rank: self.0.rank }, limits, self));
        let mut domains = self.0.domains.lock();
        if domains.len() == domains.capacity() {
            domains.retain(|known| known.strong_count() > 0);
        }
        domains.push(Arc::downgrade(&state));
        Domain(state)
    }

    /// Makes the `nth` allocation from now fail, counting from 1. Returns what was left of the last count.
    pub fn fail_allocation(&self, nth: usize) -> usize {
        self.0.fault.swap(nth, Relaxed)
    }

    /// Breaks a reference cycle: a policy may own domains, which own these accounts.
    pub fn forget_policy(&self) {
        let policy = self.0.policy.lock().take();
        drop(policy);
    }
}

impl fmt::Debug for Accounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.usage()).finish()
    }
}
