//! References to actors on any rank.

use std::fmt;
use std::future::poll_fn;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use actix::{Actor, AsyncContext};
use conga_actors::Node;
use conga_actors::messages::{Admission, Answer, Items, Mailbox, Peer, Request, Scope, flushing};
use conga_core::NodeId;
use conga_core::outbox::{Address, Envelope, MessageType};
use conga_core::wire::Priority;
use conga_transport::Payload;
use conga_transport::waits::Timer;
use futures::future::{BoxFuture, Either};
use futures::{FutureExt, Stream, StreamExt, stream};
use rkyv::rancor::{BoxedError, Source};
use rkyv::{Archive, Deserialize, Place, Serialize};

use crate::message::data::data_by_rkyv;
use crate::message::decode::{Decode, Validated};
use crate::message::encode::Encode;
use crate::message::layout::{Layout, Shape};
use crate::{Accepts, Data, Error, Message, Outgoing, RemoteActor, Reply, Result, Streamed};

pub(crate) type ReplyTo<O> = <<O as Outgoing>::Message as Message>::Reply;

/// One instance of an actor on some rank. It is cheap to clone, works from any thread, and can be
/// sent in a message.
///
/// Messages from one rank to one actor at one priority arrive once each, in the order of the calls. A send is
/// queued when it is called, not when its future is first polled.
pub struct Remote<A> {
    pub(crate) node: Arc<Node>,
    pub(crate) peer: Arc<Peer>,
    pub(crate) address: Address,
    pub(crate) priority: Priority,
    pub(crate) deadline: Option<Duration>,
    pub(crate) is_cancellable: bool,
    actor: PhantomData<fn() -> A>,
}

/// A `Remote` with its actor's type put aside, for code that is compiled once for all types.
pub(crate) type Untyped = Remote<()>;

impl Untyped {
    /// Waits for an actor of this name, which must be of this type.
    pub(crate) fn lookup<'a>(
        node: &'a Arc<Node>,
        rank: usize,
        name: &'a str,
        expected: &'static str,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            let found = node.peer(rank)?.lookup(name).await?;
            if found.type_name != expected {
                return Err(Error::ActorType { rank, actor: name.into(), expected, found: found.type_name });
            }
            Self::at(node, rank, found.id, name)
        })
    }
}

impl<A> Remote<A> {
    /// The caller vouches for the type.
    pub(crate) fn cast<B>(self) -> Remote<B> {
        let Self { node, peer, address, priority, deadline, is_cancellable, actor: _ } = self;
        Remote { node, peer, address, priority, deadline, is_cancellable, actor: PhantomData }
    }

    pub(crate) fn new(node: Arc<Node>, address: Address) -> Result<Self> {
        Ok(Self {
            peer: node.peer(address.node.index())?.clone(),
            node,
            address,
            priority: Priority::Realtime,
            deadline: None,
            is_cancellable: false,
            actor: PhantomData,
        })
    }

    pub(crate) fn at(node: &Arc<Node>, rank: usize, id: u64, name: &str) -> Result<Self> {
        Self::new(node.clone(), Address { node: NodeId(rank as u32), id, name: name.into() })
    }

    /// The number in the job of the actor's rank.
    pub fn rank(&self) -> usize {
        self.address.node.index()
    }

    /// The name that it was registered under.
    pub fn name(&self) -> &str {
        &self.address.name
    }

