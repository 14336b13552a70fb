//! Runs the actors that Conga starts, on the rank's thread or on their own.
//!
//! Conga polls each actor's context itself, and does not leave that to actix, for two reasons. It must catch panics, to
//! report them to callers. And an `async fn(&mut self)` handler needs the actor across awaits, which actix cannot give.
//!
//! So [`drive`] is always in one of two states: it polls the context, or it polls one such handler, which has borrowed
//! the actor out of the context. It never touches the context while that handler is alive.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use actix::dev::ContextFut;
use actix::{Actor, ActorFuture, Addr, AsyncContext, Context};
use conga_actors::messages::Scope;
use conga_actors::{Node, panic_text};
use conga_core::wire::Refusal;
use futures::FutureExt;
use futures::future::{LocalBoxFuture, select};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::RemoteActor;
use super::handled::Borrowing;
use super::inbox::Inbox;
use crate::{Error, Result};

/// As large as a main thread's stack, since users' code runs on these threads.
pub(crate) const STACK_BYTES: usize = 8 << 20;

pub(crate) fn start<A: RemoteActor>(
    node: &Arc<Node>,
    inbox: Inbox,
    create: impl FnOnce(&mut Context<A>) -> A + Send + 'static,
) -> Result<Addr<A>> {
    start_after(node, inbox, Duration::ZERO, create)
}

/// Starts an actor after `delay`. If its thread cannot be started, its mailbox is closed as if it had panicked.
pub(crate) fn start_after<A: RemoteActor>(
    node: &Arc<Node>,
    inbox: Inbox,
    delay: Duration,
    create: impl FnOnce(&mut Context<A>) -> A + Send + 'static,
) -> Result<Addr<A>> {
    /// actix's own default.
    const LOCAL_MAILBOX: usize = 16;
    let (address, receiver) = actix::dev::channel::channel(LOCAL_MAILBOX);
    let spawn = move |inbox| spawn_task(Box::pin(run(Context::with_receiver(receiver), delay, create, inbox)));
    start_on_thread(node, inbox, A::HAS_OWN_THREAD, Box::new(spawn))?;
    Ok(Addr::new(address))
}

/// Runs a task on this thread. It is boxed because tokio compiles thousands of lines for each type of future.
pub(crate) fn spawn_task(task: LocalBoxFuture<'static, ()>) -> JoinHandle<()> {
    actix::spawn(task)
}

fn start_on_thread(
    node: &Arc<Node>,
    inbox: Inbox,
    has_own_thread: bool,
    spawn: Box<dyn FnOnce(Inbox) -> JoinHandle<()> + Send>,
) -> Result<()> {
    if !has_own_thread {
        node.messenger.arbiter.spawn_fn(|| drop(spawn(inbox)));
        return Ok(());
    }
    const PAUSE: Duration = Duration::from_millis(10);
    let failed = |error| {
        let error = Error::system("start a thread", error);
        inbox.mailbox.close(Refusal::Panicked(error.to_string()));
        error
    };
    let (hand_over, handed) = std::sync::mpsc::channel::<(tokio::runtime::Runtime, Inbox)>();
    let (node, running, span) = (node.clone(), node.messenger.note_thread(), tracing::Span::current());
    let serve = move || {
        let (Ok((runtime, inbox)), _running, _span) = (handed.recv(), running, span.entered()) else { return };
        let (runtime, mailbox) = (std::cell::Cell::new(Some(runtime)), inbox.mailbox.clone());
        actix::System::with_tokio_rt(|| runtime.take().expect("a system has one")).block_on(async {
            let ended = async {
                let _ = spawn(inbox).await;
                // Futures that handlers returned outlive their actor, as they do on the rank's thread.
                while mailbox.count_handlers() > 0 {
                    tokio::time::sleep(PAUSE).await;
                }
            };
            let shut_down = async {
                node.messenger.until_shut_down().await;
                // Let the actor be polled once more, so that it can stop.
                tokio::task::yield_now().await;
            };
            select(pin!(ended), pin!(shut_down)).await;
        });
    };
    let name = inbox.mailbox.name.replace('\0', "");
    std::thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(serve).map_err(failed)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
    hand_over.send((runtime, inbox)).map_err(|_| Error::system("start a thread", "it has ended"))
}

