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
pub const FIRST_CREDIT: usize = 64 * KIB;
/// The least and the most that a receiver grants to one flow while its pool lasts.
pub const FLOW_CREDIT: (usize, usize) = (MIB, 8 * MIB);
pub const CREDIT_POOL: usize = 128 * MIB;
/// Charged on top of a message's bytes, for its place in a queue.
pub const MESSAGE_OVERHEAD: usize = 128;
/// Replies that one rank has not yet taken in; past this, its further asks wait.
pub const REPLY_CREDIT: usize = 16 * MIB;

/// Slices of one collective that are in flight at once.
pub const CHANNELS: usize = 4;
/// Collective data that a rank may send ahead, per peer and channel.
pub const CHANNEL_CREDIT: usize = MIB;
/// The least that a piece is charged, which keeps a rank within 256 calls of the one it feeds.
pub const PIECE_OVERHEAD: usize = CHANNEL_CREDIT / 256;
/// Past calls whose signatures are kept: 256 calls ahead at each of a tree's 16 levels.
pub const CALL_HISTORY: u64 = 4096;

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
    pub fn check_message(&self, bytes: usize) -> Result<()> {
        check("CONGA_MAX_MESSAGE", self.message_bytes, bytes)
    }
}

#[inline]
pub fn check(limit: &'static str, most: usize, asked: usize) -> Result<()> {
    if asked > most { Err(Error::Limit { limit, most, asked }) } else { Ok(()) }
}
