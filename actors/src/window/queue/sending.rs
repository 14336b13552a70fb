//! The task that takes a queue's requests to its link.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use conga_core::Result;
use conga_core::memory::MemoryKind;
use conga_core::operations::{Batch, Outgoing};
use conga_core::wire::window::Request;
use conga_core::wire::{Kind, Priority};
use conga_transport::Body;

use super::rdma::RdmaSlices;
use super::{InTurn, OperationQueue, State};

impl OperationQueue {
    /// Sends the queue's operations in order, until the queue is cut.
    pub(super) async fn send(self: Arc<Self>) {
        let mut rdma = RdmaSlices::default();
        loop {
            let next = poll_fn(|context| {
                if rdma.poll(&self, 0, context).is_ready() && rdma.has_failed() {
                    return Poll::Ready(None);
                }
                let State { operations, credit, .. } = &mut *self.state.lock();
                operations.poll_next(credit.outstanding() == 0, context.waker()).map(Some)
            });
            match next.await {
                None => rdma.settle(&self).await,
                Some(None) => return,
                Some(Some(Outgoing::InTurn(number, part))) => match *part {
                    InTurn::Rdma(slice) => rdma.start(&self, number, slice).await,
                    InTurn::Export(export) => {
                        rdma.settle(&self).await;
                        export.send(&self, number).await;
                    }
                },
                Some(Some(part)) => {
                    rdma.settle(&self).await;
                    let bytes = self.send_part(part).await;
                    let mut state = self.state.lock();
                    self.link.memory.staging.subtract(MemoryKind::Host, state.operations.written(bytes));
                }
            }
        }
    }

    /// Waits for credit, and returns the part's length.
    async fn send_part(&self, part: Outgoing<InTurn>) -> usize {
        let (len, cost) = match &part {
            Outgoing::Packed { bytes, cost, .. } => (bytes.len(), *cost),
            Outgoing::Body(bytes, _) => (bytes.len(), bytes.len()),
            Outgoing::InTurn(..) => unreachable!("it is no part"),
        };
        let has_credit = |context: &mut Context<'_>| {
            let State { operations, credit, .. } = &mut *self.state.lock();
            if credit.covers(cost) { Poll::Ready(()) } else { operations.park_writer(context.waker()) }
        };
        poll_fn(has_credit).await;
        let mut state = self.state.lock();
        state.credit.spend(cost);
        let (requests, kind) = (&mut state.requests, Kind::WindowRequests);
        match part {
            Outgoing::Packed { bytes, priority, .. } => requests.send_packed(&self.link, kind, priority, cost, &bytes),
            Outgoing::Body(bytes, priority) => requests.send_body(&self.link, kind, priority, cost, Body::Owned(bytes)),
            Outgoing::InTurn(..) => {}
        }
        len
    }

    /// Waits until the target has served every request so far. Only the queue's own task may call it.
    pub async fn until_served(&self) -> Result<()> {
        poll_fn(|context| match &mut *self.state.lock() {
            state if state.operations.failure().is_some() => Poll::Ready(self.failure(state).map_or(Ok(()), Err)),
            state if state.credit.outstanding() == 0 => Poll::Ready(Ok(())),
            state => state.operations.park_writer(context.waker()).map(Ok),
        })
        .await
    }

    /// Sends a request at once, ahead of all that is queued. Only the queue's own task may call it.
    pub async fn send_request(&self, request: Request, body: &[u8]) {
        for part in Batch::apart(Priority::Realtime, |batch| batch.push(&request, body)).0 {
            self.send_part(part).await;
        }
    }
}
