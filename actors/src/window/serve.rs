//! Applies one origin's requests to this rank's parts, in their order. It is a task of the worker.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use conga_core::limits::{self, SLICE_BYTES, WINDOW_CREDIT};
use conga_core::operations::FULL_BYTES;
use conga_core::wire::window::{Failure, Outcome, Reply, Request, Verb, unpack};
use conga_core::wire::{Header, Kind, Priority, encode};
use conga_core::{Departure, Error, NodeId, Result, Revocation};
use conga_transport::{Body, CreditCounter, Link};
use futures::FutureExt;
use futures::future::{AbortHandle, Abortable, select};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::stream::{Arrived, Reader, Writer};
use super::{Action, Notice, Part, Windows, locking};

/// The requests that have come from one origin.
pub(super) struct Inbox {
    state: Mutex<InboxState>,
    server: AbortHandle,
}

#[derive(Default)]
struct InboxState {
    requests: Reader,
    credit: CreditCounter<WINDOW_CREDIT>,
    /// Set while the server waits for a request.
    waker: Option<Waker>,
}

impl Inbox {
    pub fn serve(windows: &Arc<Windows>, link: &Arc<Link>) -> Arc<Self> {
        let (server, registration) = AbortHandle::new_pair();
        let inbox = Arc::new(Self { state: Mutex::default(), server });
        let replies = Arc::new(Replies { link: link.clone(), me: windows.me, state: Mutex::default() });
        let (locks, fetched, serving) = Default::default();
        let server = Server {
            windows: windows.clone(),
            inbox: inbox.clone(),
            replies,
            number: 1,
            confirmed: 0,
            last_failed: 0,
            is_halted: false,
            serving,
            locks,
            fetched,
        };
        let (services, origin) = (windows.services.clone(), link.id);
        let served =
            server.run().map(move |Err(error)| services.give_up_on(origin, Departure::Unreachable(error.to_string())));
        windows.spawn(Abortable::new(served, registration).map(drop));
        inbox
    }

    pub fn push(&self, link: &Link, header: &Header, body: Body<'_>) -> Result<()> {
        let InboxState { requests, credit, waker } = &mut *self.state.lock();
        if header.tag < header.len.into() || !credit.arrive(header.tag as u32 as usize) {
            return Err(Error::malformed("a window's request came without credit"));
        }
        if let Some(waker) = waker.take() {
            waker.wake();
        }
        requests.push(link, header, body)
    }

    /// Stops the server. A request that it is applying may still finish, so call this under the worker's lock.
    pub fn close(&self) {
        self.server.abort();
    }

    async fn next(&self) -> Arrived {
        poll_fn(|context| {
            let mut state = self.state.lock();
            if let Some(arrived) = state.requests.pop() {
                return Poll::Ready(arrived);
            }
            state.waker = Some(context.waker().clone());
            Poll::Pending
        })
        .await
    }
}

struct Replies {
    link: Arc<Link>,
    me: NodeId,
    /// The stream of replies, and the part that is being packed for it.
    state: Mutex<(Writer, Vec<u8>)>,
}

impl Replies {
    fn add(&self, operation: u64, outcome: Outcome, body: &[u8], priority: Priority) {
        let (writer, part) = &mut *self.state.lock();
        let is_packed = Reply { operation, outcome }.write(body, part);
        if !is_packed || part.len() > FULL_BYTES {
            writer.send_packed(&self.link, Kind::WindowReplies, priority, 0, part);
            part.clear();
        }
        if !is_packed {
            writer.send_body(&self.link, Kind::WindowReplies, priority, 0, Body::Borrowed(body));
        }
    }

    fn fail(&self, operation: u64, request: &Request, error: Error, halts: bool) {
        let (cause, is_loss) = (Revocation::caused_by(self.me.index(), &error), request.verb.is_flushed());
        let failure = encode(&Failure { window: request.window, cause, is_loss, halts });
        self.add(operation, Outcome::Failed, &failure, Priority::Realtime);
    }

    fn flush(&self, priority: Priority, refund: usize) {
        let (writer, part) = &mut *self.state.lock();
        writer.send_packed(&self.link, Kind::WindowReplies, priority, refund, part);
        part.clear();
    }
}

