//! Carries frames between ranks. Internal: depend on `conga` instead.
//!
//! A [`Link`] is the way to one peer, over one or more [`lanes`]. Any thread may send on it. What arrives is read by
//! the [`Worker`], which any thread may drive, and is handed to the rank's [`Receiver`].
#![cfg_attr(not(feature = "fabric"), allow(dead_code, unused_imports, reason = "only that lane uses some of the link"))]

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

mod body;
mod credit;
mod disposal;
pub mod lane;
pub mod lanes;
mod link;
pub mod loan;
pub mod memory;
pub mod net;
mod payload;
mod peers;
mod settings;
mod signal;
#[cfg(feature = "simulation")]
pub mod simulation;
mod spinning;
mod transport;
pub mod turns;
pub mod waits;
mod worker;

pub use body::Body;
pub use credit::CreditCounter;
pub use link::{CallBuffer, FrameTracer, Inlet, Landing, Link, Place, Receiver, Traffic, Via, clock};
pub use payload::{Payload, TINY_BYTES};
pub use peers::PeerTable;
pub use settings::{Budgets, Key, Settings, WitnessAddress, random};
pub use spinning::BriefLock;
pub use transport::Transport;
pub use worker::{RingReader, Wait, Worker, while_blocking};
