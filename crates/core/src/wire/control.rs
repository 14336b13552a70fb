//! What Conga's own actors tell each other over a data link. A group goes by its receiver's number for it.

use rkyv::{Archive, Deserialize, Serialize};

use crate::memory::MemoryFailure;
use crate::{Revocation, Signature};

#[derive(Debug, Archive, Serialize, Deserialize)]
pub enum Control {
    /// Answer `token` with [`Found`] once an actor has this name. With no `patience`, it cancels that look-up.
    Lookup {
        token: u64,
        name: String,
        patience: Option<LookupWait>,
    },
    Found {
        token: u64,
        actor: Option<Found>,
    },
    /// A message with this fingerprint was not handled. `token` is `None` for a tell.
    Refused {
        actor: u64,
        token: Option<u64>,
        fingerprint: u64,
        why: Refusal,
        /// No handler has seen it.
        is_unopened: bool,
    },
    /// The sender is about to leave. Send it no more messages, and answer `token` with `SendingStopped` once those that were
    /// sent are handled.
    StopSending {
        token: u64,
    },
    SendingStopped {
        token: u64,
    },
    /// The actor has stopped, so no credit will come.
    Gone {
        actor: u64,
        why: Refusal,
    },
    Search(CycleSearch),
    /// The messages that wait for the actor's credit are part of this cycle, and the receiver has no room for them.
    Deadlock {
        actor: u64,
        cycle: String,
    },
    /// Answer `token` with `Exited` once the actor is gone. If not `wanted`, it cancels that request.
    Monitor {
        actor: u64,
        token: u64,
        wanted: bool,
    },
    Exited {
        token: u64,
        why: Refusal,
    },
    /// The sender has waited a while in this call; the receiver compares it with its own.
    Probe {
        group: u32,
        number: u64,
        call: Signature,
    },
    /// The sender's deadline is near: answer `Present` once in call `number`.
    EntryProbe {
        group: u32,
        number: u64,
    },
    Present {
        group: u32,
        number: u64,
    },
    /// The sender has dropped the group that it numbered so, and will take nothing for it.
    NoGroup {
        group: u32,
        /// The low half of the number of the call whose frame it turned away.
        call: u32,
        /// Why it had failed, if it had.
        cause: Option<Revocation>,
    },
    /// Calls from `number` on fail.
    Revoke {
        group: u32,
        number: u64,
        cause: Revocation,
    },
    /// The owner of this device allocation wants to free it; unmap it and answer with `Unmapped`.
    Unmap {
        allocation: u64,
    },
    Unmapped {
        allocation: u64,
    },
    /// The sender wants back the buffer of this tagged send, and waits for a `Finish` frame.
    Withdraw {
        send: u64,
    },
    /// The sender waits for a tagged send, and must be told `Left`.
    Awaiting,
    /// The sender has returned from main, after this many tagged sends to the receiver.
    Left {
        sends: u64,
    },
    /// Both have returned from main, and this many of the receiver's buffered sends were never received.
    Tally {
        unreceived: u64,
    },
}

/// How long a look-up waits for its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum LookupWait {
    None,
    UntilMainReturns,
    Endless,
}

/// One rank's messages to one actor at one priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Archive, Serialize, Deserialize)]
pub struct FlowName {
    pub sender: u32,
    pub receiver: u32,
    pub actor: u64,
    pub priority: u8,
}

/// Where a search for a deadlock began, and how far it has come.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct SearchPath {
    /// The flow that is stalled. The search has found a cycle if it comes back there.
    pub origin: FlowName,
    /// Counts the searches of the origin's rank.
    pub serial: u64,
    /// Set if the origin's actor is paused and the search followed that wait. It holds the bytes that the actor has
    /// waiting.
    pub paused_with: Option<u64>,
    /// The first actors on the way, in words.
    pub actors: Vec<String>,
}

/// The last actor of the trail waits for `actor`, at this frame's priority.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub struct CycleSearch {
    pub trail: SearchPath,
    pub actor: u64,
    /// The credit that it waits for, with that of the messages before its own.
    pub credit: u64,
    /// The tokens of the asks whose replies it waits for.
    pub asks: Vec<u64>,
    pub waits_for_flush: bool,
}

#[derive(Debug, Archive, Serialize, Deserialize)]
pub struct Found {
    pub id: u64,
    pub type_name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Refusal {
    Stopped,
    Panicked(String),
    UnknownType,
    Rejected(String),
    OutOfMemory(MemoryFailure),
    /// The message is part of this cycle, and there is no room to handle it.
    Deadlock(String),
}
