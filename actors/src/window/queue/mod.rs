//! An origin's operations on one target, in their order: what is still to be sent, and who waits for what.
//!
//! An operation is *queued*, then *sent* by the queue's task once there is credit, and *applied* when the target says
//! so. A queue whose target is lost is *cut*, and fails everything from then on. Its state is locked before the link.

mod replies;
mod sending;
mod ticket;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Poll, Waker, ready};

use conga_core::limits::{self, WINDOW_BACKLOG, WINDOW_CREDIT};
use conga_core::memory::MemoryKind;
use conga_core::pending::Pending;
use conga_core::wire::Priority;
use conga_core::wire::window::{Reply, Request, Verb};
use conga_core::{Error, NodeId, Result};
use conga_transport::{CreditCounter, Link, Wait, Worker};
use parking_lot::Mutex;
pub use ticket::Ticket;

use super::batch::{Batch, Outgoing};
use super::stream::{Reader, Writer};
use super::{Part, Untold, Windows};

/// Unhurried requests go once there are this many bytes of them, or nothing else is on its way.
const BATCH_BYTES: usize = 32 << 10;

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
struct State {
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
    credit: CreditCounter<WINDOW_CREDIT>,
    requests: Writer,
    /// Whether its task has been started.
    is_sending: bool,
}

impl State {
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

pub(super) struct OperationQueue {
    pub to: NodeId,
    pub link: Arc<Link>,
    worker: Arc<Worker>,
    untold: Arc<Mutex<Untold>>,
    /// With the reply whose body is the next part, and that body's length. Only the worker's holder locks it.
    replies: Mutex<(Reader, Option<(Reply, usize)>)>,
    state: Mutex<State>,
    /// The latest operation that the target has applied, and the latest that touches elements.
    applied: AtomicU64,
    last_access: AtomicU64,
    is_cut: AtomicBool,
}

impl OperationQueue {
    pub fn new(windows: &Windows, to: NodeId, cut: Option<Error>) -> Arc<Self> {
        let ((replies, applied, last_access), is_cut) = (Default::default(), cut.is_some().into());
        Arc::new(Self {
            to,
            link: windows.services.link(to.index()).expect("windows name members").clone(),
            worker: windows.services.worker.clone(),
            untold: windows.untold.clone(),
            replies,
            state: Mutex::new(State { cut, ..State::default() }),
            applied,
            last_access,
            is_cut,
        })
    }

    /// Whether a direct access would overtake nothing, and reach a living rank.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.applied.load(Acquire) >= self.last_access.load(Relaxed) && self.is_sound()
    }

    /// A user may hear of a loss from another protocol before the window actor has.
    #[inline]
    fn is_sound(&self) -> bool {
        !self.is_cut.load(Relaxed) && self.link.lost.get().is_none()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_sound() { Ok(()) } else { self.failure(&self.state.lock()).map_or(Ok(()), Err) }
    }

    fn failure(&self, state: &State) -> Option<Error> {
        state.cut.clone().or_else(|| self.link.loss())
    }

