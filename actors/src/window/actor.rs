//! The actor itself: it dials and serves links, and acts on the loss of a rank.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use actix::dev::channel::AddressReceiver;
use actix::prelude::*;
use conga_core::membership::TICKS;
use conga_core::{Departure, Error, NodeId};
use futures::future::{BoxFuture, FutureExt, LocalBoxFuture};
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::link::Link;
use super::opening::Owner;
use super::transport::{Dialler, Pipe};
use super::{pump, serve};
use crate::lanes::Listeners;
use crate::lanes::quic::endpoint;
use crate::{Node, membership, silence};

/// How long the thread polls its sockets after a request or a reply, since another usually follows.
const POLL_TIME: Duration = Duration::from_micros(100);
/// How long a target that dropped a handshake is given to finish dying.
const LAST_WORDS: Duration = Duration::from_millis(50);
/// How long a neighbour that is lost may keep its locks before their waiters fail.
const DYING_TIME: Duration = Duration::from_secs(1);
/// Between a refusal of a link's operations and the next attempt to dial it.
const REDIAL_TIME: Duration = Duration::from_millis(100);
/// What a rank's link to itself holds.
const LOOP_BYTES: usize = 256 << 10;

pub(super) enum Command {
    Dial(Arc<Link>),
    Spawn(BoxFuture<'static, ()>),
    Lost(NodeId, Departure),
}

/// A rank has dialled, and proved the key.
pub(crate) struct Accepted(pub NodeId, pub Pipe);

messages!(Command, Accepted);

/// Keeps the thread from sleeping between one request or reply and the next.
#[derive(Default)]
pub(super) struct Vigil(AtomicBool, Notify);

impl Vigil {
    pub fn stir(&self) {
        if !self.0.swap(true, Relaxed) {
            self.1.notify_one();
        }
    }

    async fn keep(self: Arc<Self>) {
        loop {
            self.1.notified().await;
            let mut since = Instant::now();
            while since.elapsed() < POLL_TIME {
                tokio::task::yield_now().await;
                // The application's threads come first.
                if self.0.swap(false, Relaxed) { since = Instant::now() } else { std::thread::yield_now() }
            }
        }
    }
}

/// Opens the stream to another rank's actor.
pub(crate) type Dial = Box<dyn Fn(NodeId) -> LocalBoxFuture<'static, std::io::Result<Pipe>>>;

pub(crate) struct WindowActor {
    node: Arc<Node>,
    dial: Rc<Dial>,
    vigil: Arc<Vigil>,
    /// The tasks that serve ranks beyond this host, which end if their rank is lost.
    serving: HashMap<NodeId, Vec<JoinHandle<()>>>,
    /// Links to lost ranks that may be alive, and so may still act on what was sent to them.
    unproven: HashMap<NodeId, Arc<Link>>,
}

impl Actor for WindowActor {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        // No user code ever blocks this thread.
        actix::spawn(self.node.waits.clone().run());
    }
}

impl WindowActor {
    pub fn run(node: Arc<Node>, listeners: Listeners, mailbox: AddressReceiver<Self>) {
        let (context, vigil) = (Context::with_receiver(mailbox), Arc::<Vigil>::default());
        let actor = context.address();
        if node.member(node.id()).crowding == 1 {
            actix::spawn(vigil.clone().keep());
        }
        let dialler = Rc::new(Dialler::listen(node.clone(), listeners, actor, vigil.clone()));
        let dial: Dial = Box::new(move |to| {
            let dialler = dialler.clone();
            async move { dialler.dial(to).await }.boxed_local()
        });
        context.run(Self { node, dial: dial.into(), vigil, serving: HashMap::new(), unproven: HashMap::new() });
    }

    /// On this thread, with no listeners.
    #[cfg(feature = "simulation")]
    pub fn simulate(node: &Arc<Node>, dial: Dial) -> Addr<Self> {
        let actor = Self {
            node: node.clone(),
            dial: dial.into(),
            vigil: Arc::default(),
            serving: HashMap::new(),
            unproven: HashMap::new(),
        };
        node.windows.actor.get_or_init(|| actor.start()).clone()
    }

    /// It is called again if the rank is later seen to end.
    fn lose(&mut self, id: NodeId, how: Departure, context: &mut Context<Self>) {
        if !self.node.windows.table.lock().lost.contains_key(&id) {
            self.give_up(id, &how, context);
        }
        if matches!(how, Departure::Left | Departure::Failed(_) | Departure::Died)
            && let Some(link) = self.unproven.remove(&id)
        {
            link.release_kept();
        }
    }

    fn give_up(&mut self, id: NodeId, how: &Departure, context: &mut Context<Self>) {
        let windows = &self.node.windows;
        let mut table = windows.table.lock();
        table.lost.insert(id, how.clone());
        table.forget(Owner::Pair(id));
        let link = table.links.remove(&id);
        drop(table);
        match self.serving.remove(&id) {
            // It reaches the windows only through those tasks, so it can do no harm even if it resumes.
            Some(tasks) => {
                tasks.iter().for_each(JoinHandle::abort);
                windows.reap(id);
            }
            // If its process has ended, the end of its link proves that first.
            None => drop(context.run_later(DYING_TIME, move |actor, _| actor.node.windows.condemn(id))),
        }
        if let Some(link) = link {
            windows.cut(&link, &Error::RankLost { rank: id.index(), how: how.clone() });
            self.unproven.insert(id, link);
        }
        windows.close_without(id);
    }
}

