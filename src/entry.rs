//! The ways to run a rank: as a program's main, around a function, or in the background of an app.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use conga_actors::{Node, Runtime, panic_text};
use conga_transport::net::descriptors;
use futures::channel::oneshot;
use futures::future::{BoxFuture, LocalBoxFuture};
use futures::{FutureExt, TryFutureExt};

use crate::config::rendezvous::Rendezvous;
use crate::config::{SHORTEST_KEY, Start};
use crate::launch::{self, Session};
use crate::local_job::LocalJob;
use crate::message::hosting::STACK_BYTES;
use crate::rank::Lifetime;
use crate::{Client, Config, Error, Group, Rank, Result};

enum Failure<E> {
    /// Starting or shutting down failed.
    Conga(Error),
    Returned(E),
    Panicked(Box<dyn Any + Send>),
}

impl Failure<Error> {
    /// Resumes a panic.
    fn into_error(self) -> Error {
        match self {
            Self::Conga(error) | Self::Returned(error) => error,
            Self::Panicked(panic) => resume_unwind(panic),
        }
    }
}

/// What a rank of a local job returns.
type AnyValue = Box<dyn Any + Send>;

/// Boxed, so that a rank's machinery is compiled once and not for every program and test.
type Body<'a, E> = Box<dyn FnOnce(Rank) -> LocalBoxFuture<'static, Result<(), E>> + 'a>;

/// Runs a rank on this thread until `body` has returned and the job is over. `blame` hears which rank
/// failed first, before any other rank can hear of this one's failure.
fn run<E: Display + 'static>(mut start: Start, body: Body<'_, E>, blame: &dyn Fn(usize)) -> Result<(), Failure<E>> {
    let _span = tracing::info_span!("rank", id = start.settings.rank).entered();
    actix::System::new().block_on(async {
        let session = Session::open(&mut start.settings).await;
        let local_job = start.local_job.take();
        let runtime = start.run().await.map_err(Failure::Conga)?;
        let mut rank = serve(runtime.node().clone());
        rank.local_job.clone_from(&local_job);
        let Some(job) = local_job else { return live(runtime, rank, session, body, blame).await };
        let (node, id) = (rank.node().clone(), rank.id());
        // What a killed rank finds in its last moment is no failure of the test.
        let blame = |failed| {
            if !job.is_killed(id) {
                blame(failed)
            }
        };
        tokio::select! {
            biased;
            () = job.enter(&node) => Ok(()),
            ended = live(runtime, rank, session, body, &blame) => if job.is_killed(id) { Ok(()) } else { ended },
        }
    })
}

/// Starts Conga's own actors and tasks.
pub fn serve(node: Arc<Node>) -> Rank {
    crate::supervision::relay::start(&node);
    Group::start_admitting(&node);
    Rank::new(node)
}

async fn live<E: Display + 'static>(
    runtime: Runtime,
    rank: Rank,
    mut session: Session,
    body: Body<'_, E>,
    blame: &dyn Fn(usize),
) -> Result<(), Failure<E>> {
    session.joined(&rank).await;
    // As a task, since the future given to `block_on` gets a turn only after a long run of tasks.
    let outcome = actix::spawn(AssertUnwindSafe(body(rank.clone())).catch_unwind()).await;
    let (why, failure) = match outcome.expect("the task neither panics nor is cancelled") {
        Ok(Ok(())) => {
            let (finished, ()) = futures::future::join(runtime.finish(), session.returned(None)).await;
            session.left(&rank).await;
            return finished.map_err(Failure::Conga);
        }
        Ok(Err(error)) => (format!("{error:#}"), Failure::Returned(error)),
        Err(panic) => (format!("panicked: {}", panic_text(&*panic)), Failure::Panicked(panic)),
    };
    let first_failed = rank.node().first_loss().map_or(rank.id(), |id| id.index());
    blame(first_failed);
    session.returned(Some(first_failed)).await;
    runtime.abort(why).await;
    session.left(&rank).await;
    Err(failure)
}

/// What `main` may return.
pub trait Outcome {
    fn into_result(self) -> Result<(), String>;
}

impl Outcome for () {
    fn into_result(self) -> Result<(), String> {
        Ok(())
    }
}

