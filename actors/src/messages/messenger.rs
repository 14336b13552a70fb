//! A rank's messaging as a whole, and the scheduler: the actor that sees to idle flows and lost peers.

use std::any::Any;
use std::borrow::Cow;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use actix::prelude::*;
use conga_core::credit::Credit;
use conga_core::wire::{Control, Header, Kind, Priority};
use conga_core::{Error, NodeId, Result};
use conga_transport::{Body, Link, Payload};
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::deadlock::follow_search;
use super::flow::CreditPool;
use super::inbound::deliver;
use super::{Answer, Peer, Registry};
use crate::services::{News, PeerEvent, Services};

const TICK: Duration = Duration::from_secs(1);

pub struct Messenger {
    pub registry: Registry,
    /// The rank's own thread.
    pub arbiter: ArbiterHandle,
    /// A thread that no handler blocks.
    pub helper: ArbiterHandle,
    /// The rank's `Node`, which is needed to decode actor references in a message. Its type is erased, since it depends
    /// on this module.
    pub(crate) owner: Weak<dyn Any + Send + Sync>,
    pub(super) services: Arc<Services>,
    pub(super) credit_pool: CreditPool,
    pub(super) this: Weak<Self>,
    /// By rank, up to the highest that has been used.
    peers: boxcar::Vec<OnceLock<Arc<Peer>>>,
    clients: Mutex<FxHashMap<NodeId, Arc<Peer>>>,
    /// On a client, the peer by which it sends to its own actors.
    own_client: OnceLock<Arc<Peer>>,
    sealed: OnceLock<Error>,
    pub(super) is_draining: AtomicBool,
    is_shut_down: watch::Sender<bool>,
    /// Each actor's own thread holds a receiver.
    threads: watch::Sender<()>,
}

impl Messenger {
    pub(crate) fn start(
        services: Arc<Services>,
        arbiter: ArbiterHandle,
        owner: Weak<impl Any + Send + Sync>,
    ) -> (Arc<Self>, Recipient<News>) {
        let messenger = Arc::new_cyclic(|this| Self {
            registry: Registry::new(services.id().index()),
            arbiter,
            helper: Arbiter::current(),
            owner,
            credit_pool: CreditPool::new(&services.settings),
            services,
            this: this.clone(),
            peers: boxcar::Vec::new(),
            clients: Mutex::default(),
            own_client: OnceLock::new(),
            sealed: OnceLock::new(),
            is_draining: AtomicBool::new(false),
            is_shut_down: watch::Sender::new(false),
            threads: watch::Sender::new(()),
        });
        (messenger.clone(), Scheduler(messenger).start().recipient())
    }

    pub(super) fn id(&self) -> NodeId {
        self.services.id()
    }

    pub fn peer(&self, rank: usize) -> Result<&Arc<Peer>> {
        let link = self.services.link(rank)?;
        let slot = loop {
            match self.peers.get(rank) {
                Some(slot) => break slot,
                None if link.id.is_client() => break &self.own_client,
                None => self.peers.push(OnceLock::new()),
            };
        };
        let peer = slot.get_or_init(|| Arc::new(Peer::new(link, self)));
        // Sealing and shutdown reach only the peers that existed by then.
        if let Some(error) = self.sealed.get() {
            peer.outbox.lock().seal(error);
        }
        if let Err(error) = self.services.check_running() {
            peer.close(&error);
        }
        Ok(peer)
    }

