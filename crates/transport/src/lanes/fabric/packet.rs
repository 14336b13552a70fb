//! What the lane sends: packets, each of which fits a posted receive.

use bytemuck::{Pod, Zeroable};
use conga_core::wire::window::RemoteKey;
use conga_core::wire::{HEADER_BYTES, Header};
use strum::FromRepr;

pub const PACKET_HEADER_BYTES: usize = size_of::<PacketHeader>();
/// A frame with a body of 64 KiB is one packet.
pub const PACKET_BYTES: usize = (64 << 10) + 128;
/// Packets with contents that may be sent before the peer has posted their receives again.
pub const CREDIT: u32 = 8;
pub const NOTICES: usize = 4;

/// Ranks of one job have the same byte order, which their hello has checked.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PacketHeader {
    /// A provider accepts packets from anyone. Only the two ranks know this number, so others' packets are ignored.
    pub session: u64,
    /// Counts the packets of a priority's stream, or names a loan.
    pub number: u32,
    /// How many packets with contents its sender has finished with.
    pub consumed: u32,
    /// As [`Header::acknowledged`], for each priority. A call that hears that its loan was taken thus knows that the
    /// link needs no copy of it.
    pub acknowledged: [u32; 3],
    pub contents: u16,
    pub priority: u16,
    /// Each is 0, or a loan's number above two bits that are a [`Notice`].
    pub notices: [u32; NOTICES],
}

#[derive(Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u16)]
pub enum Contents {
    Nothing,
    /// The next bytes of a priority's frames.
    Stream,
    /// A frame's header, and then a [`Segment`] for each part of its body.
    Loan,
}

#[derive(Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u32)]
pub enum Notice {
    /// The lender needs the memory back.
    Recall = 1,
    /// The reader has the frame, and has finished with the memory.
    Read,
    /// The reader will not touch the memory, and needs the frame in the stream.
    Refused,
}

pub const LOAN_NUMBERS: u32 = 1 << 30;

impl Notice {
    pub fn about(self, loan: u32) -> u32 {
        loan << 2 | self as u32
    }

    pub fn parse(word: u32) -> Option<(Self, u32)> {
        Some((Self::from_repr(word & 3)?, word >> 2))
    }
}

/// A part of a lent body.
pub enum Segment<B> {
    /// It is too short to be worth registering.
    Here(B),
    There(RemoteKey, usize),
}

/// Set in a segment's length word if the segment must be read by RDMA.
const IS_THERE: u64 = 1 << 32;

pub fn describe_loan(header: &Header, segments: &[Segment<&[u8]>]) -> Vec<u8> {
    let mut contents = header.to_bytes().to_vec();
    for segment in segments {
        match *segment {
            Segment::Here(bytes) => contents.extend([&(bytes.len() as u64).to_ne_bytes()[..], bytes].concat()),
            Segment::There(RemoteKey { at, key }, len) => {
                contents.extend(bytemuck::bytes_of(&[len as u64 | IS_THERE, at, key]));
            }
        }
    }
    contents
}

pub struct LoanDescription {
    pub header: [u8; HEADER_BYTES],
    pub segments: Vec<Segment<Vec<u8>>>,
    /// What those add up to.
    pub bytes: usize,
}

pub fn parse_loan(contents: &[u8]) -> Option<LoanDescription> {
    fn word(rest: &mut &[u8]) -> Option<u64> {
        rest.split_off(..8).map(bytemuck::pod_read_unaligned)
    }
    let ((header, mut rest), mut segments, mut total) = (contents.split_first_chunk()?, Vec::new(), 0);
    while !rest.is_empty() {
        let first = word(&mut rest)?;
        let len = Some(first as u32 as usize).filter(|len| *len > 0)?;
        total += len;
        segments.push(match first & IS_THERE {
            0 => Segment::Here(rest.split_off(..len)?.to_vec()),
            _ => Segment::There(RemoteKey { at: word(&mut rest)?, key: word(&mut rest)? }, len),
        });
    }
    Some(LoanDescription { header: *header, segments, bytes: total })
}

#[test]
fn a_loan_round_trips_and_a_cut_one_is_refused() {
    use conga_core::wire::{Kind, Priority};

    let (header, key) = (Header::new(Kind::Tell, Priority::Bulk, 1, 2, 3), RemoteKey { at: u64::MAX - 5, key: 7 });
    let contents = describe_loan(&header, &[Segment::Here(b"abc"), Segment::There(key, 1 << 30)]);
    let LoanDescription { header: found, segments, bytes: total } = parse_loan(&contents).unwrap();
    assert_eq!((found, total), (header.to_bytes(), 3 + (1 << 30)));
    assert!(
        matches!(&segments[..], [Segment::Here(bytes), Segment::There(there, _)] if bytes == b"abc" && *there == key)
    );
    assert!((0..contents.len()).all(|len| parse_loan(&contents[..len]).is_none_or(|cut| cut.bytes < total)));
}
