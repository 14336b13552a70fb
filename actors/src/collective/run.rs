//! Runs one call: walks the plan once per slice, several slices at a time, each on its own channel.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use conga_core::choreography::{Buffer, Fold, Geometry, Plan, Slot, Source};
use conga_core::limits::CHANNELS;
use conga_core::wire::{Form, PieceId, Priority};
use conga_core::{Error, Result, Signature};
use conga_kernels::device::Span;
use conga_kernels::{Reduction, Stage};
use smallvec::SmallVec;

use super::Operands;
use super::exchange::{Due, Exchange, Piece};
use super::on_device::OnDevice;
use super::on_host::OnHost;
use crate::lanes::Body;

/// Bytes that are copied or reduced before the thread's other work gets a turn.
const TURN_BYTES: usize = 1 << 20;
/// A network lane sends up to this much at once, whatever its congestion window.
const FIRE_AND_FORGET_BYTES: usize = 8 << 10;

/// Bytes in one of the call's buffers.
#[derive(Clone, Debug)]
pub(super) struct Region {
    pub buffer: Buffer,
    pub bytes: Range<usize>,
}

pub(super) fn stage(buffer: Buffer) -> Stage {
    if buffer == Buffer::Scratch { Stage::Partial } else { Stage::Final }
}

pub(super) enum Ingredient {
    Local(Region),
    Arrived { from: usize, piece: Piece, stage: Stage },
}

/// A fold whose ingredients are all at hand.
pub(super) struct Task {
    pub ingredients: SmallVec<[Ingredient; 2]>,
    pub into: Region,
    /// `None` for a plain copy.
    pub reduction: Option<Reduction>,
}

pub(super) enum Site {
    Host(OnHost),
    Device(Box<OnDevice>),
}

/// A piece that its receiver will confirm.
struct Unconfirmed {
    send: usize,
    total: u64,
    /// The receiver reads this rank's memory until then.
    lent: bool,
    snapshot: Option<Span>,
}

/// Progress through the plan for one slice.
#[derive(Default)]
pub(super) struct Channel {
    slice: usize,
    sends: usize,
    folds_begun: usize,
    folds_done: usize,
    /// The device is preparing the next send.
    exporting: bool,
    unconfirmed: Vec<Unconfirmed>,
    /// For each fold on the device, what its senders are owed.
    dues: VecDeque<SmallVec<[Due; 2]>>,
    /// How many elements each scratch chunk holds.
    scratch_lens: SmallVec<[usize; 2]>,
}

impl Channel {
    fn restart(&mut self, slice: usize) {
        (self.slice, self.sends, self.folds_begun, self.folds_done) = (slice, 0, 0, 0);
    }
}

pub(super) enum Progress {
    Finished,
    Waiting,
    /// There is more to do after other work has had a turn.
    Paused,
}

pub(super) struct Run {
    pub number: u64,
    pub call: Signature,
    pub plan: Arc<Plan>,
    pub geometry: Geometry,
    pub reduction: Reduction,
    pub priority: Priority,
    pub operands: Operands,
    pub site: Site,
    /// Whether a frame went to a network lane, whose tasks must run before the user's do.
    pub used_network: bool,
}

/// Kept by the group between calls, so that a call allocates nothing.
pub(super) type Channels = [Channel; CHANNELS];

impl Run {
    fn channels(&self) -> usize {
        self.geometry.slices().min(CHANNELS)
    }

    /// The stride of scratch chunks keeps each of them aligned.
    fn scratch_stride(&self) -> usize {
        (self.geometry.piece() * self.reduction.element_bytes(Stage::Partial)).next_multiple_of(256)
    }

    #[inline]
    pub fn start(&mut self, channels: &mut Channels) -> Result<()> {
        for (index, channel) in channels.iter_mut().enumerate().take(self.channels()) {
            channel.restart(index);
            channel.scratch_lens.resize(self.plan.scratch_chunks, 0);
        }
        let scratch_bytes = self.channels() * self.plan.scratch_chunks * self.scratch_stride();
        match &mut self.site {
            Site::Host(host) => host.prepare(scratch_bytes),
            Site::Device(device) => {
                device.prepare(&self.operands, scratch_bytes);
                Ok(())
            }
        }
    }

