//! A flush is answered once every tell that began before it has ended. A later tell does not hold it up.

use std::collections::{BTreeSet, VecDeque};

pub struct Flushes<F> {
    /// The places of tells whose handlers have not ended.
    running: BTreeSet<u64>,
    next_place: u64,
    /// Each waits for the tells before a place.
    waiting: VecDeque<(u64, F)>,
}

impl<F> Default for Flushes<F> {
    fn default() -> Self {
        Self { running: BTreeSet::new(), next_place: 0, waiting: VecDeque::new() }
    }
}

impl<F> Flushes<F> {
    /// Returns the place of a handler that goes on in a future. Later flushes wait for it if it `is_tell`.
    pub fn begin(&mut self, is_tell: bool) -> u64 {
        if is_tell {
            self.running.insert(self.next_place);
        }
        self.next_place += 1;
        self.next_place - 1
    }

    /// Gives the flushes that may now be answered.
    pub fn end(&mut self, place: u64) -> Vec<F> {
        self.running.remove(&place);
        let oldest = self.running.first().copied().unwrap_or(u64::MAX);
        let ready = self.waiting.partition_point(|(before, _)| *before <= oldest);
        self.waiting.drain(..ready).map(|(_, flush)| flush).collect()
    }

    #[inline]
    pub fn must_wait(&self) -> bool {
        !self.running.is_empty()
    }

    /// For a flush that `must_wait`.
    pub fn hold(&mut self, flush: F) {
        self.waiting.push_back((self.next_place, flush));
    }

    pub fn count(&self) -> usize {
        self.waiting.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_waits_for_earlier_tells_and_for_nothing_else() {
        let mut flushes = Flushes::default();
        let ask = flushes.begin(false);
        assert!(!flushes.must_wait());
        let [first, second] = [true; 2].map(|is_tell| flushes.begin(is_tell));
        flushes.hold("early");
        let third = flushes.begin(true);
        flushes.hold("late");
        let answered = [second, first, third, ask].map(|place| flushes.end(place));
        assert_eq!(answered, [vec![], vec!["early"], vec!["late"], vec![]]);
        assert!(!flushes.must_wait() && flushes.count() == 0);
    }
}
