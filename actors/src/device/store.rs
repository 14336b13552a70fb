//! A device's memory: its own allocations, pools for staging, and neighbours' allocations that it has mapped.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use conga_core::wire::{Control, Priority};
use conga_core::{Error, NodeId, Result};
use conga_kernels::device::{Driver, Pinned, Span};
use parking_lot::Mutex;

use super::DeviceLoan;
use crate::{Node, Peer};

/// Pooled sizes are powers of two from here up.
const SMALLEST: usize = 64 << 10;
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
    pub peer: Arc<Peer>,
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
        idle_sweeps: u32,
    },
    /// Freed once its borrowers have unmapped it.
    Retiring,
}

struct Allocation {
    span: Span,
    id: u64,
    role: Role,
}

impl Allocation {
    fn is_unused(&self) -> bool {
        Arc::strong_count(self.span.memory()) == 1
    }
}

pub(super) struct Store {
    pub driver: Arc<dyn Driver>,
    node: Weak<Node>,
    borrowers: Arc<Borrowers>,
    /// Holding them all means that they are freed on this thread.
    allocations: Vec<Allocation>,
    pinned: Vec<Pinned>,
    mapped: HashMap<u64, Span>,
}

impl Store {
    pub fn new(driver: Arc<dyn Driver>, node: Weak<Node>, borrowers: Arc<Borrowers>) -> Self {
        Self { driver, node, borrowers, allocations: Vec::new(), pinned: Vec::new(), mapped: HashMap::new() }
    }

    pub fn allocate_for_user(&mut self, bytes: usize) -> Result<Span> {
        self.allocate(bytes, Role::Users)
    }

    /// It returns to the pool when the last span of it is dropped.
    pub fn pooled(&mut self, bytes: usize) -> Result<Span> {
        let (size, fresh) = (bytes.max(SMALLEST).next_power_of_two(), Role::Pooled { idle_sweeps: 0 });
        let mut pooled = self.allocations.iter_mut().filter(|each| matches!(each.role, Role::Pooled { .. }));
        let whole = match pooled.find(|each| each.span.len() == size && each.is_unused()) {
            Some(allocation) => {
                allocation.role = fresh;
                allocation.span.clone()
            }
            None => self.allocate(size, fresh)?,
        };
        Ok(whole.slice(0..bytes))
    }

    fn allocate(&mut self, bytes: usize, role: Role) -> Result<Span> {
        let span = match self.driver.allocate(bytes) {
            Err(Error::OutOfMemory { .. }) => {
                self.sweep(0);
                self.driver.allocate(bytes)
            }
            other => other,
        }?;
        let id = span.memory().handle().expect("the driver's allocations can be mapped").allocation;
        self.borrowers.0.lock().insert(id, BTreeSet::new());
        self.allocations.push(Allocation { span: span.clone(), id, role });
        Ok(span)
    }

    pub fn pin(&mut self, bytes: usize) -> Result<Pinned> {
        let size = bytes.max(SMALLEST).next_power_of_two();
        match self.pinned.iter().position(|pinned| pinned.len() == size) {
            Some(index) => Ok(self.pinned.swap_remove(index)),
            None => self.driver.pin(size),
        }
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
        let Some(node) = self.node.upgrade() else { return };
        let mut borrowers = self.borrowers.0.lock();
        let freed: Vec<_> = self
            .allocations
            .extract_if(.., |allocation| {
                let unused = allocation.is_unused();
                let ranks = borrowers.entry(allocation.id).or_default();
                ranks.retain(|rank| node.peer(rank.index()).is_ok_and(|peer| peer.lost.get().is_none()));
                match &mut allocation.role {
                    _ if !unused => return false,
                    Role::Pooled { idle_sweeps } if *idle_sweeps < patience => {
                        *idle_sweeps += 1;
                        return false;
                    }
                    Role::Retiring => {}
                    role => {
                        *role = Role::Retiring;
                        for peer in ranks.iter().filter_map(|rank| node.peer(rank.index()).ok()) {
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