    #[inline]
    pub fn advance(&mut self, channels: &mut Channels, exchange: &mut Exchange) -> Result<Progress> {
        if matches!(&self.site, Site::Device(device) if !device.is_ready()) {
            return Ok(Progress::Waiting);
        }
        let channels = &mut channels[..self.channels()];
        let mut worked = 0;
        loop {
            // Sends first, so that the peers work while this rank does.
            for (index, channel) in channels.iter_mut().enumerate() {
                worked += self.send_all(index, channel, exchange)?;
            }
            let mut moved = false;
            for (index, channel) in channels.iter_mut().enumerate() {
                if let Some(bytes) = self.fold_next(index, channel, exchange)? {
                    worked += bytes + self.send_all(index, channel, exchange)?;
                    moved = true;
                }
                moved |= self.next_slice(index, channel, exchange);
            }
            if channels.iter().all(|channel| channel.slice >= self.geometry.slices()) {
                return Ok(Progress::Finished);
            } else if !moved {
                return Ok(Progress::Waiting);
            } else if worked >= TURN_BYTES {
                return Ok(Progress::Paused);
            }
        }
    }

    #[inline]
    fn elements(&self, slot: Slot, channel: &Channel) -> Range<usize> {
        match slot.buffer {
            Buffer::Scratch => 0..channel.scratch_lens[slot.index],
            _ => self.geometry.range(slot.index, channel.slice),
        }
    }

    #[inline]
    fn region(&self, slot: Slot, index: usize, channel: &Channel) -> Region {
        let (elements, size) = (self.elements(slot, channel), self.reduction.element_bytes(stage(slot.buffer)));
        let base = match slot.buffer {
            Buffer::Scratch => (index * self.plan.scratch_chunks + slot.index) * self.scratch_stride(),
            _ => 0,
        };
        Region { buffer: slot.buffer, bytes: base + elements.start * size..base + elements.end * size }
    }

    /// Returns the bytes that were copied.
    #[inline]
    fn send_all(&mut self, index: usize, channel: &mut Channel, exchange: &mut Exchange) -> Result<usize> {
        let mut copied = 0;
        while let Some(send) = self.plan.sends.get(channel.sends) {
            if channel.slice >= self.geometry.slices() || channel.exporting || channel.folds_done < send.after_folds {
                break;
            }
            let (region, snapshot) = (self.region(send.from, index, channel), send.snapshot);
            let label = self.label(index, channel, exchange.group);
            let pair = exchange.pair(send.to);
            if !pair.may_send(index) {
                break;
            }
            let (peer, mut room) = (&pair.peer, [0; size_of::<crate::device::DeviceLoan>()]);
            let offer = match &mut self.site {
                Site::Host(host) => Some(host.offer(&mut self.operands, &region, peer, snapshot, &mut room)),
                Site::Device(device) => device.offer(&self.operands, &region, peer, snapshot, index, &mut room)?,
            };
            match offer {
                Some((form, body)) => {
                    copied += body.len();
                    self.used_network |= label.dispatch(channel, pair, form, body, None);
                }
                None => channel.exporting = true,
            }
        }
        Ok(copied)
    }

    #[inline]
    fn label(&self, index: usize, channel: &Channel, group: u32) -> Label {
        let (number, call) = (self.number as u32, self.call);
        let id = PieceId { group, number, call, channel: index as u8, form: Form::Data, confirm: false };
        Label { id, priority: self.priority, last_slice: channel.slice + CHANNELS >= self.geometry.slices() }
    }

