//! The actor itself: it dials and serves links, and acts on the loss of a rank.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use actix::dev::channel::AddressReceiver;
use actix::prelude::*;
use conga_core::{Departure, Error, NodeId};
use futures::future::{BoxFuture, FutureExt, LocalBoxFuture};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::link::Link;
use super::transport::{Dialler, Pipe};
use super::{pump, serve};
use crate::Node;
use crate::lanes::Listeners;
use crate::lanes::quic::endpoint;

/// How long the thread polls its sockets after a request or a reply, since another usually follows.
const POLL_TIME: Duration = Duration::from_micros(100);
/// How long the end of a link waits for the membership actor, which knows the cause.
const LAST_WORDS: Duration = Duration::from_millis(50);
/// How long a neighbour that is lost may keep its locks before their waiters fail.
const DYING_TIME: Duration = Duration::from_secs(1);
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
    dial: Dial,
    vigil: Arc<Vigil>,
    /// The tasks that serve ranks beyond this host, which end if their rank is lost.
    serving: HashMap<NodeId, JoinHandle<()>>,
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
        let dial = Box::new(move |to| {
            let dialler = dialler.clone();
            async move { dialler.dial(to).await }.boxed_local()
        });
        context.run(Self { node, dial, vigil, serving: HashMap::new() });
    }

    /// On this thread, with no listeners.
    #[cfg(feature = "simulation")]
    pub fn simulate(node: &Arc<Node>, dial: Dial) -> Addr<Self> {
        let actor = Self { node: node.clone(), dial, vigil: Arc::default(), serving: HashMap::new() };
        node.windows.actor.get_or_init(|| actor.start()).clone()
    }

    fn lose(&mut self, id: NodeId, how: Departure, context: &mut Context<Self>) {
        let windows = &self.node.windows;
        windows.table.lock().lost.insert(id, how.clone());
        match self.serving.remove(&id) {
            // It reaches the windows only through that task, so it can do no harm even if it resumes.
            Some(task) => {
                task.abort();
                windows.reap(id);
            }
            // If its process has ended, the end of its link proves that first.
            None => drop(context.run_later(DYING_TIME, move |actor, _| actor.node.windows.condemn(id))),
        }
        windows.cut(&windows.link(id), &Error::RankLost { rank: id.index(), how });
        windows.close_without(id);
    }
}

/// Drives a link until it is cut, and cuts it if it ends.
async fn carry(node: Arc<Node>, link: Arc<Link>, dialled: std::io::Result<Pipe>, vigil: Option<Arc<Vigil>>) {
    let driven = async { pump::drive(&node, &link, dialled?, vigil.as_deref()).await };
    let Err(error) = tokio::select! {
        biased;
        ended = driven => ended,
        () = link.until_cut() => return,
    };
    let how = endpoint::departure_by(&error);
    tokio::time::sleep(LAST_WORDS).await;
    node.windows.cut(&link, &Error::RankLost { rank: link.to.index(), how });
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
                    (self.dial)(link.to)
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

    fn handle(&mut self, Accepted(origin, pipe): Accepted, _: &mut Context<Self>) {
        if self.node.windows.table.lock().lost.contains_key(&origin) {
            return;
        }
        let (node, vigil, is_near) = (self.node.clone(), self.vigil.clone(), pipe.is_near);
        let task = actix::spawn(async move {
            let Err(error) = serve::run(&node, origin, pipe, &vigil).await;
            tracing::debug!(origin = origin.0, %error, "a window link ended");
            if is_near && error.kind() == std::io::ErrorKind::InvalidData {
                node.windows.condemn(origin);
            } else {
                node.windows.reap(origin);
            }
        });
        if !is_near {
            self.serving.insert(origin, task);
        }
    }
}
