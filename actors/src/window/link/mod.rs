//! An origin's operations on one target, in their order: what is still to be sent, and who waits for what.
//!
//! A link is dialled at its first operation. If that fails while the target lives, say for want of a descriptor, the
//! operations so far are *refused*, and the next one dials again. Once it has been open, a link that ends is *cut* for
//! good, since the target has then given this rank's locks to others.

mod carrying;
mod ticket;

use std::collections::VecDeque;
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
use conga_core::pending::Pending;
use conga_core::wire::window::{Request, Verb};
use conga_core::{Error, NodeId, Result};
use parking_lot::{Mutex, MutexGuard};
pub use ticket::Ticket;

use super::actor::{Command, WindowActor};
use super::batch::{Batch, Outgoing};
use super::courier::Courier;
use super::transport::Neighbour;
use super::{Part, Untold, Windows};

/// Unhurried requests go once there are this many bytes of them.
const BATCH_BYTES: usize = 32 << 10;
/// How long a task that waits for a reply looks for it, before it lets its thread sleep.
const POLL_TIME: Duration = Duration::from_micros(200);
/// After this, other threads get the CPU between looks, in case the target is waiting for it.
const SELFISH_TIME: Duration = Duration::from_micros(50);

/// What has come back of an operation that has not ended.
struct Progress {
    data: Vec<u8>,
    /// An operation that failed may have further requests on their way.
    failure: Option<Error>,
    is_deferred: bool,
}

impl Progress {
    fn end(&mut self) -> Result<Vec<u8>> {
        self.failure.take().map_or(Ok(std::mem::take(&mut self.data)), Err)
    }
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
    calls: Pending<Result<Vec<u8>>, Progress>,
    /// Those that wait for room, or for all operations up to some number.
    watchers: Vec<Waker>,
    /// What must outlive an operation.
    kept: VecDeque<(u64, Box<dyn Send>)>,
    /// The latest operation whose failure only a flush or shutdown would report.
    unattended: u64,
    cut: Option<Error>,
    /// The target will never act on anything again.
    is_dead: bool,
    reader: Option<Waker>,
}

impl Queue {
    fn hurry(&mut self) {
        if !self.out.is_empty() && !std::mem::replace(&mut self.hurried, true) {
            self.writer.take().into_iter().for_each(Waker::wake);
        }
    }

    fn watch(&mut self, waker: &Waker) {
        self.hurry();
        if !self.watchers.last().is_some_and(|last| last.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
    }
}

pub(super) struct Link {
    pub to: NodeId,
    pub neighbour: OnceLock<Arc<Neighbour>>,
    pub courier: OnceLock<Arc<Courier>>,
    actor: Addr<WindowActor>,
    staging: Domain,
    untold: Arc<Mutex<Untold>>,
    polls: bool,
    queue: Mutex<Queue>,
    /// The latest operation that the target has applied, and the latest that touches elements.
    applied: AtomicU64,
    last_access: AtomicU64,
    is_cut: AtomicBool,
}

impl Link {
    pub fn new(windows: &Windows, to: NodeId, cut: Option<Error>) -> Arc<Self> {
        let ((neighbour, courier, applied, last_access), is_cut) = (Default::default(), cut.is_some().into());
        Arc::new(Self {
            to,
            neighbour,
            courier,
            actor: windows.actor.get().expect("it starts with its rank").clone(),
            staging: windows.memory.staging.clone(),
            untold: windows.untold.clone(),
            polls: windows.polls,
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
    /// at once, since waking it would take as long as the reply. Returns whether it does.
    fn attend(&self, since: &mut Option<Instant>, waker: &Waker) -> bool {
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited >= POLL_TIME || !self.polls {
            self.hand_back();
            return false;
        }
        self.courier.get().into_iter().for_each(|courier| courier.help());
        if waited >= SELFISH_TIME || self.courier.get().is_none() {
            std::thread::yield_now();
        }
        waker.wake_by_ref();
        true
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
        queue.calls.open(number, Progress { data: Vec::new(), failure: None, is_deferred: verb.is_deferred() });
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

    /// Drops `value` once the accesses so far have been applied or the target is dead, and never if neither is known.
    pub fn outlive_accesses(&self, value: impl Send + 'static) {
        let last = self.last_access.load(Relaxed);
        if self.applied.load(Acquire) >= last {
            return;
        }
        let mut queue = self.queue.lock();
        if self.applied.load(Relaxed) >= last || queue.is_dead {
            drop(queue);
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
                None => {
                    queue.watch(context.waker());
                    Poll::Pending
                }
            }
        })
    }

    /// As `drain`, for a user, who then knows of a loss.
    pub fn flush(self: &Arc<Self>, part: &Arc<Part>) -> impl Future<Output = Result<()>> + Send + use<> {
        let (link, part, mut drained, mut since) = (self.clone(), part.clone(), self.drain(), None);
        let mut timer = part.timer();
        poll_fn(move |context| {
            let drained = Pin::new(&mut drained).poll(context);
            match drained {
                Poll::Pending if !link.attend(&mut since, context.waker()) => {
                    let describe = || format!("flushing window {:?} of rank {}", part.name, link.to.0);
                    return timer.poll(&part.waits, context.waker(), describe).map(Err);
                }
                Poll::Ready(Err(_)) => {
                    let mut queue = link.queue.lock();
                    queue.unattended = 0;
                    link.untold.lock().by_link.remove(&link.to);
                }
                _ => {}
            }
            drained
        })
    }

    /// Has shutdown report an operation that nobody waited for and that was never applied, unless a flush does.
    fn note_loss(&self, queue: &Queue) {
        if let Some(error) = queue.cut.as_ref().filter(|_| queue.unattended > self.applied.load(Acquire)) {
            self.untold.lock().by_link.insert(self.to, error.clone());
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A target that is only silent may yet act on them.
        self.queue.get_mut().kept.drain(..).for_each(std::mem::forget);
    }
}
