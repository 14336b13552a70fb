//! One rank of a job.

use std::fmt;
use std::sync::{Arc, Mutex};

use actix::{Addr, Context};
use conga_actors::Node;
use conga_actors::messages::Registry;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared};

#[cfg(feature = "cuda")]
use crate::Device;
use crate::local_job::LocalJob;
use crate::memory::{Accounts, Domain};
use crate::message::hosting;
use crate::message::inbox::Inbox;
use crate::remote::Untyped;
use crate::{Element, Error, Group, Remote, RemoteActor, Result, SharedBuffer, Traffic};

/// A handle to one rank: an actix system on a thread of its own. It is cheap to clone and works from any thread.
#[derive(Clone)]
pub struct Rank {
    world: Group,
    /// Set if the rank runs until [`shutdown`](Self::shutdown), and not until a function returns.
    lifetime: Option<Arc<Lifetime>>,
    pub(crate) local_job: Option<Arc<LocalJob>>,
}

/// Keeps a background rank running until it is ended or dropped.
pub(crate) struct Lifetime {
    pub alive: Mutex<Option<oneshot::Sender<()>>>,
    pub ended: Shared<BoxFuture<'static, Result<()>>>,
}

impl Lifetime {
    fn end(&self) -> Shared<BoxFuture<'static, Result<()>>> {
        if let Ok(mut alive) = self.alive.lock() {
            *alive = None;
        }
        self.ended.clone()
    }
}

impl Rank {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { world: Group::world(node), lifetime: None, local_job: None }
    }

    pub(crate) fn with_lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime: Some(Arc::new(lifetime)), ..self }
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        self.world.node()
    }

    /// This rank's number in the job, from 0. It never changes, and no other process gets it.
    pub fn id(&self) -> usize {
        self.node().id().index()
    }

    /// How many ranks the job has had: those that started it and those that joined since, lost or not.
    pub fn size(&self) -> usize {
        self.node().size()
    }

    /// Whether this process [joined](crate::Config::join) a job that was running already.
    pub fn is_newcomer(&self) -> bool {
        self.node().settings.is_newcomer
    }

    /// Where a new process can [connect](crate::Config::connect) to this rank, or ask it to let it
    /// [join](crate::Config::join). `None` in a world of one that was given no root and key.
    pub fn address(&self) -> Option<String> {
        let own = &self.node().peers[self.id()];
        let all = own.addresses.iter().map(|ip| std::net::SocketAddr::new(*ip, own.membership_port).to_string());
        Some(all.collect::<Vec<_>>().join(",")).filter(|all| !all.is_empty())
    }

    /// What this rank has sent and received so far, for each peer, lane and priority that has been used.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.node().traffic()
    }

    /// This rank's number among those on its host.
    pub fn local_id(&self) -> usize {
        self.node().local_rank()
    }

    /// The group of the ranks that started the job. For a newcomer, it is the group that it joined, or
    /// itself alone if the job [admits](crate::Config::admit) newcomers as they come.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// Starts an actor on this rank's thread, or on [its own](macro@crate::actor), under a name that any rank can
    /// look up. It runs until it stops itself, panics, or the job ends; then the name is free again.
    pub fn spawn<A: RemoteActor + Send>(&self, name: &str, actor: A) -> Result<Addr<A>> {
        self.spawn_with(name, |_| actor)
    }

    /// As [`spawn`](Self::spawn), but makes the actor on its thread, so it need not be `Send`.
    pub fn spawn_with<A, F>(&self, name: &str, create: F) -> Result<Addr<A>>
    where
        A: RemoteActor,
        F: FnOnce(&mut Context<A>) -> A + Send + 'static,
    {
        let inbox = Inbox::new(Registry::register(&self.node().messenger, name, A::NAME)?, true);
        hosting::start(self.node(), inbox, create)
    }

    /// Names an actor that is already running, in any arbiter. Its handlers go on running there.
    ///
    /// If it panics, callers get the panic's text only from sync handlers and `ResponseFuture`s.
    pub fn register<A: RemoteActor>(&self, name: &str, actor: &Addr<A>) -> Result<()> {
        if A::BORROWS_ACROSS_AWAITS {
            return Err(Error::invalid(hosting::NOT_HOSTED));
        }
        actor.do_send(Inbox::new(Registry::register(&self.node().messenger, name, A::NAME)?, false));
        Ok(())
    }

    /// Finds an actor on any rank, this one included. It waits for the name to appear, until that rank
    /// returns from main or dies.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn lookup<A: RemoteActor>(&self, rank: usize, name: &str) -> Result<Remote<A>> {
        Untyped::lookup(self.node(), rank, name, A::NAME).await.map(Remote::cast)
    }

    /// A buffer of `len` zeros in shared memory, which ranks on this host reduce without a copy.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.alloc_in(&self.node().memory.user, len)
    }

    /// As [`alloc`](Self::alloc), but charged to `domain`.
    pub fn alloc_in<T: Element>(&self, domain: &Domain, len: usize) -> Result<SharedBuffer<T>> {
        SharedBuffer::zeroed(&self.node().memory, domain, len)
    }

    /// What this rank's memory is used for, and domains of your own.
    pub fn memory(&self) -> &Accounts {
        &self.node().memory.accounts
    }

    /// This rank's GPU: the one that `CONGA_GPU` names, or else its local rank modulo the number of GPUs.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    #[cfg(feature = "cuda")]
    pub async fn device(&self) -> Result<Device> {
        Device::open(self.node(), None).await
    }

    /// As [`device`](Self::device), for the GPU with this ordinal.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    #[cfg(feature = "cuda")]
    pub async fn device_at(&self, ordinal: usize) -> Result<Device> {
        Device::open(self.node(), Some(ordinal)).await
    }

    /// Prepares this rank to leave a job that goes on, with no message lost. The other ranks and clients send it no
    /// more, and pools turn to other actors. It resolves once its actors have finished all that was sent, streams
    /// included.
    ///
    /// Returning from main, or [`shutdown`](Self::shutdown), then leaves at once instead of waiting for the job's end.
    /// A rank that is already waiting there may drain too.
    ///
    /// The others see [`Departure::Drained`](crate::Departure::Drained), and groups that have this rank fail as for any
    /// loss. If it has made tagged sends, it still waits for their receivers to return from main.
    ///
    /// It fails if the work takes longer than `CONGA_LINGER`, as it would if a handler awaited it.
    ///
    /// # Cancel safety
    /// If the future is dropped, the rank drains when it leaves.
    pub fn drain(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.node().drain()
    }

    /// Leaves every group, serves until all ranks have done so and every message is handled, and stops
    /// the rank's thread. Fails if a tell was lost or taken back, and no call has said so.
    ///
    /// Under `#[conga::main]` or [`local`](crate::local), returning does this, and calling it is an error.
    ///
    /// # Cancel safety
    /// The shutdown begins with the call, and goes on if the future is dropped.
    pub fn shutdown(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let ended = self.lifetime.as_ref().map(|lifetime| lifetime.end());
        async { ended.ok_or_else(|| Error::invalid("this rank shuts down when its main function returns"))?.await }
    }
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rank").field("id", &self.id()).field("size", &self.size()).finish()
    }
}
