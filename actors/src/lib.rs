//! The actors of a rank, and the protocols that they run over its links. Internal: depend on `conga` instead.
//!
//! A protocol's state lives behind short locks, so that any thread can start a call and whichever drives the worker can
//! hand it a frame. Its actor runs on the helper thread, and gets what is rare: ticks, and news of peers.
#![deny(unsafe_code)]

#[macro_use(alert)]
extern crate conga_transport;

/// Makes each type an actix message with no reply.
macro_rules! messages {
    ($($message:ty),*) => {$(
        impl actix::Message for $message {
            type Result = ();
        }
    )*};
}

pub fn panic_text(panic: &(dyn std::any::Any + Send)) -> String {
    const LONGEST: usize = 4096;
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("a panic with no text").chars().take(LONGEST).collect()
}

mod buffer;
mod calibration;
pub mod collective;
mod connection;
pub mod device;
mod membership;
pub mod messages;
mod node;
mod profile;
mod publishing;
mod runtime;
mod services;
#[cfg(feature = "simulation")]
pub mod simulation;
pub mod tagged;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
pub mod trace;
pub mod window;

pub use buffer::{Buffer, Gpu, Memory, Operand, locate_buffer};
pub use calibration::counterparts;
pub use membership::Witness;
pub use node::Node;
pub use runtime::Runtime;
pub use services::Services;
