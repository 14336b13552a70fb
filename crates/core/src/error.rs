//! What can go wrong.

use std::time::Duration;
use std::{fmt, io};

use crate::choreography::{Choreography, Flaw};
use crate::memory::MemoryFailure;
use crate::{Collective, DataType, Signature};

/// The result of a Conga call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Later versions may add variants, but no fields to these.
///
/// A `rank` is a number in the job, an `actor`, `group`, `window` or `message` is a name, and a `problem` is text for
/// people. For a failure of your own where Conga takes its `Result`, return [`Invalid`](Self::Invalid).
///
/// `Debug` prints the same sentence as `Display`, since that is what `unwrap` and a failing `main` show.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A `CONGA_*` variable, or the same setting made in code, is wrong.
    #[error("{name}: {problem}")]
    Setting { name: &'static str, problem: String },
    /// The job could not be formed.
    #[error("start-up failed: {problem}")]
    Startup { problem: String },
    /// The other side was built with another version of the protocol or of rkyv's format.
    #[error("the peer speaks protocol {theirs}, but this rank speaks {ours}")]
    Version { ours: String, theirs: String },
    /// An argument is wrong.
    #[error("{problem}")]
    Invalid { problem: String },
    /// What was `asked` is more than the `most` that the named `limit` allows.
    #[error("{asked} is over the limit of {most} ({limit})")]
    Limit { limit: &'static str, most: usize, asked: usize },
    /// The `rank`, as it was passed, is outside a job or group of that `size`.
    #[error("there is no rank {rank} among {size}")]
    NoSuchRank { rank: usize, size: usize },
    /// Another rank is gone.
    #[error("rank {rank} {how}")]
    RankLost { rank: usize, how: Departure },
    /// The caller's own rank has shut down.
    #[error("{} has shut down", crate::NodeId(*rank as u32).title())]
    ShutDown { rank: usize },
    /// A running actor on that rank already has the name.
    #[error("an actor named {actor:?} is already running on rank {rank}")]
    NameTaken { rank: usize, actor: String },
    /// The rank finished its main without an actor of that name.
    #[error("rank {rank} returned from main and has no actor named {actor:?}")]
    NoSuchActor { rank: usize, actor: String },
    /// No living rank has an actor of the pool's name.
    #[error("no rank has an actor named {actor:?} now")]
    EmptyPool { actor: String },
    /// The name belongs to an actor of another type.
    #[error("actor {actor:?} on rank {rank} is a {found}, not a {expected}")]
    ActorType { rank: usize, actor: String, expected: &'static str, found: String },
    /// The actor stopped before it handled or answered a message.
    #[error("actor {actor:?} on rank {rank} has stopped")]
    ActorStopped { rank: usize, actor: String },
    /// A handler panicked, which stops its actor.
    #[error("actor {actor:?} on rank {rank} panicked: {text}")]
    ActorPanicked { rank: usize, actor: String, text: String },
    /// The two ranks' builds disagree on a message's name, fields or reply.
    #[error(
        "actor {actor:?} on rank {rank} accepts no `{message}` with these fields and this reply: the builds differ"
    )]
    MessageType { rank: usize, actor: String, message: &'static str },
    /// The actor's rank could not read a message or send its reply.
    #[error("actor {actor:?} on rank {rank} failed on a message: {problem}")]
    Rejected { rank: usize, actor: String, problem: String },
    /// Bytes from another rank make no sense.
    #[error("malformed data: {problem}")]
    Malformed { problem: String },
    /// `try_tell` found no credit.
    #[error("actor {actor:?} on rank {rank} has too much unread to take another message now")]
    Full { rank: usize, actor: String },
    /// A `tell` or `tell_all` was dropped while it waited for credit, so its message was never sent.
    #[error(
        "a tell to actor {actor:?} on rank {rank} was never sent: its future was dropped while it waited for credit"
    )]
    Withdrawn { rank: usize, actor: String },
    /// Actors wait for each other's credit, and their messages need more room than is set aside for that.
    #[error("deadlock: {cycle}; these wait for each other, with more messages than 4 × CONGA_MAX_MESSAGE has room for")]
    Deadlock { cycle: String },
    /// Some of a mesh's actors may not have handled a message. `cause` is why the first of them did not.
    #[error("`{message}` may not have been handled on {}: {cause}", list(ranks))]
    Undelivered { message: &'static str, ranks: Vec<usize>, cause: String },
    /// A collective failed. Calls on a group are numbered from 1.
    #[error("{collective} #{number} on group {group:?}: {cause}")]
    Collective { collective: Collective, number: u64, group: String, cause: Revocation },
    /// A step of `commit` was dropped, since its group was revoked.
    #[error("group {group:?} is revoked: {cause}")]
    Revoked { group: String, cause: Revocation },
    /// Too few members answer for this side to go on, `reached` out `of` those with a vote. The others may go on.
    #[error("no quorum on group {group:?}: only {reached} of {of} ranks can be reached, and the rest may have gone on")]
    NoQuorum { group: String, reached: usize, of: usize },
    /// The other members have agreed to go on without this rank.
    #[error("the other ranks of group {group:?} have gone on without this one")]
    Evicted { group: String },
    /// The verifier refused a choreography.
    #[error("choreography {name:?} is wrong on {ranks} ranks: {flaw}")]
    Unverified { name: String, ranks: usize, flaw: Box<Flaw> },
    /// An MSCCL schedule is damaged or wrong.
    #[error("{file}, line {line}: {problem}")]
    Schedule { file: String, line: usize, problem: String },
    /// The GPU is missing or refused an operation.
    #[error("GPU {ordinal}: {problem}")]
    Device { ordinal: usize, problem: String },
    /// Memory could not be had.
    #[error("cannot have {failure}")]
    OutOfMemory { failure: MemoryFailure },
    /// `try_send` would have had to wait for the receive.
    #[error("a send of {bytes} bytes to rank {rank} would have to wait for its receive")]
    WouldWait { rank: usize, bytes: usize },
    /// The numbers that were `sent` do not fit the `room` in the receive's buffer. They are left for a later receive.
    #[error("rank {rank} sent {sent} × {sent_type} with tag {tag}, but the receive has room for {room} × {room_type}{}",
        if sent_type == room_type && sent <= room { ", of a struct with other fields" } else { "" })]
    Misfit { rank: usize, tag: u64, sent: usize, sent_type: DataType, room: usize, room_type: DataType },
    /// The other side of a tagged transfer gave it up.
    #[error("rank {rank} cancelled its send with tag {tag}")]
    SendCancelled { rank: usize, tag: u64 },
    /// Tagged sends were never received.
    #[error("rank {rank} returned from main without receiving {count} of this rank's sends")]
    Unreceived { rank: usize, count: u64 },
    /// An ask, or a tagged send or receive, did not finish by its deadline.
    #[error("{what} did not finish within {deadline:?}")]
    Deadline { what: String, deadline: Duration },
    /// A pointer or a range reaches past the elements that it stands for.
    #[error("elements {start}..{end} lie outside the {len} that the pointer has")]
    OutOfBounds { start: usize, end: usize, len: usize },
    /// This rank has closed the window, or the pointer is from an earlier opening of it.
    #[error("window {window:?} (generation {generation}) is closed")]
    WindowClosed { window: String, generation: u32 },
    /// The ranks disagree on a window, or it refused an operation.
    #[error("window {window:?}: {problem}")]
    Window { window: String, problem: String },
    /// The operating system refused something.
    #[error("{problem}")]
    System { problem: String },
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The kind is the nearest that fits, and [`io::Error::downcast`] gives the error back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}

