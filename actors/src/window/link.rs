//! An origin's operations on one target, in their order: what is still to be sent, and who waits for what.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use actix::Addr;
use conga_core::limits::{self, SLICE_BYTES, WINDOW_BACKLOG};
use conga_core::memory::{Domain, MemoryKind};
use conga_core::wire::window::{Request, Verb};
use conga_core::{Error, NodeId, Result};
use parking_lot::{Mutex, MutexGuard};

use super::Part;
use super::actor::{Command, WindowActor};
use super::courier::Courier;
use super::on_device::Export;
use super::transport::Neighbour;

/// Unhurried requests go once there are this many bytes of them.
const BATCH_BYTES: usize = 32 << 10;
/// How long a task that waits for a reply looks for it, before it lets its thread sleep.
const POLL_TIME: Duration = Duration::from_micros(200);
/// After this, other threads get the CPU between looks, in case the target is waiting for it.
const SELFISH_TIME: Duration = Duration::from_micros(50);

pub(super) enum Outgoing {
    Requests(Vec<u8>),
    /// An operation on GPU memory, whose requests are made in their turn.
    Export(u64, Box<Export>),
}

/// Requests that are being added to a link.
pub(super) struct Batch<'a>(&'a mut VecDeque<Outgoing>, usize);

impl Batch<'_> {
    #[inline]
    pub fn push(&mut self, request: &Request, body: &[u8]) {
        if !matches!(self.0.back(), Some(Outgoing::Requests(last)) if last.len() + body.len() < SLICE_BYTES) {
            self.0.push_back(Outgoing::Requests(Vec::new()));
        }
        let Some(Outgoing::Requests(last)) = self.0.back_mut() else { unreachable!("one was just added") };
        let before = last.len();
        request.write(body, last);
        self.1 += last.len() - before;
    }

    pub fn apart(build: impl FnOnce(&mut Batch<'_>)) -> (VecDeque<Outgoing>, usize) {
        let mut requests = VecDeque::new();
        let mut batch = Batch(&mut requests, 0);
        build(&mut batch);
        let bytes = batch.1;
        (requests, bytes)
    }

    pub fn append(&mut self, (requests, bytes): (VecDeque<Outgoing>, usize)) {
        self.0.extend(requests);
        self.1 += bytes;
    }

    pub fn export(&mut self, operation: u64, export: Export) {
        self.0.push_back(Outgoing::Export(operation, Box::new(export)));
    }
}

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
        let mut batch = Batch(&mut queue.out, 0);
        build(queue.issued, &mut batch);
        queue.backlog += batch.1;
        self.staging.add(MemoryKind::Host, batch.1);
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
        Ok(Ticket { link: self.clone(), part: part.clone(), number, verb, since: None, ended: false })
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

    /// Waits for something to send. If `patient`, only what is hurried counts.
    pub async fn work(&self, patient: bool) -> bool {
        poll_fn(|context| {
            let mut queue = self.queue.lock();
            if queue.hurried || !(patient || queue.out.is_empty()) {
                return Poll::Ready(queue.hurried);
            }
            queue.writer = Some(context.waker().clone());
            Poll::Pending
        })
        .await
    }

    pub fn next(&self) -> Option<Outgoing> {
        let mut queue = self.queue.lock();
        let next = queue.out.pop_front();
        queue.hurried &= !queue.out.is_empty();
        next
    }

    pub fn written(&self, bytes: usize) {
        let mut queue = self.queue.lock();
        // A cut has given it all back.
        let bytes = bytes.min(queue.backlog);
        self.staging.subtract(MemoryKind::Host, bytes);
        queue.backlog -= bytes;
        if (WINDOW_BACKLOG.0.saturating_sub(bytes)..WINDOW_BACKLOG.0).contains(&queue.backlog) {
            queue.watchers.drain(..).for_each(Waker::wake);
        }
    }

    pub fn applied(&self, last: u64) -> Result<()> {
        let mut queue = self.queue.lock();
        let first = self.applied.load(Relaxed) + 1;
        if !(first..=queue.issued).contains(&last) {
            return Err(Error::malformed("a window's target applied an operation that is not the next"));
        }
        self.applied.store(last, Release);
        queue.waits.range_mut(first..=last).filter_map(|(_, wait)| wait.waker.take()).for_each(Waker::wake);
        queue.watchers.drain(..).for_each(Waker::wake);
        let ended = queue.kept.iter().take_while(|(number, _)| *number <= last).count();
        let kept: Vec<_> = queue.kept.drain(..ended).collect();
        // Dropping a lock may use this link.
        drop((queue, kept));
        Ok(())
    }

    pub fn fetched(&self, number: u64, data: Vec<u8>, answers: bool) {
        if let Some(wait) = self.queue.lock().waits.get_mut(&number) {
            if wait.data.is_empty() {
                wait.data = data
            } else {
                wait.data.extend(data)
            }
            wait.answered = answers;
            wait.waker.take_if(|_| answers).into_iter().for_each(Waker::wake);
        }
    }

    /// Gives the error back if nobody waits for the operation.
    pub fn fail(&self, number: u64, error: Error) -> Option<Error> {
        let mut queue = self.queue.lock();
        let Some(wait) = queue.waits.get_mut(&number) else { return Some(error) };
        wait.failure.get_or_insert(error);
        wait.waker.take().into_iter().for_each(Waker::wake);
        None
    }

    /// Fails everything that waits, and all that comes later.
    pub fn cut(&self, error: &Error) {
        let mut guard = self.queue.lock();
        let queue = &mut *guard;
        queue.cut.get_or_insert_with(|| error.clone());
        self.is_cut.store(true, Relaxed);
        self.staging.subtract(MemoryKind::Host, std::mem::take(&mut queue.backlog));
        let waits = queue.waits.values_mut().filter_map(|wait| wait.waker.take());
        waits.chain(queue.watchers.drain(..)).chain(queue.reader.take()).for_each(Waker::wake);
        // A target that is only silent may yet act on them.
        std::mem::forget(std::mem::take(&mut queue.kept));
        let unsent = std::mem::take(&mut queue.out);
        drop((guard, unsent));
    }

    pub async fn until_cut(&self) {
        poll_fn(|context| {
            let mut queue = self.queue.lock();
            queue.reader = Some(context.waker().clone());
            if queue.cut.is_some() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

/// Resolves to what an operation fetched. If it is dropped earlier, the operation goes on, and its window's next
/// flush reports a failure.
pub struct Ticket {
    link: Arc<Link>,
    part: Arc<Part>,
    pub(super) number: u64,
    verb: Verb,
    since: Option<Instant>,
    ended: bool,
}

impl Ticket {
    /// Lets the operation go on alone, and waits only while too much is queued.
    pub fn release(self) -> impl Future<Output = ()> + Send + use<> {
        let link = self.link.clone();
        poll_fn(move |context| {
            let mut queue = link.queue.lock();
            if queue.backlog < WINDOW_BACKLOG.0 {
                return Poll::Ready(());
            }
            link.hand_back();
            queue.watch(context.waker())
        })
    }
}

impl Future for Ticket {
    type Output = Result<Vec<u8>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { link, number, verb, since, ended, .. } = &mut *self;
        let mut guard = link.queue.lock();
        let queue = &mut *guard;
        let wait = queue.waits.get_mut(number).expect("a ticket is not polled after its result");
        let waits = matches!(verb, Verb::Describe | Verb::Lock | Verb::Fence);
        let done = if waits { wait.answered } else { link.applied.load(Acquire) >= *number };
        // An operation that failed may have further requests on their way.
        let failure = wait.failure.take_if(|_| waits || done).or_else(|| queue.cut.clone().filter(|_| !done));
        if done || failure.is_some() {
            *ended = true;
            let data = queue.waits.remove(number).map(|wait| wait.data).unwrap_or_default();
            return Poll::Ready(failure.map_or(Ok(data), Err));
        }
        wait.waker = Some(context.waker().clone());
        queue.hurry();
        drop(guard);
        // The actor's own tasks wait for these.
        if !matches!(verb, Verb::Feed | Verb::Describe) {
            link.attend(since, context.waker());
        }
        Poll::Pending
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.ended {
            return;
        }
        let mut queue = self.link.queue.lock();
        let failure = queue.waits.remove(&self.number).and_then(|wait| wait.failure);
        if self.verb.is_flushed() {
            queue.unattended = queue.unattended.max(self.number);
            failure.into_iter().for_each(|error| self.part.record_loss(error));
        }
    }
}
