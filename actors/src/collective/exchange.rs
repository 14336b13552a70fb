//! The pieces that a group's member swaps with each other member, and their credit.
//!
//! Pieces on one channel are used in the order in which they were sent, so one running total of their
//! cost both returns credit and tells a lender which of its loans have ended.

use std::collections::VecDeque;
use std::sync::Arc;

use conga_core::limits::{CHANNEL_CREDIT, FAR_CHANNELS, FAR_PIECE, PIECE_OVERHEAD};
use conga_core::memory::{MemoryFailure, Reservation};
use conga_core::selection::Route;
use conga_core::wire::{Control, Header, Kind, Loan, PieceId, Priority, TransferMode};
use conga_core::{Error, Result, Signature};
use conga_transport::{Body, CreditCounter, Link, Payload};

use super::Members;
use crate::device::DeviceLoan;
use crate::services::Services;

pub(crate) struct Piece {
    pub number: u64,
    pub call: Signature,
    pub mode: TransferMode,
    pub confirm: bool,
    /// See [`PieceId::refunds`].
    pub refunds: bool,
    /// `None` while it is still in its lane, where the engine tries to use it first.
    pub body: Option<Payload>,
    pub charge: Option<Box<Reservation>>,
    /// The length of the body as it was sent, which is known even if there was no memory to receive it.
    pub sent: usize,
}

impl Piece {
    #[inline(always)]
    pub fn keep(&mut self, mut body: Body<'_>, peer: &Link) -> Result<(), MemoryFailure> {
        let (body, memory) =
            Payload::of(&mut body).inspect_err(|_| self.body = Some(Payload::empty())).map_err(|lost| *lost)?;
        self.charge = body.held().map(|_| Box::new(peer.memory.queues.charge(memory, self.sent)));
        self.body = Some(body);
        Ok(())
    }

    pub fn loan<T: bytemuck::Pod>(&self) -> Result<T> {
        bytemuck::try_pod_read_unaligned(self.body.as_deref().unwrap_or_default())
            .map_err(|_| Error::malformed("a loan has the wrong length"))
    }

    /// The ticket by which the loan is checked, or `None` if the piece is no loan.
    #[inline]
    pub fn ticket(&self) -> Result<Option<u64>> {
        Ok(match self.mode {
            TransferMode::Buffered | TransferMode::Pulled | TransferMode::Delivered => None,
            TransferMode::SharedLoan | TransferMode::HeapLoan => Some(self.loan::<Loan>()?.ticket),
            TransferMode::DeviceLoan => Some(self.loan::<DeviceLoan>()?.ticket),
        })
    }

    /// How many bytes the piece carries or lends. `None` if its mode does not suit its call, as a GPU loan in a call on
    /// the host.
    #[inline]
    pub fn len(&self) -> Option<usize> {
        match (self.mode, self.call.on_device) {
            (TransferMode::Buffered, _) => Some(self.body.as_ref().map_or(self.sent, |body| body.len())),
            (TransferMode::DeviceLoan, true) => Some(self.loan::<DeviceLoan>().ok()?.len as usize),
            (TransferMode::SharedLoan | TransferMode::HeapLoan, false) | (TransferMode::Delivered, _) => {
                Some(self.loan::<Loan>().ok()?.len as usize)
            }
            _ => None,
        }
    }
}

/// The body of a piece that describes a loan.
#[inline]
pub(super) fn describe<T: bytemuck::Pod>(loan: T, room: &mut [u8]) -> Body<'_> {
    let room = &mut room[..size_of::<T>()];
    room.copy_from_slice(bytemuck::bytes_of(&loan));
    Body::Borrowed(room)
}

/// The credit to return to a sender once its piece has been used.
#[derive(Clone, Copy)]
pub(super) struct Refund {
    from: usize,
    cost: usize,
    confirm: bool,
}

impl Refund {
    #[inline]
    pub fn new(from: usize, bytes: usize, confirm: bool) -> Self {
        Self { from, cost: cost(bytes), confirm }
    }
}

#[inline]
fn cost(bytes: usize) -> usize {
    bytes.max(PIECE_OVERHEAD)
}

/// One channel between this rank and a peer.
#[derive(Default)]
pub(super) struct PairChannel {
    pub credit: CreditCounter<CHANNEL_CREDIT>,
    /// Sorted by call, since calls of different priorities can overtake each other.
    pub arrived: VecDeque<Piece>,
}

/// What this rank keeps for one other member of the group.
pub(super) struct Pair {
    pub peer: Arc<Link>,
    pub channels: [PairChannel; FAR_CHANNELS],
    /// The peer's number for the group.
    pub group: u32,
    milestone: Milestone,
}

/// A piece that the peer must confirm before this rank goes much further.
///
/// [Staggered](super::pipelining) calls use the credit of all channels in turn. With credit as its only limit, a rank
/// could get more calls ahead than the ledger remembers, and a mismatch would go unnoticed.
#[derive(Default)]
struct Milestone {
    call: u64,
    channel: usize,
    /// What the channel had spent before it.
    spent: u64,
}

impl Milestone {
    const CALLS_APART: u64 = (CHANNEL_CREDIT / PIECE_OVERHEAD / 2) as u64;
}

impl Pair {
    /// `message` is given the peer's number for the group.
    pub fn control(&self, message: impl FnOnce(u32) -> Control) {
        self.peer.control(Priority::Critical, &message(self.group));
    }

    #[inline]
    pub fn may_send(&self, channel: usize) -> bool {
        self.peer.want_open() && self.channels[channel].credit.has_room()
    }

