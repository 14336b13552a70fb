#![doc = include_str!("../README.md")]
#![doc = ""]
#![doc = include_str!("rules.md")]
#![warn(missing_docs)]

extern crate self as conga;

pub mod blocking;
mod cancelling;
mod client;
mod config;
#[cfg(feature = "cuda")]
mod device;
#[allow(missing_docs, reason = "its public items serve the macros")]
mod entry;
mod foreign_buffer;
mod group;
#[allow(missing_docs, reason = "its public items serve the program")]
mod launch;
mod local_job;
mod message;
mod op;
mod pool;
pub mod protocols;
mod rank;
mod remote;
mod shared_buffer;
mod signals;
mod supervision;
mod team;
pub mod testing;
pub mod window;

pub use actix;
pub use bytes;
pub use client::Client;
pub use config::Config;
pub use conga_actors::collective::Algorithm;
pub use conga_actors::{Buffer, Memory};
pub use conga_core::selection::Lane;
pub use conga_core::wire::Priority;
pub use conga_core::{
    Bool, Collective, DataType, Departure, Element, Error, Located, ReduceOp, Result, Revocation, Signature, e4m3, e5m2,
};
#[cfg(feature = "cuda")]
pub use conga_kernels::device::DeviceBuffer;
/// Makes a struct of elements an [`Element`](trait@Element), for sends, collectives, windows and a [`UserOp`].
///
/// It must be `Debug`, `PartialEq` and bytemuck's `Pod`, and aligned to at most 8 bytes. Ranks whose structs differ in
/// the names, types or places of their fields get a mismatch.
///
/// ```
/// #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable, conga::Element)]
/// #[repr(C)]
/// struct Particle {
///     position: [f64; 3],
///     id: u64,
/// }
///
/// let all = conga::local(3, async |rank| {
///     rank.world().all_gather(Particle { position: [0.5; 3], id: rank.id() as u64 }).await
/// })?;
/// assert_eq!(all[0][2].id, 2);
/// # Ok::<(), conga::Error>(())
/// ```
pub use conga_macros::Element;
/// Makes a type an actor whose handlers are the methods of this `impl`. It writes the [`Actor`](actix::Actor), a
/// [`Handler`](actix::Handler) for each method that takes `self`, and the [`remote!`].
///
/// ```
/// use conga::prelude::*;
///
/// #[conga::message(reply = u64)]
/// struct Add(u64);
///
/// #[conga::message]
/// struct Save(String);
///
/// struct Counter(u64);
///
/// #[conga::actor]
/// impl Counter {
///     fn add(&mut self, Add(amount): Add) -> u64 {
///         self.0 += amount;
///         self.0
///     }
///
///     async fn save(&mut self, Save(place): Save) {
///         tokio::task::yield_now().await;
///         println!("{place}: {}", self.0);
///     }
/// }
/// ```
///
/// A handler takes its message decoded, or as an [`Incoming`] to read it in place. After that it may take a
/// [`Cancellation`], and unless it is async, `&mut Context<Self>`. One that takes an [`Interruption`] hears of its
/// [`Team`]'s troubles. `started`, `stopping` and `stopped` are actix's hooks.
///
/// | The method | Meanwhile the actor |
/// |---|---|
/// | `fn(&mut self, …) -> T` | Does nothing else, and nor does its thread |
/// | `async fn(&mut self, …) -> T` | Does nothing else, so it must not wait for a message to itself |
/// | `fn(&mut self, …) -> impl Future<Output = T>` | Takes other messages. The future cannot borrow `self` |
/// | `fn(&mut self, …) -> impl Stream<Item = T>` | Takes other messages. The reply is [`Streamed<T>`] |
///
/// `#[conga::actor(own_thread)]` gives each such actor a thread, wherever Conga starts it, so that a handler that
/// computes or blocks delays no other actor. A message then costs a thread's wake-up more.
///
/// An actor with an async method must be started by Conga: [`Rank::register`] refuses it.
pub use conga_macros::actor;
/// Runs `async fn main(rank: Rank)` as one rank of a job, on the rank's own thread.
///
/// It returns `()` or a `Result<(), E>`. After `Ok`, the rank's actors serve until every rank has returned
/// and every message is handled. After `Err` or a panic, the rank tells the others why and exits with 1.
/// With `CONGA_LAUNCH=N` the program first starts N copies of itself; with no setting it is a world of one.
pub use conga_macros::main;
/// Makes a struct or enum a [`Message`], and lets it be a field or a reply of other messages.
///
/// `reply = Type` names what [`Remote::ask`] returns; the default is `()`. `name = "…"` fixes the name that
/// goes into the fingerprint, so that the Rust type can be renamed. A handler sees the type as rkyv
/// archives it: `Job` as `ArchivedJob`.
///
/// ```
/// #[conga::message(reply = Option<String>)]
/// enum Query<K> {
///     Exactly(K),
///     AnyOf(Vec<Query<K>>),
/// }
/// ```
///
/// With `serde`, the type travels by its serde implementations, as in a [`Serde`]. Its fields may then be any serde
/// types, but a handler cannot read it in place.
///
/// ```
/// #[conga::message(serde, reply = usize)]
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Index {
///     files: Vec<std::path::PathBuf>,
/// }
/// ```
///
/// Otherwise a field of a type that lacks the attribute is refused:
///
/// ```compile_fail,E0277
/// struct Point(f32, f32);
///
/// #[conga::message]
/// struct Path(Vec<Point>);
/// ```
pub use conga_macros::message;
/// Declares which messages an actor accepts from other ranks: `remote!(Counter: Add, Reset)`, or for a
/// generic actor `remote!(impl<T: Bound> Store<T>: Put<T>)`.
///
/// The actor needs a `Handler<Incoming<M>>` for each. `remote!(#[own_thread] Counter: Add)` gives it a thread, as
/// [`#[conga::actor]`](macro@actor) describes.
///
/// ```
/// use conga::prelude::*;
/// # #[conga::message] struct Listed;
/// # #[conga::message] struct Forgotten;
/// # struct Worker;
/// # impl Actor for Worker { type Context = Context<Self>; }
/// # impl<M: conga::Message<Reply = ()>> Handler<Incoming<M>> for Worker {
/// #     type Result = ();
/// #     fn handle(&mut self, _: Incoming<M>, _: &mut Context<Self>) {}
/// # }
/// conga::remote!(Worker: Listed);
/// async fn send(worker: Remote<Worker>) -> conga::Result<()> { worker.ask(&Listed).await }
/// ```
///
/// Sending it any other message does not compile, even if it has a handler:
///
/// ```compile_fail
/// use conga::prelude::*;
/// # #[conga::message] struct Listed;
/// # #[conga::message] struct Forgotten;
/// # struct Worker;
/// # impl Actor for Worker { type Context = Context<Self>; }
/// # impl<M: conga::Message<Reply = ()>> Handler<Incoming<M>> for Worker {
/// #     type Result = ();
/// #     fn handle(&mut self, _: Incoming<M>, _: &mut Context<Self>) {}
/// # }
/// conga::remote!(Worker: Listed);
/// async fn send(worker: Remote<Worker>) -> conga::Result<()> { worker.ask(&Forgotten).await }
/// ```
pub use conga_macros::remote;
pub use conga_transport::Traffic;
#[cfg(feature = "cuda")]
pub use cudarc;
#[cfg(feature = "cuda")]
pub use device::{Device, QueuedBuffer, Registration, StreamQueue};
pub use entry::local;
pub use foreign_buffer::ForeignBuffer;
#[cfg(feature = "ndarray")]
pub use group::ArrayExt;
pub use group::{Agreement, Grid, Group, Neighbours, Ragged, Section, Status, Stencil, Unpacking};
pub use half::{bf16, f16};
pub use message::{
    Accepts, ArchivedAttachment, Attachment, Cancellation, Data, Incoming, Message, Outgoing, RemoteActor, Reply,
    Serde, Streamed,
};
pub use num_complex;
pub use op::{Operator, UserOp};
pub use pool::Pool;
pub use rank::Rank;
pub use remote::Remote;
pub use rkyv;
pub use shared_buffer::SharedBuffer;
pub use supervision::{Exit, Mesh, Restart, Spawn};
pub use team::{Interruption, Team};
pub use window::{GlobalPtr, Window};

/// Write, verify, draw, import and export the algorithms of collectives.
///
/// The manual's page *Your own collectives* is the tutorial.
pub mod choreography {
    pub use conga_core::algorithms::{Builtin, builtin, builtins};
    pub use conga_core::choreography::{
        Choreography, Chunk, Custom, Flaw, Msccl, Order, Part, Proof, Script, Shape, Steps, draw, input, output,
        scratch, to_msccl, verify,
    };
}

/// Memory domains: what a rank holds, and limits on it. [`Rank::memory`] leads here.
pub mod memory {
    pub use conga_core::memory::{
        Accounts, Domain, DomainId, DomainKind, DomainLimits, Event, EventKind, Events, MemoryFailure, MemoryKind,
        Recovery, Reservation, Shortage, Usage,
    };
}

/// What most programs need, with the parts of actix that writing an actor takes.
pub mod prelude {
    pub use actix::{
        Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, MessageResult, ResponseActFuture,
        ResponseFuture, StreamHandler, WrapFuture,
    };

    pub use crate::ReduceOp::{Max, Min, Product, Sum};
    pub use crate::{Attachment, GlobalPtr, Group, Incoming, Pool, Priority, Rank, Remote, Streamed, Window};
}

/// For the macros and the `conga` program. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use bytemuck::Pod;
    pub use conga_actors::messages::Letter;
    pub use conga_core::{ElementCode, Sealed, StructDigest};
    pub use conga_macros::erase;
    pub use serde;

    pub fn node(rank: &crate::Rank) -> &std::sync::Arc<conga_actors::Node> {
        rank.node()
    }

    pub fn settings(config: crate::Config) -> crate::Result<conga_transport::Settings> {
        config.prepare().map(|start| start.settings)
    }

    pub use crate::config::is_rank;
    pub use crate::entry::{Outcome, main, serve as rank};
    pub use crate::launch::Launch;
    pub use crate::message::data::{AsData, hash_key};
    pub use crate::message::decode::{Check, Decode, as_key, print};
    pub use crate::message::encode::Encode;
    pub use crate::message::handled::Handled;
    pub use crate::message::inbox::{Inbox, handle, refuse_unknown};
    pub use crate::message::incoming::{IsDebug, IsNotDebug, MaybeDebug};
    pub use crate::message::layout::{Cached, Checked, Layout, Shape, cached_fingerprint, fingerprint, message_field};
    pub use crate::message::serde::{ArchivedSerde, SerdeResolver};
}

// Every page of the manual that has Rust in it.
#[cfg(doctest)]
#[doc = include_str!("../docs/collectives.md")]
#[doc = include_str!("../docs/custom-collectives.md")]
#[doc = include_str!("../docs/failures.md")]
#[doc = include_str!("../docs/from-mpi.md")]
#[doc = include_str!("../docs/getting-started.md")]
#[doc = include_str!("../docs/gpu.md")]
#[doc = include_str!("../docs/grids.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/messages.md")]
#[doc = include_str!("../docs/observing.md")]
#[doc = include_str!("../docs/protocols.md")]
#[doc = include_str!("../docs/recipes.md")]
#[doc = include_str!("../docs/running.md")]
#[doc = include_str!("../docs/sends.md")]
#[doc = include_str!("../docs/services.md")]
#[doc = include_str!("../docs/supervision.md")]
#[doc = include_str!("../docs/windows.md")]
struct Manual;
