//! Runs one call: walks the plan once per slice, several slices at a time, each on its own channel.
//!
//! Between hosts there are many channels, and each rank has as many slices under way as its links' windows call for.
//! Ranks need not agree on that: the oldest unfinished slice is under way on all of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use conga_core::choreography::{Buffer, Fold, Plan, Source};
use conga_core::limits::{CHANNELS, FAR_CHANNELS, LEAST_FAR_SLICES, SLICE_BYTES};
use conga_core::wire::{Loan, PieceId, Priority, TransferMode};
use conga_core::{Error, Result, Signature};
use conga_kernels::{Reduction, Stage};
use conga_transport::loan::{Borrowing, Lending, Unread};
use conga_transport::{Link, Place, clock};
use smallvec::SmallVec;

use super::channel::{Channel, Channels, OutgoingPiece};
use super::exchange::{Exchange, Piece, describe};
use super::layout::{Layout, Region, stage};
use super::on_device::OnDevice;
use super::on_host::OnHost;
use super::pipelining::Allowance;
use super::watching::Countdown;
use super::{FollowUp, Operands, Options};
use crate::device::DeviceLoan;
use crate::trace::{Tracer, What};

/// Bytes that are copied or reduced before the thread's other work gets a turn.
const TURN_BYTES: usize = 1 << 20;
/// How many steps of a plan are looked at to find its links' windows. A plan with more steps has enough in flight
/// anyway.
const PARTNERS_ASKED: usize = 32;

pub(super) enum FoldSource<'a> {
    Local(Region),
    Arrived { piece: &'a Piece, stage: Stage },
}

/// A fold whose sources are all at hand.
pub(super) struct Task<'a> {
    pub fold: &'a Fold,
    layout: &'a Layout,
    channel: &'a Channel,
    exchange: &'a Exchange,
    pub in_lane: &'a [u8],
    pub into: Region,
    /// `None` for a plain copy.
    pub reduction: Option<Reduction>,
}

impl<'a> Task<'a> {
    /// Whether there is nothing to do, because the fold has no elements or its sender has written them in place.
    #[inline]
    pub fn is_no_op(&self) -> bool {
        let delivered =
            |each| matches!(each, FoldSource::Arrived { piece, .. } if piece.mode == TransferMode::Delivered);
        self.into.bytes.is_empty() || (self.reduction.is_none() && self.sources().any(delivered))
    }

    #[inline]
    pub fn sources(&self) -> impl Iterator<Item = FoldSource<'a>> {
        self.fold.sources.iter().map(|source| match *source {
            Source::Local(slot) => {
                FoldSource::Local(self.layout.region(slot, self.channel.slice, &self.channel.scratch_lens))
            }
            Source::Peer { rank, buffer } => {
                let (_, piece) = self.exchange.front(rank, self.channel.index).expect("it has arrived");
                FoldSource::Arrived { piece, stage: stage(buffer) }
            }
        })
    }

    /// The loans that it reads, each with its place among the sources.
    #[inline]
    pub fn borrow(&self) -> Result<Borrowings, Unread> {
        let mut loans = Borrowings::new();
        for (place, source) in self.fold.sources.iter().enumerate() {
            if let Source::Peer { rank, .. } = *source
                && let Some((from, piece)) = self.exchange.front(rank, self.channel.index)
                && let Some(ticket) = piece.ticket()?
            {
                loans.push((place, from.borrow(ticket)?));
            }
        }
        Ok(loans)
    }
}

pub(super) type Borrowings = SmallVec<[(usize, Borrowing); 2]>;

pub(super) enum Backend {
    Host(OnHost),
    Device(Box<OnDevice>),
}

pub(super) enum Progress {
    Finished,
    Waiting,
    /// There is more to do after other work has had a turn.
    Paused,
}

/// The state that only calls with a follow-up or a deadline need. It is boxed, to keep other runs small.
pub(super) struct Extras {
    pub follow_up: Option<FollowUp>,
    pub options: Options,
    pub countdown: Option<Countdown>,
}

