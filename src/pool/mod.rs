//! One handle for the actors of a name, wherever they are now.

mod members;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use conga_transport::waits::now;
use futures::{Stream, StreamExt, stream};
use members::{Lease, Members};

use crate::message::data::hash_key;
use crate::remote::{ReplyTo, Untyped, reply};
use crate::{Accepts, Data, Error, Mesh, Message, Outgoing, Priority, Rank, Remote, RemoteActor, Result, Streamed};

/// How often an idempotent ask is sent again after an actor may have begun on it. There is a limit because the ask
/// itself may be what crashes the actors.
const REPEATS: usize = 2;

/// The actors of one name on all ranks, from [`Rank::pool`] or [`Client::pool`](crate::Client::pool). Each ask goes to
/// one of them. The pool follows restarts, deaths and newcomers by itself.
///
/// It is cheap to clone and works from any thread.
///
/// ```
/// use conga::prelude::*;
///
/// #[conga::message(reply = u64)]
/// struct Square(u64);
///
/// struct Worker;
///
/// #[conga::actor]
/// impl Worker {
///     fn square(&mut self, Square(number): Square) -> u64 {
///         number * number
///     }
/// }
///
/// conga::local(3, async |rank| {
///     if rank.id() > 0 {
///         return rank.spawn("worker", Worker).map(drop);
///     }
///     let workers: Pool<Worker> = rank.pool("worker");
///     assert_eq!(workers.ask(&Square(7)).await?, 49);
///     Ok(())
/// })?;
/// # Ok::<(), conga::Error>(())
/// ```
///
/// If the chosen actor or its rank goes, an ask is sent to another only if it is known not to have been handled, or if
/// the handle is [`idempotent`](Self::idempotent).
///
/// Until the pool has had an actor, a call waits for one, for as long as another rank is in its main. After that, a
/// call that finds none fails at once with [`Error::EmptyPool`].
pub struct Pool<A> {
    members: Arc<Members>,
    options: Options,
    actor: PhantomData<fn() -> A>,
}

#[derive(Clone, Copy)]
struct Options {
    key: Option<u64>,
    priority: Priority,
    deadline: Option<Duration>,
    is_cancellable: bool,
    is_idempotent: bool,
}

impl Options {
    /// Makes a deadline error name the handle's whole deadline, and not the part that was left for this attempt.
    fn restate(&self, error: Error) -> Error {
        match (error, self.deadline) {
            (Error::Deadline { what, .. }, Some(deadline)) => Error::Deadline { what, deadline },
            (error, _) => error,
        }
    }
}

impl Rank {
    /// The actors that have this name, on any rank, now and later. It connects to every rank.
    pub fn pool<A: RemoteActor>(&self, name: &str) -> Pool<A> {
        let options = Options {
            key: None,
            priority: Priority::Realtime,
            deadline: None,
            is_cancellable: false,
            is_idempotent: false,
        };
        Pool { members: Members::follow(self.node(), name, A::NAME), options, actor: PhantomData }
    }
}

/// An ask that has failed.
struct Failure {
    error: Error,
    /// No handler has seen the message, so it is safe to send again.
    is_unhandled: bool,
}

