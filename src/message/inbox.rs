//! Feeds a mailbox to an ordinary actix actor, and sends back what its handlers return.

use std::any::Any;
use std::future::poll_fn;
use std::mem::needs_drop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Duration;

use actix::dev::MessageResponse;
use actix::{
    ActorContext, ActorFuture, ActorFutureExt, ActorState, AsyncContext, Context, Handler, ResponseActFuture,
    ResponseFuture,
};
use conga_actors::messages::{Letter, Mailbox, Next, Scope};
use conga_actors::panic_text;
use conga_core::wire::Refusal;
use conga_transport::waits;
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::decode::Validated;
use super::handled::Handled;
use super::hosting::spawn_task;
use super::{Data, Incoming, Message, RemoteActor};
use crate::Error;

/// Messages that one actor handles before the thread's other tasks get a turn.
const BURST: usize = 64;
/// How long a burst of messages, or of a stream's items, may keep the thread before it yields.
pub(super) const TURN: Duration = Duration::from_micros(200);

/// Runs inside the actor's context. When the actor goes, so does this, which closes the mailbox.
pub struct Inbox {
    pub(crate) mailbox: Arc<Mailbox>,
    /// Conga started the actor, and so stops it at shutdown.
    owns_actor: bool,
    /// Its handlers took long when they were last timed.
    is_slow: bool,
}

impl actix::Message for Inbox {
    type Result = ();
}

impl<A: RemoteActor> ActorFuture<A> for Inbox {
    type Output = ();