    /// Begins the next fold if it can. Returns the bytes that this thread read for it.
    #[inline]
    fn fold_next(&mut self, index: usize, channel: &mut Channel, exchange: &mut Exchange) -> Result<Option<usize>> {
        let fold = self.plan.folds.get(channel.folds_begun).filter(|_| channel.slice < self.geometry.slices());
        let Some(fold) = fold.filter(|fold| self.is_due(fold, index, channel, exchange)) else { return Ok(None) };
        let (mut ingredients, mut dues) = (SmallVec::new(), SmallVec::<[Due; 2]>::new());
        for source in &fold.sources {
            ingredients.push(match *source {
                Source::Local(slot) => Ingredient::Local(self.region(slot, index, channel)),
                Source::Peer { rank, buffer } => {
                    let pair = exchange.pair(rank);
                    let piece = pair.ways[index].arrived.pop_front();
                    let piece = piece.filter(|piece| (piece.number, piece.call) == (self.number, self.call));
                    let piece =
                        piece.ok_or_else(|| Error::malformed(format!("rank {rank} sent a piece of another call")))?;
                    self.used_network |= piece.confirm && !pair.peer.shares_memory();
                    dues.push(piece.due(rank));
                    Ingredient::Arrived { from: rank, piece, stage: stage(buffer) }
                }
            });
        }
        let lens = ingredients.iter().map(|ingredient| self.length(ingredient));
        let len = lens.reduce(|a, b| a.filter(|_| a == b)).flatten();
        if fold.into.buffer == Buffer::Scratch {
            channel.scratch_lens[fold.into.index] = len.unwrap_or(0).min(self.geometry.piece());
        }
        if len != Some(self.elements(fold.into, channel).len()) {
            return Err(Error::malformed("a piece has the wrong length"));
        }
        let converts = |ingredient: &Ingredient| {
            self.reduction.element_bytes(ingredient.stage()) != self.reduction.element_bytes(stage(fold.into.buffer))
        };
        let reduction = match fold.reduces {
            true => Some(self.reduction),
            false => ingredients.iter().any(converts).then_some(Reduction { ranks: 1, ..self.reduction }),
        };
        let task = Task { into: self.region(fold.into, index, channel), ingredients, reduction };
        let bytes = task.into.bytes.len() * task.ingredients.len();
        channel.folds_begun += 1;
        match &mut self.site {
            Site::Host(host) => {
                let folded = host.fold(&mut self.operands, task, exchange);
                dues.into_iter().for_each(|due| exchange.settle(index, due));
                channel.folds_done += 1;
                folded.map(|()| Some(bytes))
            }
            Site::Device(device) => {
                channel.dues.push_back(dues);
                device.fold(&self.operands, task, index);
                Ok(Some(0))
            }
        }
    }

    /// An ingredient's length in elements.
    #[inline]
    fn length(&self, ingredient: &Ingredient) -> Option<usize> {
        let bytes = match ingredient {
            Ingredient::Local(region) => region.bytes.len(),
            Ingredient::Arrived { piece, .. } => match (piece.form, self.call.on_device) {
                (Form::Data, _) => piece.body.len(),
                (Form::DeviceLoan, true) => piece.loan::<crate::device::DeviceLoan>().ok()?.len as usize,
                (Form::SharedLoan | Form::HeapLoan, false) => piece.loan::<conga_core::wire::Loan>().ok()?.len as usize,
                _ => return None,
            },
        };
        let size = self.reduction.element_bytes(ingredient.stage());
        (bytes & (size - 1) == 0).then_some(bytes >> size.ilog2())
    }

    #[inline]
    fn is_due(&self, fold: &Fold, index: usize, channel: &Channel, exchange: &mut Exchange) -> bool {
        let arrived = fold.sources.iter().all(|source| match source {
            Source::Local(_) => true,
            Source::Peer { rank, .. } => {
                exchange.pair(*rank).ways[index].arrived.front().is_some_and(|piece| piece.number <= self.number)
            }
        });
        arrived
            && fold.after_sends.iter().all(|send| *send < channel.sends)
            && channel
                .unconfirmed
                .iter()
                .filter(|piece| piece.lent && fold.after_sends.contains(&piece.send))
                .all(|piece| exchange.pair(self.plan.sends[piece.send].to).has_taken(index, piece.total))
    }

