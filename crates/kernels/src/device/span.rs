//! Ranges of device memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

/// The memory that this process can lend, by address and number. Registered ranges may overlap.
static LENDABLE: Mutex<BTreeMap<(u64, u64), WeakSpan>> = Mutex::new(BTreeMap::new());

/// Lets another rank on this host map an allocation.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Handle {
    /// Random, and so unique across processes.
    pub allocation: u64,
    pub(super) len: u64,
    /// CUDA refuses to open a process's own handles, so a rank in the same process goes by these.
    pub(super) process: u64,
    pub(super) ordinal: u64,
    pub(super) address: u64,
    /// Where the allocation starts in the memory that `ipc` maps. `ipc` is all zeros on a system without CUDA IPC.
    pub(super) offset: u64,
    pub(super) ipc: [u8; 64],
}

struct Memory {
    address: u64,
    handle: Option<Handle>,
    /// What frees or unmaps it.
    _owner: Box<dyn Send + Sync>,
}

/// Part of some memory: allocated here, mapped from a neighbour, or the user's.
#[derive(Clone)]
pub struct Span {
    memory: Arc<Memory>,
    bytes: Range<usize>,
}

pub struct WeakSpan {
    memory: Weak<Memory>,
    len: usize,
}

impl WeakSpan {
    pub fn upgrade(&self) -> Option<Span> {
        Some(Span { memory: self.memory.upgrade()?, bytes: 0..self.len })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Memory {
    fn withdraw(&self) {
        if let Some(handle) = self.handle {
            LENDABLE.lock().remove(&(self.address, handle.allocation));
        }
    }
}

impl Span {
    pub(super) fn new(address: u64, len: usize, handle: Option<Handle>, owner: impl Send + Sync + 'static) -> Self {
        let span = Self { memory: Arc::new(Memory { address, handle, _owner: Box::new(owner) }), bytes: 0..len };
        if let Some(handle) = handle {
            LENDABLE.lock().insert((address, handle.allocation), span.downgrade());
        }
        span
    }

    /// Memory that the user names by address. If it lies in memory that can be lent, it is part of that.
    pub(super) fn at(address: u64, len: usize) -> Self {
        let around = LENDABLE.lock().range(..=(address, u64::MAX)).rev().find_map(|((start, _), whole)| {
            let start = (address - start) as usize;
            (len > 0 && start.checked_add(len)? <= whole.len).then(|| whole.upgrade())?.zip(Some(start))
        });
        around.map_or_else(|| Self::new(address, len, None, ()), |(whole, start)| whole.slice(start..start + len))
    }

    /// A weak reference to its memory, from the start of that memory to the end of this span.
    pub fn downgrade(&self) -> WeakSpan {
        WeakSpan { memory: Arc::downgrade(&self.memory), len: self.bytes.end }
    }

    /// Whether no other span holds its memory.
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.memory) == 1
    }

    /// Removes its memory from the table of lendable memory, so that its address no longer finds it.
    pub fn withdraw(&self) {
        self.memory.withdraw();
    }

    /// `None` unless it can be lent.
    pub fn handle(&self) -> Option<&Handle> {
        self.memory.handle.as_ref()
    }

    /// Its range within its memory.
    pub fn bytes(&self) -> Range<usize> {
        self.bytes.clone()
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn address(&self) -> u64 {
        self.memory.address + self.bytes.start as u64
    }

    /// Whether both are the same bytes of the same memory.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory) && self.bytes == other.bytes
    }

    pub fn slice(&self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.len());
        Self { memory: self.memory.clone(), bytes: self.bytes.start + part.start..self.bytes.start + part.end }
    }
}
