//! Memory that processes on one host share. Internal: depend on `conga` instead.
//!
//! Ranks of one job trust each other to follow the protocols here. Lengths and offsets are still checked.
//!
//! A function that is sound only at the right step of a protocol is `unsafe`. The files that are handed out here are
//! for a neighbour to map: as with `/proc/self/mem`, no type can stop a write through one.

#[cfg(not(loom))]
mod anchored;
#[cfg(not(loom))]
mod arena;
#[cfg(not(loom))]
mod copier;
mod doorbell;
mod handover;
#[cfg(not(loom))]
mod heap;
#[cfg(not(loom))]
mod link;
#[cfg(not(loom))]
mod loan;
#[cfg(not(loom))]
mod mapping;
#[cfg(all(loom, test))]
mod models;
#[cfg(not(loom))]
mod peer_arena;
#[cfg(not(loom))]
mod recycled;
mod ring;
#[cfg(not(loom))]
mod scoped;
#[cfg(not(loom))]
mod streaming;
pub mod window;

pub use doorbell::Doorbell;
pub use handover::Handover;
pub use ring::{Consumer, Corrupt, POLLED_BYTES, Producer};
#[cfg(not(loom))]
pub use {
    anchored::{Anchored, View},
    arena::{Arena, Block},
    copier::Copier,
    heap::PeerHeap,
    link::{LinkEnd, MAX_RECORD, RINGS},
    loan::{Lease, Loan},
    peer_arena::{PeerArena, PeerBlock},
    recycled::Recycled,
    scoped::{Lent, Scope, lend},
    streaming::copy_past_caches,
};

#[cfg(loom)]
use loom::sync::atomic;
#[cfg(not(loom))]
use std::sync::atomic;
