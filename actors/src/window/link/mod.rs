//! An origin's operations on one target, in their order: what is still to be sent, and who waits for what.

mod carrying;
mod ticket;

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use actix::Addr;
use conga_core::limits::{self, WINDOW_BACKLOG};
use conga_core::memory::{Domain, MemoryKind};
use conga_core::wire::window::{Request, Verb};
use conga_core::{Error, NodeId, Result};
use parking_lot::{Mutex, MutexGuard};
pub use ticket::Ticket;

use super::Part;
use super::actor::{Command, WindowActor};
use super::batch::{Batch, Outgoing};
use super::courier::Courier;
use super::transport::Neighbour;

/// Unhurried requests go once there are this many bytes of them.
const BATCH_BYTES: usize = 32 << 10;
/// How long a task that waits for a reply looks for it, before it lets its thread sleep.
const POLL_TIME: Duration = Duration::from_micros(200);
/// After this, other threads get the CPU between looks, in case the target is waiting for it.
const SELFISH_TIME: Duration = Duration::from_micros(50);

#[derive(Default)]
struct Wait {
    waker: Option<Waker>,
    data: Vec<u8>,
    failure: Option<Error>,
    answered: bool,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    /// The latest access or notice.
    last_flushed: u64,
    out: VecDeque<Outgoing>,
    /// The bytes of requests that are not yet written.
    backlog: usize,
    /// Somebody waits for what is in `out`.
    hurried: bool,
    writer: Option<Waker>,
    waits: BTreeMap<u64, Wait>,
    /// Those that wait for room, or for all operations up to some number.
    watchers: Vec<Waker>,
    /// What must outlive an operation.
    kept: VecDeque<(u64, Box<dyn Send>)>,
    /// The latest operation whose failure only a flush or shutdown would report.
    unattended: u64,
    cut: Option<Error>,
    reader: Option<Waker>,
}

impl Queue {
    fn hurry(&mut self) {
        if !self.out.is_empty() && !std::mem::replace(&mut self.hurried, true) {
            self.writer.take().into_iter().for_each(Waker::wake);
        }
    }

    fn watch<T>(&mut self, waker: &Waker) -> Poll<T> {
        self.hurry();
        if !self.watchers.last().is_some_and(|last| last.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
        Poll::Pending
    }
}

pub(super) struct Link {
    pub to: NodeId,
    pub neighbour: OnceLock<Arc<Neighbour>>,
    pub courier: OnceLock<Arc<Courier>>,
    actor: Addr<WindowActor>,
    staging: Domain,
    polls: bool,
    queue: Mutex<Queue>,
    /// The latest operation that the target has applied, and the latest that touches elements.
    applied: AtomicU64,
    last_access: AtomicU64,
    is_cut: AtomicBool,
}

impl Link {
    pub fn new(to: NodeId, actor: Addr<WindowActor>, staging: Domain, polls: bool, cut: Option<Error>) -> Arc<Self> {
        let ((neighbour, courier, applied, last_access), is_cut) = (Default::default(), cut.is_some().into());
        Arc::new(Self {
            to,
            neighbour,
            courier,
            actor,
            staging,
            polls,
            queue: Mutex::new(Queue { cut, ..Queue::default() }),
            applied,
            last_access,
            is_cut,
        })
    }

    /// Whether a direct access would overtake nothing, and reach a living rank.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.applied.load(Acquire) >= self.last_access.load(Relaxed) && !self.is_cut.load(Relaxed)
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_cut.load(Relaxed) { self.queue.lock().cut.clone().map_or(Ok(()), Err) } else { Ok(()) }
    }

    /// For a wait that began at `since` and goes on. While it is young, its thread runs the link and looks again
    /// at once, since waking it would take as long as the reply.
    fn attend(&self, since: &mut Option<Instant>, waker: &Waker) {
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited >= POLL_TIME || !self.polls {
            return self.hand_back();
        }
        self.courier.get().into_iter().for_each(|courier| courier.help());
        if waited >= SELFISH_TIME || self.courier.get().is_none() {
            std::thread::yield_now();
        }
        waker.wake_by_ref();
    }

    fn hand_back(&self) {
        self.courier.get().into_iter().for_each(|courier| courier.hand_back());
    }

    /// Unlocks the queue, and sends its latest operation if that is the only one. Others gather for a batch.
    fn dispatch(&self, queue: MutexGuard<'_, Queue>) {
        let is_alone = queue.hurried && queue.issued == self.applied.load(Relaxed) + 1;
        drop(queue);
        match self.courier.get() {
            Some(courier) if is_alone => courier.push(),
            _ => {}
        }
    }

