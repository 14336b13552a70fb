//! Membership: forming the job, noticing deaths, and ending it. It has a thread and an endpoint of its
//! own, so a rank whose thread is blocked never looks dead.

mod actor;
mod agreeing;
mod channel;
mod inquiry;
mod join;
mod pauses;
mod roster;

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Weak;

use actix::{Actor, Addr, Arbiter};
use actor::{MembershipActor, Opened};
pub(crate) use agreeing::Entry;
use conga_core::agreement::Agreements;
use conga_core::selection::Costs;
use conga_core::wire::{Directory, Profile};
use conga_core::{Departure, Error, NodeId, Result};
pub(crate) use inquiry::Inquiry;
use roster::Roster;
use tokio::sync::{mpsc, oneshot};

use crate::lanes::quic::endpoint::{self, Purpose};
use crate::{Node, Settings};

pub(crate) enum Command {
    Watch(NodeId),
    /// The rank, now that it exists. Its window actor is told of losses, and inquiries are answered for it.
    Represent(Weak<Node>),
    Inquire(Inquiry),
    Agree(Entry),
    /// Main has returned.
    Retire,
    /// Rank 0 tells everyone what it measured.
    Publish(Box<Costs>),
    Lost(NodeId, Departure),
    Drained {
        wave: u64,
        quiet: bool,
    },
    /// Say goodbye, then drop the sender.
    Leave(Departure, oneshot::Sender<()>),
}

#[derive(Debug)]
pub(crate) enum Event {
    Lost(NodeId, Departure),
    Costs(Box<Costs>),
    Drain(u64),
    /// Every rank has returned or died, and no message is on its way.
    Done,
}

/// How any thread reaches the membership actor.
pub(crate) struct Watcher(Addr<MembershipActor>);

impl Watcher {
    pub fn watch(&self, id: NodeId) {
        self.0.do_send(Command::Watch(id));
    }

    pub fn agree(&self, entry: Entry) {
        self.0.do_send(Command::Agree(entry));
    }

    pub fn inquire(&self, inquiry: Inquiry) {
        self.0.do_send(Command::Inquire(inquiry));
    }
}

struct Thread(Arbiter);

impl Drop for Thread {
    fn drop(&mut self) {
        self.0.stop();
    }
}

pub(crate) struct Membership {
    actor: Addr<MembershipActor>,
    _thread: Thread,
}

impl Membership {
    /// Returns once every rank has joined. `network` holds this rank's socket and the root's address.
    pub async fn start(
        settings: Settings,
        network: Option<(UdpSocket, SocketAddr)>,
        profile: Profile,
        events: mpsc::UnboundedSender<Event>,
    ) -> Result<(Self, Directory)> {
        let thread = Thread(Arbiter::try_new().map_err(|error| Error::system("start a thread", error))?);
        let (started, outcome) = oneshot::channel();
        thread.0.spawn_fn(move || {
            actix::spawn(async move { started.send(form(settings, network, profile, events).await) });
        });
        let (actor, directory) = outcome.await.map_err(|_| Error::startup("the membership thread ended"))??;
        Ok((Self { actor, _thread: thread }, directory))
    }

    pub fn watcher(&self) -> Watcher {
        Watcher(self.actor.clone())
    }

    pub fn command(&self, command: Command) {
        self.actor.do_send(command);
    }
}

async fn form(
    settings: Settings,
    network: Option<(UdpSocket, SocketAddr)>,
    profile: Profile,
    events: mpsc::UnboundedSender<Event>,
) -> Result<(Addr<MembershipActor>, Directory)> {
    let (endpoint, (directory, channels)) = match network {
        None => (None, (join::directory(vec![profile]), Vec::new())),
        Some((socket, root)) => {
            let endpoint = endpoint::open(socket, &settings.key, &Purpose::Liveness { silence: settings.silence })
                .map_err(|error| Error::system("open a QUIC endpoint", error))?;
            let joined = match settings.rank {
                0 => join::gather(&settings, &endpoint, profile).await,
                _ => join::join(&settings, &endpoint, root, profile).await,
            };
            if let (Err(error), 1..) = (&joined, settings.rank) {
                endpoint::close(&endpoint, &Departure::Failed(error.to_string())).await;
            }
            (Some(endpoint), joined?)
        }
    };
    let actor = MembershipActor {
        me: NodeId(settings.rank as u32),
        directory: directory.clone(),
        endpoint,
        silence: settings.silence,
        events,
        roster: Roster::new(settings.size),
        outboxes: HashMap::new(),
        connections: Vec::new(),
        last_report: None,
        losses: Vec::new(),
        node: Weak::new(),
        inquiries: HashMap::new(),
        agreements: Agreements::new(NodeId(settings.rank as u32)),
        voters: HashMap::new(),
        pauses: pauses::Pauses::default(),
    };
    let actor = actor.start();
    channels.into_iter().for_each(|(id, channel)| actor.do_send(Opened(id, channel, None)));
    Ok((actor, directory))
}
