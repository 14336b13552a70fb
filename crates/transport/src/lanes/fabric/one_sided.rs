//! Reads and writes of the peer's windows, and the peer's keys to this rank's.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use conga_core::wire::window::RemoteKey;
use conga_shm::window::WindowMemory;
use futures::channel::oneshot;

use super::channel::{PacketChannel, Token};
use super::queue_pair::Posting;
use super::regions::{RegionId, RegionUse};
use super::session::Session;
use crate::lane::{Exposure, RemoteAccess, RemoteMemory};

struct Started {
    number: u64,
    posting: Posting,
    /// It owns the memory at `start`.
    bytes: Bytes,
    start: usize,
    region: RegionId,
    outcome: oneshot::Sender<Bytes>,
}

#[derive(Default)]
pub struct OneSided {
    /// In order. The first `posted` of them are with the provider.
    started: VecDeque<Started>,
    posted: usize,
    last: u64,
}

impl OneSided {
    fn start(
        &mut self,
        channel: &mut PacketChannel,
        key: RemoteKey,
        access: RemoteAccess<'_>,
    ) -> Option<oneshot::Receiver<Bytes>> {
        let memory = &channel.link.memory;
        let (posting, start, bytes) = match access {
            RemoteAccess::Write(bytes) => {
                // If the provider needs registered memory, the bytes are copied to the arena, whose registrations are
                // cached.
                let is_fit = !channel.pair.regions.needs_own() || memory.arena.locate(bytes).is_some();
                let bytes = if is_fit { bytes.clone() } else { memory.copy_of(&[bytes]) };
                (Posting::Write(key), bytes.as_ptr().expose_provenance(), bytes)
            }
            RemoteAccess::Read(_) if !channel.pair.may_read => return None,
            RemoteAccess::Read(len) => {
                let mut block = memory.departing(len).ok()?;
                (Posting::Read(key), block.as_mut_ptr().expose_provenance(), Bytes::from_owner(block))
            }
        };
        // SAFETY: the bytes are kept until their region is released.
        let region = unsafe { channel.pair.register(&bytes[..], RegionUse::Own) }?;
        let (outcome, ended) = oneshot::channel();
        self.last += 1;
        self.started.push_back(Started { number: self.last, posting, bytes, start, region, outcome });
        Some(ended)
    }

    #[inline]
    pub fn pump(&mut self, channel: &mut PacketChannel) -> io::Result<()> {
        while let Some(Started { number, posting, bytes, start, region, .. }) = self.started.get(self.posted) {
            let memory = std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(*start), bytes.len());
            // SAFETY: it is kept until its completion, and only a block that nobody else has is written to.
            if !unsafe { channel.pair.post(*posting, memory, *region, Token::Access(*number)) }? {
                channel.is_blocked = true;
                break;
            }
            self.posted += 1;
        }
        Ok(())
    }

    pub fn completed(&mut self, channel: &mut PacketChannel, number: u64) {
        let place = self.started.iter().position(|started| started.number == number);
        let Started { bytes, region, outcome, .. } =
            place.and_then(|place| self.started.remove(place)).expect("it was posted");
        self.posted -= 1;
        channel.pair.regions.release(region);
        let _ = outcome.send(bytes);
    }
}

/// Dropping it closes the peer's key.
struct Exposed {
    session: Arc<Session>,
    region: RegionId,
    _memory: Arc<WindowMemory>,
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.session.look(|state| state.channel.pair.regions.release(self.region));
    }
}

impl RemoteMemory for Session {
    fn id(&self) -> u64 {
        self.id
    }

    fn expose(self: Arc<Self>, memory: Arc<WindowMemory>) -> Option<Exposure> {
        let elements = memory.elements();
        let (region, key) = self.look(|state| {
            // SAFETY: the memory is kept until the region is released.
            let region = unsafe { state.channel.pair.register(elements, RegionUse::PeerReadsAndWrites) }?;
            Some((region, state.channel.pair.regions.key(region, elements.addr())))
        })??;
        Some(Exposure { key, _registration: Box::new(Exposed { session: self, region, _memory: memory }) })
    }

    fn keeps_order(&self, of_writes: bool) -> bool {
        self.look(|state| if of_writes { state.channel.pair.orders_writes } else { state.channel.pair.orders_reads })
            == Some(true)
    }

    fn start(&self, key: RemoteKey, access: RemoteAccess<'_>) -> Option<oneshot::Receiver<Bytes>> {
        let ended =
            self.look(|state| (!self.has_failed()).then(|| state.one_sided.start(&mut state.channel, key, access)))???;
        self.attempt(|state| state.one_sided.pump(&mut state.channel));
        Some(ended)
    }

    fn close(&self) {
        self.give_up("the peer has seen it fail");
    }
}
