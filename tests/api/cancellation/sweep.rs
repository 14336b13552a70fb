//! Runs a trial once for each moment at which its call can be dropped.
//!
//! One task makes the calls of all three ranks, so it decides what happens in which order. How far the ranks' threads
//! have come by then still varies, so every check must hold however far that is.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use conga::actix::{self, Arbiter, ArbiterHandle, System};
use conga::prelude::*;
use conga::{Config, Error, Lane, Result, Revocation};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{LocalBoxFuture, join_all, maybe_done, try_join_all};
use futures::task::ArcWake;
use tokio::sync::Notify;

use super::store::{Read, Store};

/// The rank whose future is dropped, and the others.
pub const DROPPER: usize = 1;
pub const OTHERS: [usize; 2] = [0, 2];

/// Lengths in `u64`s. The large one is lent or pulled, and takes more than one slice.
pub const SMALL: &[usize] = &[4];
pub const BOTH: &[usize] = &[4, 33_000];

/// A trial that takes this long hangs.
const PATIENCE: Duration = Duration::from_secs(120);

pub type Boxed<'a, T> = LocalBoxFuture<'a, Result<T>>;

/// Not generic over the future, so that what awaits it is compiled once.
pub fn boxed<'a, T>(future: impl Future<Output = Result<T>> + 'a) -> Boxed<'a, T> {
    Box::pin(future)
}

/// When the other ranks begin their part.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Begin {
    BeforeTheCall,
    AfterOnePoll,
    AfterTheDrop,
}

#[derive(Clone, Copy, Debug)]
struct Moment {
    others_begin: Begin,
    polls: usize,
    /// Whether the job moves on between the last poll and the drop.
    lingers: bool,
}

#[derive(Clone)]
pub struct Job {
    pub ranks: Vec<Rank>,
    /// Each rank's handle to an idle actor on the next.
    neighbours: Vec<Remote<Store>>,
    droppers_thread: ArbiterHandle,
}

impl Job {
    pub async fn new(ranks: Vec<Rank>) -> Result<Self> {
        let (sender, thread) = oneshot::channel();
        ranks[DROPPER].spawn_with("idle", |_| {
            let _ = sender.send(Arbiter::current());
            Store::default()
        })?;
        for other in OTHERS {
            ranks[other].spawn("idle", Store::default())?;
        }
        let neighbours = try_join_all(ranks.iter().map(|rank| rank.lookup((rank.id() + 1) % 3, "idle"))).await?;
        Ok(Self { ranks, neighbours, droppers_thread: thread.await.unwrap() })
    }

    /// Gives every rank's thread and every link some turns.
    pub async fn stir(&self) {
        // It fails while the job shuts down, which is movement enough.
        join_all(self.neighbours.iter().map(|neighbour| neighbour.ask(&Read))).await;
    }

    pub async fn shut_down(&self) -> Vec<Result<()>> {
        join_all(self.ranks.iter().map(Rank::shutdown).collect::<Vec<_>>()).await
    }
}

pub struct Trial {
    pub job: Job,
    pub config: Config,
    /// The length of its data.
    pub len: usize,
    /// No other trial of its sweep has this number.
    pub number: usize,
    moment: Moment,
    report: RefCell<Report>,
}

#[derive(Default)]
struct Report {
    has_completed: bool,
    /// The job must be shut down now, and the dropper's error must say this. It must succeed if this is empty.
    ending: Option<&'static str>,
}

#[derive(Default)]
struct Woken(Notify);

impl ArcWake for Woken {
    fn wake_by_ref(woken: &Arc<Self>) {
        woken.0.notify_one();
    }
}

impl Trial {
    pub fn name(&self) -> String {
        format!("trial {}", self.number)
    }

    pub fn dropper(&self) -> &Rank {
        &self.job.ranks[DROPPER]
    }

    /// An `async fn` that is never polled has not been called.
    pub fn polls(&self) -> usize {
        self.moment.polls
    }

    /// Data that differs by trial and by `seed`.
    pub fn data(&self, seed: usize) -> Vec<u64> {
        self.pattern(seed).repeat(self.len / 4)
    }

    /// What [`data`](Self::data) repeats.
    pub fn pattern(&self, seed: usize) -> [u64; 4] {
        [1, 2, 3, 4].map(|place| (1_000_000 * self.number + 100 * seed * seed + place * (seed + 1)) as u64)
    }