/// Reports a panic in any of the actor's futures, which actix would swallow.
async fn run<A: RemoteActor>(
    mut context: Context<A>,
    delay: Duration,
    create: impl FnOnce(&mut Context<A>) -> A,
    inbox: Inbox,
) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    let (mailbox, mut scope) = (inbox.mailbox.clone(), inbox.mailbox.scope());
    let actor = match catch_unwind(AssertUnwindSafe(|| scope.enter(|| create(&mut context)))) {
        Ok(actor) => actor,
        Err(panic) => return mailbox.close(Refusal::Panicked(panic_text(&*panic))),
    };
    context.spawn(inbox);
    // Borrowed, so that the cause is known before the actor's pending replies are dropped.
    let mut running = context.into_future(actor);
    if let Err(panic) = AssertUnwindSafe(drive(&mut running, &mut scope)).catch_unwind().await {
        mailbox.close(Refusal::Panicked(panic_text(&*panic)));
    }
}

/// An async handler that waits to borrow its actor.
struct Borrower<A> {
    actor_address: usize,
    handler: Borrowing<A, ()>,
}

thread_local! {
    /// The borrowers of the actor that `drive` is polling, if it has such handlers.
    static BORROWERS: RefCell<Option<VecDeque<Box<dyn Any>>>> = const { RefCell::new(None) };
}

/// Has `handler` run with the actor, which does nothing else meanwhile.
///
/// An actix future gets its actor anew for each poll, and so cannot keep a reference across an await. The handler
/// therefore runs between two polls of the context, in [`drive`].
pub(super) fn lend_actor<A: Actor<Context = Context<A>>>(context: &mut Context<A>, handler: Borrowing<A, ()>) {
    let (ended, has_ended) = oneshot::channel::<()>();
    let handler: Borrowing<A, ()> = Box::new(|actor| handler(actor).map(|()| drop(ended)).boxed_local());
    context.wait(Lending { handler: Some(handler), has_ended });
}

/// Makes the context wait. Its first poll hands the handler to `drive`.
struct Lending<A> {
    handler: Option<Borrowing<A, ()>>,
    has_ended: oneshot::Receiver<()>,
}

impl<A: Actor> ActorFuture<A> for Lending<A> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, actor: &mut A, _: &mut A::Context, task: &mut task::Context<'_>) -> Poll<()> {
        if let Some(handler) = self.handler.take() {
            enqueue(Box::new(Borrower { actor_address: std::ptr::from_mut(actor).addr(), handler }));
        }
        self.has_ended.poll_unpin(task).map(drop)
    }
}

fn enqueue(borrower: Box<dyn Any>) {
    BORROWERS.with_borrow_mut(|borrowers| borrowers.as_mut().expect(NOT_HOSTED).push_back(borrower));
}

pub(crate) const NOT_HOSTED: &str =
    "an actor with an `async fn` that takes `self` must be started by Conga, as `spawn` does";

async fn drive<A: RemoteActor>(running: &mut ContextFut<A, Context<A>>, scope: &mut Scope) {
    if !A::BORROWS_ACROSS_AWAITS {
        return poll_fn(|task| scope.enter(|| running.poll_unpin(task))).await;
    }
    let mut borrowers = VecDeque::new();
    loop {
        let next = poll_fn(|task| next_borrower(&mut borrowers, &mut || scope.enter(|| running.poll_unpin(task))));
        let Some(borrower) = next.await else { return };
        let Borrower { actor_address, handler } = *borrower.downcast::<Borrower<A>>().expect(NOT_HOSTED);
        let (whole, bytes) = (std::ptr::from_mut(running), size_of_val(running));
        let is_inside = actor_address.checked_sub(whole.addr()).is_some_and(|offset| offset + size_of::<A>() <= bytes);
        assert!(is_inside, "{NOT_HOSTED}");
        // SAFETY: the last poll of `running` gave out an `A` at this address inside it, which is its actor. `running`
        // is borrowed here for as long as this future lives, and is not used again until the handler is dropped.
        let mut handling = handler(unsafe { &mut *whole.cast::<A>().with_addr(actor_address) });
        poll_fn(|task| scope.enter(|| handling.poll_unpin(task))).await;
    }
}

/// Polls the context, unless a borrower is waiting. Gives `None` once the actor has ended.
fn next_borrower(
    borrowers: &mut VecDeque<Box<dyn Any>>,
    poll_context: &mut dyn FnMut() -> Poll<()>,
) -> Poll<Option<Box<dyn Any>>> {
    /// Clears `BORROWERS`, even if the poll panics.
    struct Unset;
    impl Drop for Unset {
        fn drop(&mut self) {
            drop(BORROWERS.take());
        }
    }
    if borrowers.is_empty() {
        let _unset = Unset;
        BORROWERS.set(Some(std::mem::take(borrowers)));
        if poll_context().is_ready() {
            return Poll::Ready(None);
        }
        *borrowers = BORROWERS.take().unwrap_or_default();
    }
    borrowers.pop_front().map_or(Poll::Pending, |borrower| Poll::Ready(Some(borrower)))
}
