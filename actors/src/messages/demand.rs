//! What a handler's rank knows of an asker that may give up: whether it has, and how many items it can take.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use conga_core::credit::item_cost;
use conga_core::limits::STREAM_CREDIT;
use conga_transport::CreditCounter;
use futures::task::AtomicWaker;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Demand {
    is_cancelled: AtomicBool,
    cancelling: Notify,
    items: CreditCounter<STREAM_CREDIT>,
    /// The task that runs the stream.
    producer: AtomicWaker,
}

impl Demand {
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(SeqCst)
    }

    pub async fn cancelled(&self) {
        let cancelling = self.cancelling.notified();
        if !self.is_cancelled() {
            cancelling.await;
        }
    }

    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.cancelling.notify_waiters();
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.producer.wake();
    }

    /// Whether the asker can take another item. `waker` hears of any change.
    pub(super) fn poll_room(&self, waker: &Waker) -> bool {
        self.producer.register(waker);
        self.items.has_room()
    }

    pub(super) fn spend(&self, bytes: usize) {
        self.items.spend_shared(item_cost(bytes));
    }

    pub(super) fn refund(&self, cost: u64) {
        self.items.refund(cost);
        self.wake();
    }
}