pub(super) struct Run {
    /// Empty until it starts.
    pub channels: Channels,
    pub loan: Lending,
    /// A lender revoked a loan that this run read, so its data may be wrong. It does nothing more until the lender's
    /// revocation of the group fails it.
    pub has_read_revoked_loan: bool,
    pub number: u64,
    pub call: Signature,
    pub plan: Arc<Plan>,
    pub layout: Layout,
    /// What an average is divided by.
    pub divisor: u32,
    pub priority: Priority,
    pub operands: Operands,
    pub backend: Backend,
    pub extras: Option<Box<Extras>>,
    pub tracer: Option<Arc<Tracer>>,
}

impl Run {
    #[inline]
    pub fn start(&mut self, spare: &mut Channels) -> Result<()> {
        std::mem::swap(&mut self.channels, spare);
        if self.channels.len() < self.layout.channels() {
            self.channels.resize_with(self.layout.channels(), Channel::default);
        }
        for (slice, channel) in self.channels[..self.layout.channels()].iter_mut().enumerate() {
            channel.index = (self.layout.first_channel.unwrap_or(0) + slice) % FAR_CHANNELS;
            channel.restart(slice);
            channel.scratch_lens.resize(self.plan.scratch_chunks, 0);
        }
        match &mut self.backend {
            Backend::Host(host) => host.prepare(self.layout.scratch_bytes()),
            Backend::Device(device) => {
                device.prepare(self.layout.scratch_bytes());
                Ok(())
            }
        }
    }

    #[inline]
    pub fn has_started(&self) -> bool {
        !self.channels.is_empty()
    }

    #[inline]
    pub fn advance(&mut self, allowance: Allowance, exchange: &mut Exchange, in_lane: &[u8]) -> Result<Progress> {
        if self.has_read_revoked_loan || matches!(&self.backend, Backend::Device(device) if !device.is_ready()) {
            return Ok(Progress::Waiting);
        }
        // The channels are taken out, so that a step can borrow one of them and the rest of the run. No step unwinds,
        // so they are always put back.
        let mut channels = std::mem::take(&mut self.channels);
        let progress = self.walk(&mut channels[..self.layout.channels()], allowance, exchange, in_lane);
        self.channels = channels;
        progress
    }

    #[inline(always)]
    fn walk(
        &mut self,
        channels: &mut [Channel],
        allowance: Allowance,
        exchange: &mut Exchange,
        in_lane: &[u8],
    ) -> Result<Progress> {
        let (mut worked, slices, width) = (0, self.layout.slices(), self.width(exchange).min(allowance.slices));
        loop {
            let oldest = channels.iter().map(|channel| channel.slice).min().unwrap_or(0);
            let end = if width < self.layout.stride { slices.min(oldest + width) } else { slices };
            let is_under_way = |channel: &&mut Channel| channel.slice < end && allowance.is_free(channel.index);
            let (later, earlier) = channels.split_at_mut((oldest & (self.layout.stride - 1)).min(channels.len()));
            // Sends first, so that the peers work while this rank does.
            for channel in earlier.iter_mut().chain(&mut *later).filter(is_under_way) {
                self.send_all(channel, exchange, &mut worked)?;
                if worked >= 2 * TURN_BYTES {
                    break;
                }
            }
            let mut moved = worked >= 2 * TURN_BYTES;
            for channel in earlier.iter_mut().chain(later).filter(is_under_way) {
                match self.fold_next(channel, exchange, in_lane, &mut worked) {
                    Ok(false) => {}
                    Ok(true) => {
                        self.send_all(channel, exchange, &mut worked)?;
                        moved = true;
                    }
                    Err(Unread::Revoked) => {
                        self.has_read_revoked_loan = true;
                        return Ok(Progress::Waiting);
                    }
                    Err(Unread::Failed(error)) => return Err(error),
                }
                moved |= channel.next_slice(self.layout.stride, &self.plan, exchange);
                if moved && worked >= 4 * TURN_BYTES {
                    break;
                }
            }
            match (channels.iter().any(|channel| channel.slice < slices), moved) {
                (false, _) => {
                    self.loan.confirm();
                    // Free the scratch now, since the result may be taken much later.
                    match &mut self.backend {
                        Backend::Host(host) => host.scratch = None,
                        Backend::Device(device) => device.release(),
                    }
                    return Ok(Progress::Finished);
                }
                (true, false) => return Ok(Progress::Waiting),
                (true, true) if worked >= TURN_BYTES => return Ok(Progress::Paused),
                (true, true) => {}
            }
        }
    }

