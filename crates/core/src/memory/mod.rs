//! Memory domains: every byte that a rank holds is charged to one.

mod accounts;
mod domain;
mod events;
mod labels;
#[cfg(test)]
mod tests;

pub use accounts::{Accounts, Pools, Recovery};
pub use domain::{Domain, DomainLimits, Reservation, Usage};
pub use events::{Event, EventKind, Events};
pub use labels::{DomainId, DomainKind, MemoryFailure, MemoryKind, Shortage};
