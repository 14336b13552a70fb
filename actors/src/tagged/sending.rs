//! The sender's side of a transfer.

use std::sync::Arc;

use conga_core::credit::message_cost;
use conga_core::journal::JournalEntry;
use conga_core::limits::{self, BUFFERED_SEND_BYTES, LONGEST_PIECE, SLICE_BYTES, WAITING_SENDS};
use conga_core::memory::MemoryKind;
use conga_core::selection::{Operation, Protocol, Route};
use conga_core::wire::{
    Control, FinishReason, Header, Kind, LENT_PIECE, Priority, ReadyToSend, Refusal, Segment, TransferMode, decode,
};
use conga_core::{Departure, Error, Result};
use conga_kernels::device::Span;
use conga_transport::{Body, Link, Via};

use super::matcher::TagMatcher;
use super::parts::Outcome;
use super::{Contents, Parts, Send};

/// Buffers that are shorter than this on average cost more to lend than to gather.
const LEAST_SEGMENT: usize = 4 << 10;
const MOST_SEGMENTS: usize = 65_536;
const LIMIT: &str = "sends that wait for one rank's receives";

/// The length of the pieces in which `bytes` are pulled.
///
/// A network overlaps the two ends' work by itself, so one piece for each flow is enough. A piece that is copied before
/// it leaves cannot be used until it is whole, so there are then at least four.
fn piece_bytes(bytes: usize, to: &Link, is_on_gpu: bool) -> usize {
    let (pieces, most) = if to.is_near() || is_on_gpu { (4, SLICE_BYTES) } else { (to.flows(), LONGEST_PIECE) };
    bytes.div_ceil(pieces).next_multiple_of(4096).clamp(32 << 10, most)
}

pub(super) struct Sending {
    pub to: Arc<Link>,
    pub group: u32,
    pub contents: Contents,
    /// The buffers, which are empty once the send is withdrawn. Their loan covers `snapshot` too.
    pub parts: Parts,
    /// The copy on a GPU that is lent in their place.
    pub snapshot: Option<Span>,
    pub withdrawn: bool,
    pub piece_bytes: usize,
    /// Its data has gone ahead, so it waits for a confirmation and not for its receive.
    is_buffered: bool,
    /// The priority of its offer, which a withdrawal must not overtake.
    offer_priority: Priority,
    piece_priority: Priority,
    route: Option<Route>,
}

impl TagMatcher {
    /// Sends `bytes` if its receiver will buffer it and a lane takes it at once. Otherwise it does nothing.
    #[inline(always)]
    pub fn send_at_once(&mut self, send: &Send<'_>, bytes: &[u8]) -> bool {
        let is_open = self.closed.is_none() && send.to.lost.get().is_none();
        let Some(cost) = send.cost(bytes.len()).filter(|_| is_open && send.step == 0) else { return false };
        let Some(partner) = self.partners.get_mut(send.to.id.into()) else { return false };
        let is_sent = partner.their_sends.is_none()
            && partner.waiting_sends < WAITING_SENDS
            && partner.credit.covers(cost)
            && send.to.try_send(send.offer(0).header(send.offer_priority()), bytes, send.via());
        if is_sent {
            partner.credit.spend(cost);
            partner.sends += 1;
            // In a ping-pong, the refund would otherwise go just before the next answer, and delay it.
            if let Some(refund) = partner.credit.refund_before(cost) {
                partner.refund(refund);
            }
            self.note(send.group, JournalEntry::SentBuffer(send.to.id));
        }
        is_sent
    }

    pub fn send(&mut self, send: Send<'_>, mut parts: Parts) -> Result<u64> {
        let (bytes, priority) = (parts.len(), send.offer_priority());
        parts.bind(&self.services.devices).map_err(|error| *error)?;
        let buffered = match self.admit(&send, parts.gpu().is_none().then_some(bytes)) {
            Err(error @ Error::Limit { .. }) => return Ok(self.refuse(send.to, error)),
            admitted => admitted?,
        };
        let number = self.open_send();
        let contents = Contents { from: self.services.id(), tag: send.tag, element: send.element, bytes };
        let offer = ReadyToSend { send: number, ..send.offer(self.step_of(&send)) };
        let (mut route, piece_bytes) = (None, piece_bytes(bytes, send.to, parts.gpu().is_some()));
        if buffered {
            if send.buffer(&parts.read(0..bytes), offer) {
                self.resolve(number, Ok(parts.ended(Outcome::Seen(contents))));
                return Ok(number);
            }
        } else {
            let (mode, segments);
            (mode, segments, route) = self.describe_parts(&send, &mut parts, piece_bytes);
            send.to
                .send(ReadyToSend { mode, ..offer }.header(priority), Body::Borrowed(bytemuck::cast_slice(&segments)));
        }

        self.partner(send.to).waiting_sends += 1;
        self.sends.insert(
            number,
            Sending {
                to: send.to.clone(),
                group: send.group,
                contents,
                parts,
                snapshot: None,
                withdrawn: false,
                piece_bytes,
                is_buffered: buffered,
                offer_priority: priority,
                piece_priority: send.priority.unwrap_or(Priority::Bulk),
                route,
            },
        );
        Ok(number)
    }