    /// Each rank's handle to a fresh group of all.
    pub async fn groups(&self) -> Result<Vec<Group>> {
        try_join_all(self.job.ranks.iter().map(|rank| rank.world().split(0, 0))).await
    }

    /// Ends the job after this trial. The dropper's shutdown must fail with `text`, or succeed if that is empty.
    pub fn expect_shutdown(&self, text: &'static str) {
        self.report.borrow_mut().ending = Some(text);
    }

    /// Makes the call, and drops it at this trial's moment. Gives its result if that came first, and the rest of
    /// `others`, which is the other ranks' part.
    pub async fn cut<'c, 'a, T, O: 'a>(
        &self,
        call: impl FnOnce() -> Boxed<'c, T>,
        others: Boxed<'a, O>,
    ) -> (Option<Result<T>>, Boxed<'a, O>) {
        let (result, mut others) = (Cell::new(None), maybe_done(others));
        let call = Box::new(|| call().map(|outcome| result.set(Some(outcome))).boxed_local());
        self.drive(call, &mut others).await;
        let rest = async move {
            (&mut others).await;
            Pin::new(&mut others).take_output().unwrap()
        };
        (result.take(), boxed(rest))
    }

    async fn drive<'a>(
        &self,
        call: Box<dyn FnOnce() -> LocalBoxFuture<'a, ()> + '_>,
        others: &mut (dyn Future<Output = ()> + Unpin),
    ) {
        let (Moment { others_begin, polls, lingers }, woken) = (self.moment, Arc::<Woken>::default());
        let waker = futures::task::waker(woken.clone());
        let mut move_on = async |polled: usize| {
            let have_begun =
                others_begin == Begin::BeforeTheCall || (others_begin == Begin::AfterOnePoll && polled > 0);
            let mut moved = Box::pin(async {
                // As an executor would. Without the others, the call may never be woken.
                if have_begun && polled > 0 {
                    woken.0.notified().await;
                }
                self.job.stir().await;
            });
            poll_fn(|context| {
                if have_begun {
                    let _ = Pin::new(&mut *others).poll(context);
                }
                moved.poll_unpin(context)
            })
            .await;
        };
        if others_begin == Begin::BeforeTheCall {
            move_on(0).await;
        }
        let mut call = call();
        for polled in 0..polls {
            if polled > 0 {
                move_on(polled).await;
            }
            if call.poll_unpin(&mut std::task::Context::from_waker(&waker)) == Poll::Ready(()) {
                self.report.borrow_mut().has_completed = true;
                return;
            }
        }
        if lingers {
            move_on(polls).await;
        }
    }
}

/// Whether it says that the dropper cancelled a call on the group.
pub fn is_cancelled(error: &Error) -> bool {
    matches!(
        error,
        Error::Collective { cause: Revocation::Cancelled { rank: DROPPER, .. }, .. }
            | Error::Revoked { cause: Revocation::Cancelled { rank: DROPPER, .. }, .. }
    )
}

/// Makes a collective on each handle. It must be right on all, or say on all that the dropper cancelled.
pub async fn is_revoked(groups: &[Group]) -> bool {
    let sums = join_all(groups.iter().map(|group| group.all_reduce(vec![1u64 << group.rank()], Sum))).await;
    let is_revoked = sums.iter().all(|sum| sum.as_ref().is_err_and(is_cancelled));
    assert!(is_revoked || sums.iter().all(|sum| sum == &Ok(vec![(1 << groups.len()) - 1])), "{sums:?}");
    is_revoked
}

type Body = Arc<dyn for<'a> Fn(&'a Trial) -> Boxed<'a, ()> + Send + Sync>;

/// Runs `body`, which [cuts](Trial::cut) the call of this `name`, for each moment, length and lane.
pub fn sweep(name: &str, lens: &[usize], body: impl AsyncFn(&Trial) -> Result<()> + Copy + Send + Sync + 'static) {
    sweep_all(lens, vec![(name, Arc::new(move |trial| boxed(async move { body(trial).await })))]);
}

