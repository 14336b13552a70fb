//! Packets to and from one peer, through registered buffers and within the peer's credit.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use conga_core::wire::Priority;
use conga_shm::Block;

use super::abi::Info;
use super::packet::{CREDIT, Contents, NOTICES, PACKET_BYTES, PACKET_HEADER_BYTES, PacketHeader};
use super::queue_pair::{Posting, QueuePair};
use super::regions::{RegionId, RegionUse};
use crate::link::is_before;
use crate::{Body, Link};

/// Packets with no contents take no credit. The provider holds those that find no receive.
const RECEIVES: usize = CREDIT as usize + 2;
const SENDS: usize = 6;
/// How many credits and send buffers bulk must leave free for urgent packets.
const RESERVE: u32 = 1;

/// What an operation is for.
#[derive(Clone, Copy)]
pub enum Token {
    /// A receive or a send, with the index of its buffer.
    Receive(usize),
    Send(usize),
    /// Part of the peer's loan with this number.
    Fetch(Priority, u32),
    /// The window's read or write with this number.
    Access(u64),
}

/// The packets' memory, which the card writes to while others of them are read.
pub struct Buffers {
    _block: Block,
    start: usize,
}

impl Buffers {
    pub fn at(&self, buffer: usize, bytes: Range<usize>) -> *mut [u8] {
        assert!(buffer < RECEIVES + SENDS && bytes.end <= PACKET_BYTES);
        let start = std::ptr::with_exposed_provenance_mut(self.start + buffer * PACKET_BYTES + bytes.start);
        std::ptr::slice_from_raw_parts_mut(start, bytes.len())
    }
}

pub struct PacketChannel {
    pub pair: QueuePair<Token>,
    pub link: Arc<Link>,
    pub buffers: Arc<Buffers>,
    region: RegionId,
    pub session: u64,
    pub free_sends: Vec<usize>,
    unposted: Vec<usize>,
    /// How many packets with contents were sent, and how many of them the peer has finished with.
    sent: u32,
    returned: u32,
    /// How many of the peer's packets this rank has finished with, and how many of those it has reported.
    consumed: u32,
    reported: u32,
    /// Notices about loans, which the next packets carry.
    pub notices: VecDeque<u32>,
    /// A packet must go, even an empty one.
    pub is_due: bool,
    /// The provider had no room for an operation. It gives no notice when it has again, so it must be polled.
    pub is_blocked: bool,
}

impl PacketChannel {
    pub fn open(info: &Info, link: Arc<Link>) -> io::Result<Self> {
        let mut pair = QueuePair::open(info, link.memory.arena.clone())?;
        // Like a ring or a socket's buffers, it is charged to no domain.
        let mut block = link.memory.arena.allocate((RECEIVES + SENDS) * PACKET_BYTES)?;
        let memory = &raw mut block[..];
        // SAFETY: the block is dropped after the pair.
        let region = unsafe { pair.register(memory, RegionUse::Own) };
        let region = region.ok_or_else(|| io::Error::other("its buffers could not be registered; see `ulimit -l`"))?;
        Ok(Self {
            pair,
            link,
            buffers: Arc::new(Buffers { start: memory.expose_provenance(), _block: block }),
            region,
            session: 0,
            free_sends: (RECEIVES..RECEIVES + SENDS).collect(),
            unposted: (0..RECEIVES).collect(),
            sent: 0,
            returned: 0,
            consumed: 0,
            reported: 0,
            notices: VecDeque::new(),
            is_due: false,
            is_blocked: false,
        })
    }

