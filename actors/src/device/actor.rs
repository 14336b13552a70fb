//! Turns work into operations on a stream per channel, and polls the streams while any is busy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use bytes::Bytes;
use conga_core::memory::Domain;
use conga_core::{Error, Result};
use conga_kernels::device::{Driver, Op, Span, Stream};
use conga_transport::turns::Turn;
use tokio::sync::oneshot;

use super::store::{Owner, Store, UnmapRequest};
use super::{Product, SERVING, Work};

const SWEEP: Duration = Duration::from_millis(100);
/// How long the thread spins after anything happened. It covers a few context switches of a shared GPU.
const SPIN: Duration = Duration::from_millis(5);
/// The pause between looks at work that takes longer, such as a wait for the user's kernels.
const NAP: Duration = Duration::from_millis(1);
/// How long an allocation that failed waits for neighbours to unmap memory that is being freed.
const RETIREMENT: Duration = Duration::from_secs(1);

type Done = Box<dyn FnOnce(Result<Product>) + Send>;

pub(super) enum Command {
    Run(usize, Work, Done),
    Driver(oneshot::Sender<Result<Arc<dyn Driver>>>),
    Allocate(Domain, usize, oneshot::Sender<Result<Span>>),
    Unmap(Arc<UnmapRequest>),
    Stop,
}

messages!(Command);

struct Lane {
    stream: Box<dyn Stream>,
    /// One entry per batch on the stream.
    waiting: VecDeque<(Result<Option<Span>>, Done)>,
}

struct Open {
    /// Before the store, so that the streams finish before any memory is freed.
    lanes: Vec<Lane>,
    store: Store,
}

pub(super) struct DeviceActor {
    open: Result<Open>,
    last_activity: Instant,
    polling: bool,
}

impl DeviceActor {
    pub fn new(driver: Result<Arc<dyn Driver>>, owner: Owner) -> Self {
        let open = driver.and_then(|driver| {
            let lane = |_| Ok(Lane { stream: driver.clone().stream()?, waiting: VecDeque::new() });
            Ok(Open { lanes: (0..=SERVING).map(lane).collect::<Result<_>>()?, store: Store::new(driver, owner) })
        });
        tracing::debug!(error = ?open.as_ref().err(), "opened a device");
        Self { open, last_activity: Instant::now(), polling: false }
    }

    fn open(&mut self) -> Result<&mut Open> {
        self.open.as_mut().map_err(|error| error.clone())
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        let Ok(open) = &mut self.open else { return };
        if open.collect() {
            self.last_activity = Instant::now();
        }
        let (busy, recent) =
            (open.lanes.iter().any(|lane| !lane.waiting.is_empty()), self.last_activity.elapsed() < SPIN);
        self.polling = busy || recent;
        if recent {
            std::thread::yield_now();
            context.spawn(Turn::Tasks.give().into_actor(self).map(|(), actor, context| actor.poll(context)));
        } else if busy {
            context.run_later(NAP, Self::poll);
        }
    }

    fn allocate(
        &mut self,
        domain: Domain,
        bytes: usize,
        answer: oneshot::Sender<Result<Span>>,
        since: Instant,
        context: &mut Context<Self>,
    ) {
        let allocated = self.open().and_then(|open| open.store.allocate_for_user(&domain, bytes));
        let retiring = self.open().is_ok_and(|open| open.store.is_retiring());
        if matches!(allocated, Err(Error::OutOfMemory { .. })) && retiring && since.elapsed() < RETIREMENT {
            context.run_later(NAP, move |actor, context| actor.allocate(domain, bytes, answer, since, context));
        } else {
            let _ = answer.send(allocated);
        }
    }
}

impl Open {
    /// The owner hears once the work that may still use the mapping has finished.
    fn unmap(&mut self, request: &Arc<UnmapRequest>) {
        self.store.unmap(request.allocation);
        for lane in self.lanes.iter_mut().filter(|lane| !lane.waiting.is_empty()) {
            let request = request.clone();
            lane.stream.submit(Vec::new());
            lane.waiting.push_back((Ok(None), Box::new(move |_| drop(request))));
        }
    }

    /// Reports the work that has finished. Returns whether there was any.
    fn collect(&mut self) -> bool {
        let mut any = false;
        for lane in &mut self.lanes {
            while let Some((ops, ran)) = lane.stream.poll() {
                let mut bytes = Bytes::new();
                for op in ops {
                    match op {
                        Op::Upload { from, .. } => self.store.unpin(from),
                        Op::Download { from, into } => {
                            bytes = self.store.memory.staged(conga_core::wire::aligned_copy(&into[..from.len()]));
                            self.store.unpin(into);
                        }
                        _ => {}
                    }
                }
                let (planned, done) = lane.waiting.pop_front().expect("every batch has an entry");
                done(ran.and(planned).map(|span| Product { span, bytes }));
                any = true;
            }
        }
        any
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(SWEEP, |actor, _| drop(actor.open().map(|open| open.store.tick())));
    }
}

impl Handler<Command> for DeviceActor {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Run(channel, work, done) => {
                let open = match self.open() {
                    Ok(open) => open,
                    Err(error) => return done(Err(error)),
                };
                // Work that fails here still queues an empty batch, so that it finishes in its turn.
                let (ops, planned) =
                    open.store.plan(work).map_or_else(|error| (Vec::new(), Err(error)), |(ops, span)| (ops, Ok(span)));
                open.lanes[channel].stream.submit(ops);
                open.lanes[channel].waiting.push_back((planned, done));
                self.last_activity = Instant::now();
                if !self.polling {
                    self.poll(context);
                }
            }
            Command::Driver(answer) => drop(answer.send(self.open().map(|open| open.store.driver.clone()))),
            Command::Allocate(domain, bytes, answer) => self.allocate(domain, bytes, answer, Instant::now(), context),
            Command::Unmap(request) => drop(self.open().map(|open| open.unmap(&request))),
            Command::Stop => System::current().stop(),
        }
    }
}
