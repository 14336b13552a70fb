//! Drives an origin's [`Operations`] on one target: takes them to the link within its credit, and brings the replies
//! back. The state is locked before the link.

mod rdma;
mod replies;
mod sending;
mod ticket;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Poll, ready};

use conga_core::limits::WINDOW_CREDIT;
use conga_core::memory::MemoryKind;
use conga_core::operations::{Batch, Operations};
use conga_core::wire::Priority;
use conga_core::wire::window::{Reply, Request, Verb};
use conga_core::{Error, NodeId, Result};
use conga_transport::{CreditCounter, Link, Wait, Worker};
use parking_lot::Mutex;
pub(super) use rdma::RdmaSlice;
pub use ticket::Ticket;

use super::on_device::Export;
use super::part::request;
use super::stream::{Reader, Writer};
use super::{Part, Unreported, Windows};

/// An operation that the queue's task carries out when its turn comes, because it cannot be packed as a request
/// beforehand.
pub(super) enum InTurn {
    Export(Export),
    Rdma(RdmaSlice),
}

struct State {
    operations: Operations<InTurn>,
    credit: CreditCounter<WINDOW_CREDIT>,
    requests: Writer,
    /// Whether its task has been started.
    is_sending: bool,
    /// The operation whose failure has [halted](conga_core::wire::window::Failure::halts) the target's writes, until
    /// a call has reported it.
    halt: Option<(u64, Error)>,
    /// The latest request that ends a halt.
    resumed_at: u64,
}

pub(super) struct OperationQueue {
    pub to: NodeId,
    pub link: Arc<Link>,
    worker: Arc<Worker>,
    unreported: Arc<Mutex<Unreported>>,
    /// The replies that have arrived, and one whose body is the next part, with that body's length. Only the thread
    /// that drives the worker locks it.
    replies: Mutex<(Reader, Option<(Reply, usize)>)>,
    state: Mutex<State>,
    /// The latest operation that the target has applied. This and the fields below are copies from the state, so that
    /// an access to mapped memory takes no lock.
    applied: AtomicU64,
    /// The latest operation that touches elements.
    last_access: AtomicU64,
    is_cut: AtomicBool,
    is_halted: AtomicBool,
}

impl OperationQueue {
    pub fn new(windows: &Windows, to: NodeId, cut: Option<Error>) -> Arc<Self> {
        let ((replies, applied, last_access), is_cut) = (Default::default(), cut.is_some().into());
        let (credit, requests, is_sending, halt, resumed_at) = Default::default();
        Arc::new(Self {
            to,
            link: windows.services.link(to.index()).expect("windows name members").clone(),
            worker: windows.services.worker.clone(),
            unreported: windows.unreported.clone(),
            replies,
            state: Mutex::new(State {
                operations: Operations::new(cut),
                credit,
                requests,
                is_sending,
                halt,
                resumed_at,
            }),
            is_halted: false.into(),
            applied,
            last_access,
            is_cut,
        })
    }