    #[inline]
    fn next_slice(&self, index: usize, channel: &mut Channel, exchange: &mut Exchange) -> bool {
        let walked = channel.sends == self.plan.sends.len() && channel.folds_done == self.plan.folds.len();
        if !walked || channel.slice >= self.geometry.slices() {
            return false;
        }
        channel
            .unconfirmed
            .retain(|piece| !exchange.pair(self.plan.sends[piece.send].to).has_taken(index, piece.total));
        if channel.unconfirmed.is_empty() {
            channel.restart(channel.slice + CHANNELS);
        }
        channel.unconfirmed.is_empty()
    }

    /// The device has finished the channel's oldest fold.
    pub fn folded(index: usize, channel: &mut Channel, exchange: &mut Exchange) {
        channel.folds_done += 1;
        channel.dues.pop_front().into_iter().flatten().for_each(|due| exchange.settle(index, due));
    }

    /// The device has prepared the channel's next send.
    pub fn exported(&mut self, index: usize, channel: &mut Channel, exchange: &mut Exchange, export: Export) {
        channel.exporting = false;
        let label = self.label(index, channel, exchange.group);
        let pair = exchange.pair(self.plan.sends[channel.sends].to);
        self.used_network |= label.dispatch(channel, pair, export.form, export.body, export.snapshot);
    }

    /// Whether the device or a living peer may still read this call's memory.
    pub fn is_in_use(&self, channels: &Channels, exchange: &mut Exchange) -> bool {
        let mut loans = channels.iter().enumerate().flat_map(|(index, channel)| {
            channel
                .unconfirmed
                .iter()
                .filter(|piece| piece.lent || piece.snapshot.is_some())
                .map(move |piece| (index, piece))
        });
        self.is_device_busy()
            || loans.any(|(index, piece)| {
                let pair = exchange.pair(self.plan.sends[piece.send].to);
                !pair.has_taken(index, piece.total) && pair.peer.lost.get().is_none()
            })
    }

    pub fn is_device_busy(&self) -> bool {
        matches!(&self.site, Site::Device(device) if device.tasks > 0)
    }

    /// Every rank that this one sends to or receives from.
    pub fn partners(&self) -> impl Iterator<Item = usize> {
        let sources = self.plan.folds.iter().flat_map(|fold| &fold.sources).filter_map(|source| match source {
            Source::Peer { rank, .. } => Some(*rank),
            Source::Local(_) => None,
        });
        sources.chain(self.plan.sends.iter().map(|send| send.to)).collect::<std::collections::BTreeSet<_>>().into_iter()
    }
}

impl Ingredient {
    #[inline]
    pub fn stage(&self) -> Stage {
        match self {
            Self::Local(region) => stage(region.buffer),
            Self::Arrived { stage, .. } => *stage,
        }
    }
}

/// A piece that the device has made ready to send.
pub(super) struct Export {
    pub form: Form,
    pub body: Body<'static>,
    /// The copy that the body lends.
    pub snapshot: Option<Span>,
}

struct Label {
    id: PieceId,
    priority: Priority,
    last_slice: bool,
}

impl Label {
    /// Sends the channel's next piece. Returns whether it took a network lane.
    #[inline]
    fn dispatch(
        self,
        channel: &mut Channel,
        pair: &mut super::exchange::Pair,
        form: Form,
        body: Body<'_>,
        snapshot: Option<Span>,
    ) -> bool {
        let network = !pair.peer.shares_memory();
        // A network lane needs this thread until its data has left, so a call ends only once it has arrived.
        let confirm = form != Form::Data || (network && self.last_slice && body.len() > FIRE_AND_FORGET_BYTES);
        if let Some(total) = pair.send(PieceId { form, confirm, ..self.id }, self.priority, body) {
            let lent = form != Form::Data && snapshot.is_none();
            channel.unconfirmed.push(Unconfirmed { send: channel.sends, total, lent, snapshot });
        }
        channel.sends += 1;
        network
    }
}
