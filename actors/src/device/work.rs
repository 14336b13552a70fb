//! What the protocols ask of a GPU.

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use conga_kernels::device::{Handle, Kernel, Span};
use conga_kernels::{Reduction, Stage};

/// The most that a send or a window's operation copies at once within a GPU, or takes in from one that it cannot map.
pub(crate) const STAGING_BYTES: usize = 32 << 20;

/// Device memory that a neighbour may read until it says that it has.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct DeviceLoan {
    pub handle: Handle,
    pub lender: u64,
    pub offset: u64,
    pub len: u64,
    /// 1 if the borrower may overwrite it with the result that the lender waits for.
    pub writable: u64,
    /// The ticket by which the loan is checked. It is 0 for a window's operation, whose buffer is kept until the target
    /// has answered or died.
    pub ticket: u64,
}

impl DeviceLoan {
    /// Its parts of at most `most` bytes, each with its place in the whole.
    pub fn parts(self, most: usize) -> impl Iterator<Item = (std::ops::Range<usize>, Self)> {
        let len = self.len as usize;
        (0..len).step_by(most).map(move |start| {
            let part = start..len.min(start + most);
            (part.clone(), Self { offset: self.offset.saturating_add(start as u64), len: part.len() as u64, ..self })
        })
    }
}

pub(crate) enum Input {
    Local(Span),
    Lent(DeviceLoan),
    /// Staged through pinned memory.
    Host(Bytes),
}

impl Input {
    pub fn len(&self) -> usize {
        match self {
            Self::Local(span) => span.len(),
            Self::Lent(loan) => loan.len as usize,
            Self::Host(bytes) => bytes.len(),
        }
    }
}

pub(crate) struct Fold {
    pub inputs: Vec<(Input, Stage)>,
    pub into: Span,
    pub stage: Stage,
    /// `None` for a copy of the one input.
    pub reduction: Option<Reduction>,
    /// A user's kernel, which replaces the built-in one.
    pub kernel: Option<Kernel>,
    /// A bit for each input that gets the result too. Those are mapped, and one kernel takes all inputs.
    pub write_back: u32,
}

pub(crate) enum Work {
    /// `None` for a fold with nothing to do, which still finishes in its turn.
    Fold(Option<Fold>),
    /// Copies the spans, one after another, into memory that can be lent.
    Snapshot(Vec<Span>),
    /// Copies the spans to the host.
    Download(Vec<Span>),
    /// Fills the spans one after another.
    Scatter(Input, Vec<Span>),
    /// Allocates memory that can be lent, and charges it to the scratch domain.
    Scratch(usize),
    /// As `Scratch`, for the staging domain.
    Staging(usize),
    /// Gives what a neighbour has lent, unless this GPU cannot map it.
    Map(DeviceLoan),
    Clear(Span),
}

impl Work {
    pub(super) fn inputs(&mut self) -> Vec<&mut Input> {
        match self {
            Self::Fold(Some(fold)) => fold.inputs.iter_mut().map(|(input, _)| input).collect(),
            Self::Scatter(input, _) => vec![input],
            _ => Vec::new(),
        }
    }
}

#[derive(Default)]
pub(crate) struct WorkOutput {
    pub span: Option<Span>,
    pub bytes: Bytes,
}
