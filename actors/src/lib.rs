//! The actors of a rank, and its lanes. Internal: depend on `conga` instead.
//!
//! State that senders need lives behind short locks, so any thread may send. Everything that arrives is
//! handled on the rank's thread.
#![forbid(unsafe_code)]

/// A warning that users must see even if they have set up no `tracing` subscriber.
#[macro_export]
macro_rules! alert {
    ($($text:tt)*) => {
        if tracing::dispatcher::has_been_set() {
            tracing::warn!($($text)*);
        } else {
            // `eprintln!` would panic on a closed pipe, and take an actor's thread down.
            let line = format!("conga: {}\n", format_args!($($text)*));
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        }
    };
}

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
mod census;
pub mod collective;
mod connection;
pub mod device;
mod dialling;
mod journal;
pub mod lanes;
mod loan;
mod membership;
pub mod memory;
pub mod messages;
mod meter;
mod node;
mod peer;
mod poller;
mod profile;
mod recycled;
mod runtime;
pub mod scheduler;
mod seats;
mod settings;
mod silence;
#[cfg(feature = "simulation")]
pub mod simulation;
pub mod tagged;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
pub mod trace;
pub mod waits;
pub mod window;

pub use buffer::{Buffer, Gpu, Memory, Operand, look_at};
pub use calibration::counterparts;
pub use conga_core::selection::Lane;
pub use membership::{Witness, WitnessAddress, is_same_user};
pub use meter::Traffic;
pub use node::Node;
pub use peer::Peer;
pub use poller::give_turns;
pub use profile::cpus;
pub use runtime::Runtime;
pub use settings::{Budgets, Key, Settings};
