//! What ranks tell each other about windows. An origin sends a target requests, and gets replies.
//!
//! Either direction is a stream of *parts*, each a frame. A part packs several requests or replies with their bodies,
//! each padded to 8 bytes. A long body is the next part, so that only it is lost if there is no memory for it.

use rkyv::{Archive, Deserialize, Serialize};
use strum::FromRepr;

use crate::limits::{self, INTERNAL_FRAME_BYTES};
use crate::{DataType, Error, ReduceOp, Result, Revocation};

/// Names one opening of a window on all its ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Archive, Serialize, Deserialize)]
pub struct WindowId {
    /// A digest of its name, and of the identity of its group or pair.
    pub name: u64,
    /// Counts the openings of that name, from 1.
    pub generation: u32,
}

/// The first six act on `bytes` at `offset`, with the body as their operands. For `Describe`, `Closed` and `Closing`,
/// `bytes` is the target's number for the window's group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Verb {
    Put,
    Get,
    Accumulate,
    GetAccumulate,
    Swap,
    /// The body is the expected number and then the new one.
    CompareSwap,
    /// Those bytes have been put. The body is the tag, and the put's operation or 0.
    Notify,
    /// For the duct at `offset`, a value that stands for all puts up to number `bytes`.
    Feed,
    /// Answer with a [`Description`] once the window is open.
    Describe,
    /// Answer once the lock is held: exclusively, if `offset` is 1.
    Lock,
    /// Give up the lock that operation `offset` asked for. `bytes` is 1 if its user heard of a dead holder.
    Unlock,
    /// The waiter in slot `offset` of rank `bytes`'s lock may have its turn.
    Wake,
    /// Answer once this rank has entered fence number `offset`.
    Fence,
    /// The origin has closed the window, or will never open it.
    Closed,
    /// The origin has closed the window and coordinates its closing. Send it `Closed` if the window will never open.
    Closing,
    /// Every rank has closed the window, so the target may free its part.
    Free,
    /// Ends an operation whose origin could not go on.
    Skip,
    /// Answer with a [`RemoteKey`] to the part for the lane whose id is `offset`, or with nothing.
    Expose,
    /// Counts `offset` operations that the origin has made by RDMA since its last request. It is not an operation
    /// itself.
    Passed,
    /// Fails a put that the origin's card had begun when the lane whose id is `offset` failed. The target closes that
    /// lane first, so that no part of the put lands later.
    Abandon,
    /// The origin's user has heard of the failure that [halted](Failure::halts) its writes.
    Resume,
}

/// How a peer's card names registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RemoteKey {
    pub at: u64,
    pub key: u64,
}

impl Verb {
    #[inline]
    pub fn is_access(self) -> bool {
        self as u8 <= Self::CompareSwap as u8
    }

    #[inline]
    pub fn writes(self) -> bool {
        (self.is_access() && self != Self::Get) || self == Self::Abandon
    }

    /// Whether a flush waits for it.
    #[inline]
    pub fn is_flushed(self) -> bool {
        self.is_access() || matches!(self, Self::Notify | Self::Abandon)
    }

    /// Whether its answer comes when the target is ready, and not in the order of the operations.
    #[inline]
    pub(crate) fn is_deferred(self) -> bool {
        matches!(self, Self::Describe | Self::Lock | Self::Fence | Self::Expose)
    }

    #[inline]
    pub fn fetches(self) -> bool {
        matches!(self, Self::Get | Self::GetAccumulate | Self::Swap | Self::CompareSwap)
    }

    /// How many bytes of operands an access has for each that it acts on.
    #[inline]
    pub fn operands(self) -> u64 {
        match self {
            Self::Get => 0,
            Self::CompareSwap => 2,
            _ => 1,
        }
    }
}

/// An operation is one or more of these. An origin's operations on one target are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub verb: Verb,
    pub op: ReduceOp,
    pub data_type: DataType,
    /// Another request of the same operation follows.
    pub more: bool,
    /// The body describes GPU memory that holds the operands, or takes what is fetched.
    pub lent: bool,
    pub window: WindowId,
    /// A digest of the window's kind and element.
    pub shape: u32,
    pub offset: u64,
    pub bytes: u64,
}

pub const REQUEST_BYTES: usize = 40;
/// The longest body that is packed.
pub const PACKED_BYTES: usize = 8 << 10;

/// Adds a request or a reply to a part. Returns whether that took its body too.
#[inline]
fn pack(head: &[u8], body: &[u8], into: &mut Vec<u8>) -> bool {
    let is_packed = body.len() <= PACKED_BYTES;
    let body = if is_packed { body } else { &[] };
    let end = into.len() + head.len() + body.len().next_multiple_of(8);
    into.reserve(end - into.len());
    into.extend_from_slice(head);
    into.extend_from_slice(body);
    into.resize(end, 0);
    is_packed
}