    pub fn try_send(&mut self, send: Send<'_>, bytes: &[u8]) -> Result<()> {
        if !self.admit(&send, Some(bytes.len()))? {
            self.partner(send.to).sends -= 1;
            return Err(Error::WouldWait { rank: send.to.id.index(), bytes: bytes.len() });
        }
        send.buffer(&[bytes], send.offer(self.step_of(&send)));
        Ok(())
    }

    #[cold]
    fn refuse(&mut self, to: &Arc<Link>, error: Error) -> u64 {
        let number = self.open_send();
        self.resolve(number, Err(error));
        self.refusals.insert(number, to.id);
        self.partner(to).refusals += 1;
        number
    }

    /// A caller who awaits sends in order would wait for ever if their receiver waits for one that was refused. So
    /// until a refusal has been seen, a send to that rank fails in its place rather than wait for its receive.
    #[cold]
    pub fn pass_on_refusal(&mut self, number: u64) {
        self.forget_refusal(number);
        let send = self.sends.get(&number).filter(|send| !send.is_buffered);
        let partner = send.and_then(|send| self.partners.get(send.to.id.into()));
        if partner.is_some_and(|partner| partner.refusals > 0) {
            self.fail(number, Error::Limit { limit: LIMIT, most: WAITING_SENDS, asked: WAITING_SENDS + 1 });
        }
    }

    pub fn forget_refusal(&mut self, number: u64) {
        if let Some(partner) = self.refusals.remove(&number).and_then(|to| self.partners.get_mut(to.into())) {
            partner.refusals = partner.refusals.saturating_sub(1);
        }
    }

    /// Counts a send, and returns whether its receiver will buffer it. `bytes` is `None` for data on a GPU, which is
    /// never buffered.
    #[inline]
    fn admit(&mut self, send: &Send<'_>, bytes: Option<usize>) -> Result<bool> {
        self.check_open().map_err(|error| *error)?;
        self.note(send.group, JournalEntry::SentBuffer(send.to.id));
        let partner = self.partner(send.to);
        if let Some(how) = send.to.lost.get().cloned().or(partner.their_sends.map(|_| Departure::Left)) {
            return Err(Error::RankLost { rank: send.to.id.index(), how });
        }
        limits::check(LIMIT, WAITING_SENDS, partner.waiting_sends + 1)?;
        let cost = bytes.and_then(|bytes| send.cost(bytes)).filter(|cost| partner.credit.covers(*cost));
        partner.credit.spend(cost.unwrap_or(0));
        partner.sends += 1;
        Ok(cost.is_some())
    }

    fn describe_parts(
        &self,
        send: &Send<'_>,
        parts: &mut Parts,
        piece_bytes: usize,
    ) -> (TransferMode, Vec<Segment>, Option<Route>) {
        let bytes = parts.len();
        let pulled = || vec![Segment { at: piece_bytes as u64, len: bytes as u64 }];
        if parts.gpu().is_some() {
            // Before the link is open, the receiver decides.
            let route =
                send.to.route(Operation::Send, MemoryKind::Device, bytes).filter(|_| send.to.id != self.services.id());
            let staged = route.is_some_and(|route| route.protocol == Protocol::Streamed);
            let mode = if staged { TransferMode::Pulled } else { TransferMode::DeviceLoan };
            return (mode, pulled(), None);
        }
        let slices = parts.read(0..bytes);
        let segment = |at, slice: &[u8]| Segment { at, len: slice.len() as u64 };
        let shared: Option<Vec<_>> =
            slices.iter().map(|slice| Some(segment(self.services.memory.arena.locate(slice)?, slice))).collect();
        let memory = if shared.is_some() { MemoryKind::Shared } else { MemoryKind::Host };
        let route = send.route.or_else(|| send.to.route(Operation::Send, memory, bytes));
        let worthwhile = slices.len() <= MOST_SEGMENTS.min(bytes / LEAST_SEGMENT);
        let lent = match (route.filter(|_| worthwhile).map(|route| route.protocol), shared) {
            (Some(Protocol::InPlace), Some(segments)) => Some((TransferMode::SharedLoan, segments)),
            (Some(Protocol::SingleCopy), _) => {
                let segments = slices.iter().map(|slice| segment(slice.as_ptr().expose_provenance() as u64, slice));
                Some((TransferMode::HeapLoan, segments.collect()))
            }
            _ => None,
        };
        drop(slices);
        if let Some((mode, mut segments)) = lent
            && let Ok(ticket) = parts.loan.ticket(&self.services.memory.arena)
        {
            segments.push(Segment { at: ticket, len: 0 });
            return (mode, segments, route);
        }
        (TransferMode::Pulled, pulled(), route)
    }

