//! The receiver's side of a transfer: offers meet receives, and both end.

use std::sync::Arc;

use bytes::Bytes;
use conga_core::credit::message_cost;
use conga_core::journal::JournalEntry;
use conga_core::matching::{Label, Pattern};
use conga_core::memory::{MemoryKind, Reservation, zeroed_vec};
use conga_core::wire::{FinishReason, Header, Kind, Priority, ReadyToSend, Refusal, Segment, TransferMode, encode};
use conga_core::{ElementCode, Error, NodeId, Result};
use conga_transport::{Body, Link, Payload};

use super::matcher::TagMatcher;
use super::parts::Outcome;
use super::{CALIBRATION, Contents, INTERNAL, Parts};

/// All that is known of a send that has arrived, but for its data.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub number: u64,
    pub from: NodeId,
    pub offer: ReadyToSend,
    pub priority: Priority,
    pub bytes: usize,
    /// The sender's number for the step of `commit` that made it, or 0.
    pub step: u64,
    /// The sender sent the data at once, and spent credit that must be returned.
    is_on_credit: bool,
}

impl Envelope {
    #[inline]
    pub fn label(&self) -> Label {
        Label { group: self.offer.group, from: self.from, tag: self.offer.tag }
    }

    #[inline]
    pub fn contents(&self) -> Contents {
        Contents { from: self.from, tag: self.offer.tag, element: self.offer.element, bytes: self.bytes }
    }
}

/// A send whose data is in no receive's buffers.
pub(super) struct Arrival {
    pub envelope: Envelope,
    pub link: Arc<Link>,
    /// The data or the segments, unless there was no memory for them. `None` while the data is on its way back from a
    /// GPU.
    body: Option<Result<Payload, Box<Error>>>,
    _charge: Option<Reservation>,
    pub taken_by: Option<u64>,
}

impl Arrival {
    pub fn segments(&self) -> &[Segment] {
        self.body.iter().flatten().next().map_or(&[], segments)
    }
}

pub(super) struct Receiving {
    pub pattern: Pattern,
    pub members: Option<Arc<[NodeId]>>,
    element: ElementCode,
    /// `None` for a probe.
    pub parts: Option<Parts>,
    /// The send that it has matched.
    pub arrival: Option<u64>,
    /// How many bytes have been pulled.
    pub asked: usize,
    /// How many bytes have been written to `parts`.
    pub done: usize,
    /// How far a loan has been read.
    pub cursor: Cursor,
    pub ticks: u8,
}

/// A position in the segments of a loan.
#[derive(Default)]
pub(super) struct Cursor {
    pub segment: usize,
    pub offset: usize,
}

fn segments(body: &Payload) -> &[Segment] {
    bytemuck::try_cast_slice(body).unwrap_or_default()
}

fn end(peer: &Link, send: u64, ending: FinishReason, body: &[u8]) {
    peer.send(Header::new(Kind::Finish, Priority::Critical, send, 0, ending as u64), Body::Borrowed(body));
}

impl TagMatcher {
    #[inline(always)]
    pub fn post(
        &mut self,
        pattern: Pattern,
        members: Option<&Arc<[NodeId]>>,
        element: ElementCode,
        mut parts: Option<Parts>,
    ) -> Result<u64, Box<Error>> {
        self.check_open()?;
        self.note(pattern.group(), JournalEntry::PostedReceive(pattern.from()));
        if let Some(parts) = &mut parts {
            parts.bind(&self.services.devices)?;
        }
        let number = self.next_number();
        let (open, (arrival, asked, done, cursor, ticks)) = (self.calls.opener(number), Default::default());
        open(Some(Receiving {
            pattern,
            members: members.cloned(),
            element,
            parts,
            arrival,
            asked,
            done,
            cursor,
            ticks,
        }));
        match self.unmatched.oldest_send(pattern) {
            Some(arrival) => {
                let label = self.arrivals[&arrival].envelope.label();
                self.unmatched.remove_send(label, arrival);
                if !self.try_match(number, arrival) {
                    self.unmatched.add_send(label, arrival);
                }
            }
            None => {
                self.unmatched.add_receive(pattern, number);
                if self.has_departures {
                    self.fail_if_unmatchable(number);
                }
            }
        }
        Ok(number)
    }

    #[inline(always)]
    pub fn offered(&mut self, peer: &Arc<Link>, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        let (offer, bytes, number) = (ReadyToSend::parse(header)?, header.len as usize, self.next_number());
        let (partner, is_on_credit) = (self.partner(peer), offer.mode == TransferMode::Buffered);
        let step = partner.steps.widen(offer.step);
        let envelope = Envelope { number, from: peer.id, offer, priority: header.priority, bytes, step, is_on_credit };
        partner.offers += 1;
        if !is_on_credit {
            partner.waiting_offers.insert(offer.send, number);
        } else if !partner.credit.arrive(message_cost(bytes)) {
            return Err(Error::malformed("a send came without credit").into());
        } else if offer.send != 0 {
            end(peer, offer.send, FinishReason::Taken, &[]);
        }
        if !(is_on_credit && self.deliver(&envelope, body)) {
            self.keep(peer, Envelope { ..envelope }, body)?;
        }
        if self.has_departures {
            self.review(peer);
        }
        Ok(())
    }

