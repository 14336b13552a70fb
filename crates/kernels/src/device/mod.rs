//! GPUs. Without the feature `cuda`, none can be opened.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod kernel;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod span;

#[cfg(not(feature = "cuda"))]
pub use absent::*;
#[cfg(feature = "cuda")]
pub use cuda::*;
pub use kernel::Kernel;
pub use span::{Handle, Span, WeakSpan};

use crate::{Reduction, Stage};

/// How many buffers one fold can read.
pub const MOST_SOURCES: usize = 32;

/// A user's buffer on a device. Whoever uses the span keeps the buffer alive.
#[derive(Clone)]
pub struct DeviceMemory {
    pub ordinal: usize,
    pub span: Span,
    /// The buffer's contents are ready once this is reached.
    pub ready: Fence,
}

/// One step of a batch on a [`Stream`].
pub enum Op {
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
        /// At most [`MOST_SOURCES`].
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
