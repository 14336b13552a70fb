//! The Linux side.

pub mod native;

#[cfg(not(feature = "portable"))]
pub mod cpus;
#[cfg(not(feature = "portable"))]
pub mod memory;
#[cfg(not(feature = "portable"))]
pub mod names;
#[cfg(not(feature = "portable"))]
pub mod process;
#[cfg(not(feature = "portable"))]
pub mod sockets;
#[cfg(not(feature = "portable"))]
pub mod time;
