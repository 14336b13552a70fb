//! What a traced rank records, and how that reads in the Trace Event format.

mod render;

pub use render::Renderer;

use crate::selection::Lane;
use crate::wire::Header;
use crate::{Collective, NodeId};

/// A group's identity and its name.
pub type GroupName = (u64, String);

pub enum What {
    /// A call has begun to run. It shows even if it never ends.
    Began {
        group: GroupName,
        collective: Collective,
        number: u64,
        count: u64,
    },
    Ended {
        group: GroupName,
        failure: Option<String>,
    },
    Step {
        reduces: bool,
        bytes: usize,
        sources: usize,
    },
    Handler {
        actor: &'static str,
        message: &'static str,
        from: NodeId,
    },
    Frame {
        header: Header,
        peer: NodeId,
        lane: Lane,
        is_sent: bool,
    },
}

pub struct Record {
    pub what: What,
    pub thread: i32,
    /// In nanoseconds, on the rank's own clock.
    pub start: u64,
    pub end: u64,
}
