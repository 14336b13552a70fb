//! Reads the frames that the peer has lent.
//!
//! A fetch *waits* until the lane's reader has found room for its body. It is then *read*, a piece at a time, and
//! *done*. Fetches of one priority begin, and are delivered, in the order in which they were announced.

use std::collections::VecDeque;
use std::io;

use conga_core::limits::LONGEST_PIECE;
use conga_core::wire::window::RemoteKey;
use conga_core::wire::{Header, Priority};

use super::channel::{PacketChannel, Token};
use super::packet::{Notice, Segment};
use super::queue_pair::Posting;
use super::regions::{RegionId, RegionUse};
use crate::Body;
use crate::link::is_before;

/// The most reads under way for each priority. An urgent packet may queue behind all of them.
const READS: usize = 4;

/// Two reads keep a card busy, and more are needed only if they are short.
fn may_read_more(reads: usize, bytes: usize) -> bool {
    reads < 2 || (reads < READS && bytes < LONGEST_PIECE)
}

struct Destination {
    /// The block that owns the memory, or `Placed` if it is a call's buffer, which a hold keeps alive.
    body: Body<'static>,
    /// The addresses that no read has been posted for.
    unfilled: std::ops::Range<usize>,
    region: RegionId,
}

struct Fetch {
    loan: u32,
    header: Header,
    segments: VecDeque<Segment<Vec<u8>>>,
    room: Option<Destination>,
    reads: usize,
}

impl Fetch {
    fn is_done(&self) -> bool {
        self.room.is_some() && self.segments.is_empty() && self.reads == 0
    }
}

/// The first fetch that waits.
pub struct WaitingFetch {
    pub loan: u32,
    pub header: Header,
    /// Whether its body may be written to a call's buffer, although earlier frames are still being read.
    pub may_be_placed: bool,
}

#[derive(Default)]
pub struct Fetching([VecDeque<Fetch>; 3]);

impl Fetching {
    pub fn add(&mut self, loan: u32, header: Header, segments: Vec<Segment<Vec<u8>>>) {
        let fetch = Fetch { loan, header, segments: segments.into(), room: None, reads: 0 };
        self.0[header.priority as usize].push_back(fetch);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }

    /// Whether the reader has anything to do.
    #[inline]
    pub fn is_ready(&self) -> bool {
        let is_ready =
            |fetches: &VecDeque<Fetch>| fetches.front().is_some_and(Fetch::is_done) || waiting(fetches).is_some();
        self.0.iter().any(is_ready)
    }

    pub fn take_done(&mut self, priority: Priority) -> Option<(Header, Body<'static>)> {
        let Fetch { header, room, .. } = self.0[priority as usize].pop_front_if(|fetch| fetch.is_done())?;
        Some((header, room?.body))
    }

    pub fn wanted(&mut self, channel: &mut PacketChannel, priority: Priority) -> Option<WaitingFetch> {
        let (fetches, expected) = (&mut self.0[priority as usize], channel.link.expected(priority));
        loop {
            let place = waiting(fetches)?;
            let Fetch { loan, header, .. } = fetches[place];
            if is_before(header.sequence, expected) {
                // It has come by another lane.
                fetches.remove(place);
                channel.notices.push_back(Notice::Read.about(loan));
                continue;
            }
            let mut earlier = fetches.iter().take(place).zip(0..);
            let may_be_placed = header.sequence == expected.wrapping_add(place as u32)
                && earlier.all(|(earlier, distance)| {
                    earlier.header.sequence == expected.wrapping_add(distance)
                        && header.lands_apart_from(&earlier.header)
                });
            return Some(WaitingFetch { loan, header, may_be_placed });
        }
    }

    /// Returns whether it has begun. It has not if it was recalled meanwhile, or if the card cannot read to `into`.
    ///
    /// # Safety
    /// `into` is as long as the body. It is `body`'s own memory, or else is the card's until `is_reading` says no.
    pub unsafe fn begin(
        &mut self,
        channel: &mut PacketChannel,
        wanted: &WaitingFetch,
        into: *mut [u8],
        body: Body<'static>,
    ) -> bool {
        let Some(fetch) = self.find(wanted.header.priority, wanted.loan).filter(|_| channel.pair.may_read) else {
            return false;
        };
        // SAFETY: the caller's promise, and the region is released when the last read has completed.
        let Some(region) = (unsafe { channel.pair.register(into, RegionUse::Own) }) else { return false };
        let start = into.expose_provenance();
        fetch.room = Some(Destination { body, unfilled: start..start + into.len(), region });
        true
    }

