//! Has the reader of the socket that was last used try a read, which finds an answer sooner than asking epoll does.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use futures::task::AtomicWaker;

use super::{Poller, current, take_turns, tokio_is_overdue};

/// Reads between two questions to epoll, which is how the other sockets are heard.
const PROMPTS: usize = 6;

/// A prompt only adds a read: the reader also waits for its socket as usual.
#[derive(Debug, Default)]
pub(crate) struct Prompt {
    due: AtomicBool,
    reader: AtomicWaker,
}

impl Prompt {
    /// For the reader: whether it is to read now.
    #[inline]
    pub fn is_due(&self, reader: &Waker) -> bool {
        self.reader.register(reader);
        self.due.load(Relaxed) && self.due.swap(false, Relaxed)
    }

    fn give(&self) {
        self.due.store(true, Relaxed);
        self.reader.wake();
    }

    /// Something was written to the socket, or `arrived` on it.
    #[inline]
    pub fn expect(self: &Arc<Self>, arrived: bool) {
        let Some(poller) = current() else { return };
        poller.arrived.set(poller.arrived.get() | arrived);
        // In an exchange, the peer's frame comes while this rank's is being written.
        if !arrived && !poller.crowded && !tokio_is_overdue() {
            self.give();
        }
        let mut expected = poller.expected.borrow_mut();
        if !expected.as_ref().is_some_and(|known| Arc::ptr_eq(known, self)) {
            *expected = Some(self.clone());
        }
    }
}

impl Poller {
    /// Returns whether anything happened, and then at once: reads between the tasks that deal with it would delay them.
    pub(super) async fn prompt(&self) -> bool {
        let Some(expected) = self.expected.borrow().clone() else { return false };
        for _ in 0..PROMPTS {
            if self.arrived.get() || self.node.signal.stirred.load(Relaxed) || self.look() {
                return true;
            }
            expected.give();
            take_turns().await;
        }
        false
    }
}