impl<E: Display> Outcome for Result<(), E> {
    fn into_result(self) -> Result<(), String> {
        self.map_err(|error| format!("{error:#}"))
    }
}

pub fn main<F: Future<Output: Outcome> + 'static>(body: impl FnOnce(Rank) -> F) -> ExitCode {
    run_main(Box::new(|rank| body(rank).map(Outcome::into_result).boxed_local()))
}

fn run_main(body: Body<'_, String>) -> ExitCode {
    let complain = |who: &str, why: &dyn Display| {
        // One write, so that several ranks' lines do not mix.
        let line = format!("{who}: {why}\n");
        eprint!("{line}");
        ExitCode::FAILURE
    };
    let start = match launch::if_asked().and_then(|()| Config::from_env()?.prepare()) {
        Ok(start) => start,
        Err(error) => return complain("conga", &error),
    };
    descriptors::raise_limit(start.settings.size);
    // A newcomer learns its number, and the job's size, only when it has joined.
    let id = std::cell::Cell::new((!start.settings.is_newcomer).then_some(start.settings.rank));
    let joined = |rank: Rank| {
        id.set(Some(rank.id()));
        descriptors::raise_limit(rank.size());
        body(rank)
    };
    let outcome = run(start, Box::new(joined), &drop);
    let who = id.get().map_or("conga".into(), |id| format!("rank {id}"));
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Conga(error)) => complain(&who, &error),
        Err(Failure::Returned(why)) => complain(&who, &why),
        Err(Failure::Panicked(panic)) => complain(&who, &format!("panicked: {}", panic_text(&*panic))),
    }
}

/// Runs `body` on `ranks` ranks in this process, each on a thread of its own, and returns their results in
/// rank order. If ranks fail, the first one's error is returned, or its panic resumed.
///
/// ```
/// use conga::prelude::*;
///
/// let sums = conga::local(3, async |rank| rank.world().all_reduce([rank.id() as u32], Sum).await)?;
/// assert_eq!(sums, [[3], [3], [3]]);
/// # Ok::<(), conga::Error>(())
/// ```
pub fn local<T, F>(ranks: usize, body: F) -> Result<Vec<T>>
where
    T: Send + 'static,
    F: AsyncFn(Rank) -> Result<T> + Send + Sync + 'static,
{
    Config::new().local(ranks, body)
}

impl Config {
    /// As [`local`], with these settings.
    pub fn local<T, F>(self, ranks: usize, body: F) -> Result<Vec<T>>
    where
        T: Send + 'static,
        F: AsyncFn(Rank) -> Result<T> + Send + Sync + 'static,
    {
        let body = Arc::new(body);
        let values = self.run_local(ranks, &|rank| {
            let body = body.clone();
            Box::pin(async move { Ok(Box::new(body(rank).await?) as AnyValue) })
        })?;
        let mut typed = Vec::with_capacity(values.len());
        for value in values {
            typed.push(*value.downcast().expect("it was boxed above"));
        }
        Ok(typed)
    }