    /// Whether a direct access would overtake nothing, and reach a living rank.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.applied.load(Acquire) >= self.last_access.load(Relaxed) && !self.is_halted.load(Relaxed) && self.is_sound()
    }

    /// It asks the link too, since a user may hear of a loss from another protocol before the window actor has.
    #[inline]
    fn is_sound(&self) -> bool {
        !self.is_cut.load(Relaxed) && self.link.lost.get().is_none()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_sound() { Ok(()) } else { self.failure(&self.state.lock()).map_or(Ok(()), Err) }
    }

    fn failure(&self, state: &State) -> Option<Error> {
        state.operations.failure().cloned().or_else(|| self.link.loss())
    }

    fn enqueue(
        self: &Arc<Self>,
        state: &mut State,
        verb: Verb,
        priority: Priority,
        build: impl FnOnce(u64, &mut Batch<'_, InTurn>),
    ) -> Result<u64> {
        self.failure(state).map_or(Ok(()), Err)?;
        let (number, bytes) = state.operations.issue(verb, priority, build)?;
        if verb.is_access() {
            self.last_access.store(number, Relaxed);
        }
        if !std::mem::replace(&mut state.is_sending, true) {
            self.worker.spawn(self.clone().send());
        }
        self.link.memory.staging.add(MemoryKind::Host, bytes);
        Ok(number)
    }

    /// Adds an operation, which `verb` begins. `build` is given its number.
    pub fn submit(
        self: &Arc<Self>,
        part: &Arc<Part>,
        verb: Verb,
        priority: Priority,
        build: impl FnOnce(u64, &mut Batch<'_, InTurn>),
    ) -> Result<Ticket> {
        let mut state = self.state.lock();
        let number = self.enqueue(&mut state, verb, priority, build)?;
        state.operations.attend(number, verb);
        Ok(Ticket::new(self.clone(), part.clone(), number, verb))
    }

    pub fn ask(self: &Arc<Self>, part: &Arc<Part>, request: Request, body: &[u8]) -> Result<Ticket> {
        self.submit(part, request.verb, Priority::Realtime, |_, batch| batch.push(&request, body))
    }

    /// Sends a request that has no answer. It is dropped if the target is gone.
    pub fn tell(self: &Arc<Self>, request: Request) {
        let _ = self
            .enqueue(&mut self.state.lock(), request.verb, Priority::Realtime, |_, batch| batch.push(&request, &[]));
        self.worker.leave_sending();
    }

    /// Drops `value` once the accesses so far have been applied or the target is dead, and never if neither is known.
    pub fn outlive_accesses(&self, value: impl Send + 'static) {
        if self.applied.load(Acquire) < self.last_access.load(Relaxed) {
            let unneeded = self.state.lock().operations.outlive_accesses(value);
            drop(unneeded);
        }
    }

    /// Whether a flush has anything to wait for or to report.
    pub fn is_busy(&self) -> bool {
        let state = self.state.lock();
        state.operations.is_busy() || state.halt.is_some()
    }

    /// Ends a halt, for a call that is about to report it. Gives its cause.
    fn resume(self: &Arc<Self>, state: &mut State) -> Option<Error> {
        let ((_, cause), resume) = (state.halt.take()?, request(Verb::Resume, Default::default(), 0, 0));
        if let Ok(number) = self.enqueue(state, Verb::Resume, Priority::Realtime, |_, batch| batch.push(&resume, &[])) {
            state.resumed_at = number;
            self.last_access.store(number, Relaxed);
        }
        self.is_halted.store(false, Relaxed);
        Some(cause)
    }

    /// Waits until the accesses and notices so far have been applied.
    pub fn drain(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send + use<> {
        let (queue, last) = (self.clone(), self.state.lock().operations.last_flushed());
        poll_fn(move |context| queue.state.lock().operations.poll_applied(last, context.waker()))
    }

    /// As `drain`, for a user's call. It has the window's deadline, and a failure that it returns counts as reported.
    pub fn flush(self: &Arc<Self>, part: &Arc<Part>) -> impl Future<Output = Result<()>> + Send + use<> {
        let (queue, part, mut wait) = (self.clone(), part.clone(), Wait::Fresh);
        let last = self.state.lock().operations.last_flushed();
        let mut timer = part.timer();
        poll_fn(move |context| {
            queue.state.lock().operations.hurry();
            ready!(wait.poll(&queue.worker, context, || queue.applied.load(Acquire) >= last));
            let mut state = queue.state.lock();
            let Poll::Ready(drained) = state.operations.poll_applied(last, context.waker()) else {
                drop(state);
                let describe = || format!("flushing window {:?} of rank {}", part.name, queue.to.0);
                return timer.poll(&part.waits, context.waker(), describe).map(Err);
            };
            if drained.is_err() {
                state.operations.note_reported();
                queue.unreported.lock().by_target.remove(&queue.to);
            }
            Poll::Ready(drained.and(queue.resume(&mut state).map_or(Ok(()), Err)))
        })
    }

    /// Has shutdown report an operation that nobody waited for and that was never applied, unless a flush does.
    fn note_loss(&self, state: &State) {
        if let Some(error) = state.operations.unreported_loss() {
            self.unreported.lock().by_target.insert(self.to, error.clone());
        }
    }
}
