//! Copies into memory that a neighbour reads next, through the caches or past them.
//!
//! Between cores that share no cache, as on two chiplets or sockets, handing over cached lines takes two to three times
//! as long as going through memory. Between cores that do, it takes half as long. The system may move either rank at any
//! time, so the writer keeps measuring: it is slow to take back lines that a distant core has read.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicUsize, fence};
use std::time::{Duration, Instant};

use crate::copy_past_caches;

/// A probe times this much of a copy in each of the two ways. A copy with no room for that always uses the caches.
const PROBE_BYTES: usize = 8 << 10;
/// The bytes between two probes while they agree, which costs about 1%, and while they do not.
const SURE_BYTES: usize = 1 << 20;
const UNSURE_BYTES: usize = 64 << 10;
/// A probe finds the reader far if the cached part takes this many times as long. On an EPYC, it takes 0.4 to 1.1 times
/// as long within a chiplet, and 1.4 to 2.8 times between two.
const FAR_RATIO: f32 = 1.35;
/// Each probe moves the score a step between 0 and this, so that one that was interrupted changes nothing.
const SURELY_FAR: u8 = 5;

/// For one neighbour. Threads that race may lose a probe, which does no harm.
#[derive(Debug, Default)]
pub struct Copier {
    score: AtomicU8,
    bytes_to_probe: AtomicUsize,
}

impl Copier {
    /// As `copy_from_slice`.
    #[inline]
    pub fn copy(&self, into: &mut [u8], from: &[u8]) {
        if cfg!(target_arch = "x86_64") && from.len() >= 2 * PROBE_BYTES {
            self.copy_long(into, from);
        } else {
            into.copy_from_slice(from);
        }
    }

    fn copy_long(&self, mut into: &mut [u8], mut from: &[u8]) {
        if let Some(left) = self.bytes_to_probe.load(Relaxed).checked_sub(from.len()) {
            self.bytes_to_probe.store(left, Relaxed);
        } else {
            let mut time = |copy: fn(&mut [u8], &[u8])| {
                let parts = into.split_off_mut(..PROBE_BYTES).zip(from.split_off(..PROBE_BYTES));
                let (into, from) = parts.expect("the copy is long");
                fence(SeqCst);
                let start = Instant::now();
                copy(into, from);
                // The stores are not done until they have their lines.
                fence(SeqCst);
                start.elapsed()
            };
            self.note(time(<[u8]>::copy_from_slice), time(|into, from| copy_past_caches(into, from, false)));
        }
        if self.is_far() { copy_past_caches(into, from, false) } else { into.copy_from_slice(from) }
    }

    fn is_far(&self) -> bool {
        self.score.load(Relaxed) > SURELY_FAR / 2
    }

    fn note(&self, cached: Duration, uncached: Duration) {
        let before = self.score.load(Relaxed);
        let is_far = cached > uncached.mul_f32(FAR_RATIO);
        let score = if is_far { SURELY_FAR.min(before + 1) } else { before.saturating_sub(1) };
        self.score.store(score, Relaxed);
        self.bytes_to_probe.store(if score == before { SURE_BYTES } else { UNSURE_BYTES }, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_move_and_not_one_odd_probe() {
        let copier = Copier::default();
        let probe = |cached| {
            copier.note(Duration::from_nanos(cached), Duration::from_nanos(750));
            copier.is_far()
        };
        assert_eq!([400, 30_000, 400, 800].map(probe), [false; 4]);
        assert_eq!([1600; 6].map(probe), [false, false, true, true, true, true]);
        assert_eq!([400, 1600, 400, 400, 400].map(probe), [true, true, true, true, false]);
    }

    #[test]
    fn every_way_copies_every_byte() {
        let from: Vec<_> = (0..3 * PROBE_BYTES).map(|index| (1 + index % 251) as u8).collect();
        for len in [0, 2 * PROBE_BYTES - 1, 2 * PROBE_BYTES, 2 * PROBE_BYTES + 1, 3 * PROBE_BYTES - 7] {
            for (score, bytes_to_probe) in [(0, 0), (0, SURE_BYTES), (SURELY_FAR, 0), (SURELY_FAR, SURE_BYTES)] {
                let mut into = vec![0; len + 6];
                Copier { score: score.into(), bytes_to_probe: bytes_to_probe.into() }
                    .copy(&mut into[5..][..len], &from[..len]);
                assert_eq!(into, [&[0; 5], &from[..len], &[0]].concat());
            }
        }
    }
}
