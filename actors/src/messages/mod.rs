//! The receiving side of users' messages: from a frame to an actor's mailbox, and the reply's way back.

mod deadlock;
mod flow;
mod handlers;
mod inbound;
mod letter;
mod mailbox;
mod pause;
mod registry;
mod waiter;

pub(crate) use deadlock::follow_search;
pub(crate) use flow::CreditPool;
pub(crate) use inbound::{Inbound, deliver};
pub use letter::{Letter, Receipt};
pub use mailbox::{Mailbox, Next};
pub use registry::Registry;
pub use waiter::Scope;
pub(crate) use waiter::{Awaited, Entry, Wait};

/// For what every message locks, and other threads seldom do. Unlocking it takes no locked instruction.
pub(crate) type BriefLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;
