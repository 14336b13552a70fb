//! Tagged sends and receives of buffers, as in MPI.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use conga_actors::collective::{Members, Options};
use conga_actors::tagged::{Contents, Parts, Receive, Send as Sending, Transfer};
use conga_actors::{Operand, locate_buffer};
use conga_core::ElementCode;
use conga_core::matching::Pattern;
use conga_transport::{Link, Worker};
use futures::FutureExt;

use super::Group;
use crate::{Buffer, DataType, Element, Error, Result};

/// What a receive or a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank in the group.
    pub from: usize,
    /// The send's tag.
    pub tag: u64,
    /// The type of its numbers.
    pub data_type: DataType,
    /// How many numbers of that type it had. A receive leaves the rest of its buffer as it was.
    pub len: usize,
}

impl Status {
    /// How many elements of type `T` those numbers fill.
    pub fn count<T: Element>(&self) -> usize {
        (self.len * self.data_type.size()).div_ceil(size_of::<T>())
    }
}

/// A send that has begun.
enum Sent<B> {
    /// The data has been copied already. If it still waits in a batch, polling flushes the worker that holds it.
    AtOnce(Option<B>, Option<Arc<Worker>>),
    Later(Result<Transfer, Box<Error>>),
}

// The buffer is never pinned.
impl<B> Unpin for Sent<B> {}

impl<B: Buffer> Future for Sent<B> {
    type Output = Result<B>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        match &mut *self {
            Self::AtOnce(buffer, worker) => {
                if let Some(worker) = worker {
                    worker.flush();
                }
                Poll::Ready(Ok(buffer.take().expect("a send is not polled after its result")))
            }
            Self::Later(Ok(transfer)) => {
                transfer.poll_parts(context).map_ok(Parts::into_buffer).map_err(|error| *error)
            }
            Self::Later(Err(error)) => Poll::Ready(Err((**error).clone())),
        }
    }
}

/// A receive that has begun. `finish` makes its result.
struct Posted<F> {
    transfer: Result<Transfer, Box<Error>>,
    sender: Sender,
    finish: F,
}

enum Sender {
    Rank(usize),
    AnyOf(Arc<Members>),
}

impl<T, F: Fn(Parts, Status) -> T + Unpin> Future for Posted<F> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let transfer = self.transfer.as_mut().map_err(|error| (**error).clone())?;
        let parts = ready!(transfer.poll_parts(context)).map_err(|error| *error)?;
        let Contents { from, tag, element, bytes } = parts.contents();
        let data_type = element.data_type();
        let from = match &self.sender {
            Sender::Rank(rank) => *rank,
            Sender::AnyOf(members) => {
                members.rank_of(from).ok_or_else(|| Error::malformed("a send came from outside its group"))?
            }
        };
        let len = bytes >> data_type.size().trailing_zeros();
        Poll::Ready(Ok((self.finish)(parts, Status { from, tag, data_type, len })))
    }
}

impl Group {
    /// Sends `buffer` to rank `to`, and gives it back once it can be reused.
    ///
    /// Up to 64 KiB does not wait for the receive, while that rank has under 700 KiB of this one's sends
    /// unreceived. More always does, and its data travels as `Bulk` unless the handle has a priority. Sends to one rank
    /// at one priority are matched in the order of the calls.
    ///
    /// # Errors
    /// - A short send returns before it is received. If it never is, this rank's shutdown fails with
    ///   [`Error::Unreceived`]. So it does for a long one whose receive was dropped just as it had arrived.
    /// - If the receiver has dropped the group, a short send is freed and counts as never received. A long one fails.
    /// - If this rank dies before a long send is received, its later sends with that tag are thrown away, so that no
    ///   receive gets one of them in the lost one's place.
    /// - The sends of a step that [`commit`](Self::commit) gives up fail no shutdown, if they were made through the
    ///   step's handle. Those that are not yet received when the receiver hears of it are thrown away.
    /// - If 65,536 sends wait for one rank, a further one fails with [`Error::Limit`]. Until you have awaited or
    ///   dropped that one, an earlier send to that rank that you await fails in the same way, rather than wait.
    ///
    /// # Cancel safety
    /// Dropping the future takes back a send that waits for its receive. A receive that had begun on it fails.
    #[inline]
    pub fn send<B: Buffer>(&self, buffer: B, to: usize, tag: u64) -> impl Future<Output = Result<B>> + Send + use<B> {
        self.send_one(buffer, to, tag)
    }