    fn run_local(
        self,
        ranks: usize,
        body: &(dyn Fn(Rank) -> LocalBoxFuture<'static, Result<AnyValue>> + Sync),
    ) -> Result<Vec<AnyValue>> {
        let (sender, values) = std::sync::mpsc::channel();
        let body = &|rank: Rank| {
            let (sender, id) = (sender.clone(), rank.id());
            body(rank).map_ok(move |value| drop(sender.send((id, value)))).boxed_local()
        };
        let ((_rendezvous, settings), first_failed) = (self.local_settings(ranks)?, std::sync::OnceLock::new());
        let blame = &|rank| _ = first_failed.set(rank);
        let mut outcomes: Vec<_> = std::thread::scope(|scope| {
            let spawn = |settings| thread(&settings).spawn_scoped(scope, move || run(settings, Box::new(body), blame));
            let threads = settings.into_iter().map(spawn);
            let threads: Vec<_> = threads.collect();
            let outcomes = threads.into_iter().map(|thread| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| Err(Failure::Panicked(panic))),
                Err(error) => Err(Failure::Conga(Error::system("start a thread", error))),
            });
            outcomes.collect()
        });
        if let Some(&first) = first_failed.get().filter(|first| outcomes.get(**first).is_some_and(Result::is_err)) {
            outcomes.swap(0, first);
        }
        outcomes.into_iter().collect::<Result<(), _>>().map_err(Failure::into_error)?;
        Ok(BTreeMap::from_iter(values.try_iter()).into_values().collect())
    }

    /// Starts a rank on a new thread, and waits until the job has formed. End it with [`Rank::shutdown`].
    ///
    /// # Cancel safety
    /// If the future is dropped, the rank still joins the job, and then leaves it.
    pub async fn start(self) -> Result<Rank> {
        start(self.prepare()?).await
    }

    /// Connects to a running job as a [`Client`], through the rank at this `host:port`, or the first that answers of
    /// several with commas between. It needs the job's [key](Self::key), and waits up to `CONGA_START_TIMEOUT`.
    ///
    /// # Cancel safety
    /// If the future is dropped, the client still connects, and then leaves.
    pub async fn connect(self, address: &str) -> Result<Client> {
        start(self.prepare_client(address)?).await.map(Client)
    }

    /// Starts a whole job in this process. Call [`Rank::shutdown`] on every rank before awaiting any of them.
    ///
    /// # Cancel safety
    /// If the future is dropped, the job forms and then ends.
    pub async fn start_local(self, ranks: usize) -> Result<Vec<Rank>> {
        let (_rendezvous, settings) = self.local_settings(ranks)?;
        futures::future::try_join_all(settings.into_iter().map(start)).await
    }

    fn local_settings(self, ranks: usize) -> Result<(Rendezvous, Vec<Start>)> {
        conga_core::limits::check("ranks in a job", conga_core::limits::RANKS, ranks)?;
        let mut rendezvous = Rendezvous::new()?;
        // With a key of the caller's, clients and newcomers can reach the job.
        rendezvous.key = self.key.clone().filter(|key| key.len() >= SHORTEST_KEY).unwrap_or(rendezvous.key);
        let of_rank = |rank| self.clone().rank(rank, ranks).root(&rendezvous.root).key(&rendezvous.key).prepare();
        let local_job = Some(LocalJob::new(ranks.max(1)));
        let mut settings: Vec<Start> = (0..ranks.max(1)).map(of_rank).collect::<Result<_>>()?;
        settings.iter_mut().for_each(|start| start.local_job.clone_from(&local_job));
        Ok((rendezvous, settings))
    }
}

fn thread(Start { settings, .. }: &Start) -> std::thread::Builder {
    std::thread::Builder::new().name(format!("conga-rank{}", settings.rank)).stack_size(STACK_BYTES)
}

impl Rank {
    /// Starts a rank from the variables of Conga or a launcher, inside any async runtime, and waits until the job has
    /// formed. End it with [`shutdown`](Self::shutdown).
    ///
    /// With `CONGA_LAUNCH=N` this never returns: it runs N copies of the program, and exits with them.
    ///
    /// # Cancel safety
    /// If the future is dropped, the rank still joins the job, and then leaves it.
    pub async fn start() -> Result<Self> {
        launch::if_asked()?;
        Config::from_env()?.start().await
    }
}

/// Boxed, so that it is compiled here and not in every program.
fn start(settings: Start) -> BoxFuture<'static, Result<Rank>> {
    start_on_thread(settings).boxed()
}

async fn start_on_thread(settings: Start) -> Result<Rank> {
    let (started_sender, started) = oneshot::channel();
    let (alive, stop) = oneshot::channel::<()>();
    let (ended_sender, ended) = oneshot::channel();
    let serve = |rank: Rank| {
        let _ = started_sender.send(rank);
        stop.map(|_| Ok::<_, Error>(())).boxed_local()
    };
    let spawned = thread(&settings).spawn(|| {
        let outcome = run(settings, Box::new(serve), &drop).map_err(Failure::into_error);
        if let Err(Err(error)) = ended_sender.send(outcome) {
            conga_transport::alert!("a rank or client was dropped, so no shutdown reports this: {error}");
        }
    });
    spawned.map_err(|error| Error::system("start a thread", error))?;
    let ended = ended.unwrap_or_else(|_| Err(Error::system("go on", "the rank's thread panicked"))).boxed().shared();
    let Ok(rank) = started.await else { return Err(ended.await.expect_err("a rank that never started failed")) };
    Ok(rank.with_lifetime(Lifetime { alive: Mutex::new(Some(alive)), ended }))
}