    /// The same actor, with its messages and their replies sent at `priority` in place of `Realtime`.
    /// Each priority has its own order, credit and [`flush`](Self::flush). A `Remote` that is sent in a message loses
    /// this setting.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_priority(&self, priority: Priority) -> Self {
        Self { priority, ..self.clone() }
    }

    /// The same actor, with each ask, tell, flush and whole stream of this handle failing with [`Error::Deadline`] if it
    /// takes longer than `deadline`. A message that still waits for credit is taken back; any other may yet be handled.
    /// A `Remote` that is sent in a message loses this setting.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// The same actor, with each ask made through this handle cancelled if it is dropped or misses its deadline, so
    /// that no work is done for an asker that has gone. It is then skipped if it has not started, and a handler that is
    /// running can [find out](crate::Cancellation). It does not count as lost. A `Remote` that is sent in a message
    /// loses this setting.
    #[must_use = "it returns a new handle, and leaves this one as it is"]
    pub fn cancellable(&self) -> Self {
        Self { is_cancellable: true, ..self.clone() }
    }

    #[inline]
    pub(crate) fn envelope<M: Message>(&self) -> Envelope<'_> {
        let message = MessageType { name: M::NAME, fingerprint: M::fingerprint() };
        Envelope { to: &self.address, priority: self.priority, message, origin: None, is_cancellable: false }
    }

    #[inline]
    fn post<O: Outgoing>(&self, message: &O) -> Admission {
        const { refuse_stream::<O::Message>() };
        let posted = message.with_body(&self.peer, |body| self.peer.tell(self.envelope::<O::Message>(), body));
        posted.unwrap_or_else(|error| Admission::refused(error, &self.peer, &self.address, self.priority))
    }

    /// Sends a message, and waits only while the actor has too much unread from this rank.
    ///
    /// It returns before the message is handled, so it cannot report a loss. If the actor or its rank goes first, your
    /// next `tell`, `ask` or [`flush`](Self::flush) to it fails. If you make none, shutdown returns the error.
    ///
    /// # Cancel safety
    /// Dropping the future while it waits for credit takes the message back. The next `flush` then fails with
    /// [`Error::Withdrawn`]; if there is none, shutdown does. That is logged, and later sends still work. If the
    /// message was not waiting, it still goes. If the call had failed already, its error is reported as a loss is.
    #[inline]
    pub fn tell<O: Outgoing>(&self, message: &O) -> impl Future<Output = Result<()>> + Send + use<A, O>
    where
        A: Accepts<O::Message>,
    {
        self.post(message).within(self.deadline)
    }

    /// Sends a message unless it would have to wait for the actor to read, in which case it fails with
    /// [`Error::Full`].
    pub fn try_tell<O: Outgoing>(&self, message: &O) -> Result<()>
    where
        A: Accepts<O::Message>,
    {
        const { refuse_stream::<O::Message>() };
        message
            .with_body(&self.peer, |body| self.peer.try_tell(self.envelope::<O::Message>(), body))
            .map_err(|error| *error)?
    }

    /// Sends from a sync handler. If the message has to wait, the calling actor takes no more messages
    /// until it has gone, so pressure passes back to that actor's own senders.
    ///
    /// An actor that would wait for itself, directly or round a cycle, goes on with the messages of that cycle. If
    /// they multiply beyond what may wait for one actor, this fails with [`Error::Deadlock`].
    pub fn tell_from<O: Outgoing, S>(&self, message: &O, context: &mut actix::Context<S>) -> Result<()>
    where
        A: Accepts<O::Message>,
        S: Actor<Context = actix::Context<S>>,
    {
        // Cycle detection needs the calling actor's mailbox. `Scope` knows it only for actors that Conga polls, so one
        // that was named with `register` is found by its address.
        let find_registered = || {
            let address = context.address();
            let is_own =
                |mailbox: &Arc<Mailbox>| mailbox.owner.get().and_then(|own| own.downcast_ref()) == Some(&address);
            self.node.messenger.registry.mailboxes().into_iter().find(is_own)
        };
        if let Some(resumed) = self.post(message).unattended(&|| Scope::actor().or_else(find_registered))? {
            context.wait(actix::fut::wrap_future(resumed));
        }
        Ok(())
    }

    /// Sends a message and waits for the handler's reply.
    ///
    /// # Cancel safety
    /// Dropping the future discards the reply. The message is still handled, unless it was waiting for credit or this
    /// handle is [`cancellable`](Self::cancellable).
    #[inline]
    pub fn ask<O: Outgoing>(&self, message: &O) -> impl Future<Output = Result<ReplyTo<O>>> + Send + use<A, O>
    where
        A: Accepts<O::Message>,
    {
        self.asking(message, |bytes, sender| {
            let archive = Validated::<ReplyTo<O>>::new(bytes, &sender.limits).map_err(|error| *error)?;
            archive.decode(archive.get(), sender)
        })
    }

    /// As [`ask`](Self::ask), but leaves the reply where it arrived.
    ///
    /// # Cancel safety
    /// As for [`ask`](Self::ask).
    #[inline]
    pub fn ask_in_place<O: Outgoing>(
        &self,
        message: &O,
    ) -> impl Future<Output = Result<Reply<ReplyTo<O>>>> + Send + use<A, O>
    where
        A: Accepts<O::Message>,
    {
        self.asking(message, |bytes, sender| Reply::new(bytes, sender.clone()))
    }

    /// Sends an ask. `open` makes its result from the reply and the replier.
    #[inline(always)]
    fn asking<O: Outgoing, T, F: Fn(Payload, &Arc<Peer>) -> Result<T> + Send>(
        &self,
        message: &O,
        open: F,
    ) -> impl Future<Output = Result<T>> + Send + use<A, O, T, F> {
        let request = self.send_ask(message).map_err(|error| refusal(&self.peer, &self.address, self.priority, error));
        let (mut asking, actor) = (Some((request, self.peer.waits.timer(self.deadline))), self.address.name.clone());
        poll_fn(move |context| {
            let Some((Ok(request), timer)) = &mut asking else {
                let report = asking.take().and_then(|(request, _)| request.err());
                return Poll::Ready(Err(report.expect("an ask is not polled after its result")()));
            };
            let reply = ready!(poll_reply(request, timer, context, &actor, O::Message::NAME));
            let result = reply.map_err(|error| *error).and_then(|bytes| open(bytes, request.peer()));
            // An ask that has missed its deadline is taken back now, and not when its future is dropped.
            asking = None;
            Poll::Ready(result)
        })
    }

    #[inline]
    pub(crate) fn send_ask<O: Outgoing>(&self, message: &O) -> Result<Request, Box<Error>> {
        const { refuse_stream::<O::Message>() };
        let envelope = Envelope { is_cancellable: self.is_cancellable, ..self.envelope::<O::Message>() };
        message.with_body(&self.peer, |body| self.peer.ask(envelope, body)).flatten()
    }

    /// Sends a message whose reply is [`Streamed`], and gives its items in order. The stream ends after the last, or
    /// after an error if the actor or its rank goes first. A deadline bounds the whole of it.
    ///
    /// The actor runs at most 64 KiB of items ahead of their reader, or four large ones.
    ///
    /// # Cancel safety
    /// Dropping the stream cancels it: the message is skipped if it has not started, and otherwise the handler's stream
    /// is dropped. It does not count as lost.
    pub fn ask_stream<O, T>(&self, message: &O) -> impl Stream<Item = Result<T>> + Send + Unpin + use<A, O, T>
    where
        O: Outgoing<Message: Message<Reply = Streamed<T>>>,
        T: Data,
        A: Accepts<O::Message>,
    {
        match self.open_stream(message) {
            Ok(items) => Either::Left(items),
            Err(error) => Either::Right(
                stream::iter([refusal(&self.peer, &self.address, self.priority, error)]).map(|report| Err(report())),
            ),
        }
    }

    pub(crate) fn open_stream<O: Outgoing, T>(&self, message: &O) -> Result<ItemStream<T>, Box<Error>> {
        let envelope = self.envelope::<O::Message>();
        let helper = &self.node.messenger.helper;
        let items =
            message.with_body(&self.peer, |body| self.peer.ask_stream(envelope, body, self.deadline, helper))??;
        let (actor, message) = (self.address.name.clone(), O::Message::NAME);
        Ok(ItemStream { items: Some(items), is_unhandled: false, actor, message, item: PhantomData })
    }

    /// Waits until the actor has handled everything that this rank has told it at this priority, async handlers
    /// included. Fails if any of it was lost.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect on the messages.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send + use<A> {
        flush(&self.peer, &self.address, self.priority, self.deadline)
    }
}

