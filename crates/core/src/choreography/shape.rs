//! What a choreography may depend on.

use std::sync::Arc;

/// The group that a choreography is written out for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Shape {
    /// By rank; equal for ranks on one host.
    hosts: Arc<[u32]>,
    root: usize,
}

impl Shape {
    /// This many ranks on one host, with root 0.
    pub fn new(ranks: usize) -> Self {
        // One past the limit is enough for the verifier to refuse.
        Self::on_hosts(std::iter::repeat_n(0, ranks.min(crate::limits::RANKS + 1)))
    }

    /// A rank on each of these hosts, which are any numbers, with root 0.
    pub fn on_hosts(hosts: impl IntoIterator<Item = u32>) -> Self {
        Self { hosts: hosts.into_iter().collect(), root: 0 }
    }

    /// With another root.
    pub fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.hosts.len()
    }

    /// The root of a broadcast, reduce, gather or scatter.
    pub fn root(&self) -> usize {
        self.root
    }

    /// The ranks of each host, both in the order of the ranks.
    pub fn hosts(&self) -> Vec<Vec<usize>> {
        let mut ranks: Vec<_> = (0..self.ranks()).collect();
        ranks.sort_by_key(|rank| self.hosts[*rank]);
        let mut hosts: Vec<_> = ranks.chunk_by(|a, b| self.hosts[*a] == self.hosts[*b]).map(<[_]>::to_vec).collect();
        hosts.sort();
        hosts
    }

    pub(super) fn among(&self, ranks: &[usize]) -> Self {
        Self::on_hosts(ranks.iter().map(|rank| self.hosts.get(*rank).copied().unwrap_or(0)))
    }
}
