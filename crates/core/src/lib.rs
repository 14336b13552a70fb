//! The parts of Conga that do no I/O. Internal: depend on `conga` instead.
#![forbid(unsafe_code)]

pub mod agreement;
pub mod algorithms;
mod catalogue;
pub mod choreography;
pub mod closing;
pub mod credit;
pub mod dialling;
mod element;
mod error;
pub mod journal;
pub mod ledger;
pub mod limits;
pub mod mailbox;
pub mod matching;
pub mod membership;
pub mod memory;
pub mod numbered;
pub mod openings;
pub mod operations;
pub mod outbox;
pub mod path;
pub mod pending;
pub mod revoking;
pub mod roll_call;
pub mod selection;
mod signature;
pub mod timers;
pub mod trace;
pub mod wire;

pub use element::{Bool, DataType, Element, ElementCode, Located, ReduceOp, Sealed, StructDigest, e4m3, e5m2};
pub use error::{Departure, Error, Result, Revocation, list as list_ranks};
pub use signature::{Collective, Signature, digest};

/// A process's identity for the life of the job: its rank at start-up or when it joined, which renumbering never
/// changes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct NodeId(pub u32);

impl NodeId {
    /// What a client calls itself. Each rank that it uses gives it a higher number of its own.
    pub const CLIENT: Self = Self(limits::RANKS as u32);

    #[inline]
    pub fn is_client(self) -> bool {
        self >= Self::CLIENT
    }

    /// As a subject in a sentence.
    pub fn title(self) -> String {
        if self.is_client() { "the client".into() } else { format!("rank {}", self.0) }
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<NodeId> for u64 {
    #[inline]
    fn from(id: NodeId) -> Self {
        id.0.into()
    }
}
