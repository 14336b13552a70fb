//! The 40 bytes in front of every frame.

use strum::FromRepr;

use crate::catalogue::catalogue;
use crate::limits::{self, INTERNAL_FRAME_BYTES, Limits};
use crate::{Error, NodeId, Result};

/// With a ring's 8-byte stamp, this leaves 16 bytes of body in the first cache line.
pub const HEADER_BYTES: usize = 40;

/// How urgent a send or collective is. A higher class goes first and has its own way through every lane,
/// but none is starved. Order holds only within a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum Priority {
    /// For barriers, errors and health.
    Critical,
    /// For control and small tensors. The default for messages.
    Realtime,
    /// For large data.
    Bulk,
}

catalogue!(Priority: Critical, Realtime, Bulk);

impl Priority {
    #[doc(hidden)]
    pub const ALL: [Self; 3] = [Self::Critical, Self::Realtime, Self::Bulk];
}

/// What a frame is, and what its `target`, `tag` and `token` mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Kind {
    /// To actor `target`, a message whose fingerprint is `tag`.
    Tell = 1,
    /// The same, to be answered under `token`. If that names an [origin](Header::origin_of), it is a relayed tell,
    /// whose reply is empty. `channel` is 1 if it may be cancelled.
    Ask,
    /// Answer `token` once actor `target` has handled what came before, which includes `tag` tells.
    Flush,
    /// The answer to a `Flush`, with the same fields.
    Flushed,
    /// The answer to `token`, or the end of its items.
    Reply,
    /// The next item of the stream that answers `token`.
    Item,
    /// Items for `token` that cost `tag` have been taken.
    ItemCredit,
    /// Nobody waits for the answer to `token` any more. It follows the ask, at its priority.
    Cancel,
    /// Actor `target` has read `tag` bytes. `token` holds the priority, and above it the change in the window.
    Credit,
    /// A message that costs `tag` waits for actor `target`, and `token` bytes of the window are given up.
    CreditRequest,
    /// `tag` bytes of replies have been taken in.
    ReplyCredit,
    /// Part of a collective: see [`PieceId`](super::PieceId).
    Piece,
    /// In group `target`, pieces that cost `tag` have been used on channel `token`.
    Taken,
    /// The body is a [`Control`](super::Control).
    Control,
    /// A tagged send: see [`ReadyToSend`](super::ReadyToSend).
    ReadyToSend,
    /// Receive `token` asks for the piece of send `target` that starts at byte `tag`. It counts as
    /// `channel` slices in flight, which the answer repeats.
    ClearToSend,
    /// For receive `target`, the piece that starts at byte `tag`.
    Chunk,
    /// Send `target` may end, as the [`FinishReason`](super::FinishReason) in `token` says; 0 is no send. Buffered sends
    /// that cost `tag` have been received.
    Finish,
    /// The body is a [`Departure`](crate::Departure). It goes on every lane, with no sequence number.
    Goodbye,
    /// What [`Header::acknowledged`] says, for the three priorities. It has no sequence number.
    Acknowledge,
    /// Part `token` of the [requests](super::window) to the receiver's windows. It costs `tag`.
    WindowRequests,
    /// Part `token` of their replies. Requests that cost `tag` have been served.
    WindowReplies,
    /// A request for the bytes at `tag` of GPU allocation `target`, or its answer, between GPUs that cannot map each
    /// other.
    Relay,
    /// It only moves the next frame along in a stream, and has no sequence number.
    Padding,
}

