//! A device's memory: its own allocations, pools for staging, and neighbours' allocations that it has mapped.
//!
//! The store holds all of it, so that it is freed and unmapped here, and only while no [gate](super::queue) is closed.
//! Pooled GPU memory is kept however long it is idle: a caching allocator would take it, and a call that has worked
//! would then fail.

use std::collections::HashMap;
use std::sync::Arc;

use conga_core::memory::{Domain, DomainId, MemoryKind, Reservation};
use conga_core::wire::{Control, Priority};
use conga_core::{Error, Result};
use conga_kernels::device::{Cuda, Op, Pinned, Span};
use conga_transport::Link;
use conga_transport::loan::Neighbour;
use conga_transport::memory::RankMemory;

use super::lending::UnmapRequest;
use super::{Device, DeviceLoan, SERVING};

/// A pooled size is a power of two from `SMALLEST` up to `LARGEST_STEP`, and a multiple of that beyond it.
const SMALLEST: usize = 64 << 10;
const LARGEST_STEP: usize = 32 << 20;
/// Sweeps for which pinned memory may lie unused before it is freed.
const IDLE_SWEEPS: u32 = 100;

#[derive(PartialEq, Eq)]
enum Role {
    /// A user's buffer. It has no domain if it is another library's memory that was registered.
    Users(Option<DomainId>),
    Pooled(DomainId),
    /// Freed once it is unused and its borrowers have unmapped it.
    Retiring,
}

struct Allocation {
    span: Span,
    role: Role,
    _charge: Option<Reservation>,
}

impl Allocation {
    fn id(&self) -> u64 {
        self.span.handle().expect("it can be lent").allocation
    }
}

/// The fields are dropped in this order.
struct Mapping {
    /// `None` if this GPU cannot reach it.
    span: Option<Span>,
    lender: Arc<Link>,
    /// Until this goes, even a lender that has lost this rank keeps the memory.
    _neighbour: Option<Neighbour>,
    request: Option<Arc<UnmapRequest>>,
}

pub(super) struct Store {
    pub cuda: Arc<Cuda>,
    pub memory: Arc<RankMemory>,
    device: Arc<Device>,
    allocations: Vec<Allocation>,
    /// For each stream, the memory that a batch needs only while it runs. The next batch uses it again.
    temporaries: [Vec<Span>; SERVING + 1],
    pinned: Vec<Pinned>,
    /// Sweeps since pinned memory was last asked for.
    pinned_idle_sweeps: u32,
    mapped: HashMap<u64, Mapping>,
}

impl Store {
    pub fn new(cuda: Arc<Cuda>, device: Arc<Device>) -> Self {
        let (allocations, temporaries, pinned, mapped) = Default::default();
        let memory = device.transport.memory.clone();
        Self { cuda, memory, device, allocations, temporaries, pinned, pinned_idle_sweeps: 0, mapped }
    }

    pub fn allocate_for_user(&mut self, domain: &Domain, bytes: usize) -> Result<Span> {
        let role = Role::Users(Some(domain.id()));
        // Nothing can be freed while a call is queued on a stream. So a dropped buffer is reused then, or a program
        // that always has one queued would grow without bound.
        let fits =
            |each: &&Allocation| each.role == role && (bytes..=bytes.saturating_mul(2)).contains(&each.span.len());
        let is_reusable = |each: &&Allocation| each.span.is_unique() && self.cuda.all_gates_open().is_none();
        match self.allocations.iter().filter(fits).find(is_reusable) {
            Some(dropped) => Ok(dropped.span.slice(0..bytes)),
            None => self.allocate(domain, bytes, role),
        }
    }

    pub fn register(&mut self, span: Span) {
        self.allocations.push(Allocation { span, role: Role::Users(None), _charge: None });
    }

