//! What one member tells another about their group.

use conga_core::limits::FAR_CHANNELS;
use conga_core::memory::MemoryFailure;
use conga_core::wire::{Header, Loan, PieceId, TransferMode};
use conga_core::{Error, Result, Revocation, Signature};
use conga_transport::{Body, Link, Payload, Place};

use super::engine::Engine;
use super::exchange::Piece;

pub(crate) enum Event {
    /// A channel and a piece, whose call number has only its low 32 bits. The failure is set if there was no memory for
    /// the body.
    Piece(u8, Piece, Option<Box<MemoryFailure>>),
    /// A channel, and the credit that the peer returns on it.
    Taken(usize, u64),
    /// The peer has waited long in this call, and shows its signature so that a mismatch comes to light.
    Probe(u64, Signature),
    /// The peer's deadline is near, and it asks whether this rank has entered the call.
    EntryProbe(u64),
    /// The answer to an `EntryProbe`, with the latest call that the peer has entered.
    Present(u64),
    /// All calls from this number on fail.
    Revoke(u64, Box<Revocation>),
    /// The peer has dropped the group. It gives the low 32 bits of the rejected call's number, and why the group had
    /// failed, if it had.
    NoGroup(u32, Option<Box<Revocation>>),
}

impl Event {
    /// Parses a piece. Returns the group's number, the event, and the body if that can be used where it lies in the
    /// lane.
    #[inline(always)]
    pub fn piece<'a>(peer: &Link, header: &Header, body: Body<'a>) -> Result<(u32, Self, &'a [u8])> {
        let (PieceId { group, number, call, channel, mode, confirm, refunds }, sent) =
            (PieceId::parse(header)?, header.len as usize);
        if mode != TransferMode::Buffered && !peer.shares_memory() {
            return Err(Error::malformed("an address came over the network"));
        }
        let mut piece = Piece { number: number.into(), call, mode, confirm, refunds, body: None, charge: None, sent };
        let (mut in_lane, mut lost) = (&[][..], None);
        match body {
            Body::Borrowed(bytes)
                if mode == TransferMode::Buffered && !call.on_device && sent > 0 && bytes.as_ptr().addr() % 8 == 0 =>
            {
                in_lane = bytes
            }
            Body::Placed { is_whole: true } => {
                let description = Loan { len: sent as u64, ..Loan::default() };
                (piece.mode, piece.body) =
                    (TransferMode::Delivered, Some(Payload::copy_of(bytemuck::bytes_of(&description))));
            }
            body => lost = piece.keep(body, peer).err().map(Box::new),
        }
        Ok((group, Self::Piece(channel, piece, lost), in_lane))
    }

    #[inline]
    pub fn taken(header: &Header) -> Result<(u32, Self)> {
        if header.token >= FAR_CHANNELS as u64 {
            return Err(Error::malformed(format!("there is no channel {}", header.token)));
        }
        Ok((header.target as u32, Self::Taken(header.token as usize, header.tag)))
    }
}

impl Engine {
    /// See [`Run::place_of`](super::run::Run::place_of).
    pub fn place_of(&mut self, from: usize, id: &PieceId, len: usize) -> Option<Place<'_>> {
        let mut started = self.queue.iter_mut().take_while(|run| run.has_started());
        started.find(|run| run.number as u32 == id.number)?.place_of(&self.exchange, (from, id, len))
    }

    #[inline(always)]
    pub fn handle(&mut self, from: usize, event: Event) {
        match event {
            Event::Piece(channel, mut piece, lost) => {
                piece.number = PieceId::number_near(piece.number as u32, self.current);
                if let Some(failure) = lost {
                    self.revoke(piece.number, Revocation::OutOfMemory { failure: *failure });
                }
                self.compare_call(from, piece.number, piece.call);
                self.exchange.arrive(from, channel.into(), piece);
            }
            Event::Taken(channel, cost) => self.exchange.pair(from).channels[channel].credit.refund(cost),
            Event::Probe(number, call) => {
                // From now on this peer hears of a revocation.
                self.exchange.pair(from);
                self.compare_call(from, number, call);
            }
            Event::EntryProbe(number) => self.hear_entry_probe(from, number),
            Event::Present(number) => self.roll_call.answered(from, number),
            Event::Revoke(first, cause) => {
                self.exchange.pair(from);
                self.ending.warned_by(from);
                self.revoke(first, *cause);
            }
            Event::NoGroup(number, cause) => {
                let pair = self.exchange.pair(from);
                pair.channels.iter().for_each(|channel| channel.credit.refund(u64::MAX));
                if let Some(cause) = self.ending.turned_away(from, pair.peer.id, cause.map(|cause| *cause)) {
                    // The peer may have done its part in the call that leads.
                    self.revoke(PieceId::number_near(number, self.current).max(self.current), cause);
                }
            }
        }
    }
}
