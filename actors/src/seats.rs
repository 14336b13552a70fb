//! Every rank that the job has had, by number. The list only grows, and reading it takes no lock.

use std::sync::{Arc, OnceLock};

use conga_core::NodeId;
use conga_core::wire::Member;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Peer;

pub struct Seats {
    seats: boxcar::Vec<(Arc<Member>, OnceLock<Arc<Peer>>)>,
    /// Both the rank's thread and the one that grows a group may add the same member.
    adding: Mutex<()>,
    grown: Notify,
}

impl Seats {
    pub(crate) fn new(members: Vec<Arc<Member>>) -> Self {
        let seats = members.into_iter().map(|member| (member, OnceLock::new())).collect();
        Self { seats, adding: Mutex::default(), grown: Notify::new() }
    }

    pub fn count(&self) -> usize {
        self.seats.count()
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.seats.iter().map(|(_, (member, _))| &**member)
    }

    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> Option<&OnceLock<Arc<Peer>>> {
        // The vector panics at an index that it could never hold.
        (rank < conga_core::limits::RANKS).then(|| self.seats.get(rank))?.map(|(_, peer)| peer)
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.seats.iter().filter_map(|(_, (_, peer))| peer.get())
    }

    pub(crate) fn add(&self, id: NodeId, member: Arc<Member>) {
        let _adding = self.adding.lock();
        if id.index() == self.count() {
            self.seats.push((member, OnceLock::new()));
            self.grown.notify_waiters();
        }
    }

    /// A newcomer may call before this rank has heard of it.
    pub(crate) async fn until_taken(&self, id: NodeId) {
        loop {
            let grown = self.grown.notified();
            if id.index() < self.count() {
                return;
            }
            grown.await;
        }
    }
}

impl std::ops::Index<usize> for Seats {
    type Output = Member;

    fn index(&self, rank: usize) -> &Member {
        &self.seats[rank].0
    }
}
