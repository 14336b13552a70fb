//! A device's memory: its own allocations, pools for staging, and neighbours' allocations that it has mapped.

use std::collections::{BTreeSet, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use conga_core::memory::{Domain, DomainId, MemoryKind, Reservation};
use conga_core::wire::{Control, Priority};
use conga_core::{Error, NodeId, Result};
use conga_kernels::device::{Driver, Pinned, Span};
use conga_transport::memory::{Charged, Memories};
use conga_transport::{Link, Transport};
use parking_lot::Mutex;

use super::DeviceLoan;

/// Pooled sizes are powers of two from the first up, and multiples of the second beyond that.
const SMALLEST: usize = 64 << 10;
const LARGEST_STEP: usize = 256 << 20;
/// Sweeps for which pooled memory may lie unused before it is freed.
const IDLE_SWEEPS: u32 = 100;

/// For each of a device's allocations, the ranks that may have it mapped.
#[derive(Default)]
pub(super) struct Borrowers(Mutex<HashMap<u64, BTreeSet<NodeId>>>);

impl Borrowers {
    /// `false` if the allocation is another rank's.
    pub fn add(&self, allocation: u64, rank: NodeId) -> bool {
        self.0.lock().get_mut(&allocation).map(|ranks| ranks.insert(rank)).is_some()
    }

    pub fn remove(&self, allocation: u64, rank: NodeId) {
        self.0.lock().get_mut(&allocation).map(|ranks| ranks.remove(&rank));
    }
}

/// Answers the peer when it is dropped.
pub(super) struct UnmapRequest {
    pub peer: Arc<Link>,
    pub allocation: u64,
}

impl Drop for UnmapRequest {
    fn drop(&mut self) {
        self.peer.control(Priority::Critical, &Control::Unmapped { allocation: self.allocation });
    }
}

#[derive(PartialEq, Eq)]
enum Role {
    Users,
    Pooled {
        domain: DomainId,
        idle_sweeps: u32,
    },
    /// Freed once its borrowers have unmapped it.
    Retiring,
}

struct Allocation {
    span: Span,
    id: u64,
    role: Role,
    _charge: Reservation,
}

impl Allocation {
    fn is_unused(&self) -> bool {
        Arc::strong_count(self.span.memory()) == 1
    }
}

struct ChargedPin(Charged<Pinned>);

impl Deref for ChargedPin {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for ChargedPin {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// What a store has of its rank.
pub(super) struct Owner {
    pub ordinal: usize,
    pub transport: Arc<Transport>,
    pub borrowers: Arc<Borrowers>,
}

pub(super) struct Store {
    pub driver: Arc<dyn Driver>,
    pub memory: Arc<Memories>,
    ordinal: usize,
    transport: Arc<Transport>,
    borrowers: Arc<Borrowers>,
    /// Holding them all means that they are freed on this thread.
    allocations: Vec<Allocation>,
    pinned: Vec<Pinned>,
    /// Sweeps since pinned memory was last asked for.
    pinned_idle_sweeps: u32,
    mapped: HashMap<u64, Span>,
}

impl Store {
    pub fn new(driver: Arc<dyn Driver>, Owner { ordinal, transport, borrowers }: Owner) -> Self {
        let (allocations, pinned, mapped) = Default::default();
        let memory = transport.memory.clone();
        Self { driver, memory, ordinal, transport, borrowers, allocations, pinned, pinned_idle_sweeps: 0, mapped }
    }

    pub fn allocate_for_user(&mut self, domain: &Domain, bytes: usize) -> Result<Span> {
        self.allocate(domain, bytes, Role::Users)
    }

    /// It returns to the pool when the last span of it is dropped.
    pub fn pooled(&mut self, domain: &Domain, bytes: usize) -> Result<Span> {
        let (size, fresh) = (
            bytes.max(SMALLEST).next_power_of_two().min(bytes.max(1).next_multiple_of(LARGEST_STEP)),
            Role::Pooled { domain: domain.id(), idle_sweeps: 0 },
        );
        let mut pooled = self
            .allocations
            .iter_mut()
            .filter(|each| matches!(each.role, Role::Pooled { domain: id, .. } if id == domain.id()));
        let whole = match pooled.find(|each| each.span.len() == size && each.is_unused()) {
            Some(allocation) => {
                allocation.role = fresh;
                allocation.span.clone()
            }
            None => self.allocate(domain, size, fresh)?,
        };
        Ok(whole.slice(0..bytes))
    }

    /// Idle pooled memory counts against its domain and the GPU, so a failure frees that and tries again.
    fn obtain<T>(&mut self, allocate: impl Fn(&Self) -> Result<T>) -> Result<T> {
        match allocate(self) {
            Err(Error::OutOfMemory { .. }) => {
                self.sweep(0);
                allocate(self)
            }
            other => other,
        }
    }

    fn allocate(&mut self, domain: &Domain, bytes: usize, role: Role) -> Result<Span> {
        let (span, _charge) = self.obtain(|store| {
            domain.allocate(MemoryKind::Device, bytes, Some(store.ordinal), || store.driver.allocate(bytes))
        })?;
        let id = span.memory().handle().expect("the driver's allocations can be mapped").allocation;
        self.borrowers.0.lock().insert(id, BTreeSet::new());
        self.allocations.push(Allocation { span: span.clone(), id, role, _charge });
        Ok(span)
    }

    pub fn pin(&mut self, bytes: usize) -> Result<Pinned> {
        let size = bytes.max(SMALLEST).next_power_of_two();
        self.pinned_idle_sweeps = 0;
        if let Some(index) = self.pinned.iter().position(|pinned| pinned.len() == size) {
            return Ok(self.pinned.swap_remove(index));
        }
        let pinned = self.obtain(|store| {
            store.memory.staging.allocate(MemoryKind::Pinned, size, Some(store.ordinal), || store.driver.pin(size))
        })?;
        Ok(Box::new(ChargedPin(pinned.into())))
    }

    pub fn unpin(&mut self, pinned: Pinned) {
        self.pinned.push(pinned);
    }

    pub fn map(&mut self, loan: &DeviceLoan) -> Result<Span> {
        let whole = match self.mapped.get(&loan.handle.allocation) {
            Some(whole) => whole,
            None => &*self.mapped.entry(loan.handle.allocation).or_insert(self.driver.map(&loan.handle)?),
        };
        let end = loan.offset.checked_add(loan.len).filter(|end| *end <= whole.len() as u64);
        let end = end.ok_or_else(|| Error::malformed("a loan lies outside its allocation"))?;
        Ok(whole.slice(loan.offset as usize..end as usize))
    }

    pub fn unmap(&mut self, allocation: u64) {
        self.mapped.remove(&allocation);
    }

    pub fn tick(&mut self) {
        self.sweep(IDLE_SWEEPS);
    }

    /// Whether some memory only waits for neighbours to unmap it.
    pub fn is_retiring(&self) -> bool {
        self.allocations.iter().any(|allocation| allocation.role == Role::Retiring)
    }

    /// Frees what nobody uses. CUDA forbids that while a neighbour has it mapped, so those are asked first.
    fn sweep(&mut self, patience: u32) {
        self.pinned_idle_sweeps = self.pinned_idle_sweeps.saturating_add(1);
        if self.pinned_idle_sweeps > patience {
            self.pinned.clear();
        }
        let transport = &self.transport;
        let mut borrowers = self.borrowers.0.lock();
        let freed: Vec<_> = self
            .allocations
            .extract_if(.., |allocation| {
                let unused = allocation.is_unused();
                let ranks = borrowers.entry(allocation.id).or_default();
                let may_map = |peer: &Arc<Link>| peer.lost.get().is_none() || peer.maps_our_memory();
                ranks.retain(|rank| transport.link(rank.index()).is_ok_and(may_map));
                match &mut allocation.role {
                    _ if !unused => return false,
                    Role::Pooled { idle_sweeps, .. } if *idle_sweeps < patience => {
                        *idle_sweeps += 1;
                        return false;
                    }
                    Role::Retiring => {}
                    role => {
                        *role = Role::Retiring;
                        for peer in ranks.iter().filter_map(|rank| transport.link(rank.index()).ok()) {
                            peer.control(Priority::Critical, &Control::Unmap { allocation: allocation.id });
                        }
                    }
                }
                ranks.is_empty() && borrowers.remove(&allocation.id).is_some()
            })
            .collect();
        // Freeing waits for the device, so the lock goes first.
        drop((borrowers, freed));
    }
}