    /// Every pull is answered, with nothing if its send is gone, since the receiver counts the answers.
    pub fn pulled(&mut self, peer: &Arc<Link>, header: &Header) -> Result<()> {
        let (start, answer) = ((header.tag & !LENT_PIECE) as usize, |priority| Header {
            channel: header.channel,
            ..Header::new(Kind::Chunk, priority, header.token, header.tag, 0)
        });
        let Some(send) = self.sends.get_mut(&header.target).filter(|send| send.to.id == peer.id && !send.withdrawn)
        else {
            peer.send(answer(header.priority), Body::EMPTY);
            return Ok(());
        };
        let bytes = send.contents.bytes;
        if start > bytes || (header.tag & LENT_PIECE != 0 && !(send.parts.gpu().is_some() && peer.is_near())) {
            return Err(Error::malformed("a pull lies outside its send"));
        }
        if send.parts.gpu().is_some() {
            let answer = answer(send.piece_priority);
            self.export(header.target, answer);
            return Ok(());
        }
        let range = start..bytes.min(start + send.piece_bytes);
        // The link may have opened since the offer.
        let route =
            send.route.or_else(|| peer.route(Operation::Send, MemoryKind::Host, bytes)).map(|route| match route {
                Route { protocol: Protocol::ZeroCopy, .. } => route,
                _ => Route { protocol: Protocol::Eager, ..route },
            });
        send.parts.send(peer, answer(send.piece_priority), range, route);
        Ok(())
    }

    #[inline]
    pub fn done(&mut self, peer: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()> {
        self.partner(peer).credit.refund(header.tag);
        let ending = FinishReason::from_repr(header.token as u8).ok_or_else(|| Error::malformed("a send's ending"))?;
        if ending == FinishReason::GivenUp {
            self.given_up(peer, header.target);
            return Ok(());
        }
        let Some(send) = self.sends.get_mut(&header.target).filter(|send| send.to.id == peer.id) else { return Ok(()) };
        let (rank, tag) = (peer.id.index(), send.contents.tag);
        let failure = match ending {
            FinishReason::Taken | FinishReason::GivenUp => None,
            FinishReason::Dropped => {
                Some(Error::invalid(format!("rank {rank} has dropped the group of a send with tag {tag}")))
            }
            FinishReason::Unwanted => Some(Error::RankLost { rank, how: Departure::Left }),
            FinishReason::Failed => Some(match decode(&body.arrive()?.0)? {
                Refusal::OutOfMemory(failure) => failure.into(),
                Refusal::Rejected(problem) => Error::System { problem: format!("on rank {rank}: {problem}") },
                _ => Error::malformed("a send that was not withdrawn was taken back"),
            }),
        };
        if ending == FinishReason::Taken {
            send.parts.acknowledge();
        }
        self.end_send(header.target, failure);
        Ok(())
    }

    pub fn end_send(&mut self, number: u64, failure: Option<Error>) {
        let Some(mut send) = self.sends.remove(&number) else { return };
        match failure {
            None => send.parts.loan.confirm(),
            Some(_) => send.parts.loan.revoke(),
        }
        let Sending { to, parts, contents, .. } = send;
        self.partner(&to).waiting_sends -= 1;
        let finished = parts.ended(Outcome::Seen(contents));
        self.resolve(number, failure.map_or(Ok(finished), Err));
    }

    pub fn withdraw(&mut self, number: u64) {
        if let Some(send) = self.sends.get_mut(&number).filter(|send| !send.withdrawn) {
            send.withdrawn = true;
            send.parts = Parts::default();
            send.snapshot = None;
            send.to.control(send.offer_priority, &Control::Withdraw { send: number });
        }
    }
}

impl Send<'_> {
    #[inline]
    pub(super) fn offer_priority(&self) -> Priority {
        self.priority.unwrap_or(Priority::Realtime)
    }

    #[inline]
    fn offer(&self, step: u16) -> ReadyToSend {
        ReadyToSend {
            group: self.group,
            tag: self.tag,
            element: self.element,
            mode: TransferMode::Buffered,
            send: 0,
            step,
        }
    }

    /// The credit that the send takes if it is buffered. `None` if it must wait for its receive.
    #[inline]
    fn cost(&self, bytes: usize) -> Option<usize> {
        let at_once = |route: Route| matches!(route.protocol, Protocol::Inline | Protocol::Eager);
        (!self.is_synchronous && self.route.map_or(bytes <= BUFFERED_SEND_BYTES, at_once)).then(|| message_cost(bytes))
    }

    #[inline]
    fn via(&self) -> Via {
        self.route.map_or(Via::Table(Operation::Send), Via::Route)
    }

    /// Sends the data with its offer, and returns whether a lane took it at once. If none did, the peer may never be
    /// reached. The offer then goes as `awaited`, which the receiver confirms.
    fn buffer(&self, parts: &[&[u8]], awaited: ReadyToSend) -> bool {
        let (priority, via) = (self.offer_priority(), self.via());
        let is_sent =
            self.to.try_send_body(ReadyToSend { send: 0, ..awaited }.header(priority), &mut Body::Gathered(parts), via);
        if !is_sent {
            self.to.send_via(awaited.header(priority), Body::Gathered(parts), via);
        }
        is_sent
    }
}