    fn enqueue(
        self: &Arc<Self>,
        queue: &mut Queue,
        verb: Verb,
        hurry: bool,
        build: impl FnOnce(u64, &mut Batch<'_>),
    ) -> Result<u64> {
        queue.cut.clone().map_or(Ok(()), Err)?;
        if verb.is_flushed() {
            limits::check("bytes of window operations that wait for one rank", WINDOW_BACKLOG.1, queue.backlog)?;
            queue.last_flushed = queue.issued + 1;
        }
        queue.issued += 1;
        if verb.is_access() {
            self.last_access.store(queue.issued, Relaxed);
        }
        if queue.issued == 1 {
            self.actor.do_send(Command::Dial(self.clone()));
        }
        if queue.out.is_empty() {
            queue.writer.take().into_iter().for_each(Waker::wake);
        }
        let bytes = Batch::add_to(&mut queue.out, |batch| build(queue.issued, batch));
        queue.backlog += bytes;
        self.staging.add(MemoryKind::Host, bytes);
        if hurry || queue.backlog >= BATCH_BYTES {
            queue.hurry();
        }
        Ok(queue.issued)
    }

    /// Adds an operation, which `verb` begins. `build` is given its number.
    pub fn submit(
        self: &Arc<Self>,
        part: &Arc<Part>,
        verb: Verb,
        hurry: bool,
        build: impl FnOnce(u64, &mut Batch<'_>),
    ) -> Result<Ticket> {
        let mut queue = self.queue.lock();
        let number = self.enqueue(&mut queue, verb, hurry, build)?;
        queue.waits.insert(number, Wait::default());
        self.dispatch(queue);
        Ok(Ticket::new(self.clone(), part.clone(), number, verb))
    }

    pub fn ask(self: &Arc<Self>, part: &Arc<Part>, request: Request, body: &[u8]) -> Result<Ticket> {
        self.submit(part, request.verb, true, |_, batch| batch.push(&request, body))
    }

    /// For a request that has no answer, and does not matter if the target is gone.
    pub fn tell(self: &Arc<Self>, request: Request) {
        let _ = self.enqueue(&mut self.queue.lock(), request.verb, true, |_, batch| batch.push(&request, &[]));
        self.courier.get().into_iter().for_each(|courier| courier.push());
    }

    /// Drops `value` once the accesses so far have been applied, and never if that cannot be known.
    pub fn outlive_accesses(&self, value: impl Send + 'static) {
        let last = self.last_access.load(Relaxed);
        if self.applied.load(Acquire) >= last {
            return;
        }
        let mut queue = self.queue.lock();
        if self.applied.load(Relaxed) >= last {
            drop(queue);
        } else if queue.cut.is_some() {
            std::mem::forget(value);
        } else {
            queue.hurry();
            queue.kept.push_back((last, Box::new(value)));
        }
    }

    /// Whether an operation that a flush must wait for is not yet applied.
    pub fn is_busy(&self) -> bool {
        self.queue.lock().last_flushed > self.applied.load(Acquire)
    }

    /// Waits until the accesses and notices so far have been applied.
    pub fn drain(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send + Unpin + use<> {
        let (link, last) = (self.clone(), self.queue.lock().last_flushed);
        poll_fn(move |context| {
            let mut queue = link.queue.lock();
            match queue.cut.clone() {
                _ if link.applied.load(Acquire) >= last => Poll::Ready(Ok(())),
                Some(error) => Poll::Ready(Err(error)),
                None => queue.watch(context.waker()),
            }
        })
    }

    /// As `drain`, for a user, who then knows of a loss.
    pub fn flush(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send + use<> {
        let (link, mut drained, mut since) = (self.clone(), self.drain(), None);
        poll_fn(move |context| {
            let drained = Pin::new(&mut drained).poll(context);
            match drained {
                Poll::Pending => link.attend(&mut since, context.waker()),
                Poll::Ready(Err(_)) => link.queue.lock().unattended = 0,
                Poll::Ready(Ok(())) => {}
            }
            drained
        })
    }

    /// Why an operation that nobody waited for was never applied, unless a flush has said so.
    pub fn loss(&self) -> Option<Error> {
        let queue = self.queue.lock();
        queue.cut.clone().filter(|_| queue.unattended > self.applied.load(Acquire))
    }
}
