//! A rank's protocols, and the routing of frames to them.

use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use actix::{ArbiterHandle, Recipient};
use conga_core::wire::{Control, Header, Kind, Priority, decode};
use conga_core::{Departure, Error, NodeId, Result};
use conga_transport::{Body, Link, Place, Receiver};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::collective::{Event, Groups};
use crate::membership::Command;
use crate::messages::{Messenger, Peer};
use crate::publishing::Publisher;
use crate::services::{News, Services};
use crate::tagged::Transfers;
use crate::window::Windows;

pub struct Node {
    pub services: Arc<Services>,
    pub messenger: Arc<Messenger>,
    pub groups: Arc<Groups>,
    pub transfers: Arc<Transfers>,
    pub windows: Arc<Windows>,
    /// The protocols' actors. The scheduler must come first, because it alone is told about clients.
    pub(crate) actors: [Recipient<News>; 4],
    /// Set once the rank has begun to drain. It then leaves as soon as its main returns.
    pub(crate) is_draining: watch::Sender<bool>,
    publisher: Mutex<Publisher>,
    thread: ThreadId,
}

/// Where users' actors run.
pub(crate) struct OwnThread(ArbiterHandle, ThreadId);

impl OwnThread {
    pub fn current() -> Self {
        Self(actix::Arbiter::current(), std::thread::current().id())
    }
}

impl Node {
    /// Call it on the helper thread. A newcomer's world is the group that it `joined`.
    pub(crate) fn start(
        services: Arc<Services>,
        joined: Option<(String, Vec<(NodeId, u32)>)>,
        OwnThread(arbiter, thread): OwnThread,
    ) -> Arc<Self> {
        let node = Arc::new_cyclic(|node: &Weak<Self>| {
            let (messenger, scheduler) = Messenger::start(services.clone(), arbiter, node.clone());
            let ended = node.clone();
            let end_group = move |group| {
                if let Some(node) = ended.upgrade() {
                    node.windows.end_group(group);
                    node.transfers.end_group(group);
                }
            };
            let (groups, collective) = Groups::start(services.clone(), joined, Box::new(end_group));
            let (transfers, transfer) = Transfers::start(services.clone(), groups.clone());
            let (windows, window) = Windows::start(services.clone(), groups.clone());
            let (actors, publisher) = ([scheduler, window, collective, transfer], Mutex::default());
            Self {
                services,
                messenger,
                groups,
                transfers,
                windows,
                actors,
                is_draining: watch::Sender::new(false),
                publisher,
                thread,
            }
        });
        conga_transport::lanes::local::open(&node, node.clone());
        node
    }

    /// `None` once the rank has shut down and every handle to it is gone.
    pub fn of(peer: &Peer) -> Option<Arc<Self>> {
        peer.messenger()?.owner.upgrade()?.downcast().ok()
    }

    pub fn peer(&self, rank: usize) -> Result<&Arc<Peer>> {
        self.messenger.peer(rank)
    }

    #[inline]
    pub fn is_on_own_thread(&self) -> bool {
        // Asking `std` each time takes two locked instructions.
        thread_local!(static THREAD: ThreadId = std::thread::current().id());
        THREAD.with(|current| *current == self.thread)
    }

    pub(crate) fn publish_metrics(&self) {
        self.publisher.lock().publish(self);
    }

    /// The name of each table and its number of entries, by which tests find leaks. Histories of a fixed length are
    /// left out.
    pub fn census(&self) -> Vec<(&'static str, usize)> {
        let mut tables = vec![("timers", self.waits.count()), ("groups", self.groups.count())];
        tables.extend(self.messenger.census());
        tables.extend(self.transfers.census());
        tables.extend(self.windows.census());
        tables
    }

    #[inline(never)]
    fn deliver_message(&self, from: &Arc<Link>, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        self.messenger.receive(from, header, body)
    }