    /// Whether a piece may be sent on `channel` in a call between hosts.
    ///
    /// Such a call has many channels. If each could spend all its credit, a broadcast would pile that much up at a late
    /// rank, so each gets only its share of the link's window. A piece that `is_reply` to one of the peer's gets that
    /// or a piece more, since the peer is evidently not late.
    pub fn may_run_ahead(&self, channel: usize, is_reply: bool) -> bool {
        // The receiver refunds a quarter of the credit at a time, so less would never come back.
        let most = (self.peer.window() / FAR_CHANNELS).max(CHANNEL_CREDIT / 4);
        self.channels[channel].credit.outstanding() < most + if is_reply { most.max(FAR_PIECE) } else { 0 }
    }

    /// Whether the next piece, of a staggered call, is a new milestone. `None` if it must wait for the last to be used.
    pub fn pass_milestone(&mut self, call: u64, channel: usize) -> Option<bool> {
        let last = &self.milestone;
        if call < last.call + Milestone::CALLS_APART {
            return Some(false);
        }
        (last.call == 0 || self.channels[last.channel].credit.has_refunded(last.spent + 1)).then(|| {
            self.milestone = Milestone { call, channel, spent: self.channels[channel].credit.spend(0) };
            true
        })
    }

    /// Sends a piece on the first channel, if the lane takes it at once.
    #[inline(always)]
    pub fn try_send(&mut self, header: Header, bytes: &[u8], route: Option<Route>) -> bool {
        let is_sent = self.peer.try_send(header, bytes, route.into());
        self.channels[0].credit.spend(if is_sent { cost(bytes.len()) } else { 0 });
        is_sent
    }

    /// Spends a piece's credit. Returns its header, and the total that is refunded once the peer has used it.
    #[inline]
    pub fn spend(&mut self, id: PieceId, priority: Priority, bytes: usize) -> (Header, u64) {
        let credit = &mut self.channels[usize::from(id.channel)].credit;
        (PieceId { group: self.group, refunds: credit.take_share(), ..id }.header(priority), credit.spend(cost(bytes)))
    }
}

pub(super) struct Exchange {
    pub services: Arc<Services>,
    pub members: Arc<Members>,
    /// By rank. An entry is made when this rank first deals with that member.
    pairs: Vec<Option<Box<Pair>>>,
}

impl Exchange {
    pub fn new(services: Arc<Services>, members: Arc<Members>) -> Self {
        Self { services, pairs: members.nodes.iter().map(|_| None).collect(), members }
    }

    #[inline]
    pub fn pair(&mut self, rank: usize) -> &mut Pair {
        #[cold]
        fn new_pair(services: &Services, members: &Members, rank: usize) -> Box<Pair> {
            Box::new(Pair {
                peer: services.link(members.nodes[rank].index()).expect("plans name members").clone(),
                channels: Default::default(),
                group: members.id_at(rank),
                milestone: Milestone::default(),
            })
        }
        self.pairs[rank].get_or_insert_with(|| new_pair(&self.services, &self.members, rank))
    }

    #[inline]
    pub fn known(&self, rank: usize) -> Option<&Pair> {
        self.pairs[rank].as_deref()
    }

    pub fn known_ranks(&self) -> Vec<usize> {
        (0..self.pairs.len()).filter(|rank| self.known(*rank).is_some()).collect()
    }

    pub fn forget_all(&mut self) {
        self.pairs.fill_with(|| None);
    }

    #[inline]
    pub fn arrive(&mut self, from: usize, channel: usize, piece: Piece) {
        let PairChannel { credit, arrived } = &mut self.pair(from).channels[channel];
        if piece.refunds {
            credit.refund_share();
        }
        match arrived.back() {
            Some(last) if last.number > piece.number => {
                arrived.insert(arrived.partition_point(|earlier| earlier.number <= piece.number), piece);
            }
            _ => arrived.push_back(piece),
        }
    }

    /// Copies the body of the piece that has just arrived out of its lane, unless a fold has already used it.
    #[inline]
    pub fn keep(&mut self, from: usize, channel: usize, bytes: &[u8]) {
        let Some(Pair { peer, channels, .. }) = self.pairs[from].as_deref_mut() else { return };
        if let Some(piece) = channels[channel].arrived.iter_mut().rfind(|piece| piece.body.is_none()) {
            piece.keep(Body::Borrowed(bytes), peer).expect("only a body that was lost fails");
        }
    }

    /// The next piece from a rank.
    #[inline]
    pub fn front(&self, from: usize, channel: usize) -> Option<(&Link, &Piece)> {
        let pair = self.known(from)?;
        Some((&pair.peer, pair.channels[channel].arrived.front()?))
    }

    #[inline]
    pub fn take(&mut self, from: usize, channel: usize) -> Refund {
        let piece = self.pair(from).channels[channel].arrived.pop_front().expect("it has arrived");
        Refund::new(from, piece.sent, piece.confirm)
    }

    #[inline]
    pub fn settle(&mut self, channel: usize, owed: Refund) {
        let Pair { peer, channels, group, .. } = self.pair(owed.from);
        if let Some(refund) = channels[channel].credit.release(owed.cost, owed.confirm) {
            peer.send(
                Header::new(Kind::Taken, Priority::Critical, (*group).into(), refund, channel as u64),
                Body::EMPTY,
            );
        }
    }

    /// Throws away every piece that has arrived, which ends the senders' loans.
    pub fn discard(&mut self) {
        for (from, channel) in
            self.known_ranks().into_iter().flat_map(|from| (0..FAR_CHANNELS).map(move |each| (from, each)))
        {
            while self.front(from, channel).is_some() {
                let owed = self.take(from, channel);
                self.settle(channel, owed);
            }
        }
    }
}
