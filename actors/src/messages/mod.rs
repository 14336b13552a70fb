//! The receiving side of users' messages: from a frame to an actor's mailbox, and the reply's way back.

mod flow;
mod inbound;
mod letter;
mod mailbox;
mod registry;

pub(crate) use flow::CreditPool;
pub(crate) use inbound::{Inbound, deliver};
pub use letter::{Letter, Receipt};
pub use mailbox::{Mailbox, Next};
pub use registry::Registry;

/// For what every message locks, and other threads seldom do. Unlocking it takes no locked instruction.
pub(crate) type BriefLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;
