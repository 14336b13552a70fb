//! Listening, and proving the job's key, for the lanes and for membership.

pub(crate) mod crypto;
pub mod descriptors;
mod listeners;
pub mod proof;
mod scope;
pub(crate) mod strangers;
pub mod unix;

pub use listeners::Listeners;
pub(crate) use listeners::accept_each;
pub use scope::{Scope, interfaces, machine};
pub use strangers::Strangers;
