//! Matches tagged sends with receives as MPI does: each takes the oldest of the other kind that fits.

use std::collections::BTreeSet;

use crate::NodeId;

/// What a receive accepts; `None` is any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub group: u32,
    pub from: Option<NodeId>,
    pub tag: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub group: u32,
    pub from: NodeId,
    pub tag: u64,
}

impl Label {
    fn patterns(self) -> [Pattern; 4] {
        let (group, from, tag) = (self.group, Some(self.from), Some(self.tag));
        [(from, tag), (from, None), (None, tag), (None, None)].map(|(from, tag)| Pattern { group, from, tag })
    }
}

/// Sends and receives go by numbers that grow with their age.
#[derive(Debug, Default)]
pub struct Matcher {
    /// Each under every pattern that fits it, so that no look-up has to search.
    sends: BTreeSet<(Pattern, u64)>,
    receives: BTreeSet<(Pattern, u64)>,
}

fn oldest(set: &BTreeSet<(Pattern, u64)>, pattern: Pattern) -> Option<u64> {
    set.range((pattern, 0)..).next().filter(|(found, _)| *found == pattern).map(|(_, number)| *number)
}

impl Matcher {
    pub fn oldest_send(&self, pattern: Pattern) -> Option<u64> {
        oldest(&self.sends, pattern)
    }

    pub fn oldest_receive(&self, label: Label) -> Option<u64> {
        label.patterns().into_iter().filter_map(|pattern| oldest(&self.receives, pattern)).min()
    }

    pub fn add_send(&mut self, label: Label, number: u64) {
        self.sends.extend(label.patterns().map(|pattern| (pattern, number)));
    }

    pub fn remove_send(&mut self, label: Label, number: u64) {
        label.patterns().into_iter().for_each(|pattern| _ = self.sends.remove(&(pattern, number)));
    }

    pub fn add_receive(&mut self, pattern: Pattern, number: u64) {
        self.receives.insert((pattern, number));
    }

    pub fn remove_receive(&mut self, pattern: Pattern, number: u64) {
        self.receives.remove(&(pattern, number));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_matches_as_two_lists_would() {
        let fits = |pattern: &Pattern, label: &Label| {
            pattern.group == label.group
                && pattern.from.is_none_or(|from| from == label.from)
                && pattern.tag.is_none_or(|tag| tag == label.tag)
        };
        let (mut random, mut matcher) = (fastrand::Rng::with_seed(2), Matcher::default());
        let (mut sends, mut receives) = (Vec::<(Label, u64)>::new(), Vec::<(Pattern, u64)>::new());
        for number in 0..5000 {
            let label = Label { group: random.u32(..2), from: NodeId(random.u32(..3)), tag: random.u64(..4) };
            if random.bool() {
                let found =
                    receives.iter().position(|(pattern, _)| fits(pattern, &label)).map(|at| receives.remove(at));
                assert_eq!(matcher.oldest_receive(label), found.map(|(_, number)| number));
                match found {
                    Some((pattern, number)) => matcher.remove_receive(pattern, number),
                    None => (matcher.add_send(label, number), sends.push((label, number))).0,
                }
            } else {
                let pattern = label.patterns()[random.usize(..4)];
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
