//! Parks work until it can run, turns it into operations on a stream per channel, and polls while any is left.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use actix::prelude::*;
use bytes::Bytes;
use conga_core::memory::Domain;
use conga_core::{Error, Result};
use conga_kernels::device::{Cuda, Op, Span, Stream};
use conga_transport::turns::Turn;
use futures::FutureExt;
use futures::future::{RemoteHandle, join_all};
use tokio::sync::oneshot;

use super::lending::UnmapRequest;
use super::plan::Batch;
use super::store::Store;
use super::{Device, Fold, Input, SERVING, Sequence, UNMAP_TIME, Work, WorkOutput};

const SWEEP: Duration = Duration::from_millis(100);
/// How long the thread spins after anything happened. It covers a few context switches of a shared GPU.
const SPIN: Duration = Duration::from_millis(5);
/// How often work is polled once the spinning has ended, as during a wait for the user's kernels.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

type Done = Box<dyn FnOnce(Result<WorkOutput>) + Send>;

pub(super) enum Command {
    Run(Arc<Sequence>, Work, Done),
    Cuda(oneshot::Sender<Result<Arc<Cuda>>>),
    Allocate(Domain, usize, oneshot::Sender<Result<Span>>),
    Register(Span),
    Unmap(Arc<UnmapRequest>),
    /// See [`Devices::recall`](super::Devices::recall).
    Recall(bool, oneshot::Sender<Result<()>>),
    /// The actor drops the sender once its streams have finished. It then waits for the receiver's channel to close,
    /// and frees its memory.
    Stop(mpsc::Sender<()>, mpsc::Receiver<()>),
}

messages!(Command);

struct WorkStream {
    stream: Stream,
    /// One entry per batch on the stream.
    waiting: VecDeque<(Result<Option<Span>>, Done)>,
}

/// A sequence whose first work cannot run yet.
struct Parked {
    sequence: Arc<Sequence>,
    works: VecDeque<(Work, Done)>,
    /// Copies those inputs of the first work that this GPU cannot map.
    fetching: Option<RemoteHandle<Vec<Result<Span>>>>,
}

struct OpenDevice {
    /// This is declared before the store, so that the streams finish before any memory is freed.
    streams: Vec<WorkStream>,
    parked: Vec<Parked>,
    store: Store,
    device: Arc<Device>,
    /// Some work needs a kernel that cannot be loaded yet, because loading would wait for a user's stream that is
    /// itself waiting for Conga.
    lacks_kernel: bool,
}

pub(super) struct DeviceActor {
    open: Result<OpenDevice>,
    last_activity: Instant,
    polling: bool,
}

impl DeviceActor {
    pub fn new(cuda: Result<Arc<Cuda>>, device: Arc<Device>) -> Self {
        let open = cuda.and_then(|cuda| {
            let stream = |_| Ok(WorkStream { stream: Stream::new(cuda.clone())?, waiting: VecDeque::new() });
            let streams = (0..=SERVING).map(stream).collect::<Result<_>>()?;
            Ok(OpenDevice {
                streams,
                parked: Vec::new(),
                store: Store::new(cuda, device.clone()),
                device,
                lacks_kernel: false,
            })
        });
        tracing::debug!(error = ?open.as_ref().err(), "opened a device");
        Self { open, last_activity: Instant::now(), polling: false }
    }

    fn open(&mut self) -> Result<&mut OpenDevice> {
        self.open.as_mut().map_err(|error| error.clone())
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        let Ok(open) = &mut self.open else { return };
        let (has_finished, has_begun) = (open.collect(), open.unpark());
        if has_finished || !open.is_working() {
            open.device.stalled_ticks.store(0, Relaxed);
        }
        if has_finished || has_begun {
            self.last_activity = Instant::now();
        }
        let (busy, recent) = (open.is_working() || !open.parked.is_empty(), self.last_activity.elapsed() < SPIN);
        self.polling = busy || recent;
        if recent {
            std::thread::yield_now();
            context.spawn(Turn::Tasks.give().into_actor(self).map(|(), actor, context| actor.poll(context)));
        } else if busy {
            context.run_later(POLL_INTERVAL, Self::poll);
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
        let was_retiring = self.open().is_ok_and(|open| open.store.is_retiring());
        let allocated = self.open().and_then(|open| open.store.allocate_for_user(&domain, bytes));
        let retiring = was_retiring || self.open().is_ok_and(|open| open.store.is_retiring());
        if matches!(allocated, Err(Error::OutOfMemory { .. })) && retiring && since.elapsed() < UNMAP_TIME {
            context
                .run_later(POLL_INTERVAL, move |actor, context| actor.allocate(domain, bytes, answer, since, context));
        } else {
            let _ = answer.send(allocated);
        }
    }

    /// Answers once neighbours have unmapped what is retiring.
    fn await_unmapping(&mut self, done: oneshot::Sender<Result<()>>, context: &mut Context<Self>) {
        let Ok(open) = &mut self.open else { return };
        open.store.sweep();
        if open.store.is_retiring() {
            context.run_later(POLL_INTERVAL, |actor, context| actor.await_unmapping(done, context));
        } else {
            let _ = done.send(Ok(()));
        }
    }
}

impl OpenDevice {
    fn is_working(&self) -> bool {
        self.lacks_kernel || self.streams.iter().any(|each| !each.waiting.is_empty())
    }

