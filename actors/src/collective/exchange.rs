//! The pieces that a group's member swaps with each other member, and their credit.
//!
//! Pieces on one channel are used in the order in which they were sent, so one running total of their
//! cost both returns credit and tells a lender which of its loans have ended.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use conga_core::limits::{CHANNEL_CREDIT, CHANNELS, PIECE_OVERHEAD};
use conga_core::wire::{Form, Header, Kind, PieceId, Priority};
use conga_core::{Error, Result, Signature};
use rustc_hash::FxHashMap;

use crate::lanes::Body;
use crate::{Node, Peer};

pub(super) struct Piece {
    pub number: u64,
    pub call: Signature,
    pub form: Form,
    pub confirm: bool,
    pub body: Bytes,
}

impl Piece {
    pub fn loan<T: bytemuck::Pod>(&self) -> Result<T> {
        bytemuck::try_pod_read_unaligned(&self.body).map_err(|_| Error::malformed("a loan has the wrong length"))
    }

    pub fn due(&self, from: usize) -> Due {
        Due { from, cost: self.body.len().max(PIECE_OVERHEAD) as u64, confirm: self.confirm }
    }
}

/// What is owed to a sender once its piece has been used.
#[derive(Clone, Copy)]
pub(super) struct Due {
    from: usize,
    cost: u64,
    confirm: bool,
}

#[derive(Default)]
pub(super) struct Way {
    sent: u64,
    pub taken: u64,
    owed: u64,
    /// Sorted by call, since calls of different priorities can overtake each other.
    pub arrived: VecDeque<Piece>,
}

pub(super) struct Pair {
    pub peer: Arc<Peer>,
    pub ways: [Way; CHANNELS],
    /// The peer has been told that calls from this one on are revoked.
    pub told: u64,
}

impl Pair {
    #[inline]
    pub fn may_send(&self, channel: usize) -> bool {
        let way = &self.ways[channel];
        self.peer.want_link() && way.sent.saturating_sub(way.taken) < CHANNEL_CREDIT as u64
    }

    /// Returns the total that `taken` must reach, if the peer is to confirm this piece.
    #[inline]
    pub fn send(&mut self, mut id: PieceId, priority: Priority, mut body: Body<'_>) -> Option<u64> {
        let way = &mut self.ways[usize::from(id.channel)];
        way.sent += body.len().max(PIECE_OVERHEAD) as u64;
        self.peer.drive(|outbox| {
            if !outbox.try_write(id.header(priority), &mut body) {
                // The call must not end while its data is queued: the user may then block the thread.
                id.confirm = true;
                outbox.send(id.header(priority), body);
            }
        });
        id.confirm.then_some(way.sent)
    }

    #[inline]
    pub fn has_taken(&self, channel: usize, total: u64) -> bool {
        self.ways[channel].taken >= total
    }
}

pub(super) struct Exchange {
    pub node: Weak<Node>,
    pub group: u32,
    pub pairs: FxHashMap<usize, Pair>,
}

impl Exchange {
    #[inline]
    pub fn pair(&mut self, rank: usize) -> &mut Pair {
        self.pairs.entry(rank).or_insert_with(|| {
            let node = self.node.upgrade().expect("a group is used only through its node");
            Pair {
                peer: node.peer(rank).expect("plans name members").clone(),
                ways: Default::default(),
                told: u64::MAX,
            }
        })
    }

    #[inline]
    pub fn arrive(&mut self, from: usize, channel: usize, piece: Piece) {
        let arrived = &mut self.pair(from).ways[channel].arrived;
        match arrived.back() {
            Some(last) if last.number > piece.number => {
                arrived.insert(arrived.partition_point(|earlier| earlier.number <= piece.number), piece);
            }
            _ => arrived.push_back(piece),
        }
    }

    #[inline]
    pub fn settle(&mut self, channel: usize, due: Due) {
        let group = self.group.into();
        let Pair { peer, ways, .. } = self.pair(due.from);
        let owed = &mut ways[channel].owed;
        *owed += due.cost;
        if due.confirm || *owed >= CHANNEL_CREDIT as u64 / 4 {
            peer.send(
                Header::new(Kind::Taken, Priority::Critical, group, std::mem::take(owed), channel as u64),
                Body::EMPTY,
            );
        }
    }

    /// Throws away every piece that has arrived, which ends the senders' loans.
    pub fn discard(&mut self) {
        let mut dues = Vec::new();
        for (from, pair) in &mut self.pairs {
            for (channel, way) in pair.ways.iter_mut().enumerate() {
                dues.extend(way.arrived.drain(..).map(|piece| (channel, piece.due(*from))));
            }
        }
        dues.into_iter().for_each(|(channel, due)| self.settle(channel, due));
    }
}
