//! The receiver's side of a transfer: offers meet receives, and both end.

use std::sync::Arc;

use bytes::Bytes;
use conga_core::credit::message_cost;
use conga_core::matching::Label;
use conga_core::memory::{MemoryKind, Reservation, zeroed_vec};
use conga_core::wire::{Ending, Header, Kind, Offer, Priority, Refusal, Segment, TransferMode, encode};
use conga_core::{Error, Result};

use super::matcher::{Claim, Finished, TagMatcher};
use super::{CALIBRATION, Contents, INTERNAL, Parts, Receive};
use crate::journal::JournalEntry;
use conga_transport::Body;
use conga_transport::Link;

/// A send that no receive has finished with.
pub(super) struct Arrival {
    pub from: Arc<Link>,
    pub offer: Offer,
    pub priority: Priority,
    pub bytes: usize,
    /// The sender's number for the step of `commit` that made it, or 0.
    pub step: u64,
    /// The data or the segments, unless there was no memory for them. `None` while the data is in a receive's buffers,
    /// or on its way back from there.
    body: Option<Result<Bytes>>,
    /// It was buffered by its sender's choice, on credit.
    is_on_credit: bool,
    _charge: Reservation,
    pub taken_by: Option<u64>,
}

impl Arrival {
    pub fn label(&self) -> Label {
        Label { group: self.offer.group, from: self.from.id, tag: self.offer.tag }
    }

    pub fn segments(&self) -> &[Segment] {
        self.body.iter().flatten().next().map_or(&[], segments)
    }

    fn contents(&self) -> Contents {
        Contents { from: self.from.id, tag: self.offer.tag, data_type: self.offer.data_type, bytes: self.bytes }
    }
}

pub(super) struct Receiving {
    pub receive: Receive,
    /// `None` for a probe.
    pub parts: Option<Parts>,
    /// The send that it has matched.
    pub arrival: Option<u64>,
    /// Bytes asked for, and bytes in place.
    pub asked: usize,
    pub done: usize,
    /// The loan's segment that is being read, and how much of it has been.
    pub cursor: (usize, usize),
    pub ticks: u8,
}

fn segments(body: &Bytes) -> &[Segment] {
    bytemuck::try_cast_slice(body).unwrap_or_default()
}

fn end(peer: &Link, send: u64, ending: Ending, body: &[u8]) {
    peer.send(Header::new(Kind::Finish, Priority::Critical, send, 0, ending as u64), Body::Borrowed(body));
}

impl TagMatcher {
    #[inline]
    pub fn post(&mut self, receive: Receive, mut parts: Option<Parts>) -> Result<u64> {
        self.check_open()?;
        self.note(receive.pattern.group, JournalEntry::PostedReceive(receive.pattern.from));
        parts.as_mut().map_or(Ok(()), |parts| parts.bind(&self.services.devices))?;
        let (number, pattern) = (self.open_call(), receive.pattern);
        self.receives
            .insert(number, Receiving { receive, parts, arrival: None, asked: 0, done: 0, cursor: (0, 0), ticks: 0 });
        match self.unmatched.oldest_send(pattern) {
            Some(arrival) => {
                let label = self.arrivals[&arrival].label();
                self.unmatched.remove_send(label, arrival);
                if !self.meet(number, arrival) {
                    self.unmatched.add_send(label, arrival);
                }
            }
            None => {
                self.unmatched.add_receive(pattern, number);
                self.fail_if_hopeless(number);
            }
        }
        Ok(number)
    }

    pub fn unpost(&mut self, number: u64) -> Option<Receiving> {
        let receiving = self.receives.remove(&number)?;
        self.unmatched.remove_receive(receiving.receive.pattern, number);
        Some(receiving)
    }

    pub fn fail_receive(&mut self, number: u64, error: Error) {
        self.unpost(number);
        self.resolve(number, Err(error));
    }