impl Kind {
    /// Whether the body is a user's message or reply.
    #[inline(always)]
    pub fn is_message(self) -> bool {
        matches!(self, Self::Tell | Self::Ask | Self::Reply | Self::Item)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub len: u32,
    pub kind: Kind,
    pub priority: Priority,
    /// The channel of a collective's piece. An ask and a tagged send keep other bits here.
    pub channel: u8,
    /// Counts the frames from one rank to another at one priority, whichever lane they take.
    pub sequence: u32,
    /// Over a network, all frames in the other direction at the priority that it [acknowledges](Self::acknowledges)
    /// have arrived up to this number.
    pub acknowledged: u32,
    /// An actor's id, which is never reused and so names one incarnation; or a group's.
    pub target: u64,
    pub tag: u64,
    pub token: u64,
}

/// Converts in either direction. `array::map` is not always inlined.
#[inline(always)]
fn little_endian([a, b, c, d, e]: [u64; 5]) -> [u64; 5] {
    [a.to_le(), b.to_le(), c.to_le(), d.to_le(), e.to_le()]
}

impl Header {
    /// The low bits of a request's token, which number the request. Above them is 1 plus the origin of a relayed tell,
    /// or 0.
    const COUNTING_BITS: u32 = 47;

    #[inline]
    pub(crate) fn request_token(count: u64, origin: Option<NodeId>) -> u64 {
        let origin = origin.map_or(0, |origin| u64::from(origin.min(NodeId::CLIENT).0) + 1);
        origin << Self::COUNTING_BITS | count & ((1 << Self::COUNTING_BITS) - 1)
    }

    #[inline]
    pub fn origin_of(token: u64) -> Option<NodeId> {
        (token >> Self::COUNTING_BITS).checked_sub(1).map(|rank| NodeId(rank as u32))
    }

    #[inline]
    pub fn new(kind: Kind, priority: Priority, target: u64, tag: u64, token: u64) -> Self {
        Self { len: 0, kind, priority, channel: 0, sequence: 0, acknowledged: 0, target, tag, token }
    }

    /// The priority that `acknowledged` counts. A refund is urgent, but it answers bulk, whose sender then need not
    /// copy its buffer when its call ends.
    #[inline]
    pub fn acknowledges(&self) -> Priority {
        if self.kind == Kind::Taken { Priority::Bulk } else { self.priority }
    }

    /// Whether the place of this frame's body is known before `earlier` has been handled.
    pub fn lands_apart_from(&self, earlier: &Self) -> bool {
        match (self.kind, earlier.kind) {
            (Kind::Chunk, Kind::Chunk) => true,
            (Kind::Piece, Kind::Piece) => self.channel != earlier.channel,
            _ => false,
        }
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; HEADER_BYTES] {
        let class = self.kind as u64 | (self.priority as u64) << 8 | u64::from(self.channel) << 16;
        let first = u64::from(self.len) | class << 32;
        let second = u64::from(self.sequence) | u64::from(self.acknowledged) << 32;
        bytemuck::cast(little_endian([first, second, self.target, self.tag, self.token]))
    }

    /// Whether `bytes` are this header's, whatever they acknowledge.
    #[inline(always)]
    pub fn matches(&self, bytes: &[u8; HEADER_BYTES]) -> bool {
        let (found, own) = (little_endian(bytemuck::cast(*bytes)), little_endian(bytemuck::cast(self.to_bytes())));
        let differs = |word: usize| found[word] ^ own[word];
        differs(0) | differs(1) << 32 | differs(2) | differs(3) | differs(4) == 0
    }

    /// Refuses an oversized frame before anything is allocated for it.
    #[inline(always)]
    pub fn parse(bytes: &[u8; HEADER_BYTES], limits: &Limits) -> Result<Self, Box<Error>> {
        let [first, second, target, tag, token] = little_endian(bytemuck::cast(*bytes));
        let (Some(kind), Some(priority)) = (Kind::from_repr(bytes[4]), Priority::from_repr(bytes[5])) else {
            return Err(Error::malformed(format!("a frame has kind {} and priority {}", bytes[4], bytes[5])).into());
        };
        let (len, sequence, acknowledged) = (first as u32, second as u32, (second >> 32) as u32);
        match kind {
            _ if kind.is_message() => limits.check_message(len as usize)?,
            _ => limits::check("bytes in one of Conga's own frames", INTERNAL_FRAME_BYTES, len as usize)?,
        }
        Ok(Self { len, kind, priority, channel: bytes[6], sequence, acknowledged, target, tag, token })
    }
}
