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

/// Fails where `vec!` would abort.
pub fn zeroed_vec<T: bytemuck::Zeroable>(len: usize) -> crate::Result<Vec<T>> {
    let exhausted = |()| MemoryFailure::physical(MemoryKind::Host, len.saturating_mul(size_of::<T>()), None).into();
    bytemuck::try_zeroed_vec(len).map_err(exhausted)
}
