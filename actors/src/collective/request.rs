//! What a call asks for.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use conga_core::choreography::{Blocks, Buffer, Choreography, Order, Placement, Proof, Shape, verify};
use conga_core::wire::Priority;
use conga_core::{Error, Result, Signature};
use conga_kernels::device::Kernel;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::buffer::Operand;

#[derive(Default)]
pub struct Operands {
    pub input: Operand,
    pub output: Operand,
}

impl Operands {
    /// `None` for scratch.
    #[inline]
    pub(super) fn get(&self, buffer: Buffer) -> Option<&Operand> {
        match buffer {
            Buffer::Input => Some(&self.input),
            Buffer::Output => Some(&self.output),
            Buffer::Scratch => None,
        }
    }
}

/// Folds the second slice's elements into the first's.
type HostFold = Arc<dyn Fn(&mut [u8], &[u8]) + Send + Sync>;

/// An operation that the built-in folds do not know.
#[derive(Clone)]
pub struct OwnOp {
    pub on_host: HostFold,
    pub kernel: Option<Kernel>,
}

pub struct Request {
    pub operands: Operands,
    pub placement: Placement,
    pub element_bytes: usize,
    /// How the input and the output divide into ranks' blocks, in elements.
    pub blocks: [Blocks; 2],
    /// The elements in the longest block on any rank.
    pub longest: usize,
    /// It is an all-to-all whose ranks know only their own counts, so `longest` is only this rank's. Each block goes
    /// straight to its rank, in as many slices as it needs, and that rank checks its count.
    pub is_by_pair: bool,
    /// The user's own operation, which replaces the built-in kernels.
    pub fold: Option<Arc<OwnOp>>,
    pub order: Order,
}

impl Request {
    /// A request for a call that works on one buffer, with a built-in operation.
    #[inline]
    pub fn in_place(output: Operand, element_bytes: usize) -> Self {
        let longest = output.bytes() / element_bytes;
        let (operands, blocks) =
            (Operands { input: Operand::default(), output }, [Blocks::Even(longest), Blocks::Even(longest)]);
        Self {
            operands,
            placement: Placement::AsWritten,
            element_bytes,
            blocks,
            longest,
            is_by_pair: false,
            fold: None,
            order: Order::Any,
        }
    }
}

/// Makes the second half of a call from the buffers of its first half. For example, the first half may exchange the
/// counts that the second needs.
pub type FollowUp = Box<dyn FnOnce(&mut Operands) -> (Signature, Result<Request>) + Send>;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub priority: Option<Priority>,
    pub deadline: Option<Duration>,
    pub algorithm: Option<Algorithm>,
    pub reproducible: bool,
    /// The step of `commit` that tagged sends are part of, or 0.
    pub step: u64,
}

/// An algorithm to run collectives with. It is cheap to clone, and remembers what it was verified for.
#[derive(Clone)]
pub struct Algorithm(Arc<Identified>);

struct Identified {
    /// A random number, which stands for the algorithm in the keys of caches.
    id: u64,
    kind: Kind,
}

pub(super) enum Kind {
    Named(String),
    Own(Box<dyn Choreography>, Mutex<FxHashMap<Shape, Result<Proof>>>),
    /// Reduces one rank's input into its output.
    Accumulate,
}

impl Algorithm {
    /// Your own choreography. Each rank verifies it before it first runs on a group of a new shape.
    pub fn new(choreography: impl Choreography) -> Self {
        Self::of(Kind::Own(Box::new(choreography), Mutex::default()))
    }

    /// The built-in of this name, such as `ring`, for whichever collective is called.
    pub fn named(name: &str) -> Self {
        Self::of(Kind::Named(name.into()))
    }

    #[doc(hidden)]
    pub fn accumulate() -> Self {
        Self::of(Kind::Accumulate)
    }

    fn of(kind: Kind) -> Self {
        Self(Arc::new(Identified { id: conga_transport::random() as u64, kind }))
    }

    #[inline]
    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    pub(super) fn kind(&self) -> &Kind {
        &self.0.kind
    }

    #[doc(hidden)]
    pub fn proof(&self, shape: &Shape) -> Result<Proof> {
        let Kind::Own(choreography, proofs) = self.kind() else {
            return Err(Error::invalid("a custom collective needs a choreography of its own"));
        };
        let prove = || guarded("the choreography", || verify(&**choreography, shape))?;
        proofs.lock().entry(shape.clone()).or_insert_with(prove).clone()
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.kind() {
            Kind::Named(name) => name,
            Kind::Own(choreography, _) => choreography.name(),
            Kind::Accumulate => "accumulate",
        };
        f.debug_tuple("Algorithm").field(&name).finish()
    }
}

/// Runs the user's code and turns a panic into an error. That fails the call on every rank, instead of unwinding
/// through the engine.
pub(super) fn guarded<T>(what: &str, code: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code))
        .map_err(|panic| Error::invalid(format!("{what} panicked: {}", crate::panic_text(&*panic))))
}
