//! Typed messages: what makes a type one, and how it is written, checked and handled.

mod attachment;
#[doc(hidden)]
pub(crate) mod decode;
#[doc(hidden)]
pub(crate) mod encode;
#[doc(hidden)]
pub(crate) mod inbox;
mod incoming;
#[doc(hidden)]
pub(crate) mod layout;
mod stack;

use actix::{Actor, Context, Handler};
pub use attachment::{ArchivedAttachment, Attachment};
use conga_actors::messages::Letter;
use conga_actors::messages::Peer;
use conga_transport::Body;
pub use incoming::{Incoming, Reply};
use rkyv::bytecheck::CheckBytes;
use rkyv::{Archive, Deserialize, Serialize};

use crate::{Error, Result};

/// A type that can travel between ranks, as a field or a reply.
///
/// These are: numbers of fixed width, `bool`, `char`, `String`, `Duration`, [`Attachment`], [`Remote`](crate::Remote),
/// [`GlobalPtr`](crate::GlobalPtr), types marked [`#[conga::message]`](macro@crate::message), and `Option`, `Result`,
/// `Range`, `Box`, `Vec`, `VecDeque`, arrays, tuples, maps and sets of those. `usize` is not, since ranks may differ in
/// it. The attribute is the only way to add a type.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot travel in a message",
    note = "mark your own types with `#[conga::message]`; in place of `usize` or `isize`, use `u64` or `i64`"
)]
pub trait Data:
    layout::Layout
    + Archive<Archived: for<'a> CheckBytes<decode::Checker<'a>> + for<'a> Deserialize<Self, decode::Decoder<'a>>>
    + for<'a, 'b> Serialize<encode::Encoder<'a, 'b>>
    + Sized
{
}

#[diagnostic::do_not_recommend]
impl<T> Data for T where
    T: layout::Layout
        + Archive<Archived: for<'a> CheckBytes<decode::Checker<'a>> + for<'a> Deserialize<T, decode::Decoder<'a>>>
        + for<'a, 'b> Serialize<encode::Encoder<'a, 'b>>
{
}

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
    fn with_body<R>(&self, to: &Peer, send: impl FnOnce(Body<'_>) -> R) -> Result<R, Box<Error>>;
}

impl<M: Message> Sealed for M {}

impl<M: Message> Sealed for Incoming<M> {}

impl<M: Message> Outgoing for M {
    type Message = M;

    #[inline]
    fn with_body<R>(&self, to: &Peer, send: impl FnOnce(Body<'_>) -> R) -> Result<R, Box<Error>> {
        encode::encode(self, to, send)
    }
}

/// An actor that other ranks can reach. [`remote!`](crate::remote!) implements it, and nothing else may.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be reached from other ranks",
    note = "list its messages: `conga::remote!({Self}: SomeMessage);`"
)]
pub trait RemoteActor: Actor<Context = Context<Self>> + Handler<inbox::Inbox> {
    /// The type's name, which a look-up checks.
    const NAME: &'static str;

    /// Whether one of its messages has no reply.
    #[doc(hidden)]
    const TAKES_TELLS: bool;

    #[doc(hidden)]
    fn dispatch(&mut self, letter: Letter, context: &mut Context<Self>);
}

/// The actor accepts `M` from other ranks. [`remote!`](crate::remote!) implements it, and nothing else may.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not accept `{M}` from other ranks",
    note = "implement `Handler<Incoming<{M}>>` for it, and list `{M}` in its `conga::remote!`"
)]
pub trait Accepts<M: Message>: RemoteActor {}
