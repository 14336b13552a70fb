//! What the device actor needs of a GPU, so that a test double can stand in for CUDA.

pub mod cuda;
mod kernel;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use conga_core::Result;
pub use kernel::Kernel;

use crate::{Reduction, Stage};

/// Lets another rank on this host map an allocation.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Handle {
    /// Random, and so unique across processes.
    pub allocation: u64,
    pub len: u64,
    pub ipc: [u8; 64],
}

/// Device memory: allocated here, mapped from a neighbour, or the user's.
pub trait Memory: Any + Send + Sync {
    fn address(&self) -> u64;

    /// `None` unless Conga allocated it.
    fn handle(&self) -> Option<&Handle> {
        None
    }
}

#[derive(Clone)]
pub struct Span {
    memory: Arc<dyn Memory>,
    bytes: Range<usize>,
}

impl Span {
    pub fn new(memory: Arc<dyn Memory>, len: usize) -> Self {
        Self { memory, bytes: 0..len }
    }

    pub fn memory(&self) -> &Arc<dyn Memory> {
        &self.memory
    }

    /// Its place in its memory.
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
        self.memory.address() + self.bytes.start as u64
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

/// A point in the user's stream.
pub type Fence = Arc<dyn Any + Send + Sync>;

/// A user's buffer on a device. Whoever uses the span keeps the buffer alive.
#[derive(Clone)]
pub struct DeviceMemory {
    pub ordinal: usize,
    pub span: Span,
    /// The buffer's contents are ready once this is reached.
    pub ready: Fence,
}

/// Host memory that the device can copy to and from without blocking.
pub type Pinned = Box<dyn std::ops::DerefMut<Target = [u8]> + Send>;

pub enum Op {
    After(Fence),
    Clear(Span),
    Combine {
        kernel: Kernel,
        totals: Span,
        next: Span,
    },
    Copy {
        from: Span,
        into: Span,
    },
    Fold {
        reduction: Reduction,
        sources: Vec<(Span, Stage)>,
        into: Span,
        stage: Stage,
        /// A bit for each source, of the same stage, that gets the result too.
        write_back: u32,
    },
    /// Fills `into` from the front of `from`.
    Upload {
        from: Pinned,
        into: Span,
    },
    /// Fills the front of `into`.
    Download {
        from: Span,
        into: Pinned,
    },
}

/// Runs batches of operations in order, and holds their memory until they have finished.
pub trait Stream {
    fn submit(&mut self, batch: Vec<Op>);

    /// The oldest batch, once the device has let go of it.
    fn poll(&mut self) -> Option<(Vec<Op>, Result<()>)>;
}

/// Every call may block.
pub trait Driver: Any + Send + Sync {
    fn allocate(&self, bytes: usize) -> Result<Span>;
    fn map(&self, handle: &Handle) -> Result<Span>;
    fn pin(&self, bytes: usize) -> Result<Pinned>;
    fn stream(self: Arc<Self>) -> Result<Box<dyn Stream>>;
}
