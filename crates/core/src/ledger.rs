//! Detects ranks that make different collective calls. For each of a group's recent and coming calls, it keeps the
//! first signature that it sees, and compares later ones with that.

use std::collections::VecDeque;

use crate::limits::CALL_HISTORY;
use crate::{Revocation, Signature};

#[derive(Debug, Default)]
pub struct Ledger {
    first: u64,
    calls: VecDeque<Option<(u32, Signature)>>,
}

impl Ledger {
    /// Notes that `rank` made call `number`, and fails if another rank made a different one.
    #[inline(always)]
    pub fn observe(&mut self, number: u64, rank: usize, call: Signature) -> Result<(), Revocation> {
        let Some(index) = number.checked_sub(self.first).filter(|index| *index <= 2 * CALL_HISTORY) else {
            return Ok(());
        };
        if self.calls.len() == index as usize {
            // It is written in place, since a value that was just built is slow to copy.
            self.calls.push_back(None);
            self.calls[index as usize] = Some((rank as u32, call.common()));
            return Ok(());
        }
        self.compare(index, rank, call)
    }

    #[inline(never)]
    fn compare(&mut self, index: u64, rank: usize, call: Signature) -> Result<(), Revocation> {
        while self.calls.len() <= index as usize {
            self.calls.push_back(None);
        }
        let call = call.common();
        let (witness, known) = *self.calls[index as usize].get_or_insert((rank as u32, call));
        if known == call { Ok(()) } else { Err(mismatch((witness as usize, known), (rank, call))) }
    }

    /// Forgets calls that lie too far behind `number` for any rank to be in them.
    #[inline]
    pub fn advance(&mut self, number: u64) {
        while self.first + CALL_HISTORY < number {
            self.calls.pop_front();
            self.first += 1;
        }
    }
}

#[cold]
fn mismatch((a, call_of_a): (usize, Signature), (b, call_of_b): (usize, Signature)) -> Revocation {
    let (ranks, calls) = if a < b { ([a, b], [call_of_a, call_of_b]) } else { ([b, a], [call_of_b, call_of_a]) };
    Revocation::Mismatch { ranks, calls }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Collective, DataType};

    fn call(count: usize) -> Signature {
        Signature::new(Collective::AllReduce, DataType::F32, count)
    }

    #[test]
    fn names_both_sides_in_rank_order() {
        let mut ledger = Ledger::default();
        ledger.observe(11, 2, call(1000)).unwrap();
        ledger.observe(12, 0, call(5)).unwrap();
        let cause = ledger.observe(11, 0, call(1024)).unwrap_err();
        assert_eq!(cause.to_string(), "rank 0 passed 1024 × f32, but rank 2 passed 1000 × f32");
    }

    #[test]
    fn memory_is_bounded() {
        let mut ledger = Ledger::default();
        for number in 1..10 * CALL_HISTORY {
            ledger.advance(number);
            ledger.observe(number, 0, call(1)).unwrap();
        }
        ledger.observe(u64::MAX, 1, call(1)).unwrap();
        assert_eq!(ledger.calls.len() as u64, CALL_HISTORY + 1);
        assert!(ledger.observe(9 * CALL_HISTORY, 1, call(2)).is_err());
    }
}
