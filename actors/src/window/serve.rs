//! Applies one origin's requests to this rank's parts, in their order.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use conga_core::limits::{self, SLICE_BYTES};
use conga_core::wire::encode;
use conga_core::wire::window::{Failure, Outcome, REQUEST_BYTES, Reply, Request, Verb};
use conga_core::{Error, NodeId, Result, Revocation};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};

use super::actor::Vigil;
use super::pump::{READ_BYTES, invalid};
use super::transport::{Pipe, Writing};
use super::{Action, Notice, Part, locking};
use crate::Node;

/// An origin that does not read its replies holds up its own requests, and nothing else.
#[derive(Clone)]
struct Replies(Rc<Mutex<BufWriter<Writing>>>, NodeId);

impl Replies {
    async fn send(&self, number: u64, outcome: Outcome, body: &[u8], flush: bool) -> io::Result<()> {
        let mut pipe = self.0.lock().await;
        pipe.write_all(bytemuck::bytes_of(&Reply::new(number, outcome, body.len()))).await?;
        pipe.write_all(body).await?;
        if flush { pipe.flush().await } else { Ok(()) }
    }

    async fn fail(&self, number: u64, request: &Request, error: Error) -> io::Result<()> {
        let cause = Revocation::caused_by(self.1.index(), &error);
        let is_loss = request.verb.is_flushed();
        self.send(number, Outcome::Failed, &encode(&Failure { window: request.window, cause, is_loss }), true).await
    }
}

struct Server {
    node: Arc<Node>,
    origin: NodeId,
    is_near: bool,
    replies: Replies,
    /// The operation that is being applied.
    number: u64,
    /// The latest access that failed.
    last_failed: u64,
    /// Requests that wait for their answers.
    waiting: JoinSet<()>,
    /// By the operations that asked for them: the part, the slot, and the task that waits for the turn.
    locks: HashMap<u64, (Arc<Part>, usize, AbortHandle)>,
    fetched: Vec<u64>,
}

/// Aligned, for the kernels.
fn room(words: &mut Vec<u64>, bytes: usize) -> &mut [u8] {
    words.resize(words.len().max(bytes.div_ceil(8)), 0);
    &mut bytemuck::cast_slice_mut(words)[..bytes]
}

/// Serves a link whose `first` operation has that number.
pub(super) async fn run(
    node: &Arc<Node>,
    origin: NodeId,
    pipe: Pipe,
    first: u64,
    vigil: &Vigil,
) -> io::Result<Infallible> {
    let replies = Replies(Rc::new(Mutex::new(BufWriter::new(pipe.write))), node.id());
    let ((waiting, locks, fetched), is_near) = (Default::default(), pipe.is_near);
    let mut server =
        Server { node: node.clone(), origin, is_near, replies, number: first, last_failed: 0, waiting, locks, fetched };
    let (mut pipe, mut header, mut words) =
        (BufReader::with_capacity(READ_BYTES, pipe.read), [0; REQUEST_BYTES], Vec::new());
    let (mut confirmed, mut unconfirmed_bytes) = (first - 1, 0);
    loop {
        pipe.read_exact(&mut header).await?;
        let (request, len) = Request::parse(&header).map_err(invalid)?;
        let body = room(&mut words, len);
        pipe.read_exact(body).await?;
        if let Err(error) = server.handle(&request, body).await? {
            server.last_failed = if request.verb.is_access() { server.number } else { server.last_failed };
            server.replies.fail(server.number, &request, error).await?;
        }
        server.number += u64::from(!request.more);
        unconfirmed_bytes += REQUEST_BYTES + len;
        if server.number - 1 > confirmed && (pipe.buffer().is_empty() || unconfirmed_bytes >= READ_BYTES) {
            (confirmed, unconfirmed_bytes) = (server.number - 1, 0);
            server.replies.send(confirmed, Outcome::Applied, &[], true).await?;
            vigil.stir();
        }
    }
}

impl Server {
    /// Fails on the outside if the link has.
    async fn handle(&mut self, request: &Request, body: &[u8]) -> io::Result<Result<()>> {
        if !request.verb.is_access() {
            return Ok(self.control(request, body));
        }
        let fetched = match self.access(request, body).await {
            Ok(fetched) => fetched,
            Err(error) => return Ok(Err(error)),
        };
        if fetched > 0 {
            self.replies.send(self.number, Outcome::Fetched, room(&mut self.fetched, fetched), false).await?;
        }
        Ok(Ok(()))
    }

