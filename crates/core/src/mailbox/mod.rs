//! The rules of an actor's mailbox: which letter is next, which must wait, and when a flush may be answered. A *letter*
//! is a message that has arrived, and a *flow* is one sender's letters at one priority. The mailbox's owner keeps these
//! parts behind one lock, and runs the handlers.

mod flushes;
mod handlers;
mod letters;
mod pause;

pub use flushes::Flushes;
pub use handlers::{Account, Budget, handler_cost};
pub use letters::{Letters, Queued};
pub use pause::{Addressee, Pause, Unsent, Visits};

use crate::NodeId;
use crate::wire::Priority;

/// Tells one actor's flows apart.
pub type Source = (NodeId, Priority);
