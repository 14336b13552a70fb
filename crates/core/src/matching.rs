//! Matches tagged sends with receives as MPI does: each takes the oldest of the other kind that fits.

use std::collections::{BTreeSet, VecDeque};

use crate::NodeId;
use crate::numbered::KEPT_ROOM;

/// A search that passes more entries than this indexes them, so that no later one has to.
const MOST_PASSED: usize = 8;

/// What a receive accepts. It is packed into two words, so that it is passed in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    /// The group in the upper half, then the two flags, then the rank or 0.
    source: u64,
    tag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub group: u32,
    pub from: NodeId,
    pub tag: u64,
}

impl Pattern {
    const ANY_RANK: u64 = 1 << 31;
    const ANY_TAG: u64 = 1 << 30;

    /// `None` is any.
    #[inline]
    pub fn new(group: u32, from: Option<NodeId>, tag: Option<u64>) -> Self {
        let from = from.map_or(Self::ANY_RANK, |from| u64::from(from.min(NodeId::CLIENT).0));
        Self { source: u64::from(group) << 32 | from | tag.map_or(Self::ANY_TAG, |_| 0), tag: tag.unwrap_or(0) }
    }

    #[inline]
    pub fn group(self) -> u32 {
        (self.source >> 32) as u32
    }

    #[inline]
    pub fn from(self) -> Option<NodeId> {
        (self.source & Self::ANY_RANK == 0).then_some(NodeId((self.source % Self::ANY_TAG) as u32))
    }

    #[inline]
    pub fn tag(self) -> Option<u64> {
        (self.source & Self::ANY_TAG == 0).then_some(self.tag)
    }

    #[inline]
    fn accepts(self, Label { group, from, tag }: Label) -> bool {
        self.group() == group && self.from().is_none_or(|own| own == from) && self.tag().is_none_or(|own| own == tag)
    }
}

/// What an entry is indexed under, or a search looks under.
trait IndexKey: Copy {
    fn patterns(self) -> impl Iterator<Item = Pattern>;
}

impl IndexKey for Pattern {
    fn patterns(self) -> impl Iterator<Item = Pattern> {
        std::iter::once(self)
    }
}

impl IndexKey for Label {
    fn patterns(self) -> impl Iterator<Item = Pattern> {
        let (group, from, tag) = (self.group, Some(self.from), Some(self.tag));
        let all = [(from, tag), (from, None), (None, tag), (None, None)];
        all.into_iter().map(move |(from, tag)| Pattern::new(group, from, tag))
    }
}

/// Entries stay in a plain list, which is fastest when they are taken in the order in which they came, as in most
/// programs. Those that a search has to pass over move to an index.
#[derive(Debug)]
struct MatchQueue<K> {
    /// Oldest first.
    listed: VecDeque<(u64, K)>,
    indexed: BTreeSet<(Pattern, u64)>,
}

impl<K> Default for MatchQueue<K> {
    fn default() -> Self {
        Self { listed: VecDeque::new(), indexed: BTreeSet::new() }
    }
}

impl<K: IndexKey> MatchQueue<K> {
    #[inline]
    fn add(&mut self, key: K, number: u64) {
        let is_newest = self.listed.back().is_none_or(|(newest, _)| *newest < number);
        if is_newest { self.listed.push_back((number, key)) } else { self.index(key, number) }
    }

    #[inline]
    fn oldest(&mut self, sought: impl IndexKey, fits: impl Fn(K) -> bool) -> Option<u64> {
        match self.listed.front() {
            None if self.indexed.is_empty() => None,
            Some(&(number, key)) if self.indexed.is_empty() && fits(key) => Some(number),
            _ => self.search(sought, fits),
        }
    }

    #[inline(never)]
    fn search(&mut self, sought: impl IndexKey, fits: impl Fn(K) -> bool) -> Option<u64> {
        let passed = self.listed.iter().take_while(|(_, key)| !fits(*key)).count();
        let listed = self.listed.get(passed).map(|(number, _)| *number);
        self.pass(passed);
        let first = |pattern| self.indexed.range((pattern, 0)..=(pattern, u64::MAX)).next().map(|(_, number)| *number);
        sought.patterns().filter_map(first).chain(listed).min()
    }

    #[inline(always)]
    fn remove(&mut self, key: K, number: u64) {
        match self.listed.front() {
            Some((oldest, _)) if *oldest == number => _ = self.listed.pop_front(),
            _ => self.remove_within(key, number),
        }
    }

    #[inline(never)]
    fn remove_within(&mut self, key: K, number: u64) {
        if let Ok(place) = self.listed.binary_search_by_key(&number, |(number, _)| *number) {
            let place = self.pass(place);
            self.listed.remove(place);
        } else {
            for pattern in key.patterns() {
                self.indexed.remove(&(pattern, number));
            }
        }
    }