    /// Sends the front of `bytes`, from `skip` on, as one packet. Returns how much that took, or 0 if there is no room.
    pub fn send(&mut self, label: (Contents, Priority, u32), bytes: &Body<'_>, skip: usize) -> io::Result<usize> {
        let reserve = if label.1 == Priority::Bulk { RESERVE } else { 0 };
        if self.sent.wrapping_sub(self.returned) + reserve >= CREDIT || self.free_sends.len() <= reserve as usize {
            return Ok(0);
        }
        let (buffer, header) = (self.free_sends[self.free_sends.len() - 1], self.header(label));
        let len = (bytes.len() - skip).min(PACKET_BYTES - PACKET_HEADER_BYTES);
        // SAFETY: the buffer is free, and lives as long as `self`.
        let packet = unsafe { &mut *self.buffers.at(buffer, 0..PACKET_HEADER_BYTES + len) };
        packet[..PACKET_HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&header));
        bytes.copy_into(skip, &mut packet[PACKET_HEADER_BYTES..]);
        let is_injected = packet.len() <= self.pair.most_injected;
        let is_sent = match is_injected {
            true => self.pair.inject(packet)?,
            // SAFETY: the buffer is not free again before its completion, and is dropped after the pair.
            false => unsafe { self.pair.post(Posting::Send, packet, self.region, Token::Send(buffer)) }?,
        };
        if !self.has_sent(is_sent) {
            return Ok(0);
        }
        self.free_sends.pop_if(|_| !is_injected);
        self.sent = self.sent.wrapping_add(1);
        Ok(len)
    }

    #[inline]
    fn header(&self, (contents, priority, number): (Contents, Priority, u32)) -> PacketHeader {
        PacketHeader {
            session: self.session,
            number,
            consumed: self.consumed,
            acknowledged: Priority::ALL.map(|priority| self.link.expected(priority)),
            contents: contents as u16,
            priority: priority as u16,
            notices: std::array::from_fn(|index| self.notices.get(index).copied().unwrap_or(0)),
        }
    }

    #[inline]
    fn has_sent(&mut self, is_sent: bool) -> bool {
        if is_sent {
            self.notices.drain(..self.notices.len().min(NOTICES));
            (self.reported, self.is_due) = (self.consumed, self.is_due && !self.notices.is_empty());
        }
        self.is_blocked |= !is_sent;
        is_sent
    }

    /// Posts the free receives, and sends what cannot wait for a packet with contents.
    #[inline]
    pub fn settle(&mut self) -> io::Result<()> {
        while let Some(&buffer) = self.unposted.last() {
            let room = self.buffers.at(buffer, 0..PACKET_BYTES);
            // SAFETY: nobody reads the buffer before its completion, and it is dropped after the pair.
            if !unsafe { self.pair.post(Posting::Receive, room, self.region, Token::Receive(buffer)) }? {
                self.is_blocked = true;
                break;
            }
            self.unposted.pop();
        }
        while self.is_due || self.notices.len() >= NOTICES || self.consumed.wrapping_sub(self.reported) >= CREDIT / 2 {
            let header = self.header((Contents::Nothing, Priority::Critical, 0));
            let is_sent = self.pair.inject(bytemuck::bytes_of(&header))?;
            if !self.has_sent(is_sent) {
                break;
            }
        }
        Ok(())
    }

    /// Parses a received packet's header, and applies its credit and acknowledgements. `None` if the packet is not from
    /// this session's peer.
    #[inline]
    pub fn open_packet(&mut self, buffer: usize, len: usize) -> Option<PacketHeader> {
        let bytes = (len >= PACKET_HEADER_BYTES).then(|| self.buffers.at(buffer, 0..PACKET_HEADER_BYTES))?;
        // SAFETY: its receive has completed.
        let header: PacketHeader = bytemuck::pod_read_unaligned(unsafe { &*bytes });
        if header.session != self.session {
            return None;
        }
        // Packets may overtake each other.
        if is_before(self.returned, header.consumed) && !is_before(self.sent, header.consumed) {
            self.returned = header.consumed;
        }
        Priority::ALL.into_iter().zip(header.acknowledged).for_each(|(class, next)| self.link.hear(class, next));
        Some(header)
    }

    /// The receive's buffer is free again.
    #[inline]
    pub fn recycle(&mut self, buffer: usize, took_credit: bool) {
        self.unposted.push(buffer);
        self.consumed = self.consumed.wrapping_add(took_credit.into());
    }

    /// Whether the card has anything to do but receive.
    pub fn is_busy(&self, held_receives: usize) -> bool {
        self.is_blocked || self.pair.count_under_way() + self.unposted.len() + held_receives > RECEIVES
    }

    pub fn awaits_credit(&self) -> bool {
        self.sent != self.returned
    }

    /// Reports consumed packets even if they are few, since the peer treats a long silence about them as a stall.
    pub fn tick(&mut self) {
        self.is_due |= self.consumed != self.reported || !self.notices.is_empty();
        self.pair.regions.tick();
    }
}