fn flush(
    peer: &Arc<Peer>,
    to: &Address,
    priority: Priority,
    deadline: Option<Duration>,
) -> BoxFuture<'static, Result<()>> {
    let (flushed, Address { node, name, .. }) = (peer.flush(to, priority), to.clone());
    if deadline.is_none() {
        return flushed.boxed();
    }
    peer.waits.limit(deadline, flushed, move || flushing(&name, node)).boxed()
}

/// Gives the error of an ask that was refused. If that is an earlier tell's loss, it then counts as reported.
#[cold]
fn refusal(peer: &Arc<Peer>, to: &Address, priority: Priority, error: Box<Error>) -> Box<dyn FnOnce() -> Error + Send> {
    let (peer, to) = (peer.clone(), to.clone());
    Box::new(move || {
        peer.note_reported(&to, priority, &error);
        *error
    })
}

pub(crate) const fn refuse_stream<M: Message>() {
    assert!(!M::Reply::IS_STREAM, "the reply to this message is `Streamed`, so send it with `ask_stream`");
}

#[inline]
pub(crate) async fn reply<M: Message>(request: &mut Request, mut timer: Timer, actor: &str) -> Result<Reply<M::Reply>> {
    let bytes = poll_fn(|context| poll_reply(request, &mut timer, context, actor, M::NAME)).await;
    Reply::new(bytes.map_err(|error| *error)?, request.peer().clone())
}

