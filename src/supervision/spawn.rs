//! Starts actors at another rank's request. Each type that a rank has enrolled has an actor that does so.

use std::sync::Arc;

use actix::{Actor, Context, Handler};
use conga_transport::Payload;
use futures::future::BoxFuture;

use super::mesh::all_or_first_error;
use super::restart::supervise;
use super::{Mesh, Restart};
use crate::message::decode::Validated;
use crate::message::encode::archive;
use crate::message::layout::fingerprint_of;
use crate::remote::Untyped;
use crate::{Attachment, Data, Error, Group, Incoming, Rank, Remote, RemoteActor, Result};

/// An actor that other ranks can start on one that has [enrolled](Rank::enroll) it.
pub trait Spawn: RemoteActor {
    /// What it is started with.
    type Arguments: Data;

    /// Whether it is started again, with the same arguments, when it ends.
    const RESTART: Restart = Restart::NEVER;

    /// Makes the actor, on its thread.
    fn build(arguments: Self::Arguments, rank: &Rank, context: &mut Context<Self>) -> Self;
}

#[conga::message(reply = Started)]
struct Start {
    name: String,
    arguments: Attachment,
    fingerprint: u64,
    /// Whether to return an actor that has the name already, instead of failing.
    reuse: bool,
}

#[conga::message]
enum Started {
    Actor { id: u64, type_name: String },
    NameTaken,
    Failed(String),
}

struct Spawner {
    rank: Rank,
    start: fn(&Rank, &Start) -> Result<Started>,
}

impl Actor for Spawner {
    type Context = Context<Self>;
}

conga::remote!(Spawner: Start);

impl Handler<Incoming<Start>> for Spawner {
    type Result = Started;

    fn handle(&mut self, request: Incoming<Start>, _: &mut Context<Self>) -> Started {
        let started = request.decode().and_then(|request| (self.start)(&self.rank, &request));
        started.unwrap_or_else(|error| Started::Failed(error.to_string()))
    }
}

fn start<A: Spawn>(rank: &Rank, request: &Start) -> Result<Started> {
    if request.fingerprint != fingerprint_of::<A::Arguments, ()>() {
        return Err(Error::invalid(format!("a {} takes other arguments there: the builds differ", A::NAME)));
    }
    let (node, its_rank) = (rank.node(), rank.clone());
    let arguments = Validated::<A::Arguments>::new(
        Payload::holding(conga_core::wire::aligned_copy(&request.arguments)),
        node.limits(),
    )
    .map_err(|error| *error)?;
    let own = node.peer(rank.id())?.clone();
    arguments.decode::<A::Arguments>(arguments.get(), &own)?;
    let create = Arc::new(move |context: &mut Context<A>| {
        A::build(arguments.decode(arguments.get(), &own).expect("they have been decoded before"), &its_rank, context)
    });
    loop {
        return Ok(match supervise(node, &request.name, A::RESTART, create.clone()) {
            Ok(id) => Started::Actor { id, type_name: A::NAME.into() },
            Err(Error::NameTaken { .. }) if request.reuse => match node.messenger.registry.named(&request.name) {
                Some(found) => Started::Actor { id: found.id, type_name: found.type_name },
                // It has just stopped, on another thread.
                None => continue,
            },
            Err(Error::NameTaken { .. }) => Started::NameTaken,
            Err(error) => return Err(error),
        });
    }
}

/// The name of a type's spawner. It reads as a call, since the log of a request that waits for it shows it to the user.
fn spawner_name(type_name: &str) -> String {
    format!("enroll::<{type_name}>()")
}

impl Rank {
    /// Lets any rank start actors of this type on this one. Types go by their names, without path or parameters.
    pub fn enroll<A: Spawn>(&self) -> Result<()> {
        self.start_spawner(A::NAME, start::<A>)
    }

    fn start_spawner(&self, type_name: &str, start: fn(&Rank, &Start) -> Result<Started>) -> Result<()> {
        self.spawn(&spawner_name(type_name), Spawner { rank: Self::new(self.node().clone()), start }).map(drop)
    }