/// Fails if the target is not seen to be lost, and yet does not answer. Its actor never waits for user code, so it can
/// only be that it cannot accept the link, or that the path is blocked.
async fn dial_in_time(node: &Node, dial: &Dial, to: NodeId) -> io::Result<Pipe> {
    tokio::select! {
        biased;
        dialled = dial(to) => dialled,
        () = silence::ticks(node.settings.silence, 2 * TICKS) => {
            Err(io::Error::other("it lives but accepts no link; is it out of descriptors, or behind a firewall?"))
        }
    }
}

/// Dials until the link opens or its target is gone. Any other failure refuses only the operations so far.
async fn open(node: &Node, dial: &Dial, link: &Arc<Link>) -> io::Result<Pipe> {
    let mut was_dropped = false;
    loop {
        let error = match dial_in_time(node, dial, link.to).await {
            Ok(pipe) => return Ok(pipe),
            Err(error) => error,
        };
        if error.kind() == ErrorKind::ConnectionRefused || error.get_ref().is_some_and(is_from_quic) {
            return Err(error);
        }
        // A target that died during the handshake refuses the next attempt.
        let is_dropped =
            matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
        if is_dropped && !std::mem::replace(&mut was_dropped, true) {
            tokio::time::sleep(LAST_WORDS).await;
            continue;
        }
        let error = Error::system(&format!("reach the windows of rank {}", link.to.0), error);
        link.refuse(&error, |window| node.windows.record_loss(window, error.clone()));
        was_dropped = false;
        tokio::time::sleep(REDIAL_TIME).await;
        link.work(false).await;
    }
}

fn is_from_quic(error: &(dyn std::error::Error + Send + Sync + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    causes.any(|cause| cause.is::<quinn::ConnectionError>())
}

/// Drives a link until it is cut. If it ends first, the membership actor finds out why, and that verdict cuts it.
async fn carry(node: Arc<Node>, link: Arc<Link>, dialled: std::io::Result<Pipe>, vigil: Option<Arc<Vigil>>) {
    let driven = async { pump::drive(&node, &link, dialled?, vigil.as_deref()).await };
    let Err(error) = tokio::select! {
        biased;
        ended = driven => ended,
        () = link.until_cut() => return,
    };
    let how = endpoint::departure_by(&error);
    if link.to == node.id() {
        node.windows.cut(&link, &Error::RankLost { rank: link.to.index(), how });
    } else {
        node.membership.command(membership::Command::Check(link.to, how));
    }
}

impl Handler<Command> for WindowActor {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Spawn(task) => drop(actix::spawn(task)),
            Command::Lost(id, how) => self.lose(id, how, context),
            Command::Dial(link) => {
                let (node, vigil) = (self.node.clone(), self.vigil.clone());
                let dialled = if link.to == node.id() {
                    let (ours, theirs) = tokio::io::duplex(LOOP_BYTES);
                    context.notify(Accepted(link.to, Pipe::new(theirs, true)));
                    std::future::ready(Ok(Pipe::new(ours, true))).boxed_local()
                } else {
                    let (node, dial, link) = (node.clone(), self.dial.clone(), link.clone());
                    async move { open(&node, &dial, &link).await }.boxed_local()
                };
                actix::spawn(async move {
                    let dialled = tokio::select! {
                        biased;
                        dialled = dialled => dialled,
                        () = link.until_cut() => return,
                    };
                    match dialled.as_ref().ok().and_then(|pipe| pipe.courier.clone()) {
                        Some(courier) => link.courier.get_or_init(|| courier).spawn(Box::pin(carry(
                            node,
                            link.clone(),
                            dialled,
                            None,
                        ))),
                        None => carry(node, link, dialled, Some(vigil)).await,
                    }
                });
            }
        }
    }
}

impl Handler<Accepted> for WindowActor {
    type Result = ();

    fn handle(&mut self, Accepted(origin, mut pipe): Accepted, _: &mut Context<Self>) {
        if self.node.windows.table.lock().lost.contains_key(&origin) {
            return;
        }
        let (node, vigil, is_near) = (self.node.clone(), self.vigil.clone(), pipe.is_near);
        let task = actix::spawn(async move {
            // An origin that gave up while it dialled holds no lock through this link, but may through the next.
            let Ok(first @ 1..) = pipe.read.read_u64_le().await else { return };
            let Err(error) = serve::run(&node, origin, pipe, first, &vigil).await;
            tracing::debug!(origin = origin.0, %error, "a window link ended");
            if is_near && error.kind() == ErrorKind::InvalidData {
                node.windows.condemn(origin);
            } else {
                node.windows.reap(origin);
            }
        });
        if !is_near {
            let tasks = self.serving.entry(origin).or_default();
            tasks.retain(|task| !task.is_finished());
            tasks.push(task);
        }
    }
}
