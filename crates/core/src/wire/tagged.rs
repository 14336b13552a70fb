//! How a tagged send is labelled.

use bytemuck::{Pod, Zeroable};
use strum::FromRepr;

use super::{Header, Kind, Priority, TransferMode};
use crate::{ElementCode, Error, Result};

/// A flag in the `tag` of a `ClearToSend` and of its answer, set if the piece is to be lent from a GPU.
pub const LENT_PIECE: u64 = 1 << 63;

/// A stretch of a lent send. A send that is pulled has one, whose `at` is the length of its pieces.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    pub at: u64,
    pub len: u64,
}

/// Why a send may end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum FinishReason {
    Taken,
    /// The receiver has returned from main.
    Unwanted,
    /// The send was withdrawn, or the transfer failed as the body says.
    Failed,
    /// The receiver has dropped the group.
    Dropped,
    /// From the sender: the target is a step of `commit` that was given up, and nobody wants its sends.
    GivenUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadyToSend {
    pub group: u32,
    pub tag: u64,
    pub element: ElementCode,
    pub mode: TransferMode,
    /// Names the send in `ClearToSend` and `Finish`; 0 if the sender does not wait.
    pub send: u64,
    /// The low bits of the number of the step of `commit` that made it, or 0.
    pub step: u16,
}

impl ReadyToSend {
    #[inline]
    pub fn header(&self, priority: Priority) -> Header {
        // The element's code is in the channel and the target's low 12 bits.
        let (element, mode) = (self.element.bits(), self.mode as u64);
        let target = u64::from(self.group) << 32 | u64::from(self.step) << 16 | mode << 12 | u64::from(element >> 8);
        Header { channel: element as u8, ..Header::new(Kind::ReadyToSend, priority, target, self.tag, self.send) }
    }

    #[inline(always)]
    pub fn parse(header: &Header) -> Result<Self, Box<Error>> {
        let element = ElementCode::from_bits((header.target as u32 & 0xfff) << 8 | u32::from(header.channel));
        let mode = (header.target >> 12) as u8 & 15;
        let mode = TransferMode::from_repr(mode).filter(|mode| *mode != TransferMode::Delivered);
        let (Some(element), Some(mode)) = (element, mode) else {
            return Err(Error::malformed(format!("a tagged send is labelled {:#x}", header.target)).into());
        };
        Ok(Self {
            group: (header.target >> 32) as u32,
            tag: header.tag,
            element,
            mode,
            send: header.token,
            step: (header.target >> 16) as u16,
        })
    }
}