    /// Starts an actor under `name` on any rank, this one included. It waits for that rank to
    /// [`enroll`](Self::enroll) the type, until it returns from main or dies.
    ///
    /// # Cancel safety
    /// If the future is dropped, the actor may or may not be started.
    pub async fn spawn_on<A: Spawn>(&self, rank: usize, name: &str, arguments: &A::Arguments) -> Result<Remote<A>> {
        self.request(rank, &self.start_of::<A>(name, arguments, false)?, A::NAME).await.map(Remote::cast)
    }

    /// As [`spawn_on`](Self::spawn_on), unless that rank has an actor of that name. Calls that race all get one actor,
    /// made from the arguments of the first.
    ///
    /// # Cancel safety
    /// If the future is dropped, the actor may or may not be started.
    pub async fn lookup_or_spawn<A: Spawn>(
        &self,
        rank: usize,
        name: &str,
        arguments: &A::Arguments,
    ) -> Result<Remote<A>> {
        self.request(rank, &self.start_of::<A>(name, arguments, true)?, A::NAME).await.map(Remote::cast)
    }

    fn start_of<A: Spawn>(&self, name: &str, arguments: &A::Arguments, reuse: bool) -> Result<Start> {
        let (arguments, fingerprint) = (archive(arguments, self.node())?.into(), fingerprint_of::<A::Arguments, ()>());
        Ok(Start { name: name.into(), arguments, fingerprint, reuse })
    }

    fn request<'a>(&'a self, rank: usize, start: &'a Start, expected: &'static str) -> BoxFuture<'a, Result<Untyped>> {
        Box::pin(async move {
            let spawner = self.lookup::<Spawner>(rank, &spawner_name(expected)).await.map_err(|error| match error {
                Error::NoSuchActor { .. } => {
                    Error::invalid(format!("rank {rank} returned from main without enrolling {expected}"))
                }
                other => other,
            })?;
            let actor = start.name.clone();
            match spawner.ask(start).await? {
                Started::Actor { id, type_name } if type_name == expected => Remote::at(self.node(), rank, id, &actor),
                Started::Actor { type_name, .. } => Err(Error::ActorType { rank, actor, expected, found: type_name }),
                Started::NameTaken => Err(Error::NameTaken { rank, actor }),
                Started::Failed(problem) => Err(Error::Rejected { rank, actor, problem }),
            }
        })
    }
}

impl Group {
    /// Starts an actor under `name` on every member, as [`Rank::spawn_on`] does. It is not a collective, so only
    /// one rank calls it. If it fails, the actors that were started go on running.
    ///
    /// # Cancel safety
    /// If the future is dropped, any of the actors may or may not be started.
    pub async fn spawn_on_all<A: Spawn>(&self, name: &str, arguments: &A::Arguments) -> Result<Mesh<A>> {
        let rank = Rank::new(self.node().clone());
        let start = rank.start_of::<A>(name, arguments, false)?;
        let actors = self.on_each_member("starting", name, &|member| rank.request(member, &start, A::NAME));
        Ok(actors.await?.into_iter().map(Remote::cast).collect())
    }

    /// Finds the actor of that name on every member, as [`Rank::lookup`] does.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn lookup_all<A: RemoteActor>(&self, name: &str) -> Result<Mesh<A>> {
        let actors =
            self.on_each_member("looking up", name, &|member| Untyped::lookup(self.node(), member, name, A::NAME));
        Ok(actors.await?.into_iter().map(Remote::cast).collect())
    }

    /// Gets an actor from each member, within this handle's deadline.
    fn on_each_member<'a>(
        &self,
        doing: &'a str,
        name: &'a str,
        get: &dyn Fn(usize) -> BoxFuture<'a, Result<Untyped>>,
    ) -> BoxFuture<'a, Result<Vec<Untyped>>> {
        let on_member = |member| {
            let describe = move || format!("{doing} actor {name:?} on rank {member}");
            self.node().waits.limit(self.deadline(), get(member), describe)
        };
        Box::pin(all_or_first_error(self.ids().map(on_member).collect()))
    }
}