impl Error {
    fn io_kind(&self) -> io::ErrorKind {
        use io::ErrorKind as Kind;
        match self {
            Self::Setting { .. }
            | Self::Invalid { .. }
            | Self::Limit { .. }
            | Self::NoSuchRank { .. }
            | Self::ActorType { .. }
            | Self::Unverified { .. }
            | Self::Misfit { .. }
            | Self::OutOfBounds { .. } => Kind::InvalidInput,
            Self::Version { .. } | Self::MessageType { .. } | Self::Malformed { .. } | Self::Schedule { .. } => {
                Kind::InvalidData
            }
            Self::RankLost { .. } | Self::NoQuorum { .. } | Self::Evicted { .. } => Kind::ConnectionAborted,
            Self::ShutDown { .. } | Self::WindowClosed { .. } => Kind::NotConnected,
            Self::ActorStopped { .. } | Self::ActorPanicked { .. } => Kind::BrokenPipe,
            Self::NameTaken { .. } => Kind::AlreadyExists,
            Self::NoSuchActor { .. } | Self::EmptyPool { .. } => Kind::NotFound,
            Self::Full { .. } | Self::WouldWait { .. } => Kind::WouldBlock,
            Self::Deadlock { .. } => Kind::Deadlock,
            Self::Deadline { .. } => Kind::TimedOut,
            Self::OutOfMemory { .. } => Kind::OutOfMemory,
            Self::Collective { cause, .. } | Self::Revoked { cause, .. } => match cause {
                Revocation::Mismatch { .. } => Kind::InvalidInput,
                Revocation::RankLost { .. } => Kind::ConnectionAborted,
                Revocation::Deadline { .. } => Kind::TimedOut,
                Revocation::OutOfMemory { .. } => Kind::OutOfMemory,
                _ => Kind::Other,
            },
            _ => Kind::Other,
        }
    }
}

