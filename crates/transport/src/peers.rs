//! Every rank that the job has had, by number. The list only grows, and reading it takes no lock. Clients come
//! and go, and have a table of their own.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use conga_core::NodeId;
use conga_core::selection::Lane;
use conga_core::wire::Member;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Link;

pub struct PeerTable {
    entries: boxcar::Vec<(Arc<Member>, OnceLock<Arc<Link>>)>,
    /// Both the helper thread and the one that grows a group may add the same member.
    adding: Mutex<()>,
    grown: Notify,
    /// On a client, this describes the client itself. On a rank, it is what the rank assumes of every client.
    client: Member,
    /// A client's link to itself.
    own_link: Option<OnceLock<Arc<Link>>>,
    clients: Mutex<Clients>,
}

#[derive(Default)]
struct Clients {
    links: HashMap<NodeId, Arc<Link>>,
    /// The highest number so far. Clients' numbers only rise.
    newest: Option<NodeId>,
}

impl PeerTable {
    /// `client` is this process, if it is one.
    pub(crate) fn new(members: Vec<Arc<Member>>, client: Option<Member>) -> Self {
        let entries = members.into_iter().map(|member| (member, OnceLock::new())).collect();
        let any_client = || Member { lanes: Lane::bits(&Lane::OF_CLIENTS), host: u32::MAX, ..Member::default() };
        let (own_link, client) = (client.as_ref().map(|_| OnceLock::new()), client.unwrap_or_else(any_client));
        Self { entries, adding: Mutex::default(), grown: Notify::new(), client, own_link, clients: Mutex::default() }
    }

    pub fn count(&self) -> usize {
        self.entries.count()
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.entries.iter().map(|(_, (member, _))| &**member)
    }

    #[inline]
    pub(crate) fn link(&self, rank: usize) -> Option<&OnceLock<Arc<Link>>> {
        // The vector panics at an index that it could never hold.
        match rank < conga_core::limits::RANKS {
            true => self.entries.get(rank).map(|(_, link)| link),
            false => self.own_link.as_ref().filter(|_| rank == NodeId::CLIENT.index()),
        }
    }

    pub(crate) fn add_client(&self, link: Arc<Link>) {
        let mut clients = self.clients.lock();
        clients.newest = Some(link.id);
        clients.links.insert(link.id, link);
        self.grown.notify_waiters();
    }

    pub fn remove_client(&self, id: NodeId) {
        self.clients.lock().links.remove(&id);
    }

    pub(crate) fn client(&self, id: NodeId) -> Option<Arc<Link>> {
        self.clients.lock().links.get(&id).cloned()
    }

    /// The links to ranks and to clients.
    pub fn all_links(&self) -> impl Iterator<Item = Arc<Link>> {
        let clients: Vec<_> = self.clients.lock().links.values().cloned().collect();
        self.links().chain(self.own_link.as_ref().and_then(OnceLock::get)).cloned().chain(clients)
    }

    pub fn count_clients(&self) -> usize {
        self.clients.lock().links.len()
    }

    /// The links to ranks.
    pub fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.entries.iter().filter_map(|(_, (_, link))| link.get())
    }

    pub fn add(&self, id: NodeId, member: Arc<Member>) {
        let _adding = self.adding.lock();
        if id.index() == self.count() {
            self.entries.push((member, OnceLock::new()));
            self.grown.notify_waiters();
        }
    }

    /// Waits until this peer is in the table. A newcomer or a client may connect before this rank has heard of it.
    pub async fn until_known(&self, id: NodeId) {
        loop {
            let grown = self.grown.notified();
            if id.index() < self.count() || (id.is_client() && Some(id) <= self.clients.lock().newest) {
                return;
            }
            grown.await;
        }
    }
}

impl std::ops::Index<usize> for PeerTable {
    type Output = Member;

    fn index(&self, rank: usize) -> &Member {
        if rank >= NodeId::CLIENT.index() { &self.client } else { &self.entries[rank].0 }
    }
}