/// Takes a body from the front of what is left of a part. `None` if it is the next part.
#[inline]
pub fn unpack<'a>(rest: &mut &'a [u8], len: usize) -> Result<Option<&'a [u8]>> {
    if len > PACKED_BYTES {
        return if rest.is_empty() { Ok(None) } else { Err(cut_short()) };
    }
    Ok(Some(&rest.split_off(..len.next_multiple_of(8)).ok_or_else(cut_short)?[..len]))
}

fn cut_short() -> Error {
    Error::malformed("a window's frame has the wrong length")
}

impl Request {
    /// Returns whether the body is packed with it.
    #[inline]
    pub fn write(&self, body: &[u8], into: &mut Vec<u8>) -> bool {
        let flags = u8::from(self.more) | u8::from(self.lent) << 1;
        let kind = u32::from_le_bytes([self.verb as u8, self.op as u8, self.data_type as u8, flags]);
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let (first, second) = (pair(body.len() as u32, kind), pair(self.window.generation, self.shape));
        pack(
            bytemuck::bytes_of(&[first, second, self.window.name, self.offset, self.bytes].map(u64::to_le)),
            body,
            into,
        )
    }

    /// Takes one from the front of a part, and gives the length of its body.
    #[inline]
    pub fn read(rest: &mut &[u8]) -> Result<(Self, usize)> {
        let bytes: &[u8; REQUEST_BYTES] =
            rest.split_off(..REQUEST_BYTES).and_then(<[u8]>::first_chunk).ok_or_else(cut_short)?;
        let [first, second, name, offset, len] = bytemuck::cast::<_, [u64; 5]>(*bytes).map(u64::from_le);
        let (Some(verb), Some(op), Some(data_type)) =
            (Verb::from_repr(bytes[4]), ReduceOp::from_repr(bytes[5]), DataType::from_repr(bytes[6]))
        else {
            return Err(Error::malformed(format!("a window request is labelled {:#x}", first >> 32)));
        };
        let (window, shape) = (WindowId { name, generation: second as u32 }, (second >> 32) as u32);
        let (more, lent) = (bytes[7] & 1 != 0, bytes[7] & 2 != 0);
        Ok((Self { verb, op, data_type, more, lent, window, shape, offset, bytes: len }, body_len(first as u32)?))
    }
}

fn body_len(len: u32) -> Result<usize> {
    limits::check("bytes in one of Conga's own frames", INTERNAL_FRAME_BYTES, len as usize).map(|()| len as usize)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Outcome {
    /// Every operation up to this one has been applied, or waits for its answer.
    Applied,
    /// The next bytes that the operation fetched.
    Fetched,
    /// The body is a [`Failure`].
    Failed,
    /// The answer to a deferred request, such as `Lock`.
    Answered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply {
    pub operation: u64,
    pub outcome: Outcome,
}

impl Reply {
    /// Returns whether the body is packed with it.
    #[inline]
    pub fn write(&self, body: &[u8], into: &mut Vec<u8>) -> bool {
        pack(
            bytemuck::bytes_of(&[self.operation, body.len() as u64 | (self.outcome as u64) << 32].map(u64::to_le)),
            body,
            into,
        )
    }

    /// Takes one from the front of a part, and gives the length of its body.
    #[inline]
    pub fn read(rest: &mut &[u8]) -> Result<(Self, usize)> {
        let [operation, second] =
            bytemuck::pod_read_unaligned::<[u64; 2]>(rest.split_off(..16).ok_or_else(cut_short)?).map(u64::from_le);
        let outcome = u8::try_from(second >> 32).ok().and_then(Outcome::from_repr);
        let outcome = outcome.ok_or_else(|| Error::malformed("a window's reply has no known outcome"))?;
        Ok((Self { operation, outcome }, body_len(second as u32)?))
    }
}

#[derive(Debug, Archive, Serialize, Deserialize)]
pub struct Failure {
    pub window: WindowId,
    pub cause: Revocation,
    /// Whether it must be reported even if nobody waits for the operation.
    pub is_loss: bool,
    /// A write was lost on its way. Later ones fail until `Resume`, or a reader could find a flag without its data.
    pub halts: bool,
}

/// A rank's part of a window, as told to one other rank.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Description {
    /// Such as `an atomic window of f64`.
    pub kind: String,
    pub bytes: u64,
    pub on_device: bool,
    /// The offset and length of each region that was acquired for that rank, in bytes.
    pub regions: Vec<[u64; 2]>,
    /// Where the part is in its rank's file.
    pub start: u64,
    pub lock_slots: u32,
}