    /// Declines a loan that has not begun to be read, so that the lender sends its frame in the stream.
    pub fn refuse(&mut self, channel: &mut PacketChannel, loan: u32) {
        for fetches in &mut self.0 {
            if let Some(place) = fetches.iter().position(|fetch| fetch.loan == loan && fetch.room.is_none()) {
                fetches.remove(place);
                channel.notices.push_back(Notice::Refused.about(loan));
            }
        }
        // If it was read, the lender is waiting to hear that.
        channel.is_due |= !channel.notices.is_empty();
    }

    pub fn is_reading(&mut self, priority: Priority, loan: u32) -> bool {
        self.find(priority, loan).is_some_and(|fetch| !fetch.is_done())
    }

    pub fn completed(&mut self, channel: &mut PacketChannel, priority: Priority, loan: u32) {
        let fetch = self.find(priority, loan).expect("a fetch stays until its reads have completed");
        fetch.reads -= 1;
        finish(fetch, channel);
    }

    /// Posts further reads.
    pub fn pump(&mut self, channel: &mut PacketChannel) -> io::Result<()> {
        for fetches in &mut self.0 {
            let mut reads: usize = fetches.iter().take(READS).map(|fetch| fetch.reads).sum();
            let under_way = |fetch: &Fetch| (fetch.reads * LONGEST_PIECE).min(fetch.header.len as usize);
            let mut bytes: usize = fetches.iter().take(READS).map(under_way).sum();
            for fetch in fetches.iter_mut().take(READS).filter(|fetch| !fetch.segments.is_empty()) {
                let Fetch { loan, header, segments, room: Some(Destination { unfilled, region, .. }), .. } = fetch
                else {
                    break;
                };
                while let Some(segment) = segments.front_mut().filter(|_| may_read_more(reads, bytes)) {
                    let start = std::ptr::with_exposed_provenance_mut::<u8>(unfilled.start);
                    match segment {
                        Segment::Here(bytes) => {
                            // SAFETY: the segments add up to the room, and no read covers this part of it.
                            unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                            unfilled.start += bytes.len();
                            segments.pop_front();
                        }
                        Segment::There(from, left) => {
                            let into = std::ptr::slice_from_raw_parts_mut(start, LONGEST_PIECE.min(*left));
                            let token = Token::Fetch(header.priority, *loan);
                            // SAFETY: as above, and as `begin` was promised.
                            if !unsafe { channel.pair.post(Posting::Read(*from), into, *region, token) }? {
                                channel.is_blocked = true;
                                return Ok(());
                            }
                            *from = RemoteKey { at: from.at.wrapping_add(into.len() as u64), ..*from };
                            (unfilled.start, *left) = (unfilled.start + into.len(), *left - into.len());
                            (fetch.reads, reads, bytes) = (fetch.reads + 1, reads + 1, bytes + into.len());
                            if *left == 0 {
                                segments.pop_front();
                            }
                        }
                    }
                }
                finish(fetch, channel);
            }
        }
        Ok(())
    }

    fn find(&mut self, priority: Priority, loan: u32) -> Option<&mut Fetch> {
        self.0[priority as usize].iter_mut().find(|fetch| fetch.loan == loan)
    }
}

/// The index of the first fetch that has no room yet, if it is near enough to the front to begin.
#[inline]
fn waiting(fetches: &VecDeque<Fetch>) -> Option<usize> {
    fetches.iter().take(READS).position(|fetch| fetch.room.is_none())
}

/// Call it once after each step of a fetch.
fn finish(fetch: &Fetch, channel: &mut PacketChannel) {
    if let Some(room) = fetch.room.as_ref().filter(|_| fetch.is_done()) {
        channel.pair.regions.release(room.region);
        channel.notices.push_back(Notice::Read.about(fetch.loan));
    }
}
