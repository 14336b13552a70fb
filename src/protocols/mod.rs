//! Collectives that depend on data or timing. Each is a collective actor, written with the public API alone.

mod compressed;
mod gossip;
mod quorum;

pub use compressed::{CompressedAllReduce, Compression};
pub use gossip::Gossip;
pub use quorum::{Decision, Quorum, QuorumAllReduce};

use crate::actix::{Actor, Addr, Context, Handler, Message};
use crate::{Error, Result};

/// Asks the actor on this rank.
async fn call<A, M, T>(actor: &Addr<A>, message: M) -> Result<T>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message<Result = Result<T>> + Send + 'static,
    T: Send,
{
    actor
        .send(message)
        .await
        .unwrap_or_else(|_| Err(Error::Invalid { problem: "the collective actor has stopped".into() }))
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
    ($($message:ty => $result:ty),*) => {$(
        impl crate::actix::Message for $message {
            type Result = $result;
        }
    )*};
}
use local_messages;
