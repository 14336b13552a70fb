//! Flow control for all traffic except users' messages, whose credit comes from a pool.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// One rank's accounts with one peer for one kind of traffic, in both directions. Each side may have `LIMIT` bytes
/// outstanding.
///
/// The sender spends credit, and the receiver releases it when it has used the data. Released credit is refunded to the
/// sender in a frame, once there is enough to be worth one. Traffic that goes both ways can save those frames, by
/// carrying a fixed *share* of the credit as one bit.
#[derive(Debug, Default)]
pub struct CreditCounter<const LIMIT: usize> {
    /// Totals, so that a sender can also tell how far its receiver has come.
    spent: AtomicU64,
    refunded: AtomicU64,
    /// What has arrived and is not refunded, and the part of that which is released.
    held: u64,
    owed: AtomicU64,
}

impl<const LIMIT: usize> CreditCounter<LIMIT> {
    /// Half of what is worth a frame.
    const SHARE: u64 = LIMIT as u64 / 8;

    #[inline]
    pub fn outstanding(&self) -> usize {
        self.spent.load(Relaxed).saturating_sub(self.refunded.load(Relaxed)) as usize
    }

    /// For traffic whose last frame may go past the limit.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.outstanding() < LIMIT
    }

    #[inline]
    pub fn covers(&self, cost: usize) -> bool {
        self.outstanding() + cost <= LIMIT
    }

    /// Returns the total so far.
    #[inline]
    pub fn spend(&mut self, cost: usize) -> u64 {
        *self.spent.get_mut() += cost as u64;
        *self.spent.get_mut()
    }

    /// As `spend`, for senders that hold no lock.
    #[inline]
    pub fn spend_shared(&self, cost: usize) {
        self.spent.fetch_add(cost as u64, Relaxed);
    }

    /// Only one thread at a time may call this. A refund of `u64::MAX` lifts the limit for good.
    #[inline]
    pub fn refund(&self, cost: u64) {
        self.refunded.store(self.refunded.load(Relaxed).saturating_add(cost), Relaxed);
    }

    /// Whether everything is refunded up to this result of `spend`.
    #[inline]
    pub fn has_refunded(&self, total: u64) -> bool {
        self.refunded.load(Relaxed) >= total
    }

    /// Returns whether the peer had the credit, given that it sends only what its credit `covers`.
    #[inline]
    pub fn arrive(&mut self, cost: usize) -> bool {
        self.held += cost as u64;
        self.held <= LIMIT as u64
    }

    /// Only one thread at a time may call this. Returns the refund to send, if one is due or `at_once` is set.
    #[inline]
    pub fn release(&self, cost: usize, at_once: bool) -> Option<u64> {
        let owed = self.owed.load(Relaxed) + cost as u64;
        let is_due = at_once || owed >= 2 * Self::SHARE;
        self.owed.store(if is_due { 0 } else { owed }, Relaxed);
        is_due.then_some(owed)
    }

    /// Whether a share has been released. If so, the sender must be told to call `refund_share`. It is only for traffic
    /// that `arrive` does not count.
    #[inline]
    pub fn take_share(&mut self) -> bool {
        let owed = self.owed.get_mut();
        let has_share = *owed >= Self::SHARE;
        if has_share {
            *owed -= Self::SHARE;
        }
        has_share
    }

    #[inline]
    pub fn refund_share(&self) {
        self.refund(Self::SHARE);
    }

    /// As `release`, for what `arrive` has counted.
    #[inline]
    pub fn release_arrived(&mut self, cost: usize, at_once: bool) -> Option<u64> {
        let refund = self.release(cost, at_once)?;
        self.held -= refund;
        Some(refund)
    }

    /// Returns the refund early if releasing `cost` more would make it due, so that the caller can send it at a better
    /// moment.
    #[inline]
    pub fn refund_before(&mut self, cost: usize) -> Option<u64> {
        let owed = *self.owed.get_mut();
        if owed + cost as u64 >= 2 * Self::SHARE && owed > 0 { self.release_arrived(0, true) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_sender_is_bounded_and_never_stuck_once_all_is_released() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut sender, mut receiver) = (CreditCounter::<1000>::default(), CreditCounter::<1000>::default());
        let (mut unused, mut refusals) = (VecDeque::new(), 0);
        for _ in 0..20_000 {
            let cost = random.usize(1..=750);
            if random.bool() {
                let refund = unused.pop_front().and_then(|cost| receiver.release_arrived(cost, false));
                sender.refund(refund.or_else(|| receiver.refund_before(cost / 4)).unwrap_or(0));
            } else if sender.covers(cost) {
                sender.spend(cost);
                assert!(receiver.arrive(cost));
                unused.push_back(cost);
            } else {
                assert!(!unused.is_empty());
                refusals += 1;
            }
            assert!(unused.iter().sum::<usize>() <= 1000);
        }
        assert!(refusals > 1000);
        assert!(!receiver.arrive(1001));
    }

    #[test]
    fn shares_return_only_what_was_released_and_leave_no_need_for_a_frame() {
        let mut random = fastrand::Rng::with_seed(6);
        let (mut sender, mut receiver) = (CreditCounter::<1000>::default(), CreditCounter::<1000>::default());
        for _ in 0..20_000 {
            let cost = random.usize(1..=125);
            let total = sender.spend(cost);
            assert!(!receiver.take_share() && !sender.has_refunded(total));
            assert_eq!(receiver.release(cost, false), None);
            if receiver.take_share() {
                sender.refund_share();
            }
            assert!(sender.outstanding() < 125 && !sender.has_refunded(total + 1));
        }
    }
}
