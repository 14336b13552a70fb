//! The letters, or messages that have arrived, that wait for one actor. A *flow* is one sender's letters at one
//! priority.
//!
//! A letter is *queued* at its priority. If it cannot be handled when its turn comes, it is *held back*, and so are the
//! later ones of its flow.
//!
//! - A flow's letters leave in the order in which they came.
//! - Higher priorities go first, but none starves.
//! - A flow that is held back holds up no other.

use std::collections::VecDeque;

use super::Source;
use crate::wire::Priority;

/// How many letters of higher priorities may overtake the first letter of a lower one.
const PATIENCE: u8 = 16;

pub trait Queued {
    fn source(&self) -> Source;
}

pub struct Letters<L> {
    by_priority: [VecDeque<L>; 3],
    passed_over: [u8; 3],
    /// One queue for each flow that is held back, the most urgent first. None is empty.
    held_back: Vec<VecDeque<L>>,
}

impl<L> Default for Letters<L> {
    fn default() -> Self {
        Self { by_priority: Default::default(), passed_over: [0; 3], held_back: Vec::new() }
    }
}

impl<L: Queued> Letters<L> {
    #[inline(always)]
    pub fn push(&mut self, letter: L) {
        let (_, priority) = letter.source();
        self.by_priority[priority as usize].push_back(letter);
    }

    #[inline(always)]
    pub fn holds_any_back(&self) -> bool {
        !self.held_back.is_empty()
    }

    /// Call it only while none is held back. If the letter cannot be handled, give it to `next_admitted`.
    #[inline(always)]
    pub fn next_in_turn(&mut self) -> Option<L> {
        let mut waiting = (0..3).filter(|class| !self.by_priority[*class].is_empty());
        let mut chosen = waiting.next()?;
        for class in waiting {
            self.passed_over[class] = self.passed_over[class].saturating_add(1);
            chosen = if self.passed_over[class] > PATIENCE { class } else { chosen };
        }
        self.passed_over[chosen] = 0;
        self.by_priority[chosen].pop_front()
    }

    /// The first letter that `admit` accepts. Those that it refuses are held back.
    pub fn next_admitted(&mut self, mut next: Option<L>, mut admit: impl FnMut(&L) -> bool) -> Option<L> {
        if let Some(index) = self.held_back.iter().position(|held| admit(&held[0])) {
            let letter = self.held_back[index].pop_front();
            self.held_back.retain(|held| !held.is_empty());
            return letter;
        }
        loop {
            let letter = next.take().or_else(|| self.next_in_turn())?;
            let source = letter.source();
            match self.held_back.iter_mut().find(|held| held[0].source() == source) {
                Some(held) => held.push_back(letter),
                None if admit(&letter) => return Some(letter),
                None => {
                    let place = self.held_back.partition_point(|held| held[0].source().1 as u8 <= source.1 as u8);
                    self.held_back.insert(place, [letter].into());
                }
            }
        }
    }

    pub fn queued_at(&self, priority: Priority) -> &VecDeque<L> {
        &self.by_priority[priority as usize]
    }

    pub fn held_back_of(&self, source: Source) -> Option<&VecDeque<L>> {
        self.held_back.iter().find(|held| held[0].source() == source)
    }

    /// Takes a flow's letters that are held back, but for those that `stay`.
    pub fn take_held(&mut self, source: Source, stay: impl Fn(&L) -> bool) -> Option<VecDeque<L>> {
        let held = self.held_back.iter_mut().find(|held| held[0].source() == source)?;
        let (staying, taken) = std::mem::take(held).into_iter().partition(stay);
        *held = staying;
        self.held_back.retain(|held| !held.is_empty());
        Some(taken)
    }

    /// Takes all letters, keeping each flow's in order.
    pub fn take_all(&mut self) -> impl Iterator<Item = L> + use<L> {
        let Self { by_priority, held_back, .. } = std::mem::take(self);
        held_back.into_iter().chain(by_priority).flatten()
    }

    pub fn count(&self) -> usize {
        self.by_priority.iter().chain(&self.held_back).map(VecDeque::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeId;

    /// Its flow, and its number in that flow.
    type Note = (Source, usize);

    impl Queued for Note {
        fn source(&self) -> Source {
            self.0
        }
    }

    fn flow(index: usize) -> Source {
        (NodeId(index as u32), Priority::ALL[index % 3])
    }

    #[test]
    fn each_flow_keeps_its_order_and_a_stopped_one_holds_up_no_other() {
        for seed in 0..100 {
            let (mut random, mut letters) = (fastrand::Rng::with_seed(seed), Letters::default());
            let (mut pushed, mut taken, mut is_stopped) = ([0; 6], [0; 6], [false; 6]);
            for _ in 0..500 {
                let index = random.usize(..6);
                match random.u8(..5) {
                    0 => is_stopped[index] ^= true,
                    1 | 2 => {
                        letters.push((flow(index), pushed[index]));
                        pushed[index] += 1;
                    }
                    _ => match letters.next_admitted(None, |((rank, _), _)| !is_stopped[rank.index()]) {
                        Some(((rank, _), number)) => {
                            assert!(!is_stopped[rank.index()] && number == taken[rank.index()], "seed {seed}");
                            taken[rank.index()] += 1;
                        }
                        None => assert!((0..6).all(|each| is_stopped[each] || taken[each] == pushed[each])),
                    },
                }
            }
            assert_eq!(letters.count() + taken.iter().sum::<usize>(), pushed.iter().sum(), "seed {seed}");
            for ((rank, _), number) in letters.take_all() {
                assert_eq!(number, taken[rank.index()], "seed {seed}");
                taken[rank.index()] += 1;
            }
            assert_eq!(taken, pushed, "seed {seed}");
        }
    }

    #[test]
    fn urgent_letters_go_first_but_starve_no_others() {
        let mut letters = Letters::default();
        (0..300).for_each(|number| letters.push((flow(number % 3), number)));
        let order: Vec<_> = (0..100).map(|_| letters.next_in_turn().unwrap().0).collect();
        assert!(order[..PATIENCE.into()].iter().all(|source| source.1 == Priority::Critical));
        for run in order.windows(usize::from(PATIENCE) + 2) {
            assert!((0..3).all(|index| run.contains(&flow(index))));
        }
    }

    #[test]
    fn taking_held_letters_leaves_those_that_stay_and_other_flows() {
        let mut letters = Letters::default();
        (0..6).for_each(|number| letters.push((flow(number % 2), number)));
        assert_eq!(letters.next_admitted(None, |_| false), None);
        assert_eq!(letters.take_held(flow(0), |(_, number)| *number == 2).unwrap(), [(flow(0), 0), (flow(0), 4)]);
        assert_eq!(letters.take_held(flow(0), |_| false).unwrap(), [(flow(0), 2)]);
        assert_eq!((letters.held_back_of(flow(0)), letters.count()), (None, 3));
    }
}