    #[inline]
    pub fn offered(&mut self, peer: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()> {
        let (offer, len) = (Offer::parse(header)?, header.len as usize);
        let (body, memory) =
            body.arrive().map_or_else(|lost| (Err(lost.into()), MemoryKind::Host), |(body, kind)| (Ok(body), kind));
        let bytes = match offer.mode {
            TransferMode::Buffered => len,
            TransferMode::SharedLoan | TransferMode::HeapLoan if !peer.shares_memory() => {
                return Err(Error::malformed("an address came over the network"));
            }
            _ => body.iter().flat_map(segments).fold(0usize, |sum, segment| sum.saturating_add(segment.len as usize)),
        };
        let (number, _charge) = (self.next_number(), self.services.memory.queues.charge(memory, len));
        let partner = self.partner(peer);
        let (step, is_on_credit) = (partner.steps.widen(offer.step), offer.mode == TransferMode::Buffered);
        partner.offers += 1;
        if is_on_credit {
            if !partner.credit.arrive(message_cost(len)) {
                return Err(Error::malformed("a send came without credit"));
            }
            if offer.send != 0 {
                end(peer, offer.send, Ending::Taken, &[]);
            }
        } else {
            partner.waiting_offers.insert(offer.send, number);
        }
        let (from, priority) = (peer.clone(), header.priority);
        self.arrivals.insert(
            number,
            Arrival { from, offer, priority, bytes, step, body: Some(body), is_on_credit, _charge, taken_by: None },
        );
        self.place(number);
        if self.closed.is_some() || self.partner(peer).their_sends.is_some() {
            self.review(peer);
        }
        Ok(())
    }

    /// Gives an arrival to the oldest receive that takes it, or keeps it for a later one.
    #[inline]
    pub fn place(&mut self, number: u64) {
        let Some(arrival) = self.arrivals.get_mut(&number) else { return };
        arrival.taken_by = None;
        let label = arrival.label();
        if self.closed.is_some() || (label.group == CALIBRATION && !self.calibrating) {
            return self.discard(number);
        }
        while let Some(receive) = self.unmatched.oldest_receive(label) {
            self.unmatched.remove_receive(self.receives[&receive].receive.pattern, receive);
            if self.meet(receive, number) {
                return;
            }
        }
        let group = label.group & !INTERNAL;
        // Only a receive that was posted before its group was dropped could have taken it.
        if group != 0 && label.group != CALIBRATION && !self.groups.has(group) {
            return self.discard(number);
        }
        self.unmatched.add_send(label, number);
    }

    /// Puts back a send whose sender has finished, from the buffers of a receive that was dropped. They are copied,
    /// since their memory may be borrowed, or shared with another library.
    pub fn restore(&mut self, number: u64, mut parts: Parts) {
        let Some(arrival) = self.arrivals.get_mut(&number) else { return };
        let bytes = arrival.bytes;
        arrival._charge = self.services.memory.queues.charge(MemoryKind::Host, bytes);
        match zeroed_vec(bytes) {
            Ok(room) if parts.gpu().is_some() => {
                self.download(parts, room, move |matcher, data| matcher.restored(number, data))
            }
            room => {
                arrival.body = Some(room.map(|mut room| {
                    Body::Gathered(&parts.read(0..bytes)).copy_into(0, &mut room);
                    room.into()
                }));
            }
        }
        self.place(number);
    }

    fn restored(&mut self, number: u64, data: Result<Bytes>) {
        let Some(arrival) = self.arrivals.get_mut(&number) else { return };
        arrival.body = Some(data);
        if let Some(receive) = arrival.taken_by {
            self.fetch(receive, number);
        }
    }

    /// Returns whether the receive takes the arrival. A probe does not, nor does one that it does not fit.
    #[inline]
    fn meet(&mut self, number: u64, arrival_number: u64) -> bool {
        let (Some(receiving), Some(arrival)) = (self.receives.get_mut(&number), self.arrivals.get_mut(&arrival_number))
        else {
            unreachable!("the matcher knows only what is here");
        };
        let (contents, room_type) = (arrival.contents(), receiving.receive.data_type);
        let Some(parts) = &mut receiving.parts else {
            self.finish(number, contents, Claim::Nothing);
            return false;
        };
        let Contents { from, tag, data_type: sent_type, bytes } = contents;
        if sent_type != room_type || bytes > parts.len() {
            let (sent, room) = (bytes / sent_type.size(), parts.len() / room_type.size());
            self.fail_receive(number, Error::Misfit { rank: from.index(), tag, sent, sent_type, room, room_type });
            return false;
        }
        (receiving.arrival, arrival.taken_by) = (Some(arrival_number), Some(number));
        self.fetch(number, arrival_number);
        true
    }

    /// Starts to bring in the data of the arrival that a receive has taken.
    #[inline]
    fn fetch(&mut self, number: u64, arrival_number: u64) {
        let (Some(Receiving { parts: Some(parts), .. }), Some(arrival @ Arrival { body: Some(body), .. })) =
            (self.receives.get_mut(&number), self.arrivals.get(&arrival_number))
        else {
            return;
        };
        let contents @ Contents { bytes, .. } = arrival.contents();
        match (body, arrival.offer.mode) {
            (Err(error), _) => {
                let error = error.clone();
                self.abort(arrival_number, error);
            }
            (Ok(data), TransferMode::Buffered) => {
                let _ = parts.write(0..bytes, |start, into| {
                    into.copy_from_slice(&data[start..][..into.len()]);
                    Ok(())
                });
                self.once_written(number, arrival_number, move |matcher| {
                    if matcher.is_taking(number, arrival_number) {
                        matcher.finish(number, contents, Claim::Buffered(arrival_number));
                    }
                });
            }
            (_, TransferMode::DeviceLoan) if parts.gpu().is_some() && arrival.from.is_near() => {
                self.pull_loan(number);
            }
            (_, TransferMode::Pulled | TransferMode::DeviceLoan) => {
                let peer = arrival.from.clone();
                self.partner(&peer).pulling.push_back(number);
                self.pull(&peer);
            }
            _ => self.reading.push_back(number),
        }
    }

    #[inline]
    pub fn is_taking(&self, number: u64, arrival: u64) -> bool {
        self.receives.get(&number).is_some_and(|receiving| receiving.arrival == Some(arrival))
    }

    pub fn arrival_of(&self, number: u64) -> Option<&Arrival> {
        self.arrivals.get(&self.receives.get(&number)?.arrival?)
    }

    #[inline]
    fn finish(&mut self, number: u64, contents: Contents, claim: Claim) {
        let parts = self.receives.remove(&number).and_then(|receiving| receiving.parts).unwrap_or_default();
        self.resolve(number, Ok(Finished { parts, contents, claim }));
    }

    /// The sender may go on at once. From here on the send is as if buffered, in case the result is never taken.
    pub fn complete(&mut self, number: u64, arrival_number: u64) {
        let is_taking = self.is_taking(number, arrival_number);
        let Some(arrival) = self.arrivals.get_mut(&arrival_number).filter(|_| is_taking) else { return };
        (arrival.offer.mode, arrival.body) = (TransferMode::Buffered, None);
        let (send, contents) = (arrival.offer.send, arrival.contents());
        end(&arrival.from, send, Ending::Taken, &[]);
        if let Some(partner) = self.partners.get_mut(&contents.from) {
            partner.waiting_offers.remove(&send);
        }
        self.finish(number, contents, Claim::Confirmed(arrival_number));
    }

    /// Fails both ends of a transfer.
    pub fn abort(&mut self, number: u64, error: Error) {
        let Some(arrival) = self.consume(number) else { return };
        let why = match &error {
            Error::OutOfMemory { failure } => Refusal::OutOfMemory(*failure),
            other => Refusal::Rejected(other.to_string()),
        };
        end(&arrival.from, arrival.offer.send, Ending::Failed, &encode(&why));
        self.count_if_buffered(&arrival);
        match arrival.taken_by {
            Some(receive) => self.fail_receive(receive, error),
            None => self.unmatched.remove_send(arrival.label(), number),
        }
    }

    pub fn withdrawn(&mut self, peer: &Arc<Link>, send: u64) {
        if let Some(&number) = self.partner(peer).waiting_offers.get(&send) {
            self.abort(number, Error::SendCancelled { rank: peer.id.index(), tag: self.arrivals[&number].offer.tag });
        }
    }

    /// Drops an arrival that no receive will take.
    pub fn discard(&mut self, number: u64) {
        let Some(arrival) = self.consume(number) else { return };
        self.unmatched.remove_send(arrival.label(), number);
        self.count_if_buffered(&arrival);
        if arrival.offer.mode != TransferMode::Buffered {
            let ending = if self.closed.is_some() { Ending::Unwanted } else { Ending::Dropped };
            end(&arrival.from, arrival.offer.send, ending, &[]);
        }
    }

    /// A buffered send has ended already, so its sender hears at shutdown that it was never received.
    fn count_if_buffered(&mut self, arrival: &Arrival) {
        if arrival.offer.mode == TransferMode::Buffered && arrival.offer.group & INTERNAL == 0 {
            let partner = self.partner(&arrival.from);
            partner.unreceived += 1;
            partner.steps.count_unreceived(arrival.step);
        }
    }

    /// Forgets an arrival, and gives its credit back.
    #[inline]
    pub fn consume(&mut self, number: u64) -> Option<Arrival> {
        let arrival = self.arrivals.remove(&number)?;
        let Some(partner) = self.partners.get_mut(&arrival.from.id).filter(|partner| !partner.is_lost()) else {
            return Some(arrival);
        };
        if !arrival.is_on_credit {
            partner.waiting_offers.remove(&arrival.offer.send);
            return Some(arrival);
        }
        if let Some(refund) = partner.credit.release_arrived(message_cost(arrival.bytes), false) {
            arrival.from.send(Header::new(Kind::Finish, Priority::Critical, 0, refund, 0), Body::EMPTY);
        }
        Some(arrival)
    }
}
