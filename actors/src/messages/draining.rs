//! A rank that leaves a running job first has its peers stop sending, and finishes what they have sent.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use conga_core::wire::{Control, Priority};
use conga_core::{Departure, Error, NodeId};
use futures::future::join_all;

use super::{Messenger, Peer};

const PAUSE: Duration = Duration::from_millis(2);

impl Messenger {
    /// Makes this rank's pools choose other ranks' actors from now on. Its own actors can still reach each other.
    pub(crate) fn begin_draining(&self) {
        self.is_draining.store(true, SeqCst);
        if let Ok(own) = self.peer(self.id().index()) {
            own.is_draining.store(true, SeqCst);
        }
    }

    /// If this rank is draining, asks a peer to stop sending. It asks only once, and does not wait for the answer.
    pub(super) fn warn_if_draining(&self, peer: &Arc<Peer>) {
        if self.is_draining.load(SeqCst) && peer.id != self.id() && !peer.is_warned.swap(true, SeqCst) {
            drop(peer.request(Priority::Critical, |token| Control::StopSending { token }));
        }
    }

    /// Returns once no peer will send more, every handler has ended, and the replies have arrived.
    pub async fn drain(&self) {
        let mut hushed = self.hush().await;
        loop {
            while !self.is_idle() {
                // Otherwise a peer that has connected meanwhile could keep this rank busy for ever.
                self.known_peers().for_each(|peer| self.warn_if_draining(&peer));
                let pause = std::future::pending::<conga_core::Result<()>>();
                let _ = self.services.waits.limit(Some(PAUSE), pause, String::new).await;
            }
            self.settle().await;
            // Ask again. The request travels behind the replies, so its answer shows that they arrived. It also reaches
            // new peers.
            let again = self.hush().await;
            if again.is_subset(&hushed) && self.is_idle() {
                return;
            }
            hushed = again;
        }
    }

    fn is_idle(&self) -> bool {
        self.registry.mailboxes().iter().all(|mailbox| mailbox.count_letters() == 0 && !mailbox.has_wanted_handlers())
    }

    /// Asks every peer to stop sending, at each priority, and waits for the answers. Returns the peers that it asked.
    async fn hush(&self) -> BTreeSet<NodeId> {
        let peers: Vec<_> = self.known_peers().filter(|peer| peer.id != self.id()).collect();
        let ask = |peer: &Arc<Peer>, priority| {
            let (request, id) = (peer.request(priority, |token| Control::StopSending { token }), peer.id);
            let hushed = async { request?.await.map_err(|error| *error) };
            self.services.waits.watch(None, hushed, move || format!("draining the messages of {}", id.title()))
        };
        // A peer that is lost sends no more either.
        join_all(peers.iter().flat_map(|peer| Priority::ALL.map(|priority| ask(peer, priority)))).await;
        peers.iter().map(|peer| peer.id).collect()
    }

    pub(super) fn be_hushed(&self, peer: &Arc<Peer>, token: u64) {
        peer.is_draining.store(true, SeqCst);
        peer.outbox.lock().seal(&Error::RankLost { rank: peer.id.index(), how: Departure::Drained });
        let peer = peer.clone();
        self.helper.spawn(async move {
            peer.settle_all().await;
            peer.control(Priority::Critical, &Control::SendingStopped { token });
        });
    }
}