    /// Copies a buffered send from its lane to the oldest receive, if that can take it at once.
    #[inline(always)]
    fn deliver(&mut self, envelope: &Envelope, body: &Body<'_>) -> bool {
        let Some(receive) = self.unmatched.oldest_receive(envelope.label()) else { return false };
        let mut is_delivered = false;
        self.calls.resolve_with(
            receive,
            #[inline(always)]
            |state| {
                let Receiving { pattern, element, parts, .. } = state.as_mut()?;
                let is_at_hand = *element == envelope.offer.element && !matches!(body, Body::Lost(_));
                let room = parts.as_ref()?;
                if !(is_at_hand && room.gpu().is_none() && envelope.bytes <= room.len()) {
                    return None;
                }
                let mut parts = parts.take()?;
                parts.fill(0, body);
                self.unmatched.remove_receive(*pattern, receive);
                is_delivered = true;
                Some(Ok(parts.ended(Outcome::Claimed(*envelope))))
            },
        );
        is_delivered
    }

    #[inline(never)]
    fn keep(&mut self, peer: &Arc<Link>, mut envelope: Envelope, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        let (body, _charge) = match Payload::of(body) {
            Ok((body, memory)) => {
                let charge = body.held().map(|held| self.services.memory.queues.charge(memory, held.len()));
                (Ok(body), charge)
            }
            Err(lost) => (Err(Box::new((*lost).into())), None),
        };
        envelope.bytes = match envelope.offer.mode {
            TransferMode::Buffered => envelope.bytes,
            TransferMode::SharedLoan | TransferMode::HeapLoan if !peer.shares_memory() => {
                return Err(Error::malformed("an address came over the network").into());
            }
            _ => body.iter().flat_map(segments).fold(0usize, |sum, segment| sum.saturating_add(segment.len as usize)),
        };
        let arrival = Arrival { envelope, link: peer.clone(), body: Some(body), _charge, taken_by: None };
        self.arrivals.insert(envelope.number, arrival);
        self.place(envelope.number);
        Ok(())
    }

