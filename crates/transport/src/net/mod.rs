//! Listening, and proving the job's key, for the lanes and for membership.

pub mod crypto;
pub mod descriptors;
pub(crate) mod handshakes;
mod listeners;
pub mod proof;
mod scope;
pub mod unix;

pub use handshakes::HandshakeLimiter;
pub use listeners::Listeners;
pub(crate) use listeners::accept_each;
pub use scope::{Scope, interfaces, machine};
