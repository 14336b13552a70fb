//! A rank's actors by name and by id, and the look-ups that wait for a name.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use conga_core::wire::{Control, Found, LookupWait, Priority, Refusal};
use conga_core::{Error, NodeId, Result, limits};
use dashmap::{DashMap, Entry};
use parking_lot::Mutex;

use super::{Mailbox, Messenger, Peer};

/// How many panics' texts are kept, for messages that arrive after their actor has gone.
const REMEMBERED_PANICS: usize = 256;

#[derive(Default)]
struct Lookups {
    /// By the name, the rank that waits for it, and the token.
    waiting: BTreeMap<(String, NodeId, u64), (Arc<Peer>, LookupWait)>,
    has_main_returned: bool,
}

fn answer(peer: &Peer, token: u64, mailbox: Option<&Mailbox>) {
    let actor = mailbox.map(|mailbox| Found { id: mailbox.id, type_name: mailbox.type_name.into() });
    peer.control(Priority::Critical, &Control::Found { token, actor });
}

pub struct Registry {
    rank: usize,
    by_name: DashMap<Arc<str>, Arc<Mailbox>>,
    by_id: DashMap<u64, Arc<Mailbox>>,
    lookups: Mutex<Lookups>,
    panics: Mutex<VecDeque<(u64, Refusal)>>,
}

impl Registry {
    pub(crate) fn new(rank: usize) -> Self {
        Self {
            rank,
            by_name: DashMap::new(),
            by_id: DashMap::new(),
            lookups: Mutex::default(),
            panics: Mutex::default(),
        }
    }

    pub fn register(messenger: &Messenger, name: &str, type_name: &'static str) -> Result<Arc<Mailbox>> {
        messenger.services.check_running()?;
        limits::check("bytes in an actor's name", limits::NAME_BYTES, name.len())?;
        let registry = &messenger.registry;
        let mailbox = Mailbox::new(conga_transport::random() as u64, name, type_name, messenger);
        let mut lookups = registry.lookups.lock();
        match registry.by_name.entry(mailbox.name.clone()) {
            Entry::Occupied(_) => return Err(Error::NameTaken { rank: registry.rank, actor: name.into() }),
            Entry::Vacant(entry) => drop(entry.insert(mailbox.clone())),
        }
        registry.by_id.insert(mailbox.id, mailbox.clone());
        let of_name = (name.to_string(), NodeId(0), 0)..=(name.to_string(), NodeId(u32::MAX), u64::MAX);
        for ((.., token), (peer, _)) in lookups.waiting.extract_if(of_name, |_, _| true) {
            answer(&peer, token, Some(&mailbox));
        }
        tracing::debug!(rank = registry.rank, name, type_name, "registered an actor");
        Ok(mailbox)
    }

    /// Registers an actor that is reached only through references. Errors call it by its type.
    pub fn register_unnamed(messenger: &Messenger, type_name: &'static str) -> Result<Arc<Mailbox>> {
        messenger
            .services
            .check_running()
            .map(|()| Self::register_as(messenger, conga_transport::random() as u64, type_name))
    }

    /// Registers an actor under a given id. Conga's own actors have ids that every rank knows.
    pub fn register_as(messenger: &Messenger, id: u64, type_name: &'static str) -> Arc<Mailbox> {
        let mailbox = Mailbox::new(id, type_name, type_name, messenger);
        messenger.registry.by_id.insert(id, mailbox.clone());
        mailbox
    }

    /// Passes the name of an actor that is ending to a new one.
    pub fn succeed(messenger: &Messenger, ended: &Mailbox) -> Option<Arc<Mailbox>> {
        let id = conga_transport::random() as u64;
        let mailbox = Mailbox::new(id, &ended.name, ended.type_name, messenger);
        let mut named = messenger.registry.by_name.get_mut(&ended.name).filter(|named| named.id == ended.id)?;
        messenger.registry.by_id.insert(id, mailbox.clone());
        *named = mailbox.clone();
        Some(mailbox)
    }

