//! The items of streamed replies that have arrived. Their request's answer comes behind them, and ends the stream.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::{Answered, Outbox, Transmit};
use crate::memory::Reservation;

/// The items of one stream that have not been taken. The sender's credit bounds their size.
pub(super) struct UnreadItems<R> {
    items: VecDeque<(R, Option<Box<Reservation>>)>,
    waker: Option<Waker>,
}

impl<T: Transmit> Outbox<T> {
    pub fn open_stream(&mut self, token: u64) {
        self.streams.insert(token, UnreadItems { items: VecDeque::new(), waker: None });
    }

    pub fn close_stream(&mut self, token: u64) {
        self.streams.remove(&token);
    }

    /// An item that comes after a failure is dropped, since one before it may be missing.
    pub fn add_item(&mut self, token: u64, item: T::Reply, charge: Option<Box<Reservation>>) {
        if let Some(unread) = self.streams.get_mut(&token).filter(|_| self.answers.state(token).is_some()) {
            unread.items.push_back((item, charge));
            if let Some(waker) = unread.waker.take() {
                waker.wake();
            }
        }
    }

    #[inline]
    pub fn has_item_or_answer(&self, token: u64) -> bool {
        self.streams.get(&token).is_some_and(|unread| !unread.items.is_empty()) || self.has_answer(token)
    }

    /// Gives the next item, or once there are none left, the request's answer as the error.
    pub fn poll_item(&mut self, token: u64, waker: &Waker) -> Poll<Result<T::Reply, Answered<T::Reply>>> {
        let unread = self.streams.get_mut(&token).expect("a stream is not polled after its end");
        if let Some((item, _charge)) = unread.items.pop_front() {
            return Poll::Ready(Ok(item));
        }
        unread.waker = Some(waker.clone());
        self.answers.poll(token, waker).map(Err)
    }
}
