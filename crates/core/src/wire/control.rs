//! What Conga's own actors tell each other over a data link. A group goes by its receiver's number for it.

use rkyv::{Archive, Deserialize, Serialize};

use crate::memory::MemoryFailure;
use crate::{Revocation, Signature};

#[derive(Debug, Archive, Serialize, Deserialize)]
pub enum Control {
    /// Answer `token` with [`Found`] once an actor has this name.
    Lookup {
        token: u64,
        name: String,
    },
    Found {
        token: u64,
        actor: Option<Found>,
    },
    /// Everything sent before the flush `token` has been handled or refused. `tells` is its tag.
    Flushed {
        actor: u64,
        tells: u64,
        token: u64,
    },
    /// A message with this fingerprint was not handled. `token` is `None` for a tell.
    Refused {
        actor: u64,
        token: Option<u64>,
        fingerprint: u64,
        why: Refusal,
    },
    /// The actor has stopped, so no credit will come.
    Gone {
        actor: u64,
        why: Refusal,
    },
    /// Answer `token` with `Exited` once the actor is gone; or, if not `wanted`, no longer.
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
    Roll {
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
    /// The sender wants back the buffer of this tagged send, and waits for `Done`.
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
}