    #[inline(always)]
    fn peer_of(&self, link: &Arc<Link>) -> Cow<'_, Arc<Peer>> {
        match self.peers.get(link.id.index()).and_then(OnceLock::get) {
            Some(known) => Cow::Borrowed(known),
            None => self.find_peer(link),
        }
    }

    #[inline(never)]
    fn find_peer(&self, link: &Arc<Link>) -> Cow<'_, Arc<Peer>> {
        if link.id <= NodeId::CLIENT {
            return Cow::Borrowed(self.peer(link.id.index()).expect("it has a link"));
        }
        Cow::Owned(self.clients.lock().entry(link.id).or_insert_with(|| Arc::new(Peer::new(link, self))).clone())
    }

    pub(super) fn known_peers(&self) -> impl Iterator<Item = Arc<Peer>> {
        let clients: Vec<_> = self.clients.lock().values().cloned().collect();
        self.peers.iter().filter_map(|(_, peer)| peer.get()).chain(self.own_client.get()).cloned().chain(clients)
    }

    /// Gives a guard for an actor's own thread to hold. The rank's shutdown waits until it is dropped.
    pub fn note_thread(&self) -> impl Send + use<> {
        self.threads.subscribe()
    }

    pub(crate) async fn until_threads_end(&self) {
        let ended = self.threads.closed().map(Ok);
        let _ = self.services.waits.watch(None, ended, || "ending the actors' own threads".to_string()).await;
    }

    pub async fn until_shut_down(&self) {
        let _ = self.is_shut_down.subscribe().wait_for(|is_shut_down| *is_shut_down).await;
    }

    /// An error means that the peer broke the protocol.
    #[inline(always)]
    pub(crate) fn receive(&self, from: &Arc<Link>, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        let peer = &*self.peer_of(from);
        match header.kind {
            Kind::Reply | Kind::Item => {
                peer.took_reply(header.len as usize);
                let reply = Payload::of(body).map(|(reply, kind)| {
                    let charge = reply.held().map(|bytes| Box::new(from.memory.queues.charge(kind, bytes.len())));
                    (reply, charge)
                });
                let mut outbox = peer.outbox.lock();
                match reply {
                    Ok((item, charge)) if header.kind == Kind::Item => outbox.add_item(header.token, item, charge),
                    Ok((reply, charge)) => outbox.resolve(header.token, Ok(Answer::Reply(reply, charge))),
                    Err(lost) => outbox.resolve(header.token, Err(Box::new((*lost).into()))),
                }
            }
            Kind::ItemCredit | Kind::Cancel => match peer.inbound.demand(header.token) {
                Some(demand) if header.kind == Kind::Cancel => demand.cancel(),
                Some(demand) => demand.refund(header.tag),
                None => {}
            },
            Kind::Credit => {
                let priority = Priority::from_repr(header.token as u8).ok_or_else(|| Error::malformed("a priority"))?;
                let credit = Credit { read: header.tag as usize, widened: header.token as isize >> 8 };
                peer.outbox.lock().refund((header.target, priority), credit);
            }
            Kind::Flushed => peer.outbox.lock().flushed((header.target, header.priority), header.tag, header.token),
            Kind::ReplyCredit => peer.inbound.replies_taken(header.tag),
            _ => deliver(self, peer, header, body)?,
        }
        Ok(())
    }

    pub(crate) fn control(&self, from: &Arc<Link>, priority: Priority, message: Control) {
        let peer = &*self.peer_of(from);
        match message {
            Control::Lookup { token, name, patience } => {
                // Warn the peer before answering, so that it sends nothing to the actor that it finds.
                self.warn_if_draining(peer);
                self.registry.lookup(peer, token, name, patience);
            }
            Control::StopSending { token } => self.be_hushed(peer, token),
            Control::SendingStopped { token } => peer.outbox.lock().resolve(token, Ok(Answer::Flushed)),
            Control::Found { token, actor } => {
                peer.outbox.lock().resolve(token, Ok(Answer::Found(actor.map(Box::new))))
            }
            Control::Refused { actor, token, fingerprint, why, is_unopened } => {
                peer.outbox.lock().refuse((actor, priority), token, fingerprint, why, is_unopened);
            }
            Control::Gone { actor, why } => peer.outbox.lock().stop((actor, priority), why),
            Control::Search(search) => follow_search(self, peer, priority, search),
            Control::Deadlock { actor, cycle } => {
                peer.outbox.lock().fail_waiting((actor, priority), Error::Deadlock { cycle });
            }
            Control::Monitor { actor, token, wanted } => self.registry.monitor(actor, peer, token, wanted),
            Control::Exited { token, why } => peer.outbox.lock().resolve(token, Ok(Answer::Exited(why.into()))),
            other => unreachable!("{other:?} is another protocol's"),
        }
    }

    /// How many of the user's messages this rank has sent.
    pub(crate) fn count_sent(&self) -> u64 {
        self.known_peers().map(|peer| peer.outbox.lock().messages).sum()
    }

    /// Waits until everything that this rank has sent is handled or refused.
    pub(crate) async fn settle(&self) {
        join_all(self.known_peers().map(async |peer| peer.settle_all().await)).await;
    }

    pub(crate) fn take_any_loss(&self) -> Option<Error> {
        self.known_peers().find_map(|peer| peer.outbox.lock().take_any_loss())
    }

    /// The job is about to end, so a message that was taken now might never be handled.
    pub(crate) fn seal(&self) {
        let error = self.sealed.get_or_init(|| Error::ShutDown { rank: self.id().index() });
        self.known_peers().for_each(|peer| peer.outbox.lock().seal(error));
    }

    pub(crate) fn close_peers(&self, error: &Error) {
        self.known_peers().for_each(|peer| peer.close(error));
    }

    pub(crate) fn stop_actors(&self) {
        self.registry.close_all();
        self.is_shut_down.send_replace(true);
    }

    pub(crate) fn census(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let of_peers = |count: fn(&Peer) -> usize| self.known_peers().map(|peer| count(&peer)).sum();
        let tables = [
            ("requests", of_peers(|peer| peer.outbox.lock().count_requests())),
            ("outgoing flows", of_peers(|peer| peer.outbox.lock().count_flows())),
            ("incoming flows", of_peers(|peer| peer.inbound.count_flows())),
            ("cancellable asks", of_peers(|peer| peer.inbound.count_demands())),
            ("clients", self.clients.lock().len() + self.services.peers.count_clients()),
        ];
        tables.into_iter().chain(self.registry.census())
    }
}

struct Scheduler(Arc<Messenger>);

impl Actor for Scheduler {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(TICK, |Self(messenger), _| {
            messenger.known_peers().for_each(|peer| peer.outbox.lock().tick())
        });
    }
}

impl Handler<News> for Scheduler {
    type Result = ();

    fn handle(&mut self, News(link, event): News, _: &mut Context<Self>) {
        if let PeerEvent::Lost(how) = event {
            self.0.peer_of(&link).close(&Error::RankLost { rank: link.id.index(), how });
            self.0.registry.lose(link.id);
            self.0.clients.lock().remove(&link.id);
        }
    }
}