    #[inline(never)]
    fn dispatch(&self, from: &Arc<Link>, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        let body = body.take();
        Ok(match header.kind {
            Kind::Piece => Event::piece(from, header, body)
                .map(|(id, event, in_lane)| self.groups.deliver_with(id, from, event, in_lane)),
            Kind::Taken => Event::taken(header).map(|(id, event)| self.groups.deliver(id, from, event)),
            Kind::ClearToSend | Kind::Chunk | Kind::Finish => self.transfers.receive(from, header, body),
            Kind::WindowRequests | Kind::WindowReplies => self.windows.receive(from, header, body),
            Kind::Relay => self.devices.relayed(from, header, body),
            Kind::Control => decode(&body.arrive().map_err(Error::from)?.0)
                .map(|message| self.control(from, header.priority, message)),
            _ => Ok(()),
        }?)
    }

    fn control(&self, from: &Arc<Link>, priority: Priority, message: Control) {
        tracing::trace!(from = from.id.0, ?message);
        match message {
            Control::Probe { group, number, call } => self.groups.deliver(group, from, Event::Probe(number, call)),
            Control::EntryProbe { group, number } => self.groups.deliver(group, from, Event::EntryProbe(number)),
            Control::Present { group, number } => self.groups.deliver(group, from, Event::Present(number)),
            Control::NoGroup { group, call, cause } => self.groups.dropped_by(from, group, call, cause),
            Control::Revoke { group, number, cause } => {
                self.groups.deliver(group, from, Event::Revoke(number, cause.into()))
            }
            Control::Unmap { allocation } => self.devices.unmap(from, allocation),
            Control::Unmapped { allocation } => self.devices.unmapped(from.id, allocation),
            Control::Withdraw { send } => self.transfers.withdrawn(from, send),
            Control::Awaiting => self.transfers.awaited(from),
            Control::Left { sends } => self.transfers.left(from, sends),
            Control::Tally { unreceived } => self.transfers.tallied(from, unreceived),
            message => self.messenger.control(from, priority, message),
        }
    }

    /// Has the other ranks stop sending, and waits until this one's actors have finished their work.
    pub fn drain(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send + use<> {
        self.is_draining.send_replace(true);
        self.messenger.begin_draining();
        let node = self.clone();
        let drained = async move {
            node.messenger.drain().await;
            Ok(())
        };
        let describe = || "draining this rank's actors (CONGA_LINGER)".to_string();
        let (node, drained) = (self.clone(), self.waits.watch(Some(self.settings.linger), drained, describe));
        // A rank whose main has returned leaves as soon as it can, and its timers end then.
        async move {
            tokio::select! {
                drained = drained => drained,
                () = node.messenger.until_shut_down() => Ok(()),
            }
        }
    }

    /// Stops the rank at once and with no goodbye, as if its process had been killed. Only tests use it.
    pub fn crash(&self) {
        self.shut_down();
        self.membership.command(Command::Crash);
    }

    /// Gives up on `rank` with no proof of its end. Only tests use it.
    pub fn give_up_for_test(&self, rank: NodeId) {
        self.give_up_on(rank, Departure::Silent(self.settings.silence.unwrap_or_default()));
    }

    pub(crate) fn shut_down(&self) {
        self.worker.exclusively(|| {
            let error = self.transport.shut_down();
            self.messenger.close_peers(error);
            self.windows.stop(error);
            self.devices.stop(|| {
                self.groups.shut_down(error);
                self.transfers.shut_down(error);
            });
            self.messenger.stop_actors();
        });
        self.memory.accounts.forget_policy();
    }
}

impl Receiver for Node {
    fn receive(&self, from: &Arc<Link>, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        match header.kind {
            Kind::Tell
            | Kind::Ask
            | Kind::Flush
            | Kind::Flushed
            | Kind::CreditRequest
            | Kind::Reply
            | Kind::Item
            | Kind::ItemCredit
            | Kind::Cancel
            | Kind::Credit
            | Kind::ReplyCredit => self.deliver_message(from, header, body),
            Kind::ReadyToSend => self.transfers.offered(from, header, body),
            _ => self.dispatch(from, header, body),
        }
    }

    fn place(&self, from: &Link, header: &Header, write: &mut dyn FnMut(Place<'_>)) {
        match header.kind {
            Kind::Piece => self.groups.place(from, header, write),
            Kind::Chunk => self.transfers.place(from, header, write),
            _ => {}
        }
    }
}

impl Deref for Node {
    type Target = Services;

    #[inline]
    fn deref(&self) -> &Services {
        &self.services
    }
}