impl From<MemoryFailure> for Error {
    fn from(failure: MemoryFailure) -> Self {
        Self::OutOfMemory { failure }
    }
}

#[doc(hidden)]
impl Error {
    pub fn invalid(problem: impl ToString) -> Self {
        Self::Invalid { problem: problem.to_string() }
    }

    pub fn malformed(problem: impl ToString) -> Self {
        Self::Malformed { problem: problem.to_string() }
    }

    pub fn startup(problem: impl ToString) -> Self {
        Self::Startup { problem: problem.to_string() }
    }

    pub fn setting(name: &'static str, problem: impl ToString) -> Self {
        Self::Setting { name, problem: problem.to_string() }
    }

    pub fn system(doing: &str, cause: impl fmt::Display) -> Self {
        Self::System { problem: format!("cannot {doing}: {cause}") }
    }
}

/// How a rank went.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[non_exhaustive]
pub enum Departure {
    /// It returned from main or shut down.
    #[error("left: it returned from main")]
    Left,
    /// Its main returned this error, or panicked.
    #[error("failed: {0}")]
    Failed(String),
    /// Its process ended without a goodbye, as a rank on its host saw.
    #[error("died")]
    Died,
    /// Nothing was heard from it for this long.
    #[error("died or is cut off: it was silent for {0:?} (CONGA_TIMEOUT)")]
    Silent(Duration),
    /// The link to it failed, or it broke the protocol.
    #[error("is unreachable: {0}")]
    Unreachable(String),
    /// It finished its actors' work, and left a job that goes on.
    #[error("has drained, and takes no more messages")]
    Drained,
}

impl Revocation {
    /// What other ranks are told of an error that `rank` met.
    #[doc(hidden)]
    pub fn caused_by(rank: usize, error: &Error) -> Self {
        match error {
            Error::RankLost { rank, how } => Self::RankLost { rank: *rank, how: how.clone() },
            Error::OutOfMemory { failure } => Self::OutOfMemory { failure: *failure },
            own => Self::Failed { rank, problem: own.to_string() },
        }
    }
}

const GAVE_UP: &str = "it gave up on this rank, which ";

impl Departure {
    /// Whether it went in good order.
    #[doc(hidden)]
    pub fn is_orderly(&self) -> bool {
        matches!(self, Self::Left | Self::Drained)
    }

    /// How a rank appears to a peer that it has given up on.
    #[doc(hidden)]
    pub fn dismissal(why: impl fmt::Display) -> Self {
        Self::Unreachable(format!("{GAVE_UP}{why}"))
    }

    #[doc(hidden)]
    pub fn unanswered(crate::NodeId(caller): crate::NodeId, port: u16) -> Self {
        let guess = "it died or is cut off, or a firewall blocks UDP";
        Self::Unreachable(format!("{guess}: it never answered rank {caller} on port {port} (CONGA_PORTS)"))
    }