    /// How many slices to have under way.
    #[inline]
    fn width(&self, exchange: &mut Exchange) -> usize {
        if self.layout.channels() <= CHANNELS {
            return self.layout.width;
        }
        (self.window(exchange) / self.layout.piece_bytes().max(SLICE_BYTES)).clamp(LEAST_FAR_SLICES, self.layout.width)
    }

    /// The bytes to keep in flight, which is the largest window of the network links in the plan. A rank with only
    /// neighbours as partners has no limit, so that it never holds them up.
    pub fn window(&self, exchange: &mut Exchange) -> usize {
        let partners = self.plan.sends.iter().map(|send| send.to).chain(self.plan.folds.iter().flat_map(Fold::peers));
        let window_to =
            |rank| Some(&exchange.pair(rank).peer).filter(|link| !link.shares_memory()).map(|link| link.window());
        partners.take(PARTNERS_ASKED).filter_map(window_to).max().unwrap_or(usize::MAX)
    }

    /// Where a piece of `len` bytes belongs, if the fold that waits for it would only copy it to the output.
    pub fn place_of(&mut self, exchange: &Exchange, (from, id, len): (usize, &PieceId, usize)) -> Option<Place<'_>> {
        let channel = self.channels.iter().take(self.layout.channels()).find(|each| each.index == id.channel.into())?;
        let fold = self.plan.folds.get(channel.folds_begun).filter(|_| channel.slice < self.layout.slices())?;
        let [Source::Peer { rank, buffer }] = fold.sources[..] else { return None };
        let is_plain_copy = matches!(self.backend, Backend::Host(_))
            && !fold.reduces
            && fold.into.buffer == Buffer::Output
            && self.layout.element_bytes(buffer) == self.layout.element_bytes(Buffer::Output);
        let is_its_piece = rank == from
            && id.mode == TransferMode::Buffered
            && id.call == self.call.plus(self.layout.pair_count(fold.into))
            && exchange.front(from, channel.index).is_none_or(|(_, piece)| piece.number > self.number);
        if !(is_plain_copy && is_its_piece && channel.may_overwrite(fold, &self.plan, exchange)) {
            return None;
        }
        let place = self.layout.region(fold.into, channel.slice, &[]).bytes;
        Some(self.operands.output.buffer.as_mut().filter(|_| place.len() == len)?.place(place))
    }

    #[inline(always)]
    fn send_all(&mut self, channel: &mut Channel, exchange: &mut Exchange, worked: &mut usize) -> Result<()> {
        while self.plan.sends.get(channel.sends).is_some_and(|send| send.after_folds <= channel.folds_done)
            && !channel.exporting
            && self.send_next(channel, exchange, worked)?
        {}
        Ok(())
    }

    /// Makes the channel's next send. Returns `false` if that has to wait for credit.
    fn send_next(&mut self, channel: &mut Channel, exchange: &mut Exchange, worked: &mut usize) -> Result<bool> {
        let send = &self.plan.sends[channel.sends];
        if self.layout.skips(send.from, channel.slice) {
            channel.sends += 1;
            return Ok(true);
        }
        let mut id = self.piece_id(self.layout.pair_count(send.from));
        let pair = exchange.pair(send.to);
        let is_reply =
            || self.plan.folds[..send.after_folds].last().is_some_and(|fold| fold.peers().any(|from| from == send.to));
        // Once the first slice has begun it is never held back, or a ring with few slices would wait for a refund in
        // each round.
        let is_exempt = || match self.layout.first_channel {
            None => channel.index == 0,
            Some(_) => {
                channel.slice == 0 && self.plan.sends[..channel.sends].iter().rev().any(|each| each.to == send.to)
            }
        };
        let is_held_back =
            || self.layout.stride > CHANNELS && !pair.may_run_ahead(channel.index, is_reply()) && !is_exempt();
        if !pair.may_send(channel.index) || is_held_back() {
            return Ok(false);
        }
        if self.layout.first_channel.is_some() {
            let Some(is_milestone) = pair.pass_milestone(self.number, channel.index) else { return Ok(false) };
            id.confirm = is_milestone;
        }
        let region = self.layout.region(send.from, channel.slice, &channel.scratch_lens);
        let mut room = [0; size_of::<DeviceLoan>()];
        let offer = match &mut self.backend {
            _ if channel.delivered.contains(&channel.sends) => Some(OutgoingPiece::new(
                TransferMode::Delivered,
                describe(Loan { len: region.bytes.len() as u64, ..Loan::default() }, &mut room),
            )),
            Backend::Host(host) => {
                Some(host.offer((&self.operands, &mut self.loan), &region, &pair.peer, send, &mut room))
            }
            Backend::Device(device) => {
                device.offer((&self.operands, &mut self.loan), &region, &pair.peer, send, channel, &mut room)?
            }
        };
        match offer {
            Some(offer) => {
                *worked += offer.body.len();
                let buffer = self.operands.get(region.buffer).and_then(|operand| operand.buffer.as_ref());
                // A chunk that is overwritten in the same round must be copied, since the peer would read it by RDMA
                // too late.
                let buffer = buffer.filter(|_| !(send.snapshot && offer.is_zero_copy()));
                channel.send((pair, id, self.priority), offer, buffer);
            }
            None => channel.exporting = true,
        }
        Ok(true)
    }

    /// The id of this call's pieces. The group, the channel, the mode and the flags are filled in when one is sent.
    #[inline]
    pub fn piece_id(&self, pair_count: u64) -> PieceId {
        PieceId {
            group: 0,
            number: self.number as u32,
            call: self.call.plus(pair_count),
            channel: 0,
            mode: TransferMode::Buffered,
            confirm: false,
            refunds: false,
        }
    }

    /// The device has prepared the channel's next send.
    pub fn exported(&mut self, channel: usize, exchange: &mut Exchange, offer: OutgoingPiece<'_>) {
        let send = &self.plan.sends[self.channels[channel].sends];
        let id = self.piece_id(self.layout.pair_count(send.from));
        let channel = &mut self.channels[channel];
        channel.exporting = false;
        channel.send((exchange.pair(send.to), id, self.priority), offer, None);
    }

    /// Begins the next fold if it can.
    #[inline]
    fn fold_next(
        &mut self,
        channel: &mut Channel,
        exchange: &mut Exchange,
        in_lane: &[u8],
        worked: &mut usize,
    ) -> Result<bool, Unread> {
        let Some(fold) = self.plan.folds.get(channel.folds_begun) else { return Ok(false) };
        if self.layout.skips(fold.into, channel.slice) {
            (channel.folds_begun, channel.folds_done) = (channel.folds_begun + 1, channel.folds_done + 1);
            return Ok(true);
        }
        let index = channel.index;
        let arrived = |rank| exchange.front(rank, index).is_some_and(|(_, piece)| piece.number <= self.number);
        if !(fold.peers().all(arrived) && channel.may_overwrite(fold, &self.plan, exchange)) {
            return Ok(false);
        }
        let (into, converts) = self.measure(fold, channel, exchange)?;
        let reduction = self.reduction(fold, converts);
        let task = Task { fold, layout: &self.layout, channel, exchange, in_lane, into, reduction };
        let step = self.tracer.as_ref().map(|tracer| (tracer, clock(), task.into.bytes.len()));
        match &mut self.backend {
            Backend::Host(host) => {
                if !task.is_no_op() {
                    *worked += task.into.bytes.len() * fold.sources.len();
                    let delivered = host.fold(&mut self.operands, &task)?;
                    channel.delivered.extend(delivered);
                }
                for rank in fold.peers() {
                    let owed = exchange.take(rank, index);
                    exchange.settle(index, owed);
                }
                channel.folds_done += 1;
            }
            Backend::Device(device) => {
                let delivered = device.fold(&self.operands, &task, index)?;
                channel.delivered.extend(delivered);
                channel.refunds.push_back(fold.peers().map(|rank| exchange.take(rank, index)).collect());
            }
        }
        if let Some((tracer, start, bytes)) = step {
            tracer.record(start, What::Step { reduces: fold.reduces, bytes, sources: fold.sources.len() });
        }
        channel.folds_begun += 1;
        Ok(true)
    }

    /// `None` for a plain copy.
    #[inline]
    pub fn reduction(&self, fold: &Fold, converts: bool) -> Option<Reduction> {
        let ranks = if fold.divides { self.divisor } else { 1 };
        (fold.reduces || converts).then_some(Reduction { data_type: self.call.data_type, op: self.call.op, ranks })
    }

    /// Checks that a fold's sources belong to this call and are of one length. Returns the destination, and
    /// whether a source's element size differs from it.
    #[inline]
    fn measure(&self, fold: &Fold, channel: &mut Channel, exchange: &Exchange) -> Result<(Region, bool)> {
        let (layout, slice, into_size) = (&self.layout, channel.slice, self.layout.element_bytes(fold.into.buffer));
        let mut len = (fold.into.buffer != Buffer::Scratch).then(|| layout.len(fold.into, slice, &[]));
        let mut converts = false;
        for source in &fold.sources {
            let (bytes, size) = match *source {
                Source::Local(slot) => {
                    let size = layout.element_bytes(slot.buffer);
                    (Some(layout.len(slot, slice, &channel.scratch_lens) * size), size)
                }
                Source::Peer { rank, buffer } => {
                    let piece = exchange.front(rank, channel.index).map(|(_, piece)| piece);
                    let piece = piece.filter(|piece| piece.number == self.number && piece.call.common() == self.call);
                    let expected = self.call.count + layout.pair_count(fold.into);
                    if let Some(sent) = piece.map(|piece| piece.call.count).filter(|sent| *sent != expected) {
                        return Err(exchange.members.miscount(rank, sent as usize, expected as usize));
                    }
                    (piece.and_then(Piece::len), layout.element_bytes(buffer))
                }
            };
            let wanted = *len.get_or_insert_with(|| bytes.unwrap_or(0) / size);
            if bytes != Some(wanted * size) || wanted > layout.piece() {
                return Err(Error::malformed("a piece belongs to another call or has the wrong length"));
            }
            converts |= size != into_size;
        }
        if fold.into.buffer == Buffer::Scratch {
            channel.scratch_lens[fold.into.index as usize] = len.unwrap_or(0);
        }
        Ok((layout.region(fold.into, channel.slice, &channel.scratch_lens), converts))
    }

    /// The peers that could still write to this call's memory.
    pub fn writers<'a>(&'a self, exchange: &'a Exchange) -> impl Iterator<Item = &'a Link> {
        self.channels.iter().flat_map(|channel| channel.writers(&self.plan, exchange))
    }

    /// Whether it waits for the device, or for a living peer that could write to its memory.
    pub fn is_in_use(&self, exchange: &Exchange) -> bool {
        self.is_device_busy() || self.writers(exchange).any(|peer| peer.lost.get().is_none())
    }

    pub fn is_device_busy(&self) -> bool {
        matches!(&self.backend, Backend::Device(device) if device.tasks > 0)
    }

    /// Every rank that this one sends to or receives from.
    pub fn partners(&self) -> BTreeSet<usize> {
        self.plan.folds.iter().flat_map(Fold::peers).chain(self.plan.sends.iter().map(|send| send.to)).collect()
    }
}