struct Server {
    windows: Arc<Windows>,
    inbox: Arc<Inbox>,
    replies: Arc<Replies>,
    /// The operation that is being applied.
    number: u64,
    /// The latest that the origin knows to be applied.
    confirmed: u64,
    /// The latest access that failed.
    last_failed: u64,
    /// See [`Failure::halts`].
    is_halted: bool,
    /// The tasks of requests that wait for their answers end when this is dropped.
    serving: watch::Sender<()>,
    /// By the operations that asked for them: the part, the slot, and the task that waits for the turn.
    locks: HashMap<u64, (Arc<Part>, usize, AbortHandle)>,
    fetched: Vec<u64>,
}

/// Gives `bytes` bytes of `words`, which are aligned as the kernels need.
fn aligned_bytes(words: &mut Vec<u64>, bytes: usize) -> &mut [u8] {
    words.resize(words.len().max(bytes.div_ceil(8)), 0);
    &mut bytemuck::cast_slice_mut(words)[..bytes]
}

impl Server {
    /// Fails if the origin breaks the protocol.
    async fn run(mut self) -> Result<Infallible> {
        let mut served = 0;
        loop {
            let part = self.inbox.next().await;
            let mut rest = part.packed()?;
            served += part.cost;
            while !rest.is_empty() {
                let (request, len) = Request::read(&mut rest)?;
                match unpack(&mut rest, len)? {
                    Some(body) => self.handle(&request, Ok(body), part.priority).await,
                    None => {
                        let apart = self.inbox.next().await;
                        served += apart.cost;
                        self.handle(&request, apart.body(len)?, part.priority).await;
                    }
                }
            }
            let has_more = self.inbox.state.lock().requests.has_next();
            if has_more && served < SLICE_BYTES {
                continue;
            }
            if self.number - 1 > std::mem::replace(&mut self.confirmed, self.number - 1) {
                self.replies.add(self.confirmed, Outcome::Applied, &[], part.priority);
            }
            self.inbox.state.lock().credit.release_arrived(served, true);
            self.replies.flush(part.priority, std::mem::take(&mut served));
            if has_more {
                self.windows.services.worker.next_pass().await;
            }
        }
    }

    async fn handle(&mut self, request: &Request, body: Result<&[u8]>, priority: Priority) {
        let is_lost = request.verb == Verb::Abandon || (request.verb.writes() && body.is_err());
        let fetched = match body {
            _ if self.is_halted && request.verb.is_access() && request.verb.writes() => {
                Err(Error::invalid("an earlier write to that rank failed, and no call had reported it yet"))
            }
            Ok(body) if request.verb.is_access() => self.access(request, body).await,
            body => body.and_then(|body| self.control(request, body)).map(|()| 0),
        };
        match fetched {
            Ok(0) => {}
            Ok(bytes) => {
                self.replies.add(self.number, Outcome::Fetched, aligned_bytes(&mut self.fetched, bytes), priority)
            }
            Err(error) => {
                if request.verb.is_access() || request.verb == Verb::Abandon {
                    self.last_failed = self.number;
                }
                let halts = is_lost && !std::mem::replace(&mut self.is_halted, true);
                self.replies.fail(self.number, request, error, halts);
            }
        }
        self.number += u64::from(!request.more);
    }

    fn part(&self, request: &Request) -> Result<Arc<Part>> {
        let part = self.windows.part(request.window).ok_or_else(|| Error::invalid("it is not open"))?;
        if part.shape != request.shape {
            return Err(Error::invalid(format!("it is {}", part.kind)));
        }
        Ok(part)
    }

    /// Returns how many bytes it fetched.
    async fn access(&mut self, request: &Request, body: &[u8]) -> Result<usize> {
        let (part, action) = (self.part(request)?, Action::of(request));
        action.check(request.offset, request.bytes, part.bytes)?;
        let (offset, bytes) = (request.offset as usize, request.bytes as usize);
        if let Some(on_device) = part.on_device.as_ref().filter(|_| request.lent && self.replies.link.is_near()) {
            return on_device.apply_lent(action, offset..offset + bytes, body).await.map(|()| 0);
        }
        limits::check("bytes in one request to a window", SLICE_BYTES, bytes)?;
        if request.lent || body.len() as u64 != request.bytes * request.verb.operands() {
            return Err(Error::malformed("a request's operands do not suit it"));
        }
        let fetched = aligned_bytes(&mut self.fetched, if request.verb.fetches() { bytes } else { 0 });
        match &part.on_device {
            Some(on_device) => on_device.apply(action, offset..offset + bytes, body, fetched).await?,
            None => action.apply(&part.memory, offset, body, fetched),
        }
        Ok(fetched.len())
    }