    #[doc(hidden)]
    pub fn is_dismissal(&self) -> bool {
        matches!(self, Self::Unreachable(text) if text.starts_with(GAVE_UP))
    }

    /// For a connection that has ended, which does not prove that the rank died.
    #[doc(hidden)]
    pub fn hung_up() -> Self {
        Self::Unreachable("it died or is cut off: the connection to it ended".into())
    }
}

/// Such as `rank 2` or `ranks 2, 5 and 7`.
pub fn list(ranks: &[usize]) -> String {
    const NAMED: usize = 16;
    let names: Vec<_> = ranks.iter().take(NAMED).map(usize::to_string).collect();
    match &names[..] {
        [] => String::new(),
        [only] => format!("rank {only}"),
        _ if ranks.len() > NAMED => format!("ranks {} and {} more", names.join(", "), ranks.len() - NAMED),
        [most @ .., last] => format!("ranks {} and {last}", most.join(", ")),
    }
}

/// Why a group takes no more collectives. Ranks go by their numbers in the job, not in the group.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[non_exhaustive]
pub enum Revocation {
    /// Two ranks made different calls.
    #[error("rank {} {}, but rank {} {}", ranks[0], calls[0].beside(&calls[1]), ranks[1], calls[1].beside(&calls[0]))]
    Mismatch { ranks: [usize; 2], calls: [Signature; 2] },
    /// A rank dropped the future of a call that had not finished.
    #[error("rank {rank} cancelled call #{number}")]
    Cancelled { rank: usize, number: u64 },
    /// A member is gone.
    #[error("rank {rank} {how}")]
    RankLost { rank: usize, how: Departure },
    /// A member dropped its last handle to the group.
    #[error("rank {rank} has dropped the group")]
    Dropped { rank: usize },
    /// A call did not finish by its deadline. `absent` ranks had not said that they were in it.
    #[error("its deadline of {deadline:?} passed, {}", if absent.is_empty() { "although every rank had entered it".into() } else { format!("and {} had not entered it", list(absent)) })]
    Deadline { deadline: Duration, absent: Vec<usize> },
    /// A member could not have memory.
    #[error("cannot have {failure}")]
    OutOfMemory { failure: MemoryFailure },
    /// A member could not do its part.
    #[error("on rank {rank}: {problem}")]
    Failed { rank: usize, problem: String },
}

impl Signature {
    /// Describes the first way in which this call differs from `other`.
    fn beside(&self, other: &Self) -> String {
        if self.collective != other.collective {
            format!("called {}", self.collective)
        } else if (self.count, self.varied, self.data_type) != (other.count, other.varied, other.data_type) {
            match (self.varied, self.collective.blocks(2)) {
                (true, _) => format!("passed counts of {} with digest {:x}", self.data_type, self.count),
                (false, [2, _]) => format!("passed {} × {} for each rank", self.count, self.data_type),
                (false, _) => format!("passed {} × {}", self.count, self.data_type),
            }
        } else if self.op != other.op {
            format!("asked for {}", self.op)
        } else if self.root != other.root {
            format!("named root {}", self.root)
        } else if self.on_device != other.on_device {
            format!("passed {} memory", if self.on_device { "GPU" } else { "host" })
        } else if self.operator != other.operator {
            match self.operator {
                0 if self.collective.reduces() => format!("asked for {} of plain numbers", self.op),
                0 => "passed plain numbers".into(),
                digest if self.data_type == crate::DataType::Struct => {
                    format!("passed a struct whose fields and operation have digest {digest:x}")
                }
                digest => format!("passed an operation or element of its own with digest {digest:x}"),
            }
        } else {
            let named = |each: &&crate::algorithms::Builtin| each.digests().contains(&self.algorithm);
            match crate::algorithms::builtins().find(named) {
                Some(each) if each.digests()[1] == self.algorithm => {
                    format!("ran {} in reproducible mode", each.name())
                }
                Some(each) => format!("ran {}", each.name()),
                None => format!("ran an algorithm of its own with digest {:x}", self.algorithm),
            }
        }
    }
}
