//! One handle for many actors.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use conga_actors::messages::Admission;
use conga_core::outbox::MessageType;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, TryFutureExt, TryStreamExt};

use super::branches::Branches;
use super::relay::{Recipient, Relay};
use crate::message::encode::archive;
use crate::remote::{Untyped, refuse_stream};
use crate::{Accepts, Error, Message, Priority, Remote, Result};

/// Actors of one type on any ranks, from [`Group::spawn_on_all`](crate::Group::spawn_on_all),
/// [`Group::lookup_all`](crate::Group::lookup_all) or `collect`. It is cheap to clone.
///
/// It derefs to their [`Remote`]s, so `mesh[2].ask(…)` asks one.
pub struct Mesh<A>(Arc<[Remote<A>]>);

impl<A> Mesh<A> {
    /// The actors at these indices, in that order.
    pub fn subset(&self, places: impl IntoIterator<Item = usize>) -> Result<Self> {
        let missing = |place| Error::invalid(format!("there is no actor {place} among the mesh's {}", self.len()));
        places.into_iter().map(|place| self.get(place).cloned().ok_or_else(|| missing(place))).collect()
    }

    /// See [`Remote::with_priority`].
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_priority(&self, priority: Priority) -> Self {
        self.iter().map(|actor| actor.with_priority(priority)).collect()
    }

    /// See [`Remote::with_deadline`]. It bounds [`tell_all`](Self::tell_all) too.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        self.iter().map(|actor| actor.with_deadline(deadline)).collect()
    }

    /// Sends every actor the message, over a tree of their ranks in which none sends more than four copies. It
    /// resolves once all have handled it, or with [`Error::Undelivered`] once the rest have.
    ///
    /// While no rank is lost, calls on one mesh arrive in their order. They take another route than other messages do,
    /// so to order the two, await this call or flush those messages. The priority and the deadline are those of the
    /// mesh's first `Remote`.
    ///
    /// A slow actor at any depth of the tree holds the call back, as it would an `ask`. Each rank that relays keeps
    /// 4 MiB of a mesh's messages that are not yet handled everywhere below it. Further ones hold their sender's
    /// credit, which all meshes at one priority share. Ranks that are known to be lost are left out of the tree.
    ///
    /// # Cancel safety
    /// As for [`Remote::tell`], for each actor: copies that wait for credit are taken back, and the others still go.
    /// The next `flush` of an actor that missed the message fails; if there is none, shutdown does.
    pub fn tell_all<M: Message>(&self, message: &M) -> impl Future<Output = Result<()>> + Send + use<A, M>
    where
        A: Accepts<M>,
    {
        const { refuse_stream::<M>() };
        let archive = self.first().map(|first| archive(message, &first.node));
        let actors = self.iter().map(|actor| actor.clone().cast()).collect();
        tell_all(actors, MessageType { name: M::NAME, fingerprint: M::fingerprint() }, archive)
    }

    /// Asks every actor, and gives the replies in the mesh's order, or the first failure.
    ///
    /// # Cancel safety
    /// As for [`Remote::ask`], for each actor.
    pub fn ask_all<M: Message<Reply: Send>>(
        &self,
        message: &M,
    ) -> impl Future<Output = Result<Vec<M::Reply>>> + Send + use<A, M>
    where
        A: Accepts<M>,
    {
        all_or_first_error(self.iter().map(|actor| actor.ask(message)).collect())
    }

    /// Asks every actor, and gives each one's index and outcome as it comes.
    ///
    /// # Cancel safety
    /// Dropping the stream is like dropping the asks that are left.
    pub fn ask_each<M: Message>(
        &self,
        message: &M,
    ) -> impl Stream<Item = (usize, Result<M::Reply>)> + Send + Unpin + use<A, M>
    where
        A: Accepts<M>,
    {
        let asks = self.iter().enumerate().map(|(place, actor)| actor.ask(message).map(move |reply| (place, reply)));
        asks.collect::<FuturesUnordered<_>>()
    }
}

/// As `try_join_all`, but fails as soon as any future does. Given many futures, that one waits for the earlier ones.
pub(super) fn all_or_first_error<T, F: Future<Output = Result<T>>>(
    futures: Vec<F>,
) -> impl Future<Output = Result<Vec<T>>> {
    let mut values: Vec<_> = futures.iter().map(|_| None).collect();
    let placed = futures.into_iter().enumerate().map(|(place, future)| future.map_ok(move |value| (place, value)));
    let mut placed: FuturesUnordered<_> = placed.collect();
    async move {
        while let Some((place, value)) = placed.try_next().await? {
            values[place] = Some(value);
        }
        Ok(values.into_iter().flatten().collect())
    }
}

/// `archive` is the message, unless there is no actor.
fn tell_all(
    actors: Vec<Untyped>,
    message: MessageType,
    archive: Option<Result<Vec<u8>>>,
) -> BoxFuture<'static, Result<()>> {
    let sent = actors.first().zip(archive).map(|(Remote { node, peer, address, priority, deadline, .. }, archive)| {
        let mut recipients: Vec<_> = actors.iter().map(Recipient::of).collect();
        recipients.sort_by_key(|recipient| recipient.rank);
        let archive = archive.map_err(|error| Admission::refused(error.into(), peer, address, *priority));
        let (archive, origin, fingerprint) = (archive?.into(), node.id().0, message.fingerprint);
        let relay = Relay { origin, priority: *priority as u8, fingerprint, archive, recipients };
        let mut branches = Branches::send(node, &relay, &relay.recipients, *deadline);
        branches.report_on_drop = Some(message.name);
        Ok::<_, Admission>(branches)
    });
    Box::pin(async move {
        let mut misses = match sent {
            None => return Ok(()),
            Some(Err(refusal)) => return refusal.await,
            Some(Ok(branches)) => branches.await,
        };
        misses.sort_by_key(|miss| miss.recipient.rank);
        let Some(first) = misses.first() else { return Ok(()) };
        let mut ranks: Vec<_> = misses.iter().map(|miss| miss.recipient.rank as usize).collect();
        ranks.dedup();
        Err(Error::Undelivered { message: message.name, ranks, cause: first.cause.clone() })
    })
}

impl<A> Deref for Mesh<A> {
    type Target = [Remote<A>];

    fn deref(&self) -> &[Remote<A>] {
        &self.0
    }
}

impl<'a, A> IntoIterator for &'a Mesh<A> {
    type Item = &'a Remote<A>;
    type IntoIter = std::slice::Iter<'a, Remote<A>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl<A> FromIterator<Remote<A>> for Mesh<A> {
    fn from_iter<I: IntoIterator<Item = Remote<A>>>(actors: I) -> Self {
        Self(actors.into_iter().collect())
    }
}

impl<A> Clone for Mesh<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A> fmt::Debug for Mesh<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mesh").field(&self.0).finish()
    }
}