    fn enqueue(
        self: &Arc<Self>,
        state: &mut State,
        verb: Verb,
        priority: Priority,
        build: impl FnOnce(u64, &mut Batch<'_>),
    ) -> Result<u64> {
        self.failure(state).map_or(Ok(()), Err)?;
        if verb.is_flushed() {
            limits::check("bytes of window operations that wait for one rank", WINDOW_BACKLOG.1, state.backlog)?;
            state.last_flushed = state.issued + 1;
        }
        state.issued += 1;
        if verb.is_access() {
            self.last_access.store(state.issued, Relaxed);
        }
        if !std::mem::replace(&mut state.is_sending, true) {
            self.worker.spawn(self.clone().send());
        }
        if state.out.is_empty() {
            state.writer.take().into_iter().for_each(Waker::wake);
        }
        let bytes = Batch::add_to(&mut state.out, priority, |batch| build(state.issued, batch));
        state.backlog += bytes;
        self.link.memory.staging.add(MemoryKind::Host, bytes);
        if priority != Priority::Bulk || state.backlog >= BATCH_BYTES {
            state.hurry();
        }
        Ok(state.issued)
    }

    /// Adds an operation, which `verb` begins. `build` is given its number.
    pub fn submit(
        self: &Arc<Self>,
        part: &Arc<Part>,
        verb: Verb,
        priority: Priority,
        build: impl FnOnce(u64, &mut Batch<'_>),
    ) -> Result<Ticket> {
        let mut state = self.state.lock();
        let number = self.enqueue(&mut state, verb, priority, build)?;
        state.calls.open(number, Progress { data: Vec::new(), failure: None, is_deferred: verb.is_deferred() });
        Ok(Ticket::new(self.clone(), part.clone(), number, verb))
    }

    pub fn ask(self: &Arc<Self>, part: &Arc<Part>, request: Request, body: &[u8]) -> Result<Ticket> {
        self.submit(part, request.verb, Priority::Realtime, |_, batch| batch.push(&request, body))
    }

    /// For a request that has no answer, and does not matter if the target is gone.
    pub fn tell(self: &Arc<Self>, request: Request) {
        let _ = self
            .enqueue(&mut self.state.lock(), request.verb, Priority::Realtime, |_, batch| batch.push(&request, &[]));
        self.worker.leave_sending();
    }

    /// Drops `value` once the accesses so far have been applied or the target is dead, and never if neither is known.
    pub fn outlive_accesses(&self, value: impl Send + 'static) {
        let last = self.last_access.load(Relaxed);
        if self.applied.load(Acquire) >= last {
            return;
        }
        let mut state = self.state.lock();
        if self.applied.load(Relaxed) >= last || state.is_dead {
            drop(state);
        } else {
            state.hurry();
            state.kept.push_back((last, Box::new(value)));
        }
    }

    /// Whether an operation that a flush must wait for is not yet applied.
    pub fn is_busy(&self) -> bool {
        self.state.lock().last_flushed > self.applied.load(Acquire)
    }

    /// Waits until the accesses and notices so far have been applied.
    pub fn drain(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send + Unpin + use<> {
        let (queue, last) = (self.clone(), self.state.lock().last_flushed);
        poll_fn(move |context| {
            let mut state = queue.state.lock();
            match state.cut.clone() {
                _ if queue.applied.load(Acquire) >= last => Poll::Ready(Ok(())),
                Some(error) => Poll::Ready(Err(error)),
                None => {
                    state.watch(context.waker());
                    Poll::Pending
                }
            }
        })
    }

    /// As `drain`, for a user, who then knows of a loss.
    pub fn flush(self: &Arc<Self>, part: &Arc<Part>) -> impl Future<Output = Result<()>> + Send + use<> {
        let (queue, part, mut drained, mut wait) = (self.clone(), part.clone(), self.drain(), Wait::Fresh);
        let (last, mut timer) = (self.state.lock().last_flushed, part.timer());
        poll_fn(move |context| {
            queue.state.lock().hurry();
            ready!(wait.poll(&queue.worker, context, || queue.applied.load(Acquire) >= last));
            let drained = Pin::new(&mut drained).poll(context);
            match drained {
                Poll::Pending => {
                    let describe = || format!("flushing window {:?} of rank {}", part.name, queue.to.0);
                    return timer.poll(&part.waits, context.waker(), describe).map(Err);
                }
                Poll::Ready(Err(_)) => {
                    let mut state = queue.state.lock();
                    state.unattended = 0;
                    queue.untold.lock().by_target.remove(&queue.to);
                }
                _ => {}
            }
            drained
        })
    }

    /// Has shutdown report an operation that nobody waited for and that was never applied, unless a flush does.
    fn note_loss(&self, state: &State) {
        if let Some(error) = state.cut.as_ref().filter(|_| state.unattended > self.applied.load(Acquire)) {
            self.untold.lock().by_target.insert(self.to, error.clone());
        }
    }
}

impl Drop for OperationQueue {
    fn drop(&mut self) {
        // A target that is only silent may yet act on them.
        self.state.get_mut().kept.drain(..).for_each(std::mem::forget);
    }
}
