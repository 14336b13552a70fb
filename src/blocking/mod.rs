//! The same calls for plain threads. They block, so they can borrow their buffers.
//!
//! They fail on the rank's own thread, whose actors they might wait for: in a handler, under `#[conga::main]` or in
//! [`local`](crate::local). `From` makes a blocking handle of an async one, and `as_async` leads back.
//!
//! ```
//! use conga::ReduceOp::Sum;
//!
//! let rank = conga::blocking::Rank::start()?;
//! let mut gradients = [1.5f32, 2.5];
//! rank.world().all_reduce(&mut gradients, Sum)?;
//! rank.shutdown()?;
//! # Ok::<(), conga::Error>(())
//! ```

mod group;

use actix::Addr;
use conga_actors::Node;
pub use group::Group;

use crate::{Accepts, Config, Error, Message, Outgoing, RemoteActor, Result};

/// Makes a call and waits for it, unless that would block the rank's own actors.
fn wait<T, F: Future<Output = Result<T>>>(node: &Node, call: impl FnOnce() -> F) -> Result<T> {
    if node.is_on_own_thread() {
        return Err(Error::invalid("a blocking call on the rank's own thread might never end: await the async one"));
    }
    conga_transport::while_blocking(|| futures::executor::block_on(call()))
}

/// A blocking [`Rank`](crate::Rank).
#[derive(Clone, Debug)]
pub struct Rank(crate::Rank);

impl From<crate::Rank> for Rank {
    fn from(rank: crate::Rank) -> Self {
        Self(rank)
    }
}

impl Rank {
    /// See [`Rank::start`](crate::Rank::start).
    pub fn start() -> Result<Self> {
        futures::executor::block_on(crate::Rank::start()).map(Self)
    }

    /// See [`Config::start`].
    pub fn start_with(config: Config) -> Result<Self> {
        futures::executor::block_on(config.start()).map(Self)
    }

    /// The async handle, whose other methods need no runtime either.
    pub fn as_async(&self) -> &crate::Rank {
        &self.0
    }

    /// See [`Rank::id`](crate::Rank::id).
    pub fn id(&self) -> usize {
        self.0.id()
    }

    /// See [`Rank::size`](crate::Rank::size).
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// See [`Rank::world`](crate::Rank::world).
    pub fn world(&self) -> Group {
        self.0.world().clone().into()
    }

    /// See [`Rank::spawn`](crate::Rank::spawn).
    pub fn spawn<A: RemoteActor + Send>(&self, name: &str, actor: A) -> Result<Addr<A>> {
        self.0.spawn(name, actor)
    }

    /// See [`Rank::lookup`](crate::Rank::lookup).
    pub fn lookup<A: RemoteActor>(&self, rank: usize, name: &str) -> Result<Remote<A>> {
        wait(self.0.node(), || self.0.lookup(rank, name)).map(Remote)
    }

    /// See [`Rank::shutdown`](crate::Rank::shutdown).
    pub fn shutdown(&self) -> Result<()> {
        wait(self.0.node(), || self.0.shutdown())
    }
}

/// A blocking [`Remote`](crate::Remote).
pub struct Remote<A>(crate::Remote<A>);

impl<A> From<crate::Remote<A>> for Remote<A> {
    fn from(remote: crate::Remote<A>) -> Self {
        Self(remote)
    }
}

impl<A> Clone for Remote<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A> std::fmt::Debug for Remote<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<A> Remote<A> {
    /// The async handle, which can be sent in a message.
    pub fn as_async(&self) -> &crate::Remote<A> {
        &self.0
    }

    /// See [`Remote::tell`](crate::Remote::tell).
    pub fn tell<O: Outgoing>(&self, message: &O) -> Result<()>
    where
        A: Accepts<O::Message>,
    {
        wait(&self.0.node, || self.0.tell(message))
    }

    /// See [`Remote::ask`](crate::Remote::ask).
    pub fn ask<O: Outgoing>(&self, message: &O) -> Result<<O::Message as Message>::Reply>
    where
        A: Accepts<O::Message>,
    {
        wait(&self.0.node, || self.0.ask(message))
    }

    /// See [`Remote::flush`](crate::Remote::flush).
    pub fn flush(&self) -> Result<()> {
        wait(&self.0.node, || self.0.flush())
    }
}
