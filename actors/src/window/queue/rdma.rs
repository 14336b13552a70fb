//! Puts and gets that the origin makes by RDMA, with no work for the target.
//!
//! RDMA is not ordered with the requests that the target's worker serves. So the queue's task starts such an access
//! only once all earlier requests are applied, and sends a later request only once it has completed. Several puts, or
//! several gets, are under way together if the lane keeps their order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use conga_core::limits::{LONGEST_PIECE, SLICE_BYTES};
use conga_core::memory::MemoryKind;
use conga_core::wire::window::{REQUEST_BYTES, RemoteKey, Request, Verb};
use conga_transport::lane::{RemoteAccess, RemoteMemory};
use futures::FutureExt;
use futures::channel::oneshot;

use super::OperationQueue;
use crate::window::part::request;

/// The most slices under way. An urgent frame may have to wait behind that many.
const MOST_UNDER_WAY: usize = 8;
/// No further slice starts while this many bytes are under way.
const MOST_BYTES: u64 = 2 * LONGEST_PIECE as u64;

/// One slice of a put or get.
pub(in crate::window) struct RdmaSlice {
    /// What to request instead if RDMA cannot be used.
    pub request: Request,
    pub operands: Bytes,
    pub lane: Arc<dyn RemoteMemory>,
    /// The key and address of the part's first element.
    pub key: RemoteKey,
}

impl RdmaSlice {
    /// What it adds to its queue's backlog.
    pub fn bytes(&self) -> usize {
        REQUEST_BYTES + self.operands.len()
    }

    fn is_put(&self) -> bool {
        self.request.verb == Verb::Put
    }
}

#[derive(Default)]
pub(super) struct RdmaSlices {
    /// Oldest first, with their operations' numbers.
    under_way: VecDeque<(u64, RdmaSlice, oneshot::Receiver<Bytes>)>,
    /// The oldest has failed.
    has_failed: bool,
    /// How many operations RDMA has completed that the target has not been told of. It needs that to number the next
    /// request.
    passed: u64,
    /// The latest operation whose remaining slices are sent to the target as requests.
    served: u64,
    /// The latest operation whose remaining slices are dropped, because it failed.
    abandoned: u64,
}

impl RdmaSlices {
    /// Removes the slices that have completed. It is ready if at most `most` are under way, or if one has failed and
    /// `settle` must be called.
    pub fn poll(&mut self, queue: &OperationQueue, most: usize, context: &mut Context<'_>) -> Poll<()> {
        while let Some((number, slice, outcome)) = self.under_way.front_mut().filter(|_| !self.has_failed) {
            let Poll::Ready(outcome) = outcome.poll_unpin(context) else { break };
            let Ok(bytes) = outcome else {
                self.has_failed = true;
                break;
            };
            if !slice.is_put() {
                queue.state.lock().operations.fetched(*number, &bytes, false);
            }
            if !slice.request.more {
                self.passed += 1;
                queue.note_applied(*number).expect("all before it are applied");
            }
            self.under_way.pop_front();
        }
        if self.has_failed || self.under_way.len() <= most { Poll::Ready(()) } else { Poll::Pending }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub async fn start(&mut self, queue: &OperationQueue, number: u64, slice: RdmaSlice) {
        let may_join = self.under_way.back().is_some_and(|(last, other, _)| {
            let is_alike = other.lane.id() == slice.lane.id() && other.is_put() == slice.is_put();
            *last == number || (is_alike && slice.lane.keeps_order(slice.is_put()))
        });
        let mut bytes = 0;
        let newest = self.under_way.iter().rev().take(if may_join { MOST_UNDER_WAY - 1 } else { 0 });
        let may_stay = newest.take_while(|(_, other, _)| {
            bytes += other.request.bytes;
            bytes < MOST_BYTES
        });
        let most = may_stay.count();
        poll_fn(|context| self.poll(queue, most, context)).await;
        if self.has_failed {
            self.settle(queue).await;
        }
        let mut is_in_turn = number > self.served.max(self.abandoned);
        if is_in_turn && self.under_way.is_empty() {
            let applied = poll_fn(|context| queue.state.lock().operations.poll_applied(number - 1, context.waker()));
            is_in_turn = applied.await.is_ok();
            // Only the target can fail a put that comes during a halt.
            let state = queue.state.lock();
            is_in_turn &= state.halt.is_none() && state.resumed_at < number;
        }
        let (Request { offset, bytes, .. }, backlog) = (slice.request, slice.bytes());
        let key = RemoteKey { at: slice.key.at.wrapping_add(offset), ..slice.key };
        let access =
            if slice.is_put() { RemoteAccess::Write(&slice.operands) } else { RemoteAccess::Read(bytes as usize) };
        if let Some(outcome) = is_in_turn.then(|| slice.lane.start(key, access)).flatten() {
            self.under_way.push_back((number, slice, outcome));
        } else {
            self.settle(queue).await;
            self.serve(queue, number, &slice).await;
        }
        let mut state = queue.state.lock();
        queue.link.memory.staging.subtract(MemoryKind::Host, state.operations.written(backlog));
    }

    /// Waits until no slice is under way, so that a request may be sent. If one failed, gets are sent again as
    /// requests, and puts are failed.
    pub async fn settle(&mut self, queue: &OperationQueue) {
        poll_fn(|context| self.poll(queue, 0, context)).await;
        if self.passed > 0 {
            let passed = request(Verb::Passed, Default::default(), std::mem::take(&mut self.passed), 0);
            queue.send_request(Request { more: true, ..passed }, &[]).await;
        }
        self.has_failed = false;
        for (number, slice, _) in std::mem::take(&mut self.under_way) {
            // A get has changed nothing, so it can be made again.
            if !slice.is_put() {
                self.serve(queue, number, &slice).await;
            } else if std::mem::replace(&mut self.abandoned, number) < number {
                queue.send_request(request(Verb::Abandon, slice.request.window, slice.lane.id(), 0), &[]).await;
            }
        }
    }

    async fn serve(&mut self, queue: &OperationQueue, number: u64, slice: &RdmaSlice) {
        if number <= self.abandoned {
            return;
        }
        self.served = number;
        let Request { offset, bytes, more, .. } = slice.request;
        // The target takes no longer requests.
        for start in (0..bytes.max(1)).step_by(SLICE_BYTES) {
            let end = bytes.min(start + SLICE_BYTES as u64);
            let request =
                Request { offset: offset + start, bytes: end - start, more: more || end < bytes, ..slice.request };
            queue.send_request(request, slice.operands.get(start as usize..end as usize).unwrap_or_default()).await;
        }
    }
}
