//! The bound on async handlers that have begun and not ended.
//!
//! One that drops its message frees the credit, but may well keep a copy. So each is charged for its message until it
//! ends, and once a rank's budget is used up, further letters stay in their mailboxes, where they do hold credit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::task::Waker;

use conga_core::limits::{FLOW_HANDLERS, HANDLER_OVERHEAD};
use conga_transport::Settings;
use parking_lot::Mutex;

pub(super) fn handler_cost(bytes: u32) -> usize {
    bytes as usize + HANDLER_OVERHEAD
}

/// For all of a rank's actors.
pub(super) struct Budget {
    most: isize,
    /// Not even a deadlock takes it past this.
    ceiling: isize,
    /// A message that a user's domain is charged for counts against this, so it can be negative.
    used: AtomicIsize,
    /// Mailboxes that hold letters back.
    waiting: Mutex<Vec<Waker>>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Self {
        let most = (settings.budgets.queues / 3 * 2).min(isize::MAX as usize / 2) as isize;
        let ceiling = most + settings.limits.backlog_bytes() as isize;
        Self { most, ceiling, used: AtomicIsize::new(0), waiting: Mutex::default() }
    }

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
pub(super) struct Account {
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
