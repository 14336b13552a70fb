//! What the launcher, its agents and their ranks say to each other.
//!
//! The launcher numbers the processes that it starts. For the job's original ranks that number is the rank, and
//! newcomers get the numbers after those. Paths and arguments travel as bytes, since they need not be UTF-8.

use std::io;

use conga_core::wire::{Loss, decode, encode};
use conga_core::{Departure, NodeId};
use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Raise the number after the slash whenever a message changes.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/2");
/// More than the kernel allows for a command line and its environment.
const LONGEST_FRAME: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub(super) enum OutputStream {
    Out,
    Err,
}

/// What an agent needs to know before it starts ranks.
#[derive(Clone, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub(super) struct Setup {
    pub program: Vec<u8>,
    /// Where the launcher's `PATH` has the program. A host that has it there too does not search its own.
    pub found_at: Option<Vec<u8>>,
    pub arguments: Vec<Vec<u8>>,
    pub directory: Option<Vec<u8>>,
    pub variables: Vec<(Vec<u8>, Vec<u8>)>,
    /// How many ranks the host runs.
    pub ranks: u32,
    pub bind: bool,
    /// Whether the agent must report its ranks' deaths, because the job has other hosts whose ranks cannot see them.
    pub is_witness: bool,
    /// Whether the ranks' input and output go through the launcher. If not, the ranks inherit the agent's streams.
    pub relays_input: bool,
    pub relays_output: bool,
    /// For how many milliseconds the launcher may be silent.
    pub silence_limit: Option<u64>,
}

/// An agent's proof that a rank has ended. Other ranks trust it as they would a rank on the dead one's host.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub(super) struct DeathNotice {
    pub id: NodeId,
    /// Tells the rank from those of the same number in other jobs that the same launch runs.
    pub exit_watch: u128,
    pub how: Departure,
    /// The ranks for which this is no proof, since the dead one had agreed to go on without them.
    pub outvoted: Vec<NodeId>,
}

impl DeathNotice {
    pub fn loss(self) -> Loss {
        Loss { id: self.id, how: self.how, proof: Some(self.outvoted) }
    }
}

/// From the launcher to an agent.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub(super) enum ToAgent {
    Prepare(Setup),
    /// Asks the host of rank 0 for a `CONGA_ROOT`.
    FindRoot {
        on_loopback: bool,
    },
    Start {
        process: u32,
        /// Its number among the host's ranks.
        local_rank: u32,
        variables: Vec<(String, String)>,
    },
    /// Sends a signal to every rank and its children. Between hosts, the signal has its Linux number.
    Signal(i32),
    Kill(u32),
    KillIfStopped(u32),
    /// Passes the notice on to every rank.
    Announce(DeathNotice),
    /// Standard input for rank 0. It is empty at the end of the input.
    Input(Vec<u8>),
    /// One [`FromAgent::Output`] is written, so another may come.
    Written(OutputStream),
    /// The stream takes no more, and ranks that write to it should find it closed.
    Close(OutputStream),
    /// Every rank has ended, so the agent kills the processes that they left behind. If `after` is a signal, it first
    /// waits for the processes that may still be handling it.
    Finish {
        after: Option<i32>,
    },
}

/// From an agent to the launcher.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub(super) enum FromAgent {
    /// Agents with the same `machine` reach each other over loopback.
    Ready {
        machine: u64,
    },
    Root(String),
    /// The agent cannot go on.
    Failed(String),
    /// A process could not be started. It has the code that a shell would exit with, and the reason.
    Unstarted(u32, u8, String),
    Noted(u32, FromRank),
    Witnessed(DeathNotice),
    /// The answer to [`ToAgent::KillIfStopped`], if the process was stopped.
    WasStopped(u32),
    /// A process has ended, with this status from `wait`.
    Ended(u32, i32),
    Output(u32, OutputStream, Vec<u8>),
    /// Rank 0 has taken an [`ToAgent::Input`], so another may come.
    InputTaken,
    /// The ranks have been sent SIGTSTP.
    Suspended,
    /// The agent itself got SIGTERM, as when its host shuts down.
    Terminated,
    /// Nothing is left running, and all output has been reported.
    Finished,
}

/// From a rank to its agent, which passes it on and then answers [`ToRank::Taken`].
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub(super) enum FromRank {
    /// The first on a connection: which process this is.
    Hello(u32),
    Joined {
        id: u32,
        /// Where newcomers can ask it to let them in.
        address: Option<String>,
        /// The name of the rank's exit watch, if the agent is to follow it as a witness.
        exit_watch: Option<u128>,
    },
    /// Its main has returned, so it admits no more newcomers. If main failed, `blamed` is the rank that failed first.
    Returned { blamed: Option<u32> },
    /// It has left the job. It had given up on the `lost` ranks, which may still be alive.
    Left { lost: Vec<u32> },
}

/// From an agent to a rank.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub(super) enum ToRank {
    Taken,
    /// The answer to a hello if the agent is a witness: where the rank must report the ranks that it outvotes, and
    /// the key to sign those reports with.
    Witness {
        name: u128,
        key: String,
    },
    Ended(DeathNotice),
}

/// A message travels as its length in four bytes, and then its archive.
pub(super) trait Framed: Sized {
    fn frame(&self) -> Vec<u8>;

    fn from_body(body: &[u8]) -> io::Result<Self>;
}

impl<T> Framed for T
where
    T: Archive + for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, BoxedError>>,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, BoxedError>> + Deserialize<T, HighDeserializer<BoxedError>>,
{
    fn frame(&self) -> Vec<u8> {
        let body = encode(self);
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    fn from_body(body: &[u8]) -> io::Result<Self> {
        decode(body).map_err(io::Error::other)
    }
}

fn room(length: [u8; 4]) -> io::Result<Vec<u8>> {
    match u32::from_le_bytes(length) as usize {
        length @ ..=LONGEST_FRAME => Ok(vec![0; length]),
        _ => Err(io::Error::other("something else wrote to the connection")),
    }
}

pub(super) async fn receive<T: Framed>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length).await?;
    let mut body = room(length)?;
    from.read_exact(&mut body).await?;
    T::from_body(&body)
}

pub(super) fn receive_blocking<T: Framed>(from: &mut impl io::Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut body = room(length)?;
    from.read_exact(&mut body)?;
    T::from_body(&body)
}