/// As [`sweep`], for each of some named `calls`. They share their jobs.
pub fn sweep_each<C: Copy + Send + Sync + 'static>(
    calls: &[(&str, C)],
    lens: &[usize],
    body: impl AsyncFn(&Trial, C) -> Result<()> + Copy + Send + Sync + 'static,
) {
    let of_call = |call: C| -> Body { Arc::new(move |trial| boxed(async move { body(trial, call).await })) };
    sweep_all(lens, calls.iter().map(|(name, call)| (*name, of_call(*call))).collect());
}

fn sweep_all(lens: &[usize], bodies: Vec<(&str, Body)>) {
    let lending = Config::new().lanes([Lane::Shm]).costs("single-copy=first, in-place=first");
    // A call that is polled on its rank's thread reads the rings itself, and any other is woken.
    for (config, is_on_own_thread) in [(lending, true), (Config::new().lanes([Lane::Quic]), false)] {
        let mut runner = Runner { config: config.measure(false), is_on_own_thread, job: None, trials: 0 };
        System::new().block_on(async {
            for (name, body) in &bodies {
                for len in lens {
                    runner.sweep(name, body, *len).await;
                }
            }
            runner.end_job("").await.unwrap_or_else(|problem| panic!("with {:?}: {problem}", runner.config));
        });
    }
}

struct Runner {
    config: Config,
    is_on_own_thread: bool,
    job: Option<Job>,
    trials: usize,
}

impl Runner {
    async fn sweep(&mut self, name: &str, body: &Body, len: usize) {
        // With no others, later polls would find nothing new.
        let series = [(Begin::BeforeTheCall, 0..1000), (Begin::AfterOnePoll, 1..1000), (Begin::AfterTheDrop, 0..3)];
        for (others_begin, polls) in series {
            let mut moments =
                polls.flat_map(|polls| [false, true].map(|lingers| Moment { others_begin, polls, lingers }));
            let has_completed = loop {
                let Some(moment) = moments.next() else { break false };
                if others_begin == Begin::AfterTheDrop && !moment.lingers && moment.polls != 1 {
                    continue;
                }
                match self.run(body, len, moment).await {
                    Ok(true) => break true,
                    Ok(false) => {}
                    Err(problem) => panic!("{name} of {len} elements at {moment:?} with {:?}: {problem}", self.config),
                }
            };
            assert!(has_completed || others_begin == Begin::AfterTheDrop, "{name} never completes");
        }
    }

    /// Returns whether the call completed.
    async fn run(&mut self, body: &Body, len: usize, moment: Moment) -> Result<bool, String> {
        if self.job.is_none() {
            self.job = Some(Job::new(self.config.clone().start_local(3).await.unwrap()).await.unwrap());
        }
        self.trials += 1;
        let (job, config, body) = (self.job.clone().unwrap(), self.config.clone(), body.clone());
        let (thread, (sender, outcome)) = (job.droppers_thread.clone(), oneshot::channel());
        let trial = Trial { job, config, len, number: self.trials, moment, report: RefCell::default() };
        let begin = move || {
            actix::spawn(async move {
                let outcome = AssertUnwindSafe(body(&trial)).catch_unwind().await;
                let _ = sender.send(outcome.map(|outcome| outcome.map(|()| trial.report.take())));
            });
        };
        if self.is_on_own_thread {
            thread.spawn_fn(begin);
        } else {
            begin();
        }
        let outcome = tokio::time::timeout(PATIENCE, outcome).await.map_err(|_| "it hangs")?;
        let report = outcome.unwrap().map_err(|_| "a check failed")?.map_err(|error| error.to_string())?;
        if let Some(text) = report.ending {
            self.end_job(text).await?;
        }
        Ok(report.has_completed)
    }

    async fn end_job(&mut self, text: &str) -> Result<(), String> {
        let Some(job) = self.job.take() else { return Ok(()) };
        let outcomes = tokio::time::timeout(PATIENCE, job.shut_down()).await.map_err(|_| "shutdown hangs")?;
        let is_right = match &outcomes[DROPPER] {
            Ok(()) => text.is_empty(),
            Err(error) => !text.is_empty() && error.to_string().contains(text),
        };
        match is_right && OTHERS.iter().all(|other| outcomes[*other].is_ok()) {
            true => Ok(()),
            false => Err(format!("shutdown gave {outcomes:?}, but the dropper's error was to say {text:?}")),
        }
    }
}
