//! The asker's side of a streamed reply.

use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use actix::ArbiterHandle;
use conga_core::credit::item_cost;
use conga_core::limits::STREAM_CREDIT;
use conga_core::outbox::Envelope;
use conga_core::wire::{Header, Kind, Priority};
use conga_core::{Error, NodeId, Result};
use conga_transport::waits::Timer;
use conga_transport::{Body, CreditCounter, Payload, Wait as Driving};
use futures::FutureExt;
use tokio::sync::oneshot;

use super::{Peer, Request};

/// Dropping it before its end cancels the stream.
pub struct Items {
    pub request: Request,
    token: u64,
    credit: CreditCounter<STREAM_CREDIT>,
    /// The deadline of the whole stream, if it has one.
    deadline: Option<Timer>,
    /// Logs a long wait for one item.
    wait: Timer,
    /// Dropping it ends the task that cancels the stream at its deadline.
    _expiry: Option<oneshot::Sender<()>>,
}

impl Peer {
    pub fn ask_stream(
        self: &Arc<Self>,
        envelope: Envelope<'_>,
        body: &mut Body<'_>,
        deadline: Option<Duration>,
        helper: &ArbiterHandle,
    ) -> Result<Items, Box<Error>> {
        let request = self.send_ask(Envelope { is_cancellable: true, ..envelope }, body, true)?;
        // The caller may not poll the stream soon, so leave it to the worker to send the ask.
        self.worker.leave_sending();
        let (token, priority, timer) =
            (request.token(), envelope.priority, deadline.map(|_| self.waits.quiet_timer(deadline)));
        // The stream may also be unpolled when its deadline passes, so a task cancels it then.
        let _expiry = deadline.map(|_| {
            let (peer, (expiry, dropped)) = (self.clone(), oneshot::channel());
            let in_time = self.waits.limit(deadline, dropped.map(|_| Ok(())), String::new);
            helper.spawn(async move {
                if in_time.await.is_err() {
                    peer.cancel(token, priority);
                }
            });
            expiry
        });
        Ok(Items { request, token, credit: CreditCounter::default(), deadline: timer, wait: Timer::default(), _expiry })
    }

    pub(super) fn cancel(&self, token: u64, priority: Priority) {
        self.send(Header::new(Kind::Cancel, priority, 0, 0, token), Body::EMPTY);
        self.worker.leave_sending();
    }
}

impl Items {
    /// Gives `None` at the stream's end. It must not be polled after that, or after an error.
    pub fn poll_next(
        &mut self,
        context: &mut Context<'_>,
        describe: impl Fn(NodeId) -> String,
    ) -> Poll<Result<Option<Payload>>> {
        let (token, Request { peer, driving, .. }) = (self.token, &mut self.request);
        // Check the deadline even if items are ready, or a stream that never makes its asker wait would have none.
        if let Some(timer) = &mut self.deadline
            && let Poll::Ready(late) = timer.poll(&peer.waits, context.waker(), || describe(peer.id))
            && !peer.outbox.lock().has_answer(token)
        {
            return Poll::Ready(Err(late));
        }
        ready!(driving.poll(&peer.worker, context, || peer.outbox.lock().has_item_or_answer(token)));
        let polled = peer.outbox.lock().poll_item(token, context.waker());
        match polled {
            Poll::Ready(Ok(item)) => {
                (*driving, self.wait) = (Driving::Fresh, Timer::default());
                if let Some(cost) = self.credit.release(item_cost(item.len()), false) {
                    peer.send(Header::new(Kind::ItemCredit, Priority::Critical, 0, cost, token), Body::EMPTY);
                    peer.worker.leave_sending();
                }
                Poll::Ready(Ok(Some(item)))
            }
            Poll::Ready(Err(answer)) => {
                // The error may be an item that was lost on this rank, in which case the handler still has to be
                // stopped.
                if answer.is_err() {
                    self.request.cancel(token);
                }
                Poll::Ready(self.request.conclude(answer).map(|_| None).map_err(|error| *error))
            }
            Poll::Pending => self.note_wait(context.waker(), describe),
        }
    }

    fn note_wait(&mut self, waker: &Waker, describe: impl Fn(NodeId) -> String) -> Poll<Result<Option<Payload>>> {
        self.request.enter_scope(self.token);
        let peer = &self.request.peer;
        self.wait.poll(&peer.waits, waker, || describe(peer.id)).map(Err)
    }
}

impl Drop for Items {
    fn drop(&mut self) {
        self.request.peer.outbox.lock().close_stream(self.token);
    }
}