impl<A: RemoteActor> Pool<A> {
    fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut pool = self.clone();
        change(&mut pool.options);
        pool
    }

    /// The same pool, with asks going to the actor that `key` belongs to, in place of the one that has the fewest of
    /// this pool's asks outstanding. All ranks and clients choose alike. When an actor comes or goes, only its own keys
    /// move, and a restart moves none.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn by_key(&self, key: impl Hash) -> Self {
        let mut hasher = rkyv::hash::FxHasher64::default();
        hash_key(&key, &mut hasher);
        self.with(|options| options.key = Some(hasher.finish()))
    }

    /// The same pool, for messages that may be handled twice. An ask whose actor went while it might have been handling
    /// it is sent to another, up to twice. A stream is sent again only if none of its items has come.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn idempotent(&self) -> Self {
        self.with(|options| options.is_idempotent = true)
    }

    /// See [`Remote::cancellable`].
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn cancellable(&self) -> Self {
        self.with(|options| options.is_cancellable = true)
    }

    /// See [`Remote::with_priority`].
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_priority(&self, priority: Priority) -> Self {
        self.with(|options| options.priority = priority)
    }

    /// See [`Remote::with_deadline`]. It covers the wait for an actor, and every try.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        self.with(|options| options.deadline = Some(deadline))
    }

    /// Waits until the pool has at least `count` actors, and gives them in the order of their ranks. With 0 it waits
    /// only to have heard from every rank.
    ///
    /// It fails if too few ranks are left in their mains for that, unless the job [admits](crate::Config::admit) more.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn members(&self, count: usize) -> Result<Mesh<A>> {
        let actors = self.members.at_least(count, self.options.deadline).await?;
        Ok(actors.iter().map(|actor| self.configured(actor, self.options.deadline)).collect())
    }

    fn configured(&self, actor: &Untyped, deadline: Option<Duration>) -> Remote<A> {
        let mut actor = actor.clone().cast();
        actor.priority = self.options.priority;
        actor.is_cancellable = self.options.is_cancellable;
        actor.deadline = deadline;
        actor
    }

    /// Asks one of the actors, and waits for its reply. There is no `tell`, since a message could not be sent again
    /// once its call had returned.
    ///
    /// # Cancel safety
    /// As for [`Remote::ask`].
    pub async fn ask<O: Outgoing>(&self, message: &O) -> Result<ReplyTo<O>>
    where
        A: Accepts<O::Message>,
    {
        let mut attempts = Attempts::new(self);
        loop {
            let (lease, actor) = attempts.next().await?;
            let failure = match actor.send_ask(message) {
                Err(error) => Failure { error: *error, is_unhandled: true },
                Ok(mut request) => {
                    let timer = actor.peer.waits.timer(actor.deadline);
                    match reply::<O::Message>(&mut request, timer, actor.name()).await {
                        Ok(reply) => return reply.decode(),
                        Err(error) => Failure { error, is_unhandled: request.is_unhandled },
                    }
                }
            };
            attempts.retry_or_fail(&lease, failure)?;
        }
    }

    /// Asks one of the actors for a stream, as [`Remote::ask_stream`] does. It resolves once the first item or the end
    /// has come, since until then another actor may have to be tried.
    ///
    /// # Cancel safety
    /// Dropping the future or the stream cancels the ask.
    pub async fn ask_stream<O, T>(
        &self,
        message: &O,
    ) -> Result<impl Stream<Item = Result<T>> + Send + Unpin + use<A, O, T>>
    where
        O: Outgoing<Message: Message<Reply = Streamed<T>>>,
        T: Data + Send,
        A: Accepts<O::Message>,
    {
        let mut attempts = Attempts::new(self);
        loop {
            let (lease, actor) = attempts.next().await?;
            let failure = match actor.open_stream::<O, T>(message) {
                Err(error) => Failure { error: *error, is_unhandled: true },
                Ok(mut items) => match items.next().await {
                    Some(Err(error)) => Failure { error, is_unhandled: items.is_unhandled },
                    first => {
                        let (mut lease, options) = (Some(lease), self.options);
                        let rest = stream::poll_fn(move |context| {
                            let next = items.poll_next_unpin(context);
                            // A stream that has ended is no load, even if its reader keeps it.
                            if let std::task::Poll::Ready(None | Some(Err(_))) = next {
                                drop(lease.take());
                            }
                            next.map_err(|error| options.restate(error))
                        });
                        return Ok(stream::iter(first).chain(rest));
                    }
                },
            };
            attempts.retry_or_fail(&lease, failure)?;
        }
    }
}

/// The attempts of one call, which share its deadline and its limit on repeats.
struct Attempts<'a, A> {
    pool: &'a Pool<A>,
    began: Option<std::time::Instant>,
    repeats: usize,
}

impl<'a, A: RemoteActor> Attempts<'a, A> {
    fn new(pool: &'a Pool<A>) -> Self {
        Self { pool, began: pool.options.deadline.map(|_| now()), repeats: 0 }
    }

    fn time_left(&self) -> Option<Duration> {
        Some(self.pool.options.deadline?.saturating_sub(now() - self.began?))
    }

    async fn next(&self) -> Result<(Lease, Remote<A>)> {
        let lease = self.pool.members.choose(self.pool.options.key, self.time_left()).await;
        let lease = lease.map_err(|error| self.pool.options.restate(error))?;
        let actor = self.pool.configured(lease.actor(), self.time_left());
        Ok((lease, actor))
    }

    /// Returns `Ok` if the call should try another actor, and otherwise the error for its caller.
    fn retry_or_fail(&mut self, lease: &Lease, Failure { error, is_unhandled }: Failure) -> Result<()> {
        let Remote { peer, address, .. } = lease.actor();
        if matches!(error, Error::ActorStopped { .. } | Error::ActorPanicked { .. } | Error::RankLost { .. }) {
            self.pool.members.remove(lease.actor(), matches!(error, Error::RankLost { .. }));
            self.repeats += usize::from(!is_unhandled);
            if is_unhandled || (self.pool.options.is_idempotent && self.repeats <= REPEATS) {
                return Ok(());
            }
        }
        peer.note_reported(address, self.pool.options.priority, &error);
        Err(self.pool.options.restate(error))
    }
}

impl<A> Clone for Pool<A> {
    fn clone(&self) -> Self {
        Self { members: self.members.clone(), options: self.options, actor: PhantomData }
    }
}

impl<A> fmt::Debug for Pool<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.members.name()).finish()
    }
}
