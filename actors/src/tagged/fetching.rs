//! Brings in the data of a send that a receive has matched: it is pulled in pieces, or read where it was lent.

use std::sync::Arc;

use conga_core::limits::{LONGEST_PIECE, SLICE_BYTES};
use conga_core::wire::{Header, Kind, LENT_PIECE, Segment, TransferMode};
use conga_core::{Error, Result};
use conga_transport::loan::{self, Borrowing, Unread};
use conga_transport::{Body, Link, Place};

use super::matcher::TagMatcher;
use super::receiving::{Cursor, Receiving};

/// How many slices one peer is asked for at once. It is enough to keep both ends, or a network, busy.
fn most_pulls(peer: &Link) -> usize {
    if peer.shares_memory() { 4 } else { (peer.window() / SLICE_BYTES).max(8) }
}

impl TagMatcher {
    /// Asks for further pieces, of each receive in turn.
    pub fn pull(&mut self, peer: &Arc<Link>) {
        let Some(partner) = self.partners.get_mut(peer.id.into()) else { return };
        while partner.pulls < most_pulls(peer)
            && let Some(number) = partner.pulling.pop_front()
        {
            let Some(receiving) = self.calls.waiting(number).and_then(Option::as_mut) else { continue };
            let Some(arrival) = receiving.arrival.and_then(|arrival| self.arrivals.get(&arrival)) else { continue };
            let piece_bytes =
                arrival.segments().first().map_or(0, |segment| segment.at as usize).clamp(1, LONGEST_PIECE);
            let (arrival, slices) = (&arrival.envelope, piece_bytes.div_ceil(SLICE_BYTES));
            let pull =
                Header::new(Kind::ClearToSend, arrival.priority, arrival.offer.send, receiving.asked as u64, number);
            peer.send(Header { channel: slices as u8, ..pull }, Body::EMPTY);
            receiving.asked += piece_bytes;
            partner.pulls += slices;
            partner.pulling.extend((receiving.asked < arrival.bytes).then_some(number));
        }
    }

    /// A piece that was asked for is dealt with, which makes room for another.
    fn pull_on(&mut self, peer: &Arc<Link>, slices: u8) {
        if let Some(partner) = self.partners.get_mut(peer.id.into()) {
            partner.pulls = partner.pulls.saturating_sub(slices.into());
        }
        self.pull(peer);
    }

    /// Where a piece belongs, if that is within one buffer in host memory.
    pub fn place_of_chunk(&mut self, peer: &Link, header: &Header) -> Option<Place<'_>> {
        let Receiving { parts, arrival, done, .. } = self.calls.waiting(header.target)?.as_mut()?;
        let (arrival, start) = (&self.arrivals.get(&(*arrival)?)?.envelope, header.tag as usize);
        let end = start.saturating_add(header.len as usize);
        let is_awaited = arrival.from == peer.id && *done <= start && end <= arrival.bytes;
        parts.as_mut().filter(|_| is_awaited)?.place(start..end)
    }

    pub fn chunk(&mut self, peer: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()> {
        if header.tag & LENT_PIECE != 0 {
            return self.lent(peer, header, body);
        }
        let (receive, len, slices) = (header.target, header.len as usize, header.channel);
        // For a GPU, the next piece is pulled only once this one is written, so that a slow GPU holds the sender back.
        let staged = self.gpu_of(receive).is_some() && len > 0 && !matches!(body, Body::Lost(_));
        if !staged {
            self.pull_on(peer, slices);
        }
        let Some(Some(Receiving { parts: Some(parts), arrival: Some(number), done, .. })) = self.calls.waiting(receive)
        else {
            return Ok(());
        };
        let (number, arrival) = (*number, &self.arrivals[number].envelope);
        if let Body::Lost(failure) = body {
            self.abort(number, (*failure).into());
        } else if len == 0 && arrival.bytes > 0 {
            // Its send is withdrawn, and the notice of that is on its way.
        } else if (arrival.from, header.tag) != (peer.id, *done as u64)
            || len > arrival.bytes - *done
            || matches!(body, Body::Placed { is_whole: false })
        {
            return Err(Error::malformed("a piece is not the one that was pulled"));
        } else {
            // A body that was placed is empty.
            parts.fill(*done, &body);
            *done += len;
            let (is_last, held_back) = (*done == arrival.bytes, staged.then(|| peer.clone()));
            self.once_written(receive, number, move |matcher| {
                if let Some(peer) = &held_back {
                    matcher.pull_on(peer, slices);
                }
                if is_last {
                    matcher.complete(receive, number);
                }
            });
        }
        Ok(())
    }

    /// Copies one slice of the next loan in the queue, so that large receives take turns.
    pub fn read_a_slice(&mut self) {
        let Some(number) = self.reading.pop_front() else { return };
        let Some(Some(Receiving { parts: Some(parts), arrival: Some(arrival_number), done, cursor, .. })) =
            self.calls.waiting(number)
        else {
            return;
        };
        let (arrival_number, arrival) = (*arrival_number, &self.arrivals[arrival_number]);
        let (link, segments, arrival) = (&arrival.link, arrival.segments(), &arrival.envelope);
        let stop = arrival.bytes.min(*done + SLICE_BYTES);
        let mut read = |from: &Borrowing| {
            while *done < stop {
                let Segment { at, len } = segments[cursor.segment];
                let (at, step) =
                    (at.wrapping_add(cursor.offset as u64), (len as usize - cursor.offset).min(stop - *done));
                parts.write(*done..*done + step, |skip, into| {
                    match (arrival.offer.mode, at.wrapping_add(skip as u64)) {
                        (TransferMode::HeapLoan, at) => from.read_heap(at, into),
                        (_, at) => from.read_shared(at, into),
                    }
                })?;
                *done += step;
                cursor.offset += step;
                if cursor.offset == len as usize {
                    *cursor = Cursor { segment: cursor.segment + 1, offset: 0 };
                }
            }
            Ok(())
        };
        let ticket = segments.last().map_or(0, |segment| segment.at);
        match link.borrow(ticket).and_then(|from| loan::check([&from], read(&from))) {
            Ok(()) => {}
            Err(Unread::Revoked) => return,
            Err(Unread::Failed(error)) => return self.abort(arrival_number, error),
        }
        let is_last = *done == arrival.bytes;
        self.once_written(number, arrival_number, move |matcher| {
            if is_last { matcher.complete(number, arrival_number) } else { matcher.reading.push_back(number) }
        });
    }
}