    fn part(&self, request: &Request) -> Result<Arc<Part>> {
        let part = self.node.windows.part(request.window).ok_or_else(|| Error::invalid("it is not open"))?;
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
        if let Some(on_device) = part.on_device.as_ref().filter(|_| request.lent && self.is_near) {
            return on_device.apply_lent(action, offset..offset + bytes, body).await.map(|()| 0);
        }
        limits::check("bytes in one request to a window", SLICE_BYTES, bytes)?;
        if request.lent || body.len() as u64 != request.bytes * request.verb.operands() {
            return Err(Error::malformed("a request's operands do not suit it"));
        }
        let fetched = room(&mut self.fetched, if request.verb.fetches() { bytes } else { 0 });
        match &part.on_device {
            Some(on_device) => on_device.apply(action, offset..offset + bytes, body, fetched).await?,
            None => action.apply(&part.memory, offset, body, fetched),
        }
        Ok(fetched.len())
    }

    fn control(&mut self, request: &Request, body: &[u8]) -> Result<()> {
        let (node, origin, Request { window, offset, bytes, .. }) = (self.node.clone(), self.origin, *request);
        match request.verb {
            Verb::Notify => {
                let words = bytemuck::try_pod_read_unaligned::<[u64; 2]>(body);
                let [tag, put] = words.map_err(|_| Error::malformed("a notice has no tag"))?.map(u64::from_le);
                if (1..=self.last_failed).contains(&put) {
                    return Err(Error::invalid("a put failed, so its notice is withheld"));
                }
                self.part(request)?.notify(Notice { from: origin, tag, offset, bytes })?;
            }
            Verb::Feed => self.part(request)?.feed(offset as usize, bytes, body)?,
            Verb::Describe => {
                self.defer(request, async move {
                    Ok(encode(&node.windows.opened(window, bytes as u32).await?.describe(origin)))
                });
            }
            Verb::Fence => {
                self.defer(request, async move {
                    node.windows.opened(window, 0).await?.entering(&node.windows, offset).await.map(|()| Vec::new())
                });
            }
            Verb::Lock => {
                let part = self.part(request)?;
                let (lock, me) = (part.lock(), node.id());
                let slot = locking::enqueue(&node.windows, &lock, window, me, (origin, offset == 1))?;
                let task = self.defer(request, async move {
                    let abandoned = locking::turn(&node.windows, &lock, (window, me, slot), None).await?;
                    Ok(abandoned.iter().flat_map(|rank| rank.to_le_bytes()).collect())
                });
                self.locks.insert(self.number, (part, slot, task));
            }
            Verb::Unlock => {
                if let Some((part, slot, task)) = self.locks.remove(&offset) {
                    task.abort();
                    if bytes == 1 {
                        part.lock().forget_the_dead();
                    }
                    locking::release(&node.windows, &part.lock(), (window, node.id(), slot));
                }
            }
            Verb::Wake => node.windows.wake((window, NodeId(bytes as u32), offset as usize)),
            Verb::Closed => _ = self.spawn(async move { node.windows.hear_closed(window, bytes as u32, origin).await }),
            Verb::Closing => {
                _ = self.spawn(async move { node.windows.hear_closing(window, bytes as u32, origin).await })
            }
            Verb::Free => node.windows.free(window),
            _ => {}
        }
        Ok(())
    }

    /// The task ends with the link.
    fn spawn(&mut self, task: impl Future<Output = ()> + 'static) -> AbortHandle {
        while self.waiting.try_join_next().is_some() {}
        self.waiting.spawn_local(task)
    }

    fn defer(&mut self, request: &Request, answer: impl Future<Output = Result<Vec<u8>>> + 'static) -> AbortHandle {
        let (replies, number, request) = (self.replies.clone(), self.number, *request);
        self.spawn(async move {
            let answer = answer.await;
            // A task of its own, since aborting this one must not cut a reply short.
            actix::spawn(async move {
                match answer {
                    Ok(body) => replies.send(number, Outcome::Answered, &body, true).await,
                    Err(error) => replies.fail(number, &request, error).await,
                }
            });
        })
    }
}
