//! Byte credits. A sender may go on while any credit is left, so the last message may overdraw it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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
pub struct Grant {
    window: AtomicUsize,
    owed: AtomicUsize,
}

impl Default for Grant {
    fn default() -> Self {
        Self { window: AtomicUsize::new(FIRST_CREDIT), owed: AtomicUsize::new(0) }
    }
}

impl Grant {
    /// Widens the window so that several messages of this cost fit, as far as the pool allows.
    #[inline]
    pub fn widen(&self, cost: usize, pool: &Pool) -> Option<usize> {
        let wanted = (8 * cost).clamp(FLOW_CREDIT.0, FLOW_CREDIT.1);
        let more = wanted.checked_sub(self.window.load(Relaxed)).filter(|more| *more > 0)?;
        pool.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more)).ok()?;
        self.window.fetch_add(more, Relaxed);
        Some(more)
    }

    /// Credit goes back a quarter of a window at a time, so a blocked sender is always owed enough to get it.
    #[inline]
    pub fn release(&self, cost: usize) -> Option<usize> {
        let owed = self.owed.fetch_add(cost, Relaxed) + cost;
        (owed >= self.window.load(Relaxed) / 4).then(|| self.owed.swap(0, Relaxed))
    }

    pub fn close(&self, pool: &Pool) {
        pool.0.fetch_add(self.window.swap(FIRST_CREDIT, Relaxed) - FIRST_CREDIT, Relaxed);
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
                    assert!(unread.iter().sum::<usize>() < grant.window.load(Relaxed), "seed {seed}");
                    let bits = random.u32(..25);
                    let cost = message_cost(random.usize(..1 << bits));
                    balance.spend(cost);
                    unread.push_back(cost);
                    grant.widen(cost, &pool)
                } else {
                    assert!(balance.is_open() || !unread.is_empty(), "seed {seed}");
                    unread.pop_front().and_then(|cost| grant.release(cost))
                };
                balance.refund(credit.unwrap_or(0) as u64);
            }
            grant.close(&pool);
            assert_eq!(pool.0.load(Relaxed), before);
        }
    }
}
