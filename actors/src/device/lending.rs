//! Tracks which neighbours may have mapped this rank's GPU memory, since CUDA forbids freeing it until they have
//! unmapped it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use conga_core::NodeId;
use conga_core::wire::{Control, Priority};
use conga_kernels::device::{Span, WeakSpan};
use conga_transport::Link;
use parking_lot::Mutex;

pub(super) struct Lent {
    span: WeakSpan,
    pub borrowers: BTreeSet<NodeId>,
}

/// The part of a device's store that other threads use. An allocation is known by the number in its handle.
#[derive(Default)]
pub(super) struct Loans {
    pub own: Mutex<HashMap<u64, Lent>>,
    pub mapped: Mutex<HashSet<u64>>,
}

impl Loans {
    pub fn add_allocation(&self, span: &Span) {
        let allocation = span.handle().expect("it can be lent").allocation;
        self.own.lock().insert(allocation, Lent { span: span.downgrade(), borrowers: BTreeSet::new() });
    }

    pub fn owns(&self, allocation: u64) -> bool {
        self.own.lock().contains_key(&allocation)
    }

    /// `false` if the allocation is another rank's.
    pub fn add_borrower(&self, allocation: u64, rank: NodeId) -> bool {
        self.own.lock().get_mut(&allocation).map(|lent| lent.borrowers.insert(rank)).is_some()
    }

    pub fn remove_borrower(&self, allocation: u64, rank: NodeId) {
        if let Some(lent) = self.own.lock().get_mut(&allocation) {
            lent.borrowers.remove(&rank);
        }
    }

    /// All of an allocation, if it has been lent to `rank`.
    pub fn lent_to(&self, allocation: u64, rank: NodeId) -> Option<Span> {
        self.own.lock().get(&allocation).filter(|lent| lent.borrowers.contains(&rank))?.span.upgrade()
    }
}

/// A peer's request to unmap an allocation. Dropping it tells the peer that this is done.
pub(super) struct UnmapRequest {
    pub peer: Arc<Link>,
    pub allocation: u64,
}

impl Drop for UnmapRequest {
    fn drop(&mut self) {
        self.peer.control(Priority::Critical, &Control::Unmapped { allocation: self.allocation });
    }
}