    /// It returns to the pool when the last span of it is dropped.
    pub fn pooled(&mut self, domain: &Domain, bytes: usize) -> Result<Span> {
        let size = bytes.max(SMALLEST).next_power_of_two().min(bytes.max(1).next_multiple_of(LARGEST_STEP));
        let is_idle = |each: &Allocation| each.role == Role::Pooled(domain.id()) && each.span.is_unique();
        let fitting = self.allocations.iter().filter(|each| is_idle(each) && each.span.len() >= size);
        if let Some(allocation) = fitting.min_by_key(|each| each.span.len()) {
            return Ok(allocation.span.slice(0..bytes));
        }
        let whole = self.allocate(domain, size, Role::Pooled(domain.id()))?;
        // It takes the place of a smaller one, so the pool has no more blocks than were ever needed at once.
        if let Some(smaller) = self.allocations.iter().rposition(is_idle) {
            self.retire(smaller);
        }
        Ok(whole.slice(0..bytes))
    }

    /// The temporary buffer with index `place` in a batch on `channel`.
    pub fn temporary(&mut self, channel: usize, place: usize, bytes: usize) -> Result<Span> {
        if let Some(known) = self.temporaries[channel].get(place).filter(|known| known.len() >= bytes) {
            return Ok(known.slice(0..bytes));
        }
        let span = self.pooled(&self.memory.staging.clone(), bytes)?;
        // If memory ran short, `pooled` has emptied the list.
        let known = &mut self.temporaries[channel];
        if place <= known.len() {
            known.splice(place..known.len().min(place + 1), [span.clone()]);
        }
        Ok(span)
    }

    /// Idle pooled memory counts against its domain and the GPU, so a failure frees that and tries again.
    fn obtain<T>(&mut self, allocate: impl Fn(&Self) -> Result<T>) -> Result<T> {
        match allocate(self) {
            Err(Error::OutOfMemory { .. }) => {
                self.recall(false);
                allocate(self)
            }
            other => other,
        }
    }

    fn allocate(&mut self, domain: &Domain, bytes: usize, role: Role) -> Result<Span> {
        let ordinal = Some(self.device.ordinal);
        let (span, charge) =
            self.obtain(|store| domain.allocate(MemoryKind::Device, bytes, ordinal, || store.cuda.allocate(bytes)))?;
        self.device.loans.add_allocation(&span);
        self.allocations.push(Allocation { span: span.clone(), role, _charge: Some(charge) });
        Ok(span)
    }

    pub fn pin(&mut self, bytes: usize) -> Result<Pinned> {
        let (size, ordinal) = (bytes.max(SMALLEST).next_power_of_two(), Some(self.device.ordinal));
        self.pinned_idle_sweeps = 0;
        if let Some(index) = self.pinned.iter().position(|pinned| pinned.len() == size) {
            return Ok(self.pinned.swap_remove(index));
        }
        let (mut pinned, charge) = self.obtain(|store| {
            store.memory.staging.allocate(MemoryKind::Pinned, size, ordinal, || store.cuda.pin(size))
        })?;
        pinned.charge = Some(charge);
        Ok(pinned)
    }

    /// Takes back the pinned memory of operations that have finished, or will never run.
    pub fn recycle(&mut self, ops: Vec<Op>) {
        for op in ops {
            if let Op::Upload { from: pinned, .. } | Op::Download { into: pinned, .. } = op {
                self.pinned.push(pinned);
            }
        }
    }

    /// `None` if this GPU cannot reach the lender's.
    pub fn map(&mut self, loan: &DeviceLoan) -> Result<Option<Span>> {
        let (id, lender) = (loan.handle.allocation, self.device.transport.link(loan.lender as usize)?.clone());
        if !self.mapped.contains_key(&id) {
            // Memory whose loan has ended may be freed at any moment.
            let _neighbour = lender.neighbour();
            lender.loss().map_or(Ok(()), Err)?;
            if loan.ticket != 0 && lender.borrow(loan.ticket).is_err() {
                return Err(Error::invalid("a neighbour has taken back its memory"));
            }
            let span = self.cuda.map(&loan.handle).inspect_err(|error| tracing::debug!(%error, "staging")).ok();
            self.device.loans.mapped.lock().extend(span.is_some().then_some(id));
            self.mapped.insert(id, Mapping { span, lender, _neighbour, request: None });
        }
        let Some(whole) = &self.mapped[&id].span else { return Ok(None) };
        let end = loan.offset.checked_add(loan.len).filter(|end| *end <= whole.len() as u64);
        let end = end.ok_or_else(|| Error::malformed("a loan lies outside its allocation"))?;
        Ok(Some(whole.slice(loan.offset as usize..end as usize)))
    }