    /// Starts all work that can start. Returns whether there was any.
    fn unpark(&mut self) -> bool {
        let (mut all, mut has_begun) = (std::mem::take(&mut self.parked), false);
        self.lacks_kernel = false;
        all.retain_mut(|parked| {
            while let Some(is_ready) = self.prepare(parked).map(|is_ready| is_ready.then_some(())).transpose() {
                let (work, done) = parked.works.pop_front().expect("it was prepared");
                self.start(parked.sequence.channel, is_ready.map(|()| work), done);
                has_begun = true;
            }
            !parked.works.is_empty()
        });
        self.parked = all;
        has_begun
    }

    /// Maps or fetches the first work's inputs, and loads its kernel. Returns whether it can run now.
    fn prepare(&mut self, Parked { sequence, works, fetching }: &mut Parked) -> Result<bool> {
        let Some((work, _)) = works.front_mut() else { return Ok(false) };
        if sequence.is_abandoned.load(Relaxed) {
            return Err(Error::invalid("its call has ended"));
        }
        let mut fences = sequence.fences.lock();
        while let Some(fence) = fences.last() {
            if !fence.is_reached()? {
                return Ok(false);
            }
            fences.pop();
        }
        let lent =
            |work| Vec::from_iter(Work::inputs(work).into_iter().filter(|input| matches!(input, Input::Lent(_))));
        if let Some(fetched) = fetching {
            let Some(copies) = fetched.now_or_never() else { return Ok(false) };
            *fetching = None;
            for (input, copy) in lent(work).into_iter().zip(copies) {
                *input = Input::Local(copy?);
            }
        }
        let mut out_of_reach = Vec::new();
        for input in Work::inputs(work) {
            if let Input::Lent(loan) = *input {
                match self.store.map(&loan)? {
                    Some(span) => *input = Input::Local(span),
                    None => out_of_reach.push(self.device.clone().fetch(loan)),
                }
            }
        }
        if !out_of_reach.is_empty() {
            let (task, copies) = join_all(out_of_reach).remote_handle();
            actix::spawn(task);
            *fetching = Some(copies);
            return Ok(false);
        }
        let (cuda, Work::Fold(Some(Fold { reduction: Some(reduction), kernel, .. }))) = (&self.store.cuda, work) else {
            return Ok(true);
        };
        if !cuda.has_loaded(*reduction, kernel.as_ref()) {
            let Some(quiet) = cuda.all_gates_open() else {
                self.lacks_kernel = true;
                return Ok(false);
            };
            cuda.load(&quiet, *reduction, kernel.as_ref())?;
        }
        Ok(true)
    }

    /// Work that fails here still queues an empty batch, so that it finishes in its turn.
    fn start(&mut self, channel: usize, work: Result<Work>, done: Done) {
        let mut batch = Batch { store: &mut self.store, channel, ops: Vec::new(), temporaries: 0 };
        let (planned, mut ops) = (work.and_then(|work| batch.plan(work)), batch.ops);
        if planned.is_err() {
            self.store.recycle(std::mem::take(&mut ops));
        }
        self.streams[channel].stream.submit(ops);
        self.streams[channel].waiting.push_back((planned, done));
    }

    /// Reports the work that has finished. Returns whether there was any.
    fn collect(&mut self) -> bool {
        let mut any = false;
        for work_stream in &mut self.streams {
            while let Some((ops, ran)) = work_stream.stream.poll() {
                let bytes = match ops.last() {
                    Some(Op::Download { from, into }) => {
                        self.store.memory.staged(conga_core::wire::aligned_copy(&into[..from.len()]))
                    }
                    _ => Bytes::new(),
                };
                self.store.recycle(ops);
                let (planned, done) = work_stream.waiting.pop_front().expect("every batch has an entry");
                done(ran.and(planned).map(|span| WorkOutput { span, bytes }));
                any = true;
            }
        }
        any
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(SWEEP, |actor, _| {
            let Ok(open) = &mut actor.open else { return };
            open.store.tick();
            if !open.is_working() {
                open.device.stalled_ticks.store(0, Relaxed);
            }
        });
    }
}

impl Handler<Command> for DeviceActor {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Run(sequence, work, done) => {
                let open = match self.open() {
                    Ok(open) => open,
                    Err(error) => return done(Err(error)),
                };
                match open.parked.iter_mut().find(|parked| Arc::ptr_eq(&parked.sequence, &sequence)) {
                    Some(parked) => parked.works.push_back((work, done)),
                    None => open.parked.push(Parked { sequence, works: [(work, done)].into(), fetching: None }),
                }
                open.unpark();
                self.last_activity = Instant::now();
                if !self.polling {
                    self.poll(context);
                }
            }
            Command::Cuda(answer) => drop(answer.send(self.open().map(|open| open.store.cuda.clone()))),
            Command::Allocate(domain, bytes, answer) => self.allocate(domain, bytes, answer, Instant::now(), context),
            Command::Register(span) => {
                if let Ok(open) = &mut self.open {
                    open.store.register(span);
                }
            }
            Command::Unmap(request) => {
                if let Ok(open) = &mut self.open {
                    open.store.unmap(request);
                }
            }
            Command::Recall(is_all, done) => {
                if let Ok(open) = &mut self.open {
                    open.store.recall(is_all);
                }
                self.await_unmapping(done, context);
            }
            Command::Stop(halted, calls_ended) => {
                if let Ok(open) = &mut self.open {
                    open.streams.iter().for_each(|each| each.stream.finish());
                }
                drop(halted);
                let _ = calls_ended.recv();
                self.open = Err(Error::invalid("the rank has shut down"));
                System::current().stop();
            }
        }
    }
}
