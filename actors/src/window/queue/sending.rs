//! The task that takes a queue's requests to its link.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use conga_core::limits::WINDOW_BACKLOG;
use conga_core::memory::MemoryKind;
use conga_core::wire::window::Request;
use conga_core::wire::{Kind, Priority};
use conga_transport::Body;

use super::OperationQueue;
use crate::window::batch::{Batch, Outgoing};

impl OperationQueue {
    /// It ends when the queue is cut.
    pub(super) async fn send(self: Arc<Self>) {
        while let Some(next) = self.next().await {
            match next {
                Outgoing::Export(number, export) => export.send(&self, number).await,
                part => {
                    let bytes = self.send_part(part).await;
                    self.written(bytes);
                }
            }
        }
    }

    async fn next(&self) -> Option<Outgoing> {
        poll_fn(|context| {
            let mut state = self.state.lock();
            if state.cut.is_some() {
                return Poll::Ready(None);
            }
            // A body must follow its request, whose credit would otherwise never come back.
            let is_due = state.hurried
                || state.credit.outstanding() == 0
                || matches!(state.out.front(), Some(Outgoing::Body(..)));
            let Some(next) = is_due.then(|| state.out.pop_front()).flatten() else {
                state.writer = Some(context.waker().clone());
                return Poll::Pending;
            };
            state.hurried &= !state.out.is_empty();
            Poll::Ready(Some(next))
        })
        .await
    }

    /// Waits for credit, and returns the part's length.
    async fn send_part(&self, part: Outgoing) -> usize {
        let (len, cost) = match &part {
            Outgoing::Packed { bytes, cost, .. } => (bytes.len(), *cost),
            Outgoing::Body(bytes, _) => (bytes.len(), bytes.len()),
            Outgoing::Export(..) => unreachable!("it is no part"),
        };
        let has_credit = |context: &mut std::task::Context<'_>| {
            let mut state = self.state.lock();
            if state.credit.covers(cost) || state.cut.is_some() {
                return Poll::Ready(());
            }
            state.writer = Some(context.waker().clone());
            Poll::Pending
        };
        poll_fn(has_credit).await;
        let mut state = self.state.lock();
        state.credit.spend(cost);
        let (requests, kind) = (&mut state.requests, Kind::WindowRequests);
        match part {
            Outgoing::Packed { bytes, priority, .. } => requests.send_packed(&self.link, kind, priority, cost, &bytes),
            Outgoing::Body(bytes, priority) => requests.send_body(&self.link, kind, priority, cost, Body::Owned(bytes)),
            Outgoing::Export(..) => {}
        }
        len
    }

    /// For an export, in its turn.
    pub async fn send_request(&self, request: Request, body: &[u8]) {
        for part in Batch::apart(Priority::Realtime, |batch| batch.push(&request, body)).0 {
            self.send_part(part).await;
        }
    }

    fn written(&self, bytes: usize) {
        let mut state = self.state.lock();
        // A cut has given it all back.
        let bytes = bytes.min(state.backlog);
        self.link.memory.staging.subtract(MemoryKind::Host, bytes);
        state.backlog -= bytes;
        if (WINDOW_BACKLOG.0.saturating_sub(bytes)..WINDOW_BACKLOG.0).contains(&state.backlog) {
            state.watchers.drain(..).for_each(Waker::wake);
        }
    }
}