    pub fn named(&self, name: &str) -> Option<Found> {
        self.by_name.get(name).map(|mailbox| Found { id: mailbox.id, type_name: mailbox.type_name.into() })
    }

    pub(crate) fn monitor(&self, actor: u64, peer: &Arc<Peer>, token: u64, wanted: bool) {
        let wanted = wanted && peer.lost.get().is_none();
        let fate =
            self.mailbox(actor).map_or_else(|| Some(self.fate(actor)), |mailbox| mailbox.monitor(peer, token, wanted));
        if let Some(why) = fate.filter(|_| wanted) {
            peer.control(Priority::Critical, &Control::Exited { token, why });
        }
    }

    /// Answers a peer's look-up, now or when the name is registered. With no `patience`, it cancels the look-up.
    pub(crate) fn lookup(&self, peer: &Arc<Peer>, token: u64, name: String, patience: Option<LookupWait>) {
        let Lookups { waiting, has_main_returned } = &mut *self.lookups.lock();
        let Some(patience) = patience.filter(|_| peer.lost.get().is_none()) else {
            return drop(waiting.remove(&(name, peer.id, token)));
        };
        let waits =
            patience == LookupWait::Endless || (patience == LookupWait::UntilMainReturns && !*has_main_returned);
        match self.by_name.get(name.as_str()).map(|entry| entry.clone()) {
            None if waits => drop(waiting.insert((name, peer.id, token), (peer.clone(), patience))),
            mailbox => answer(peer, token, mailbox.as_deref()),
        }
    }

    /// Drops the look-ups and monitors of a rank that is gone.
    pub(crate) fn lose(&self, rank: NodeId) {
        self.lookups.lock().waiting.retain(|(_, asker, _), _| *asker != rank);
        self.mailboxes().iter().for_each(|mailbox| mailbox.drop_monitors_of(rank));
    }

    pub fn mailboxes(&self) -> Vec<Arc<Mailbox>> {
        self.by_id.iter().map(|entry| entry.clone()).collect()
    }

    pub fn mailbox(&self, id: u64) -> Option<Arc<Mailbox>> {
        self.by_id.get(&id).map(|entry| entry.clone())
    }

    /// Why an actor that is no longer here went.
    pub(super) fn fate(&self, id: u64) -> Refusal {
        self.panics.lock().iter().find(|(actor, _)| *actor == id).map_or(Refusal::Stopped, |(_, fate)| fate.clone())
    }

    pub(super) fn free_name(&self, mailbox: &Mailbox, fate: Refusal) {
        tracing::debug!(rank = self.rank, name = &*mailbox.name, ?fate, "an actor stopped");
        if fate != Refusal::Stopped {
            let mut panics = self.panics.lock();
            panics.push_front((mailbox.id, fate));
            panics.truncate(REMEMBERED_PANICS);
        }
        self.by_name.remove_if(&mailbox.name, |_, named| named.id == mailbox.id);
    }

    pub(super) fn forget(&self, id: u64) {
        self.by_id.remove(&id);
    }

    pub(crate) fn census(&self) -> [(&'static str, usize); 6] {
        let mailboxes = self.mailboxes();
        [
            ("actors", self.by_id.len()),
            ("names", self.by_name.len()),
            ("look-ups", self.lookups.lock().waiting.len()),
            ("monitors", mailboxes.iter().map(|mailbox| mailbox.count_monitors()).sum()),
            ("letters", mailboxes.iter().map(|mailbox| mailbox.count_letters()).sum()),
            ("async handlers", mailboxes.iter().map(|mailbox| mailbox.count_handlers()).sum()),
        ]
    }

    pub(crate) fn seal(&self) {
        let mut lookups = self.lookups.lock();
        lookups.has_main_returned = true;
        for ((.., token), (peer, _)) in
            lookups.waiting.extract_if(.., |_, (_, patience)| *patience != LookupWait::Endless)
        {
            answer(&peer, token, None);
        }
    }

    pub(crate) fn close_all(&self) {
        self.seal();
        self.lookups.lock().waiting.clear();
        self.mailboxes().iter().for_each(|mailbox| mailbox.close(Refusal::Stopped));
    }
}