    /// As [`send`](Self::send), of the buffers one after another. They are not packed first.
    ///
    /// # Cancel safety
    /// As for [`send`](Self::send).
    pub fn send_vectored<B: Buffer>(
        &self,
        buffers: Vec<B>,
        to: usize,
        tag: u64,
    ) -> impl Future<Output = Result<Vec<B>>> + Send + use<B> {
        let transfer = self.start_send::<B>(Parts::new(buffers), to, tag);
        async { Ok(transfer?.await?.0.into_buffers().collect()) }
    }

    /// Sends a copy of `elements`, or fails with [`Error::WouldWait`](crate::Error::WouldWait) if
    /// [`send`](Self::send) would wait for the receive.
    pub fn try_send<T: Element>(&self, elements: &[T], to: usize, tag: u64) -> Result<()> {
        self.node().transfers.try_send(self.sending::<T>(to, tag)?, bytemuck::cast_slice(elements))
    }

    /// Receives into the front of `buffer` the oldest send from rank `from` with `tag`. Either may be `None`, for any.
    ///
    /// A send of another type, or one that is too long, fails the receive and is left for a later one. The
    /// receive also fails if `from` has died, or has left without such a send. From any rank, it fails if one has
    /// died or all others have left.
    ///
    /// # Cancel safety
    /// Dropping the future leaves the send for a later receive, in its old place. If it had arrived whole, it is copied
    /// out of the buffer.
    #[inline]
    pub fn recv<B: Buffer, R: Into<Option<usize>>, G: Into<Option<u64>>>(
        &self,
        buffer: B,
        from: R,
        tag: G,
    ) -> impl Future<Output = Result<(B, Status)>> + Send + use<B, R, G> {
        self.receive_one(buffer, from.into(), tag.into())
    }

    /// As [`recv`](Self::recv), into the buffers one after another. They need not be cut as the sender's were.
    ///
    /// # Cancel safety
    /// As for [`recv`](Self::recv).
    pub fn recv_vectored<B: Buffer, R: Into<Option<usize>>, G: Into<Option<u64>>>(
        &self,
        buffers: Vec<B>,
        from: R,
        tag: G,
    ) -> impl Future<Output = Result<(Vec<B>, Status)>> + Send + use<B, R, G> {
        let (parts, finish) = (Parts::new(buffers).map(Some).map_err(Box::new), |parts: Parts, status| {
            (parts.into_buffers().collect(), status)
        });
        self.start_receive(parts, B::Element::CODE, (from.into(), tag.into()), finish)
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at once, so that ranks in a ring cannot wait for each other.
    ///
    /// # Cancel safety
    /// As for those two.
    pub fn send_recv<S: Buffer, B: Buffer, R: Into<Option<usize>>>(
        &self,
        outgoing: S,
        to: usize,
        incoming: B,
        from: R,
        tag: u64,
    ) -> impl Future<Output = Result<(S, B, Status)>> + Send + use<S, B, R> {
        let (mut receive, mut send) =
            (self.receive_one(incoming, from.into(), Some(tag)), self.send_one(outgoing, to, tag));
        async move {
            let transfer = receive.transfer.as_mut().map_err(|error| (**error).clone())?;
            // What is received is taken last, so that it is not lost if the send fails or the future is dropped.
            let sent = poll_fn(|context| match send.poll_unpin(context) {
                Poll::Pending => transfer.poll_failure(context).map(Err),
                sent => sent,
            });
            let outgoing = sent.await?;
            let (incoming, status) = receive.await?;
            Ok((outgoing, incoming, status))
        }
    }

    /// Waits for a send that [`recv`](Self::recv) would take, and leaves it there.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub fn probe<R: Into<Option<usize>>, G: Into<Option<u64>>>(
        &self,
        from: R,
        tag: G,
    ) -> impl Future<Output = Result<Status>> + Send + use<R, G> {
        self.start_receive(Ok(None), u8::CODE, (from.into(), tag.into()), |_, status| status)
    }

