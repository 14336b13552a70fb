//! Typed messages: what makes a type one, and how it is written, checked and handled.

mod attachment;
mod cancellation;
mod containers;
#[doc(hidden)]
pub(crate) mod data;
#[doc(hidden)]
pub(crate) mod decode;
#[doc(hidden)]
pub(crate) mod encode;
#[doc(hidden)]
pub(crate) mod handled;
pub(crate) mod hosting;
#[doc(hidden)]
pub(crate) mod inbox;
#[doc(hidden)]
pub(crate) mod incoming;
#[doc(hidden)]
pub(crate) mod layout;
mod replies;
#[doc(hidden)]
pub(crate) mod serde;
mod stack;

use actix::{Actor, Context, Handler};
pub use attachment::{ArchivedAttachment, Attachment};
pub use cancellation::Cancellation;
use conga_actors::messages::Letter;
use conga_actors::messages::Peer;
use conga_transport::Body;
pub use data::Data;
pub use incoming::{Incoming, Reply};
pub use replies::Streamed;

pub use self::serde::Serde;
use crate::{Error, Result};

/// A type that actors can be sent. [`#[conga::message]`](macro@crate::message) implements it, and nothing else may.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a message", note = "mark it with `#[conga::message]`")]
pub trait Message: Data {
    /// Its name in errors, which is the same in every build.
    const NAME: &'static str;

    /// What an ask returns.
    type Reply: Data;

    /// A hash of the names, order and types of its fields and its reply's. Ranks must agree on it.
    #[doc(hidden)]
    fn fingerprint() -> u64;

    /// `None` if it is not `Debug`, or is generic and may not be.
    #[doc(hidden)]
    fn as_debug(this: &Self) -> Option<&dyn std::fmt::Debug>;
}

/// Not exported, so that no other crate implements [`Outgoing`].
pub trait Sealed {}

/// What can be sent: a [`Message`], or an [`Incoming`] one, which is forwarded without being serialised again.
///
/// It is sealed.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a message", note = "mark it with `#[conga::message]`")]
pub trait Outgoing: Sealed {
    /// The message's type.
    type Message: Message;

    #[doc(hidden)]
    fn with_body<R>(&self, to: &Peer, send: impl FnOnce(&mut Body<'_>) -> R) -> Result<R, Box<Error>>;
}

impl<M: Message> Sealed for M {}

impl<M: Message> Sealed for Incoming<M> {}

impl<M: Message> Outgoing for M {
    type Message = M;

    #[inline]
    fn with_body<R>(&self, to: &Peer, send: impl FnOnce(&mut Body<'_>) -> R) -> Result<R, Box<Error>> {
        encode::encode(self, to, send)
    }
}

/// An actor that other ranks can reach. [`#[conga::actor]`](macro@crate::actor) or [`remote!`](crate::remote!)
/// implements it, and nothing else may.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be reached from other ranks",
    note = "mark its `impl` with `#[conga::actor]`, or list its messages: `conga::remote!({Self}: SomeMessage);`"
)]
pub trait RemoteActor: Actor<Context = Context<Self>> + Handler<inbox::Inbox> {
    /// The type's name, which a look-up checks.
    const NAME: &'static str;

    /// Whether one of its messages has no reply.
    #[doc(hidden)]
    const TAKES_TELLS: bool;

    #[doc(hidden)]
    const HAS_OWN_THREAD: bool;

    /// Whether a handler keeps `self` across an await, which needs Conga to run the actor.
    #[doc(hidden)]
    const BORROWS_ACROSS_AWAITS: bool;

    #[doc(hidden)]
    fn dispatch(&mut self, letter: Letter, context: &mut Context<Self>);
}

/// The actor accepts `M` from other ranks. [`remote!`](crate::remote!) implements it, and nothing else may.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not accept `{M}` from other ranks",
    note = "add a method that takes `{M}` to its `#[conga::actor]`, or list `{M}` in its `conga::remote!`"
)]
pub trait Accepts<M: Message>: RemoteActor {}