    fn poll(
        mut self: Pin<&mut Self>,
        actor: &mut A,
        context: &mut Context<A>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        if self.mailbox.owner.get().is_none() {
            self.set_owner(Box::new(context.address()));
        }
        let (mut since, mut checks_at) = (None, if self.is_slow { 1 } else { 3 });
        for handled in 0..BURST {
            // actix polls again once the wait is over.
            if context.waiting() || context.state() != ActorState::Running {
                return Poll::Pending;
            }
            match self.mailbox.next(task.waker()) {
                Next::Letter(letter) => {
                    // Reading the clock is slow, so a lone message is not timed, and quick ones seldom are.
                    if handled == 1 {
                        since = Some(Instant::now());
                    }
                    actor.dispatch(letter, context);
                    if let Some(since) = since.filter(|_| handled == checks_at) {
                        checks_at += ready!(self.pace(since, task));
                    }
                }
                Next::Empty => return Poll::Pending,
                Next::Closed => {
                    match self.mailbox.fate() {
                        Some(Refusal::Panicked(_)) => context.terminate(),
                        _ if self.owns_actor => context.stop(),
                        _ => {}
                    }
                    return Poll::Ready(());
                }
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Inbox {
    pub(crate) fn new(mailbox: Arc<Mailbox>, owns_actor: bool) -> Self {
        Self { mailbox, owns_actor, is_slow: false }
    }

    /// Yields if the burst has had its turn. Otherwise it gives how many messages to handle before the next check.
    fn pace(&mut self, since: Instant, task: &mut task::Context<'_>) -> Poll<usize> {
        const UNTIMED: u32 = 12;
        let elapsed = since.elapsed();
        self.is_slow = elapsed > TURN / UNTIMED;
        if elapsed > TURN {
            // Unlike a plain wake-up, tokio's yield polls the sockets before this task runs again.
            ready!(pin!(tokio::task::yield_now()).poll(task));
        }
        Poll::Ready(if self.is_slow { 1 } else { UNTIMED as usize })
    }

    fn set_owner(&self, address: Box<dyn Any + Send + Sync>) {
        waits::name_task(&self.mailbox.name);
        self.mailbox.owner.get_or_init(|| address);
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        waits::unname_task(&self.mailbox.name);
        self.mailbox.close(Refusal::Stopped);
    }
}

pub fn refuse_unknown(mut letter: Letter) {
    letter.refuse(Refusal::UnknownType);
}

type Response<A, M> = <A as Handler<Incoming<M>>>::Result;

/// Validates a message, runs its handler, and sends the reply or arranges for it to be sent.
#[inline]
pub fn handle<A, M>(actor: &mut A, mut letter: Letter, context: &mut Context<A>)
where
    A: RemoteActor + Handler<Incoming<M>>,
    M: Message,
{
    let start = letter.peer().tracer.as_ref().map_or(0, |_| conga_transport::clock());
    let handled = catch_unwind(AssertUnwindSafe(|| {
        let archive = Validated::new(letter.open(), &letter.peer().limits)?;
        Ok(actor.handle(Incoming::<M> { archive, receipt: letter.receipt() }, context))
    }));
    if let Some(tracer) = &letter.peer().tracer {
        tracer.handled(start, A::NAME, M::NAME, letter.peer().id);
    }
    let mut response = match handled {
        Ok(Ok(response)) => Some(response),
        Ok(Err(error)) => return reject(letter, M::NAME, error),
        Err(panic) => return report_panic(letter, panic),
    };

    // These checks are resolved at compile time. The constant ones also spare the compiler most of the other branches.
    if let Some(reply) = take_as::<M::Reply>(&mut response) {
        Data::answer_letter(reply, letter);
    } else if const { is_alike::<Response<A, M>, Handled<A, M::Reply>>() }
        && let Some(handled) = take_as::<Handled<A, M::Reply>>(&mut response)
    {
        match handled {
            Handled::Ready(reply) => Data::answer_letter(reply, letter),
            Handled::Later(future) => answer_after(letter, future),
            Handled::Unread(error) => reject(letter, M::NAME, error),
            borrowing => respond::<A, M>(letter, borrowing, context),
        }
    } else if const { is_alike::<Response<A, M>, ResponseFuture<M::Reply>>() }
        && let Some(future) = take_as::<ResponseFuture<M::Reply>>(&mut response)
    {
        answer_after(letter, future);
    } else if const { is_alike::<Response<A, M>, ResponseActFuture<A, M::Reply>>() }
        && let Some(future) = take_as::<ResponseActFuture<A, M::Reply>>(&mut response)
    {
        let (sender, receiver) = oneshot::channel();
        context.spawn(Scoped { future, scope: letter.defer(true) }.map(|reply, _, _| drop(sender.send(reply))));
        answer_later(letter, receiver);
    } else if let Some(response) = response {
        respond::<A, M>(letter, response, context);
    }
}

/// False only for different types. A constant cannot compare `TypeId`s.
const fn is_alike<T, U>() -> bool {
    size_of::<T>() == size_of::<U>() && align_of::<T>() == align_of::<U>() && needs_drop::<T>() == needs_drop::<U>()
}

#[cold]
fn reject(mut letter: Letter, message: &str, error: Box<Error>) {
    letter.refuse(Refusal::Rejected(format!("`{message}`: {error}")));
}

#[cold]
fn report_panic(letter: Letter, panic: Box<dyn Any + Send>) {
    letter.panicked(panic_text(&*panic));
}

fn answer_after<T: Data>(mut letter: Letter, mut future: ResponseFuture<T>) {
    let mut scope = letter.defer(false);
    spawn_task(Box::pin(async move {
        // actix would lose a panic in its task.
        let caught =
            poll_fn(|task| catch_unwind(AssertUnwindSafe(|| scope.enter(|| future.poll_unpin(task))))?.map(Ok));
        let outcome = caught.await;
        drop((future, scope));
        match outcome {
            Ok(reply) => T::answer_letter(reply, letter),
            Err(panic) => report_panic(letter, panic),
        }
    }));
}

/// For any other kind of response, which only actix knows how to run.
fn respond<A: RemoteActor, M: Message>(
    mut letter: Letter,
    response: impl MessageResponse<A, Incoming<M>>,
    context: &mut Context<A>,
) {
    let (sender, mut receiver) = oneshot::channel();
    response.handle(context, Some(sender));
    if let Ok(reply) = receiver.try_recv() {
        return Data::answer_letter(reply, letter);
    }
    letter.defer_to_actor();
    answer_later(letter, receiver);
}

/// Sends the reply once it comes. This is a task apart from the actor, so that if the actor ends first, the mailbox has
/// recorded why by the time that the asker is told.
fn answer_later<T: Data>(letter: Letter, reply: oneshot::Receiver<T>) {
    spawn_task(Box::pin(async {
        if let Ok(reply) = reply.await {
            T::answer_letter(reply, letter);
        }
    }));
}

struct Scoped<A, T> {
    future: ResponseActFuture<A, T>,
    scope: Scope,
}

impl<A: RemoteActor, T> ActorFuture<A> for Scoped<A, T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, actor: &mut A, context: &mut Context<A>, task: &mut task::Context<'_>) -> Poll<T> {
        let Self { future, scope } = self.get_mut();
        scope.enter(|| future.as_mut().poll(actor, context, task))
    }
}

/// Takes the value out of an `Option`, if that is an `Option<T>`.
#[inline]
fn take_as<T: 'static>(value: &mut dyn Any) -> Option<T> {
    value.downcast_mut::<Option<T>>()?.take()
}
