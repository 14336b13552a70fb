//! Every bound that Conga enforces.

use std::num::NonZeroUsize;

use crate::{Error, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A root rank travels in 16 bits.
pub const RANKS: usize = 65_536;
pub const NAME_BYTES: usize = 1024;
/// rkyv's offsets are signed 32-bit numbers.
pub const MESSAGE_BYTES_CEILING: usize = 1024 * MIB;
/// Fits the directory of the largest job, and the largest piece of a collective.
pub const INTERNAL_FRAME_BYTES: usize = 16 * MIB;

/// What a sender may have unread at one actor before the receiver has granted anything.
pub(crate) const FIRST_CREDIT: usize = 16 * KIB;
/// The least and the most that a receiver grants to one flow while its pool lasts. A long path gets more.
pub const FLOW_CREDIT: (usize, usize) = (MIB, 4 * MIB + 64 * KIB);
/// The default for all flows together.
pub const CREDIT_POOL: usize = 96 * MIB;
/// Charged on top of a message's bytes, for its place in a queue.
pub(crate) const MESSAGE_OVERHEAD: usize = 128;
/// Charged on top of a message's bytes while its async handler runs, for the future.
pub(crate) const HANDLER_OVERHEAD: usize = 512;
/// What one flow's async handlers may be charged even when other flows have used up the rank's budget for them.
pub(crate) const FLOW_HANDLERS: usize = 256 * KIB;
/// Extra credit that is granted when a deadlock is broken, so that a chain of small messages does not stall again at
/// each one.
pub const DEADLOCK_SLACK: usize = 64 * KIB;
/// What an actor may have waiting for itself before it leaves other senders' messages unread.
pub(crate) const OWN_BACKLOG: usize = 16 * MIB;
/// Replies that one rank has not yet taken in; past this, its further asks wait.
pub const REPLY_CREDIT: usize = 16 * MIB;
/// One stream's items that its asker has not taken. None counts for more than a quarter, so that large ones overlap.
pub const STREAM_CREDIT: usize = 64 * KIB;

/// The most that is copied before other work gets a turn.
pub const SLICE_BYTES: usize = 256 * KIB;
/// The longest piece of a collective between hosts.
pub const FAR_PIECE: usize = 512 * KIB;
/// The most of a tagged send, a put or a get that crosses a network as one piece. Each piece costs a round of small
/// packets.
pub const LONGEST_PIECE: usize = MIB;
/// What a link keeps in flight on the longest path. A third of the budget for queues bounds that too.
pub const MOST_WINDOW: usize = 32 * MIB;

/// A tagged send of up to this much does not wait for its receive.
pub const BUFFERED_SEND_BYTES: usize = 64 * KIB;
/// Such sends that one rank may have unreceived at another. Further ones wait for their receives.
pub const BUFFERED_SEND_CREDIT: usize = MIB;
/// Tagged sends that wait for one rank's receives.
pub const WAITING_SENDS: usize = 65_536;

/// Once this many bytes of window operations wait to be sent to one rank, `issue` waits for room.
pub(crate) const WINDOW_BACKLOG: usize = 2 * MIB;
/// Once this many do, further operations are refused.
pub(crate) const WINDOW_BACKLOG_CEILING: usize = 256 * MIB;
/// The operands and results of window operations that are on their way between two ranks.
pub const WINDOW_CREDIT: usize = 8 * MIB;
/// Regions in one rank's part of a window.
pub const WINDOW_REGIONS: usize = 65_536;
/// Notices that one rank has not read in one window.
pub const WINDOW_NOTICES: usize = 65_536;
/// Holders and waiters of one lock, besides one for each of the window's ranks.
pub const LOCK_REQUESTS: usize = 1024;
pub const DUCT_VALUE_BYTES: usize = MIB;

pub(crate) const MEMORY_EVENTS: usize = 1024;
/// How often a policy may have one request for memory tried.
pub(crate) const MEMORY_ATTEMPTS: u32 = 8;

/// Slices of one collective that are in flight at once.
pub const CHANNELS: usize = 4;
/// The most slices in flight for host memory between hosts. The links' windows decide how many are used.
pub const FAR_CHANNELS: usize = 32;
/// The least, whose pieces together are as long as those of `CHANNELS` slices on one host.
pub const LEAST_FAR_SLICES: usize = 2;
/// Collective data that a rank may send ahead, per peer and channel.
pub const CHANNEL_CREDIT: usize = MIB;
/// The least that a piece is charged, which keeps a rank within 256 calls of the one it feeds.
pub const PIECE_OVERHEAD: usize = CHANNEL_CREDIT / 256;
/// Past calls whose signatures are kept: 256 calls ahead at each of a tree's 16 levels.
pub(crate) const CALL_HISTORY: u64 = 4096;

/// The most steps that the verifier accepts. A ring allreduce of 1,024 ranks has 2 million.
pub(crate) const CHOREOGRAPHY_STEPS: usize = 16 << 20;
pub(crate) const SCHEDULE_BYTES: usize = 64 * MIB;
pub(crate) const DRAWN_RANKS: usize = 128;
pub(crate) const DRAWN_ARROWS: usize = 50_000;

/// The bounds that users can adjust.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub message_bytes: usize,
    pub nesting: NonZeroUsize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { message_bytes: 256 * MIB, nesting: const { NonZeroUsize::new(128).unwrap() } }
    }
}

impl Limits {
    /// What may wait for one flow's credit, and what a rank takes in beyond its pool to end deadlocks.
    pub(crate) fn backlog_bytes(&self) -> usize {
        (4 * self.message_bytes).max(64 * MIB)
    }

    #[inline]
    pub fn check_message(&self, bytes: usize) -> Result<()> {
        check("CONGA_MAX_MESSAGE", self.message_bytes, bytes)
    }
}

#[inline]
pub fn check(limit: &'static str, most: usize, asked: usize) -> Result<()> {
    if asked > most { Err(Error::Limit { limit, most, asked }) } else { Ok(()) }
}
