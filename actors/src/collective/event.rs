//! What one member tells another about their group.

use conga_core::limits::CHANNELS;
use conga_core::memory::MemoryFailure;
use conga_core::wire::{Form, Header, PieceId};
use conga_core::{Error, Result, Revocation, Signature};

use super::engine::Engine;
use super::exchange::{Contents, Piece};
use crate::Peer;
use crate::lanes::Body;

pub(crate) enum Event {
    /// Its channel, and the piece with only the low half of its call's number. With a failure if its body was lost.
    Piece(u8, Piece, Option<Box<MemoryFailure>>),
    /// A channel, and the cost of the pieces that were used on it.
    Taken(usize, u64),
    Probe(u64, Signature),
    Roll(u64),
    Present(u64),
    Revoke(u64, Box<Revocation>),
    NoGroup(Option<Box<Revocation>>),
}

impl Event {
    /// Also gives its group.
    #[inline(always)]
    pub fn piece(peer: &Peer, header: &Header, body: Body<'_>) -> Result<(u32, Self)> {
        let (PieceId { group, number, call, channel, form, confirm }, sent) =
            (PieceId::parse(header)?, header.len as usize);
        if form != Form::Data && !peer.shares_memory() {
            return Err(Error::malformed("an address came over the network"));
        }
        let tiny = if let Body::Borrowed(bytes) = &body { Contents::tiny(bytes) } else { None };
        let (body, lost) = match tiny {
            Some(tiny) => (tiny, None),
            None => match body.arrive() {
                Ok((bytes, memory)) => {
                    (Contents::Held { bytes, _charge: Box::new(peer.memory.queues.charge(memory, sent)) }, None)
                }
                Err(failure) => (Contents::Tiny(Default::default(), 0), Some(Box::new(failure))),
            },
        };
        Ok((group, Self::Piece(channel, Piece { number: number.into(), call, form, confirm, body, sent }, lost)))
    }

    #[inline]
    pub fn taken(header: &Header) -> Result<(u32, Self)> {
        if header.token >= CHANNELS as u64 {
            return Err(Error::malformed(format!("there is no channel {}", header.token)));
        }
        Ok((header.target as u32, Self::Taken(header.token as usize, header.tag)))
    }
}

impl Engine {
    #[inline(always)]
    pub fn handle(&mut self, from: usize, event: Event) {
        match event {
            Event::Piece(channel, mut piece, lost) => {
                piece.number = PieceId::number_near(piece.number as u32, self.current);
                if let Some(failure) = lost {
                    self.revoke(piece.number, Revocation::OutOfMemory { failure: *failure });
                }
                self.witness(from, piece.number, piece.call);
                self.exchange.arrive(from, channel.into(), piece);
            }
            Event::Taken(channel, cost) => {
                let taken = &mut self.exchange.pair(from).ways[channel].taken;
                *taken = taken.saturating_add(cost);
            }
            Event::Probe(number, call) => {
                // From now on this peer hears of a revocation.
                self.exchange.pair(from);
                self.witness(from, number, call);
            }
            Event::Roll(number) => self.answer_roll(from, number),
            Event::Present(number) => {
                let entered = &mut self.exchange.pair(from).entered;
                *entered = number.max(*entered);
            }
            Event::Revoke(first, cause) => {
                self.exchange.pair(from).has_revoked = true;
                self.revoke(first, *cause);
            }
            Event::NoGroup(cause) => {
                let pair = self.exchange.pair(from);
                pair.ways.iter_mut().for_each(|way| way.taken = u64::MAX);
                // A partner in any call that it finished has been told from which call on it is gone.
                if let (false, rank) = (pair.has_revoked, pair.peer.id.index()) {
                    self.revoke(self.current, cause.map_or(Revocation::Dropped { rank }, |cause| *cause));
                }
            }
        }
    }
}
