//! Collectives that depend on data or timing. Each is a collective actor, written with the public API alone.

mod compressed;
mod gossip;
mod quorum;

pub use compressed::{CompressedAllReduce, Compression};
pub use gossip::Gossip;
pub use quorum::{Decision, Quorum, QuorumAllReduce};
use tokio::sync::oneshot;

use crate::actix::dev::MessageResponse;
use crate::actix::{Actor, Addr, Context, Handler, Message};
use crate::{Error, Result};

/// Runs a handler and sends its reply.
struct Call<A: Actor>(Box<Handle<A>>);

type Handle<A> = dyn FnOnce(&mut A, &mut <A as Actor>::Context) + Send;

impl<A: Actor> Message for Call<A> {
    type Result = ();
}

/// Asks the actor on this rank. `Addr::send` would skip the message if its future were dropped before the handler ran,
/// and this rank would then miss a step that the others take.
fn call<A, M, T>(actor: &Addr<A>, message: M) -> impl Future<Output = Result<T>> + Send + use<A, M, T>
where
    A: Actor<Context = Context<A>> + Handler<M> + Handler<Call<A>>,
    M: Message<Result = Result<T>> + Send + 'static,
    T: Send + 'static,
{
    let (sender, reply) = oneshot::channel();
    actor.do_send(Call(Box::new(|actor: &mut A, context| {
        <A as Handler<M>>::handle(actor, message, context).handle(context, Some(sender));
    })));
    async { reply.await.unwrap_or_else(|_| Err(Error::Invalid { problem: "the collective actor has stopped".into() })) }
}

fn check_len(given: usize, expected: usize) -> Result<()> {
    if given == expected {
        Ok(())
    } else {
        Err(Error::Invalid { problem: format!("{given} values were given, but it was started with {expected}") })
    }
}

/// Makes each type a message for the actor on this rank.
macro_rules! local_messages {
    ($actor:ty: $($message:ty => $result:ty),*) => {
        $(impl crate::actix::Message for $message {
            type Result = $result;
        })*

        impl Handler<super::Call<Self>> for $actor {
            type Result = ();

            fn handle(&mut self, call: super::Call<Self>, context: &mut Context<Self>) {
                call.0(self, context);
            }
        }
    };
}
use local_messages;
