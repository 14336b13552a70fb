//! Counts a rank's openings of windows, and knows what became of those that are not open. A state machine.
//!
//! Each opening of a name takes its next *generation*, is *under way*, and then has a part or has *failed*.
//!
//! - An opening that fails still counts, so all ranks give the same opening the same generation.
//! - A name's count is kept for as long as its [`Owner`] lasts, and no generation is given twice.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use crate::wire::window::WindowId;
use crate::{Error, NodeId, Result, limits};

const REMEMBERED_FAILURES: usize = 256;

/// Whose window it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// By this rank's number for it.
    Group(u32),
    /// This rank and that one.
    Pair(NodeId),
    /// This rank and one that is lost.
    LostPair,
}

#[derive(Default)]
pub struct Openings {
    /// The latest opening of each name.
    generations: FxHashMap<u64, (Owner, u32)>,
    /// Replaces the counts of all pairs whose other rank is lost. It is at least as high as each of them was.
    lost_pairs_generation: u32,
    under_way: BTreeSet<WindowId>,
    /// Why the latest openings that failed did so.
    failures: VecDeque<(WindowId, Error)>,
}

impl Openings {
    pub fn begin(&mut self, owner: Owner, name: u64) -> Result<WindowId> {
        let generation = match owner {
            Owner::LostPair => &mut self.lost_pairs_generation,
            _ => &mut self.generations.entry(name).or_insert((owner, 0)).1,
        };
        limits::check("openings of one window", u32::MAX as usize, *generation as usize + 1)?;
        *generation += 1;
        let id = WindowId { name, generation: *generation };
        self.under_way.insert(id);
        Ok(id)
    }

    pub fn end(&mut self, id: WindowId, failure: Option<Error>) {
        self.under_way.remove(&id);
        if let Some(failure) = failure {
            self.failures.push_front((id, failure));
            self.failures.truncate(REMEMBERED_FAILURES);
        }
    }

    /// The group is dropped, or the pair's other rank is lost.
    pub fn forget(&mut self, ended: Owner) {
        self.generations.retain(|_, (owner, generation)| {
            if *owner == ended && matches!(ended, Owner::Pair(_)) {
                self.lost_pairs_generation = self.lost_pairs_generation.max(*generation);
            }
            *owner != ended
        });
    }

    /// Why a window that has no part here will never have one, or `None` if it yet may. The rank `has_left` once main
    /// has returned.
    pub fn why_never(&self, id: WindowId, has_group: bool, has_left: bool) -> Option<Error> {
        let was_opened = self.generations.get(&id.name).is_some_and(|(_, latest)| *latest >= id.generation);
        match self.failures.iter().find(|(failed, _)| *failed == id) {
            Some((_, error)) => Some(error.clone()),
            None if self.under_way.contains(&id) => None,
            None if was_opened => Some(Error::invalid("it is closed")),
            None if !has_group => Some(Error::invalid("it is not open, and its group has been dropped")),
            None => has_left.then(|| Error::invalid("main returned without opening it")),
        }
    }

    pub fn count_names(&self) -> usize {
        self.generations.len()
    }

    pub fn count_under_way(&self) -> usize {
        self.under_way.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_opening_counts_and_says_why() {
        let (mut openings, error) = (Openings::default(), Error::invalid("no memory"));
        let [failed, closed] = [(); 2].map(|()| openings.begin(Owner::Group(1), 7).unwrap());
        assert_eq!([failed, closed].map(|id| id.generation), [1, 2]);
        assert_eq!(openings.why_never(failed, false, true), None);
        openings.end(failed, Some(error.clone()));
        openings.end(closed, None);
        assert_eq!(openings.why_never(failed, true, false), Some(error));
        assert_eq!(openings.why_never(closed, true, false), Some(Error::invalid("it is closed")));
        assert_eq!(openings.count_under_way(), 0);
    }

    #[test]
    fn a_later_opening_is_awaited_until_its_group_or_main_is_gone() {
        let (openings, id) = (Openings::default(), WindowId { name: 7, generation: 1 });
        let is_never = |(has_group, has_left)| openings.why_never(id, has_group, has_left).is_some();
        assert_eq!([(true, false), (false, false), (true, true)].map(is_never), [false, true, true]);
    }

    #[test]
    fn a_lost_ranks_names_are_forgotten_but_no_generation_comes_again() {
        let (mut openings, pair) = (Openings::default(), Owner::Pair(NodeId(1)));
        for (owner, name) in [(pair, 7), (pair, 7), (pair, 8), (Owner::Group(1), 9)] {
            openings.begin(owner, name).unwrap();
        }
        openings.forget(pair);
        assert_eq!([7, 8].map(|name| openings.begin(Owner::LostPair, name).unwrap().generation), [3, 4]);
        assert_eq!(openings.count_names(), 1);
    }
}
