//! A channel runs a call's plan for one slice of its buffers at a time, and tracks the loans that this has made.

use conga_core::choreography::{Fold, Plan};
use conga_core::selection::{Protocol, Route};
use conga_core::wire::{PieceId, Priority, TransferMode};
use conga_transport::{Body, CallBuffer, Link};

use super::exchange::{Exchange, Pair, Refund};

/// A piece that is ready to go.
pub(super) struct OutgoingPiece<'a> {
    pub mode: TransferMode,
    pub body: Body<'a>,
    /// `None` lets the link choose, as it would for a message of this length.
    pub route: Option<Route>,
    /// The body lends a staged copy on the GPU, so the original may be overwritten at once.
    pub is_copy: bool,
    /// The receiver may write to what is lent.
    pub writable: bool,
}

impl<'a> OutgoingPiece<'a> {
    #[inline]
    pub fn new(mode: TransferMode, body: Body<'a>) -> Self {
        Self { mode, body, route: None, is_copy: false, writable: false }
    }

    #[inline]
    pub fn is_zero_copy(&self) -> bool {
        self.route.is_some_and(|route| route.protocol == Protocol::ZeroCopy)
    }
}

/// A send that lent memory. The receiver may read that memory until it confirms the loan, by refunding the channel's
/// credit up to `total`.
struct Unconfirmed {
    send: usize,
    total: u64,
    writable: bool,
    is_copy: bool,
}

/// A call's channels, in the order of their first slices. The next call reuses them, which saves allocating.
pub(super) type Channels = Vec<Channel>;

#[derive(Default)]
pub(super) struct Channel {
    /// The channel's number in frames.
    pub index: usize,
    pub slice: usize,
    pub sends: usize,
    pub folds_begun: usize,
    pub folds_done: usize,
    /// The device is preparing the next send.
    pub exporting: bool,
    /// How many elements each scratch chunk holds.
    pub scratch_lens: Vec<usize>,
    /// For each fold that the GPU is still running, the credit to return to its senders afterwards.
    pub refunds: std::collections::VecDeque<Vec<Refund>>,
    /// The sends whose data a fold has already written into the receiver's memory.
    pub delivered: Vec<usize>,
    unconfirmed: Vec<Unconfirmed>,
}

impl Channel {
    #[inline]
    pub fn restart(&mut self, slice: usize) {
        (self.slice, self.sends, self.folds_begun, self.folds_done) = (slice, 0, 0, 0);
        self.delivered.clear();
    }

    /// Makes the plan's next send. Its data may lie in `source`.
    #[inline]
    pub fn send(
        &mut self,
        (pair, id, priority): (&mut Pair, PieceId, Priority),
        offer: OutgoingPiece<'_>,
        source: Option<&CallBuffer>,
    ) {
        let is_described = !matches!(offer.mode, TransferMode::Buffered | TransferMode::Delivered);
        let is_lent = is_described || (offer.is_zero_copy() && source.is_some());
        let OutgoingPiece { mode, body, route, is_copy, writable } = offer;
        let (header, total) = pair.spend(
            PieceId { mode, confirm: is_lent || id.confirm, channel: self.index as u8, ..id },
            priority,
            body.len(),
        );
        match (body, source) {
            (Body::Borrowed(bytes), Some(source)) if !is_described => source.send(&pair.peer, header, bytes, route),
            (body, _) => pair.peer.send_via(header, body, route.into()),
        }
        if is_lent {
            self.unconfirmed.push(Unconfirmed { send: self.sends, total, writable, is_copy });
        }
        self.sends += 1;
    }

    /// Whether no send still needs what `fold` overwrites.
    #[inline]
    pub fn may_overwrite(&self, fold: &Fold, plan: &Plan, exchange: &Exchange) -> bool {
        let blocks = |piece: &Unconfirmed| {
            !piece.is_copy && fold.after_sends.contains(&piece.send) && !self.is_taken(piece, plan, exchange)
        };
        fold.after_sends.last().is_none_or(|last| *last < self.sends) && !self.unconfirmed.iter().any(blocks)
    }

    /// Goes on to this channel's next slice, if this one is finished.
    #[inline]
    pub fn next_slice(&mut self, stride: usize, plan: &Plan, exchange: &Exchange) -> bool {
        let finished = self.sends == plan.sends.len()
            && self.folds_done == plan.folds.len()
            && self.unconfirmed.iter().all(|piece| self.is_taken(piece, plan, exchange));
        if finished {
            self.unconfirmed.clear();
            self.restart(self.slice + stride);
        }
        finished
    }

    /// The device has finished the oldest fold.
    pub fn folded(&mut self, exchange: &mut Exchange) {
        self.folds_done += 1;
        for owed in self.refunds.pop_front().unwrap_or_default() {
            exchange.settle(self.index, owed);
        }
    }

    /// The peers that have not confirmed what was lent to them for writing.
    pub fn writers<'a>(&'a self, plan: &'a Plan, exchange: &'a Exchange) -> impl Iterator<Item = &'a Link> {
        let open = self.unconfirmed.iter().filter(|piece| piece.writable && !self.is_taken(piece, plan, exchange));
        open.filter_map(|piece| Some(&*exchange.known(plan.sends[piece.send].to)?.peer))
    }

    #[inline]
    fn is_taken(&self, piece: &Unconfirmed, plan: &Plan, exchange: &Exchange) -> bool {
        exchange
            .known(plan.sends[piece.send].to)
            .is_some_and(|pair| pair.channels[self.index].credit.has_refunded(piece.total))
    }
}
