//! Users' messages: from a send to its frame, from the frame to an actor's mailbox, and the reply's way back.

mod abandoned;
mod deadlock;
mod demand;
mod draining;
mod flow;
mod inbound;
mod items;
mod letter;
mod mailbox;
mod messenger;
mod peer;
mod registry;
mod sends;
mod waiter;

pub use abandoned::Detour;
use conga_transport::BriefLock;
pub use demand::Demand;
pub use items::Items;
pub use letter::{Letter, Receipt};
pub use mailbox::{Mailbox, Next};
pub use messenger::Messenger;
pub use peer::{Answer, Peer};
pub use registry::Registry;
pub use sends::{Admission, Request, flushing};
pub use waiter::Scope;
