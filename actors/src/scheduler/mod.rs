//! The sending side of users' messages: what may go out next, and what waits for credit or an answer.

mod answers;
mod backlog;
mod flow;
mod flows;
mod outbox;

pub use answers::{Answer, Answered};
pub(crate) use flow::FlowKey;
pub use flow::{Address, MessageType};
pub use outbox::Envelope;
pub(crate) use outbox::{BACKLOG, Outbox, Ticket};
