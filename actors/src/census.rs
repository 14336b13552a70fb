//! How much a rank's own tables hold, by which tests tell that they follow what is alive.

use crate::{Node, Peer};

impl Node {
    /// Each table's name and entries. Histories of a fixed length are left out.
    pub fn census(&self) -> Vec<(&'static str, usize)> {
        let of_peers = |count: fn(&Peer) -> usize| self.known_peers().map(|peer| count(peer)).sum();
        let mut tables = vec![
            ("timers", self.waits.count()),
            ("groups", self.groups.count()),
            ("requests", of_peers(|peer| peer.outbox.lock().count_requests())),
            ("outgoing flows", of_peers(|peer| peer.outbox.lock().count_flows())),
            ("incoming flows", of_peers(|peer| peer.inbound.count_flows())),
        ];
        tables.extend(self.registry.census());
        tables.extend(self.transfers.census());
        tables.extend(self.windows.census());
        tables
    }
}
