//! A window's memory, and the locks and ducts that live in it.

pub mod duct;
pub mod lock;
#[cfg(not(loom))]
mod memory;
#[cfg(all(loom, test))]
mod models;
#[cfg(not(loom))]
mod numbers;

#[cfg(not(loom))]
pub use {
    memory::{DuctCells, Extent, LockWords, WindowFile, WindowMemory},
    numbers::Native,
};
