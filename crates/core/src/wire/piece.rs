//! How a piece of a collective is labelled. The call's whole signature fits in the header.

use bytemuck::{Pod, Zeroable};

use super::{Header, Kind, Priority, TransferMode};
use crate::limits::FAR_CHANNELS;
use crate::signature::{COUNT_BITS, DIGEST_BITS};
use crate::{Collective, DataType, Error, ReduceOp, Result, Signature};

/// Where the collective, the type, the operation, the mode and the flags begin in the token, and where they end.
const SHIFTS: [u32; 6] = [0, 4, 9, 12, 16, 20];
const SMALL_BITS: u32 = SHIFTS[5];
const _: () = assert!(DataType::ALL.len() <= 32 && ReduceOp::ALL.len() <= 8);
const _: () = assert!(SMALL_BITS + 2 * DIGEST_BITS == 64);

/// Memory that the sender leaves untouched until the receiver has taken it, or it has revoked the loan.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Loan {
    pub at: u64,
    pub len: u64,
    /// 1 if the receiver may overwrite it with the result that the sender waits for. Never a heap.
    pub writable: u64,
    /// The receiver uses it to check that the loan was not revoked.
    pub ticket: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PieceId {
    /// As the receiver numbers it.
    pub group: u32,
    /// The low half of the call's number.
    pub number: u32,
    pub call: Signature,
    pub channel: u8,
    pub mode: TransferMode,
    /// The sender waits to hear that this piece was taken.
    pub confirm: bool,
    /// The piece also returns a fixed share of its channel's credit to its receiver.
    pub refunds: bool,
}

impl PieceId {
    #[inline]
    pub fn header(&self, priority: Priority) -> Header {
        let Signature { collective, data_type, op, root, count, varied, on_device, operator, algorithm } = self.call;
        let flags =
            u8::from(on_device) | u8::from(self.confirm) << 1 | u8::from(varied) << 2 | u8::from(self.refunds) << 3;
        let small = [collective as u8, data_type as u8, op as u8, self.mode as u8, flags];
        let small = small.into_iter().zip(SHIFTS).fold(0, |bits, (field, shift)| bits | u64::from(field) << shift);
        let token = small | u64::from(operator) << SMALL_BITS | u64::from(algorithm) << (SMALL_BITS + DIGEST_BITS);
        let target = Self::target(self.group, self.number);
        let tag = count | u64::from(root) << COUNT_BITS;
        Header { channel: self.channel, ..Header::new(Kind::Piece, priority, target, tag, token) }
    }

    #[inline]
    pub fn target(group: u32, number: u32) -> u64 {
        u64::from(group) << 32 | u64::from(number)
    }

    #[inline]
    pub fn parse(header: &Header) -> Result<Self> {
        let [collective, data_type, op, mode, flags] =
            [0, 1, 2, 3, 4].map(|field| ((header.token & ((1 << SHIFTS[field + 1]) - 1)) >> SHIFTS[field]) as u8);
        let digest = |shift: u32| (header.token >> shift) as u32 & ((1 << DIGEST_BITS) - 1);
        let parsed = || {
            let call = Signature {
                collective: Collective::from_repr(collective)?,
                data_type: DataType::from_repr(data_type)?,
                op: ReduceOp::from_repr(op)?,
                root: (header.tag >> COUNT_BITS) as u16,
                count: header.tag & ((1 << COUNT_BITS) - 1),
                varied: flags & 4 != 0,
                on_device: flags & 1 != 0,
                operator: digest(SMALL_BITS),
                algorithm: digest(SMALL_BITS + DIGEST_BITS),
            };
            let (group, number) = ((header.target >> 32) as u32, header.target as u32);
            let channel = Some(header.channel).filter(|channel| usize::from(*channel) < FAR_CHANNELS)?;
            let mode = TransferMode::from_repr(mode).filter(|mode| *mode != TransferMode::Pulled)?;
            Some(Self { group, number, call, channel, mode, confirm: flags & 2 != 0, refunds: flags & 8 != 0 })
        };
        parsed().ok_or_else(|| Error::malformed(format!("a collective's frame is labelled {:#x}", header.token)))
    }

    /// The call's full number: the one nearest to `current` with this low half.
    #[inline]
    pub fn number_near(low: u32, current: u64) -> u64 {
        current.wrapping_add_signed(i64::from(low.wrapping_sub(current as u32) as i32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_round_trips_and_its_number_wraps() {
        let mut call = Signature::new(Collective::AllGather, DataType::Struct, 5 << 32);
        (call.op, call.root, call.on_device) = (ReduceOp::Max, 65_535, true);
        (call.operator, call.algorithm) = (Signature::shorten(u64::MAX - 7), (1 << DIGEST_BITS) - 1);
        let mode = TransferMode::HeapLoan;
        let id = PieceId { group: 9, number: 2, call, channel: 31, mode, confirm: true, refunds: true };
        assert_eq!(PieceId::parse(&id.header(Priority::Bulk)), Ok(id));
        assert_eq!(PieceId::number_near(2, (1 << 32) - 3), (1 << 32) + 2);
        assert_eq!(PieceId::number_near(2, 7), 2);
        assert!(PieceId::parse(&Header { token: 15, ..id.header(Priority::Bulk) }).is_err());
        assert!(PieceId::parse(&Header { channel: 32, ..id.header(Priority::Bulk) }).is_err());
    }
}