    /// The owner hears once the work that uses the mapping has finished.
    pub fn unmap(&mut self, request: Arc<UnmapRequest>) {
        if let Some(mapping) = self.mapped.get_mut(&request.allocation) {
            mapping.request = Some(request);
            self.sweep();
        }
    }

    pub fn tick(&mut self) {
        self.pinned_idle_sweeps = self.pinned_idle_sweeps.saturating_add(1);
        self.sweep();
    }

    fn retire(&mut self, index: usize) {
        let allocation = &mut self.allocations[index];
        allocation.role = Role::Retiring;
        let own = self.device.loans.own.lock();
        let borrowers = own.get(&allocation.id()).into_iter().flat_map(|lent| &lent.borrowers);
        for peer in borrowers.filter_map(|rank| self.device.transport.link(rank.index()).ok()) {
            peer.control(Priority::Critical, &Control::Unmap { allocation: allocation.id() });
        }
    }

    /// Gives up all memory, or all that is unused.
    pub fn recall(&mut self, is_all: bool) {
        (self.temporaries, self.pinned_idle_sweeps) = (Default::default(), u32::MAX);
        for index in 0..self.allocations.len() {
            let Allocation { span, role, .. } = &self.allocations[index];
            if *role != Role::Retiring && (is_all || (matches!(role, Role::Pooled(_)) && span.is_unique())) {
                self.retire(index);
            }
        }
        self.sweep();
    }

    /// Whether some memory waits for neighbours to unmap it.
    pub fn is_retiring(&self) -> bool {
        let own = self.device.loans.own.lock();
        let is_lent = |each: &Allocation| own.get(&each.id()).is_some_and(|lent| !lent.borrowers.is_empty());
        self.allocations.iter().any(|each| each.role == Role::Retiring && is_lent(each))
    }

    /// Frees and unmaps what nobody uses.
    pub fn sweep(&mut self) {
        let quiet = self.cuda.all_gates_open();
        for index in 0..self.allocations.len() {
            let Allocation { span, role, .. } = &self.allocations[index];
            // Until it is withdrawn, a call may still find it by its address. So check again afterwards that it is
            // unused.
            if matches!(role, Role::Users(_)) && span.is_unique() && quiet.is_some() {
                span.withdraw();
                if span.is_unique() {
                    self.retire(index);
                }
            }
        }
        let (transport, loans) = (&self.device.transport, &self.device.loans);
        let may_map = |peer: &Arc<Link>| peer.lost.get().is_none() || peer.maps_our_memory();
        for lent in loans.own.lock().values_mut() {
            lent.borrowers.retain(|rank| transport.link(rank.index()).is_ok_and(may_map));
        }
        let Some(_quiet) = quiet else { return };
        if self.pinned_idle_sweeps > IDLE_SWEEPS {
            self.pinned.clear();
        }
        self.mapped.retain(|id, Mapping { span, lender, request, .. }| {
            let is_wanted = request.is_none() && lender.lost.get().is_none();
            let stays = is_wanted || span.as_ref().is_some_and(|span| !span.is_unique());
            if !stays {
                loans.mapped.lock().remove(id);
            }
            stays
        });
        let mut own = loans.own.lock();
        let freed = Vec::from_iter(self.allocations.extract_if(.., |each| {
            each.role == Role::Retiring
                && each.span.is_unique()
                && own.get(&each.id()).is_none_or(|lent| lent.borrowers.is_empty())
                && own.remove(&each.id()).is_some()
        }));
        // Freeing waits for the device, so unlock first.
        drop((own, freed));
    }
}

impl Drop for Store {
    /// What a neighbour may still have mapped is freed only once it has released this rank's memory.
    fn drop(&mut self) {
        let own = std::mem::take(&mut *self.device.loans.own.lock());
        for allocation in self.allocations.drain(..).map(Arc::new) {
            let borrowers = own.get(&allocation.id()).into_iter().flat_map(|lent| &lent.borrowers);
            for peer in borrowers.filter_map(|rank| self.device.transport.link(rank.index()).ok()) {
                peer.keep_until_released(allocation.clone());
            }
        }
    }
}