fn poll_reply(
    request: &mut Request,
    timer: &mut Timer,
    context: &mut Context<'_>,
    actor: &str,
    message: &str,
) -> Poll<Result<Payload, Box<Error>>> {
    let describe = |NodeId(rank)| format!("asking actor {actor:?} on rank {rank} `{message}`");
    Poll::Ready(match ready!(request.poll_within(timer, context, describe))? {
        Answer::Reply(bytes, _) => Ok(bytes),
        _ => Err(Error::malformed("an ask was answered with no reply").into()),
    })
}

pub(crate) struct ItemStream<T> {
    /// `None` once the stream has ended or failed.
    items: Option<Items>,
    /// It has failed, and no handler has seen its message.
    pub is_unhandled: bool,
    actor: Arc<str>,
    message: &'static str,
    item: PhantomData<fn() -> T>,
}

impl<T: Data> Stream for ItemStream<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let Self { items: open, is_unhandled, actor, message, .. } = self.get_mut();
        let Some(items) = open else { return Poll::Ready(None) };
        let describe = |NodeId(rank)| format!("streaming `{message}` from actor {actor:?} on rank {rank}");
        let next = ready!(items.poll_next(context, describe)).transpose();
        let next = next.map(|bytes| Reply::<T>::new(bytes?, items.request.peer().clone())?.decode());
        if !matches!(next, Some(Ok(_))) {
            *is_unhandled = items.request.is_unhandled;
            *open = None;
        }
        Poll::Ready(next)
    }
}

impl<A> Clone for Remote<A> {
    fn clone(&self) -> Self {
        Self {
            node: self.node.clone(),
            peer: self.peer.clone(),
            address: self.address.clone(),
            priority: self.priority,
            deadline: self.deadline,
            is_cancellable: self.is_cancellable,
            actor: PhantomData,
        }
    }
}

impl<A> PartialEq for Remote<A> {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl<A> Eq for Remote<A> {}

impl<A> Hash for Remote<A> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.address.hash(state);
    }
}

impl<A> fmt::Debug for Remote<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("rank", &self.rank()).field("name", &self.name()).finish()
    }
}

/// A [`Remote`] in a message.
#[derive(Archive, Serialize)]
#[rkyv(derive(Debug))]
pub struct Reference {
    node: u32,
    id: u64,
    name: String,
}

impl<A> Remote<A> {
    fn reference(&self) -> Reference {
        Reference { node: self.address.node.0, id: self.address.id, name: self.name().into() }
    }
}

impl<A> Archive for Remote<A> {
    type Archived = ArchivedReference;
    type Resolver = ReferenceResolver;

    fn resolve(&self, resolver: ReferenceResolver, out: Place<ArchivedReference>) {
        self.reference().resolve(resolver, out);
    }
}

impl<A, S: Encode + ?Sized> Serialize<S> for Remote<A> {
    fn serialize(&self, serializer: &mut S) -> Result<ReferenceResolver, BoxedError> {
        self.reference().serialize(serializer)
    }
}

impl<A, D: Decode + ?Sized> Deserialize<Remote<A>, D> for ArchivedReference {
    fn deserialize(&self, deserializer: &mut D) -> Result<Remote<A>, BoxedError> {
        let address = Address { node: NodeId(self.node.into()), id: self.id.into(), name: self.name.as_str().into() };
        Remote::new(deserializer.node()?, address).map_err(BoxedError::new)
    }
}

impl<A: RemoteActor> Layout for Remote<A> {
    fn describe(shape: &mut Shape) {
        shape.word("Remote");
        shape.word(A::NAME);
    }
}

data_by_rkyv!([A: RemoteActor] Remote<A>);