    fn control(&mut self, request: &Request, body: &[u8]) -> Result<()> {
        let (windows, origin, Request { window, offset, bytes, .. }) =
            (self.windows.clone(), self.replies.link.id, *request);
        match request.verb {
            Verb::Notify => {
                let words = bytemuck::try_pod_read_unaligned::<[u64; 2]>(body);
                let [tag, put] = words.map_err(|_| Error::malformed("a notice has no tag"))?.map(u64::from_le);
                if put != 0 && put == self.last_failed {
                    // The put's own failure is reported.
                    return Ok(());
                } else if (1..=self.last_failed).contains(&put) {
                    return Err(Error::invalid("a put failed, so its notice is withheld"));
                }
                self.part(request)?.notify(Notice { from: origin, tag, offset, bytes })?;
            }
            Verb::Feed => self.part(request)?.feed(offset as usize, bytes, body)?,
            Verb::Describe => {
                self.defer(request, async move {
                    Ok(encode(&windows.opened(window, bytes as u32).await?.describe(origin)))
                });
            }
            Verb::Expose => {
                let answer = self.part(request)?.expose(&self.replies.link, offset);
                self.defer(request, std::future::ready(Ok(answer)));
            }
            Verb::Passed => {
                self.number = self.number.saturating_add(offset).min(u64::MAX / 2);
                self.confirmed = self.number - 1;
            }
            Verb::Abandon => {
                if let Some(lane) = self.replies.link.remote_memory().filter(|lane| lane.id() == offset) {
                    lane.close();
                }
                return Err(Error::invalid("the fabric lane failed during a put, which may have been applied in part"));
            }
            Verb::Resume => self.is_halted = false,
            Verb::Fence => {
                self.defer(request, async move {
                    windows.opened(window, 0).await?.entering(&windows, offset).await.map(|()| Vec::new())
                });
            }
            Verb::Lock => {
                let part = self.part(request)?;
                let (lock, me) = (part.lock(), windows.me);
                let slot = locking::enqueue(&windows, &lock, window, me, (origin, offset == 1))?;
                let task = self.defer(request, async move {
                    let abandoned = locking::turn(&windows, &lock, (window, me, slot), None).await?;
                    Ok(abandoned.iter().flat_map(|rank| rank.to_le_bytes()).collect())
                });
                self.locks.insert(self.number, (part, slot, task));
            }
            Verb::Unlock => {
                if let Some((part, slot, task)) = self.locks.remove(&offset) {
                    task.abort();
                    if bytes == 1 {
                        part.lock().clear_abandoned();
                    }
                    if self.is_halted {
                        part.lock().abandon(slot);
                    }
                    locking::release(&windows, &part.lock(), (window, windows.me, slot));
                }
            }
            Verb::Wake => windows.wake((window, NodeId(bytes as u32), offset as usize)),
            Verb::Closed => _ = self.spawn(async move { windows.hear_closed(window, bytes as u32, origin).await }),
            Verb::Closing => _ = self.spawn(async move { windows.hear_closing(window, bytes as u32, origin).await }),
            Verb::Free => windows.free(window),
            _ => {}
        }
        Ok(())
    }

    /// The task ends with the server.
    fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let ((task, handle), mut serving) = (futures::future::abortable(task), self.serving.subscribe());
        self.windows.spawn(async move { _ = select(pin!(serving.changed()), pin!(task)).await });
        handle
    }

    fn defer(
        &mut self,
        request: &Request,
        answer: impl Future<Output = Result<Vec<u8>>> + Send + 'static,
    ) -> AbortHandle {
        let (replies, number, request) = (self.replies.clone(), self.number, *request);
        self.spawn(async move {
            match answer.await {
                Ok(body) => replies.add(number, Outcome::Answered, &body, Priority::Realtime),
                Err(error) => replies.fail(number, &request, error, false),
            }
            replies.flush(Priority::Realtime, 0);
        })
    }
}
