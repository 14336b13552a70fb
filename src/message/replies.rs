//! Sends back what a handler gives: one reply, or a stream of them.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Poll, ready};

use actix::dev::{MessageResponse, OneshotSender};
use conga_actors::messages::Letter;
use conga_actors::panic_text;
use conga_core::wire::Refusal;
use conga_transport::Body;
use futures::stream::LocalBoxStream;
use futures::{Stream, StreamExt};
use rkyv::Place;
use rkyv::rancor::{BoxedError, Source};
use tokio::time::Instant;

use super::Data;
use super::decode::Decode;
use super::encode::{Encode, encode};
use super::inbox::TURN;
use super::layout::{Layout, Shape};
use crate::Error;

#[inline]
pub(super) fn answer<T: Data>(mut letter: Letter, reply: &T) {
    if letter.is_relayed() {
        letter.reply(&mut Body::Borrowed(&[]));
    } else if letter.wants_reply()
        && let Err(error) = encode(reply, letter.peer(), |body| letter.reply(body))
    {
        letter.refuse(unsendable(*error));
    }
    letter.finish();
}

fn unsendable(error: Error) -> Refusal {
    match error {
        Error::OutOfMemory { failure } => Refusal::OutOfMemory(failure),
        error => Refusal::Rejected(format!("its reply: {error}")),
    }
}

/// A reply that comes in parts, for [`Remote::ask_stream`](crate::Remote::ask_stream).
///
/// ```
/// use conga::prelude::*;
/// use futures::{Stream, TryStreamExt, stream};
///
/// #[conga::message(reply = Streamed<u32>)]
/// struct Count(u32);
///
/// struct Counter;
///
/// #[conga::actor]
/// impl Counter {
///     fn count(&mut self, Count(end): Count) -> impl Stream<Item = u32> {
///         stream::iter(0..end)
///     }
/// }
///
/// conga::local(2, async |rank| {
///     rank.spawn("counter", Counter)?;
///     let counter: Remote<Counter> = rank.lookup(1, "counter").await?;
///     assert_eq!(counter.ask_stream(&Count(3)).try_collect::<Vec<_>>().await?, [0, 1, 2]);
///     Ok(())
/// })?;
/// # Ok::<(), conga::Error>(())
/// ```
///
/// The stream runs on its actor's thread, beside the actor's other handlers. It is polled only while the asker keeps
/// up, and is dropped if the asker gives up or the actor stops. A panic in it stops the actor.
///
/// It must be the whole reply. For errors of your own, stream `Result`s.
pub struct Streamed<T>(LocalBoxStream<'static, T>);

impl<T> Streamed<T> {
    /// For a [`Handler`](actix::Handler) to return. A method of [`#[conga::actor]`](macro@crate::actor) may return
    /// `impl Stream` itself.
    pub fn new(items: impl Stream<Item = T> + 'static) -> Self {
        Self(items.boxed_local())
    }
}

impl<T> std::fmt::Debug for Streamed<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Streamed(..)")
    }
}

impl<T: 'static, A: actix::Actor, M: actix::Message<Result = Self>> MessageResponse<A, M> for Streamed<T> {
    fn handle(self, _: &mut A::Context, answer: Option<OneshotSender<Self>>) {
        if let Some(answer) = answer {
            let _ = answer.send(self);
        }
    }
}

impl<T: Layout> Layout for Streamed<T> {
    fn describe(shape: &mut Shape) {
        shape.word("Streamed");
        shape.of::<T>();
    }
}

fn misplaced() -> BoxedError {
    BoxedError::new(Error::invalid("a `Streamed` must be a message's whole reply"))
}

impl<T: Data> Data for Streamed<T> {
    type Archived = ();
    type Resolver = ();

    const IS_STREAM: bool = true;

    fn archive_parts<S: Encode + ?Sized>(_: &Self, _: &mut S) -> Result<(), BoxedError> {
        Err(misplaced())
    }

    fn archive_into(_: &Self, (): (), _: Place<()>) {}

    fn from_archive<D: Decode + ?Sized>((): &(), _: &mut D) -> Result<Self, BoxedError> {
        Err(misplaced())
    }

    fn answer_letter(Self(items): Self, letter: Letter) {
        super::hosting::spawn_task(Box::pin(send_items(letter, items)));
    }
}

/// Why a stream ends early.
enum Interrupted {
    Cancelled,
    Refused(Refusal),
    Panicked(String),
}

fn send_items<T: Data>(mut letter: Letter, mut items: LocalBoxStream<'static, T>) -> impl Future<Output = ()> {
    let mut scope = letter.begin_stream();
    async move {
        let sending = async {
            let mut turn_began = Instant::now();
            loop {
                let next = poll_fn(|task| {
                    ready!(letter.poll_demand(task.waker()))
                        .map_err(|fate| fate.map_or(Interrupted::Cancelled, Interrupted::Refused))?;
                    let polled = catch_unwind(AssertUnwindSafe(|| scope.enter(|| items.poll_next_unpin(task))));
                    Poll::Ready(Ok(ready!(polled.map_err(|panic| Interrupted::Panicked(panic_text(&*panic)))?)))
                });
                let Some(item) = next.await? else { return Ok(()) };
                encode(&item, letter.peer(), |body| letter.send_item(body))
                    .map_err(|error| Interrupted::Refused(unsendable(*error)))?;
                if turn_began.elapsed() > TURN {
                    tokio::task::yield_now().await;
                    turn_began = Instant::now();
                }
            }
        };
        let outcome = sending.await;
        // What the stream holds is freed before the asker hears of its end.
        drop(items);
        match outcome {
            Ok(()) => letter.reply(&mut Body::Borrowed(&[])),
            Err(Interrupted::Cancelled) => {}
            Err(Interrupted::Refused(why)) => letter.refuse(why),
            Err(Interrupted::Panicked(text)) => return letter.panicked(text),
        }
        letter.finish();
    }
}
