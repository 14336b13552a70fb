//! The bound on async handlers that have begun and not ended.
//!
//! A handler that drops its message frees the sender's credit, but may well keep a copy. So each handler is charged for
//! its message until it ends. Once a rank's budget is used up, further messages stay in their mailboxes, where they
//! hold credit and so slow their senders.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::task::Waker;

use parking_lot::Mutex;

use crate::limits::{FLOW_HANDLERS, HANDLER_OVERHEAD, Limits};

#[inline]
pub fn handler_cost(bytes: u32) -> usize {
    bytes as usize + HANDLER_OVERHEAD
}

/// What the running handlers of all of a rank's actors may be charged together.
pub struct Budget {
    most: isize,
    /// Not even a deadlock takes it past this.
    ceiling: isize,
    /// What is charged now. A message that is charged to a user's domain instead is subtracted, so it can be negative.
    used: AtomicIsize,
    /// Mailboxes that hold letters back.
    waiting: Mutex<Vec<Waker>>,
}

impl Budget {
    /// `queues` is the limit of the rank's domain of that name.
    pub fn new(queues: usize, limits: &Limits) -> Self {
        let most = (queues / 3 * 2).min(isize::MAX as usize / 2) as isize;
        let ceiling = most + limits.backlog_bytes() as isize;
        Self { most, ceiling, used: AtomicIsize::new(0), waiting: Mutex::default() }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.used.load(Relaxed) < self.most
    }

    /// If there is no room, `waker` hears when there is.
    fn poll_room(&self, waker: &Waker) -> bool {
        let mut waiting = self.waiting.lock();
        let has_room = self.has_room();
        if !has_room && !waiting.iter().any(|known| known.will_wake(waker)) {
            waiting.push(waker.clone());
        }
        has_room
    }
}

/// One flow's part of the budget.
pub struct Account {
    budget: Arc<Budget>,
    used: AtomicIsize,
    /// What may begin although there is no room, to end a deadlock. It changes only under the mailbox's lock.
    overdraft: AtomicUsize,
}

impl Account {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, used: AtomicIsize::new(0), overdraft: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.used.load(Relaxed) >= FLOW_HANDLERS as isize && !self.budget.has_room()
    }

    /// Whether a handler may begin. If not, `waker` hears when the rank has room.
    pub fn admit(&self, cost: usize, waker: &Waker) -> bool {
        let spend = |left: usize| (left > 0).then(|| left.saturating_sub(cost));
        !self.is_over() || self.overdraft.fetch_update(Relaxed, Relaxed, spend).is_ok() || self.budget.poll_room(waker)
    }

    /// Returns `false` if the rank cannot take on that much.
    pub fn overdraw(&self, cost: usize) -> bool {
        let fits = self.budget.used.load(Relaxed) + cost as isize <= self.budget.ceiling;
        self.overdraft.store(if fits { cost } else { 0 }, Relaxed);
        fits
    }

    pub fn charge(&self, cost: usize) {
        self.used.fetch_add(cost as isize, Relaxed);
        self.budget.used.fetch_add(cost as isize, Relaxed);
    }

    /// The flow's own mailbox must be woken next.
    pub fn refund(&self, cost: usize) {
        self.used.fetch_sub(cost as isize, Relaxed);
        let before = self.budget.used.fetch_sub(cost as isize, Relaxed);
        if before >= self.budget.most && before - (cost as isize) < self.budget.most {
            let waiting = std::mem::take(&mut *self.budget.waiting.lock());
            waiting.into_iter().for_each(Waker::wake);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pending::tests::Wakes;

    /// Two flows, of which the first has used up the rank's budget.
    fn exhausted() -> (Account, Account) {
        let budget = Arc::new(Budget::new(3 * FLOW_HANDLERS, &Limits::default()));
        let (greedy, modest) = (Account::new(budget.clone()), Account::new(budget));
        greedy.charge(2 * FLOW_HANDLERS);
        (greedy, modest)
    }

    #[test]
    fn only_a_flow_beyond_its_own_share_waits_and_a_refund_wakes_it_once() {
        let ((greedy, modest), (wakes, waker)) = (exhausted(), Wakes::new());
        assert_eq!([&greedy, &greedy, &modest].map(|flow| flow.admit(1, &waker)), [false, false, true]);
        greedy.refund(1);
        assert!(wakes.count() == 1 && greedy.admit(1, &waker));
    }

    #[test]
    fn an_overdraft_is_used_up_and_has_a_ceiling() {
        let (greedy, _) = exhausted();
        assert!(greedy.overdraw(150));
        assert_eq!([100; 3].map(|cost| greedy.admit(cost, Waker::noop())), [true, true, false]);
        assert!(!greedy.overdraw(Limits::default().backlog_bytes() + 1) && !greedy.admit(1, Waker::noop()));
    }
}