    /// Moves the first `count` entries to the index if there are more than `MOST_PASSED`. Returns how many of them are
    /// still listed.
    fn pass(&mut self, count: usize) -> usize {
        if count <= MOST_PASSED {
            return count;
        }
        for _ in 0..count {
            let (number, key) = self.listed.pop_front().expect("they were counted");
            self.index(key, number);
        }
        0
    }

    #[inline(never)]
    fn index(&mut self, key: K, number: u64) {
        self.indexed.extend(key.patterns().map(|pattern| (pattern, number)));
    }
}

/// Sends and receives go by numbers, which are lower for older ones.
#[derive(Debug, Default)]
pub struct Matcher {
    sends: MatchQueue<Label>,
    receives: MatchQueue<Pattern>,
}

impl Matcher {
    #[inline]
    pub fn oldest_send(&mut self, pattern: Pattern) -> Option<u64> {
        self.sends.oldest(pattern, |label| pattern.accepts(label))
    }

    #[inline]
    pub fn oldest_receive(&mut self, label: Label) -> Option<u64> {
        self.receives.oldest(label, |pattern| pattern.accepts(label))
    }

    #[inline]
    pub fn add_send(&mut self, label: Label, number: u64) {
        self.sends.add(label, number);
    }

    #[inline]
    pub fn remove_send(&mut self, label: Label, number: u64) {
        self.sends.remove(label, number);
    }

    #[inline]
    pub fn add_receive(&mut self, pattern: Pattern, number: u64) {
        self.receives.add(pattern, number);
    }

    #[inline]
    pub fn remove_receive(&mut self, pattern: Pattern, number: u64) {
        self.receives.remove(pattern, number);
    }

    /// Frees the capacity that a burst left behind.
    pub fn shrink(&mut self) {
        self.sends.listed.shrink_to(KEPT_ROOM.max(2 * self.sends.listed.len()));
        self.receives.listed.shrink_to(KEPT_ROOM.max(2 * self.receives.listed.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_keeps_what_it_was_made_of() {
        for group in [0, u32::MAX] {
            for from in [None, Some(NodeId(0)), Some(NodeId(NodeId::CLIENT.0 - 1))] {
                for tag in [None, Some(0), Some(u64::MAX)] {
                    let pattern = Pattern::new(group, from, tag);
                    assert_eq!((pattern.group(), pattern.from(), pattern.tag()), (group, from, tag));
                }
            }
        }
    }

    #[test]
    fn it_matches_as_two_lists_would() {
        let fits = |pattern: &Pattern, label: &Label| {
            pattern.group() == label.group
                && pattern.from().is_none_or(|from| from == label.from)
                && pattern.tag().is_none_or(|tag| tag == label.tag)
        };
        let (mut random, mut matcher) = (fastrand::Rng::with_seed(2), Matcher::default());
        let (mut sends, mut receives) = (Vec::<(Label, u64)>::new(), Vec::<(Pattern, u64)>::new());
        for number in 0..5000 {
            let label = Label { group: random.u32(..2), from: NodeId(random.u32(..3)), tag: random.u64(..4) };
            // Either kind is ahead in turn, so that lists grow long enough to be indexed.
            let is_send = random.u8(..10) < if number / 500 % 2 == 0 { 3 } else { 7 };
            if random.u8(..10) == 0 && !sends.is_empty() && !receives.is_empty() {
                let (pattern, cancelled) = receives.remove(random.usize(..receives.len()));
                matcher.remove_receive(pattern, cancelled);
                // A send that is put back has its old place.
                let (label, taken) = sends[random.usize(..sends.len())];
                matcher.remove_send(label, taken);
                matcher.add_send(label, taken);
            } else if is_send {
                let found =
                    receives.iter().position(|(pattern, _)| fits(pattern, &label)).map(|at| receives.remove(at));
                assert_eq!(matcher.oldest_receive(label), found.map(|(_, number)| number));
                match found {
                    Some((pattern, number)) => matcher.remove_receive(pattern, number),
                    None => (matcher.add_send(label, number), sends.push((label, number))).0,
                }
            } else {
                let pattern = label.patterns().nth(random.usize(..4)).unwrap();
                let found = sends.iter().position(|(label, _)| fits(&pattern, label)).map(|at| sends.remove(at));
                assert_eq!(matcher.oldest_send(pattern), found.map(|(_, number)| number));
                match found {
                    Some((label, number)) => matcher.remove_send(label, number),
                    None => (matcher.add_receive(pattern, number), receives.push((pattern, number))).0,
                }
            }
        }
    }
}