    /// Gives an arrival to the oldest receive that takes it, or keeps it for a later one.
    pub fn place(&mut self, number: u64) {
        let Some(arrival) = self.arrivals.get_mut(&number) else { return };
        arrival.taken_by = None;
        let label = arrival.envelope.label();
        if self.closed.is_some() || (label.group == CALIBRATION && !self.calibrating) {
            return self.discard(number);
        }
        while let Some(receive) = self.unmatched.oldest_receive(label) {
            self.unmatched.remove_receive(self.receiving(receive).expect("it is posted").pattern, receive);
            if self.try_match(receive, number) {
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
    pub fn restore(&mut self, mut parts: Parts) {
        let Some(&envelope @ Envelope { number, from, bytes, .. }) = parts.claim() else { return };
        let Ok(link) = self.services.link(from.index()).cloned() else { return };
        let _charge = Some(self.services.memory.queues.charge(MemoryKind::Host, bytes));
        self.arrivals.insert(number, Arrival { envelope, link, body: None, _charge, taken_by: None });
        match zeroed_vec(bytes) {
            Ok(room) if parts.gpu().is_some() && bytes > 0 => {
                self.download(parts, room, move |matcher, data| matcher.restored(number, data))
            }
            room => {
                let copy = room.map(|mut room| {
                    Body::Gathered(&parts.read(0..bytes)).copy_into(0, &mut room);
                    room.into()
                });
                self.restored(number, copy);
            }
        }
        self.place(number);
    }

    fn restored(&mut self, number: u64, data: Result<Bytes>) {
        let Some(arrival) = self.arrivals.get_mut(&number) else { return };
        arrival.body = Some(data.map(Payload::holding).map_err(Box::new));
        if let Some(receive) = arrival.taken_by {
            self.fetch(receive, number);
        }
    }

    /// Matches a receive with an arrival, and returns whether it takes it. A probe does not, nor does a receive with
    /// another element type or too little room.
    fn try_match(&mut self, number: u64, arrival_number: u64) -> bool {
        let (Some(Some(receiving)), Some(arrival)) =
            (self.calls.waiting(number), self.arrivals.get_mut(&arrival_number))
        else {
            unreachable!("the matcher knows only what is here");
        };
        let (contents, wanted) = (arrival.envelope.contents(), receiving.element);
        let Some(parts) = &mut receiving.parts else {
            self.resolve(number, Ok(Parts::default().ended(Outcome::Seen(contents))));
            return false;
        };
        let Contents { from, tag, element, bytes } = contents;
        if element != wanted || bytes > parts.len() {
            let (sent_type, room_type) = (element.data_type(), wanted.data_type());
            let (sent, room) = (bytes / sent_type.size(), parts.len() / room_type.size());
            self.resolve(number, Err(Error::Misfit { rank: from.index(), tag, sent, sent_type, room, room_type }));
            return false;
        }
        (receiving.arrival, arrival.taken_by) = (Some(arrival_number), Some(number));
        self.fetch(number, arrival_number);
        true
    }

    /// Starts to bring in the data of the arrival that a receive has taken.
    fn fetch(&mut self, number: u64, arrival_number: u64) {
        let (Some(Some(Receiving { parts: Some(parts), .. })), Some(arrival @ Arrival { body: Some(body), .. })) =
            (self.calls.waiting(number), self.arrivals.get(&arrival_number))
        else {
            return;
        };
        match (body, arrival.envelope.offer.mode) {
            (Err(error), _) => {
                let error = (**error).clone();
                self.abort(arrival_number, error);
            }
            (Ok(data), TransferMode::Buffered) => {
                parts.fill(0, &Body::Borrowed(data));
                self.once_written(number, arrival_number, move |matcher| matcher.complete(number, arrival_number));
            }
            (_, TransferMode::DeviceLoan) if parts.gpu().is_some() && arrival.link.is_near() => self.pull_loan(number),
            (_, TransferMode::Pulled | TransferMode::DeviceLoan) => {
                let peer = arrival.link.clone();
                self.partner(&peer).pulling.push_back(number);
                self.pull(&peer);
            }
            _ => self.reading.push_back(number),
        }
    }

    #[inline]
    pub fn is_taking(&self, number: u64, arrival: u64) -> bool {
        self.receiving(number).is_some_and(|receiving| receiving.arrival == Some(arrival))
    }

    pub fn arrival_of(&self, number: u64) -> Option<&Arrival> {
        self.arrivals.get(&self.receiving(number)?.arrival?)
    }

    /// Ends a receive whose data is in place, and lets the sender go on. The send counts as buffered from here on, so
    /// that it can be put back if the result is never taken.
    pub fn complete(&mut self, number: u64, arrival: u64) {
        let Some(Arrival { mut envelope, link, .. }) =
            self.is_taking(number, arrival).then(|| self.arrivals.remove(&arrival)).flatten()
        else {
            return;
        };
        if std::mem::replace(&mut envelope.offer.mode, TransferMode::Buffered) != TransferMode::Buffered {
            end(&link, envelope.offer.send, FinishReason::Taken, &[]);
            self.release(&envelope);
        }
        self.calls.resolve_with(number, |state| {
            let parts = state.take()?.parts?;
            Some(Ok(parts.ended(Outcome::Claimed(envelope))))
        });
    }

    /// Fails both ends of a transfer.
    pub fn abort(&mut self, number: u64, error: Error) {
        let Some(Arrival { envelope, link, taken_by, .. }) = self.give_up(number) else { return };
        let why = match &error {
            Error::OutOfMemory { failure } => Refusal::OutOfMemory(*failure),
            other => Refusal::Rejected(other.to_string()),
        };
        end(&link, envelope.offer.send, FinishReason::Failed, &encode(&why));
        if let Some(receive) = taken_by {
            self.resolve(receive, Err(error));
        }
    }

    pub fn withdrawn(&mut self, peer: &Arc<Link>, send: u64) {
        if let Some(&number) = self.partner(peer).waiting_offers.get(&send) {
            let tag = self.arrivals[&number].envelope.offer.tag;
            self.abort(number, Error::SendCancelled { rank: peer.id.index(), tag });
        }
    }

    /// Drops an arrival that no receive will take.
    pub fn discard(&mut self, number: u64) {
        let Some(Arrival { envelope: Envelope { offer, .. }, link, .. }) = self.give_up(number) else { return };
        if offer.mode != TransferMode::Buffered {
            end(
                &link,
                offer.send,
                if self.closed.is_some() { FinishReason::Unwanted } else { FinishReason::Dropped },
                &[],
            );
        }
    }

    /// Forgets an arrival. A buffered send has ended already, so its sender hears at shutdown that it was never
    /// received.
    fn give_up(&mut self, number: u64) -> Option<Arrival> {
        let arrival @ Arrival { envelope, .. } = self.arrivals.remove(&number)?;
        self.unmatched.remove_send(envelope.label(), number);
        self.release(&envelope);
        if envelope.offer.mode == TransferMode::Buffered && envelope.offer.group & INTERNAL == 0 {
            let partner = self.partner(&arrival.link);
            partner.unreceived += 1;
            partner.steps.count_unreceived(envelope.step);
        }
        Some(arrival)
    }

    /// Takes a send out of its sender's accounts, and gives its credit back.
    #[inline]
    pub fn release(&mut self, envelope: &Envelope) {
        let Some(partner) = self.partners.get_mut(envelope.from.into()).filter(|partner| !partner.is_lost()) else {
            return;
        };
        if !envelope.is_on_credit {
            partner.waiting_offers.remove(&envelope.offer.send);
        } else if let Some(refund) = partner.credit.release_arrived(message_cost(envelope.bytes), false) {
            partner.refund(refund);
        }
    }
}
