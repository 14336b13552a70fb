//! A session's outgoing frames: those that are copied into packets, and those that are lent.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;
use conga_core::selection::Protocol;
use conga_core::wire::{HEADER_BYTES, Header, Priority};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::channel::PacketChannel;
use super::packet::{Contents, LOAN_NUMBERS, Notice, PACKET_BYTES, Segment, describe_loan};
use super::regions::{RegionId, RegionUse};
use crate::lanes::batch::Batch;
use crate::{Body, Link};

/// A shorter part of a lent body goes in the packet.
const LEAST_REGISTERED: usize = 4 << 10;
const MOST_PARTS: usize = 64;

/// What waits to be sent at one priority.
struct ClassQueue {
    stream: Batch,
    packets: u32,
    /// Loans that wait for credit, each with its packet's contents.
    unannounced: VecDeque<(u32, Vec<u8>)>,
}

struct OutgoingLoan {
    header: Header,
    parts: Vec<Bytes>,
    /// The parts are a call's, so they last only as long as the loan.
    is_held: bool,
    regions: SmallVec<[RegionId; 2]>,
}

pub struct Sending {
    classes: [ClassQueue; 3],
    lent: FxHashMap<u32, OutgoingLoan>,
    last_loan: u32,
    /// A small frame was sent in this pass, so the next ones are batched.
    pub is_corked: bool,
}

impl Sending {
    pub fn new(link: &Link) -> Self {
        let class =
            |_| ClassQueue { stream: Batch::new(link.memory.clone()), packets: 0, unannounced: VecDeque::new() };
        Self { classes: std::array::from_fn(class), lent: FxHashMap::default(), last_loan: 0, is_corked: false }
    }

    pub fn copy(
        &mut self,
        channel: &mut PacketChannel,
        header: &Header,
        body: Body<'_>,
        protocol: Protocol,
    ) -> io::Result<()> {
        let (class, mut sent) = (&mut self.classes[header.priority as usize], 0);
        let waits = protocol == Protocol::Inline && std::mem::replace(&mut self.is_corked, true);
        if !waits && class.stream.is_empty() {
            let (head, parts) = (header.to_bytes(), body.parts());
            let frame: SmallVec<[&[u8]; 5]> = std::iter::once(&head[..]).chain(parts).collect();
            while sent < HEADER_BYTES + header.len as usize
                && let taken @ 1.. = send_stream(channel, (header.priority, &mut class.packets), &frame, sent)?
            {
                sent += taken;
            }
        }
        class.stream.push(header, body, protocol, sent);
        Ok(())
    }

    /// Gives the loan's number, or copies the frame if its memory cannot be registered.
    pub fn lend(
        &mut self,
        channel: &mut PacketChannel,
        header: &Header,
        parts: Vec<Bytes>,
        is_held: bool,
    ) -> io::Result<Option<u32>> {
        let mut lent = OutgoingLoan { header: *header, parts, is_held, regions: SmallVec::new() };
        let segments = lent.parts.iter().filter(|part| !part.is_empty()).map(|part| {
            if part.len() < LEAST_REGISTERED {
                return Some(Segment::Here(&part[..]));
            }
            // SAFETY: the loan keeps its parts until it has released their regions.
            let region = unsafe { channel.pair.register(&part[..], RegionUse::PeerReads) }?;
            lent.regions.push(region);
            Some(Segment::There(channel.pair.regions.key(region, part.as_ptr().addr()), part.len()))
        });
        let contents = segments.collect::<Option<Vec<_>>>().map(|segments| describe_loan(header, &segments));
        let Some(contents) = contents.filter(|contents| contents.len() <= PACKET_BYTES / 2) else {
            self.end(channel, lent, Notice::Refused);
            return self.pump(channel).map(|()| None);
        };
        self.last_loan = (self.last_loan + 1) % LOAN_NUMBERS;
        self.lent.insert(self.last_loan, lent);
        self.classes[header.priority as usize].unannounced.push_back((self.last_loan, contents));
        self.pump(channel).map(|()| Some(self.last_loan))
    }

    pub fn is_lent(&self, loan: u32) -> bool {
        self.lent.contains_key(&loan)
    }

    /// Asks for a loan back. Ask again until it has ended, since the notice may overtake the loan.
    pub fn recall(&mut self, channel: &mut PacketChannel, loan: u32) {
        let Some(lent) = self.lent.get(&loan) else { return };
        let unannounced = &mut self.classes[lent.header.priority as usize].unannounced;
        if let Some(place) = unannounced.iter().position(|(number, _)| *number == loan) {
            unannounced.remove(place);
            self.returned(channel, loan, Notice::Refused);
        } else {
            channel.notices.push_back(Notice::Recall.about(loan));
            channel.is_due = true;
        }
    }

    pub fn returned(&mut self, channel: &mut PacketChannel, loan: u32, how: Notice) {
        if let Some(lent) = self.lent.remove(&loan) {
            self.end(channel, lent, how);
        }
    }

    fn end(
        &mut self,
        channel: &mut PacketChannel,
        OutgoingLoan { header, parts, is_held, regions }: OutgoingLoan,
        how: Notice,
    ) {
        regions.into_iter().for_each(|region| channel.pair.regions.release(region));
        if how == Notice::Refused {
            let body = if is_held { Body::Borrowed(&parts[0]) } else { Body::Rope(parts.clone()) };
            self.classes[header.priority as usize].stream.push(&header, body, Protocol::Eager, 0);
        }
    }

    /// Sends what there is credit for, the most urgent first.
    #[inline]
    pub fn pump(&mut self, channel: &mut PacketChannel) -> io::Result<()> {
        for (priority, class) in Priority::ALL.into_iter().zip(&mut self.classes) {
            while !class.stream.is_empty() {
                let chunks = class.stream.chunks().iter().take(MOST_PARTS);
                let front: SmallVec<[&[u8]; 8]> = chunks.map(|chunk| &chunk[..]).collect();
                let taken = send_stream(channel, (priority, &mut class.packets), &front, 0)?;
                drop(front);
                if taken == 0 {
                    break;
                }
                class.stream.advance(taken);
            }
            while let Some((loan, contents)) = class.unannounced.front()
                && channel.send((Contents::Loan, priority, *loan), &Body::Borrowed(contents), 0)? > 0
            {
                class.unannounced.pop_front();
            }
        }
        Ok(())
    }
}

#[inline]
fn send_stream(
    channel: &mut PacketChannel,
    (priority, packets): (Priority, &mut u32),
    parts: &[&[u8]],
    skip: usize,
) -> io::Result<usize> {
    let taken = channel.send((Contents::Stream, priority, *packets), &Body::Gathered(parts), skip)?;
    *packets = packets.wrapping_add((taken > 0).into());
    Ok(taken)
}
