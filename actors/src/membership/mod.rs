//! Membership: forming the job, noticing deaths, and ending it. It has a thread and an endpoint of its
//! own, so a rank whose thread is blocked never looks dead.

mod actor;
mod agreeing;
mod beacon;
mod channel;
mod client;
mod clients;
mod clones;
mod exit_watch;
mod gather;
mod inquiry;
mod join;
mod lobby;
mod network;
mod outvoted;
mod reporting;
#[cfg(test)]
mod tests;
mod witness;

use std::collections::HashMap;
use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;

use actix::{Arbiter, AsyncContext, Context, Recipient};
pub(crate) use actor::{MembershipActor, MembershipNetwork, Received};
pub(crate) use agreeing::Entry;
#[cfg(feature = "simulation")]
pub(crate) use channel::{read_greeting, receive};
use conga_core::membership::forming;
use conga_core::selection::Costs;
use conga_core::wire::{Admission, Loss, Member, Profile, RankActivity, Round};
use conga_core::{Departure, Error, NodeId, Result};
use conga_transport::Settings;
use conga_transport::lanes::quic::endpoint;
pub(crate) use exit_watch::ExitWatch;
pub(crate) use inquiry::Inquiry;
pub(crate) use lobby::Lobby;
use network::Network;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
pub use witness::Witness;

use crate::trace::{Timeline, Tracer};

/// Answers an inquiry for the rank, given its number for a group and a call.
pub(crate) type Locator = Box<dyn Fn(u32, u64) -> Option<RankActivity> + Send>;

pub(crate) enum Command {
    /// Asks at which address a rank can be dialled. From then on, that rank is lost if it does not answer this one.
    Route(NodeId, oneshot::Sender<IpAddr>),
    /// Gives the actor the means to answer other ranks' inquiries about stalled calls.
    SetLocator(Locator),
    Inquire(Inquiry),
    Agree(Entry),
    /// A group, by its name and members, has taken in the ranks from this number on.
    Admit(NodeId, Vec<Member>, (String, Vec<(NodeId, u32)>), Box<Costs>),
    /// Announces a round of admissions to every rank.
    AdmissionRound(Round),
    /// Main has returned.
    Retire,
    /// Rank 0 tells everyone what it measured.
    Publish(Box<Costs>),
    Lost(Loss),
    /// From the [`Witness`] of the rank that has this exit watch.
    Witnessed(u128, Loss),
    /// A connection to this rank has ended in this way. It is lost, but it may be alive, or its proof still on the way.
    Check(NodeId, Departure),
    /// A dial to this rank was refused. It is lost unless it soon answers a ping.
    Suspect(NodeId),
    /// Recording the outvoted ranks may succeed now.
    Retry,
    Drained {
        wave: u64,
        quiet: bool,
    },
    /// Say goodbye, then drop the sender.
    Leave(Departure, oneshot::Sender<()>),
    /// Stop with no goodbye.
    Crash,
}

#[derive(Debug)]
pub(crate) enum Event {
    Admitted(NodeId, Arc<Member>),
    /// A client has come, and will call under this number.
    Client(NodeId),
    AdmissionBegun(Round),
    Lost(NodeId, Departure),
    /// A rank that was lost has been seen to end.
    Proven(NodeId),
    Costs(Box<Costs>),
    Drain(u64),
    /// Every rank has returned or died, and no message is on its way.
    Done,
}

/// What a rank knows once it is in the job.
#[derive(Clone)]
pub(crate) struct Joined {
    pub me: NodeId,
    pub members: Vec<Arc<Member>>,
    /// Set if the job was running already.
    pub admission: Option<Box<Admission>>,
    pub tracer: Option<Arc<Tracer>>,
    /// This process, if it is a client and so none of the members.
    pub client: Option<Member>,
}

/// What the membership actor listens on: sockets, and then their endpoints.
pub(crate) struct MembershipSockets<S = UdpSocket> {
    pub own: S,
    /// Rank 0's well-known port, or the one from which another rank dialled it, unless that is `own`.
    pub root: Option<S>,
    pub exit_watch: ExitWatch,
}

