//! Byte credits. A sender may go on while any credit is left, so the last message may overdraw it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::limits::{CREDIT_POOL, FIRST_CREDIT, FLOW_CREDIT, MESSAGE_OVERHEAD};

pub fn message_cost(bytes: usize) -> usize {
    bytes + MESSAGE_OVERHEAD
}

/// The sender's side of one flow.
#[derive(Debug)]
pub struct Balance(i64);

impl Balance {
    pub fn new(bytes: usize) -> Self {
        Self(bytes as i64)
    }

    pub fn is_open(&self) -> bool {
        self.0 > 0
    }

    pub fn spend(&mut self, cost: usize) {
        self.0 -= cost as i64;
    }

    pub fn refund(&mut self, bytes: u64) {
        self.0 = self.0.saturating_add_unsigned(bytes);
    }
}

/// What one rank has left to grant.
#[derive(Debug)]
pub struct Pool(AtomicUsize);

impl Default for Pool {
    fn default() -> Self {
        Self(AtomicUsize::new(CREDIT_POOL))
    }
}

/// The receiver's side of one flow. Its methods return credit that must be sent to the sender.
#[derive(Debug)]
pub struct Grant(Mutex<Account>);

#[derive(Debug)]
struct Account {
    window: usize,
    /// Arrived, and not yet given back.
    used: usize,
    /// The part of `used` that has been released.
    owed: usize,
}

impl Account {
    /// Credit goes back a quarter of a window at a time, or as soon as the sender has none.
    #[inline]
    fn pay(&mut self, bonus: usize) -> Option<usize> {
        let due = bonus > 0 || self.owed >= self.window / 4 || (self.owed > 0 && self.used >= self.window);
        due.then(|| {
            self.used -= self.owed;
            bonus + std::mem::take(&mut self.owed)
        })
    }
}

impl Default for Grant {
    fn default() -> Self {
        Self(Mutex::new(Account { window: FIRST_CREDIT, used: 0, owed: 0 }))
    }
}

impl Grant {
    /// Also widens the window so that several messages of this cost fit, as far as the pool allows.
    #[inline]
    pub fn arrive(&self, cost: usize, pool: &Pool) -> Option<usize> {
        let mut account = self.0.lock();
        let more = (8 * cost).clamp(FLOW_CREDIT.0, FLOW_CREDIT.1).saturating_sub(account.window);
        let granted = more > 0 && pool.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more)).is_ok();
        let more = if granted { more } else { 0 };
        account.window += more;
        account.used += cost;
        account.pay(more)
    }

    #[inline]
    pub fn release(&self, cost: usize) -> Option<usize> {
        let mut account = self.0.lock();
        account.owed += cost;
        account.pay(0)
    }

    pub fn close(&self, pool: &Pool) {
        pool.0.fetch_add(std::mem::replace(&mut self.0.lock().window, FIRST_CREDIT) - FIRST_CREDIT, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_flow_is_bounded_and_never_stuck() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pool = Pool(AtomicUsize::new(random.usize(..16 << 20)));
            let before = pool.0.load(Relaxed);
            let (mut balance, grant) = (Balance::new(FIRST_CREDIT), Grant::default());
            let mut unread = VecDeque::new();
            for _ in 0..500 {
                let credit = if balance.is_open() && random.u8(..4) > 0 {
                    assert!(unread.iter().sum::<usize>() < grant.0.lock().window, "seed {seed}");
                    let bits = random.u32(..25);
                    let cost = message_cost(random.usize(..1 << bits));
                    balance.spend(cost);
                    unread.push_back(cost);
                    grant.arrive(cost, &pool)
                } else {
                    assert!(balance.is_open() || unread.iter().sum::<usize>() >= grant.0.lock().window, "seed {seed}");
                    unread.remove(random.usize(..unread.len().max(1))).and_then(|cost| grant.release(cost))
                };
                balance.refund(credit.unwrap_or(0) as u64);
            }
            grant.close(&pool);
            assert_eq!(pool.0.load(Relaxed), before);
        }
    }
}