    pub(super) fn sending<T: Element>(&self, to: usize, tag: u64) -> Result<Sending<'_>> {
        Ok(self.sending_by(self.node().link(self.node_of(to)?.index())?, T::CODE, to, tag))
    }

    #[inline(always)]
    fn sending_by<'a>(&self, link: &'a Arc<Link>, element: ElementCode, to: usize, tag: u64) -> Sending<'a> {
        let (group, Options { priority, deadline, step, .. }) = (self.members().id_at(to), &self.options);
        let (priority, deadline, step) = (*priority, *deadline, *step);
        Sending { group, to: link, tag, element, priority, deadline, step, is_synchronous: false, route: None }
    }

    #[inline]
    fn send_one<B: Buffer>(&self, mut buffer: B, to: usize, tag: u64) -> Sent<B> {
        let (view, gpu) = locate_buffer(&mut buffer);
        if gpu.bytes().is_none() && self.send_at_once(view.bytes(), B::Element::CODE, to, tag) {
            return Sent::AtOnce(Some(buffer), self.node().worker.has_unsent().then(|| self.node().worker.clone()));
        }
        Sent::Later(self.start_send::<B>(Operand::seen(buffer, gpu).map(Parts::from), to, tag).map_err(Box::new))
    }

    fn send_at_once(&self, bytes: &[u8], element: ElementCode, to: usize, tag: u64) -> bool {
        let link = self.members().nodes.get(to).and_then(|node| self.node().link(node.index()).ok());
        link.is_some_and(|link| self.node().transfers.send_at_once(&self.sending_by(link, element, to, tag), bytes))
    }

    fn start_send<B: Buffer>(&self, parts: Result<Parts>, to: usize, tag: u64) -> Result<Transfer> {
        self.node().transfers.send(self.sending::<B::Element>(to, tag)?, parts?)
    }

    #[inline(always)]
    fn receive_one<B: Buffer>(
        &self,
        buffer: B,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> Posted<impl Fn(Parts, Status) -> (B, Status) + Send + Unpin + use<B>> {
        let parts = Parts::one(buffer).map(Some);
        self.start_receive(
            parts,
            B::Element::CODE,
            (from, tag),
            #[inline(always)]
            |parts: Parts, status| (parts.into_buffer(), status),
        )
    }

    #[inline(always)]
    fn start_receive<F>(
        &self,
        parts: Result<Option<Parts>, Box<Error>>,
        element: ElementCode,
        (from, tag): (Option<usize>, Option<u64>),
        finish: F,
    ) -> Posted<F> {
        let transfer = parts.and_then(|parts| self.post_parts(self.own_id(), parts, element, from, tag));
        Posted { transfer, sender: from.map_or_else(|| Sender::AnyOf(self.members().clone()), Sender::Rank), finish }
    }

    /// This rank's id for the group, which the frames that are sent to it carry.
    #[inline]
    pub(super) fn own_id(&self) -> u32 {
        self.members().id_at(self.rank())
    }

    /// Posts a receive for what is sent to this rank's group with the id `group`.
    pub(super) fn post(
        &self,
        group: u32,
        parts: Result<Option<Parts>>,
        element: ElementCode,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> Result<Transfer> {
        self.post_parts(group, parts?, element, from, tag).map_err(|error| *error)
    }

    #[inline(always)]
    fn post_parts(
        &self,
        group: u32,
        parts: Option<Parts>,
        element: ElementCode,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> Result<Transfer, Box<Error>> {
        let pattern = Pattern::new(group, from.map(|rank| self.node_of(rank).map_err(Box::new)).transpose()?, tag);
        let (members, deadline) = (from.is_none().then(|| &self.members().nodes), self.options.deadline);
        self.node().transfers.post(Receive { pattern, members, element, deadline }, parts)
    }
}