/// How any thread reaches the membership actor.
#[derive(Clone)]
pub(crate) struct Membership {
    me: NodeId,
    actor: Recipient<Command>,
    pub lobby: Arc<Lobby>,
    /// On a client, the number that each rank has given to this process.
    aliases: Arc<Mutex<HashMap<NodeId, NodeId>>>,
}

pub(crate) struct Thread(Arbiter);

impl Drop for Thread {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Membership {
    pub fn new(me: NodeId, actor: Recipient<Command>, lobby: Arc<Lobby>) -> Self {
        Self { me, actor, lobby, aliases: Arc::default() }
    }

    /// Returns once every rank has joined. A world of one may have no `sockets`.
    pub async fn start(
        settings: Settings,
        sockets: Option<MembershipSockets>,
        profile: Profile,
        events: mpsc::UnboundedSender<Event>,
    ) -> Result<(Self, Joined, Thread)> {
        let thread = Thread(Arbiter::try_new().map_err(|error| Error::system("start a thread", error))?);
        let (started, outcome) = oneshot::channel();
        thread.0.spawn_fn(move || {
            actix::spawn(async move { started.send(form(settings, sockets, profile, events).await) });
        });
        let (membership, joined) = outcome.await.map_err(|_| Error::startup("the membership thread ended"))??;
        Ok((membership, joined, thread))
    }

    pub fn command(&self, command: Command) {
        self.actor.do_send(command);
    }

    /// Gives the address at which a rank can be dialled, and that rank's number for this process. It never returns if
    /// the rank is lost first, since the caller's actor is told of that.
    pub async fn route(&self, id: NodeId) -> (IpAddr, NodeId) {
        let (answer, found) = oneshot::channel();
        self.command(Command::Route(id, answer));
        match found.await {
            Ok(address) => (address, self.aliases.lock().get(&id).copied().unwrap_or(self.me)),
            Err(_) => std::future::pending().await,
        }
    }
}

async fn form(
    settings: Settings,
    sockets: Option<MembershipSockets>,
    profile: Profile,
    events: mpsc::UnboundedSender<Event>,
) -> Result<(Membership, Joined)> {
    let timeline = settings.trace.as_deref().filter(|_| settings.is_root()).map(Timeline::create).transpose()?;
    let open = |socket| endpoint::open(socket, &settings.key);
    let open_all = |MembershipSockets { own, root, exit_watch }| {
        Ok(MembershipSockets { own: open(own)?, root: root.map(open).transpose()?, exit_watch })
    };
    let sockets = sockets.map(open_all).transpose();
    let mut sockets = sockets.map_err(|error: std::io::Error| Error::system("open a QUIC endpoint", error))?;
    let ((directory, channels), admission) =
        match sockets.as_ref().map(|sockets| sockets.root.as_ref().unwrap_or(&sockets.own)) {
            None => ((forming::directory(vec![profile], settings.trace.is_some()), Vec::new()), None),
            Some(endpoint) if settings.is_client => return client::connect(&settings, endpoint, profile, events).await,
            Some(endpoint) if settings.is_root() => (gather::gather(&settings, endpoint, profile).await?, None),
            Some(endpoint) => {
                let join::Welcomed { directory, admission, channel, dialler } =
                    join::join(&settings, endpoint, profile).await?;
                sockets.as_mut().expect("it has an endpoint").root = dialler;
                ((directory, vec![channel]), admission)
            }
        };
    let joined = Joined {
        me: admission.as_ref().map_or(NodeId(settings.rank as u32), |admission| admission.id),
        members: directory.members.into_iter().map(Arc::new).collect(),
        admission,
        tracer: directory.is_traced.then(Arc::default),
        client: None,
    };
    let (context, lobby) = (Context::new(), Arc::<Lobby>::default());
    let network = sockets.map(|sockets| -> Box<dyn MembershipNetwork> {
        Box::new(Network::start(&joined, sockets, settings.silence, channels, lobby.clone(), context.address()))
    });
    let actor = context.run(MembershipActor::new(&settings, &joined, network, timeline, events));
    Ok((Membership::new(joined.me, actor.recipient(), lobby), joined))
}
