//! What the handlers of `#[conga::actor]` return.

use actix::dev::{MessageResponse, OneshotSender};
use actix::{Actor, Context, ResponseFuture};
use futures::future::LocalBoxFuture;

use super::hosting;
use crate::Error;

pub type Borrowing<A, R> = Box<dyn for<'a> FnOnce(&'a mut A) -> LocalBoxFuture<'a, R>>;

pub enum Handled<A, R> {
    Ready(R),
    /// It runs beside the actor's other handlers.
    Later(ResponseFuture<R>),
    /// It has the actor to itself until it ends.
    Borrowing(Borrowing<A, R>),
    /// The message could not be decoded.
    Unread(Box<Error>),
}

impl<A, R> Handled<A, R> {
    /// Makes a `Borrowing`. The bound lets rustc infer the closure's higher-ranked lifetime.
    pub fn borrowing(handler: impl for<'a> FnOnce(&'a mut A) -> LocalBoxFuture<'a, R> + 'static) -> Self {
        Self::Borrowing(Box::new(handler))
    }
}

impl<A: Actor<Context = Context<A>>, M: actix::Message> MessageResponse<A, M> for Handled<A, M::Result> {
    fn handle(self, context: &mut Context<A>, answer: Option<OneshotSender<M::Result>>) {
        let send = move |reply| drop(answer.map(|answer| answer.send(reply)));
        match self {
            Self::Ready(reply) => send(reply),
            Self::Later(future) => drop(hosting::spawn_task(Box::pin(async { send(future.await) }))),
            Self::Borrowing(handler) => {
                hosting::lend_actor(context, Box::new(|actor| Box::pin(async { send(handler(actor).await) })));
            }
            Self::Unread(_) => {}
        }
    }
}
